"""Bilinear Attention Networks (Kim, Jun and Zhang, NeurIPS 2018)."""

import math

from torch import Tensor, nn
from transformers import GradientCheckpointingLayer

from .answer_head import VQAForAnswering
from .configuration_ban import BANConfig
from .counter import MOST_OBJECTS, Counter
from .layers import Dropout, Rows, WeightNormLinear, masked_softmax, sum_runs
from .modeling_vqa import Inputs, VQAModel, VQAModelOutput


class Factors(GradientCheckpointingLayer):
    """The two sides of a low-rank bilinear product, each (batch, items, rank)."""

    def __init__(self, config: BANConfig) -> None:
        super().__init__()
        rank = config.rank_factor * config.hidden_size
        self.dropout = Dropout(config.dropout)
        self.text_proj = WeightNormLinear(config.hidden_size, rank)
        self.visual_proj = WeightNormLinear(config.visual_feat_dim, rank)

    def forward(self, text: Tensor, words: Rows, visual: Tensor, regions: Rows) -> tuple[Tensor, Tensor]:
        text = self.text_proj(self.dropout(text)).relu()
        visual = self.visual_proj(self.dropout(visual)).relu()
        return words.pad(text), regions.pad(visual)


class GlimpseWeights(WeightNormLinear):
    def reset_parameters(self) -> None:
        nn.init.normal_(self.direction)
        nn.init.constant_(self.gain, math.sqrt(self.direction.numel()))
        if self.bias is not None:
            nn.init.normal_(self.bias)


class BANModel(VQAModel):
    """`cross_attentions` holds the bilinear maps: one head for each glimpse, summing to 1 over all pairs."""

    config_class = BANConfig
    reads_padded_regions = False

    def __init__(self, config: BANConfig) -> None:
        super().__init__(config)
        width = config.hidden_size
        glimpses = range(config.num_glimpses)
        self.output_size = config.fused_size
        self.gru = nn.GRU(config.word_dim, width, batch_first=True)
        self.attention = Factors(config)
        # The bias cancels in the softmax, so only the counter has a use for it.
        self.glimpse_weights = GlimpseWeights(config.rank_factor * width, len(glimpses), bias=config.use_counter)
        self.glimpses = nn.ModuleList(Factors(config) for _ in glimpses)
        self.updates = nn.ModuleList(WeightNormLinear(width, width) for _ in glimpses)
        if config.use_counter:
            self.counter = Counter()
            self.count_updates = nn.ModuleList(WeightNormLinear(MOST_OBJECTS + 1, width) for _ in glimpses)
        self.fusion = WeightNormLinear(width, config.fused_size)
        self.dropout = Dropout(config.dropout)
        self.strong_dropout = Dropout(config.classifier_dropout)
        self.post_init()

    def fuse(self, inputs: Inputs, output_attentions: bool) -> VQAModelOutput:
        words = inputs.words
        regions = inputs.regions
        text = inputs.note_text(words.pack(self.gru(inputs.word_vectors)[0]))
        visual = inputs.note_visual(inputs.features)
        logits = self._attention_logits(text, words, visual, regions)  # (batch, glimpses, regions, words)
        real_pairs = regions.mask[:, None, :, None] & words.mask[:, None, None]
        maps = masked_softmax(logits.flatten(2), real_pairs.flatten(2)).view_as(logits)

        for glimpse, factors in enumerate(self.glimpses):
            text_factors, visual_factors = factors(text, words, visual, regions)
            joint = (maps[:, glimpse].transpose(1, 2) @ visual_factors * text_factors).sum(1)
            update = self.updates[glimpse](self.dropout(sum_runs(joint, self.config.rank_factor)))
            if self.config.use_counter:
                strongest = logits[:, glimpse].float().masked_fill(~words.mask[:, None], -1e4).amax(-1)
                count = self.counter(strongest, inputs.need_boxes(), regions.mask)
                update = update + self.count_updates[glimpse](count.to(update.dtype)).relu()
            text = inputs.note_text(text + words.spread(update))

        fused = self.strong_dropout(self.fusion(words.pad(text).sum(1)).relu())
        return VQAModelOutput(fused, maps.sum(2), maps.sum(3), cross_attentions=(maps,))

    def _attention_logits(self, text: Tensor, words: Rows, visual: Tensor, regions: Rows) -> Tensor:
        text, visual = self.attention(text, words, visual, regions)
        weighted = text[:, None] * self.glimpse_weights.weight[:, None]  # (batch, glimpses, words, rank)
        logits = self.strong_dropout(visual) @ weighted.flatten(1, 2).transpose(1, 2)
        logits = logits.view(logits.shape[0], logits.shape[1], self.config.num_glimpses, -1).transpose(1, 2)
        bias = self.glimpse_weights.bias
        return logits if bias is None else logits + bias[:, None, None]


class BANForVisualQuestionAnswering(VQAForAnswering):
    config_class = BANConfig
    base_class = BANModel
    classifier_class = WeightNormLinear
