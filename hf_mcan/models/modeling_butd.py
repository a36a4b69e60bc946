"""Bottom-Up and Top-Down Attention (Anderson et al., CVPR 2018)."""

import torch
from torch import Tensor
from torch.nn import functional as F

from .answer_head import VQAForAnswering
from .configuration_butd import BUTDConfig
from .layers import LSTM, Dropout, Rows, WeightNormLinear, last_real
from .modeling_vqa import Inputs, VQAModel, VQAModelOutput


class BUTDModel(VQAModel):
    """It has no attention over words, so `text_weights` is uniform over the real ones."""

    config_class = BUTDConfig
    gradient_checkpointing = False

    def __init__(self, config: BUTDConfig) -> None:
        super().__init__(config)
        width = config.hidden_size
        visual_width = config.visual_feat_dim
        self.output_size = config.fused_size
        self.lstm = LSTM(config.word_dim, width, batch_first=True)
        self.text_key = WeightNormLinear(width, width)
        self.visual_key = WeightNormLinear(visual_width, visual_width)
        self.joint_key = WeightNormLinear(visual_width + width, width)
        self.score = WeightNormLinear(width, 1, bias=False)  # a softmax ignores a bias
        self.text_proj = WeightNormLinear(width, width)
        self.visual_proj = WeightNormLinear(visual_width, width)
        self.fusion = WeightNormLinear(width, config.fused_size)
        self.dropout = Dropout(config.dropout)
        self.classifier_dropout = Dropout(config.classifier_dropout)
        self.post_init()

    def fuse(self, inputs: Inputs, output_attentions: bool) -> VQAModelOutput:
        regions = inputs.regions
        real_words = inputs.words.mask
        text = inputs.note_text(inputs.words.pack(self.lstm(inputs.word_vectors)[0]))
        question = last_real(inputs.words.pad(text), real_words)
        visual = inputs.note_visual(inputs.features)
        if self.gradient_checkpointing and self.training:
            scores = self._gradient_checkpointing_func(self._scores, question, visual, regions)
        else:
            scores = self._scores(question, visual, regions)
        weights = regions.softmax(scores)
        image = (weights @ regions.pad(visual))[:, 0]
        fused = self.fusion(F.elu(self.text_proj(question)) * F.elu(self.visual_proj(image))).relu()
        uniform = (real_words / real_words.sum(1, keepdim=True)).to(weights.dtype)
        return VQAModelOutput(self.classifier_dropout(fused), uniform[:, None], weights)

    def _scores(self, question: Tensor, visual: Tensor, regions: Rows) -> Tensor:
        keys = torch.cat([self.visual_key(visual), regions.spread(self.text_key(question))], -1)
        return self.score(F.elu(self.joint_key(self.dropout(keys))))


class BUTDForVisualQuestionAnswering(VQAForAnswering):
    config_class = BUTDConfig
    base_class = BUTDModel
    classifier_class = WeightNormLinear
