"""Examples joined to their regions, and checked before any work starts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from hashlib import sha256
from pathlib import Path
from typing import Any, Self, TypedDict

import numpy as np

from ..processing.encoder import ImageEncoder
from ..processing.regions import Regions
from ..questions.examples import load_examples
from ..questions.image_files import IMAGE_SUFFIXES, coco_id, file_id
from ..support.errors import InputError
from ..support.files import Paths
from ..support.runtime import agreed, progress
from .cache import cache_for, digest_of, file_digest
from .encoding import encode_into, report_problems, unreadable
from .feature_files import collision
from .opening import load_regions, stores_in


class DataOptions(TypedDict, total=False):
    """The keywords of every function that reads DATA. See `load_examples` and `load_regions`."""

    images: Paths
    features: Paths | Mapping[str, Any]
    annotations: Paths
    columns: Mapping[str, str] | None
    split: str | None
    feature_width: int | None
    skip_missing: bool


@dataclass
class Questions:
    """Columns of examples, whose `image_id` is now a key of `regions`. It is a data set for `Trainer`."""

    columns: dict[str, list]
    regions: Mapping[str, Regions]

    def __len__(self) -> int:
        return len(self.columns["question"])

    def __getitem__(self, row: int) -> dict[str, Any]:
        return {name: cells[row] for name, cells in self.columns.items()}

    def select(self, rows: Sequence[int]) -> Self:
        part = replace(self, columns={name: [cells[row] for row in rows] for name, cells in self.columns.items()})
        if "fingerprints" in vars(self):  # they take seconds on large data
            part.fingerprints = self.fingerprints[list(rows)]
        return part

    def with_images(self, keys: list[str]) -> Self:
        return replace(self, columns=self.columns | {"image_id": keys})

    def first_regions(self) -> Regions:
        return self.regions[self.columns["image_id"][0]]

    @cached_property
    def fingerprints(self) -> np.ndarray:
        """A 64-bit hash of each question with its image. A store knows which image file a key came from."""
        digests = {key: entry.digest for store in stores_in(self.regions) for key, entry in store.entries.items()}
        pairs = zip(self.columns["image_id"], self.columns["question"], strict=True)
        hashes = [sha256(f"{digests.get(key) or key}\n{question}".encode()).digest()[:8] for key, question in pairs]
        return np.frombuffer(b"".join(hashes), ">u8").astype(np.uint64)


class QuestionReader:
    """Reads DATA with one set of data options. The feature files are opened once, whatever is read."""

    def __init__(self, options: DataOptions, width: int | None = None) -> None:
        if unknown := options.keys() - DataOptions.__annotations__.keys():
            raise TypeError(f"Unexpected keyword argument {min(unknown)!r}.")
        self.options = options
        self.skip_missing = options.get("skip_missing", False)
        self.features: Mapping[str, Regions] | None = None
        if isinstance(features := options.get("features"), Mapping):
            plain = {str(key): Regions(one) for key, one in features.items()} if _holds_arrays(features) else None
            self.features = plain or features
        elif features:
            width = options.get("feature_width") or width
            self.features = load_regions(features, width=width, skip_broken=self.skip_missing)

    def examples(self, data: Any, split: str | None, group_by: str | None = None) -> Any:
        columns = dict(self.options.get("columns") or {}) | ({"group": group_by} if group_by else {})
        images, annotations = self.options.get("images"), self.options.get("annotations")
        return load_examples(data, images=images, annotations=annotations, columns=columns, split=split)

    def join(self, examples: Any, encoder: ImageEncoder | None) -> Questions:
        """Find or encode every example's regions."""
        columns = _text_columns(examples)
        if self.features is not None:
            keys, problems = match_features(columns, self.features)
            regions, pending = self.features, {}
        elif encoder is None:
            raise InputError("This model was trained on ready-made regions and has no image encoder. Pass --features.")
        else:
            regions = store = cache_for(encoder.identity)
            keys, sources, problems = _hash_images(examples, columns)
            pending = {key: sources[key] for key in agreed([key for key in sources if key not in store])}
            problems |= unreadable(pending)

        usable = [row for row, key in enumerate(keys) if key not in problems]
        outcome = f"{len(keys) - len(usable):,} questions about {len(problems):,} images"
        report_problems(list(problems.values()), self.skip_missing, outcome)
        if not usable:
            raise InputError("No question has a usable image.")
        if encoder is not None and self.features is None:
            pending = {key: source for key, source in pending.items() if key not in problems}
            encode_into(store, encoder, pending, {key: key for key in pending})
        questions = Questions(columns | {"image_id": keys, "row": list(range(len(keys)))}, regions)
        return questions.select(usable) if problems else questions


def _holds_arrays(features: Mapping) -> bool:
    return isinstance(features, dict) and not isinstance(next(iter(features.values()), None), Regions)


def _text_columns(examples: Any) -> dict[str, list]:
    """Python lists, in which equal texts are one object: most of VQA v2's 6.5 million answers are repeats."""
    names = [name for name in examples.column_names if getattr(examples.features[name], "dtype", None) == "string"]
    columns: dict[str, list] = {name: [] for name in (*names, "answers")}
    seen: dict[Any, Any] = {}
    for batch in examples.select_columns(list(columns)).with_format("arrow").iter(20_000):
        for name in names:
            columns[name] += [seen.setdefault(cell, cell) for cell in batch[name].to_pylist()]
        lists = batch["answers"].combine_chunks()
        coded = lists.flatten().dictionary_encode()
        texts = np.array([seen.setdefault(text, text) for text in coded.dictionary.to_pylist()], object)
        flat, ends = texts[coded.indices.to_numpy()].tolist(), lists.value_lengths().to_numpy().cumsum().tolist()
        columns["answers"] += [tuple(flat[start:end]) for start, end in zip([0, *ends], ends, strict=False)]
    return columns


def match_features(columns: dict[str, list], features: Mapping[str, Regions]) -> tuple[list[str], dict[str, str]]:
    """Each example's key in `features`, and a problem for each key that is not there."""
    nothing = [None] * len(columns["question"])
    pairs = list(zip(columns.get("image_id", nothing), columns.get("image", nothing), strict=True))
    keys, problems = {}, {}
    owners: dict[str, str] = {}
    for image_id, path in dict.fromkeys(pairs):
        if not (image_id or path):
            raise InputError("Embedded images have no names to match to --features. Add an image_id column.")
        names = [image_id] if image_id in features else _names_for(image_id, path)
        key = keys[image_id, path] = next((name for name in names if name in features), names[0])
        if key not in features:
            problems[key] = f"{key}: no features"
        elif image_id is None and owners.setdefault(key, path) != path:
            raise collision(key, owners[key], path)
    return [keys[pair] for pair in pairs], problems


def _names_for(image_id: str | None, path: str | None) -> list[str]:
    """What a feature file for this image may be called: `cat.npz` or `cat.jpg.npz`."""
    names = [coco_id(image_id)] if image_id else []
    for name in filter(None, (image_id, path)):
        is_image = Path(name).suffix.lower() in IMAGE_SUFFIXES
        names += [file_id(name), Path(name).name] if is_image else [Path(name).name, f"{name}.jpg", f"{name}.png"]
    return names


def _hash_images(examples: Any, columns: dict[str, list]) -> tuple[list[str], dict[str, Any], dict[str, str]]:
    """Key each image by its content, so that a changed file is never served its old features."""
    if "image" not in examples.column_names:
        raise InputError("The data has image ids and no paths. Say where they are, with --images or --features.")
    cells = columns.get("image") or undecoded_images(examples)
    keys: list[str] = []
    sources: dict[str, Any] = {}
    problems = {}
    by_path: dict[str, str] = {}
    for row, cell in enumerate(progress(cells, "Hashing", "questions")):
        cell = cell["image"] or {} if isinstance(cell, dict) else {"path": cell}
        path = cell.get("path") or f"The image of row {row + 1}"
        if cell.get("bytes"):
            keys.append(digest_of(cell["bytes"]))
            sources.setdefault(keys[-1], partial(lambda row: cells[row]["image"], row))
            continue
        if path not in by_path:
            try:
                by_path[path] = file_digest(path)
                sources[by_path[path]] = path
            except OSError as error:
                by_path[path], problems[path] = path, f"{path}: {error.strerror}"
        keys.append(by_path[path])
    return keys, sources, problems


def undecoded_images(examples: Any) -> Any:
    from datasets import Image

    return examples.select_columns(["image"]).cast_column("image", Image(decode=False))
