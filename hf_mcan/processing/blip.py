"""BLIP-VQA (Li et al., ICML 2022) as a grounder: it reads a question against a picture, and scores any answer."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoTokenizer

from .pretrained import load_whole, loading

MOST_TOKENS = 64


class BlipGrounder(nn.Module):
    """An answer's log-probability is that of its first token, as the product of a `reading` and an `answer_table` row.

    So a reading does not depend on the answers, and serves any list of them.
    """

    def __init__(self, name: str, **hub: Any) -> None:
        super().__init__()
        self.model = load_whole("BlipForQuestionAnswering", name, **hub)
        with loading(name):
            self.tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False, **hub)
        for layer in self.model.text_decoder.bert.encoder.layer:
            layer.crossattention.self.register_forward_pre_hook(_with_its_mask, with_kwargs=True)

    def look(self, pixel_values: Tensor) -> Tensor:
        return self.model.vision_model(pixel_values, interpolate_pos_encoding=True).last_hidden_state

    def read(self, picture: Tensor, questions: Sequence[str]) -> Tensor:
        """(questions, width), from `look` at one picture, whose keys and values are shared by all the questions."""
        options = {"padding": True, "truncation": True, "max_length": MOST_TOKENS, "split_special_tokens": True}
        tokens = self.tokenizer(list(questions), return_tensors="pt", **options).to(picture.device)
        input_ids, mask, start = tokens.input_ids, tokens.attention_mask, self.model.decoder_start_token_id
        input_ids[:, 0] = start + 1  # it was trained with this mark, [ENC], in the place of [CLS]
        states = self.model.text_encoder(input_ids, mask, encoder_hidden_states=picture).last_hidden_state
        decoder, starts = self.model.text_decoder, torch.full_like(input_ids[:, :1], start)
        first = decoder.bert(starts, encoder_hidden_states=states, encoder_attention_mask=mask, is_decoder=True)
        head = decoder.cls.predictions
        state = head.transform(first.last_hidden_state[:, 0])
        total = head.decoder(state).logsumexp(-1, keepdim=True)
        return torch.cat([state, torch.ones_like(total), -total], -1)

    def answer_table(self, answers: Sequence[str]) -> Tensor:
        """(answers, width)."""
        rows = self.tokenizer([answer.replace("_", " ") for answer in answers], add_special_tokens=False).input_ids
        first, layer = [(ids or [self.tokenizer.unk_token_id])[0] for ids in rows], self.model.text_decoder.cls
        weight, bias = layer.predictions.decoder.weight[first], layer.predictions.decoder.bias[first, None]
        return torch.cat([weight, bias, torch.ones_like(bias)], -1)


def _with_its_mask(module: nn.Module, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
    """`transformers` gives this layer its mask under a name that it ignores, so it would attend to padding."""
    return args, {"encoder_attention_mask": kwargs.get("attention_mask")} | kwargs
