"""BLIP-VQA (Li et al., ICML 2022) as a grounder: it encodes a question with its picture, and scores whole answers."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import AutoTokenizer, BlipPreTrainedModel, BlipVisionModel

from .answer_tree import AnswerTree
from .pretrained import load_whole, loading

MOST_TOKENS, MOST_ANSWER_TOKENS = 64, 16
DECODED_PREFIXES = 12


class BlipImageEncoder(BlipPreTrainedModel):
    """A checkpoint's image tower alone."""

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.vision_model = _with_fused_attention(BlipVisionModel(config.vision_config))
        self.post_init()


class BlipGrounder(nn.Module):
    def __init__(self, name: str, dtype: torch.dtype, **hub: Any) -> None:
        super().__init__()
        self.model = load_whole("BlipForQuestionAnswering", name, **hub).to(dtype)
        self.start, self.end = self.model.decoder_start_token_id, self.model.config.text_config.sep_token_id
        with loading(name):
            self.tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False, **hub)
        _with_fused_attention(self.model.vision_model)
        for layer in self.model.text_encoder.encoder.layer:
            layer.crossattention = _ByPicture(layer.crossattention)
        for layer in self.model.text_decoder.bert.encoder.layer:
            layer.crossattention.self.register_forward_pre_hook(_with_its_mask, with_kwargs=True)

    def tokenize(self, questions: Sequence[str]) -> tuple[Tensor, Tensor]:
        options = {"padding": True, "truncation": True, "max_length": MOST_TOKENS, "split_special_tokens": True}
        tokens = self.tokenizer(list(questions), return_tensors="pt", **options).to(self.model.device)
        return tokens.input_ids, tokens.attention_mask

    def answer_tree(self, answers: Sequence[str], whole: bool) -> AnswerTree:
        options = {"truncation": True, "max_length": MOST_ANSWER_TOKENS, "split_special_tokens": True}
        rows = self.tokenizer([one.replace("_", " ") for one in answers], add_special_tokens=False, **options).input_ids
        return AnswerTree(rows, self.start, self.end, whole).to(self.model.device)

    def encode_images(self, pixel_values: Tensor) -> Tensor:
        """(pictures, 1 + patches, width): the class token's state, and then the patches'."""
        pixel_values = pixel_values.to(self.model.dtype)
        return self.model.vision_model(pixel_values, interpolate_pos_encoding=True).last_hidden_state

    def encode_questions(self, images: Tensor, input_ids: Tensor, mask: Tensor) -> Tensor:
        """The words' states. Each of the encoded images in turn has an equal part of the questions."""
        mark = torch.full_like(input_ids[:, :1], self.start + 1)  # it was trained with [ENC] in the place of [CLS]
        input_ids = torch.cat([mark, input_ids[:, 1:]], 1)
        if torch.onnx.is_in_onnx_export():
            return self.model.text_encoder(input_ids, mask, encoder_hidden_states=images).last_hidden_state
        return self._encode_packed(images, self.model.text_encoder.embeddings(input_ids), mask.bool())

    def _encode_packed(self, images: Tensor, words: Tensor, mask: Tensor) -> Tensor:
        """A picture's questions make one row without their padding, which is a third of the work."""
        counts = mask.reshape(len(images), -1).sum(1, keepdim=True)
        packed = torch.arange(int(counts.max()), device=mask.device) < counts  # (pictures, their words)
        hidden, owners = words.new_zeros(*packed.shape, words.shape[2]), counts.new_full(packed.shape, -1)
        hidden[packed], owners[packed] = words[mask], mask.nonzero()[:, 0]
        apart = ((owners[:, None, :, None] != owners[:, None, None]) * -1e4).to(words.dtype)
        for layer in self.model.text_encoder.encoder.layer:
            hidden = layer(hidden, images, attention_mask=apart)
        return torch.zeros_like(words).index_put((mask,), hidden[packed])

    def decode(self, tokens: Tensor, positions: Tensor, attends: Tensor, states: Tensor, mask: Tensor) -> Tensor:
        """The log-probability of each token that may follow each of `tokens`: (questions, n, vocabulary)."""
        decoder, dtype = self.model.text_decoder, self.model.dtype
        masks = [((one == 0) * -1e4).to(dtype) for one in (attends[:, None], mask[:, None, None])]
        hidden = decoder.bert.embeddings(tokens, positions)
        for layer in decoder.bert.encoder.layer:
            hidden = layer(hidden, states.to(dtype), attention_mask=masks[0], encoder_attention_mask=masks[1])
        return decoder.cls(hidden).float().log_softmax(-1)

    def score(self, states: Tensor, mask: Tensor, tree: AnswerTree, offered: Tensor | None = None) -> Tensor:
        """The log-probability of each whole answer, (questions, answers).

        One pass scores every first token, and a second carries on the likeliest prefixes.
        """

        def scores_from(nodes: Tensor) -> Tensor:
            next_tokens = self.decode(tree.tokens[nodes], tree.depths[nodes], tree.attention_mask(nodes), states, mask)
            return tree.log_probabilities(nodes, next_tokens)

        first = scores_from(torch.zeros_like(mask[:, :1]))
        if not tree.whole:
            return (first := first[:, tree.paths[tree.leaves, 0]]) - (1 - first.exp()).clamp(min=0.01).log()
        return scores_from(tree.likeliest(first, DECODED_PREFIXES, offered))[:, tree.leaves]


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


class _ByPicture(nn.Module):
    """Cross-attention in which a picture's questions are one long row, and so share its keys and values."""

    def __init__(self, attention: nn.Module) -> None:
        super().__init__()
        self.attention = attention

    def forward(self, words: Tensor, *, encoder_hidden_states: Tensor, **_: Any) -> tuple[Tensor, None]:
        rows = words.reshape(encoder_hidden_states.shape[0], -1, words.shape[2])  # (pictures, their words, width)
        return self.attention(rows, encoder_hidden_states=encoder_hidden_states)[0].reshape(words.shape), None


def _with_its_mask(module: nn.Module, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
    """`transformers` gives this layer its mask under a name that it ignores, so it would attend to padding."""
    return args, {"encoder_attention_mask": kwargs.get("attention_mask")} | kwargs
