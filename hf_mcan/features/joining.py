"""Examples joined to their pictures' regions or pixels, and checked before any work starts."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple, Self, TypedDict

import numpy as np

from ..processing.encoder import ImageEncoder
from ..processing.question_encoder import QuestionEncoder
from ..processing.regions import Regions
from ..questions.examples import Data, load_examples
from ..questions.overview import what_was_read
from ..questions.references import References
from ..questions.splits import FOR_TRAINING, FOR_TUNING, has_answers, labelled, rows_for, rows_of_split
from ..questions.tabulating import ROLES
from ..questions.teacher_labels import teacher_of
from ..support.errors import InputError
from ..support.files import Paths
from ..support.outputs import paths_among
from ..support.runtime import agreed, logger
from .cache import cache_for, content_of, hashes_of
from .copies import copy_groups
from .encoding import (
    Source,
    UncachedRegions,
    cache_thumbnails,
    encode_into,
    hash_images,
    report_problems,
    unreadable_features,
)
from .matching import match_features, picture_stores
from .opening import load_regions, stores_in
from .question_states import Asked, encode_with_questions
from .store import HEADER, FeatureStore, Origin

if TYPE_CHECKING:
    from datasets import Dataset

NO_ENCODER = "This model was trained on ready-made regions and has no image encoder. Pass --features."
NO_PATHS = "The data has image ids and no paths. Say where they are, with --images or --features."


class DataOptions(TypedDict, total=False):
    """The keywords of every function that reads DATA. See `load_examples` and `load_regions`."""

    images: Paths
    features: Paths | Mapping[str, Any]
    annotations: Paths
    columns: Mapping[str, str] | None
    split: str | None
    feature_width: int | None
    skip_missing: bool
    layout: str | None
    choice_key: str | None
    encoding: str | None


class ExamplesRead(NamedTuple):
    """DATA that has been read already, with any rows to score on and what it was read from."""

    examples: "Dataset"
    scored: "Dataset | None"
    sources: Data


@dataclass
class Questions:
    """Columns of examples, whose `image_id` is now a key of `regions`. It is a data set for `Trainer`."""

    columns: dict[str, list]
    regions: Mapping[str, Any]
    sources: Mapping[str, Source] = field(default_factory=dict)  # the pictures themselves, for a question encoder

    def __len__(self) -> int:
        return len(self.columns["question"])

    def __getitem__(self, row: int) -> MappingProxyType[str, Any]:
        """Not a dict, from which `Trainer` would remove every column that `forward` does not take."""
        return MappingProxyType({name: cells[row] for name, cells in self.columns.items()})

    def select(self, rows: Sequence[int]) -> Self:
        part = replace(self, columns={name: [cells[row] for row in rows] for name, cells in self.columns.items()})
        for name in vars(self).keys() & {"pictures", "fingerprints", "text_hashes"}:  # they take seconds on large data
            setattr(part, name, getattr(self, name)[list(rows)])
        return part

    @property
    def choices(self) -> list[list[str] | None]:
        return self.columns.get("choices") or [None] * len(self)

    @property
    def asked(self) -> Asked:
        return zip(self.columns["image_id"], self.columns["question"], strict=True)

    @property
    def teachers(self) -> list[str | None]:
        """The model that gave each answer, or None for a person."""
        return list(map(teacher_of, self.columns.get("labelled_by") or [None] * len(self)))

    @property
    def is_taught(self) -> np.ndarray:
        return np.array([one is not None for one in self.teachers])

    def with_images(self, keys: list[str]) -> Self:
        return replace(self, columns=self.columns | {"image_id": keys})

    def first_regions(self) -> Any:
        return self.regions[self.columns["image_id"][0]]

    def contents(self) -> list[str]:
        """What each question's picture is known by. A store knows which bytes a key came from."""
        keys = set(self.columns["image_id"])
        digests = {key: store.entries[key].digest for store in stores_in(self.regions) for key in keys if key in store}
        return [content_of(digests.get(key) or key) for key in self.columns["image_id"]]

    @cached_property
    def pictures(self) -> np.ndarray:
        """A 64-bit hash of each question's picture."""
        contents = self.contents()
        distinct = list(set(contents))
        hashes = dict(zip(distinct, hashes_of(distinct).tolist(), strict=True))
        return np.array([hashes[one] for one in contents], np.uint64)

    def groups(self) -> list[int]:
        """A number for each question. A picture's near copies share one, and so do the rows of a `group`."""
        labels = [group.casefold() if group else row for row, group in enumerate(self.columns.get("group", []))]
        return copy_groups(self.pictures, labels).tolist()

    @cached_property
    def fingerprints(self) -> np.ndarray:
        """A hash of each question, to the letter, with its picture."""
        return hashes_of(map("\n".join, zip(self.contents(), self.columns["question"], strict=True)))

    @cached_property
    def text_hashes(self) -> np.ndarray:
        """As `fingerprints`, but blind to letter case, spacing and punctuation."""
        words = (
            re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", one).casefold()) for one in self.columns["question"]
        )
        return hashes_of(words) ^ self.pictures


def inputs_of(options: DataOptions, *data: object) -> list[Path]:
    """What no output may overwrite. A folder of feature files may hold other things too."""
    features = [one for one in paths_among(options.get("features")) if one.is_file() or (one / HEADER).exists()]
    return paths_among(*data, options.get("annotations")) + features


class QuestionReader:
    """Reads DATA with one set of data options. The feature files are opened once, whatever is read."""

    def __init__(self, options: DataOptions, width: int | None = None) -> None:
        unknown = options.keys() - DataOptions.__annotations__.keys()
        if unknown:
            raise TypeError(f"Unexpected keyword argument {min(unknown)!r}.")
        self.options = options
        self.skip_missing = options.get("skip_missing", False)
        self.features: Mapping[str, Regions] | None = None
        features = options.get("features")
        if isinstance(features, dict):
            self.features = {
                str(key): one if isinstance(one, Regions) else Regions(one) for key, one in features.items()
            }
        elif isinstance(features, Mapping):
            self.features = features
        elif features:
            width = options.get("feature_width") or width
            self.features = load_regions(features, width=width, skip_broken=self.skip_missing)

    def reading_options(self, group_by: str | None = None) -> dict[str, Any]:
        columns = dict(self.options.get("columns") or {}) | ({"group": group_by} if group_by else {})
        names = ("images", "annotations", "layout", "choice_key", "encoding")
        shared = {name: self.options.get(name) for name in names}
        return shared | {"columns": columns}

    def examples(
        self, data: Data, split: str | None, group_by: str | None = None, with_rows: bool = False
    ) -> "Dataset":
        examples = load_examples(data, split=split, with_rows=with_rows, **self.reading_options(group_by))
        logger.info(what_was_read(examples))
        return examples

    def training_examples(
        self,
        data: Data,
        eval: Data | None,
        eval_split: str | None,
        group_by: str | None = None,
        purpose: tuple = FOR_TUNING,
    ) -> ExamplesRead:
        """Without `eval`, the rows to score on are `data`'s `eval_split` or else its validation rows, if it has any."""
        if isinstance(data, ExamplesRead):
            return data
        split = self.options.get("split")
        examples = self.examples(data, split, group_by)
        training = labelled(examples) if split else rows_for(FOR_TRAINING, examples, eval_split)
        if eval_split:
            scored = labelled(self.examples(data if eval is None else eval, eval_split))
        elif eval is not None:
            scored = rows_for(purpose, self.examples(eval, None))
        else:
            has_own = has_answers(examples, "validation") and not has_answers(training, "validation")
            scored = labelled(rows_of_split(examples, "validation", data)) if has_own else None
        return ExamplesRead(training, scored, data)

    def join(
        self, examples: "Dataset", encoder: ImageEncoder | None, reader: QuestionEncoder | None = None
    ) -> Questions:
        """Find or encode every example's regions. A `reader` with the encoder's tower reads the questions too."""
        columns = _text_columns(examples)
        sources: dict[str, Source] = {}
        if self.features is not None:
            keys, problems = self._match(examples, columns, self.features)
            usable = self._usable(keys, problems)
            regions = self.features
        elif encoder is None:
            raise InputError(NO_ENCODER)
        else:
            if "image" not in examples.column_names:
                raise InputError(NO_PATHS)
            keys, sources, problems = hash_images(examples, columns.get("image"))
            problems |= cache_thumbnails(sources)
            usable = self._usable(keys, problems)
            asked = zip(keys, columns["question"], strict=True)
            readable = {key: source for key, source in sources.items() if key not in problems}
            regions = encoded(encoder, reader, asked, readable)
        questions = Questions(columns | {"image_id": keys, "row": list(range(len(keys)))}, regions, sources)
        return questions.select(usable) if len(usable) < len(keys) else questions

    def _match(
        self, examples: "Dataset", columns: dict[str, list], features: Mapping
    ) -> tuple[list[str], dict[str, str]]:
        digests = nothing = [None] * len(examples)
        if picture_stores(features) and "image" in examples.column_names:
            hashed, at_hand, _ = hash_images(examples, columns.get("image"))
            cache_thumbnails(at_hand)
            digests = [key if key in at_hand else None for key in hashed]  # type: ignore[misc]
        pictures = zip(columns.get("image_id", nothing), columns.get("image", nothing), digests, strict=True)
        keys, problems = match_features(list(pictures), features)
        if self.skip_missing:  # reading them all takes as long as an epoch, so it is done only when it can help
            problems |= unreadable_features(features, [key for key in dict.fromkeys(keys) if key not in problems])
        return keys, problems

    def _usable(self, keys: list[str], problems: dict[str, str]) -> list[int]:
        usable = [row for row, key in enumerate(keys) if key not in problems]
        outcome = f"{len(keys) - len(usable):,} questions about {len(problems):,} images"
        report_problems(list(problems.values()), self.skip_missing, outcome)
        if not usable:
            raise InputError("No question has a usable image.")
        return usable


def encoded(encoder: ImageEncoder, reader: QuestionEncoder | None, asked: Asked, sources: dict) -> Mapping[str, Any]:
    if not encoder.is_worth_caching:
        return UncachedRegions(encoder, sources)
    store = cache_for(encoder.identity, FeatureStore, encoder)
    pending = {key: sources[key] for key in agreed([key for key in sources if key not in store])}
    if reader and reader.has_tower_of(encoder):
        encode_with_questions(store, encoder, reader, asked, pending)
    else:
        encode_into(store, encoder, pending, Origin)
    return store


def _text_columns(examples: "Dataset") -> dict[str, list]:
    """Python lists, in which equal texts are one object: most of VQA v2's 6.5 million answers are repeats."""
    names = [name for name in ROLES if getattr(examples.features.get(name), "dtype", None) == "string"]
    columns: dict[str, list] = {name: [] for name in (*names, "answers")}
    scored = {"answer_scores"} & set(examples.column_names)
    seen: dict[str, str] = {}
    for batch in examples.select_columns([*columns, *scored]).with_format("arrow").iter(20_000):
        for name in names:
            columns[name] += [seen.setdefault(cell, cell) for cell in batch[name].to_pylist()]
        lists = batch["answers"].combine_chunks()
        coded = lists.flatten().dictionary_encode()
        texts = np.array([seen.setdefault(text, text) for text in coded.dictionary.to_pylist()], object)
        flat = texts[coded.indices.to_numpy()].tolist()
        ends = lists.value_lengths().to_numpy().cumsum().tolist()
        scores = batch["answer_scores"].to_pylist() if scored else [None] * len(ends)
        spans = zip([0, *ends], ends, scores, strict=False)
        columns["answers"] += [References.of(flat[start:end], own) for start, end, own in spans]
    return columns | ({"choices": examples["choices"][:]} if "choices" in examples.column_names else {})


class Fold(NamedTuple):
    training: Questions
    validation: Questions | None


def thinned(items: list, most: int) -> list:
    """At most so many, evenly spaced."""
    return items[:: -(-len(items) // most)]
