"""`train`: read, resolve, encode, split, build, fit, mix, score, save."""

import hashlib
from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any, Unpack

from ..answering.answerer import Answerer
from ..evaluation.plots import plot_curves
from ..features.joining import DataOptions, QuestionReader, Questions
from ..processing.encoder import ImageEncoder
from ..saving.fingerprints import Fingerprints, overlap_of
from ..saving.history import RECORD, History, public_names, weights_digest
from ..saving.private import save_private
from ..saving.words import with_sorted_words
from ..saving.writing import check_replaceable, model_files, saving_model
from ..support.devices import AUTO, Device, choose_device, training_precision
from ..support.errors import InputError
from ..support.files import StrPath, write_json
from ..support.outputs import claimed
from ..support.runtime import is_main_process, logger, wait_for_everyone
from .building import grown_model, new_model
from .choosing import Options, choose_encoder, choose_grounder, resolve
from .fitting import Fitter, Validated
from .holdout import Fold, hold_out
from .parent import Parent
from .recipe import NO_ENCODER, Recipe
from .rehearsal import remember
from .run_folder import RunFolder
from .teaching import without_overruled
from .validation import score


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
    device: Device = AUTO,
    preset: str | None = None,
    **data_options: Unpack[DataOptions],
) -> dict[str, Any]:
    """Train a model and save it, whole, in `output`. Returns the record that is saved there as `training.json`.

    Args:
        data: What `load_examples` reads.
        eval, eval_split: Data to score and calibrate on; `eval_split` alone takes it from `data`'s source. Without
            either, `data`'s validation rows are used, or else part of it is held out.
        group_by: Hold out by this column, such as a patient, and not by image.
        model: The family; `mcan` by default.
        from_model: A saved model to fine-tune. With `model`, a variant of its family starts from its weights.
        recipe: `small-data`, `paper`, or a paper's recipe by name. By default `small-data`.
        encoder, grid, image_size: The image encoder; see `ImageEncoder.from_name`.
        text_encoder: A pretrained question encoder, or "none" for word vectors.
        glove: A GloVe file that starts the word vectors.
        settings: Any field of `Recipe` or of the model's config.
        resume: Go on with the run in `output`, if there is one.
        overwrite: Replace a model in `output`, once the new one is ready.
        device: `auto`, `cpu`, `cuda`, `cuda:N` or `mps`.
        preset: `fast`, `balanced` or `best`. By default `balanced`, or `fast` where that cannot serve; it says which.
    """
    device = choose_device(device)
    precision = training_precision(device)
    words = str(text_encoder) if text_encoder else NO_ENCODER if glove else None
    flags = {"epochs": epochs, "batch_size": batch_size, "learning_rate": learning_rate, "text_encoder": words}
    changes = {name: value for name, value in flags.items() if value is not None} | dict(settings or {})
    if from_model and any(option is not None for option in (encoder, grid, image_size, text_encoder, glove)):
        raise InputError(f"With --from, the encoders are those of {from_model}. Leave out their flags.")
    with claimed(output):
        folder, parent = RunFolder(output, resume, overwrite), Parent.load(from_model) if from_model else None
        reader = QuestionReader(data_options, parent.model.config.visual_feat_dim if parent else None)
        if not folder.is_finished:
            check_replaceable(output, reader.inputs(data, eval, glove) + model_files(from_model))
        examples, eval_examples, data = reader.training_examples(data, eval, eval_split, group_by)

        pinned = parent.processor.encoder if parent else choose_encoder(reader, encoder, grid, image_size)
        options = Options(recipe, model, preset, encoder, glove, changes)
        chosen = resolve(options, examples, pinned, reader.features, parent, folder.earlier_plan())
        if pinned and not parent and reader.features is None:
            pinned = pinned.with_tuned_blocks(chosen.tuned_blocks).in_half(chosen.half_encoders)
        pinned, grounder = pinned and pinned.to(device), choose_grounder(chosen, device)

        questions = without_overruled(reader.join(examples, pinned))
        _check_region_limit(chosen, questions, pinned)
        inherited = parent.fingerprints if parent else Fingerprints(is_complete=True)
        inherited.adding(questions)  # first, so that the folds inherit the hashes
        if eval_examples is None:
            folds = hold_out(questions, chosen.holdout, group_by, chosen.folds if chosen.final_fit else 1)
        else:
            folds = [Fold(questions, reader.join(eval_examples, pinned))]
        scored_data = None if eval_examples is None else public_names(data if eval is None else eval)
        del examples, eval_examples
        overlap = overlap_of([(inherited.adding(training), held) for training, held in folds if held])
        folder.start(_plan(chosen, questions, folds[0].validation, parent, glove, seed))
        if folder.is_finished:
            return folder.record()

        if parent:
            parts = grown_model(parent.model, parent.processor.to(device), chosen, questions)
        else:
            parts = new_model(chosen, questions, pinned, glove)
        rehearsed = parent.to_rehearse(questions) if parent and chosen.rehearsal else None
        fitter = Fitter(parts, chosen, folder.checkpoints, seed, device, rehearsed)
        # On repeats of its training questions, a model would learn that it is always right.
        is_new = 2 * (overlap["seen_in_training"] or 0) <= sum(len(held or ()) for _, held in folds)
        learns = chosen.calibrate and chosen.epochs > 0 and is_new
        validated = fitter.cross_validate(questions, folds, grounder, learns)
        scores = score(validated.mixed, fitter.baselines(validated))
        answerer, trained_on = fitter.final(validated)

        weights, answerer.processor = with_sorted_words(answerer.model, answerer.processor, is_trained=True)
        answerer.model.load_state_dict(weights)
        scores = scores and scores | overlap | {"calibrated": learns, "folds": len(folds)}
        facts = {"data": public_names(data), "scored_data": scored_data, "scores": scores, "precision": precision}
        history = _history(answerer.model, folder.plan, validated, trained_on, parent, **facts)
        if is_main_process():
            kept = parent.to_remember(trained_on, rehearsed) if parent else trained_on
            save(answerer, history, inherited.adding(trained_on), kept, folder.path)
            folder.discard_checkpoints()
        wait_for_everyone()
    return asdict(history)


def _history(
    model: Any, plan: dict[str, Any], validated: Validated, trained_on: Questions, parent: Parent | None, **facts: Any
) -> History:
    digest, earlier = weights_digest(model), parent and parent.history
    words = None if plan["text_encoder"] == NO_ENCODER else plan["text_encoder"]
    return History(
        plan=plan,
        questions=len(trained_on),
        parameters=model.num_parameters(only_trainable=True),
        fine_tuned=parent is not None,
        refitted=validated.refits,
        weights=digest,
        scored_weights=digest if facts["scores"] and not validated.refits else None,
        ancestors=parent.lineage if parent else [],
        question_encoder=earlier.question_encoder if earlier else words,
        teachers=dict(Counter(filter(None, trained_on.teachers)) + Counter(earlier.teachers if earlier else {})),
        device=model.device.type,
        history=validated.log,
        stopped_after=validated.stopped_after,
        **facts,
    )


def _check_region_limit(recipe: Recipe, questions: Questions, encoder: ImageEncoder | None) -> None:
    if recipe.max_regions is None:
        return
    if encoder and encoder.tuned_blocks:
        raise InputError("max_regions does not apply to tuned blocks. Choose a coarser --grid.")
    if (first := questions.first_regions()).grid and recipe.max_regions < len(first.features):
        logger.warning(f"max_regions={recipe.max_regions} leaves out the bottom of each grid of {len(first.features)}.")


def _plan(
    recipe: Recipe,
    questions: Questions,
    validation: Questions | None,
    parent: Parent | None,
    glove: StrPath | None,
    seed: int,
) -> dict[str, Any]:
    """What the weights depend on, and so what a resumed run must not change."""
    free = ("workers", "report_to", "checkpoint_steps")
    return {name: value for name, value in asdict(recipe).items() if name not in free} | {
        "text_encoder": public_names(recipe.text_encoder)[0],
        "grounder": public_names(recipe.grounder)[0],
        "data": describe(questions),
        "held_out": validation and describe(validation),
        "features": questions.first_regions().encoder,
        "glove": glove and Path(glove).name,
        "from_model": parent and parent.lineage[-1]["name"],
        "from_weights": parent and parent.lineage[-1]["weights"],
        "seed": seed,
    }


def save(
    answerer: Answerer, history: History, fingerprints: Fingerprints, replayed: Questions | None, output: Path
) -> None:
    def write_private(folder: Path) -> None:
        fingerprints.save(folder)
        if replayed:
            remember(replayed, history.plan["rehearsal"], folder)

    with saving_model(answerer.model, answerer.processor, history, output) as draft:
        save_private(output, str(history.weights), write_private)
        write_json(draft / RECORD, asdict(history))
        plot_curves(history.history, draft / "curves.png")


def describe(questions: Questions) -> str:
    digest = hashlib.sha256(questions.fingerprints.tobytes())
    for answers in questions.columns["answers"]:
        digest.update("\t".join(answers).encode() + b"\n")
    return f"{len(questions):,} questions with digest {digest.hexdigest()[:12]}"
