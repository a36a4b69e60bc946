"""The fits of one run, with the scoring and calibration between them."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from transformers import set_seed

from ..answering.answerer import Answerer, check_fit
from ..evaluation.calibration import MIN_QUESTIONS
from ..evaluation.summary import judged_rows
from ..features.joining import Questions
from ..questions.answer_list import AnswerList
from ..support.devices import training_precision
from ..support.files import read_json, write_json
from ..support.runtime import agreed, is_main_process, logger
from .building import Blueprint
from .holdout import Fold
from .recipe import NO_ENCODER, Recipe
from .rehearsal import Rehearsal
from .teaching import with_people_repeated
from .text_states import frozen_text_states
from .verdict import FoldsAnswerer, verdict


def fit_stages(
    blueprint: Blueprint,
    recipe: Recipe,
    questions: Questions,
    folds: list[Fold],
    checkpoints: Path,
    seed: int,
    device: torch.device,
    rehearsal: Rehearsal | None,
) -> tuple[Answerer, dict[str, Any]]:
    """Fit each fold, score and calibrate, and then perhaps fit afresh on all of `questions`.

    Also returns fields of the `History`.
    """
    from .stopping import peak_epochs
    from .trainer import fit  # `Trainer` takes seconds to import

    training, validation = folds[0]
    holds_out = training is not questions
    set_seed(seed)
    first = Answerer(blueprint.build(training, False).to(device), blueprint.processor)
    for part in filter(None, (questions, None if holds_out else validation)):
        check_fit(first.model, first.processor, part)
    logger.info(_announcement(recipe, first, folds))
    texts = questions.columns["question"] + (validation.columns["question"] if validation else [])
    texts += rehearsal.old.columns["question"] if rehearsal else []
    first.text_states = frozen_text_states(first.model, first.processor, texts)
    # Training through a grounder's share learns to drown it out. Only a few corrections must, and only where they are.
    share, corrects = first.model.config.grounder_share, len(questions) < MIN_QUESTIONS
    if rehearsal and share and corrects:
        rehearsal = rehearsal.as_answered_by(first)

    def fitted(stage: str, fold: Fold, blind: bool = False) -> tuple[Answerer, list[dict[str, float]]]:
        set_seed(seed)
        model = first.model if stage == "first" else blueprint.build(fold.training, blind).to(device)
        if first.text_states is not None:
            model.model.words = first.model.model.words  # it is frozen, so the fits can share one
        # An answer that only the held-out questions gave is on the list, but must not help to score them.
        barred = _untaught(model, blueprint, fold.training) if holds_out and fold.validation else None
        answerer = replace(first, model=model, barred=barred)
        taught = with_people_repeated(fold.training)
        taught = rehearsal.mixed_into(taught) if rehearsal else taught
        watched = fold.validation and fold.validation.select(judged_rows(fold.validation))
        own = replace(recipe, stop_early=recipe.stop_early and refits and stage == "first")
        model.config.grounder_share = share * corrects
        log = fit(answerer, own, taught, watched, checkpoints / stage, seed)
        model.config.grounder_share = share
        return answerer, log

    refits, saved_result = recipe.final_fit and holds_out, checkpoints / "first" / "result.json"
    if not (record := refits and agreed(_earlier_result(saved_result))):
        runs = [fitted("first", folds[0])]
        record = {"history": runs[0][1], "scores": None, "scored_weights": None}
        if (
            recipe.stop_early
            and refits
            and validation
            and (peak := peak_epochs(runs[0][1], len(judged_rows(validation))))
        ):
            logger.info(f"The held-out accuracy fell after epoch {peak}, so every fit is now planned for that many.")
            recipe, record["stopped_after"] = replace(recipe, epochs=peak), peak
            runs = [fitted("shortened", folds[0])]
        runs += [fitted(f"fold-{n}", fold) for n, fold in enumerate(folds[1:], 2)]
        if parts := [fold.validation for fold in folds if fold.validation]:
            blind = None
            if recipe.question_only and recipe.epochs and not first.model.config.blind:
                fits = [fitted(f"blind-{n}", fold, blind=True)[0] for n, fold in enumerate(folds, 1)]
                blind = FoldsAnswerer(fits, parts)
            answerer = FoldsAnswerer([answerer for answerer, _ in runs], parts)
            record |= verdict(answerer, blind, may_calibrate=recipe.calibrate and recipe.epochs > 0)
        config = runs[0][0].model.config
        record["calibration"] = [config.logit_scale, config.logit_shift, config.logit_knee]
        record["grounder_share"] = config.grounder_share
        if is_main_process():
            write_json(saved_result, record)
    recipe = replace(recipe, epochs=record.get("stopped_after", recipe.epochs))
    final = fitted("final", Fold(questions, None))[0] if refits else first
    final.model.config.set_calibration(*record["calibration"])
    final.model.config.grounder_share = record.get("grounder_share", 0.0)
    return final, record | {"refitted": refits}


def _earlier_result(file: Path) -> dict[str, Any] | None:
    """One that is damaged, or does not say whose scores it holds, is worked out again from the checkpoint."""
    with suppress(OSError, ValueError):
        return result if "scored_weights" in (result := read_json(file)) else None
    return None


def _untaught(model: Any, blueprint: Blueprint, training: Questions) -> list[int]:
    answers = AnswerList.of(model.config)
    untaught = set(range(len(answers.names))) - blueprint.known_answers
    for references in training.columns["answers"]:
        if not untaught:
            break
        untaught -= answers.targets(references).keys()
    return sorted(untaught) if len(untaught) < len(answers.names) else []


def _announcement(recipe: Recipe, answerer: Answerer, folds: list[Fold]) -> str:
    model, processor = answerer.model, answerer.processor
    words = f"{model.config.vocab_size:,} word vectors"
    if model.config.text_encoder_config:
        words = "the saved model's text encoder" if recipe.text_encoder == NO_ENCODER else recipe.text_encoder
    return (
        f"Recipe {recipe.name}: {recipe.model} with {model.num_parameters(only_trainable=True):,} trainable parameters "
        f"and {model.config.num_labels:,} answers; {recipe.epochs} epochs at batch {recipe.batch_size} and rate "
        f"{recipe.learning_rate:.2g}.\nQuestions: {words}. Images: "
        f"{processor.encoder.identity if processor.encoder else processor.feature_source}.\n"
        + (f"Prior over the answers: {processor.grounder.identity}.\n" if processor.grounder else "")
        + f"{len(folds[0].training):,} questions to train on and {len(folds[0].validation or []):,} to score on"
        + (f", in each of {len(folds)} folds.\n" if len(folds) > 1 else ".\n")
        + f"Device: {model.device}, {training_precision(model.device)}."
    )
