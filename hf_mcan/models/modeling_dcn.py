"""Dense Symmetric Co-Attention (Nguyen and Okatani, CVPR 2018)."""

import torch
from torch import Tensor, nn
from transformers import GradientCheckpointingLayer

from .answer_head import VQAForAnswering
from .configuration_dcn import DCNConfig
from .layers import LSTM, AttentionPool, Dropout, Rows, masked_softmax, unit_length
from .modeling_vqa import Inputs, VQAModel, VQAModelOutput, VQAPreTrainedModel


class BidirectionalLSTM(nn.Module):
    """One layer with learned initial states. The backward pass starts at each question's last real word."""

    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.forwards = LSTM(inputs, width, batch_first=True)
        self.backwards = LSTM(inputs, width, batch_first=True)
        self.initial_states = nn.Parameter(torch.empty(4, 1, 1, width))

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.initial_states)

    def forward(self, states: Tensor, mask: Tensor) -> Tensor:
        # Mirroring by index needs no lengths on the host, as packed sequences would, and exports to ONNX.
        positions = torch.arange(mask.shape[1], device=mask.device)
        mirror = torch.where(mask, mask.sum(1, keepdim=True) - 1 - positions, positions)  # (batch, words)
        examples = torch.arange(mask.shape[0], device=mask.device)[:, None]
        initial = self.initial_states.repeat(1, 1, mask.shape[0], 1)
        forwards = self.forwards(states, (initial[0], initial[1]))[0]
        backwards = self.backwards(states[examples, mirror], (initial[2], initial[3]))[0]
        return torch.cat([forwards, backwards[examples, mirror]], -1)


class DenseBranch(nn.Module):
    """What a dense layer holds for one modality."""

    def __init__(self, config: DCNConfig) -> None:
        super().__init__()
        self.heads = config.num_attention_heads
        self.null_slots = nn.Parameter(torch.empty(config.num_null_slots, config.hidden_size))
        self.proj = nn.Linear(config.hidden_size, config.hidden_size, bias=False)
        self.merge = nn.Linear(2 * config.hidden_size, config.hidden_size)
        self.dropout = Dropout(config.dropout)

    def reset_parameters(self) -> None:
        nn.init.xavier_normal_(self.null_slots)

    def with_nulls(self, states: Tensor, rows: Rows) -> tuple[Tensor, Tensor, Tensor]:
        """The values, the (batch, heads, items, head) keys and the mask, each with the null slots in front."""
        batch = rows.mask.shape[0]
        values = torch.cat([self.null_slots.expand(batch, -1, -1), rows.pad(states)], 1)
        keys = torch.cat([self.proj(self.null_slots).expand(batch, -1, -1), rows.pad(self.proj(states))], 1)
        keep = torch.cat([rows.mask.new_ones(batch, self.null_slots.shape[0]), rows.mask], 1)
        return values, keys.view(batch, keys.shape[1], self.heads, -1).transpose(1, 2), keep[:, None, None]

    def update(self, states: Tensor, attended: Tensor) -> Tensor:
        return states + self.dropout(self.merge(torch.cat([states, attended], -1)).relu())


class DenseLayer(GradientCheckpointingLayer):
    def __init__(self, config: DCNConfig) -> None:
        super().__init__()
        self.nulls = config.num_null_slots
        self.scale = (config.hidden_size / config.num_attention_heads) ** -0.5
        self.text = DenseBranch(config)
        self.visual = DenseBranch(config)

    def forward(self, text: Tensor, words: Rows, visual: Tensor, regions: Rows) -> tuple[Tensor, Tensor, Tensor]:
        text_values, text_keys, real_words = self.text.with_nulls(text, words)
        visual_values, visual_keys, real_regions = self.visual.with_nulls(visual, regions)
        scores = visual_keys * self.scale @ text_keys.transpose(2, 3)  # (batch, heads, regions, words)
        to_words = masked_softmax(scores[:, :, self.nulls :], real_words)
        shown = to_words[..., self.nulls :] * regions.mask[:, None, :, None]
        to_words = torch.cat([to_words[..., : self.nulls], shown], -1)  # so that gradients reach what is returned
        to_regions = masked_softmax(scores.transpose(2, 3)[:, :, self.nulls :], real_regions)
        return (
            self.text.update(text, words.pack(to_regions.mean(1) @ visual_values)),
            self.visual.update(visual, regions.pack(to_words.mean(1) @ text_values)),
            shown,
        )


class DCNPreTrainedModel(VQAPreTrainedModel):
    config_class = DCNConfig

    def _init_weights(self, module: nn.Module) -> None:
        if not isinstance(module, nn.Linear | nn.LSTM):
            super()._init_weights(module)
            return
        for name, parameter in module.named_parameters():
            if "weight" in name:
                nn.init.xavier_normal_(parameter)
            elif not getattr(parameter, "_is_hf_initialized", False):
                nn.init.zeros_(parameter)
                if isinstance(module, nn.LSTM):  # its two biases give the forget gate 2
                    nn.init.ones_(parameter[module.hidden_size : 2 * module.hidden_size])


class DCNModel(DCNPreTrainedModel, VQAModel):
    """A region's row in `cross_attentions` sums to 1 less its weight on the null slots."""

    config_class = DCNConfig

    def __init__(self, config: DCNConfig) -> None:
        super().__init__(config)
        width = config.hidden_size
        units = config.lstm_size
        self.output_size = width
        self.lstms = nn.ModuleList(BidirectionalLSTM(inputs, units) for inputs in (config.word_dim, 2 * units))
        self.lstm_dropout = Dropout(config.lstm_dropout)
        self.dropout = Dropout(config.dropout)
        text_width = config.word_dim + 2 * units
        self.text_proj = nn.Identity() if text_width == width else nn.Linear(text_width, width)
        self.visual_proj = nn.Linear(config.visual_feat_dim, width)
        self.layers = nn.ModuleList(DenseLayer(config) for _ in range(config.num_hidden_layers))
        self.text_pool = AttentionPool(width, width, config.num_glimpses, dropout=0.0)
        self.visual_pool = AttentionPool(width, width, config.num_glimpses, dropout=0.0)
        self.fusion = nn.Linear(2 * width, width)
        self.post_init()

    def residual_outputs(self) -> list[nn.Module]:
        return [branch.merge for branch in self.modules() if isinstance(branch, DenseBranch)]

    def fuse(self, inputs: Inputs, output_attentions: bool) -> VQAModelOutput:
        words = inputs.words
        regions = inputs.regions
        states = self.lstms[1](self.lstm_dropout(self.lstms[0](inputs.word_vectors, words.mask)), words.mask)
        text = inputs.note_text(self.text_proj(words.pack(torch.cat([inputs.word_vectors, states], -1))))
        visual = inputs.note_visual(unit_length(self.visual_proj(inputs.features)) * self.config.region_scale)
        maps = []
        for layer in self.layers:
            text, visual, to_words = layer(text, words, visual, regions)
            text = inputs.note_text(text)
            visual = inputs.note_visual(visual)
            maps.append(to_words)
        question, text_weights = self.text_pool.pool(text, text, words)
        image, visual_weights = self.visual_pool.pool(visual, visual, regions)
        fused = self.dropout(self.fusion(torch.cat([image.mean(1), question.mean(1)], -1)).relu())
        return VQAModelOutput(fused, text_weights, visual_weights, cross_attentions=tuple(maps))


class DCNForVisualQuestionAnswering(DCNPreTrainedModel, VQAForAnswering):
    config_class = DCNConfig
    base_class = DCNModel
