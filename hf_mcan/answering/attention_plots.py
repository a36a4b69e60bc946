"""Draws an `Explanation`: its heatmap, answers and words, and any levels and attention maps."""

import textwrap
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

from ..support.errors import need
from ..support.figures import BLUE, GREY, new_figure
from ..support.files import StrPath
from .levels import Level
from .occlusion import boxes_of
from .overlay import CLEAR_FALL, COLOURS, overlay

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

    from .explanation import Explanation

MAP_TITLES = {
    "text_attentions": "Words attend to words",
    "visual_attentions": "Regions attend to regions",
    "cross_attentions": "Regions attend to words",
}
DRAWN_BOXES = 5
LABELLED_ITEMS = 40
DRAWN_WORDS = 10
ROW_HEIGHT = 4.6


def plot_explanation(
    explanation: "Explanation", maps: dict[str, np.ndarray], maps_title: str, file: StrPath | None
) -> "Figure":
    """A row for the evidence. Attention gets one if there are several levels or `maps`, and those get another."""
    levels = explanation.levels if maps or len(explanation.levels) > 1 else {}
    texts = explanation.question + "".join(one["answer"] for one in explanation.answers)
    rows = 1 + bool(levels) + bool(maps)
    with new_figure(13 if levels else 9, ROW_HEIGHT * rows, file, texts) as figure:
        title = textwrap.shorten(explanation.question, 240) or explanation.question[:80]
        figure.suptitle(textwrap.fill(title, 80), fontsize=13)
        top, *others = figure.subfigures(rows, squeeze=False)[:, 0]
        panels = top.subplot_mosaic("PA;PW", height_ratios=[2, 3], width_ratios=[3, 2])
        _draw_evidence(explanation, panels["P"])
        _draw_answers(explanation, panels["A"])
        _draw_words(explanation.word_evidence, panels["W"], "Evidence in the words")
        if levels:
            columns = others[0].subplots(2, len(levels), squeeze=False, height_ratios=[3, 2]).T
            for (name, level), (above, below) in zip(levels.items(), columns, strict=True):
                _draw_attention(explanation, level, above, numbered=bool(maps))
                above.set_title(f"{name.capitalize()} level" if name else "Attention to the regions")
                _draw_words(level.words, below, "Attention to the words")
        if maps:
            for axes, kind in zip(others[1].subplots(1, len(maps), squeeze=False)[0], maps, strict=True):
                _draw_map(explanation, axes, kind, maps[kind])
            others[1].suptitle(maps_title)
    return figure


def _draw_picture(explanation: "Explanation", heat: np.ndarray, axes: "Axes", least: float) -> tuple[int, int]:
    picture = explanation.picture or Image.new("RGB", (400, 400), "lightgrey")
    width, height = (max(round(side * 700 / max(picture.size)), 1) for side in picture.size)
    axes.imshow(overlay(picture.resize((width, height)), heat, least), extent=(0, width, height, 0))
    axes.set(xticks=[], yticks=[])
    return width, height


def _draw_evidence(explanation: "Explanation", axes: "Axes") -> None:
    heat = explanation.heatmap
    if heat is None:
        axes.bar(range(len(explanation.region_weights)), explanation.region_weights, color=BLUE)
        axes.set(title="Attention to each region", xlabel="Region")
        return
    _draw_picture(explanation, heat, axes, CLEAR_FALL)
    axes.set_title(f"Evidence for “{explanation.answers[0]['answer'][:40]}”")
    colours = need("matplotlib.colors", "plot")
    scales = need("matplotlib.cm", "plot")
    ramp = colours.LinearSegmentedColormap.from_list("evidence", COLOURS)
    legend = scales.ScalarMappable(colours.Normalize(0, max(heat.max(), CLEAR_FALL)), ramp)
    axes.figure.colorbar(legend, ax=axes, shrink=0.8, label="Fall of its logit when hidden")


def _draw_attention(explanation: "Explanation", level: Level, axes: "Axes", numbered: bool) -> None:
    weights = level.regions
    boxes = boxes_of(explanation.regions)
    if boxes is None or level.heat is None:
        axes.bar(range(len(weights)), weights, color=BLUE)
        return
    size = _draw_picture(explanation, level.heat, axes, 0)
    heaviest = np.argsort(-weights[: len(boxes)])
    for index in heaviest[: LABELLED_ITEMS if explanation.regions.grid else DRAWN_BOXES] if numbered else []:
        if index != explanation.regions.whole:
            left, top, right, bottom = boxes[index] * (size * 2)
            axes.plot([left, right, right, left, left], [top, top, bottom, bottom, top], color="white", linewidth=0.6)
            axes.text(left, top, str(index), va="top", color="white", size=8, bbox={"color": "black", "pad": 1})


def _draw_answers(explanation: "Explanation", axes: "Axes") -> None:
    names = [one["answer"][:40] for one in explanation.answers]
    axes.bar_label(axes.barh(range(len(names)), [one["score"] for one in explanation.answers], color=BLUE), fmt=" %.2f")
    axes.set_yticks(range(len(names)), names)
    axes.set(title="Answers", xlim=(0, 1.15), xticks=[0, 0.5, 1], ylim=(len(names) - 0.5, -0.5))


def _draw_words(words: list[tuple[str, float]], axes: "Axes", title: str) -> None:
    """Of a long question, the heaviest words, in their order."""
    shown = [words[place] for place in sorted(np.argsort([-one for _, one in words], kind="stable")[:DRAWN_WORDS])]
    axes.barh(range(len(shown)), [one for _, one in shown], color=[BLUE if one > 0 else GREY for _, one in shown])
    axes.set_yticks(range(len(shown)), [word[:20] for word, _ in shown], size=9)
    axes.set(ylim=(max(len(shown), 1) - 0.5, -0.5), title=title)


def _draw_map(explanation: "Explanation", axes: "Axes", kind: str, weights: np.ndarray) -> None:
    regions = [str(index) for index in range(len(explanation.region_weights))]
    whole = explanation.regions.whole
    if whole is not None and whole < len(regions):
        regions[whole] = "whole"
    axes.figure.colorbar(axes.imshow(weights, "Blues", aspect="auto", vmin=0), ax=axes)
    axes.set_title(MAP_TITLES[kind])
    rows = explanation.words if kind == "text_attentions" else regions
    columns = regions if kind == "visual_attentions" else explanation.words
    for set_ticks, labels, rotation in ((axes.set_yticks, rows, 0), (axes.set_xticks, columns, 90)):
        step = -(-len(labels) // LABELLED_ITEMS)
        set_ticks(range(0, len(labels), step), [one[:20] for one in labels[::step]], size=8, rotation=rotation)
