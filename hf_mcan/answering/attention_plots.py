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
DRAWN_BOXES, LABELLED_ITEMS, DRAWN_WORDS = 5, 40, 10
DIMMING = 0.7
FULL_LIGHT = 0.6  # of the greatest weight


def plot_explanation(explanation: Any, maps: dict[str, np.ndarray], maps_title: str, file: StrPath | None) -> Any:
    levels = explanation.levels
    texts = explanation.question + "".join(one["answer"] for one in explanation.answers)
    is_one = len(levels) == 1
    height = (4.4 if is_one else 8.4) + 4.2 * bool(maps)
    with new_figure(13 if maps else 9 if is_one else 11, height, file, texts) as figure:
        figure.suptitle(
            textwrap.fill(textwrap.shorten(explanation.question, 240) or explanation.question[:80], 80), fontsize=13
        )
        parts = figure.subfigures(1 + bool(maps), squeeze=False, height_ratios=[height - 4.2, 4.2] if maps else None)
        images, words = ([f"{kind} {name}" for name in levels] for kind in ("image", "words"))
        if is_one:
            panels = parts[0, 0].subplot_mosaic(
                [[*images, "answers"], [*images, *words]], height_ratios=[2, 3], width_ratios=[3, 2]
            )
        else:
            panels = parts[0, 0].subplot_mosaic([images, words, ["answers"] * len(levels)], height_ratios=[3, 2, 1.3])
        _draw_answers(explanation, panels["answers"])
        for name, level in levels.items():
            _draw_regions(explanation, level, panels[f"image {name}"], numbered=bool(maps))
            _draw_words(level, panels[f"words {name}"])
            if name:
                panels[f"image {name}"].set_title(f"{name.capitalize()} level")
        if maps:
            for axes, (kind, weights) in zip(
                parts[1, 0].subplots(1, len(maps), squeeze=False)[0], maps.items(), strict=True
            ):
                _draw_map(explanation, axes, kind, weights)
            parts[1, 0].suptitle(maps_title)
    return figure


def spotlight(picture: Image.Image, heat: np.ndarray) -> Image.Image:
    """What has weight keeps its own colours, and the rest is dimmed."""
    light = (heat / max(FULL_LIGHT * heat.max(), 1e-12)).astype(np.float32)
    smooth = np.asarray(Image.fromarray(light).resize(picture.size, Image.Resampling.BICUBIC)).clip(0, 1)
    return Image.fromarray((np.asarray(picture) * (1 - DIMMING * (1 - smooth[..., None]))).round().astype(np.uint8))


def _draw_regions(explanation: Any, level: Any, axes: Any, numbered: bool) -> None:
    weights, grid, boxes = level.regions, explanation.regions.grid, explanation.regions.boxes
    if boxes is None and grid is None:
        axes.bar(range(len(weights)), weights, color=BLUE)
        axes.set(title="Weight on each region", xlabel="Region")
        return
    picture = (explanation.picture or Image.new("RGB", (400, 400), "lightgrey")).copy()
    picture.thumbnail((1000, 1000))
    width, height = picture.size
    picture = picture.resize(
        (width * (zoom := max(400 // max(width, height), 1)), height * zoom), Image.Resampling.NEAREST
    )
    axes.imshow(picture if grid is None else spotlight(picture, level.heat), extent=(0, width, height, 0))
    axes.set(xticks=[], yticks=[], xlim=(0, width), ylim=(height, 0), title="Weight on the image")
    shown = np.argsort(-weights)[:DRAWN_BOXES]
    if grid is not None:
        cells, whole = grid[0] * grid[1], explanation.regions.whole
        has_whole = whole is not None and whole < len(weights)
        axes.set_xlabel(
            "Lighter is more" + (f"; the picture as a whole gets {weights[whole]:.2f}" if has_whole else "")
        )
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


def _draw_words(level: Any, axes: Any) -> None:
    """Of a long question, the heaviest words, in their order."""
    places = sorted(np.argsort([-weight for _, weight in level.words], kind="stable")[:DRAWN_WORDS])
    axes.barh(range(len(places)), [level.words[place][1] for place in places], color=BLUE)
    axes.set_yticks(range(len(places)), [level.words[place][0][:20] for place in places], size=9)
    axes.set_ylim(max(len(places), 1) - 0.5, -0.5)
    axes.set_title("Weight on each word" if len(places) == len(level.words) else "Weight on the heaviest words")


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
