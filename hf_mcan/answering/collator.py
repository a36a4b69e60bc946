"""Examples to batches."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from ..features.question_inputs import QuestionInputs
from ..models.choices import ChoiceMasks
from ..processing.processor import MCANProcessor
from ..questions.answer_list import AnswerList
from ..questions.image_files import file_id
from ..questions.references import References
from ..support.errors import InputError

IMAGE_INPUTS = ("visual_feats", "visual_attention_mask", "visual_pos", "whole_region", "pixel_values")
VISUAL_INPUTS = (*IMAGE_INPUTS, "text_feats", "grounded_feats")  # all that depend on the picture


def token_key(ids: Sequence[int]) -> str:
    return " ".join(map(str, ids))


class VQACollator:
    """The `data_collator` for `Trainer`. Set `remove_unused_columns=False`, so that it sees the examples' columns.

    It also pads examples that `datasets.Dataset.map(processor)` has turned into inputs.

    Args:
        processor: The model's processor.
        config: The model's config, for its answers and its loss. Without it, there are no `labels` or `choice_mask`.
        regions: Image id to `Regions`, from `load_regions` or `extract`. Without it, each batch's images are encoded.
        text_states: A frozen text encoder's (tokens, width) outputs, by `token_key`.
        share_images: Put a repeated image in the batch once, with an `image_index`.
        question_inputs: What the processor's question encoder gave. Without it, that encoder reads each batch.
        allow_unknown: A question whose answers are all outside the config's list gets labels of 0, as in the papers.
    """

    def __init__(
        self,
        processor: MCANProcessor,
        config: Any = None,
        regions: Mapping[str, Any] | None = None,
        text_states: Mapping[str, Any] | None = None,
        share_images: bool = False,
        question_inputs: QuestionInputs | None = None,
        allow_unknown: bool = False,
    ) -> None:
        self.processor = processor
        self.regions = regions
        self.text_states = text_states
        self.share_images = share_images
        self.question_inputs = question_inputs
        self.allow_unknown = allow_unknown
        self.config = config
        self.answers = None if config is None else AnswerList.of(config)
        self.choice_masks = None if config is None else ChoiceMasks(config.answers)
        self.vote_shares = config is not None and config.loss != "bce"

    def __call__(self, examples: Sequence[Mapping[str, Any]]) -> dict[str, torch.Tensor]:
        if self.answers is not None and len(self.answers.names) != self.config.num_labels:  # answers were added since
            self.answers, self.choice_masks = AnswerList.of(self.config), ChoiceMasks(self.config.answers)
        first = examples[0]
        if "input_ids" in first:
            if np.ndim(first["input_ids"]) == 2:  # the processor was called on each example alone
                inputs = {"input_ids", "attention_mask", *VISUAL_INPUTS}
                examples = [{name: one[name][0] if name in inputs else one[name] for name in one} for one in examples]
            batch = _padded(examples, ["input_ids"], self.processor.tokenizer.pad_token_id)
            batch |= _padded(examples, ["attention_mask"])
        elif "question" in first:
            batch = self.processor.tokenize([example["question"] for example in examples])
        else:
            raise InputError("The examples have no 'question'. Set remove_unused_columns=False in TrainingArguments.")
        if self.text_states is not None:
            batch["text_feats"] = _pad_text_states(self.text_states, batch["input_ids"], batch["attention_mask"])
        choices = [example.get("choices") for example in examples]
        if (mask := self.choice_masks(choices) if self.choice_masks and any(choices) else None) is not None:
            batch["choice_mask"] = mask.numpy()
        batch |= _padded(examples, VISUAL_INPUTS) or self._visual_inputs(examples, batch["input_ids"].shape[1], mask)
        batch |= _padded(examples, ["labels"]) or self._labels(examples)
        return {name: torch.from_numpy(array) for name, array in batch.items()}

    def _visual_inputs(
        self, examples: Sequence[Mapping[str, Any]], words: int, choice_mask: torch.Tensor | None
    ) -> dict[str, np.ndarray]:
        inputs = {}
        reads_pictures = self.processor.question_encoder is not None and self.question_inputs is None
        if self.regions is None or (reads_pictures and "image" in examples[0]):
            images = self.processor.to_regions([example["image"] for example in examples])
        else:
            keys = [
                str(one["image_id"]) if one.get("image_id") is not None else file_id(one["image"]) for one in examples
            ]
            if self.share_images and not reads_pictures:
                rows = {key: row for row, key in enumerate(dict.fromkeys(keys))}
                inputs["image_index"] = np.array([rows[key] for key in keys])
                keys = list(rows)
            images = [self.regions[key] for key in keys]
        if self.question_inputs is not None:
            inputs |= self.question_inputs(examples, words)
        else:
            questions = [example.get("question", "") for example in examples]
            inputs |= self.processor.read_with_pictures(images, questions, words, choice_mask)
        # The store's fp16 is widened in the model, after the padding is gone and on its device.
        dtype = getattr(_array_of(images[0]), "dtype", np.float32)
        return inputs | self.processor.pad_regions(images, dtype)

    def _labels(self, examples: Sequence[Mapping[str, Any]]) -> dict[str, np.ndarray]:
        references = [_references(example) for example in examples]
        if self.answers is None or not any(references):
            return {}
        if not self.allow_unknown and (unknown := [one for one in references if not self.answers.targets(one)]):
            raise InputError(
                f"The answer {next(iter(unknown[0]), '')[:80]!r} is not in the config's `id2label`. Add it with "
                "`model.add_answers`, leave its row out, or pass `allow_unknown=True` to give it labels of 0."
            )
        return {"labels": self.answers.dense_targets(references, self.vote_shares)}


def _references(example: Mapping[str, Any]) -> References:
    answers = example.get("answers") or ([] if example.get("answer") is None else [example["answer"]])
    if not all(isinstance(one, str) for one in answers):
        raise InputError(
            f"The answer {answers[0]!r} is not text, and a number may be a `ClassLabel`'s index. Read the data with "
            "`hf_mcan.load_examples` or `hf_mcan.prepare`, which name it."
        )
    return References.of(answers, example.get("answer_scores"))


def _array_of(item: Any) -> Any:
    return getattr(item, "features", item)


def _padded(examples: Sequence[Mapping[str, Any]], names: Sequence[str], fill: int = 0) -> dict[str, np.ndarray]:
    """Those of the named columns that the examples have, each padded along its first axis."""
    columns = {name: [torch.as_tensor(one[name]) for one in examples] for name in names if name in examples[0]}
    return {
        name: (pad_sequence(rows, True, fill) if rows[0].ndim else torch.stack(rows)).numpy()
        for name, rows in columns.items()
    }


def _pad_text_states(states: Mapping[str, Any], input_ids: np.ndarray, mask: np.ndarray) -> np.ndarray:
    lengths = mask.sum(1).clip(min=1)
    rows = [_array_of(states[token_key(ids[:length].tolist())]) for ids, length in zip(input_ids, lengths, strict=True)]
    padded = np.zeros((*mask.shape, rows[0].shape[1]), rows[0].dtype)
    padded[np.arange(mask.shape[1]) < lengths[:, None]] = np.concatenate(rows)
    return padded
