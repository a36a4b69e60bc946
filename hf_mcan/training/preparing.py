"""`prepare`: what `train` would fit, as keywords for a `Trainer` of the user's own."""

from collections import ChainMap
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Unpack

import numpy as np
import torch
from transformers import EvalPrediction

from ..answering.collator import VQACollator
from ..answering.predictor import Predictor, check_fit
from ..answering.text_states import frozen_text_states
from ..evaluation.summary import Scores, judged_rows, percent, references_of
from ..features.answer_vectors import cached_vectors
from ..features.joining import Fold, Questions
from ..features.processor_cache import cache_questions
from ..models.answers import Offer
from ..planning.settings import Options
from ..questions.answer_list import AnswerList
from ..questions.answers import ANNOTATORS, agreement_score
from ..questions.examples import Data
from ..questions.references import Votes
from ..saving.words import sort_words
from ..support.devices import AUTO, Device
from ..support.errors import InputError, listing
from ..support.files import StrPath
from ..support.runtime import logger, process_count
from .guarding import guard
from .holdout import with_people_repeated
from .setup import Setup, build, set_up
from .validation import mix, score

ONE_FIT = {"folds": 1}
# Arguments that `with_recipe`'s optimiser and schedule would not follow.
RECIPES_OWN = ("per_device_train", "gradient_accum", "optim", "lr_", "warmup_ratio", "warmup_steps")


def prepare(data: Data, *, eval: Data | None = None, device: Device = AUTO, **options: Unpack[Options]) -> "Parts":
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
        model_init = build(setup, training)
        start = model_init.start(Fold(training, None), setup.seed, setup.device)
        model = start.model
        choices = validation.choices if validation else []
        unlisted = Offer(model, start.processor, choices, cached_vectors(start.processor)).extra
        if unlisted:
            model.append_rows(unlisted, start.processor)  # `Trainer` needs a label for every choice
        self.predictor = Predictor(model, sort_words(model, start.processor), start.text_states)
        self.asked = [training, *filter(None, [validation])]
        self.collator = VQACollator(self.predictor.processor, model.config, allow_unknown=True)
        self._update_collator()
        self.fit = model_init.ready_to_train(self.predictor)
        targets = map(AnswerList.of(model.config).targets, training.columns["answers"])
        unknown = sum(not one for one in targets)
        if unknown:
            logger.warning(f"{unknown:,} questions have only answers that are too rare, and teach that none is right.")
        super().__init__(
            model=model,
            processing_class=self.predictor.processor,
            data_collator=self.collator,
            train_dataset=with_people_repeated(training),
            eval_dataset=validation and _to_score(validation),
            compute_metrics=Accuracy(self.collator, self.asked),
        )

    def with_recipe(self, output_dir: StrPath, **arguments: object) -> dict:
        """All of `Trainer`'s keywords, with the recipe's `args` and `optimizers`.

        `arguments` go to `TrainingArguments`.
        """
        from .arguments import trainer_options

        taken = [name for name in arguments if name.startswith(RECIPES_OWN)]
        if taken:
            raise InputError(
                f"The recipe sets {listing(taken)}. "
                "Give `prepare` its batch_size, or its optimizer and schedule as settings."
            )
        settings = self.setup.plan.training
        pieces = process_count() * settings.accumulation_steps
        settings = replace(settings, batch_size=max(settings.batch_size // pieces, 1) * pieces)
        steps = -(-len(self["train_dataset"]) // settings.batch_size)
        arguments = {"save_total_limit": 2} | arguments
        return trainer_options(self, settings, steps, Path(output_dir), self.setup.seed, **arguments)

    def dataset(self, data: Data) -> Questions:
        """Further data, encoded for `trainer.evaluate` or `trainer.predict`."""
        reader = self.setup.reader
        processor = self.predictor.processor
        questions = reader.join(reader.examples(data, None), processor.encoder, processor.question_encoder)
        self.asked.append(questions)
        check_fit(self.predictor.model, processor, questions)
        self._update_collator()
        return questions

    def mix(self) -> Scores | None:
        """The last step: blend the trained weights with those of the start, and calibrate the scores, in place.

        The model also learns what is familiar to it, and what precision it can promise.
        Returns the scores that `train` prints. No question is scored with a blend that it helped to choose.
        """
        model = self.predictor.model
        if hasattr(model, "peft_config"):
            raise InputError("An adapter cannot be blended. First: trainer.model = trainer.model.merge_and_unload()")
        fold = self.setup.folds[0]
        mixed = mix([self.fit], [fold], self.setup.plan.validation.calibrate)
        scores = score(mixed, {})
        mixed.blend_for(self.fit, fold.training).fold_into(model, self.fit.start)
        self.fit = self.fit._replace(start=None)
        automated = guard(self.predictor, fold.training, mixed.predictor, self.setup)
        return scores and scores | automated

    def _update_collator(self) -> None:
        model = self.predictor.model
        processor = self.predictor.processor
        texts = (text for part in self.asked for text in part.columns["question"])
        self.collator.text_states = frozen_text_states(model, processor, texts)
        cache_questions(processor, *self.asked)
        self.collator.regions = ChainMap(*(part.regions for part in self.asked))  # type: ignore[arg-type]


def _to_score(questions: Questions) -> Questions:
    """People's rows, if there are any, as the command scores them."""
    questions = questions.select(judged_rows(questions))
    return replace(questions, columns=questions.columns | {"answers": references_of(questions)})


class Accuracy:
    """Takes logits or the best answers' indices, whole or a batch at a time, as `Trainer`'s options give them."""

    def __init__(self, collator: VQACollator, asked: Sequence[Questions]) -> None:
        self.collator = collator
        self.asked = asked
        self.earned: list[float] = []

    def __call__(self, prediction: EvalPrediction, compute_result: bool = True) -> dict[str, float]:
        predictions = prediction.predictions
        labels = prediction.label_ids
        if not isinstance(labels, list):
            predictions = [predictions]
            labels = [labels]
        for batch in zip(predictions, labels, strict=True):
            self.earned += self._earned(*map(_as_array, batch))
        if not compute_result:
            return {}
        earned = self.earned
        self.earned = []
        return {"accuracy": percent(earned)}

    def _earned(self, predictions: np.ndarray, labels: np.ndarray) -> list[float]:
        earned = labels[np.arange(len(labels)), _best_answers(predictions, labels)]
        if not self.collator.vote_shares:
            return earned.tolist()
        if isinstance(self.asked[-1].columns["answers"][0], Votes):
            return [agreement_score(round(ANNOTATORS * share)) for share in earned]
        return (earned / labels.max(1).clip(min=1e-9)).tolist()


def _as_array(values: object) -> np.ndarray:
    if not isinstance(values, torch.Tensor):
        return np.asarray(values)
    return (values.float() if values.is_floating_point() else values).cpu().numpy()


def _best_answers(predictions: np.ndarray, labels: np.ndarray) -> np.ndarray:
    if predictions.dtype.kind in "iu" and predictions.size == len(labels):
        return predictions.reshape(-1)
    if predictions.shape == labels.shape and predictions.dtype.kind == "f":
        return predictions.argmax(1)
    raise InputError(
        "`preprocess_logits_for_metrics` must give a score for every answer, or the index of each question's best "
        f"answer. It gave {predictions.dtype} of shape {predictions.shape}."
    )
