"""`compare`: several models on the same features, split and seeds, beside two floors."""

import json
import re
import shutil
import sys
import timeit
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Unpack

from ..answering.collator import VQACollator
from ..answering.predictor import Predictor
from ..evaluation.comparison_tables import BLIND, COMMONEST, RESULTS, summary_rows, write_results
from ..evaluation.scores import question_score
from ..evaluation.summary import Outcome
from ..features.cache import digest_of
from ..features.joining import QuestionReader, Questions
from ..models import modeling_vqa
from ..models.answers import label_key
from ..planning.encoders import DataSummary
from ..planning.families import FAMILIES, Family
from ..planning.parent import Parent
from ..planning.recipes import FAST, PRESETS, choose_recipe, with_settings
from ..planning.resolver import resolve
from ..planning.settings import Options, data_options, hub_options, parse_settings
from ..processing.encoder import HALF
from ..questions.examples import Data
from ..questions.splits import FOR_SCORING
from ..saving.fingerprints import Fingerprints, overlap_of
from ..saving.history import weights_digest
from ..support.devices import AUTO, Device, choose_device
from ..support.errors import InputError, check_choice, listing, need, reading
from ..support.files import StrPath, read_json, write_json
from ..support.outputs import claimed, holds_files
from ..support.runtime import agreed, is_main_process, logger, wait_for_everyone
from .run import describe, train
from .run_folder import check_same_plan

PLAN = "plan.json"
ENCODER_SETTINGS = ("half_encoders", "int8_encoders", "text_encoder", "grounder")
FOR_COMPARING = {"holdout": 0, "pretrained": False}
TIMED_QUESTIONS = 32
TIMED_TURNS = 3


def compare(
    data: Data,
    eval: Data,
    output: StrPath,
    *,
    models: Sequence[str] | None = None,
    seeds: int = 3,
    redo: Sequence[str] = (),
    device: Device = AUTO,
    **options: Unpack[Options],
) -> list[dict]:
    """Train each model with each seed, and write `results.md`, `.csv`, `.json`, `.png` and `questions.csv`.

    Returns the table's rows. Finished runs in `output` are kept unless their family's code has changed, so the same
    call goes on after an interruption, and one with other models or more seeds adds them.

    Args:
        models: Names, each with any settings of its own: `mcan:layer=sa-ga,num_hidden_layers=2`. By default, all.
        redo: Models of the table to train again.
        options: As for `train`, with the preset `fast`. With `from_model`, the models must be variants of that one.
    """
    need("matplotlib", "plot")
    check_choice(options.get("preset") or FAST, PRESETS, "preset")
    if seeds < 1:
        raise InputError(f"seeds must be at least 1, not {seeds}.")
    options["preset"] = options.get("preset") or FAST
    settings = dict(options.get("settings") or {})
    names = _earlier_models(Path(output)) + list(models or ([] if redo else FAMILIES))
    entries = {name: _parse_entry(name, settings, options.get("recipe")) for name in names or FAMILIES}
    first_model, first_settings = next(iter(entries.values()))
    entries = {BLIND: (first_model, first_settings | {"blind": True})} | entries
    for name in redo:
        check_choice(name, entries, "model in this comparison")
    device = choose_device(device)
    with claimed(output):
        parent = Parent.load(options.get("from_model"), **hub_options(options))
        reader = QuestionReader(data_options(options))
        read = reader.training_examples(data, eval, options.pop("eval_split", None), purpose=FOR_SCORING)
        of_encoders = {name: settings[name] for name in ENCODER_SETTINGS if name in settings}
        summary = DataSummary.of(read.examples, reader.features)
        shared_options: Any = options | {"settings": of_encoders}
        image_encoder = resolve(shared_options, summary, options["preset"] or FAST, parent, {}, device).encoder
        # The evaluation data may be a test set, so `train` never sees it.
        read, test_examples = read._replace(scored=None), read.scored
        training = reader.join(read.examples, image_encoder)
        test = reader.join(test_examples, image_encoder)
        inherited = parent.fingerprints if parent else Fingerprints()
        overlap = overlap_of([(inherited.adding(training), test)])
        shared = ("recipe", "text_encoder", "glove", "epochs", "batch_size", "learning_rate", "preset")
        features = training.first_regions().encoder
        plan = {"data": describe(training), "eval": describe(test), "features": features and features.replace(HALF, "")}
        plan |= {"from_weights": parent and weights_digest(parent.model), "settings": settings}
        _check_plan(Path(output), plan | {name: options.get(name) for name in shared})
        options["features"] = reader.features

        def result_of(name: str, model: str, changes: dict, seed: int) -> dict:
            folder = Path(output, "runs", re.sub(r"[^\w=.-]+", "_", name), f"seed-{seed}")
            file = folder.with_suffix(".json")
            result = _saved_result(file, _code_digest(FAMILIES[model]), name in redo)
            if "scores" not in result:
                logger.info(f"\n{name}, seed {seed}")
                own_options: Any = options | {"model": model, "seed": seed}
                own_options["settings"] = FOR_COMPARING | changes
                record = train(read, folder, resume=True, device=device, **own_options)
                predictor = Predictor.load(folder, device)
                own = predictor.processor.encoder  # which its settings may have changed
                own_test = (
                    test if own is None else reader.join(test_examples, own, predictor.processor.question_encoder)
                )
                result |= _measure(predictor, own_test) | {"parameters": record["parameters"]}
                if is_main_process():
                    write_json(file, result, indent=None)
            return agreed(result)

        results = {COMMONEST: [_commonest_answer(training, test)]}
        for name, (model, changes) in entries.items():
            results[name] = [result_of(name, model, changes, seed) for seed in range(seeds)]
        rows = summary_rows(results, test)
        if is_main_process():
            write_results(Path(output), rows, results, test, overlap)
    return rows


def _parse_entry(entry: str, settings: dict, recipe: str | None) -> tuple[str, dict]:
    model, _, own = entry.partition(":")
    settings = settings | parse_settings(re.split(r",(?=\w+=)", own) if own else [])
    with_settings(choose_recipe(recipe, model), settings)  # refuse a mistake before any model is trained
    return model, settings


def _check_plan(output: Path, plan: dict) -> None:
    plan = json.loads(json.dumps(plan, default=str))
    is_new = not (output / PLAN).exists()
    is_used = holds_files(output)
    wait_for_everyone()
    if is_new and is_used:
        raise InputError(f"{output} is not empty and holds no comparison. Choose another folder.")
    if not is_new:
        with reading(output / PLAN):
            check_same_plan(read_json(output / PLAN), plan, output)
    elif is_main_process():
        write_json(output / PLAN, plan)


def _earlier_models(output: Path) -> list[str]:
    if not (output / RESULTS).exists():
        return []
    with reading(output / RESULTS):
        names = [row["model"] for row in read_json(output / RESULTS) if not row["floor"]]
    gone = [name for name in names if name.partition(":")[0] not in FAMILIES]
    if gone:
        logger.warning(f"Leaving out {listing(gone)}, whose family is not installed.")
    return [name for name in names if name not in gone]


def _code_digest(family: Family) -> str:
    """Of a family's row, our layers, and the files that define its own classes."""
    model = family.model_class
    classes = [base for one in (model, model.base_class, model.config_class) for base in one.__mro__]
    own = [one for one in classes if one.__module__.partition(".")[0] not in ("torch", "transformers")]
    files = {Path(file) for one in own if (file := getattr(sys.modules.get(one.__module__), "__file__", None))}
    files |= set(Path(modeling_vqa.__file__).parent.glob("*.py"))
    sources = sorted(file.read_bytes() for file in files if file.is_file())
    return digest_of(b"".join(sources) + repr(family).encode())


def _saved_result(file: Path, code: str, redo: bool) -> dict:
    """A run's result so far. One that other code began is started again."""
    result = None
    if is_main_process():
        with reading(file):
            result = read_json(file) if file.exists() else {}
        if redo or result.get("code", code) != code:
            shutil.rmtree(file.with_suffix(""), ignore_errors=True)
            result = {}
        result = result | {"code": code}
        write_json(file, result, indent=None)
    return agreed(result or {})


def _commonest_answer(training: Questions, test: Questions) -> dict:
    [(answer, _)] = Counter(map(label_key, training.columns["answer"])).most_common(1)
    scores = [question_score(answer, references) for references in test.columns["answers"]]
    return {"answers": [answer] * len(test), "scores": scores}


def _measure(predictor: Predictor, test: Questions) -> dict:
    outcome = Outcome.of(predictor, test)
    model = predictor.model
    collate = VQACollator(predictor.processor, None, test.regions)
    batch = collate([test[row] for row in range(min(len(test), TIMED_QUESTIONS))])
    batch = {name: value.to(model.device) for name, value in batch.items()}
    with predictor.evaluating():
        seconds = min(timeit.repeat(lambda: model(**batch).logits.cpu(), number=1, repeat=TIMED_TURNS))
    speed = len(batch["input_ids"]) / seconds
    return {"answers": outcome.answers, "scores": outcome.scores.tolist(), "questions_per_second": speed}
