"""`train`: reads the data, fits, scores, calibrates and saves."""

import hashlib
from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, Unpack

from ..answering.answerer import Answerer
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
from .choosing import Parent, Wishes, choose_encoder
from .holdout import Fold, hold_out
from .plots import plot_curves
from .recipe import NO_ENCODER, Recipe
from .rehearsal import Rehearsal, remember
from .run_folder import RunFolder
from .stages import fit_stages
from .teaching import warn_if_taught_by, without_overruled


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
        recipe: `small-data`, `paper`, or a paper's recipe by name. By default, the size of the data decides.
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
    with claimed(output):
        folder = RunFolder(output, resume, overwrite)
        parent = Parent.load(from_model) if from_model else None
        if parent and any(option is not None for option in (encoder, grid, image_size, text_encoder, glove)):
            raise InputError(f"With --from, the encoders are those of {from_model}. Leave out their flags.")
        reader = QuestionReader(data_options, parent.model.config.visual_feat_dim if parent else None)
        if not folder.is_finished:
            check_replaceable(output, reader.inputs(data, eval, glove) + model_files(from_model))

        examples, eval_examples, data = reader.training_examples(data, eval, eval_split, group_by)
        eval = data if eval is None and eval_examples is not None else eval

        words = str(text_encoder) if text_encoder else NO_ENCODER if glove else None
        flags = {"epochs": epochs, "batch_size": batch_size, "learning_rate": learning_rate, "text_encoder": words}
        changes = {name: value for name, value in flags.items() if value is not None} | dict(settings or {})
        wishes = Wishes(examples, reader, folder.earlier_plan(), parent, recipe, model, preset, encoder, glove, changes)
        image_encoder = parent.processor.encoder if parent else choose_encoder(reader, encoder, grid, image_size)
        likely, image_encoder, grounder = wishes.announce(image_encoder, eval is not None, device)

        questions = without_overruled(reader.join(examples, image_encoder, grounder))
        warn_if_taught_by(likely.grounder, questions)
        rehearsal = Rehearsal.of(from_model, questions) if from_model and likely.rehearsal else None
        has_grid = bool(image_encoder.grid if image_encoder else questions.first_regions().grid)
        sized_to = rehearsal.mixed_into(questions) if rehearsal else questions
        chosen = wishes.recipe_for(
            sized_to.columns["question"], len(set(sized_to.columns["image_id"])), image_encoder, has_grid
        )
        chosen = rehearsal.fit_recipe(chosen, changes, questions) if rehearsal else chosen
        _check_region_limit(chosen, questions, image_encoder)

        inherited = parent.fingerprints if parent else Fingerprints(is_complete=True)
        of_all = inherited.adding(questions)  # first, so that the parts inherit the hashes
        if eval_examples is None:
            folds = hold_out(questions, chosen.holdout, group_by, chosen.folds if chosen.final_fit else 1)
        else:
            folds = [Fold(questions, reader.join(eval_examples, image_encoder, grounder))]
        del examples, eval_examples
        scored = [(inherited.adding(training), validation) for training, validation in folds if validation]
        overlap = overlap_of(scored)
        if 2 * (overlap["seen_in_training"] or 0) > sum(len(validation) for _, validation in scored):
            chosen = replace(chosen, calibrate=False)  # it would learn that it is always right
        folder.start(_plan(chosen, questions, folds[0].validation, parent, glove, seed) | {"preset": wishes.preset})
        if folder.is_finished:
            return folder.record()

        before = (
            rehearsal.scores(Answerer(parent.model.to(device), parent.processor), questions)
            if parent and rehearsal
            else None
        )
        if parent:
            blueprint = grown_model(parent.model, parent.processor, chosen, questions)
        else:
            blueprint = new_model(chosen, questions, image_encoder, grounder, glove)
        answerer, results = fit_stages(blueprint, chosen, questions, folds, folder.checkpoints, seed, device, rehearsal)
        if rehearsal and before:
            results["rehearsal"] = {"before": before, "after": rehearsal.scores(answerer, questions)}

        _sort_words(answerer, results)
        pretrained_words = None if chosen.text_encoder == NO_ENCODER else folder.plan["text_encoder"]
        trained_on = questions if results["refitted"] else folds[0].training
        history = History(
            plan=folder.plan,
            data=public_names(data),
            questions=len(trained_on),
            parameters=answerer.model.num_parameters(only_trainable=True),
            fine_tuned=parent is not None,
            weights=weights_digest(answerer.model),
            scored_data=None if eval is None else public_names(eval),
            ancestors=parent.lineage if parent else [],
            question_encoder=parent.question_encoder if parent else pretrained_words,
            teachers=dict(Counter(filter(None, trained_on.teachers)) + Counter(parent.teachers if parent else {})),
            device=device.type,
            precision=precision,
            **results | {"scores": results["scores"] and results["scores"] | overlap},
        )
        if is_main_process():
            remembered = rehearsal.added_to(trained_on) if rehearsal else trained_on
            _save(
                answerer, history, of_all if history.refitted else inherited.adding(trained_on), remembered, folder.path
            )
            folder.discard_checkpoints()
        wait_for_everyone()
    return asdict(history)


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


def _sort_words(answerer: Answerer, results: dict[str, Any]) -> None:
    """The model answers as before, so a score that was its own still is."""
    is_scored = results["scored_weights"] == weights_digest(answerer.model)
    weights, answerer.processor = with_sorted_words(answerer.model, answerer.processor, is_trained=True)
    answerer.model.load_state_dict(weights)
    if is_scored:
        results["scored_weights"] = weights_digest(answerer.model)


def _save(answerer: Answerer, history: History, fingerprints: Fingerprints, replayed: Questions, output: Path) -> None:
    def write_private(folder: Path) -> None:
        fingerprints.save(folder)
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
