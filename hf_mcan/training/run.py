"""`train`: reads the data, fits, scores, calibrates and saves."""

import hashlib
from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, Unpack

import numpy as np

from ..answering.answerer import Answerer
from ..evaluation.evaluating import count_seen
from ..features.joining import DataOptions, QuestionReader, Questions
from ..features.opening import stores_in
from ..processing.encoder import DEFAULT_ENCODER, ImageEncoder
from ..questions.examples import labelled
from ..saving.card import model_card
from ..saving.loading import load_model, load_seen, save_seen
from ..support.errors import InputError
from ..support.files import StrPath, whole_folder, write_json
from ..support.plots import plot_curves
from ..support.runtime import is_main_process, processes
from .answer_vectors import has_text_tower
from .building import grown_model, new_model
from .families import family_of
from .holdout import hold_out
from .recipes import NO_ENCODER, Recipe, choose_recipe
from .run_folder import RECORD, RunFolder
from .settings import fine_tuning_recipe, fitting_recipe, resumed_recipe
from .stages import fit_stages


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
    eval_examples = None
    if eval is not None or eval_split:
        eval_examples = labelled(reader.examples(data if eval is None else eval, eval_split))
    image_encoder = old_processor.encoder if old_processor else choose_encoder(reader, encoder, grid, image_size)

    words = str(text_encoder) if text_encoder else NO_ENCODER if glove else None
    flags = {"epochs": epochs, "batch_size": batch_size, "learning_rate": learning_rate, "text_encoder": words}
    changes = {name: value for name, value in flags.items() if value is not None} | dict(settings or {})

    def recipe_for(*sizes: Any) -> Recipe:
        if old:
            return fine_tuning_recipe(choose_recipe(recipe, family_of(old), *sizes), changes, old.config)
        return fitting_recipe(choose_recipe(recipe, model, *sizes), changes, has_text_tower(image_encoder), bool(glove))

    recipe_for()  # refuse a bad setting before any image is encoded
    questions = reader.join(examples, image_encoder)
    chosen = recipe_for(questions.columns["question"], len(set(questions.columns["image_id"])))
    chosen = resumed_recipe(chosen, changes, folder.earlier_plan())
    seen_before = load_seen(from_model)
    seen_after = np.concatenate([seen_before, questions.fingerprints])
    if eval_examples is None:
        training, validation = hold_out(questions, chosen.holdout, group_by)
    else:
        training, validation = questions, reader.join(eval_examples, image_encoder)
    del examples, eval_examples
    seen = np.concatenate([seen_before, training.fingerprints])
    if validation is not None and count_seen(validation, seen) > len(validation) / 2:
        chosen = replace(chosen, calibrate=False)  # it would learn that it is always right
    origins = {"glove": glove and Path(glove).name, "from_model": from_model and _public(from_model), "seed": seed}
    folder.start(_plan(chosen, questions, validation) | origins)
    if folder.is_finished:
        return folder.record()

    if old and old_processor:
        start = grown_model(old, old_processor, chosen, questions)
    else:
        start = new_model(chosen, questions, image_encoder, glove)
    answerer, record = fit_stages(start, chosen, questions, training, validation, folder, seed)
    record = {"plan": folder.plan, "data": _source_names(data), "fine_tuned": old is not None} | record
    record["example_question"] = questions.columns["question"][0]
    if is_main_process():
        _save(answerer, record, seen_after, folder.path)
        folder.discard_checkpoints()
    processes().wait_for_everyone()
    return record


def _plan(recipe: Recipe, questions: Questions, validation: Questions | None) -> dict[str, Any]:
    """What the weights depend on, and so what a resumed run must not change."""
    free = ("workers", "report_to", "checkpoint_steps")
    return {name: value for name, value in asdict(recipe).items() if name not in free} | {
        "text_encoder": _public(recipe.text_encoder),
        "data": describe(questions),
        "held_out": validation and describe(validation),
        "features": questions.first_regions().encoder,
    }


def _save(answerer: Answerer, record: dict[str, Any], seen: np.ndarray, output: Path) -> None:
    with whole_folder(output) as draft:
        answerer.model.save_pretrained(draft)
        answerer.processor.save_pretrained(draft)
        save_seen(draft, seen)
        write_json(draft / RECORD, record)
        (draft / "README.md").write_text(model_card(answerer.model.config, answerer.processor, record), "utf-8")
        plot_curves(record["history"], draft / "curves.png")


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
