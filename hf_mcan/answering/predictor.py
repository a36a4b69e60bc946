"""Runs a model over many questions."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from ..features.answer_vectors import cached_vectors
from ..features.joining import DataOptions, QuestionReader, Questions, inputs_of
from ..features.processor_cache import cache_questions
from ..models.abstention import Ranked
from ..models.answer_head import VQAForAnswering
from ..models.answers import Choices, Offer
from ..processing.encoder import precision_name
from ..processing.processor import MCANProcessor
from ..processing.regions import Regions
from ..questions.answer_list import AnswerList
from ..questions.examples import Data, cells_of
from ..saving.loading import GivenModel, load_model, with_its_processor
from ..saving.writing import model_files
from ..support.devices import AUTO, Device, choose_device, is_out_of_memory, within_memory
from ..support.errors import InputError
from ..support.files import StrPath
from ..support.outputs import check_ours, check_spared, check_writable
from ..support.runtime import gathered, logger, my_share, progress
from .collator import IMAGE_INPUTS, Example, regions_of
from .text_states import text_inputs
from .workers import CONTEXT, worker_count

if TYPE_CHECKING:
    from datasets import Dataset

BATCH_SIZE = 64
MOST_CHECKED = 10_000  # questions, where a long one is only remarked on

Output = Mapping[str, Tensor]
Reduce = Callable[[Offer, Output, Choices], list]  # from a batch's output, something for each question


@dataclass
class Predictor:
    """A model with its processor. Under a launcher, each question is answered by one process and known to all.

    Args:
        text_states: A frozen text encoder's outputs; see `VQACollator`.
        barred: The indices of answers that may not be given to an open question.
        folder: Where the model was loaded from.
    """

    model: VQAForAnswering
    processor: MCANProcessor
    text_states: Mapping | None = None
    barred: Sequence[int] = ()
    folder: StrPath | None = None

    @classmethod
    def load(cls, model: GivenModel, device: Device = AUTO) -> Self:
        """From a path or id, or a pipeline, a model, or a model and its processor, which `auto` does not move."""
        chosen = choose_device(device)
        if isinstance(model, str | PathLike):
            network, processor = load_model(model)
            network.to(chosen)
        else:
            network, processor = with_its_processor(model)
            if device != AUTO:
                network.to(chosen)
        logger.info(f"Device: {network.device}. The network runs in {precision_name(network.dtype)}.")
        return cls(network, processor.to(network.device), folder=network.name_or_path)

    def read(
        self,
        data: Data,
        options: DataOptions,
        check: Callable[["Dataset"], "Dataset"],
        *outputs: StrPath | None,
        with_rows: bool = False,
    ) -> tuple[Questions, "Dataset"]:
        """The questions, ready to answer, and their examples. Those and `outputs` are checked before any encoding."""
        reader = QuestionReader(options, self.model.config.visual_feat_dim)
        examples = self.examples(reader, data, check, *outputs, with_rows=with_rows)
        return self.join(reader, examples), examples

    def examples(
        self,
        reader: QuestionReader,
        data: Data,
        check: Callable[["Dataset"], "Dataset"],
        *outputs: StrPath | None,
        with_rows: bool = False,
    ) -> "Dataset":
        written = [one for one in outputs if one is not None]
        for output in written:
            self.check_output(output, inputs_of(reader.options, data))
        examples = check(reader.examples(data, reader.options.get("split"), with_rows=with_rows))
        if written and getattr(examples.features.get("image"), "dtype", None) == "string":
            check_spared(written, filter(None, cells_of(examples, "image")))
        check_ours(*written)
        return examples

    def join(self, reader: QuestionReader, examples: "Dataset") -> Questions:
        questions = reader.join(examples, self.processor.encoder, self.processor.question_encoder)
        check_fit(self.model, self.processor, questions)
        return questions

    def check_output(self, output: StrPath | None, inputs: list[Path]) -> None:
        if output is not None:
            check_writable(output)
            check_spared([output], inputs + model_files(self.folder))

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        was_training = self.model.training
        self.model.eval()
        try:
            with torch.no_grad():
                yield
        finally:
            self.model.train(was_training)

    def answers(self, questions: Questions, top_k: int = 1) -> list[list[Ranked]]:
        return self.map(questions, lambda offer, output, choices: offer.rank(output, choices, top_k))

    def covers(self, questions: Questions) -> list[bool]:
        """For each question, whether any answer that may be given is right."""
        names = self.model.config.answers
        barred = set(self.barred)
        known = AnswerList(name for index, name in enumerate(names) if index not in barred)
        pairs = zip(questions.columns["answers"], questions.choices, strict=True)
        return [bool(choices or known.targets(answers)) for answers, choices in pairs]

    def map(self, questions: Questions, reduce: Reduce) -> list:
        rows = sorted(range(len(questions)), key=questions.columns["image_id"].__getitem__)  # so that images are shared
        batches = my_share([rows[start : start + BATCH_SIZE] for start in range(0, len(rows), BATCH_SIZE)])
        results: list[tuple[int, object]] = []
        with self.evaluating(), within_memory("One question does not fit. Use fewer regions, or another --device."):
            choices = questions.choices
            offer = Offer(self.model, self.processor, choices, cached_vectors(self.processor), self.barred)
            cache_questions(offer.processor, questions)
            collate = partial(self._batch, offer, questions.regions)
            loader = _loader(questions, batches, collate, self.model.device)
            for inputs, batch in zip(progress(loader, "Answering", "batches", leave=False), batches, strict=True):
                offered = [choices[row] for row in batch]
                results += zip(batch, reduce(offer, _run(offer, inputs, offered), offered), strict=True)
        by_row = dict(gathered(results))
        return [by_row[row] for row in range(len(questions))]

    def _batch(self, offer: Offer, regions: Mapping, examples: Sequence[Example]) -> dict[str, Tensor]:
        questions = [example["question"] for example in examples]
        choices = [example.get("choices") for example in examples]
        batch = dict(offer.encode(regions_of(examples, regions), questions, choices, dtype=None))
        return batch | text_inputs(self.text_states, batch)


def _loader(questions: Any, batches: list[list[int]], collate: Callable, device: torch.device) -> DataLoader:
    workers = worker_count(device, len(batches), lambda: collate([questions[row] for row in batches[0]]))
    options: dict = {"num_workers": workers, "multiprocessing_context": CONTEXT if workers else None}
    # With no generator of its own, it would draw from a training run's.
    return DataLoader(questions, batch_sampler=batches, collate_fn=collate, generator=torch.Generator(), **options)


def _run(offer: Offer, batch: dict[str, Tensor], choices: Choices) -> Output:
    """A batch that does not fit in memory is run in halves."""
    try:
        return offer.run(batch, choices, output_attentions=False, output_hidden_states=False)
    except (MemoryError, RuntimeError) as error:
        if len(choices) == 1 or not is_out_of_memory(error):
            raise
    images = batch.pop("image_index", slice(None))
    rows = {name: value[images] if name in IMAGE_INPUTS else value for name, value in batch.items()}
    middle = len(choices) // 2
    halves = (slice(middle), slice(middle, None))
    first, second = (_run(offer, {name: one[half] for name, one in rows.items()}, choices[half]) for half in halves)
    return {name: torch.cat([first[name], second[name]]) for name in first}


def check_fit(model: VQAForAnswering, processor: MCANProcessor, questions: Questions) -> None:
    """Refuse, before any answering, regions that the model was not made for and questions that are too long."""
    regions = questions.first_regions()
    processor.check_source(regions.encoder)
    if isinstance(regions, Regions) and (width := regions.features.shape[1]) != model.config.visual_feat_dim:
        raise InputError(
            f"The model takes regions of width {model.config.visual_feat_dim}, and these are {width} wide."
        )
    check_lengths(processor, questions.columns["question"])


def check_lengths(processor: MCANProcessor, questions: Iterable[str]) -> None:
    # Tokenising everything would slow a large run's start, and no token is shorter than a byte.
    shortest = processor.max_question_length - processor.tokenizer.num_special_tokens_to_add() - 1
    long = list(dict.fromkeys(text for text in questions if len(text.encode(errors="replace")) > shortest))
    if long:
        processor.token_ids(long[:MOST_CHECKED] if processor.cuts_questions else long)
