"""Some of a model's training data, saved beside it so that corrections need not erase what it has learnt."""

import random
from collections import ChainMap
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from ..answering.answerer import Answerer
from ..evaluation.calibration import MIN_QUESTIONS
from ..evaluation.summary import Outcome, percent
from ..features.grounding import reading_key
from ..features.joining import Questions
from ..features.opening import parts_of
from ..features.store import HEADER, ArrayStore, FeatureStore, Origin
from ..processing.regions import Regions
from ..questions.references import References
from ..saving.private import REPLAY, find_private
from ..support.errors import reading
from ..support.files import StrPath, read_json, write_json
from ..support.runtime import logger
from .recipe import Recipe

KEPT_COLUMNS = ("question", "answer", "answers", "choices", "labelled_by")
QUESTION_BYTES = 2000
KEPT_SCORES = 20
NEW_SHARE = 0.2  # of an epoch, at least
EXAMPLES_SEEN, FEWEST_EPOCHS = 16_000, 3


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
    folder, part = private / REPLAY, questions.select(rows)
    columns = {name: part.columns[name] for name in KEPT_COLUMNS if name in part.columns}
    columns["image_id"] = [f"remembered {contents[row]}" for row in rows]
    columns["answer_scores"] = [getattr(answers, "scores", None) for answers in part.columns["answers"]]
    store = FeatureStore.create(folder / "regions", first.encoder)
    store.add((f"remembered {content}", regions, Origin(content)) for content, regions in kept.items())
    if (readings := part.readings) is not None:
        pairs = zip(columns["image_id"], part.columns["image_id"], columns["question"], strict=True)
        ArrayStore.create(folder / "readings").add(
            (reading_key(new, text), readings[reading_key(old, text)], None) for new, old, text in pairs
        )
    write_json(
        folder / "questions.json", {"format_version": 1, "out_of": len(questions), "columns": columns}, indent=None
    )


@dataclass
class Rehearsal:
    """The remembered questions, less those that the new data answers anew."""

    old: Questions

    @classmethod
    def of(cls, model: StrPath, new: Questions) -> Self | None:
        """None if nothing was saved, or if the new data is no smaller than the old and so no mere correction."""
        if not (folder := find_private(model, REPLAY)) or not (folder / "questions.json").exists():
            logger.warning(f"{model} has no questions to rehearse. To keep what it has learnt, give its old data too.")
            return None
        with reading(folder):
            saved = read_json(folder / "questions.json")
            columns = saved["columns"]
            columns["answers"] = list(map(References.of, columns["answers"], columns.pop("answer_scores")))
            readings = ArrayStore(folder / "readings") if (folder / "readings" / HEADER).exists() else None
            old = Questions(
                columns | {"row": list(range(len(columns["question"])))}, FeatureStore(folder / "regions"), readings
            )
        rows = (~np.isin(old.text_hashes, new.text_hashes)).nonzero()[0].tolist()
        if not rows or len(new) >= saved["out_of"] or (readings is None) != (new.readings is None):
            return None
        logger.info(f"Rehearsing {len(rows):,} of its {saved['out_of']:,} old questions. --set rehearsal=0 does not.")
        return cls(old.select(rows))

    def added_to(self, new: Questions) -> Questions:
        parts = (new, self.old)
        columns = {
            name: [cell for one in parts for cell in one.columns.get(name) or [None] * len(one)]
            for name in (*KEPT_COLUMNS, "image_id", "row")
        }
        readings: Any = None if new.readings is None else ChainMap(new.readings, self.old.readings)  # type: ignore[arg-type]
        return Questions(columns, ChainMap(*parts_of(new.regions), self.old.regions), readings)  # type: ignore[arg-type]

    def as_answered_by(self, answerer: Answerer) -> Self:
        """With the model's own scores in the labels' place, so that these questions only hold it where it is."""
        answers = [
            References.of([one["answer"] for one in best], [one["score"] for one in best])
            for best in answerer.answers(self.old, KEPT_SCORES)
        ]
        return type(self)(replace(self.old, columns=self.old.columns | {"answers": answers}))

    def mixed_into(self, new: Questions) -> Questions:
        repeats = int(NEW_SHARE / (1 - NEW_SHARE) * len(self.old) / len(new))
        return self.added_to(new.select(list(range(len(new))) * max(repeats, 1)))

    def fit_recipe(self, recipe: Recipe, changes: dict[str, Any], new: Questions) -> Recipe:
        """A short run, with no further fits for a verdict that a few corrections could not support."""
        epochs = min(recipe.epochs, max(round(EXAMPLES_SEEN / len(self.mixed_into(new))), FEWEST_EPOCHS))
        wanted: dict[str, Any] = {"epochs": epochs}
        wanted |= {"folds": 1, "question_only": False} if len(new) < MIN_QUESTIONS else {}
        return replace(recipe, **{name: value for name, value in wanted.items() if name not in changes})

    def scores(self, answerer: Answerer, new: Questions) -> dict[str, float]:
        """Both parts are trained on, so these say what was kept and learnt, and nothing of new pictures."""
        parts = {"old": self.old, "new": new}
        return {name: percent(Outcome.of(answerer, part).scores) for name, part in parts.items()}
