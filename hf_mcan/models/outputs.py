"""What the models return. Weights, maps and hidden states are in the padded shape, and present only on request."""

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
        text_hidden_states: The words' states before the first layer and after each, (batch, words, width).
        visual_hidden_states: The same for the regions, (batch, regions, width).
        last_hidden_state: The words' states after the last layer, (batch, words, width).
        hidden_states, attentions: `text_hidden_states` and `text_attentions`, under the usual names.
        word_vectors, region_features: What the trunk was given or made itself, for the answer head.
    """

    pooler_output: Tensor | None = None
    text_weights: Tensor | None = None
    visual_weights: Tensor | None = None
    text_attentions: tuple[Tensor, ...] | None = None
    visual_attentions: tuple[Tensor, ...] | None = None
    cross_attentions: tuple[Tensor, ...] | None = None
    text_hidden_states: tuple[Tensor, ...] | None = None
    visual_hidden_states: tuple[Tensor, ...] | None = None
    last_hidden_state: Tensor | None = None
    hidden_states: tuple[Tensor, ...] | None = None
    attentions: tuple[Tensor, ...] | None = None
    word_vectors: Tensor | None = None
    region_features: Tensor | None = None


@dataclass
class VQAOutput(ModelOutput):
    """The loss, the (batch, answers) logits, and the weights, maps and states of `VQAModelOutput`."""

    loss: Tensor | None = None
    logits: Tensor | None = None
    text_weights: Tensor | None = None
    visual_weights: Tensor | None = None
    text_attentions: tuple[Tensor, ...] | None = None
    visual_attentions: tuple[Tensor, ...] | None = None
    cross_attentions: tuple[Tensor, ...] | None = None
    text_hidden_states: tuple[Tensor, ...] | None = None
    visual_hidden_states: tuple[Tensor, ...] | None = None
    hidden_states: tuple[Tensor, ...] | None = None
    attentions: tuple[Tensor, ...] | None = None
