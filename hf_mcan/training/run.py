"""`train`: reads the data, fits, scores, calibrates and saves."""

import hashlib
from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, Unpack

import numpy as np
import torch
from transformers import set_seed

from ..card import model_card
from ..data.examples import labelled
from ..data.features import stores_in
from ..data.questions import DataOptions, QuestionReader, Questions
from ..errors import InputError
from ..evaluation import calibration
from ..evaluation.evaluating import count_seen
from ..evaluation.inference import Answerer, check_fit
from ..evaluation.summary import Outcome, summarize
from ..families import family_of
from ..files import StrPath, read_json, whole_folder, write_json
from ..plots import plot_curves
from ..processing.encoder import DEFAULT_ENCODER, ImageEncoder
from ..runtime import is_main_process, logger, processes
from ..saved import load_model, load_seen, save_seen
from .answer_vectors import has_text_tower
from .building import Start, grown_model, new_model
from .holdout import hold_out
from .recipes import NO_ENCODER, SMALL_DATA, Recipe, choose_recipe, with_settings
from .run_folder import RECORD, RunFolder
from .text_encoders import frozen_text_states

FINE_TUNING_RATE = 0.3  # of the small-data recipe's


def train(
    data: Any,
    output: StrPath,
    *,
    eval: Any = None,
    eval_split: str | None = None,
    group_by: str | None = None,
    model: str | None = None,
    from_model: StrPath | None = None,
    recipe: str | None = None,
    encoder: StrPath | None = None,
    grid: int | None = None,
    image_size: int | None = None,
    text_encoder: StrPath | None = None,
    glove: StrPath | None = None,
    epochs: int | None = None,
    batch_size: int | None = None,
    learning_rate: float | None = None,
    settings: Mapping[str, Any] | None = None,
    seed: int = 0,
    resume: bool = False,
    overwrite: bool = False,
    **data_options: Unpack[DataOptions],
) -> dict[str, Any]:
    """Train a model and save it, whole, in `output`. Returns the record that is saved there as `training.json`.

    Args:
        data: What `load_examples` reads.
        eval, eval_split: Data to score and calibrate on; `eval_split` alone takes it from `data`'s source. Without
            either, part of `data` is held out.
        group_by: Hold out by this column, such as a patient, and not by image.
        model: The family; `mcan` by default.
        from_model: A saved model to fine-tune.
        recipe: `small-data`, `paper`, or a paper's recipe by name. By default, the size of the data decides.
        encoder, grid, image_size: The image encoder; see `ImageEncoder.from_name`.
        text_encoder: A pretrained question encoder, or "none" for word vectors.
        glove: A GloVe file that starts the word vectors.
        settings: Any field of `Recipe` or of the model's config.
        resume: Go on with the run in `output`, if there is one.
        overwrite: Replace a model in `output`, once the new one is ready.
    """
    folder = RunFolder(output, resume, overwrite)
    old, old_processor = load_model(from_model) if from_model else (None, None)
    if old and any(option is not None for option in (model, encoder, grid, image_size, text_encoder, glove)):
        raise InputError(f"With --from, the family and the encoders are those of {from_model}. Leave out their flags.")
    reader = QuestionReader(data_options, old.config.visual_feat_dim if old else None)
    examples = labelled(reader.examples(data, data_options.get("split"), group_by))
    eval_examples = (
        labelled(reader.examples(data if eval is None else eval, eval_split))
        if eval is not None or eval_split
        else None
    )
    image_encoder = old_processor.encoder if old_processor else choose_encoder(reader, encoder, grid, image_size)

    flags = {"epochs": epochs, "batch_size": batch_size, "learning_rate": learning_rate}
    flags["text_encoder"] = NO_ENCODER if glove and not text_encoder else text_encoder and str(text_encoder)  # type: ignore[assignment]
    changes = {name: value for name, value in flags.items() if value is not None} | dict(settings or {})
    texts = examples["question"][:]
    if old:
        chosen = _fine_tuning_recipe(old, recipe, texts, changes)
    else:
        chosen = _fitting_recipe(choose_recipe(recipe, model, texts), changes, image_encoder, glove)

    questions = reader.join(examples, image_encoder)
    if eval_examples is None:
        training, validation = hold_out(questions, chosen.holdout, group_by)
    else:
        training, validation = questions, reader.join(eval_examples, image_encoder)
    del examples, eval_examples, texts
    seen = np.concatenate([load_seen(from_model), questions.fingerprints])
    folder.start(
        {"data": describe(questions), "held_out": validation and describe(validation)}
        | {"features": questions.first_regions().encoder, "glove": glove and Path(glove).name, "seed": seed}
        | asdict(
            replace(
                chosen, workers=None, report_to="none", checkpoint_steps=None, text_encoder=_public(chosen.text_encoder)
            )
        )
    )
    if folder.is_finished:
        return folder.record()

    if old and old_processor:
        start = grown_model(old, old_processor, chosen, questions)
    else:
        start = new_model(chosen, questions, image_encoder, glove)
    answerer, record = _fit_stages(start, chosen, questions, training, validation, folder, seed)
    record = {"plan": folder.plan, "data": _source_names(data), "fine_tuned": old is not None} | record
    record["example_question"] = questions.columns["question"][0]
    if is_main_process():
        with whole_folder(folder.path) as draft:
            answerer.model.save_pretrained(draft)
            answerer.processor.save_pretrained(draft)
            save_seen(draft, seen)
            write_json(draft / RECORD, record)
            (draft / "README.md").write_text(model_card(answerer.model.config, answerer.processor, record), "utf-8")
            plot_curves(record["history"], draft / "curves.png")
        folder.discard_checkpoints()
    processes().wait_for_everyone()
    return record


def choose_encoder(
    reader: QuestionReader, name: StrPath | None, grid: int | None, size: int | None
) -> ImageEncoder | None:
    """The encoder that the model will carry. For ready-made features, the one that made them, if that is known."""
    if reader.features is None:
        return ImageEncoder.from_name(str(name or DEFAULT_ENCODER), grid, size)
    settings = next((store.encoder_settings for store in stores_in(reader.features)), None)
    maker = ImageEncoder(**settings) if settings else None
    if name is None and grid is None and size is None:
        return maker
    if maker is None:
        raise InputError("The features come from feature files, so --encoder, --grid and --image-size do not apply.")
    asked = ImageEncoder.from_name(str(name or maker.name), grid or maker.grid, size or maker.image_size)
    if asked.identity != maker.identity:
        raise InputError(f"The features come from {maker.identity}, not from {asked.identity}.")
    return asked


def _fitting_recipe(
    recipe: Recipe, changes: dict[str, Any], encoder: ImageEncoder | None, glove: StrPath | None
) -> Recipe:
    """Apply the user's changes, and drop what the recipe cannot have with these encoders."""
    has_text_encoder = changes.get("text_encoder", recipe.text_encoder) != NO_ENCODER
    if glove and has_text_encoder:
        raise InputError("Give --glove or --text-encoder, not both.")
    config = dict(recipe.config)
    if has_text_encoder and recipe.model == "mcan":
        config["question_encoder"] = "linear"
    if not has_text_encoder and (not glove or recipe.name == SMALL_DATA):
        config.pop("freeze_words", None)
    if not has_text_tower(encoder):
        config.pop("answer_prior", None)
        config.pop("answer_vectors", None)
    return with_settings(replace(recipe, config=config), changes)


def _fine_tuning_recipe(old: Any, name: str | None, questions: list[str], changes: dict[str, Any]) -> Recipe:
    family = family_of(old)
    recipe = replace(choose_recipe(name, family, questions), config={}, text_encoder=NO_ENCODER)
    if recipe.name == SMALL_DATA:
        # The rate suits a narrow model; Adam's best rate falls as the width grows.
        rate = recipe.learning_rate * FINE_TUNING_RATE * min(1, 256 / old.config.hidden_size)
        recipe = replace(recipe, learning_rate=rate)
    return with_settings(recipe, changes)


def _fit_stages(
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
        record |= _score(answerer, recipe, training, validation)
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


def _score(answerer: Answerer, recipe: Recipe, training: Questions, validation: Questions | None) -> dict[str, Any]:
    """Calibrate the model in place if there is enough to do it on, and score it."""
    config, scores = answerer.model.config, None
    if validation is not None:
        is_unseen = count_seen(validation, training.fingerprints) < len(validation) / 2
        if recipe.calibrate and recipe.epochs and is_unseen and len(validation) >= calibration.MIN_QUESTIONS:
            sample = validation.select(range(0, len(validation), -(-len(validation) // calibration.MAX_QUESTIONS)))
            correct = torch.from_numpy(Outcome.of(answerer, sample).scores).float()
            scale, shift = calibration.fit_calibration(answerer.logits(sample), correct, sigmoid=config.loss == "bce")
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


def describe(questions: Questions) -> str:
    digest = hashlib.sha256(questions.fingerprints.tobytes())
    for answers in questions.columns["answers"]:
        digest.update("\t".join(answers).encode() + b"\n")
    return f"{len(questions):,} questions with digest {digest.hexdigest()[:12]}"


def _public(source: StrPath) -> str:
    """A Hub id whole, and of a local path only its last part."""
    return Path(source).name if Path(source).exists() else str(source)


def _source_names(data: Any) -> list[str]:
    sources = data if isinstance(data, list | tuple) else [data]
    return [_public(source) if isinstance(source, str | Path) else "a data set in memory" for source in sources]
