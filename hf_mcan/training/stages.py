"""The fits of one run, with the scoring and calibration between them."""

from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from transformers import set_seed

from ..answering.answerer import Answerer, check_fit
from ..evaluation import calibration
from ..evaluation.summary import Outcome, summarize
from ..features.joining import Questions
from ..questions.answer_list import AnswerList
from ..saving.history import weights_digest
from ..support.devices import training_precision
from ..support.files import read_json, write_json
from ..support.runtime import agreed, is_main_process, logger
from .building import Blueprint
from .recipe import NO_ENCODER, Recipe
from .text_models import frozen_text_states


@dataclass
class Split:
    """`training` is `everything` less what was held out. `validation` is that, or the user's own, or nothing."""

    everything: Questions
    training: Questions
    validation: Questions | None


def fit_stages(
    blueprint: Blueprint, recipe: Recipe, split: Split, checkpoints: Path, seed: int, device: torch.device
) -> tuple[Answerer, dict[str, Any]]:
    """Fit, score and calibrate, and then perhaps fit afresh on everything. Also returns fields of the `History`."""
    from .trainer import fit  # `Trainer` takes seconds to import

    everything, training, validation = split.everything, split.training, split.validation
    set_seed(seed)
    answerer = Answerer(blueprint.build(training).to(device), blueprint.processor)
    for part in filter(None, (everything, validation if training is everything else None)):
        check_fit(answerer.model, answerer.processor, part)
    logger.info(_announcement(recipe, answerer, split))
    texts = everything.columns["question"] + (validation.columns["question"] if validation else [])
    answerer.text_states = frozen_text_states(answerer.model, answerer.processor, texts)

    refits = recipe.final_fit and len(training) < len(everything)
    first_result = checkpoints / "first" / "result.json"
    if not (record := refits and agreed(_earlier_result(first_result))):
        # An answer that only the held-out questions gave is on the list, but must not help to score them.
        scored = replace(
            answerer, barred=_untaught(answerer, blueprint, training) if training is not everything else None
        )
        record = {"history": fit(scored, recipe, training, validation, checkpoints / "first", seed)}
        record |= _score(scored, recipe, validation)
        if is_main_process():
            write_json(first_result, record)
    if refits:
        set_seed(seed)
        answerer.model = blueprint.build(everything).to(device)
        fit(answerer, recipe, everything, None, checkpoints / "final", seed)
        answerer.model.config.logit_scale, answerer.model.config.logit_shift = record["calibration"]
    return answerer, record | {"refitted": refits}


def _earlier_result(file: Path) -> dict[str, Any] | None:
    """One that is damaged, or does not say whose scores it holds, is worked out again from the checkpoint."""
    with suppress(OSError, ValueError):
        return result if "scored_weights" in (result := read_json(file)) else None
    return None


def _untaught(answerer: Answerer, blueprint: Blueprint, training: Questions) -> list[int]:
    answers = AnswerList.of(answerer.model.config)
    untaught = set(range(blueprint.known_answers, len(answers.names)))
    for references in training.columns["answers"]:
        if not untaught:
            break
        untaught -= answers.targets(references).keys()
    return sorted(untaught) if len(untaught) < len(answers.names) else []


def _score(answerer: Answerer, recipe: Recipe, validation: Questions | None) -> dict[str, Any]:
    """Calibrate the model in place if there is enough to do it on, and score it."""
    config = answerer.model.config
    scores: dict[str, Any] | None = None
    if validation is not None:
        if calibrates := recipe.calibrate and recipe.epochs > 0 and len(validation) >= calibration.MIN_QUESTIONS:
            sample = validation.select(range(0, len(validation), -(-len(validation) // calibration.MAX_QUESTIONS)))
            logits = answerer.logits(sample)
            correct = torch.from_numpy(Outcome.scored(answerer.model.top_answers(logits, 1), sample).scores).float()
            scale, shift = calibration.fit_calibration(logits, correct, sigmoid=config.loss == "bce")
            config.logit_scale, config.logit_shift = config.logit_scale * scale, config.logit_shift * scale + shift
        scores = summarize(answerer, validation, Outcome.of(answerer, validation)) | {"calibrated": calibrates}
        if not calibrates:
            scores["cautions"].append(
                f"This run did not calibrate the answers' scores, which takes {calibration.MIN_QUESTIONS} new "
                "questions. They do not say how often an answer is right."
            )
    return {
        "scores": scores,
        "scored_weights": scores and weights_digest(answerer.model),
        "calibration": [config.logit_scale, config.logit_shift],
    }


def _announcement(recipe: Recipe, answerer: Answerer, split: Split) -> str:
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
        + f"{len(split.training):,} questions to train on and {len(split.validation or []):,} to score on.\n"
        f"Device: {model.device}, {training_precision(model.device)}."
    )
