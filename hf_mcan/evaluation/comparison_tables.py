"""What a comparison's runs show, as rows, tables and a plot."""

import statistics
from pathlib import Path
from typing import Any

import numpy as np

from ..features.joining import Questions
from ..support.escaping import markdown_table
from ..support.files import write_json
from ..support.outputs import own_file
from ..support.table_files import write_table
from .plots import plot_comparison
from .summary import RESAMPLES, answer_types, by_type, percent, question_results

COMMONEST = "commonest answer"
BLIND = "question only"
RESULTS = "results.json"
SHOWN_TYPES = 8

Results = dict[str, list[dict[str, Any]]]  # for each model and seed, the `answers` and `scores` of all questions


def summary_rows(results: Results, test: Questions) -> list[dict[str, Any]]:
    scores = {name: np.array([run["scores"] for run in runs]) for name, runs in results.items()}  # (seeds, questions)
    first = next(name for name in results if name not in (COMMONEST, BLIND))
    types = test.columns.get("question_type") or answer_types(test)
    groups = test.groups()
    rows = []
    for name, own in scores.items():
        runs = [percent(one) for one in own]
        speeds = [run["questions_per_second"] for run in results[name] if "questions_per_second" in run]
        rows.append(
            {
                "model": name,
                "accuracy": round(statistics.mean(runs), 2),
                "spread": round(statistics.stdev(runs), 2) if len(runs) > 1 else None,
                "parameters": results[name][0].get("parameters"),
                "questions_per_second": round(statistics.median(speeds)) if speeds else None,
                "runs": runs,
                "floor": name in (COMMONEST, BLIND),
                **_difference(own, None if name == first else scores[first], groups),
                "by_type": by_type(types, own.mean(0)),
            }
        )
    return rows


def _difference(own: np.ndarray, first: np.ndarray | None, pictures: list[int]) -> dict[str, float | None]:
    """Each draw resamples the pictures alike for both models, and each model's seeds apart."""
    if first is None:
        return dict.fromkeys(("difference", "difference_low", "difference_high"))
    owners = np.unique(pictures, return_inverse=True)[1]
    asked = np.bincount(owners)
    generator = np.random.default_rng(0)
    earned = [np.stack([np.bincount(owners, seed) for seed in one]) for one in (own, first)]  # (seeds, pictures)
    gaps = []
    for _ in range(RESAMPLES):
        draw = generator.integers(len(asked), size=len(asked))
        ours, theirs = (generator.choice(one[:, draw].sum(1), len(one)).mean() for one in earned)
        gaps.append((ours - theirs) / asked[draw].sum())
    low, high = map(percent, np.percentile(gaps, [2.5, 97.5]))
    return {"difference": percent(own.mean() - first.mean()), "difference_low": low, "difference_high": high}


def difference_text(row: dict[str, Any]) -> str:
    if row["difference"] is None:
        return ""
    return "{difference:+.1f} ({difference_low:+.1f} to {difference_high:+.1f})".format(**row)


def _tables(rows: list[dict[str, Any]]) -> str:
    styles = {"accuracy": ".1f", "spread": ".1f", "parameters": ",", "questions_per_second": ","}
    header = ("Model", "Accuracy (%)", "Spread", "Trained parameters", "Questions/s", "Against the first (95%)")
    cells = [
        [
            row["model"],
            *("" if row[k] is None else format(row[k], style) for k, style in styles.items()),
            difference_text(row),
        ]
        for row in rows
    ]
    types = dict(list(rows[0]["by_type"].items())[:SHOWN_TYPES])
    by_kind = [[row["model"], *(f"{row['by_type'][name]['accuracy']:.1f}" for name in types)] for row in rows]
    kinds = ["Model", *(f"{name} ({one['questions']:,})" for name, one in types.items())]
    return f"{markdown_table(header, cells)}\n\n{markdown_table(kinds, by_kind)}"


def write_results(output: Path, rows: list[dict[str, Any]], results: Results, test: Questions, overlap: dict) -> None:
    note = (
        f"Seeds: {len(rows[-1]['runs'])}; the spread is their standard deviation. Each difference is paired over the "
        f"{len(test):,} questions, and its interval resamples pictures and seeds; few seeds make it too narrow. "
        "Speed is the model's alone, on a batch in memory."
    )
    known = overlap["on_known_pictures"]
    if known:
        repeats = overlap["seen_in_training"]
        note += f" Training included the pictures of {known:,} of the questions, and {repeats:,} of the questions too."
    each = [
        {"model": name, "seed": seed} | one
        for name, runs in results.items()
        for seed, run in enumerate(runs)
        for one in question_results(test, run["answers"], run["scores"])
    ]
    write_table(output / "questions.csv", each)
    write_table(
        output / "results.csv", [{key: row[key] for key in row if key not in ("runs", "by_type")} for row in rows]
    )
    write_json(output / RESULTS, rows)
    with own_file(output / "results.md") as draft:
        draft.write_text(f"{_tables(rows)}\n\n{note}\n", encoding="utf-8")
    plot_comparison(rows, output / "results.png")
