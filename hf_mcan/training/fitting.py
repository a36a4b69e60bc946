"""The fits of one run: a network for each fold, the baselines, and the final one."""

from dataclasses import dataclass, replace
from pathlib import Path

import torch
from transformers import set_seed

from ..answering.answerer import Answerer, check_fit
from ..answering.text_states import frozen_text_states
from ..evaluation.summary import judged_rows, percent
from ..features.joining import Questions
from ..processing.grounder import Grounder
from ..questions.answer_list import AnswerList
from ..support.devices import training_precision
from ..support.files import StrPath
from ..support.runtime import logger
from .building import Parts
from .holdout import Fold
from .recipe import Recipe
from .teaching import people_alone, with_people_repeated
from .validation import FoldsAnswerer, Mixed, mix

Log = list[dict[str, float]]


@dataclass
class Validated:
    """What the folds showed. `questions` are all that the final network is to be trained on."""

    questions: Questions
    folds: list[Fold]
    first: Answerer
    mixed: Mixed
    log: Log
    refits: bool
    stopped_after: int | None


@dataclass
class Fitter:
    """Each fit has a folder under `checkpoints`, from which it goes on after an interruption."""

    parts: Parts
    recipe: Recipe
    checkpoints: StrPath
    seed: int = 0
    device: torch.device | str = "cpu"
    rehearsed: Questions | None = None

    def start(self, fold: Fold, blind: bool = False) -> Answerer:
        """An untrained network. An answer that only the held-out questions gave must not help to score them."""
        set_seed(self.seed)
        model = self.parts.model_init(fold.training, blind).to(self.device)
        counts = AnswerList.of(model.config).counts(fold.training.columns["answers"]) if fold.validation else []
        barred = [index for index, count in enumerate(counts) if not count and index >= self.parts.known_answers]
        return Answerer(model, self.parts.processor, self.parts.text_states, barred * (len(barred) < len(counts)))

    def fit(self, stage: str, fold: Fold, blind: bool = False, **changes: int | bool) -> tuple[Answerer, Log]:
        from .trainer import fit  # `Trainer` takes seconds to import

        answerer, recipe = self.start(fold, blind), replace(self.recipe, **{"stop_early": False} | changes)  # type: ignore[arg-type]
        watched = fold.validation and fold.validation.select(judged_rows(fold.validation))
        taught, folder = with_people_repeated(fold.training), Path(self.checkpoints, stage)
        return answerer, fit(answerer, recipe, taught, watched, folder, self.seed, self.rehearsed)

    def cross_validate(
        self, questions: Questions, folds: list[Fold], grounder: Grounder | None = None, learns: bool = True
    ) -> Validated:
        """Fit and mix each fold. A teacher's rows are kept only if people's held-out rows show that they help."""
        from .stopping import peak_epochs

        self._prepare(questions, folds)
        training, validation = folds[0]
        refits = self.recipe.final_fit and training is not questions
        first, log = self.fit("first", folds[0], stop_early=(stops := self.recipe.stop_early and refits))
        if peak := peak_epochs(log, len(judged_rows(validation))) if stops and validation else None:
            logger.info(f"The held-out accuracy fell after epoch {peak}, so every fit is now planned for that many.")
            first = self.fit("shortened", folds[0], epochs=peak)[0]
        epochs = peak or self.recipe.epochs
        fits = [first, *(self.fit(f"fold-{n}", fold, epochs=epochs)[0] for n, fold in enumerate(folds[1:], 2))]
        best = Validated(questions, folds, first, mix(fits, folds, grounder, learns), log, refits, peak)

        people = [Fold(people_alone(training), held) for training, held in folds] if questions.is_taught.any() else []
        if people and best.mixed.answerer and all(one and not held.is_taught.all() for one, held in people):  # type: ignore[union-attr]
            fits = [self.fit(f"people-{n}", fold, epochs=epochs)[0] for n, fold in enumerate(people, 1)]
            mixed = mix(fits, people, grounder, learns)
            both, alone = (percent(one.answerer.earned()) for one in (best.mixed, mixed))  # type: ignore[union-attr]
            logger.info(f"With the teacher's rows {both:.1f}%, without them {alone:.1f}%. The better is kept.")
            if alone >= both:
                return replace(best, questions=people_alone(questions), folds=people, first=fits[0], mixed=mixed)
        return best

    def baselines(self, validated: Validated) -> dict[str, FoldsAnswerer]:
        """By their keys in the scores: a model that never sees the pictures, and the one that was started from."""
        folds, found = validated.folds, {}
        epochs, held = validated.stopped_after or self.recipe.epochs, [one for _, one in folds if one]
        if held and self.recipe.question_only and epochs and not validated.first.model.config.blind:
            fits = [self.fit(f"blind-{n}", fold, True, epochs=epochs)[0] for n, fold in enumerate(folds, 1)]
            found["question_only_accuracy"] = FoldsAnswerer(fits, held)
        if held and self.parts.known_answers:
            found["parent_accuracy"] = FoldsAnswerer([self.start(fold) for fold in folds], held)
        return found

    def final(self, validated: Validated) -> tuple[Answerer, Questions]:
        """The model to save, with its mix, and the questions that trained it."""
        if not validated.refits:
            return validated.mixed.apply(validated.first, training := validated.folds[0].training), training
        epochs = validated.stopped_after or self.recipe.epochs
        network = self.fit("final", Fold(validated.questions, None), epochs=epochs)[0]
        return validated.mixed.apply(network, validated.questions), validated.questions

    def _prepare(self, questions: Questions, folds: list[Fold]) -> None:
        """Check the data against the network, say what will be trained, and encode the questions' words."""
        (training, validation), recipe, processor = folds[0], self.recipe, self.parts.processor
        model = self.start(Fold(training, None)).model
        for part in filter(None, (questions, validation if training is questions else None)):
            check_fit(model, processor, part)
        logger.info(
            f"Recipe {recipe.name}: {recipe.model} with {model.num_parameters(only_trainable=True):,} trainable "
            f"parameters and {model.config.num_labels:,} answers; {recipe.epochs} epochs at batch {recipe.batch_size} "
            f"and rate {recipe.learning_rate:.2g}.\n"
            f"Images: {processor.encoder.identity if processor.encoder else processor.feature_source}.\n"
            f"{len(training):,} questions to train on and {len(validation or []):,} to score on"
            + (f", in each of {len(folds)} folds.\n" if len(folds) > 1 else ".\n")
            + f"Device: {model.device}. The network trains in {training_precision(model.device)}."
        )
        if recipe.holdout and not validation:
            logger.warning(
                "There is no score, since no picture or group can be held out without taking most of the data."
            )
        texts = [text for one in (questions, validation, self.rehearsed) if one for text in one.columns["question"]]
        self.parts.text_states = frozen_text_states(model, processor, texts)
