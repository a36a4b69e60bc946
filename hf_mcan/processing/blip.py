"""BLIP-VQA (Li et al., ICML 2022). Its encoders read a question with its picture, and its decoder scores answers."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import AutoTokenizer, BlipPreTrainedModel, BlipTextModel, BlipVisionModel

from .answer_tree import AnswerTree
from .blip_text import Decoder, encode
from .errors import InputError
from .pretrained import load_whole, loading

MOST_ANSWER_TOKENS = 16


class BlipImageEncoder(BlipPreTrainedModel):
    """A checkpoint's image tower alone."""

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.vision_model = _with_fused_attention(BlipVisionModel(config.vision_config))
        self.post_init()


class BlipEncoders(BlipImageEncoder):
    """The image tower and the question encoder, without the decoder."""

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.text_encoder = BlipTextModel(config.text_config, add_pooling_layer=False)
        self.post_init()


class BlipOutputEmbedding(BlipPreTrainedModel):
    """The decoder's vector of each token, alone."""

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        table = nn.Embedding(config.text_config.vocab_size, config.text_config.hidden_size)
        embeddings = nn.ModuleDict({"word_embeddings": table})
        self.text_decoder = nn.ModuleDict({"bert": nn.ModuleDict({"embeddings": embeddings})})
        self.post_init()


class BlipQuestionEncoder(nn.Module):
    model_class: Any = BlipEncoders

    def __init__(self, name: str, dtype: torch.dtype, **hub: Any) -> None:
        super().__init__()
        self.model = load_whole(self.model_class, name, dtype, **hub)
        self.start = self.model.config.text_config.bos_token_id
        self.tokenizer = self.load_tokenizer(name, **hub)

    @staticmethod
    def load_tokenizer(name: str, **hub: Any) -> Any:
        with loading(name):
            return AutoTokenizer.from_pretrained(name, trust_remote_code=False, **hub)

    @staticmethod
    def load_output_embedding(name: str, **hub: Any) -> Tensor:
        return load_whole(BlipOutputEmbedding, name, **hub).text_decoder.bert.embeddings.word_embeddings.weight

    def tokenize(self, questions: Sequence[str]) -> tuple[Tensor, Tensor]:
        options = {"padding": True, "split_special_tokens": True, "verbose": False}
        tokens = self.tokenizer(list(questions), return_tensors="pt", **options).to(self.model.device)
        limit = self.model.config.text_config.max_position_embeddings
        if (longest := tokens.input_ids.shape[1]) > limit:
            raise InputError(f"A question has {longest:,} tokens, and BLIP reads {limit}. Shorten it.")
        return tokens.input_ids, tokens.attention_mask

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
        hidden, owners = words.new_zeros(*packed.shape, words.shape[2]), counts.new_full(packed.shape, -1)
        hidden[packed], owners[packed] = words[mask], mask.nonzero()[:, 0]
        hidden = encode(self.model.text_encoder.encoder, hidden, owners[:, :, None] == owners[:, None], images)
        return torch.zeros_like(words).index_put((mask,), hidden[packed])


class BlipGrounder(BlipQuestionEncoder):
    model_class = "BlipForQuestionAnswering"

    def __init__(self, name: str, dtype: torch.dtype, **hub: Any) -> None:
        super().__init__(name, dtype, **hub)
        self.end = self.model.config.text_config.sep_token_id
        _with_fused_attention(self.model.vision_model)

    def answer_tree(self, answers: Sequence[str], whole: bool) -> AnswerTree:
        options = {"truncation": True, "max_length": MOST_ANSWER_TOKENS, "split_special_tokens": True}
        rows = self.tokenizer([one.replace("_", " ") for one in answers], add_special_tokens=False, **options).input_ids
        return AnswerTree(rows, self.start, self.end, whole).to(self.model.device)

    def decoder(self, states: Tensor, mask: Tensor) -> Decoder:
        return Decoder(self.model.text_decoder, states, mask)

    def score(
        self, states: Tensor, mask: Tensor, tree: AnswerTree, count: int, offered: Tensor | None = None
    ) -> Tensor:
        """The log-probability of each whole answer, (questions, answers).

        One pass scores every first token, and a second carries on the likeliest prefixes, to make `count` in all.
        """
        decode, nodes = self.decoder(states, mask), torch.zeros_like(mask[:, :1])
        next_tokens = decode(tree.tokens[nodes], nodes, tree.attention_mask(nodes))
        scores = tree.log_probabilities(nodes, next_tokens)
        if not tree.whole:
            return (first := scores[:, tree.paths[tree.leaves, 0]]) - (1 - first.exp()).clamp(min=0.01).log()
        if min(count, tree.prefixes) > 1:
            nodes = tree.likeliest(scores, count, offered)  # the start comes first
            later = decode(tree.tokens[nodes[:, 1:]], tree.depths[nodes[:, 1:]], tree.attention_mask(nodes)[:, 1:])
            scores = tree.log_probabilities(nodes, torch.cat([next_tokens, later], 1))
        return scores[:, tree.leaves]


def _with_fused_attention(tower: Any) -> Any:
    for layer in tower.encoder.layers:
        layer.self_attn = _FusedAttention(layer.self_attn)
    return tower


class _FusedAttention(nn.Module):
    """The picture's self-attention. `transformers` spells it out, which at 384 pixels is a third of the time."""

    def __init__(self, attention: Any) -> None:
        super().__init__()
        self.qkv, self.projection, self.heads = attention.qkv, attention.projection, attention.num_heads

    def forward(self, hidden_states: Tensor, **_: Any) -> tuple[Tensor, None]:
        parts = self.qkv(hidden_states).unflatten(2, (3, self.heads, -1))  # (batch, patches, 3, heads, width)
        attended = F.scaled_dot_product_attention(*parts.transpose(1, 3).unbind(2))
        return self.projection(attended.transpose(1, 2).flatten(2)), None
