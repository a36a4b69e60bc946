"""Multi-modal Factorized Bilinear and High-order pooling (Yu, Yu, Fan and Tao, ICCV 2017; Yu et al., TNNLS 2018)."""

import torch
from torch import Tensor, nn
from transformers import GradientCheckpointingLayer

from .answer_head import VQAForAnswering
from .configuration_mfb import MFBConfig
from .layers import LSTM, AttentionPool, Dropout, Rows, sum_runs, unit_length
from .modeling_vqa import Inputs, VQAModel, VQAModelOutput


class BilinearBlock(GradientCheckpointingLayer):
    """Returns the power-normalised output, before its L2 norm, and the product that a next block takes."""

    def __init__(self, config: MFBConfig, visual_size: int) -> None:
        super().__init__()
        self.rank_factor = config.rank_factor
        self.visual_proj = nn.Linear(visual_size, config.rank_factor * config.block_size)
        self.text_proj = nn.Linear(config.text_glimpses * config.hidden_size, config.rank_factor * config.block_size)
        self.dropout = Dropout(config.dropout)

    def forward(
        self, visual: Tensor, question: Tensor, regions: Rows | None = None, previous: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        question = self.text_proj(question)
        product = self.visual_proj(visual) * (question if regions is None else regions.spread(question))
        product = self.dropout(product if previous is None else product * previous)
        pooled = sum_runs(product, self.rank_factor)
        # sign(x) * sqrt(|x|) would have a NaN gradient at the exact zeros that dropout makes.
        return pooled.relu().sqrt() - (-pooled).relu().sqrt(), product


class MFBModel(VQAModel):
    config_class = MFBConfig

    def __init__(self, config: MFBConfig) -> None:
        super().__init__(config)
        order = 2 if config.high_order else 1
        self.output_size = order * config.block_size
        self.dropout = Dropout(config.dropout)
        self.lstm = LSTM(config.word_dim, config.hidden_size, batch_first=True)
        self.text_pool = AttentionPool(config.hidden_size, config.pool_size, config.text_glimpses, config.dropout)
        self.attention_block = BilinearBlock(config, config.visual_feat_dim)
        self.visual_pool = AttentionPool(config.block_size, config.pool_size, config.visual_glimpses, config.dropout)
        self.blocks = nn.ModuleList(
            BilinearBlock(config, config.visual_glimpses * config.visual_feat_dim) for _ in range(order)
        )
        self.post_init()

    def fuse(self, inputs: Inputs, output_attentions: bool) -> VQAModelOutput:
        words = inputs.words
        regions = inputs.regions
        text = inputs.note_text(self.dropout(words.pack(self.lstm(self.dropout(inputs.word_vectors))[0])))
        question, text_weights = self.text_pool.pool(text, text, words)
        question = question.flatten(1)

        visual = inputs.note_visual(self.dropout(inputs.features))
        keys, _ = self.attention_block(visual, question, regions)
        if self.config.openvqa_padding:
            keys = unit_length(keys.view(question.shape[0], -1)).view_as(keys)
        else:
            keys = unit_length(keys)
        image, visual_weights = self.visual_pool.pool(keys, visual, regions)

        outputs = []
        product = None
        for block in self.blocks:
            output, product = block(image.flatten(1), question, previous=product)
            outputs.append(unit_length(output))
        return VQAModelOutput(torch.cat(outputs, -1), text_weights, visual_weights)


class MFBForVisualQuestionAnswering(VQAForAnswering):
    config_class = MFBConfig
    base_class = MFBModel
