"""Draws an `Explanation`: the weights on the picture, the answers, the weights on the words, and attention maps."""

import textwrap
from typing import Any

import numpy as np
from PIL import Image

from ..support.errors import need
from ..support.figures import BLUE, new_figure
from ..support.files import StrPath

MAP_TITLES = {
    "text_attentions": "Words attend to words",
    "visual_attentions": "Regions attend to regions",
    "cross_attentions": "Regions attend to words",
}
DRAWN_BOXES, LABELLED_ITEMS = 5, 40


def plot_explanation(explanation: Any, maps: dict[str, np.ndarray], maps_title: str, file: StrPath | None) -> Any:
    with new_figure(13 if maps else 9, 8.6 if maps else 4.2, file) as figure:
        figure.suptitle(textwrap.fill(textwrap.shorten(explanation.question, 240), 90), fontsize=13)
        top, *bottom = figure.subfigures(2 if maps else 1, squeeze=False)[:, 0]
        panels = top.subplot_mosaic([["image", "answers"], ["image", "words"]])
        _draw_regions(explanation, panels["image"], numbered=bool(maps))
        _draw_answers(explanation, panels["answers"])
        _draw_words(explanation, panels["words"])
        if maps:
            for axes, (kind, weights) in zip(
                bottom[0].subplots(1, len(maps), squeeze=False)[0], maps.items(), strict=True
            ):
                _draw_map(explanation, axes, kind, weights)
            bottom[0].suptitle(maps_title)
    return figure


def _draw_regions(explanation: Any, axes: Any, numbered: bool) -> None:
    weights, grid, boxes = explanation.region_weights, explanation.regions.grid, explanation.regions.boxes
    if boxes is None and grid is None:
        axes.bar(range(len(weights)), weights, color=BLUE)
        axes.set(title="Weight on each region", xlabel="Region")
        return
    picture = (explanation.picture or Image.new("RGB", (400, 400), "lightgrey")).copy()
    picture.thumbnail((1000, 1000))
    width, height = picture.size
    axes.imshow(picture, extent=(0, width, height, 0))
    axes.set(xticks=[], yticks=[], xlim=(0, width), ylim=(height, 0), title="Weight on the image")
    shown = np.argsort(-weights)[:DRAWN_BOXES]
    if grid is not None:
        cells = grid[0] * grid[1]
        heat = np.pad(weights[:cells], (0, max(cells - len(weights), 0))).reshape(grid)
        drawn = axes.imshow(heat, "inferno", alpha=0.55, vmin=0, extent=(0, width, height, 0), interpolation="nearest")
        axes.figure.colorbar(drawn, ax=axes, shrink=0.8)
        if (whole := explanation.regions.whole) is not None and whole < len(weights):
            axes.set_xlabel(f"The picture as a whole gets {weights[whole]:.2f}")
        shown = np.arange(min(cells, len(weights)) if numbered and cells <= LABELLED_ITEMS * 2 else 0)
    for index in shown if boxes is not None else []:
        left, top, right, bottom = boxes[index] * (width, height, width, height)
        label = str(index) if grid else f"{index}: {weights[index]:.2f}"
        axes.text(left, top, label, va="top", color="white", size=8, bbox={"color": "black", "alpha": 0.6, "pad": 1})
        if grid is None:
            style = {"fill": False, "color": "#ff3b30", "linewidth": 0.5 + 3 * weights[index] / weights.max()}
            axes.add_patch(
                need("matplotlib.patches", "plot").Rectangle((left, top), right - left, bottom - top, **style)
            )


def _draw_answers(explanation: Any, axes: Any) -> None:
    names = [one["answer"][:40] for one in explanation.answers]
    axes.bar_label(axes.barh(range(len(names)), [one["score"] for one in explanation.answers], color=BLUE), fmt=" %.2f")
    axes.set_yticks(range(len(names)), names)
    axes.set(title="Answers", xlim=(0, 1.15), xticks=[0, 0.5, 1], ylim=(len(names) - 0.5, -0.5))


def _draw_words(explanation: Any, axes: Any) -> None:
    axes.bar(range(len(explanation.words)), explanation.word_weights, color=BLUE)
    axes.set_xticks(range(len(explanation.words)), [word[:20] for word in explanation.words], rotation=45, ha="right")
    axes.set_title("Weight on each word")


def _draw_map(explanation: Any, axes: Any, kind: str, weights: np.ndarray) -> None:
    regions = [str(index) for index in range(len(explanation.region_weights))]
    if (whole := explanation.regions.whole) is not None and whole < len(regions):
        regions[whole] = "whole"
    axes.figure.colorbar(axes.imshow(weights, "Blues", aspect="auto", vmin=0), ax=axes)
    axes.set_title(MAP_TITLES[kind])
    rows = explanation.words if kind == "text_attentions" else regions
    columns = regions if kind == "visual_attentions" else explanation.words
    for set_ticks, labels, rotation in ((axes.set_yticks, rows, 0), (axes.set_xticks, columns, 90)):
        step = -(-len(labels) // LABELLED_ITEMS)
        set_ticks(range(0, len(labels), step), [one[:20] for one in labels[::step]], size=8, rotation=rotation)
