"""BLIP-VQA's encoders (Li et al., ICML 2022), which read a question with its picture."""

from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import BlipConfig, BlipPreTrainedModel, BlipTextModel, BlipVisionModel, PreTrainedModel
from transformers.models.blip.modeling_blip import BlipAttention
from transformers.models.blip.modeling_blip_text import BlipTextAttention, BlipTextEncoder

from .backbones import Backbone, call_on_pixels, class_tokens, register_backbone
from .pretrained import load_whole
from .question_encoder import QuestionNetwork, register_question_encoder

Memory = tuple[Tensor, Tensor]  # keys and values, each (batch, heads, items, width)


class BlipImageEncoder(BlipPreTrainedModel):
    """A checkpoint's image tower alone."""

    def __init__(self, config: BlipConfig) -> None:
        super().__init__(config)
        self.vision_model = with_fused_attention(BlipVisionModel(config.vision_config))
        self.post_init()


class BlipEncoders(BlipImageEncoder):
    """The image tower and the question encoder, without the decoder."""

    def __init__(self, config: BlipConfig) -> None:
        super().__init__(config)
        self.text_encoder = BlipTextModel(config.text_config, add_pooling_layer=False)
        self.post_init()


class BlipOutputEmbedding(BlipPreTrainedModel):
    """The decoder's vector of each token, alone."""

    def __init__(self, config: BlipConfig) -> None:
        super().__init__(config)
        table = nn.Embedding(config.text_config.vocab_size, config.text_config.hidden_size)
        embeddings = nn.ModuleDict({"word_embeddings": table})
        self.text_decoder = nn.ModuleDict({"bert": nn.ModuleDict({"embeddings": embeddings})})
        self.post_init()


class BlipQuestionEncoder(QuestionNetwork):
    model_class: ClassVar[type[PreTrainedModel] | str] = BlipEncoders
    gives_patches = True

    @classmethod
    def load_token_vectors(cls, name: str, **hub: object) -> Tensor:
        decoder = load_whole(BlipOutputEmbedding, name, torch.float32, **hub).text_decoder
        return decoder.bert.embeddings.word_embeddings.weight

    @property
    def start(self) -> int:
        """The token that begins an answer."""
        return self.model.config.text_config.bos_token_id

    def encode_images(self, pixel_values: Tensor) -> Tensor:
        """(pictures, 1 + patches, width): the class token's state, and then the patches'."""
        pixel_values = pixel_values.to(self.model.dtype)
        return self.model.vision_model(pixel_values, interpolate_pos_encoding=True).last_hidden_state

    def encode_questions(self, images: Tensor, input_ids: Tensor, mask: Tensor) -> Tensor:
        """The words' states. Each of the encoded images in turn has an equal part of the questions."""
        mark = torch.full_like(input_ids[:, :1], self.start + 1)  # it was trained with [ENC] in the place of [CLS]
        words = self.model.text_encoder.embeddings(torch.cat([mark, input_ids[:, 1:]], 1))
        if torch.onnx.is_in_onnx_export():
            return encode(self.model.text_encoder.encoder, words, mask[:, None], images)
        return self._encode_packed(images, words, mask.bool())

    def _encode_packed(self, images: Tensor, words: Tensor, mask: Tensor) -> Tensor:
        """A picture's questions make one row without their padding, which is a third of the work."""
        counts = mask.reshape(len(images), -1).sum(1, keepdim=True)
        packed = torch.arange(int(counts.max()), device=mask.device) < counts  # (pictures, their words)
        hidden = words.new_zeros(*packed.shape, words.shape[2])
        owners = counts.new_full(packed.shape, -1)
        hidden[packed] = words[mask]
        owners[packed] = mask.nonzero()[:, 0]
        hidden = encode(self.model.text_encoder.encoder, hidden, owners[:, :, None] == owners[:, None], images)
        return torch.zeros_like(words).index_put((mask,), hidden[packed])


def with_fused_attention(tower: BlipVisionModel) -> BlipVisionModel:
    for layer in tower.encoder.layers:
        layer.self_attn = _FusedAttention(layer.self_attn)
    return tower


class _FusedAttention(nn.Module):
    """The picture's self-attention. `transformers` spells it out, which at 384 pixels is a third of the time."""

    def __init__(self, attention: BlipAttention) -> None:
        super().__init__()
        self.qkv = attention.qkv
        self.projection = attention.projection
        self.heads = attention.num_heads

    def forward(self, hidden_states: Tensor, **_: object) -> tuple[Tensor, None]:
        parts = self.qkv(hidden_states).unflatten(2, (3, self.heads, -1))  # (batch, patches, 3, heads, width)
        attended = F.scaled_dot_product_attention(*parts.transpose(1, 3).unbind(2))
        return self.projection(attended.transpose(1, 2).flatten(2)), None


def encode(encoder: BlipTextEncoder, words: Tensor, attends: Tensor, images: Tensor) -> Tensor:
    """Each image in turn has an equal part of the rows of `words`. `attends` is (rows, 1 or words, words)."""
    bias = mask_bias(attends, words.dtype)
    for layer in encoder.layer:
        words = attend(layer.attention, words, memory_of(layer.attention, words), bias)
        by_picture = words.reshape(images.shape[0], -1, words.shape[2])  # (pictures, their words, width)
        by_picture = attend(layer.crossattention, by_picture, memory_of(layer.crossattention, images))
        words = layer.feed_forward_chunk(by_picture.reshape(words.shape))
    return words


def attend(block: BlipTextAttention, hidden: Tensor, memory: Memory, bias: Tensor | None = None) -> Tensor:
    attended = F.scaled_dot_product_attention(_heads(block, block.self.query(hidden)), *memory, bias)
    return block.output(attended.transpose(1, 2).flatten(2), hidden)


def memory_of(block: BlipTextAttention, states: Tensor) -> Memory:
    return _heads(block, block.self.key(states)), _heads(block, block.self.value(states))


def _heads(block: BlipTextAttention, states: Tensor) -> Tensor:
    return states.unflatten(2, (block.self.num_attention_heads, -1)).transpose(1, 2)  # (batch, heads, items, width)


def mask_bias(attends: Tensor, dtype: torch.dtype) -> Tensor:
    return ((attends[:, None] == 0) * -1e4).to(dtype)


def _call_tower(network: BlipImageEncoder, pixel_values: Tensor) -> tuple[Tensor, Tensor | None]:
    return call_on_pixels(network.vision_model, pixel_values, interpolate_pos_encoding=True)


register_backbone("blip", Backbone(BlipImageEncoder, _call_tower, class_tokens(1)))
register_question_encoder("blip", BlipQuestionEncoder)
