"""The outputs of a model's own frozen text encoder, computed once and cached."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from ..features.cache import cache_for, fill
from ..features.store import ArrayStore
from ..models.answer_head import VQAForAnswering
from ..processing.processor import MCANProcessor

BATCH_SIZE = 128


def frozen_text_states(model: VQAForAnswering, processor: MCANProcessor, questions: Iterable[str]) -> ArrayStore | None:
    """A frozen encoder's outputs for these questions, from the cache or computed into it."""
    if model.config.text_encoder_config is None or not model.config.freeze_words:
        return None
    encoder = model.model.words
    device = model.device
    weights = hashlib.sha256(repr(sorted(model.config.text_encoder_config.items())).encode())
    for tensor in encoder.state_dict().values():
        weights.update(tensor.cpu().float().contiguous().numpy().data)
    store = cache_for(f"the text encoder {weights.hexdigest()}", ArrayStore)

    padding = processor.tokenizer.pad_token_id
    ids = {token_key(one or [padding]): one or [padding] for one in processor.token_ids(list(dict.fromkeys(questions)))}

    def encode(pending: list[str]) -> Iterator[np.ndarray]:
        for start in range(0, len(pending), BATCH_SIZE):
            rows = [torch.tensor(ids[key], device=device) for key in pending[start : start + BATCH_SIZE]]
            input_ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=padding)
            mask = torch.nn.utils.rnn.pad_sequence([torch.ones_like(row) for row in rows], batch_first=True)
            with torch.no_grad():
                states = encoder(input_ids, mask).cpu().numpy()
            yield from (one[: len(row)] for row, one in zip(rows, states, strict=True))

    pending = sorted((key for key in ids if key not in store), key=lambda key: len(ids[key]))
    fill(store, pending, encode, "questions", device)
    return store


def token_key(ids: Sequence[int]) -> str:
    return " ".join(map(str, ids))


def text_inputs(states: Mapping[str, np.ndarray] | None, batch: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The batch's `text_feats`, which spare the model its text encoder's work."""
    if states is None:
        return {}
    lengths = batch["attention_mask"].sum(1).clamp(min=1).tolist()
    rows = [states[token_key(ids[:length])] for ids, length in zip(batch["input_ids"].tolist(), lengths, strict=True)]
    padded = np.zeros((*batch["input_ids"].shape, rows[0].shape[1]), rows[0].dtype)
    for row, own in zip(padded, rows, strict=True):
        row[: len(own)] = own
    return {"text_feats": torch.from_numpy(padded)}
