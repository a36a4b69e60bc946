"""Hierarchical Question-Image Co-Attention (Lu, Yang, Batra and Parikh, NeurIPS 2016).

Each co-attention takes the rows of both sides and returns their weights, (batch, 1, words) and (batch, 1, regions).
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import GradientCheckpointingLayer

from .answer_head import VQAForAnswering
from .configuration_hiecoatt import HieCoAttConfig
from .layers import LSTM, Dropout, Rows, masked_softmax
from .modeling_vqa import Inputs, VQAModel, VQAModelOutput


class Uniform(nn.Module):
    """Scores every item alike. What came before stays in the graph, as training in several processes needs."""

    def forward(self, states: Tensor) -> Tensor:
        return 0 * states[..., :1]


def _scorer(width: int, dropout: float, attends: bool) -> nn.Module:
    if not attends:
        return Uniform()
    return nn.Sequential(nn.Tanh(), Dropout(dropout), nn.Linear(width, 1, bias=False))  # a softmax ignores a bias


class MaxCoAttention(GradientCheckpointingLayer):
    def __init__(self, width: int, dropout: float, to_words: bool = True, to_regions: bool = True) -> None:
        super().__init__()
        self.to_words = to_words
        self.to_regions = to_regions
        self.affinity_proj = nn.Linear(width, width)

    def affinity(self, text: Tensor, words: Rows, visual: Tensor, regions: Rows) -> Tensor:
        """(batch, words, regions), and zero wherever either is padding."""
        return (words.pad(text) @ regions.pad(self.affinity_proj(visual)).transpose(1, 2)).tanh()

    def forward(self, text: Tensor, words: Rows, visual: Tensor, regions: Rows) -> tuple[Tensor, Tensor]:
        real = words.mask[:, :, None] & regions.mask[:, None]
        affinity = self.affinity(text, words, visual, regions).masked_fill(~real, -1)
        text_weights = masked_softmax(affinity.amax(2) * float(self.to_words), words.mask)
        return text_weights[:, None], masked_softmax(affinity.amax(1) * float(self.to_regions), regions.mask)[:, None]


class ParallelCoAttention(MaxCoAttention):
    def __init__(self, width: int, dropout: float, to_words: bool = True, to_regions: bool = True) -> None:
        super().__init__(width, dropout)
        self.text_proj = nn.Linear(width, width)
        self.visual_proj = nn.Linear(width, width)
        self.text_score = _scorer(width, dropout, to_words)
        self.visual_score = _scorer(width, dropout, to_regions)

    def forward(self, text: Tensor, words: Rows, visual: Tensor, regions: Rows) -> tuple[Tensor, Tensor]:
        affinity = self.affinity(text, words, visual, regions)
        text = self.text_proj(text)
        visual = self.visual_proj(visual)
        text_scores = self.text_score(text + words.pack(affinity @ regions.pad(visual)))
        visual_scores = self.visual_score(visual + regions.pack(affinity.transpose(1, 2) @ words.pad(text)))
        return words.softmax(text_scores), regions.softmax(visual_scores)


class AlternatingStep(nn.Module):
    def __init__(self, width: int, dropout: float, attends: bool, guided: bool) -> None:
        super().__init__()
        self.item_proj = nn.Linear(width, width)
        if guided:
            self.guide_proj = nn.Linear(width, width)
        self.score = _scorer(width, dropout, attends)

    def forward(self, items: Tensor, rows: Rows, guide: Tensor | None = None) -> Tensor:
        states = self.item_proj(items)
        if guide is not None:
            states = states + rows.spread(self.guide_proj(guide))
        return rows.softmax(self.score(states))


class AlternatingCoAttention(GradientCheckpointingLayer):
    def __init__(self, width: int, dropout: float, to_words: bool = True, to_regions: bool = True) -> None:
        super().__init__()
        self.summary_step = AlternatingStep(width, dropout, to_words, guided=False)
        self.visual_step = AlternatingStep(width, dropout, to_regions, guided=True)
        self.text_step = AlternatingStep(width, dropout, to_words, guided=True)

    def forward(self, text: Tensor, words: Rows, visual: Tensor, regions: Rows) -> tuple[Tensor, Tensor]:
        summary = _weighted_sum(self.summary_step(text, words), text, words)
        visual_weights = self.visual_step(visual, regions, summary)
        return self.text_step(text, words, _weighted_sum(visual_weights, visual, regions)), visual_weights


def _weighted_sum(weights: Tensor, items: Tensor, rows: Rows) -> Tensor:
    return (weights @ rows.pad(items))[:, 0]


CO_ATTENTIONS: dict[str, Any] = {
    "parallel": ParallelCoAttention,
    "parallel-max": MaxCoAttention,
    "alternating": AlternatingCoAttention,
}


class HieCoAttModel(VQAModel):
    config_class = HieCoAttConfig
    glimpse_names = ("word", "phrase", "question")

    def __init__(self, config: HieCoAttConfig) -> None:
        super().__init__(config)
        width = config.hidden_size
        dropout = config.dropout
        self.output_size = config.fused_size
        self.dropout = Dropout(dropout)
        self.text_proj = nn.Identity() if config.word_dim == width else nn.Linear(config.word_dim, width)
        self.visual_proj = nn.Linear(config.visual_feat_dim, width)
        self.phrases = nn.ModuleList(nn.Linear(size * width, width) for size in (1, 2, 3) if config.phrase_convolution)
        self.lstm = LSTM(width, width, num_layers=2, dropout=dropout, batch_first=True)
        self.co_attentions = nn.ModuleList(
            CO_ATTENTIONS[config.co_attention](
                width, dropout, on and config.question_attention, on and config.image_attention
            )
            for on in (config.word_level_attention, config.phrase_level_attention, config.question_level_attention)
        )
        sizes = [(width, width), (2 * width, width), (2 * width, config.fused_size)]
        self.answer_steps = nn.ModuleList(nn.Linear(*size) for size in sizes)
        self.post_init()

    def fuse(self, inputs: Inputs, output_attentions: bool) -> VQAModelOutput:
        words = inputs.words
        regions = inputs.regions
        visual = inputs.note_visual(self.dropout(self.visual_proj(inputs.features).tanh()))
        word_level = inputs.note_text(self.dropout(self.text_proj(words.pack(inputs.word_vectors)).tanh()))
        phrase_level = inputs.note_text(
            self.dropout(self._phrases(word_level, words).tanh()) if self.phrases else word_level
        )
        question_level = inputs.note_text(self.dropout(words.pack(self.lstm(words.pad(phrase_level))[0])))

        fused: list[Tensor] = []
        text_weights = []
        visual_weights = []
        levels = (word_level, phrase_level, question_level)
        for text, co_attention, step in zip(levels, self.co_attentions, self.answer_steps, strict=True):
            on_words, on_regions = co_attention(text, words, visual, regions)
            attended = _weighted_sum(on_words, text, words) + _weighted_sum(on_regions, visual, regions)
            fused = [step(self.dropout(torch.cat([attended, *fused], -1))).tanh()]
            text_weights.append(on_words)
            visual_weights.append(on_regions)
        return VQAModelOutput(self.dropout(fused[0]), torch.cat(text_weights, 1), torch.cat(visual_weights, 1))

    def _phrases(self, text: Tensor, words: Rows) -> Tensor:
        """The channelwise maximum of convolutions over {t}, {t-1, t} and {t-1, t, t+1}."""
        padded = F.pad(words.pad(text), (0, 0, 1, 1))
        before = words.pack(padded[:, :-2])
        after = words.pack(padded[:, 2:])
        windows = ([text], [before, text], [before, text, after])
        return torch.stack([gram(torch.cat(w, -1)) for gram, w in zip(self.phrases, windows, strict=True)]).amax(0)


class HieCoAttForVisualQuestionAnswering(VQAForAnswering):
    config_class = HieCoAttConfig
    base_class = HieCoAttModel
