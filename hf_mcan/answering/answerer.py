"""Runs a model over many questions."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from ..features.joining import DataOptions, QuestionReader, Questions
from ..models.modeling_vqa import VQAForAnswering
from ..processing.processor import MCANProcessor
from ..saving.loading import load_model
from ..support.errors import InputError
from ..support.files import StrPath
from ..support.runtime import gathered, logger, my_share, processes, progress
from .collator import VQACollator

BATCH_SIZE = 64


class Answerer:
    """A model with its processor. Under a launcher, each question is answered by one process and known to all."""

    def __init__(self, model: VQAForAnswering, processor: MCANProcessor, text_states: Mapping | None = None) -> None:
        self.model, self.processor, self.text_states = model, processor, text_states

    @classmethod
    def load(cls, model: StrPath) -> "Answerer":
        network, processor = load_model(model)
        return cls(network.to(processes().device), processor)

    def read(self, data: Any, options: DataOptions, check: Callable[[Any], Any]) -> tuple[Questions, Any]:
        """The questions, ready to answer, and their examples. `check` vets those before any image is encoded."""
        reader = QuestionReader(options, self.model.config.visual_feat_dim)
        examples = check(reader.examples(data, options.get("split")))
        questions = reader.join(examples, self.processor.encoder)
        check_fit(self.model, self.processor, questions)
        return questions, examples

    def answers(self, questions: Questions, top_k: int = 1) -> list[list[dict[str, Any]]]:
        return self._map(questions, lambda logits: self.model.top_answers(logits, top_k))

    def logits(self, questions: Questions) -> Tensor:
        return torch.stack(self._map(questions, lambda logits: [row.clone() for row in logits.float().cpu()]))

    def _map(self, questions: Questions, reduce: Callable[[Tensor], list]) -> list:
        collate = VQACollator(self.processor, None, questions.regions, self.text_states, share_images=True)
        rows = sorted(range(len(questions)), key=questions.columns["image_id"].__getitem__)  # so that images are shared
        batches = [rows[start : start + BATCH_SIZE] for start in range(0, len(rows), BATCH_SIZE)]
        results: list[tuple[int, Any]] = []
        self.model.eval()
        for batch in progress(my_share(batches), "Answering", "batches", leave=False):
            inputs = {
                name: value.to(self.model.device) for name, value in collate([questions[i] for i in batch]).items()
            }
            with torch.no_grad():
                results += zip(batch, reduce(self.model(**inputs, return_dict=True).logits), strict=True)
        by_row = dict(gathered(results))
        return [by_row[row] for row in range(len(questions))]


def check_fit(model: VQAForAnswering, processor: MCANProcessor, questions: Questions) -> None:
    """Refuse regions that the model was not made for, and say how many questions are too long for it."""
    regions = questions.first_regions()
    processor.check_source(regions.encoder)
    if (width := regions.features.shape[1]) != model.config.visual_feat_dim:
        raise InputError(
            f"The model takes regions of width {model.config.visual_feat_dim}, and these are {width} wide."
        )
    limit = processor.max_question_length
    # Tokenising everything would slow a large run's start, and few short English questions can be over the limit.
    texts = questions.columns["question"]
    long = [text for text in texts if len(text) > 3 * limit or text.count(" ") >= limit or not text.isascii()]
    ids = processor.tokenizer(long, return_attention_mask=False, verbose=False).input_ids if long else []
    if cut := [text for text, tokens in zip(long, ids, strict=True) if len(tokens) > limit]:
        logger.warning(f"{len(cut):,} questions are over {limit} tokens and are cut short, such as {cut[0][:200]!r}.")
