"""Deep Modular Co-Attention Networks (Yu, Yu, Cui, Tao and Tian, CVPR 2019)."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import GradientCheckpointingLayer

from .answer_head import VQAForAnswering
from .attention import DEFAULT_OPTIONS, AttentionOptions, GuidedAttention, SelfAttention
from .configuration_mcan import MCANConfig
from .layers import LSTM, MLP, AttentionPool, Dropout, ModelInputError, Rows, SampleLayerNorm, ZeroLinear
from .modeling_vqa import Inputs, VQAModel, VQAModelOutput

BILINEAR_DROPOUT = 0.2
TOKEN_SCALE = 3  # few examples have any one token, so its row has to learn faster than the other weights


class AddAndNorm(SampleLayerNorm):
    def __init__(self, width: int, dropout: float) -> None:
        super().__init__(width)
        self.dropout = Dropout(dropout)

    def add(self, states: Tensor, update: Tensor) -> Tensor:
        return self(states + self.dropout(update))


class MCANLayer(GradientCheckpointingLayer):
    """The paper's SA, GA or SGA unit. SGA has one feed-forward step, as in the authors' code."""

    def __init__(self, config: MCANConfig, self_attention: bool, guided: bool) -> None:
        super().__init__()
        width = config.hidden_size
        heads = config.num_attention_heads
        dropout = config.dropout
        self.self_attention = SelfAttention(width, heads, dropout) if self_attention else None
        if self_attention:
            self.self_norm = AddAndNorm(width, dropout)
        self.guided_attention = GuidedAttention(width, heads, dropout) if guided else None
        if guided:
            self.guided_norm = AddAndNorm(width, dropout)
        self.mlp = MLP(width, config.intermediate_size or 4 * width, width, dropout)
        self.mlp_norm = AddAndNorm(width, dropout)

    def forward(
        self,
        states: Tensor,
        rows: Rows,
        guide: Tensor | None = None,
        guide_rows: Rows | None = None,
        image_index: Tensor | None = None,
        options: AttentionOptions = DEFAULT_OPTIONS,
    ) -> tuple[Tensor, Rows, Tensor | None, Tensor | None]:
        """The new (rows, width) states with their layout, and any weights of self-attention and guided attention."""
        self_weights = guided_weights = None
        if self.self_attention is not None:
            update, self_weights = self.self_attention(states, rows, options)
            states = self.self_norm.add(states, update)
        states, rows = rows.select(states, image_index)  # nothing so far depends on the question
        if self.guided_attention is not None:
            update, guided_weights = self.guided_attention(states, rows, guide, guide_rows, options)
            states = self.guided_norm.add(states, update)
        return self.mlp_norm.add(states, self.mlp(states)), rows, self_weights, guided_weights


class Reduction(nn.Module):
    """Attentional reduction: many items to one vector."""

    def __init__(self, config: MCANConfig, output_size: int) -> None:
        super().__init__()
        self.scores = AttentionPool(config.hidden_size, config.pool_size, config.num_glimpses, config.dropout)
        self.merge = nn.Linear(config.num_glimpses * config.hidden_size, output_size)

    def forward(self, states: Tensor, rows: Rows) -> tuple[Tensor, Tensor]:
        glimpses, weights = self.scores.pool(states, states, rows)  # (batch, glimpses, hidden)
        return self.merge(glimpses.flatten(1)), weights


class BagOfTokens(nn.Module):
    """The sum of a learnt row for each token, which starts at zero. Tokens share rows (Weinberger et al. 2009).

    States that have read the picture hold a guess at the answer, and so blur what exactly was asked.
    """

    def __init__(self, rows: int, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(rows, width))

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.weight)

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        rows = F.embedding(input_ids.long() % len(self.weight), self.weight)  # (batch, words, width)
        return TOKEN_SCALE * (rows * attention_mask.bool()[..., None]).sum(1)


class BilinearPooling(nn.Module):
    """Low-rank bilinear pooling (Kim et al. 2017) of the mean word and the mean region. It starts by giving zeros."""

    def __init__(self, config: MCANConfig, output_size: int) -> None:
        super().__init__()
        assert config.bilinear_size is not None
        self.question_proj = nn.Linear(config.word_dim, config.bilinear_size)
        self.tokens = BagOfTokens(config.bilinear_tokens, config.bilinear_size) if config.bilinear_tokens else None
        self.image_proj = nn.Linear(config.visual_feat_dim, config.bilinear_size)
        self.merge = ZeroLinear(config.bilinear_size, output_size)
        self.dropout = Dropout(BILINEAR_DROPOUT)

    def forward(self, inputs: Inputs) -> Tensor:
        question = _normalized(inputs.words.mean(inputs.words.pack(inputs.word_vectors)))  # (batch, word_dim)
        image = _normalized(inputs.regions.mean(inputs.features))  # (images, visual_feat_dim)
        if inputs.image_index is not None:
            image = image[inputs.image_index]
        question = self.question_proj(question)
        if self.tokens is not None:
            question = question + self.tokens(inputs.input_ids, inputs.attention_mask)
        product = question.relu() * self.image_proj(self.dropout(image)).relu()
        return self.merge(self.dropout(_normalized(product)))


def _normalized(vectors: Tensor) -> Tensor:
    return F.layer_norm(vectors, vectors.shape[-1:])


class MCANModel(VQAModel):
    config_class = MCANConfig
    layer_class: ClassVar[type[MCANLayer]] = MCANLayer
    shares_images = True

    def __init__(self, config: MCANConfig) -> None:
        super().__init__(config)
        width = config.hidden_size
        depth = config.num_hidden_layers
        self.output_size = config.fused_size or 2 * width
        if config.question_encoder == "lstm":
            self.lstm = LSTM(config.word_dim, width, batch_first=True)
        else:
            self.text_proj = nn.Linear(config.word_dim, width)
        if config.use_boxes:
            self.box_proj = nn.Linear(5, config.box_dim)
        self.visual_proj = nn.Linear(config.visual_feat_dim + config.use_boxes * config.box_dim, width)
        text_depth = 0 if config.layer == "id-ga" else depth
        self.text_layers: Any = nn.ModuleList(self.layer_class(config, True, guided=False) for _ in range(text_depth))
        self.visual_layers: Any = nn.ModuleList(
            self.layer_class(config, config.layer == "sa-sga", guided=True) for _ in range(depth)
        )
        self.text_pool = Reduction(config, self.output_size)
        self.visual_pool = Reduction(config, self.output_size)
        if config.word_shortcut:
            self.shortcut = nn.Linear(config.word_dim, self.output_size)
        self.bilinear = BilinearPooling(config, self.output_size) if config.bilinear_size else None
        self.fusion_norm = SampleLayerNorm(self.output_size)
        self.post_init()

    def fuse(self, inputs: Inputs, output_attentions: bool) -> VQAModelOutput:
        words = inputs.words
        regions = inputs.regions
        text_maps = []
        visual_maps = []
        cross_maps = []
        options = AttentionOptions(self.config._attn_implementation, output_attentions)

        text_states = inputs.note_text(self._embed_question(inputs))
        guides = []
        for layer in self.text_layers:
            text_states, _, weights, _ = layer(text_states, words, options=options)
            text_states = inputs.note_text(text_states)
            guides.append(text_states)
            text_maps.append(weights)
        if self.config.cascade == "encoder-decoder" or not guides:
            guides = [text_states] * len(self.visual_layers)

        visual_states = inputs.note_visual(self._embed_image(inputs))
        image_index = inputs.image_index
        for layer, guide in zip(self.visual_layers, guides, strict=True):
            visual_states, regions, weights, guided = layer(visual_states, regions, guide, words, image_index, options)
            visual_states = inputs.note_visual(visual_states)
            image_index = None
            visual_maps.append(weights)
            cross_maps.append(guided)

        question, text_weights = self.text_pool(text_states, words)
        image, visual_weights = self.visual_pool(visual_states, regions)
        if self.config.word_shortcut:
            question = question + self.shortcut((text_weights.mean(1, keepdim=True) @ inputs.word_vectors)[:, 0])
        fused = question + image
        if self.bilinear is not None:
            fused = fused + self.bilinear(inputs)
        maps = (tuple(m for m in kind if m is not None) or None for kind in (text_maps, visual_maps, cross_maps))
        return VQAModelOutput(self.fusion_norm(fused), text_weights, visual_weights, *maps)

    def question_tokens(self, input_ids: Tensor | None, *others: Tensor | None) -> tuple[Tensor, Tensor]:
        if input_ids is None and self.words is None and self.config.bilinear_tokens:
            raise ModelInputError("This model reads `input_ids` as well as `text_feats`. Its processor gives both.")
        return super().question_tokens(input_ids, *others)

    def residual_outputs(self) -> list[nn.Module]:
        layers = [*self.text_layers.named_modules(), *self.visual_layers.named_modules()]
        return [layer for name, layer in layers if name.endswith(("o_proj", "fc2", "_norm"))]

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
