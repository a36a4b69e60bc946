"""Plots of training and of comparisons."""

import importlib.util
from typing import Any

from ..support.figures import BLUE, GREY, new_figure
from ..support.files import StrPath
from ..support.runtime import logger


def plot_curves(history: list[dict[str, float]], file: StrPath) -> None:
    if importlib.util.find_spec("matplotlib") is None:
        logger.info("With the 'plot' extra installed, the training curves would be drawn too.")
        return
    titles = {"loss": "Training loss", "eval_accuracy": "Held-out accuracy (%)"}
    curves = {title: [(row["epoch"], row[key]) for row in history if key in row] for key, title in titles.items()}
    curves = {title: points for title, points in curves.items() if points}
    if curves:
        with new_figure(4.5 * len(curves), 3.2, file) as figure:
            for axes, (title, points) in zip(
                figure.subplots(1, len(curves), squeeze=False)[0], curves.items(), strict=True
            ):
                axes.plot(*zip(*points, strict=True), color=BLUE, marker="o" if len(points) < 20 else None)
                axes.set(title=title, xlabel="Epoch")


def plot_comparison(rows: list[dict[str, Any]], file: StrPath) -> None:
    with new_figure(9, 1.2 + 0.36 * len(rows), file) as figure:
        axes = figure.subplots()
        for place, row in enumerate(rows):
            colour = GREY if row["floor"] else BLUE
            axes.errorbar(row["accuracy"], place, xerr=row["spread"], fmt="o", color=colour, capsize=3)
            axes.plot(row["runs"], [place] * len(row["runs"]), "|", color=colour, alpha=0.5)
            if row["floor"]:
                axes.axvline(row["accuracy"], color=GREY, linestyle=":", linewidth=1)
        axes.set_yticks(range(len(rows)), [row["model"] for row in rows])
        axes.set(xlabel="Accuracy (%), mean and spread over seeds", ylim=(len(rows) - 0.5, -0.5))
