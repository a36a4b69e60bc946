"""Rehearsal: while a model learns new questions, it is held to its own earlier scores on old ones."""

import random
from collections import ChainMap
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ..features.joining import Questions
from ..features.opening import parts_of
from ..features.store import FeatureStore, Origin
from ..processing.regions import Regions
from ..questions.references import References
from ..saving.private import REPLAY, find_private
from ..support.errors import reading
from ..support.files import StrPath, read_json, write_json

QUESTION_BYTES = 2000
NEW_SHARE = 0.2  # of an epoch, at least
MADE_UP, MADE_UP_PICTURES = 1000, 250
OPENINGS = ("what is the", "what color is the", "is there a", "is the", "is this", "how many", "where is the", "which")


def remember(questions: Questions, megabytes: float, private: Path) -> None:
    """Save all the questions of as many pictures as fit."""
    if not megabytes or not isinstance(first := questions.first_regions(), Regions):
        return
    contents, asked = questions.contents(), {}  # type: ignore[var-annotated]
    for row, content in enumerate(contents):
        asked.setdefault(content, []).append(row)
    random.Random(0).shuffle(order := list(asked))
    keys, room, kept = questions.columns["image_id"], megabytes * 1e6, {}
    for content in order:
        regions = questions.regions[keys[asked[content][0]]]
        if (room := room - 2 * regions.features.size - QUESTION_BYTES * len(asked[content])) < 0:
            break
        kept[content] = regions
    if not (rows := sorted(row for content in kept for row in asked[content])):
        return
    store = FeatureStore.create(private / REPLAY / "regions", first.encoder)
    store.add((f"remembered {content}", regions, Origin(content)) for content, regions in kept.items())
    columns = {"question": [questions.columns["question"][row] for row in rows]}
    columns["image_id"] = [f"remembered {contents[row]}" for row in rows]
    write_json(private / REPLAY / "questions.json", {"format_version": 2, "columns": columns}, indent=None)


def remembered(model: StrPath) -> Questions | None:
    if not (folder := find_private(model, REPLAY)) or not (folder / "questions.json").exists():
        return None
    with reading(folder):
        columns = read_json(folder / "questions.json")["columns"]
        return _unanswered(columns["question"], columns["image_id"], FeatureStore(folder / "regions"))


def _unanswered(texts: list[str], keys: list[str], regions: Any) -> Questions:
    return Questions({"question": texts, "image_id": keys, "answers": [References()] * len(texts)}, regions)


def made_up(model: Any, tokenizer: Any, new: Questions) -> Questions:
    """Pseudo-rehearsal (Robins 1995): the new questions and random ones, about the new pictures and random regions."""
    draw, config, first = np.random.default_rng(0), model.config, new.first_regions()
    if config.text_encoder_config is None:  # its word list is what it was asked
        starts = words = sorted(tokenizer.get_vocab().keys() - tokenizer.all_special_tokens)
    else:
        starts = list(OPENINGS)
        words = [one for index, one in enumerate(config.answers) if not model.mix or model.mix.network_weights[index]]
    texts = [" ".join([draw.choice(starts), *draw.choice(words, draw.integers(1, 4))]) + "?" for _ in range(MADE_UP)]
    keys, regions = draw.choice(new.columns["image_id"], MADE_UP).tolist(), {}
    if config.standardize_features and model.model.image_blocks is None:  # it knows what its regions were like
        mean, std = (one.cpu().numpy() for one in (model.model.standardizer.mean, model.model.standardizer.std))
        noise = sum(draw.standard_normal((MADE_UP_PICTURES, rows, len(mean))) for rows in (1, len(first.features)))
        regions = {f"made up {n}": replace(first, features=one) for n, one in enumerate(mean + std * noise / 2**0.5)}
        keys[: MADE_UP // 2] = draw.choice(list(regions), MADE_UP // 2).tolist()
        texts[: MADE_UP // 4] = draw.choice(new.columns["question"], MADE_UP // 4).tolist()
    texts[-MADE_UP // 4 :] = draw.choice(new.columns["question"], MADE_UP // 4).tolist()
    asked = set(zip(new.columns["image_id"], new.columns["question"], strict=True))
    rows = [row for row, pair in enumerate(zip(keys, texts, strict=True)) if pair not in asked]
    return _unanswered(texts, keys, regions).select(rows)


def repeats(old: int, new: int) -> int:
    return max(int(NEW_SHARE / (1 - NEW_SHARE) * old / new), 1)


def joined(new: Questions, old: Questions | None, times: int = 1) -> Questions:
    """The new questions so many `times`, and then the old, which have no answers."""
    if not old:
        return new
    columns = {
        name: cells * times + (old.columns.get(name) or [None] * len(old)) for name, cells in new.columns.items()
    }
    return Questions(columns, ChainMap(*parts_of(new.regions), old.regions), new.sources)  # type: ignore[arg-type]
