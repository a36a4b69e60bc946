"""`train`: read, resolve, encode, split, build, fit, mix, score, guard, save."""

import hashlib
from collections import Counter
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, Unpack

from ..answering.predictor import Predictor
from ..evaluation.automation import BY_QUESTION
from ..evaluation.plots import plot_curves
from ..evaluation.summary import Scores
from ..features.joining import Questions, inputs_of
from ..models.answer_head import VQAForAnswering
from ..planning.settings import NO_ENCODER, Options
from ..questions.examples import Data
from ..saving.fingerprints import Fingerprints, overlap_of
from ..saving.history import RECORD, History, public_names, weights_digest
from ..saving.private import save_private
from ..saving.words import sort_words
from ..saving.writing import check_replaceable, model_files, saving_model
from ..support.devices import AUTO, Device, choose_device, training_precision
from ..support.files import StrPath, write_json
from ..support.outputs import claimed
from ..support.runtime import is_main_process, wait_for_everyone
from .fitting import CrossValidation, Fitter
from .guarding import guard
from .run_folder import RunFolder
from .setup import Setup, set_up
from .validation import score


def train(
    data: Data,
    output: StrPath,
    *,
    eval: Data | None = None,
    resume: bool = False,
    overwrite: bool = False,
    device: Device = AUTO,
    **options: Unpack[Options],
) -> dict[str, Any]:
    """Train a model and save it, whole, in `output`.

    Returns the record that is saved there as `training.json`, and the held-out scores `by_question`, which are not.

    Args:
        data: What `load_examples` reads.
        eval: Data to score and calibrate on. Without it, `data`'s validation rows are used, or part of it is held out.
        resume: Go on with the run in `output`, if there is one.
        overwrite: Replace a model in `output`, once the new one is ready.
        device: `auto`, `cpu`, `cuda`, `cuda:N` or `mps`.
        options: See `hf_mcan.Options`.
    """
    training_precision(choose_device(device))  # a bad device or precision is refused first
    with claimed(output):
        folder = RunFolder(output, resume, overwrite)
        if not folder.is_finished:
            inputs = inputs_of(options, data, eval, options.get("glove")) + model_files(options.get("from_model"))
            check_replaceable(output, inputs)

        setup = set_up(data, eval, options, device, folder.earlier_plan())
        inherited = setup.parent.fingerprints if setup.parent else Fingerprints(is_complete=True)
        overlap = overlap_of([(inherited.adding(training), held) for training, held in setup.folds if held])
        folder.start(_stored_plan(setup))
        if folder.is_finished:
            return folder.record() | {BY_QUESTION: None}

        calibrates = _should_calibrate(setup, overlap["seen_in_training"] or 0)
        fitter = Fitter(setup, folder.checkpoints)
        validated = fitter.cross_validate(calibrates)
        scores = score(validated.mixed, fitter.baselines(validated))
        if scores:
            scores |= overlap | {"calibrated": calibrates, "folds": len(setup.folds)}

        predictor, trained_on = fitter.final(validated)
        automated = guard(predictor, trained_on, validated.mixed.predictor, setup)
        by_question = automated.pop(BY_QUESTION, None)
        scores = scores and scores | automated
        predictor.processor = sort_words(predictor.model, predictor.processor)

        history = _history(predictor.model, fitter, validated, trained_on, folder.plan, scores)
        if setup.folds[0].validation and setup.folds[0].training is setup.questions:
            history = replace(history, scored_data=public_names(setup.sources if eval is None else eval))
        if is_main_process():
            save(predictor, history, inherited.adding(trained_on), folder.path)
            folder.discard_checkpoints()
        wait_for_everyone()
    return asdict(history) | {BY_QUESTION: by_question}


def _should_calibrate(setup: Setup, repeats: int) -> bool:
    """On repeats of its training questions, a model would learn that it is always right."""
    held_out = sum(len(held or ()) for _, held in setup.folds)
    return setup.plan.validation.calibrate and setup.plan.training.epochs > 0 and 2 * repeats <= held_out


def _history(
    model: VQAForAnswering,
    fitter: Fitter,
    validated: CrossValidation,
    trained_on: Questions,
    plan: dict,
    scores: Scores | None,
) -> History:
    digest = weights_digest(model)
    parent = fitter.setup.parent
    earlier = parent.history if parent else None
    inherited_teachers = earlier.teachers if earlier and not earlier.is_distilled else {}
    own_encoder = None if plan["text_encoder"] == NO_ENCODER else plan["text_encoder"]
    return History(
        plan=plan,
        data=public_names(fitter.setup.sources),
        questions=len(trained_on),
        parameters=model.num_parameters(only_trainable=True),
        fine_tuned=parent is not None,
        refitted=validated.refits,
        weights=digest,
        scores=scores,
        scored_weights=digest if scores and not validated.refits else None,
        ancestors=parent.lineage if parent else [],
        question_encoder=earlier.question_encoder if earlier else own_encoder,
        teachers=dict(Counter(filter(None, trained_on.teachers)) + Counter(inherited_teachers)),
        device=model.device.type,
        precision=training_precision(model.device, model.num_parameters(only_trainable=True)),
        history=validated.log,
        stopped_after=fitter.stopped_after,
        tuned_share=fitter.blend.share if parent else None,
    )


def _stored_plan(setup: Setup) -> dict:
    """What the weights depend on, and so what a resumed run must not change."""
    parent = setup.parent
    validation = setup.folds[0].validation
    glove = setup.options.get("glove")
    free = ("workers", "report_to", "checkpoint_steps")
    return {name: value for name, value in setup.plan.settings().items() if name not in free} | {
        "text_encoder": public_names(setup.plan.model.text_encoder)[0],
        "data": describe(setup.questions),
        "held_out": validation and describe(validation),
        "features": setup.questions.first_regions().encoder,
        "glove": glove and Path(glove).name,
        "from_model": parent and parent.lineage[-1]["name"],
        "from_weights": parent and parent.lineage[-1]["weights"],
        "seed": setup.seed,
    }


def save(predictor: Predictor, history: History, fingerprints: Fingerprints, output: Path) -> None:
    with saving_model(predictor.model, predictor.processor, history, output) as draft:
        save_private(output, str(history.weights), fingerprints.save)
        write_json(draft / RECORD, asdict(history))
        plot_curves(history.history, draft / "curves.png")


def describe(questions: Questions) -> str:
    digest = hashlib.sha256(questions.fingerprints.tobytes())
    for answers in questions.columns["answers"]:
        digest.update("\t".join(answers).encode() + b"\n")
    return f"{len(questions):,} questions with digest {digest.hexdigest()[:12]}"
