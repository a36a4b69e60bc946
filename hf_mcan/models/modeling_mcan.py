"""Deep Modular Co-Attention Networks (Yu, Yu, Cui, Tao and Tian, CVPR 2019)."""

from typing import Any

import torch
from torch import Tensor, nn

from .attention import GuidedAttention, SelfAttention
from .configuration_mcan import MCANConfig
from .dropout import Dropout
from .layers import MLP, AttentionPool, SampleLayerNorm
from .modeling_vqa import Inputs, VQAForAnswering, VQAModel
from .outputs import VQAModelOutput
from .rows import Rows


class Residual(SampleLayerNorm):
    def __init__(self, width: int, dropout: float) -> None:
        super().__init__(width)
        self.dropout = Dropout(dropout)

    def add(self, states: Tensor, update: Tensor) -> Tensor:
        return self(states + self.dropout(update))


class Unit(nn.Module):
    """The paper's SA, GA or SGA unit. SGA has one feed-forward step, as in the authors' code."""

    def __init__(self, config: MCANConfig, self_attention: bool, guided: bool) -> None:
        super().__init__()
        width, heads, dropout = config.hidden_size, config.num_attention_heads, config.dropout
        self.self_attention = SelfAttention(width, heads, dropout) if self_attention else None
        if self_attention:
            self.self_norm = Residual(width, dropout)
        if guided:
            self.guided_attention = GuidedAttention(width, heads, dropout)
            self.guided_norm = Residual(width, dropout)
        self.mlp = MLP(width, config.intermediate_size or 4 * width, width, dropout)
        self.mlp_norm = Residual(width, dropout)

    def attend_to_self(self, states: Tensor, rows: Rows, keep_weights: bool) -> tuple[Tensor, Tensor | None]:
        if self.self_attention is None:
            return states, None
        update, weights = self.self_attention(states, rows, keep_weights)
        return self.self_norm.add(states, update), weights

    def attend_to_guide(
        self, states: Tensor, rows: Rows, guide: Tensor, guide_rows: Rows, keep_weights: bool
    ) -> tuple[Tensor, Tensor | None]:
        update, weights = self.guided_attention(states, rows, guide, guide_rows, keep_weights)
        return self.guided_norm.add(states, update), weights

    def feed_forward(self, states: Tensor) -> Tensor:
        return self.mlp_norm.add(states, self.mlp(states))


class Reduction(nn.Module):
    """Attentional reduction: many items to one vector."""

    def __init__(self, config: MCANConfig, output_size: int) -> None:
        super().__init__()
        self.scores = AttentionPool(config.hidden_size, config.pool_size, config.num_glimpses, config.dropout)
        self.merge = nn.Linear(config.num_glimpses * config.hidden_size, output_size)

    def forward(self, states: Tensor, rows: Rows) -> tuple[Tensor, Tensor]:
        glimpses, weights = self.scores.pool(states, states, rows)  # (batch, glimpses, hidden)
        return self.merge(glimpses.flatten(1)), weights


class MCANModel(VQAModel):
    config_class = MCANConfig
    shares_images = True

    def __init__(self, config: MCANConfig) -> None:
        super().__init__(config)
        width, depth = config.hidden_size, config.num_hidden_layers
        self.output_size = config.fused_size or 2 * width
        if config.question_encoder == "lstm":
            self.lstm = nn.LSTM(config.word_dim, width, batch_first=True)
        else:
            self.text_proj = nn.Linear(config.word_dim, width)
        if config.use_boxes:
            self.box_proj = nn.Linear(5, config.box_dim)
        self.visual_proj = nn.Linear(config.visual_feat_dim + config.use_boxes * config.box_dim, width)
        text_depth = 0 if config.layer == "id-ga" else depth
        self.text_layers: Any = nn.ModuleList(Unit(config, True, guided=False) for _ in range(text_depth))
        self.visual_layers: Any = nn.ModuleList(
            Unit(config, config.layer == "sa-sga", guided=True) for _ in range(depth)
        )
        self.text_pool = Reduction(config, self.output_size)
        self.visual_pool = Reduction(config, self.output_size)
        self.fusion_norm = SampleLayerNorm(self.output_size)
        self.post_init()

    def fuse(self, inputs: Inputs, output_attentions: bool) -> VQAModelOutput:
        words, regions = inputs.words, inputs.regions
        text_maps, visual_maps, cross_maps = [], [], []

        text_states = self._embed_question(inputs)
        guides = []
        for unit in self.text_layers:
            text_states, weights = unit.attend_to_self(text_states, words, output_attentions)
            text_states = unit.feed_forward(text_states)
            guides.append(text_states)
            text_maps.append(weights)
        if self.config.cascade == "encoder-decoder" or not guides:
            guides = [text_states] * len(self.visual_layers)

        visual_states = self._embed_image(inputs)
        for depth, (unit, guide) in enumerate(zip(self.visual_layers, guides, strict=True)):
            visual_states, weights = unit.attend_to_self(visual_states, regions, output_attentions)
            if depth == 0 and inputs.image_index is not None:
                # Nothing so far depends on the question, so it ran once for each image.
                visual_states, regions = regions.select(visual_states, inputs.image_index)
                weights = None if weights is None else weights[inputs.image_index]
            visual_maps.append(weights)
            visual_states, weights = unit.attend_to_guide(visual_states, regions, guide, words, output_attentions)
            visual_states = unit.feed_forward(visual_states)
            cross_maps.append(weights)

        question, text_weights = self.text_pool(text_states, words)
        image, visual_weights = self.visual_pool(visual_states, regions)
        maps = (tuple(m for m in kind if m is not None) or None for kind in (text_maps, visual_maps, cross_maps))
        return VQAModelOutput(self.fusion_norm(question + image), text_weights, visual_weights, *maps)

    def _embed_question(self, inputs: Inputs) -> Tensor:
        if self.config.question_encoder == "lstm":
            return inputs.words.pack(self.lstm(inputs.word_vectors)[0])
        states = self.text_proj(inputs.words.pack(inputs.word_vectors))
        if self.config.question_encoder == "positions":
            positions = inputs.words.pack(inputs.words.mask.long().cumsum(1) - 1)
            states = states + _sinusoids(positions, self.config.hidden_size).to(states.dtype)
        return states

    def _embed_image(self, inputs: Inputs) -> Tensor:
        if not self.config.use_boxes:
            return self.visual_proj(inputs.features)
        boxes = inputs.regions.pack(inputs.need_boxes())
        area = (boxes[:, 2:3] - boxes[:, 0:1]) * (boxes[:, 3:4] - boxes[:, 1:2])
        return self.visual_proj(torch.cat([inputs.features, self.box_proj(torch.cat([boxes, area], -1))], -1))


def _sinusoids(positions: Tensor, width: int) -> Tensor:
    channels = torch.arange(width, device=positions.device)
    angles = positions[:, None] / 10000 ** (channels // 2 * 2 / width)  # (rows, width)
    return torch.where(channels % 2 == 0, angles.sin(), angles.cos())


class MCANForVisualQuestionAnswering(VQAForAnswering):
    config_class = MCANConfig
    base_class = MCANModel
