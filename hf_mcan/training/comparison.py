"""`compare`: several models on the same features, split and seeds, beside two floors."""

import json
import re
import statistics
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Unpack

import numpy as np

from ..answering.answerer import Answerer
from ..evaluation.scores import question_score
from ..evaluation.summary import Outcome, percent, wilson_interval
from ..features.joining import DataOptions, QuestionReader, Questions
from ..questions.answers import label_key
from ..questions.examples import labelled
from ..saving.history import weights_digest
from ..saving.loading import load_model
from ..saving.seen import Seen, overlap_of
from ..support.devices import AUTO, Device, choose_device
from ..support.errors import InputError, need, reading
from ..support.escaping import markdown_table, write_csv
from ..support.files import StrPath, read_json, write_json, write_text
from ..support.outputs import claimed, holds_files
from ..support.runtime import is_main_process, logger, wait_for_everyone
from .families import FAMILIES
from .plots import plot_comparison
from .recipes import choose_recipe
from .run import choose_encoder, describe, train
from .run_folder import check_same_plan
from .settings import parse_settings, with_settings

COMMONEST, BLIND = "commonest answer", "question only"
PLAN = "plan.json"


def compare(
    data: Any,
    eval: Any,
    output: StrPath,
    *,
    models: Sequence[str] | None = None,
    seeds: int = 3,
    eval_split: str | None = None,
    recipe: str | None = None,
    encoder: StrPath | None = None,
    grid: int | None = None,
    image_size: int | None = None,
    text_encoder: StrPath | None = None,
    glove: StrPath | None = None,
    epochs: int | None = None,
    settings: Mapping[str, Any] | None = None,
    from_model: StrPath | None = None,
    device: Device = AUTO,
    **data_options: Unpack[DataOptions],
) -> list[dict[str, Any]]:
    """Train each model with each seed, and write `results.md`, `.csv`, `.json` and `.png`. Returns the table's rows.

    Finished runs in `output` are kept, so the same call goes on after an interruption, and one with more models or
    seeds adds them. Other arguments are those of `train`, and apply to every model.

    Args:
        models: Names, each with any settings of its own: `mcan:layer=sa-ga,num_hidden_layers=2`. By default, all.
        from_model: Start every model from this one's weights. They must be of its family, or variants of it.
    """
    need("matplotlib", "plot")
    if seeds < 1:
        raise InputError(f"seeds must be at least 1, not {seeds}.")
    entries = {name: _parse_entry(name, dict(settings or {}), recipe) for name in models or FAMILIES}
    device = choose_device(device)
    with claimed(output):
        parent = load_model(from_model) if from_model else None
        reader = QuestionReader(data_options)
        image_encoder = parent[1].encoder if parent else choose_encoder(reader, encoder, grid, image_size)
        image_encoder = image_encoder and image_encoder.to(device)
        read, test_examples = reader.training_examples(data, eval_split), labelled(reader.examples(eval, eval_split))
        training, test = reader.join(read.examples, image_encoder), reader.join(test_examples, image_encoder)
        overlap = overlap_of([(Seen.load(from_model).adding(training), test)])
        shared = {"recipe": recipe, "text_encoder": text_encoder, "glove": glove, "epochs": epochs}
        plan = {"data": describe(training), "eval": describe(test), "features": training.first_regions().encoder}
        plan["from_weights"] = parent and weights_digest(parent[0])
        _check_plan(Path(output), plan | shared | {"settings": settings or {}})
        if reader.features is not None:
            data_options["features"] = reader.features
        # The evaluation data may be a test set, so `train` never sees it.
        options: dict[str, Any] = shared | data_options | {"from_model": from_model, "device": device, "resume": True}
        options |= {"encoder": encoder, "grid": grid, "image_size": image_size}

        def result_of(name: str, model: str, changes: dict[str, Any], seed: int) -> dict[str, float]:
            folder = Path(output, "runs", re.sub(r"[^\w=.-]+", "_", name), f"seed-{seed}")
            if not (file := folder.with_suffix(".json")).exists():
                logger.info(f"\n{name}, seed {seed}")
                record = train(read, folder, model=model, settings={"holdout": 0} | changes, seed=seed, **options)
                answerer = Answerer.load(folder, device)
                processor = answerer.processor  # whose settings may have moved the cut, or added a grounder
                is_other = processor.grounder is not None or "tuned_blocks" in changes
                own_test = reader.join(test_examples, processor.encoder, processor.grounder) if is_other else test
                result = _measure(answerer, own_test) | {"parameters": record["parameters"]}
                if is_main_process():
                    write_json(file, result)
                wait_for_everyone()
            return read_json(file)

        first_model, first_settings = next(iter(entries.values()))
        rows = [_row(COMMONEST, [{"accuracy": _commonest_answer_score(training, test)}])]
        for name, (model, changes) in ({BLIND: (first_model, first_settings | {"blind": True})} | entries).items():
            rows.append(_row(name, [result_of(name, model, changes, seed) for seed in range(seeds)]))
        if is_main_process():
            _write_results(Path(output), rows, len(test), seeds, overlap)
    return rows


def _parse_entry(entry: str, settings: dict[str, Any], recipe: str | None) -> tuple[str, dict[str, Any]]:
    model, _, own = entry.partition(":")
    settings = settings | parse_settings(re.split(r",(?=\w+=)", own) if own else [])
    with_settings(choose_recipe(recipe, model), settings)  # refuse a mistake before any model is trained
    return model, settings


def _check_plan(output: Path, plan: dict[str, Any]) -> None:
    plan = json.loads(json.dumps(plan, default=str))
    is_new, is_used = not (output / PLAN).exists(), holds_files(output)
    wait_for_everyone()
    if is_new and is_used:
        raise InputError(f"{output} is not empty and holds no comparison. Choose another folder.")
    if not is_new:
        with reading(output / PLAN):
            check_same_plan(read_json(output / PLAN), plan, output)
    elif is_main_process():
        write_json(output / PLAN, plan)


def _commonest_answer_score(training: Questions, test: Questions) -> float:
    [(answer, _)] = Counter(map(label_key, training.columns["answer"])).most_common(1)
    return percent([question_score(answer, references) for references in test.columns["answers"]])


def _measure(answerer: Answerer, test: Questions) -> dict[str, float]:
    Outcome.of(answerer, test.select(range(min(len(test), 64))))  # warm up
    started = time.perf_counter()
    outcome = Outcome.of(answerer, test)
    return {"accuracy": percent(outcome.scores), "questions_per_second": len(test) / (time.perf_counter() - started)}


def _row(name: str, results: list[dict[str, float]]) -> dict[str, Any]:
    runs = [result["accuracy"] for result in results]
    speeds = [result["questions_per_second"] for result in results if "questions_per_second" in result]
    return {
        "model": name,
        "accuracy": round(statistics.mean(runs), 2),
        "spread": round(statistics.stdev(runs), 2) if len(runs) > 1 else None,
        "parameters": results[0].get("parameters"),
        "questions_per_second": round(statistics.median(speeds)) if speeds else None,
        "runs": runs,
        "floor": name in (COMMONEST, BLIND),
    }


def results_table(rows: list[dict[str, Any]]) -> str:
    styles = {"accuracy": ".1f", "spread": ".1f", "parameters": ",", "questions_per_second": ","}
    cells = [
        [row["model"], *("" if row[k] is None else format(row[k], style) for k, style in styles.items())]
        for row in rows
    ]
    return markdown_table(("Model", "Accuracy (%)", "Spread", "Trained parameters", "Questions/s"), cells)


def _write_results(output: Path, rows: list[dict[str, Any]], questions: int, seeds: int, overlap: dict) -> None:
    margin = np.ptp(wilson_interval(max(row["accuracy"] for row in rows) / 100, questions)) / 2
    note = (
        f"Seeds: {seeds}; the spread is their standard deviation. On {questions:,} questions, the "
        f"95% interval of an accuracy is about ±{margin:.1f} points. Speed is for answering, on encoded images."
    )
    if known := overlap["on_known_pictures"]:
        repeats = overlap["seen_in_training"]
        note += f" Training included the pictures of {known:,} of the questions, and {repeats:,} of the questions too."
    write_json(output / "results.json", rows)
    write_csv(output / "results.csv", [{key: value for key, value in row.items() if key != "runs"} for row in rows])
    write_text(output / "results.md", f"{results_table(rows)}\n\n{note}\n")
    plot_comparison(rows, output / "results.png")
