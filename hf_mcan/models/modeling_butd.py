"""Bottom-Up and Top-Down Attention (Anderson et al., CVPR 2018)."""

import torch
from torch import nn
from torch.nn import functional as F

from .configuration_butd import BUTDConfig
from .dropout import Dropout
from .layers import WeightNormLinear, last_real
from .modeling_vqa import Inputs, VQAForAnswering, VQAModel
from .outputs import VQAModelOutput


class BUTDModel(VQAModel):
    """It has no attention over words, so `text_weights` is uniform over the real ones."""

    config_class = BUTDConfig

    def __init__(self, config: BUTDConfig) -> None:
        super().__init__(config)
        width, visual_width = config.hidden_size, config.visual_feat_dim
        self.output_size = config.fused_size
        self.lstm = nn.LSTM(config.word_dim, width, batch_first=True)
        self.text_key, self.visual_key = WeightNormLinear(width, width), WeightNormLinear(visual_width, visual_width)
        self.joint_key = WeightNormLinear(visual_width + width, width)
        self.score = WeightNormLinear(width, 1, bias=False)  # a softmax ignores a bias
        self.text_proj, self.visual_proj = WeightNormLinear(width, width), WeightNormLinear(visual_width, width)
        self.fusion = WeightNormLinear(width, config.fused_size)
        self.dropout, self.classifier_dropout = Dropout(config.dropout), Dropout(config.classifier_dropout)
        self.post_init()

    def fuse(self, inputs: Inputs, output_attentions: bool) -> VQAModelOutput:
        regions, real_words = inputs.regions, inputs.words.mask
        question = last_real(self.lstm(inputs.word_vectors)[0], real_words)
        keys = torch.cat([self.visual_key(inputs.features), regions.spread(self.text_key(question))], -1)
        weights = regions.softmax(self.score(F.elu(self.joint_key(self.dropout(keys)))))
        image = (weights @ regions.pad(inputs.features))[:, 0]
        fused = self.fusion(F.elu(self.text_proj(question)) * F.elu(self.visual_proj(image))).relu()
        uniform = (real_words / real_words.sum(1, keepdim=True)).to(weights.dtype)
        return VQAModelOutput(self.classifier_dropout(fused), uniform[:, None], weights)


class BUTDForVisualQuestionAnswering(VQAForAnswering):
    config_class = BUTDConfig
    base_class = BUTDModel
    classifier_class = WeightNormLinear
