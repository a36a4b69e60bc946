"""`prepare`: what `train` would fit, as keywords for a `Trainer` of the user's own."""

from collections import ChainMap
from dataclasses import replace
from pathlib import Path
from typing import Any, Unpack

from ..answering.answerer import Answerer, check_fit
from ..answering.collator import VQACollator
from ..answering.text_states import frozen_text_states
from ..evaluation.summary import judged_rows, references_of
from ..features.answer_vectors import cached_vectors
from ..features.joining import Questions
from ..features.question_inputs import question_inputs
from ..models.choices import Offer
from ..questions.answer_list import AnswerList
from ..saving.words import sort_words
from ..support.devices import AUTO, Device
from ..support.errors import InputError, listing
from ..support.files import StrPath
from ..support.runtime import logger, process_count
from .holdout import Fold
from .metrics import Accuracy
from .options import Options
from .setup import Setup, set_up
from .teaching import with_people_repeated
from .validation import mix, score

ONE_FIT = {"folds": 1}
# Arguments that `with_recipe`'s optimiser and schedule would not follow.
RECIPES_OWN = (
    "num_train",
    "per_device_train",
    "gradient_accum",
    "learning",
    "weight",
    "optim",
    "adam",
    "lr_",
    "warmup",
)


def prepare(data: Any, *, eval: Any = None, device: Device = AUTO, **options: Unpack[Options]) -> "Parts":
    """Read, encode and split the data and build a model, with the arguments, steps and cache of `train`.

    Returns the keywords for `Trainer(args=..., **parts)`. Without `eval`, part of `data` is held out.
    """
    options["settings"] = ONE_FIT | dict(options.get("settings") or {})
    return Parts(set_up(data, eval, options, device))


class Parts(dict[str, Any]):
    """`model`, `processing_class`, `data_collator`, `train_dataset`, `eval_dataset` and `compute_metrics`."""

    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        training, validation = setup.folds[0]
        factory = setup.build(training)
        start = factory.start(Fold(training, None), setup.options.get("seed", 0), setup.device)
        model = start.model
        choices = validation.choices if validation else []
        if unlisted := Offer(model, start.processor, choices, cached_vectors(start.processor)).extra:
            model.append_rows(unlisted, start.processor)  # `Trainer` needs a label for every choice
        self.answerer = Answerer(model, sort_words(model, start.processor), start.text_states)
        self.asked = [training, *filter(None, [validation])]
        self.collator = VQACollator(self.answerer.processor, model.config, allow_unknown=True)
        self._update_collator()
        self.fit = factory.ready_to_train(self.answerer, training)
        targets = map(AnswerList.of(model.config).targets, training.columns["answers"])
        if unknown := sum(not one for one in targets):
            logger.warning(f"{unknown:,} questions have only answers that are too rare, and teach that none is right.")
        super().__init__(
            model=model,
            processing_class=self.answerer.processor,
            data_collator=self.collator,
            train_dataset=with_people_repeated(training),
            eval_dataset=validation and _to_score(validation),
            compute_metrics=Accuracy(self.collator, self.asked),
        )

    def with_recipe(self, output_dir: StrPath, **arguments: Any) -> dict[str, Any]:
        """All of `Trainer`'s keywords, with the recipe's `args` and `optimizers`.

        `arguments` go to `TrainingArguments`.
        """
        from .arguments import trainer_options

        if taken := [name for name in arguments if name.startswith(RECIPES_OWN)]:
            raise InputError(
                f"The recipe sets {listing(taken)}. Give `prepare` its epochs, batch_size, learning_rate or settings."
            )
        recipe, seed = self.setup.recipe, self.setup.options.get("seed", 0)
        pieces = process_count() * recipe.accumulation_steps
        recipe = replace(recipe, batch_size=max(recipe.batch_size // pieces, 1) * pieces)
        steps = -(-len(self["train_dataset"]) // recipe.batch_size)
        return trainer_options(self, recipe, steps, Path(output_dir), seed, **{"save_total_limit": 2} | arguments)

    def dataset(self, data: Any) -> Questions:
        """Further data, encoded for `trainer.evaluate` or `trainer.predict`."""
        reader, processor = self.setup.reader, self.answerer.processor
        self.asked.append(
            questions := reader.join(reader.examples(data, None), processor.encoder, processor.question_encoder)
        )
        check_fit(self.answerer.model, processor, questions)
        self._update_collator()
        return questions

    def mix(self) -> dict[str, Any] | None:
        """The last step: blend the trained weights with those of the start, and calibrate the scores, in place.

        Returns the scores that `train` prints. No question is scored with a blend that it helped to choose.
        """
        model = self.answerer.model
        if hasattr(model, "peft_config"):
            raise InputError("An adapter cannot be blended. First: trainer.model = trainer.model.merge_and_unload()")
        fold = self.setup.folds[0]
        mixed = mix([self.fit], [fold], self.setup.recipe.calibrate)
        scores = score(mixed, {})
        mixed.blend_for(self.fit, fold.training).fold_into(model, self.fit.start)
        self.fit = self.fit._replace(start=None)
        return scores

    def _update_collator(self) -> None:
        model = self.answerer.model
        processor = self.answerer.processor
        texts = (text for part in self.asked for text in part.columns["question"])
        self.collator.text_states = frozen_text_states(model, processor, texts)
        self.collator.question_inputs = question_inputs(processor, *self.asked)
        self.collator.regions = ChainMap(*(part.regions for part in self.asked))  # type: ignore[arg-type]


def _to_score(questions: Questions) -> Questions:
    """People's rows, if there are any, as the command scores them."""
    questions = questions.select(judged_rows(questions))
    return replace(questions, columns=questions.columns | {"answers": references_of(questions)})
