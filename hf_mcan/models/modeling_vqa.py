"""The trunk that every family shares: from a question and regions to one fused vector. A family supplies `fuse`."""

from contextlib import nullcontext
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from transformers.utils import can_return_tuple

from .attention import shape_free_kernels
from .configuration_vqa import VQAConfig
from .image_blocks import ImageBlocks
from .inputs import Inputs
from .layers import Standardizer
from .onednn import fast_linear_layers
from .outputs import VQAModelOutput
from .pretrained_vqa import VQAPreTrainedModel
from .refusals import ModelInputError
from .rows import Rows
from .words import TextEncoder

# OpenVQA pads every example to these sizes.
OPENVQA_WORDS, OPENVQA_REGIONS = 14, 100
HEAD_INPUTS = {"whole_region", "token_type_ids", "grounded_feats", "choice_mask"}


class VQAModel(VQAPreTrainedModel):
    """A question and an image's regions in, one fused vector of width `output_size` out."""

    output_size: int
    reads_padded_regions: ClassVar[bool] = True  # under `openvqa_padding`; every such family reads padded words
    glimpse_names: ClassVar[tuple[str, ...]] = ()  # for glimpses that mean different things, and are shown apart
    shares_images: ClassVar[bool] = False  # whether `fuse` applies `image_index` itself, after some work on the images

    def __init__(self, config: VQAConfig) -> None:
        super().__init__(config)
        self.words: Any = None
        if config.text_encoder_config is not None:
            self.words = TextEncoder(config.text_encoder_config, config.freeze_words)
        elif config.vocab_size is not None:
            self.words = nn.Embedding(config.vocab_size, config.word_dim)
        self.image_blocks = ImageBlocks(config.image_blocks_config) if config.image_blocks_config else None
        self.standardizer = Standardizer(config.visual_feat_dim) if config.standardize_features else nn.Identity()
        self.freeze_as_configured()

    def freeze_as_configured(self) -> None:
        if self.words is not None:
            self.words.requires_grad_(not self.config.freeze_words)

    def get_input_embeddings(self) -> nn.Embedding:
        return self.words.model.get_input_embeddings() if isinstance(self.words, TextEncoder) else self.words

    def set_input_embeddings(self, value: nn.Module) -> None:
        if not self.config.learns_words:
            raise ModelInputError("A pretrained text encoder keeps its own vocabulary.")
        self.words = value

    def fuse(self, inputs: Inputs, output_attentions: bool) -> VQAModelOutput:
        raise NotImplementedError

    def residual_outputs(self) -> list[nn.Module]:
        """The last layer of each residual branch and any norm after it, for `Recipe.residual_rate`."""
        return []

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        visual_feats: Tensor | None = None,
        visual_attention_mask: Tensor | None = None,
        visual_pos: Tensor | None = None,
        image_index: Tensor | None = None,
        text_feats: Tensor | None = None,
        output_attentions: bool | None = None,
        output_hidden_states: bool | None = None,
        inputs_embeds: Tensor | None = None,
        pixel_values: Tensor | None = None,
        **head_inputs: Tensor,
    ) -> VQAModelOutput:
        """
        Args:
            input_ids: (batch, words), padded on the right.
            attention_mask: (batch, words); 1 means keep. By default, every id but the padding id.
            visual_feats: (images, regions, visual_feat_dim). For a model that owns its image encoder's last blocks,
                the states that enter the first of them.
            visual_attention_mask: (images, regions); 1 means keep. By default, every region.
            visual_pos: (images, regions, 4); box corners x1, y1, x2, y2, scaled to 0..1.
            image_index: (batch,); the image of each question. By default, question i has image i.
            text_feats: (batch, words, word_dim); the words' states from a frozen question encoder. The processor
                gives them where that encoder is its own.
            output_attentions: Also return the weights on words and regions, and the attention maps.
            output_hidden_states: Also return the words' and the regions' states at each step.
            inputs_embeds: (batch, words, width); rows of `get_input_embeddings()`, in place of `input_ids`.
            pixel_values: (images, 3, height, width), for a model that owns its whole image encoder.
            head_inputs: Those of the processor's outputs that only the answer head reads.
        """
        if unknown := head_inputs.keys() - HEAD_INPUTS:
            raise TypeError(f"forward() got an unexpected keyword argument {min(unknown)!r}")
        input_ids, attention_mask = self.question_tokens(input_ids, attention_mask, inputs_embeds, text_feats)
        if self.image_blocks is not None:
            visual_feats, visual_pos = self._own_regions(visual_feats, pixel_values)
            visual_attention_mask = None
        if visual_feats is None:
            frozen = "" if pixel_values is None else " This model's image encoder is frozen, and in its processor."
            raise ModelInputError(f"`visual_feats` is missing.{frozen} Give the processor `images` or `regions`.")
        if not torch.jit.is_tracing():
            self._check_shapes(input_ids, visual_feats, image_index)
        real = visual_feats.new_ones(visual_feats.shape[:2]) if visual_attention_mask is None else visual_attention_mask
        if self.config.blind:
            visual_feats, real = visual_feats[:, :1], torch.zeros_like(real[:, :1])
            visual_pos = None if visual_pos is None else visual_pos[:, :1]

        maps = self.config.output_attentions if output_attentions is None else output_attentions
        states = self.config.output_hidden_states if output_hidden_states is None else output_hidden_states
        word_vectors, words = self._read_question(input_ids, attention_mask.bool(), text_feats, inputs_embeds)
        features, regions, boxes = self._read_image(visual_feats, real.bool(), visual_pos)
        if image_index is not None and (maps or states or not self.shares_images):
            features, regions = regions.select(features, image_index)
            boxes = None if boxes is None else boxes[image_index]
            image_index = None

        inputs = Inputs(word_vectors, words, features, regions, boxes, image_index)
        if states:
            inputs.text_hidden_states = []
            inputs.visual_hidden_states = []
        with nullcontext() if self.training else fast_linear_layers(features.device), shape_free_kernels(features):
            output = self.fuse(inputs, maps)
        fields: dict[str, Any] = dict(output, attentions=output.text_attentions) if maps else {}
        fields["pooler_output"] = output.pooler_output * self.config.output_scale
        fields["last_hidden_state"] = word_vectors if inputs.last_text is None else words.pad(inputs.last_text)
        if states:
            fields["hidden_states"] = fields["text_hidden_states"] = tuple(inputs.text_hidden_states or [word_vectors])
            fields["visual_hidden_states"] = tuple(inputs.visual_hidden_states or [regions.pad(features)])
        return VQAModelOutput(**fields, word_vectors=word_vectors, region_features=visual_feats)

    def question_tokens(
        self,
        input_ids: Tensor | None,
        attention_mask: Tensor | None,
        inputs_embeds: Tensor | None,
        text_feats: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        """The ids and their mask. Where only embeddings are given, each stands for its nearest token."""
        if self.words is None:
            states = inputs_embeds if text_feats is None else text_feats
            if states is None:
                raise ModelInputError("This model needs `text_feats`. Its processor gives them, from pictures.")
            if input_ids is None:
                input_ids = torch.full_like(states[..., 0], self.config.pad_token_id + 1, dtype=torch.long)
        elif input_ids is None:
            if inputs_embeds is None:
                raise ModelInputError("Give `input_ids` or `inputs_embeds`.")
            table = self.get_input_embeddings().weight.detach().float()
            input_ids = torch.cdist(inputs_embeds.detach().float(), table[None]).argmin(-1)
        return input_ids, input_ids != self.config.pad_token_id if attention_mask is None else attention_mask

    def _own_regions(self, states: Tensor | None, pixel_values: Tensor | None) -> tuple[Tensor, Tensor]:
        assert self.image_blocks is not None
        name, given = ("pixel_values", pixel_values) if self.image_blocks.takes_pixels else ("visual_feats", states)
        if given is None:
            raise ModelInputError(f"This model owns part of its image encoder, and takes its processor's `{name}`.")
        return self.image_blocks(given)

    def _check_shapes(self, input_ids: Tensor, visual_feats: Tensor, image_index: Tensor | None) -> None:
        if visual_feats.ndim != 3 or visual_feats.shape[-1] != self.config.visual_feat_dim:
            raise ModelInputError(
                f"This model takes `visual_feats` of shape (images, regions, {self.config.visual_feat_dim}), "
                f"not {tuple(visual_feats.shape)}."
            )
        if image_index is None and visual_feats.shape[0] != input_ids.shape[0]:
            raise ModelInputError(
                f"Got {len(input_ids)} questions for {len(visual_feats)} images, and no `image_index`."
            )

    def _read_question(
        self, input_ids: Tensor, mask: Tensor, text_feats: Tensor | None, inputs_embeds: Tensor | None
    ) -> tuple[Tensor, Rows]:
        padding_id, given = self.config.pad_token_id, mask
        input_ids = input_ids.long().masked_fill(~mask, padding_id)
        if self._reads_padding:
            input_ids = _resize(input_ids, OPENVQA_WORDS, padding_id)
            mask = torch.ones_like(input_ids, dtype=torch.bool)
        elif input_ids.shape[1] == 0:
            input_ids, mask = _resize(input_ids, 1, padding_id), _resize(mask, 1)
        mask = _never_empty(mask)
        if self.words is None:
            states: Any = inputs_embeds if text_feats is None else text_feats
            return (_resize(states, OPENVQA_WORDS) if self._reads_padding else states).to(self.dtype), Rows(mask)
        if inputs_embeds is not None:
            given, inputs_embeds = (_resize(one, input_ids.shape[1]) for one in (given, inputs_embeds))
            inputs_embeds = torch.where(given[..., None], inputs_embeds, self.get_input_embeddings()(input_ids))
        if not isinstance(self.words, TextEncoder):
            return self.words(input_ids) if inputs_embeds is None else inputs_embeds, Rows(mask)
        if text_feats is not None:
            return text_feats.to(self.dtype), Rows(mask)
        return self.words(input_ids, mask.long(), inputs_embeds), Rows(mask)

    def _read_image(self, features: Tensor, real: Tensor, boxes: Tensor | None) -> tuple[Tensor, Rows, Tensor | None]:
        if self._reads_padding or features.shape[1] == 0:
            count = OPENVQA_REGIONS if self._reads_padding else 1
            features, real = _resize(features, count), _resize(real, count)
            boxes = None if boxes is None else _resize(boxes, count)
        regions = Rows(
            torch.ones_like(real) if self._reads_padding and self.reads_padded_regions else _never_empty(real)
        )
        features = self.standardizer(regions.pack(features).to(self.dtype))
        if self.training and self.config.feature_noise:
            # One draw for all of an image's regions, so that pooling cannot average it away.
            noise = features.new_empty(real.shape[0], features.shape[1]).normal_(std=self.config.feature_noise)
            features = features + regions.spread(noise)
        features = features.masked_fill(~regions.pack(real)[:, None], 0)
        return features, regions, None if boxes is None else boxes.to(self.dtype).masked_fill(~real[..., None], 0)

    @property
    def _reads_padding(self) -> bool:
        return getattr(self.config, "openvqa_padding", False)


def _never_empty(mask: Tensor) -> Tensor:
    """Let one padding item stand in where nothing is real, so that every softmax has something to weigh."""
    return torch.cat([mask[:, :1] | ~mask.any(1, keepdim=True), mask[:, 1:]], 1)


def _resize(items: Tensor, count: int, fill: int = 0) -> Tensor:
    """Cut or pad the second axis to `count`."""
    return torch.cat([items, items.new_full((items.shape[0], count, *items.shape[2:]), fill)], 1)[:, :count]
