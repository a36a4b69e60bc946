"""BLIP-VQA (Li et al., ICML 2022) as a grounder: it reads a question against a picture, and scores any answer."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoTokenizer

from .pretrained import load_whole, loading

MOST_TOKENS = 64
OPENERS = {"a", "an", "the", "in", "on", "at", "to", "by", "next"}  # they begin answers, and are none


class BlipGrounder(nn.Module):
    """An answer's log-probability is that of its first token, as the product of a `reading` and an `answer_table` row.

    So a reading does not depend on the answers, and serves any list of them.
    """

    def __init__(self, name: str, dtype: torch.dtype, **hub: Any) -> None:
        super().__init__()
        self.model = load_whole("BlipForQuestionAnswering", name, **hub)
        self.head = copy.deepcopy(self.model.text_decoder.cls.predictions)  # it stays in fp32, and unties its weights
        self.model.to(dtype)
        self.start = self.model.decoder_start_token_id
        with loading(name):
            self.tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False, **hub)
        for layer in self.model.text_decoder.bert.encoder.layer:
            layer.crossattention.self.register_forward_pre_hook(_with_its_mask, with_kwargs=True)

    def look(self, pixel_values: Tensor) -> Tensor:
        pixel_values = pixel_values.to(self.model.dtype)
        return self.model.vision_model(pixel_values, interpolate_pos_encoding=True).last_hidden_state

    def ground(self, picture: Tensor, questions: Sequence[str]) -> tuple[Tensor, Tensor]:
        """The words' states and mask, from `look` at one picture, whose keys and values all the questions share."""
        options = {"padding": True, "truncation": True, "max_length": MOST_TOKENS, "split_special_tokens": True}
        tokens = self.tokenizer(list(questions), return_tensors="pt", **options).to(picture.device)
        return self.ground_tokens(picture, tokens.input_ids, tokens.attention_mask), tokens.attention_mask

    def ground_tokens(self, picture: Tensor, input_ids: Tensor, mask: Tensor) -> Tensor:
        mark = torch.full_like(input_ids[:, :1], self.start + 1)  # it was trained with [ENC] in the place of [CLS]
        input_ids = torch.cat([mark, input_ids[:, 1:]], 1)
        return self.model.text_encoder(input_ids, mask, encoder_hidden_states=picture).last_hidden_state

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

    def read(self, picture: Tensor, questions: Sequence[str]) -> Tensor:
        """(questions, width)."""
        return self.reading(*self.ground(picture, questions))

    def forward(self, pixel_values: Tensor, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        """`look` and `read` as one graph, for export."""
        return self.reading(self.ground_tokens(self.look(pixel_values), input_ids, attention_mask), attention_mask)

    @torch.no_grad()
    def likely_answers(self, readings: Tensor, count: int) -> list[str]:
        usual = sum(self.head.decoder(part[:, :-2]).softmax(-1).sum(0) for part in readings.split(256))
        tokens = self.tokenizer.convert_ids_to_tokens(
            torch.as_tensor(usual)[: len(self.tokenizer)].argsort(descending=True)[: 2 * count].tolist()
        )
        return [token for token in tokens if token.isalnum() and token not in OPENERS][:count]

    def answer_table(self, answers: Sequence[str]) -> Tensor:
        """(answers, width)."""
        rows = self.tokenizer([answer.replace("_", " ") for answer in answers], add_special_tokens=False).input_ids
        first = [(ids or [self.tokenizer.unk_token_id])[0] for ids in rows]
        weight, bias = self.head.decoder.weight[first], self.head.decoder.bias[first, None]
        return torch.cat([weight, bias, torch.ones_like(bias)], -1)


def _with_its_mask(module: nn.Module, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
    """`transformers` gives this layer its mask under a name that it ignores, so it would attend to padding."""
    return args, {"encoder_attention_mask": kwargs.get("attention_mask")} | kwargs
