"""`train`: read, resolve, encode, split, build, fit, mix, score, save."""

import hashlib
from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import Any, Unpack

from ..answering.answerer import Answerer
from ..evaluation.plots import plot_curves
from ..features.joining import Questions, inputs_of
from ..saving.fingerprints import Fingerprints, overlap_of
from ..saving.history import RECORD, History, public_names, weights_digest
from ..saving.private import save_private
from ..saving.words import sort_words
from ..saving.writing import check_replaceable, model_files, saving_model
from ..support.devices import AUTO, Device, choose_device, training_precision
from ..support.files import StrPath, write_json
from ..support.outputs import claimed
from ..support.runtime import is_main_process, wait_for_everyone
from .fitting import Fitter, Validated
from .options import Options
from .recipe import NO_ENCODER
from .run_folder import RunFolder
from .setup import Setup, set_up
from .validation import score


def train(
    data: Any,
    output: StrPath,
    *,
    eval: Any = None,
    resume: bool = False,
    overwrite: bool = False,
    device: Device = AUTO,
    **options: Unpack[Options],
) -> dict[str, Any]:
    """Train a model and save it, whole, in `output`. Returns the record that is saved there as `training.json`.

    Args:
        data: What `load_examples` reads.
        eval: Data to score and calibrate on. Without it, `data`'s validation rows are used, or part of it is held out.
        resume: Go on with the run in `output`, if there is one.
        overwrite: Replace a model in `output`, once the new one is ready.
        device: `auto`, `cpu`, `cuda`, `cuda:N` or `mps`.
        options: See `hf_mcan.Options`.
    """
    precision = training_precision(choose_device(device))
    with claimed(output):
        if not (folder := RunFolder(output, resume, overwrite)).is_finished:
            inputs = inputs_of(options, data, eval, options.get("glove")) + model_files(options.get("from_model"))
            check_replaceable(output, inputs)
        setup = set_up(data, eval, options, device, folder.earlier_plan())
        recipe, folds, parent = setup.recipe, setup.folds, setup.parent
        inherited = parent.fingerprints if parent else Fingerprints(is_complete=True)
        overlap = overlap_of([(inherited.adding(training), held) for training, held in folds if held])
        folder.start(_plan(setup))
        if folder.is_finished:
            return folder.record()

        # On repeats of its training questions, a model would learn that it is always right.
        is_new = 2 * (overlap["seen_in_training"] or 0) <= sum(len(held or ()) for _, held in folds)
        calibrates = recipe.calibrate and recipe.epochs > 0 and is_new
        fitter = Fitter(setup, folder.checkpoints)
        validated = fitter.cross_validate(calibrates)
        scores = score(validated.mixed, fitter.baselines(validated))
        answerer, trained_on = fitter.final(validated)

        answerer.processor = sort_words(answerer.model, answerer.processor)
        scores = scores and scores | overlap | {"calibrated": calibrates, "folds": len(folds)}
        has_own = folds[0].validation and folds[0].training is setup.questions
        scored_data = public_names(setup.sources if eval is None else eval) if has_own else None
        facts = {"plan": folder.plan, "scored_data": scored_data, "scores": scores, "precision": precision}
        history = _history(answerer.model, fitter, validated, trained_on, **facts)
        if is_main_process():
            save(answerer, history, inherited.adding(trained_on), folder.path)
            folder.discard_checkpoints()
        wait_for_everyone()
    return asdict(history)


def _history(model: Any, fitter: Fitter, validated: Validated, trained_on: Questions, **facts: Any) -> History:
    digest, parent, words = weights_digest(model), fitter.setup.parent, facts["plan"]["text_encoder"]
    earlier = parent.history if parent else None
    inherited_teachers = earlier.teachers if earlier and not earlier.is_distilled else {}
    return History(
        data=public_names(fitter.setup.sources),
        questions=len(trained_on),
        parameters=model.num_parameters(only_trainable=True),
        fine_tuned=parent is not None,
        refitted=validated.refits,
        weights=digest,
        scored_weights=digest if facts["scores"] and not validated.refits else None,
        ancestors=parent.lineage if parent else [],
        question_encoder=earlier.question_encoder if earlier else None if words == NO_ENCODER else words,
        teachers=dict(Counter(filter(None, trained_on.teachers)) + Counter(inherited_teachers)),
        device=model.device.type,
        history=validated.log,
        stopped_after=fitter.stopped_after,
        tuned_share=fitter.blend.share if parent else None,
        **facts,
    )


def _plan(setup: Setup) -> dict[str, Any]:
    """What the weights depend on, and so what a resumed run must not change."""
    recipe, parent = setup.recipe, setup.parent
    validation, glove = setup.folds[0].validation, setup.options.get("glove")
    free = ("workers", "report_to", "checkpoint_steps")
    return {name: value for name, value in asdict(recipe).items() if name not in free} | {
        "text_encoder": public_names(recipe.text_encoder)[0],
        "data": describe(setup.questions),
        "held_out": validation and describe(validation),
        "features": setup.questions.first_regions().encoder,
        "glove": glove and Path(glove).name,
        "from_model": parent and parent.lineage[-1]["name"],
        "from_weights": parent and parent.lineage[-1]["weights"],
        "seed": setup.options.get("seed", 0),
    }


def save(answerer: Answerer, history: History, fingerprints: Fingerprints, output: Path) -> None:
    with saving_model(answerer.model, answerer.processor, history, output) as draft:
        save_private(output, str(history.weights), fingerprints.save)
        write_json(draft / RECORD, asdict(history))
        plot_curves(history.history, draft / "curves.png")


def describe(questions: Questions) -> str:
    digest = hashlib.sha256(questions.fingerprints.tobytes())
    for answers in questions.columns["answers"]:
        digest.update("\t".join(answers).encode() + b"\n")
    return f"{len(questions):,} questions with digest {digest.hexdigest()[:12]}"
