"""What a model attended to, as numbers and as pictures."""

import textwrap
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from PIL import Image

from .data.features import load_regions
from .data.image_files import IMAGE_SUFFIXES
from .data.questions import match_features
from .errors import InputError, need
from .evaluation.inference import Answerer
from .files import Paths, StrPath
from .plots import BLUE, new_figure
from .processing.pictures import read_picture
from .processing.regions import Regions

MAP_TITLES = {
    "text_attentions": "Words attend to words",
    "visual_attentions": "Regions attend to regions",
    "cross_attentions": "Regions attend to words",
}
DRAWN_BOXES, LABELLED_ITEMS = 5, 40


@dataclass
class Explanation:
    """
    Args:
        answers: The best answers, as the pipeline gives them.
        word_weights, region_weights: The final attention, averaged over glimpses.
        maps: For each kind in `MAP_TITLES` that the model has, a (layers, heads, from, to) array.
    """

    question: str
    answers: list[dict[str, Any]]
    words: list[str]
    word_weights: np.ndarray
    picture: Image.Image | None
    regions: Regions
    region_weights: np.ndarray
    maps: dict[str, np.ndarray]

    @classmethod
    def of(cls, answerer: Answerer, image: Any, question: str, regions: Any = None, top_k: int = 5) -> Self:
        model, processor = answerer.model.eval(), answerer.processor.to(answerer.model.device)
        picture = None if image is None else read_picture(image)
        regions = processor.to_regions([picture])[0] if regions is None else regions
        regions = regions if isinstance(regions, Regions) else Regions(regions)
        inputs = processor(regions=[regions], text=[question]).to(model.device)
        with torch.no_grad():
            output = model(**inputs, output_attentions=True, return_dict=True)
        words = processor.tokenizer.convert_ids_to_tokens(inputs.input_ids[0])
        # Models from OpenVQA also weigh their own padding, which is left out here.
        sizes = {"text": len(words), "visual": inputs.visual_feats.shape[1]}
        axes = {
            "text_attentions": ("text", "text"),
            "visual_attentions": ("visual",) * 2,
            "cross_attentions": ("visual", "text"),
        }
        maps = {
            kind: torch.cat(output[kind])[..., : sizes[source], : sizes[target]].float().cpu().numpy()
            for kind, (source, target) in axes.items()
            if kind in output
        }
        word_weights, region_weights = (
            output[f"{side}_weights"][0, :, :size].float().mean(0).cpu().numpy() for side, size in sizes.items()
        )
        answers = model.top_answers(output.logits, top_k)[0]
        return cls(question, answers, words, word_weights, picture, regions, region_weights, maps)

    def plot(self, file: StrPath | None = None, layer: int | None = None, head: int | None = None) -> Any:
        """Draw the image weights, the answers and the word weights. Returns a matplotlib figure.

        With `layer` or `head`, counted from 0, also draw those attention maps. The defaults are the last layer and the
        mean of the heads.
        """
        maps = {} if layer is None and head is None else self._maps_of(-1 if layer is None else layer, head)
        with new_figure(13 if maps else 9, 8.6 if maps else 4.2, file) as figure:
            figure.suptitle(textwrap.fill(textwrap.shorten(self.question, 240), 90), fontsize=13)
            top, *bottom = figure.subfigures(2 if maps else 1, squeeze=False)[:, 0]
            panels = top.subplot_mosaic([["image", "answers"], ["image", "words"]])
            self._draw_regions(panels["image"], numbered=bool(maps))
            self._draw_answers(panels["answers"])
            self._draw_words(panels["words"])
            if maps:
                for axes, (kind, weights) in zip(
                    bottom[0].subplots(1, len(maps), squeeze=False)[0], maps.items(), strict=True
                ):
                    self._draw_map(axes, kind, weights)
                which_layer = "Last layer" if layer is None else f"Layer {layer}"
                bottom[0].suptitle(f"{which_layer}, {'all heads' if head is None else f'head {head}'}")
        return figure

    def _maps_of(self, layer: int, head: int | None) -> dict[str, np.ndarray]:
        if not self.maps:
            raise InputError("This family has no layers or heads to draw.")
        layers, heads = next(iter(self.maps.values())).shape[:2]
        if not (-layers <= layer < layers and (head is None or 0 <= head < heads)):
            raise InputError(f"This model has layers 0 to {layers - 1} and heads 0 to {heads - 1}.")
        return {kind: maps[layer].mean(0) if head is None else maps[layer, head] for kind, maps in self.maps.items()}

    def _draw_regions(self, axes: Any, numbered: bool) -> None:
        weights, grid, boxes = self.region_weights, self.regions.grid, self.regions.boxes
        if boxes is None and grid is None:
            axes.bar(range(len(weights)), weights, color=BLUE)
            axes.set(title="Weight on each region", xlabel="Region")
            return
        picture = (self.picture or Image.new("RGB", (400, 400), "lightgrey")).copy()
        picture.thumbnail((1000, 1000))
        width, height = picture.size
        axes.imshow(picture, extent=(0, width, height, 0))
        axes.set(xticks=[], yticks=[], xlim=(0, width), ylim=(height, 0), title="Weight on the image")
        shown = np.argsort(-weights)[:DRAWN_BOXES]
        if grid is not None:
            cells = grid[0] * grid[1]
            heat = np.pad(weights[:cells], (0, max(cells - len(weights), 0))).reshape(grid)
            drawn = axes.imshow(
                heat, "inferno", alpha=0.55, vmin=0, extent=(0, width, height, 0), interpolation="nearest"
            )
            axes.figure.colorbar(drawn, ax=axes, shrink=0.8)
            if len(weights) > cells:
                axes.set_xlabel(f"The picture as a whole gets {weights[cells]:.2f}")
            shown = np.arange(min(cells, len(weights)) if numbered and cells <= LABELLED_ITEMS * 2 else 0)
        for index in shown if boxes is not None else []:
            left, top, right, bottom = boxes[index] * (width, height, width, height)  # type: ignore[index]
            label = str(index) if grid else f"{index}: {weights[index]:.2f}"
            axes.text(
                left, top, label, va="top", color="white", size=8, bbox={"color": "black", "alpha": 0.6, "pad": 1}
            )
            if grid is None:
                style = {"fill": False, "color": "#ff3b30", "linewidth": 0.5 + 3 * weights[index] / weights.max()}
                axes.add_patch(
                    need("matplotlib.patches", "plot").Rectangle((left, top), right - left, bottom - top, **style)
                )

    def _draw_answers(self, axes: Any) -> None:
        names = [one["answer"][:40] for one in self.answers]
        axes.bar_label(axes.barh(range(len(names)), [one["score"] for one in self.answers], color=BLUE), fmt=" %.2f")
        axes.set_yticks(range(len(names)), names)
        axes.set(title="Answers", xlim=(0, 1.15), xticks=[0, 0.5, 1], ylim=(len(names) - 0.5, -0.5))

    def _draw_words(self, axes: Any) -> None:
        axes.bar(range(len(self.words)), self.word_weights, color=BLUE)
        axes.set_xticks(range(len(self.words)), [word[:20] for word in self.words], rotation=45, ha="right")
        axes.set_title("Weight on each word")

    def _draw_map(self, axes: Any, kind: str, weights: np.ndarray) -> None:
        regions = [str(index) for index in range(len(self.region_weights))]
        if (grid := self.regions.grid) and len(regions) > grid[0] * grid[1]:
            regions[-1] = "whole"
        axes.figure.colorbar(axes.imshow(weights, "Blues", aspect="auto", vmin=0), ax=axes)
        axes.set_title(MAP_TITLES[kind])
        rows = self.words if kind == "text_attentions" else regions
        columns = regions if kind == "visual_attentions" else self.words
        for set_ticks, labels, rotation in ((axes.set_yticks, rows, 0), (axes.set_xticks, columns, 90)):
            step = -(-len(labels) // LABELLED_ITEMS)
            set_ticks(range(0, len(labels), step), [one[:20] for one in labels[::step]], size=8, rotation=rotation)


def explain(
    model: Any, image: Any, question: str, *, regions: Any = None, features: Paths = None, top_k: int = 5
) -> Explanation:
    """Answer one question and keep the attention behind the answer; `.plot("why.png")` draws it.

    Args:
        model: A saved model, or a pipeline.
        image: The picture. With `regions` it is only drawn, and may be None.
        regions: Ready-made regions, for a model with no image encoder.
        features: Feature files to look the regions up in. `image` is then a path or an id.
    """
    if top_k < 1:
        raise InputError(f"top_k must be at least 1, not {top_k}.")
    answerer = Answerer(model.model, model.processor) if hasattr(model, "processor") else Answerer.load(model)
    if features:
        available = load_regions(features, width=answerer.model.config.visual_feat_dim)
        [key], problems = match_features({"question": [question], "image_id": [str(image)]}, available)
        if problems:
            raise InputError(f"The features have no image {key}.")
        image, regions = (
            image if Path(image).suffix.lower() in IMAGE_SUFFIXES and Path(image).is_file() else None,
            available[key],
        )
    return Explanation.of(answerer, image, question, regions, top_k)


def ask(model: Any, image: Any, question: str, *, top_k: int = 5) -> list[dict[str, Any]]:
    """The best answers to one question, each with its score."""
    return explain(model, image, question, top_k=top_k).answers
