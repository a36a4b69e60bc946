"""The evidence for an answer and what the network attended to, as numbers and as pictures."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch
from PIL import Image
from transformers import BatchFeature
from transformers.utils import ModelOutput

from ..features.cache import file_digest
from ..features.matching import match_features
from ..features.opening import load_regions
from ..models.abstention import Answer, Answers, Ranked, Thresholds
from ..models.answer_head import VQAForAnswering
from ..models.answers import NOT_OFFERED, Offer, checked
from ..processing.pictures import Picture, read_picture
from ..processing.processor import Encoded
from ..processing.regions import Regions, boxes_with_whole
from ..questions.image_files import IMAGE_SUFFIXES
from ..saving.loading import GivenModel
from ..support.devices import AUTO, Device
from ..support.errors import InputError
from ..support.files import Paths, StrPath
from ..support.outputs import paths_among
from .attention_plots import plot_explanation
from .collator import IMAGE_INPUTS
from .levels import Level, written_words
from .occlusion import picture_evidence, region_evidence, word_evidence
from .overlay import resized
from .predictor import Predictor

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MAP_AXES = {
    "text_attentions": ("text", "text"),
    "visual_attentions": ("visual", "visual"),
    "cross_attentions": ("visual", "text"),
}


@dataclass
class Explanation:
    """
    Args:
        ranked: The best answers. `answers` has them as the pipeline gives them.
        heatmap: (height, width) of the picture: how far the best answer's log-odds fall when that place is hidden.
            It is (20, 20) without a picture, and None if the regions have no places.
        word_evidence: Each word as it was written, and how far they fall without it.
        words: The question's tokens.
        word_weights, region_weights: The network's final attention, averaged over glimpses.
        maps: A (layers, heads, from, to) array for each of `text_attentions`, `visual_attentions` and
            `cross_attentions` that the model has.
        levels: That attention as one `Level`, or as HieCoAtt's `word`, `phrase` and `question`.
    """

    question: str
    ranked: list[Ranked]
    words: list[str]
    word_weights: np.ndarray
    picture: Image.Image | None
    regions: Regions
    region_weights: np.ndarray
    maps: dict[str, np.ndarray]
    levels: dict[str, Level]
    heatmap: np.ndarray | None
    word_evidence: list[tuple[str, float]]

    @property
    def answers(self) -> list[Answer]:
        return [one.as_dict() for one in self.ranked]

    @classmethod
    def of(
        cls,
        predictor: Predictor,
        image: Picture | None,
        question: str,
        regions: Any = None,
        top_k: int = 5,
        choices: Sequence[str] | None = None,
    ) -> Self:
        processor = predictor.processor
        picture = None if image is None else read_picture(image)
        given = _regions_of(predictor, image, regions)
        offered = [checked(choices or None)]
        offer, inputs, output = _answered(predictor, given, question, offered, output_attentions=True)
        model = predictor.model
        regions = _regions_read(predictor, inputs, given)
        [ranked] = offer.rank(output, offered, top_k)
        best = offer.masks.find(ranked[0].answer) if offered[0] else int(output.logits.argmax())
        words = processor.tokenizer.convert_ids_to_tokens(inputs["input_ids"][0])
        # Models from OpenVQA also weigh their own padding, which is left out here.
        sizes = {"text": len(words), "visual": len(regions.features[: processor.max_regions])}
        maps = {
            kind: torch.cat(output[kind])[..., : sizes[source], : sizes[target]].float().cpu().numpy()
            for kind, (source, target) in MAP_AXES.items()
            if kind in output
        }
        on_words, on_regions = (output[f"{side}_weights"][0, :, : sizes[side]].float().cpu().numpy() for side in sizes)
        written = written_words(processor.tokenizer, question, len(words))
        glimpses = {name: slice(n, n + 1) for n, name in enumerate(model.model.glimpse_names)} or {"": slice(None)}
        levels = {name: Level.of(written, on_words[own], regions, on_regions[own]) for name, own in glimpses.items()}

        def logits(images: Sequence[Picture | Encoded], questions: Sequence[str]) -> np.ndarray:
            batch = offer.encode(processor.to_regions(images), questions, offered * len(images))
            with predictor.evaluating():
                return _evidence(model, offer.run(batch, offered * len(images)).logits.float(), best).cpu().numpy()

        by_word = word_evidence(logits, given, [text for text, _ in written])
        if picture is not None and processor.encoder is not None:
            heat: Any = picture_evidence(logits, picture, question)
        else:
            heat = region_evidence(logits, regions, question) if model.model.image_blocks is None else None
        heat = heat if heat is None or picture is None else resized(heat, picture.size)
        weights = on_regions.mean(0)
        return cls(question, ranked, words, on_words.mean(0), picture, regions, weights, maps, levels, heat, by_word)

    def plot(self, file: StrPath | None = None, layer: int | None = None, head: int | None = None) -> "Figure":
        """Draw the heatmap, the answers and the words' evidence. Returns a matplotlib figure.

        With `layer` or `head`, counted from 0, also draw those attention maps. The defaults are the last layer and the
        mean of the heads.
        """
        maps = {} if layer is None and head is None else self._maps_of(-1 if layer is None else layer, head)
        which_layer = "Last layer" if layer is None else f"Layer {layer}"
        return plot_explanation(self, maps, f"{which_layer}, {'all heads' if head is None else f'head {head}'}", file)

    def _maps_of(self, layer: int, head: int | None) -> dict[str, np.ndarray]:
        if not self.maps:
            raise InputError("This family has no layers or heads to draw.")
        layers, heads = next(iter(self.maps.values())).shape[:2]
        if not (-layers <= layer < layers and (head is None or 0 <= head < heads)):
            raise InputError(f"This model has layers 0 to {layers - 1} and heads 0 to {heads - 1}.")
        return {kind: maps[layer].mean(0) if head is None else maps[layer, head] for kind, maps in self.maps.items()}


def _regions_of(predictor: Predictor, image: Picture | None, regions: Any) -> Any:
    if regions is not None:
        return regions
    processor = predictor.processor.to(predictor.model.device)
    return processor.to_regions([read_picture(image, least_side=getattr(processor.encoder, "least_side", None))])[0]


def _answered(
    predictor: Predictor, regions: Any, question: str, offered: list, **options: bool
) -> tuple[Offer, BatchFeature, ModelOutput]:
    """These choices' `Offer`, the model's inputs and its output."""
    with predictor.evaluating():
        offer = Offer(predictor.model, predictor.processor, offered)
        inputs = offer.encode([regions], [question], offered)
        return offer, inputs, offer.run(inputs, offered, **options)


def _evidence(model: VQAForAnswering, logits: torch.Tensor, answer: int | None) -> torch.Tensor:
    """The log-odds of one answer. Under a softmax, a logit means nothing apart from its rivals."""
    if model.config.loss == "bce":
        return logits[:, answer]
    rivals = logits.index_fill(1, torch.tensor([answer], device=logits.device), NOT_OFFERED)
    return logits[:, answer] - rivals.logsumexp(1)


@torch.no_grad()
def _regions_read(predictor: Predictor, inputs: BatchFeature, given: Any) -> Regions:
    """A model that owns image blocks makes its regions itself."""
    blocks = predictor.model.model.image_blocks
    encoder = predictor.processor.encoder
    if blocks is None or encoder is None or encoder.grid is None:
        return given if hasattr(given, "features") else Regions(given)
    features, _ = blocks(**{name: inputs[name].to(predictor.model.device) for name in inputs.keys() & IMAGE_INPUTS})
    return Regions(features[0], boxes_with_whole(encoder.grid), (encoder.grid, encoder.grid))


def explain(
    model: GivenModel,
    image: Picture | None,
    question: str,
    *,
    regions: Any = None,
    features: Paths = None,
    top_k: int = 5,
    device: Device = AUTO,
    choices: Sequence[str] | None = None,
) -> Explanation:
    """Answer one question and find the evidence for the answer; `.plot("why.png")` draws it.

    Args:
        model: A saved model, a pipeline, a loaded model, or a model and its processor.
        image: The picture. With `regions` it may be None.
        regions: Ready-made regions, for a model with no image encoder.
        features: Feature files to look the regions up in. `image` is then a path or an id.
        choices: The only answers that may be given. They need not be known ones.
    """
    predictor = Predictor.load(model, device)
    image, regions = _looked_up(predictor, image, regions, features, top_k)
    return Explanation.of(predictor, image, question, regions, top_k, choices)


def _looked_up(
    predictor: Predictor, image: Picture | None, regions: Any, features: Paths, top_k: int
) -> tuple[Any, Any]:
    """The picture and its regions, either of which may be None."""
    if top_k < 1:
        raise InputError(f"top_k must be at least 1, not {top_k}.")
    if not features:
        return image, regions
    available = load_regions(features, width=predictor.model.config.visual_feat_dim)
    name = str(image)
    is_picture = Path(name).suffix.lower() in IMAGE_SUFFIXES and Path(name).is_file()
    [key], problems = match_features([(name, name, file_digest(name)) if is_picture else (name, None, None)], available)
    if problems:
        raise InputError(f"The features have no image {key}.")
    return image if is_picture else None, available[key]


def ask(
    model: GivenModel,
    image: Picture | None,
    question: str,
    *,
    top_k: int = 5,
    features: Paths = None,
    plot: StrPath | None = None,
    layer: int | None = None,
    head: int | None = None,
    device: Device = AUTO,
    choices: Sequence[str] | None = None,
    threshold: float | None = None,
    precision: float | None = None,
) -> Answers:
    """The best answers to one question, each with its score, as the pipeline gives them.

    `threshold` and `precision` are the pipeline's too. See `explain` and `Explanation.plot` for the other keywords.
    """
    predictor = Predictor.load(model, device)
    thresholds = Thresholds.of(predictor.model, threshold, precision)
    predictor.check_output(plot, paths_among(image))
    image, regions = _looked_up(predictor, image, None, features, top_k)
    if plot is None:
        regions = _regions_of(predictor, image, regions)
        offered = [checked(choices or None)]
        offer, _, output = _answered(predictor, regions, question, offered)
        [ranked] = offer.rank(output, offered, top_k)
    else:
        explanation = Explanation.of(predictor, image, question, regions, top_k, choices)
        explanation.plot(plot, layer, head)
        ranked = explanation.ranked
    return thresholds.apply(ranked, question)
