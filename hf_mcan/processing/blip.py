"""BLIP-VQA (Li et al., ICML 2022) as a grounder: it reads a question against a picture, and scores any answer."""

import copy
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import AutoTokenizer

from .pretrained import load_whole, loading

MOST_TOKENS = 64
OPENERS = {"a", "an", "the", "in", "on", "at", "to", "by", "next"}  # they begin answers, and are none
LONGEST_PROPOSAL = 4  # tokens
UNFINISHED, EVIDENT = 0.01, 0.5  # a proposal goes on if it can hardly end, and one next token is this likely


class BlipGrounder(nn.Module):
    """An answer's log-probability is that of its first token, as the product of a `reading` and an `answer_table` row.

    So a reading does not depend on the answers, and serves any list of them.
    """

    def __init__(self, name: str, dtype: torch.dtype, **hub: Any) -> None:
        super().__init__()
        self.model = load_whole("BlipForQuestionAnswering", name, **hub)
        self.head = copy.deepcopy(self.model.text_decoder.cls.predictions)  # it stays in fp32, and unties its weights
        del self.model.text_decoder.cls
        self.model.to(dtype)
        self.start, self.end = self.model.decoder_start_token_id, self.model.config.text_config.sep_token_id
        with loading(name):
            self.tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False, **hub)
        for layer in self.model.vision_model.encoder.layers:
            layer.self_attn = _FusedAttention(layer.self_attn)
        for layer in self.model.text_encoder.encoder.layer:
            layer.crossattention = _ByPicture(layer.crossattention)
        for layer in self.model.text_decoder.bert.encoder.layer:
            layer.crossattention.self.register_forward_pre_hook(_with_its_mask, with_kwargs=True)

    def look(self, pixel_values: Tensor) -> Tensor:
        pixel_values = pixel_values.to(self.model.dtype)
        return self.model.vision_model(pixel_values, interpolate_pos_encoding=True).last_hidden_state

    def ground(self, pictures: Tensor, questions: Sequence[str]) -> tuple[Tensor, Tensor]:
        """The words' states and mask, from a `look`. Each picture in turn has an equal share of the questions."""
        options = {"padding": True, "truncation": True, "max_length": MOST_TOKENS, "split_special_tokens": True}
        tokens = self.tokenizer(list(questions), return_tensors="pt", **options).to(pictures.device)
        return self.ground_tokens(pictures, tokens.input_ids, tokens.attention_mask), tokens.attention_mask

    def ground_tokens(self, pictures: Tensor, input_ids: Tensor, mask: Tensor) -> Tensor:
        mark = torch.full_like(input_ids[:, :1], self.start + 1)  # it was trained with [ENC] in the place of [CLS]
        input_ids = torch.cat([mark, input_ids[:, 1:]], 1)
        return self.model.text_encoder(input_ids, mask, encoder_hidden_states=pictures).last_hidden_state

    def decode(self, answers: Tensor, states: Tensor, mask: Tensor) -> Tensor:
        """Before each of the answers' tokens and after the last, the state that `head.decoder` turns into logits."""
        input_ids = torch.cat([torch.full_like(mask[:, :1], self.start), answers], 1)
        output = self.model.text_decoder.bert(
            input_ids, encoder_hidden_states=states, encoder_attention_mask=mask, is_decoder=True, use_cache=False
        )
        return self.head.transform(output.last_hidden_state.float())

    def reading(self, states: Tensor, mask: Tensor) -> Tensor:
        state = self.decode(mask[:, :0], states, mask)[:, 0]
        total = self.head.decoder(state).logsumexp(-1, keepdim=True)
        return torch.cat([state, torch.ones_like(total), -total], -1)

    def read(self, pictures: Tensor, questions: Sequence[str]) -> Tensor:
        """(questions, width)."""
        return self.reading(*self.ground(pictures, questions))

    def forward(self, pixel_values: Tensor, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        """`look` and `read` as one graph, for export."""
        return self.reading(self.ground_tokens(self.look(pixel_values), input_ids, attention_mask), attention_mask)

    @torch.no_grad()
    def likely_answers(self, readings: Tensor, count: int) -> list[str]:
        usual = sum(self.head.decoder(part[:, :-2]).softmax(-1).sum(0) for part in readings.split(256))
        ids = torch.as_tensor(usual)[: len(self.tokenizer)].argsort(descending=True)[: 2 * count]
        is_start = [one.isalnum() and one not in OPENERS for one in self.tokenizer.convert_ids_to_tokens(ids.tolist())]
        size = self.model.config.vision_config.image_size  # of a blank picture, since the list must suit any
        context = self.ground(self.look(readings.new_zeros(1, 3, size, size)), ["what is this?"])
        texts = (text for starts in ids[is_start][:count].split(256) for text in self._finished(starts, *context))
        return [text for text in texts if text.replace(" ", "").isalnum()]

    def _finished(self, starts: Tensor, states: Tensor, mask: Tensor) -> Iterator[str]:
        """An answer from each first token, as "gi" gives "giraffe" and "hot" "hot dog". One that runs on is dropped."""
        answers = starts[:, None]
        while len(answers) and answers.shape[1] <= LONGEST_PROPOSAL:
            state = self.decode(answers, states.expand(len(answers), -1, -1), mask.expand(len(answers), -1))[:, -1]
            chances = self.head.decoder(state).softmax(-1)
            goes_on = (chances[:, self.end] < UNFINISHED) & (chances.amax(1) > EVIDENT)
            yield from map(self.tokenizer.decode, answers[~goes_on].tolist())
            answers = torch.cat([answers, chances.argmax(1, keepdim=True)], 1)[goes_on]

    def answer_table(self, answers: Sequence[str]) -> Tensor:
        """(answers, width)."""
        rows = self.tokenizer([answer.replace("_", " ") for answer in answers], add_special_tokens=False).input_ids
        first = [(ids or [self.tokenizer.unk_token_id])[0] for ids in rows]
        weight, bias = self.head.decoder.weight[first], self.head.decoder.bias[first, None]
        return torch.cat([weight, bias, torch.ones_like(bias)], -1)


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
