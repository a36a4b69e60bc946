"""Examples to batches."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ..models.answers import ChoiceMasks
from ..models.configuration_vqa import VQAConfig
from ..processing.processor import MCANProcessor
from ..questions.answer_list import AnswerList
from ..questions.image_files import file_id
from ..questions.references import References
from ..support.errors import InputError
from .text_states import text_inputs

IMAGE_INPUTS = ("visual_feats", "visual_attention_mask", "visual_pos", "whole_region", "pixel_values", "image_states")
PROCESSED = ("input_ids", "attention_mask", "text_feats", "grounded_feats", *IMAGE_INPUTS)

Example = Mapping[str, Any]


class VQACollator:
    """The `data_collator` for `Trainer`. Set `remove_unused_columns=False`, so that it sees the examples' columns.

    It calls the processor and adds the labels. Examples that `Dataset.map(processor)` has processed are only padded.

    Args:
        processor: The model's processor.
        config: The model's config, for its answers and its loss. Without it, there are no `labels` or `choice_mask`.
        regions: Image id to `Regions`, from `load_regions` or `extract`. Without it, each batch's images are encoded.
        text_states: The outputs of the model's own frozen text encoder, from `frozen_text_states`.
        share_images: Put a repeated image in the batch once, with an `image_index`.
        allow_unknown: A question whose answers are all outside the config's list gets labels of 0, as in the papers.
    """

    def __init__(
        self,
        processor: MCANProcessor,
        config: VQAConfig | None = None,
        regions: Mapping | None = None,
        text_states: Mapping | None = None,
        share_images: bool = False,
        allow_unknown: bool = False,
    ) -> None:
        self.processor = processor
        self.config = config
        self.regions = regions
        self.text_states = text_states
        self.share_images = share_images
        self.allow_unknown = allow_unknown
        self.vote_shares = config is not None and config.loss != "bce"
        self.answers = AnswerList([])
        self.choice_masks = ChoiceMasks([])

    def __call__(self, examples: Sequence[Example]) -> dict[str, Tensor]:
        if self.config is not None and len(self.answers.names) != self.config.num_labels:  # answers can be added
            self.answers = AnswerList.of(self.config)
            self.choice_masks = ChoiceMasks(self.config.answers)
        choices = [example.get("choices") for example in examples]
        offered = self.choice_masks(choices) if self.config is not None and any(choices) else None
        batch = self._padded_inputs(examples) if "input_ids" in examples[0] else self._processed(examples, offered)
        if offered is not None:
            batch["choice_mask"] = offered
        batch |= text_inputs(self.text_states, batch)
        return batch | (_padded(examples, ["labels"]) or self._labels(examples))

    def _processed(self, examples: Sequence[Example], offered: Tensor | None) -> dict[str, Tensor]:
        if "question" not in examples[0]:
            raise InputError("The examples have no 'question'. Set remove_unused_columns=False in TrainingArguments.")
        questions = [example["question"] for example in examples]
        columns = {"image": self._images(examples, questions, offered), "question": questions}
        return dict(self.processor(columns, share_images=self.share_images, choice_mask=offered, dtype=None))

    def _images(self, examples: Sequence[Example], questions: list[str], offered: Tensor | None) -> list:
        """Each example's stored regions, or else its picture."""
        if self.regions is None:
            return [example["image"] for example in examples]
        stored = regions_of(examples, self.regions)
        if "image" not in examples[0]:
            return stored
        is_enough = self.processor.can_answer_from(stored, questions, offered)
        return [own if enough else one["image"] for own, enough, one in zip(stored, is_enough, examples, strict=True)]

    def _padded_inputs(self, examples: Sequence[Example]) -> dict[str, Tensor]:
        if np.ndim(examples[0]["input_ids"]) == 2:  # the processor was called on each example alone
            examples = [{name: one[name][0] if name in PROCESSED else one[name] for name in one} for one in examples]
        batch = _padded(examples, PROCESSED) | _padded(examples, ["input_ids"], self.processor.tokenizer.pad_token_id)
        if batch.keys().isdisjoint(IMAGE_INPUTS):  # only the tokenizer has been mapped
            if "question" not in examples[0]:
                examples = [{"question": ""} | dict(one) for one in examples]
            return self._processed(examples, None) | batch
        return batch

    def _labels(self, examples: Sequence[Example]) -> dict[str, Tensor]:
        references = [_references(example) for example in examples]
        if self.config is None or not any(references):
            return {}
        unknown = [] if self.allow_unknown else [one for one in references if not self.answers.targets(one)]
        if unknown:
            raise InputError(
                f"The answer {next(iter(unknown[0]), '')[:80]!r} is not in the config's `id2label`. Add it with "
                "`model.add_answers`, leave its row out, or pass `allow_unknown=True` to give it labels of 0."
            )
        return {"labels": torch.from_numpy(self.answers.dense_targets(references, self.vote_shares))}


def regions_of(examples: Sequence[Example], regions: Mapping) -> list:
    """Each example's regions. A picture's are read once, so that its questions share them."""
    keys = [str(one["image_id"]) if one.get("image_id") is not None else file_id(one["image"]) for one in examples]
    found = {key: regions[key] for key in dict.fromkeys(keys)}
    return [found[key] for key in keys]


def _references(example: Example) -> References:
    answers = example.get("answers") or ([] if example.get("answer") is None else [example["answer"]])
    if not all(isinstance(one, str) for one in answers):
        raise InputError(
            f"The answer {answers[0]!r} is not text, and a number may be a `ClassLabel`'s index. Read the data with "
            "`hf_mcan.load_examples` or `hf_mcan.prepare`, which name it."
        )
    return References.of(answers, example.get("answer_scores"))


def _padded(examples: Sequence[Example], names: Sequence[str], fill: int = 0) -> dict[str, Tensor]:
    """Those of the named columns that the examples have, each padded along its first axis."""
    columns = {name: [torch.as_tensor(one[name]) for one in examples] for name in names if name in examples[0]}
    return {
        name: pad_sequence(rows, True, fill) if rows[0].ndim else torch.stack(rows) for name, rows in columns.items()
    }
