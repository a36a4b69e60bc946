"""What the models return. Weights and maps are in the padded shape, and present only with `output_attentions=True`."""

from dataclasses import dataclass

from torch import Tensor
from transformers.utils import ModelOutput


@dataclass
class VQAModelOutput(ModelOutput):
    """
    Args:
        pooler_output: The fused vector, (batch, width).
        text_weights: The weight on each word, (batch, glimpses, words).
        visual_weights: The weight on each region, (batch, glimpses, regions).
        text_attentions: For each layer, the words' self-attention, (batch, heads, words, words).
        visual_attentions: For each layer, the regions' self-attention, (batch, heads, regions, regions).
        cross_attentions: For each layer, the attention of regions to words, (batch, heads, regions, words).
    """

    pooler_output: Tensor | None = None
    text_weights: Tensor | None = None
    visual_weights: Tensor | None = None
    text_attentions: tuple[Tensor, ...] | None = None
    visual_attentions: tuple[Tensor, ...] | None = None
    cross_attentions: tuple[Tensor, ...] | None = None


@dataclass
class VQAOutput(ModelOutput):
    """The loss, the (batch, answers) logits, and the weights and maps of `VQAModelOutput`."""

    loss: Tensor | None = None
    logits: Tensor | None = None
    text_weights: Tensor | None = None
    visual_weights: Tensor | None = None
    text_attentions: tuple[Tensor, ...] | None = None
    visual_attentions: tuple[Tensor, ...] | None = None
    cross_attentions: tuple[Tensor, ...] | None = None
