"""The fits of one run: a network for each fold, the baselines, and the final one."""

from dataclasses import dataclass, replace
from pathlib import Path

from ..answering.predictor import Predictor
from ..building.model_init import Fit
from ..evaluation.summary import judged_rows, percent
from ..features.joining import Fold, Questions
from ..support.files import StrPath
from ..support.runtime import logger
from .blending import Blend
from .holdout import people_alone, with_people_repeated
from .setup import Setup, build
from .validation import Mixed, OutOfFoldPredictor, mix

Log = list[dict[str, float]]


@dataclass
class CrossValidation:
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
        self.model_init = build(setup, setup.questions)
        self.stopped_after: int | None = None  # the epochs of every later fit, if the first peaked early
        self.blend = Blend()  # of the final model

    def fit(self, stage: str, fold: Fold, stops: bool = False) -> tuple[Fit, Log]:
        from .trainer import train_with_recipe  # `Trainer` takes seconds to import

        settings = self.setup.plan.training
        settings = replace(settings, epochs=self.stopped_after or settings.epochs)
        fit = self.model_init.ready_to_train(self.model_init.start(fold, self.setup.seed, self.setup.device))
        watched = fold.validation and fold.validation.select(judged_rows(fold.validation))
        taught = with_people_repeated(fold.training)
        folder = self.checkpoints / stage
        return fit, train_with_recipe(fit.predictor, settings, taught, watched, folder, self.setup.seed, stops=stops)

    def cross_validate(self, calibrates: bool = True) -> CrossValidation:
        """Fit and blend each fold. A teacher's rows are kept only if people's held-out rows show that they help."""
        from .callbacks import peak_epochs

        settings = self.setup.plan.validation
        questions = self.setup.questions
        folds = self.setup.folds
        training, validation = folds[0]
        refits = settings.final_fit and training is not questions
        stops = settings.stop_early and refits
        first, log = self.fit("first", folds[0], stops)
        if stops and validation and (peak := peak_epochs(log, len(judged_rows(validation)))):
            logger.info(f"The held-out accuracy fell after epoch {peak}, so every fit is now planned for that many.")
            self.stopped_after = peak
            first = self.fit("shortened", folds[0])[0]
        fits = [first, *(self.fit(f"fold-{n}", fold)[0] for n, fold in enumerate(folds[1:], 2))]
        best = CrossValidation(questions, folds, first, mix(fits, folds, calibrates), log, refits)

        return self._without_teacher(best, calibrates) or best

    def _without_teacher(self, both: CrossValidation, calibrates: bool) -> CrossValidation | None:
        """The same on people's rows alone, if they score as well as they do with the teacher's."""
        if not both.questions.is_taught.any() or both.mixed.predictor is None:
            return None
        folds = [Fold(people_alone(training), held) for training, held in both.folds]
        if not all(training and held and not held.is_taught.all() for training, held in folds):
            return None
        fits = [self.fit(f"people-{n}", fold)[0] for n, fold in enumerate(folds, 1)]
        mixed = mix(fits, folds, calibrates)
        assert mixed.predictor is not None
        together = percent(both.mixed.predictor.earned())
        alone = percent(mixed.predictor.earned())
        logger.info(f"With the teacher's rows {together:.1f}%, without them {alone:.1f}%. The better is kept.")
        if alone < together:
            return None
        return replace(both, questions=people_alone(both.questions), folds=folds, first=fits[0], mixed=mixed)

    def baselines(self, validated: CrossValidation) -> dict[str, OutOfFoldPredictor]:
        """By their keys in the scores: a model that never sees the pictures, and the one that was started from."""
        plan = self.setup.plan
        folds = validated.folds
        held = [validation for _, validation in folds if validation]
        found = {}
        if held and plan.validation.question_only and plan.training.epochs and not plan.model.config.get("blind"):
            blind = Fitter(self.setup.question_only(self.stopped_after), self.checkpoints)
            fits = [blind.fit(f"blind-{n}", fold)[0].predictor for n, fold in enumerate(folds, 1)]
            found["question_only_accuracy"] = OutOfFoldPredictor(fits, held)
        if held and self.setup.parent:
            fits = [self.model_init.start(fold, self.setup.seed, self.setup.device) for fold in folds]
            found["parent_accuracy"] = OutOfFoldPredictor(fits, held)
        return found

    def final(self, validated: CrossValidation) -> tuple[Predictor, Questions]:
        """The model to save, blended and calibrated, and the questions that trained it."""
        training = validated.questions if validated.refits else validated.folds[0].training
        fit = self.fit("final", Fold(training, None))[0] if validated.refits else validated.first
        self.blend = validated.mixed.blend_for(fit, training)
        if fit.start:
            logger.info(f"The model has {self.blend.share:.0%} of the tuned weights, and the rest from its start.")
        return self.blend.applied_to(fit), training
