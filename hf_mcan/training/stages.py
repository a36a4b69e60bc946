"""The fits of one run, with the scoring and calibration between them."""

from typing import Any

import torch
from transformers import set_seed

from ..answering.answerer import Answerer, check_fit
from ..evaluation import calibration
from ..evaluation.summary import Outcome, summarize
from ..features.joining import Questions
from ..support.files import read_json, write_json
from ..support.runtime import is_main_process, logger
from .building import Start
from .recipes import NO_ENCODER, Recipe
from .run_folder import RunFolder
from .text_encoders import frozen_text_states


def fit_stages(
    start: Start,
    recipe: Recipe,
    questions: Questions,
    training: Questions,
    validation: Questions | None,
    folder: RunFolder,
    seed: int,
) -> tuple[Answerer, dict[str, Any]]:
    """Fit on `training`, score and calibrate on `validation`, and then perhaps fit afresh on all of `questions`."""
    from .trainer import fit  # `Trainer` takes seconds to import

    make, processor = start
    set_seed(seed)
    answerer = Answerer(make(training), processor)
    for part in filter(None, (questions, None if training is not questions else validation)):
        check_fit(answerer.model, processor, part)
    logger.info(_announcement(recipe, answerer, training, validation))
    texts = questions.columns["question"] + (validation.columns["question"] if validation else [])
    answerer.text_states = frozen_text_states(answerer.model, processor, texts)

    refits = recipe.final_fit and len(training) < len(questions)
    first_result = folder.checkpoints / "first" / "result.json"
    if refits and first_result.exists():
        record = read_json(first_result)
    else:
        record = {"history": fit(answerer, recipe, training, validation, folder.checkpoints / "first", seed)}
        record |= _score(answerer, recipe, validation)
        if is_main_process():
            write_json(first_result, record)
    if refits:
        set_seed(seed)
        answerer.model = make(questions)
        fit(answerer, recipe, questions, None, folder.checkpoints / "final", seed)
        answerer.model.config.logit_scale, answerer.model.config.logit_shift = record["calibration"]
    counts = {
        "questions": len(questions if refits else training),
        "parameters": answerer.model.num_parameters(only_trainable=True),
    }
    return answerer, counts | {"refitted": refits} | record


def _score(answerer: Answerer, recipe: Recipe, validation: Questions | None) -> dict[str, Any]:
    """Calibrate the model in place if there is enough to do it on, and score it."""
    config, scores = answerer.model.config, None
    if validation is not None:
        if recipe.calibrate and recipe.epochs and len(validation) >= calibration.MIN_QUESTIONS:
            sample = validation.select(range(0, len(validation), -(-len(validation) // calibration.MAX_QUESTIONS)))
            logits = answerer.logits(sample)
            correct = torch.from_numpy(Outcome.scored(answerer.model.top_answers(logits, 1), sample).scores).float()
            scale, shift = calibration.fit_calibration(logits, correct, sigmoid=config.loss == "bce")
            config.logit_scale, config.logit_shift = config.logit_scale * scale, config.logit_shift * scale + shift
        scores = summarize(answerer, validation, Outcome.of(answerer, validation))
    return {"scores": scores, "calibration": [config.logit_scale, config.logit_shift]}


def _announcement(recipe: Recipe, answerer: Answerer, training: Questions, validation: Questions | None) -> str:
    model, processor = answerer.model, answerer.processor
    words = f"{model.config.vocab_size:,} word vectors"
    if model.config.text_encoder_config:
        words = "the saved model's text encoder" if recipe.text_encoder == NO_ENCODER else recipe.text_encoder
    return (
        f"Recipe {recipe.name}: {recipe.model} with {model.num_parameters(only_trainable=True):,} trainable parameters "
        f"and {model.config.num_labels:,} answers; {recipe.epochs} epochs at batch {recipe.batch_size} and rate "
        f"{recipe.learning_rate:.2g}.\nQuestions: {words}. Images: "
        f"{processor.encoder.identity if processor.encoder else processor.feature_source}.\n"
        f"{len(training):,} questions to train on and {len(validation or []):,} to score on."
    )
