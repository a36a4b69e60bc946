"""The one record of a model's past. `training.json` holds it, and every card is written from it.

Both are handed on with the model, so it quotes no question, and names only what is on the Hub.
"""

import hashlib
import json
import re
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Self

from huggingface_hub import try_to_load_from_cache

from ..checkpoints import NAMES
from ..formats.models import weights_as_stored
from ..formats.runs import upgraded_record
from ..models.answer_head import VQAForAnswering
from ..support.errors import reading
from ..support.files import StrPath, read_json

RECORD = "training.json"
FEWEST_FOR_A_HEADLINE = 100  # questions; on fewer, the 95% interval is over 20 points wide
LOCAL_DATA = "local data"
UNNAMED = "an unnamed model"
NAMES_IN_PLAN = ("text_encoder", "grounder", "glove", "from_model")


def weights_digest(model: VQAForAnswering) -> str:
    """Of the weights and the answers that they stand for."""
    digest = hashlib.sha256(json.dumps(sorted(model.config.id2label.items())).encode())
    for name, tensor in sorted(weights_as_stored(model).items()):
        digest.update(name.encode())
        digest.update(tensor.detach().cpu().float().contiguous().numpy().data)
    return digest.hexdigest()[:32]


def public_names(data: object) -> list[str]:
    """For the user's own tables and reports: a Hub id whole, and of a local path only its last part."""
    names = []
    for source in data if isinstance(data, list | tuple) else [data]:
        if not isinstance(source, str | Path):
            names.append("a data set in memory")
        else:
            names.append(Path(source).resolve().name if Path(source).exists() else str(source))
    return list(dict.fromkeys(names))


def is_hub_id(name: str) -> bool:
    return bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+", name)) and not Path(name).exists()


def _named(name: str | None) -> str | None:
    return name if name in (None, "none", *NAMES) or is_hub_id(str(name)) else UNNAMED


def _named_data(names: list[str]) -> list[str]:
    return list(dict.fromkeys(name if is_hub_id(name) else LOCAL_DATA for name in names))


def _named_teacher(name: str) -> str:
    """A server's name for its model may be a path that looks like a Hub id, so only the Hub's cache can tell."""
    with suppress(ValueError):
        return name if isinstance(try_to_load_from_cache(name, "config.json"), str) else UNNAMED
    return UNNAMED


def public_plan(plan: dict[str, Any]) -> dict[str, Any]:
    return plan | {key: _named(plan[key]) for key in NAMES_IN_PLAN if key in plan}


@dataclass
class History:
    """
    Args:
        plan: The recipe, and digests of the data.
        data, questions: The names of the training data, and how many of its questions trained these weights.
        weights: The digest of the saved weights. None in a record that cannot tell.
        scored_weights: The same digest, if `scores` belong to these weights.
        scored_data: The names of the data behind `scores`, or None if that was held out of `data`.
        scores: As `evaluate` gives them, with their overlap with what the scored weights were trained on.
        ancestors: The models that this one was fine-tuned from, oldest first, each with its `name`, `weights` and, if
            they are known, its `data` and `questions`.
        question_encoder: The name of the pretrained text encoder, if it is known.
        history: `Trainer`'s log.
        teachers: How many answers each model labelled, for this run and its ancestors.
        stopped_after: The epochs that the fits were shortened to, if they were.
        tuned_share: The share of the tuned weights in the blend with the start's.
        is_distilled: The model was pretrained on a teacher's scores, and has been given no label.
    """

    plan: dict[str, Any]
    data: list[str]
    questions: int
    parameters: int
    fine_tuned: bool = False
    refitted: bool = False
    weights: str | None = None
    scored_weights: str | None = None
    scored_data: list[str] | None = None
    scores: dict[str, Any] | None = None
    ancestors: list[dict[str, Any]] = field(default_factory=list)
    question_encoder: str | None = None
    device: str | None = None
    precision: str | None = None
    history: list[dict[str, float]] = field(default_factory=list)
    teachers: dict[str, int] = field(default_factory=dict)
    stopped_after: int | None = None
    tuned_share: float | None = None
    is_distilled: bool = False

    def __post_init__(self) -> None:
        self.plan = public_plan(self.plan)
        self.question_encoder = _named(self.question_encoder)
        self.data = _named_data(self.data)
        self.scored_data = self.scored_data and _named_data(self.scored_data)
        self.ancestors = [
            one | {"name": _named(one["name"])} | ({"data": _named_data(one["data"])} if "data" in one else {})
            for one in self.ancestors
        ]
        self.teachers = dict(sum((Counter({_named_teacher(one): n}) for one, n in self.teachers.items()), Counter()))

    @classmethod
    def of(cls, model: VQAForAnswering, folder: StrPath | None) -> Self | None:
        """The record in `folder`, unless the model's weights have changed since."""
        if not folder or not (file := Path(folder, RECORD)).exists():
            return None
        with reading(file):
            record = upgraded_record(read_json(file))
            history = cls(**{one.name: record[one.name] for one in fields(cls) if one.name in record})
        return history if history.weights in (None, weights_digest(model)) else None

    @property
    def scores_own_weights(self) -> bool:
        return self.weights is not None and self.weights == self.scored_weights

    @property
    def has_headline(self) -> bool:
        """Whether the accuracy may stand alone, as it does in the Hub's metadata."""
        if not (self.scores and self.scores_own_weights) or self.scores["accuracy"] is None:
            return False
        return self.scores["questions"] >= FEWEST_FOR_A_HEADLINE and self.scores["on_known_pictures"] == 0
