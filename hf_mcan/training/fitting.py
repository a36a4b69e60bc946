"""The fits of one run: a network for each fold, the baselines, and the final one."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ..answering.answerer import Answerer
from ..evaluation.summary import judged_rows, percent
from ..features.joining import Questions
from ..support.files import StrPath
from ..support.runtime import logger
from .blending import Blend, Fit
from .holdout import Fold
from .setup import Setup
from .teaching import people_alone, with_people_repeated
from .validation import FoldsAnswerer, Mixed, mix

Log = list[dict[str, float]]


@dataclass
class Validated:
    """What the folds showed. `questions` are all that the final network is to be trained on."""

    questions: Questions
    folds: list[Fold]
    first: Fit
    mixed: Mixed
    log: Log
    refits: bool


class Fitter:
    """Each fit has a folder under `checkpoints`, from which it goes on after an interruption."""

    def __init__(self, setup: Setup, checkpoints: StrPath) -> None:
        self.setup = setup
        self.checkpoints = Path(checkpoints)
        self.seed = setup.options.get("seed", 0)
        self.factory = setup.build(setup.questions)
        self.stopped_after: int | None = None  # the epochs of every later fit, if the first peaked early
        self.blend = Blend()  # of the final model

    def fit(self, stage: str, fold: Fold, stops: bool = False) -> tuple[Fit, Log]:
        from .trainer import train_with_recipe  # `Trainer` takes seconds to import

        recipe = replace(self.setup.recipe, stop_early=stops, epochs=self.stopped_after or self.setup.recipe.epochs)
        fit = self.factory.ready_to_train(self.factory.start(fold, self.seed, self.setup.device), fold.training)
        watched = fold.validation and fold.validation.select(judged_rows(fold.validation))
        taught = with_people_repeated(fold.training)
        return fit, train_with_recipe(fit.answerer, recipe, taught, watched, self.checkpoints / stage, self.seed)

    def cross_validate(self, calibrates: bool = True) -> Validated:
        """Fit and blend each fold. A teacher's rows are kept only if people's held-out rows show that they help."""
        from .stopping import peak_epochs

        recipe = self.setup.recipe
        questions = self.setup.questions
        folds = self.setup.folds
        training, validation = folds[0]
        refits = recipe.final_fit and training is not questions
        stops = recipe.stop_early and refits
        first, log = self.fit("first", folds[0], stops)
        if stops and validation and (peak := peak_epochs(log, len(judged_rows(validation)))):
            logger.info(f"The held-out accuracy fell after epoch {peak}, so every fit is now planned for that many.")
            self.stopped_after = peak
            first = self.fit("shortened", folds[0])[0]
        fits = [first, *(self.fit(f"fold-{n}", fold)[0] for n, fold in enumerate(folds[1:], 2))]
        best = Validated(questions, folds, first, mix(fits, folds, calibrates), log, refits)

        people: Any = [Fold(people_alone(one), held) for one, held in folds] if questions.is_taught.any() else []
        if people and best.mixed.answerer and all(one and not held.is_taught.all() for one, held in people):
            fits = [self.fit(f"people-{n}", fold)[0] for n, fold in enumerate(people, 1)]
            mixed: Any = mix(fits, people, calibrates)
            both, alone = percent(best.mixed.answerer.earned()), percent(mixed.answerer.earned())
            logger.info(f"With the teacher's rows {both:.1f}%, without them {alone:.1f}%. The better is kept.")
            if alone >= both:
                return replace(best, questions=people_alone(questions), folds=people, first=fits[0], mixed=mixed)
        return best

    def baselines(self, validated: Validated) -> dict[str, FoldsAnswerer]:
        """By their keys in the scores: a model that never sees the pictures, and the one that was started from."""
        recipe = self.setup.recipe
        folds = validated.folds
        held = [validation for _, validation in folds if validation]
        found = {}
        if held and recipe.question_only and recipe.epochs and not recipe.config.get("blind"):
            blind = Fitter(self.setup.question_only(self.stopped_after), self.checkpoints)
            fits = [blind.fit(f"blind-{n}", fold)[0].answerer for n, fold in enumerate(folds, 1)]
            found["question_only_accuracy"] = FoldsAnswerer(fits, held)
        if held and self.setup.parent:
            fits = [self.factory.start(fold, self.seed, self.setup.device) for fold in folds]
            found["parent_accuracy"] = FoldsAnswerer(fits, held)
        return found

    def final(self, validated: Validated) -> tuple[Answerer, Questions]:
        """The model to save, blended and calibrated, and the questions that trained it."""
        training = validated.questions if validated.refits else validated.folds[0].training
        fit = self.fit("final", Fold(training, None))[0] if validated.refits else validated.first
        self.blend = validated.mixed.blend_for(fit, training)
        if fit.start:
            logger.info(f"The model has {self.blend.share:.0%} of the tuned weights, and the rest from its start.")
        return self.blend.applied_to(fit), training
