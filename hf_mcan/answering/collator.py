"""Examples to batches."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from ..processing.processor import MCANProcessor
from ..processing.regions import Regions
from ..questions.answers import AnswerList
from ..questions.image_files import file_id
from ..support.errors import InputError


def token_key(ids: Sequence[int]) -> str:
    return " ".join(map(str, ids))


class VQACollator:
    """The `data_collator` for `Trainer`. Set `remove_unused_columns=False`, so that it sees the examples' columns.

    Args:
        processor: The model's processor.
        config: The model's config, for its answers and its loss. Without it, batches have no `labels`.
        regions: Image id to `Regions`, from `load_regions` or `extract`. Without it, each batch's images are encoded.
        text_states: A frozen text encoder's outputs, by `token_key`.
        share_images: Put a repeated image in the batch once, with an `image_index`.
    """

    def __init__(
        self,
        processor: MCANProcessor,
        config: Any = None,
        regions: Mapping[str, Any] | None = None,
        text_states: Mapping[str, Regions] | None = None,
        share_images: bool = False,
    ) -> None:
        self.processor, self.regions = processor, regions
        self.text_states, self.share_images = text_states, share_images
        self.answers = None if config is None else AnswerList(config.id2label[i] for i in range(config.num_labels))
        self.vote_shares = config is not None and config.loss != "bce"

    def __call__(self, examples: Sequence[Mapping[str, Any]]) -> dict[str, torch.Tensor]:
        if "question" not in examples[0]:
            raise InputError("The examples have no 'question'. Set remove_unused_columns=False in TrainingArguments.")
        batch = self.processor.tokenize([example["question"] for example in examples])
        if self.text_states is not None:
            batch["text_feats"] = _pad_text_states(self.text_states, batch["input_ids"], batch["attention_mask"])

        if self.regions is None:
            images = self.processor.to_regions([example["image"] for example in examples])
        else:
            keys = [
                str(one["image_id"]) if one.get("image_id") is not None else file_id(one["image"]) for one in examples
            ]
            if self.share_images:
                rows = {key: row for row, key in enumerate(dict.fromkeys(keys))}
                batch["image_index"], keys = np.array([rows[key] for key in keys]), list(rows)
            images = [self.regions[key] for key in keys]
        # The store's fp16 is widened in the model, after the padding is gone and on its device.
        batch |= self.processor.pad_regions(images, getattr(images[0], "features", images[0]).dtype)

        references = [_references(example) for example in examples]
        if self.answers is not None and any(references):
            batch["labels"] = np.zeros((len(examples), len(self.answers.names)), np.float32)
            for row, answers in zip(batch["labels"], references, strict=True):
                for index, target in self.answers.targets(answers, self.vote_shares).items():
                    row[index] = target
        return {name: torch.from_numpy(array) for name, array in batch.items()}


def _references(example: Mapping[str, Any]) -> Sequence[str]:
    return example.get("answers") or ([] if example.get("answer") is None else [str(example["answer"])])


def _pad_text_states(states: Mapping[str, Regions], input_ids: np.ndarray, mask: np.ndarray) -> np.ndarray:
    lengths = mask.sum(1).clip(min=1)
    rows = [states[token_key(ids[:length].tolist())].features for ids, length in zip(input_ids, lengths, strict=True)]
    padded = np.zeros((*mask.shape, rows[0].shape[1]), rows[0].dtype)
    padded[np.arange(mask.shape[1]) < lengths[:, None]] = np.concatenate(rows)
    return padded
