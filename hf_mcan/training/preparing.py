"""`prepare`: what `train` would fit, as keywords for a `Trainer` of the user's own."""

from collections import ChainMap
from dataclasses import replace
from pathlib import Path
from typing import Any, Unpack

import numpy as np

from ..answering.answerer import Answerer, check_fit
from ..answering.collator import VQACollator
from ..answering.text_states import frozen_text_states
from ..evaluation.summary import judged_rows, percent, references_of
from ..features.answer_vectors import cached_vectors
from ..features.grounding import grounder_scores
from ..features.joining import Questions
from ..models.choices import offering
from ..questions.answer_list import AnswerList
from ..questions.answers import ANNOTATORS, agreement_score
from ..questions.references import Votes
from ..saving.words import sort_words
from ..support.devices import AUTO, Device
from ..support.errors import InputError, listing
from ..support.files import StrPath
from ..support.runtime import logger, process_count
from .holdout import Fold
from .options import Options
from .setup import Setup, set_up
from .teaching import with_people_repeated
from .validation import mix, score

ONE_FIT = {"folds": 1, "rehearsal": 0}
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
        self.setup, self.is_mixed, (training, validation) = setup, False, setup.folds[0]
        start = setup.build(training).start(Fold(training, None), setup.options.get("seed", 0), setup.device)
        choices = validation.choices if validation else []
        model, processor = offering(start.model, start.processor, choices, cached_vectors(start.processor))
        self.answerer = Answerer(model, sort_words(model, processor), start.text_states)
        self.collator, self.asked = VQACollator(self.answerer.processor), [training, *filter(None, [validation])]
        self._update_collator()
        targets = map(AnswerList.of(model.config).targets, training.columns["answers"])
        if unknown := sum(not one for one in targets):
            logger.warning(f"{unknown:,} questions have only answers that are too rare, and teach that none is right.")
        super().__init__(
            model=model,
            processing_class=self.answerer.processor,
            data_collator=self.collator,
            train_dataset=with_people_repeated(training),
            eval_dataset=validation and _to_score(validation),
            compute_metrics=self._metrics,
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
        self.asked.append(questions := reader.join(reader.examples(data, None), processor.encoder, processor.grounder))
        check_fit(self.answerer.model, processor, questions)
        self._update_collator()
        return questions

    def mix(self) -> dict[str, Any] | None:
        """After training, give the model its other experts and calibrate it, in place. It is the last step.

        Returns the scores that `train` prints, of which none comes from the questions that fitted its mix.
        """
        model, processor, setup = self.answerer.model, self.answerer.processor, self.setup
        if hasattr(model, "peft_config"):
            raise InputError("An adapter cannot hold a mix. First: trainer.model = trainer.model.merge_and_unload()")
        mixed = mix([self.answerer], setup.folds[:1], setup.grounder, setup.recipe.probe, setup.recipe.calibrate)
        scores, final = score(mixed, {}), mixed.apply(self.answerer, setup.folds[0].training)
        for name in ("config", "classifier", "answer_text", "probe", "mix"):
            setattr(model, name, getattr(final.model, name))
        processor.grounder, processor.answers = final.processor.grounder, final.processor.answers
        self.is_mixed = True
        self._update_collator()
        return scores

    def _update_collator(self) -> None:
        model, processor = self.answerer.model, self.answerer.processor
        texts = frozen_text_states(model, processor, (one for part in self.asked for one in part.columns["question"]))
        parts = self.asked[1:] if self.is_mixed else self.asked  # decoding the training questions is most of the work
        grounded = [None, *(grounder_scores(processor, part) for part in parts)][-1]  # the last sees them all
        regions: Any = ChainMap(*(part.regions for part in self.asked))  # type: ignore[arg-type]
        self.collator.__init__(processor, model.config, regions, texts, grounded=grounded, allow_unknown=True)  # type: ignore[misc]

    def _metrics(self, prediction: Any) -> dict[str, float]:
        labels, best = prediction.label_ids, prediction.predictions.argmax(1)
        earned = labels[np.arange(len(best)), best]
        if not self.collator.vote_shares:
            return {"accuracy": percent(earned)}
        if isinstance(self.asked[-1].columns["answers"][0], Votes):
            return {"accuracy": percent([agreement_score(round(ANNOTATORS * share)) for share in earned])}
        return {"accuracy": percent(earned / labels.max(1).clip(min=1e-9))}


def _to_score(questions: Questions) -> Questions:
    """People's rows, if there are any, as the command scores them."""
    questions = questions.select(judged_rows(questions))
    return replace(questions, columns=questions.columns | {"answers": references_of(questions)})
