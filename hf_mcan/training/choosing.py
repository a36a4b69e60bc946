"""From the flags and the data to a run's preset, recipe and frozen parts."""

from collections.abc import Sequence
from dataclasses import InitVar, dataclass, replace
from typing import Any, Self

import torch

from ..features.joining import QuestionReader
from ..features.opening import encoder_settings_of
from ..models.modeling_vqa import VQAForAnswering
from ..processing.encoder import DEFAULT_ENCODER, ImageEncoder, differ
from ..processing.grounder import Grounder
from ..processing.processor import MCANProcessor
from ..questions.answer_list import is_open_ended
from ..questions.overview import counts_of
from ..questions.taught import teacher_of
from ..saving.fingerprints import Fingerprints
from ..saving.history import History, public_names, weights_digest
from ..saving.loading import load_model
from ..support.errors import InputError, check_choice
from ..support.files import StrPath
from ..support.runtime import logger
from .estimate import duration, encoding_seconds, fitting_seconds
from .families import family_of
from .holdout import fit_count
from .presets import DEFAULT_PRESET, FAST, PRESETS
from .recipe import NO_ENCODER, Recipe
from .recipes import LARGE_DATA_QUESTIONS, SMALL_DATA, are_foreign, choose_recipe, gentler
from .settings import fine_tuning_recipe, fitting_recipe, resumed_recipe


@dataclass
class Parent:
    """The saved model that a run fine-tunes."""

    model: VQAForAnswering
    processor: MCANProcessor
    fingerprints: Fingerprints
    lineage: list[dict[str, Any]]  # its ancestors, and then itself
    question_encoder: str | None
    teachers: dict[str, int]

    @classmethod
    def load(cls, source: StrPath) -> Self:
        model, processor = load_model(source)
        history, fingerprints = History.of(model, source), Fingerprints.load(source)
        itself: dict[str, Any] = {"name": public_names(source)[0], "weights": weights_digest(model)}
        if history is None:
            return cls(model, processor, replace(fingerprints, is_complete=False), [itself], None, {})
        itself |= {"data": history.data, "questions": history.questions}
        return cls(
            model, processor, fingerprints, [*history.ancestors, itself], history.question_encoder, history.teachers
        )


def default_preset(examples: Any, has_own_parts: bool) -> tuple[str, str]:
    """The preset, and why."""
    labellers = examples["labelled_by"][:] if "labelled_by" in examples.column_names else []
    taught = sum(teacher_of(one) is not None for one in labellers)
    reasons = {
        "the encoders, the features or the recipe were named": has_own_parts,
        "the data is large": len(examples) >= LARGE_DATA_QUESTIONS,
        "BLIP-VQA reads English alone": are_foreign(texts := examples["question"][:]),
        "a teacher has answered the same few questions for many pictures": taught > 100 * len(set(texts)),
    }
    return next(((FAST, f", since {why}") for why, holds in reasons.items() if holds), (DEFAULT_PRESET, ""))


@dataclass
class Wishes:
    """What the user asked for, which becomes a recipe once the data is known."""

    examples: InitVar[Any]
    reader: QuestionReader
    earlier_plan: dict[str, Any]
    parent: Parent | None
    recipe: str | None
    model: str | None
    named_preset: str | None
    named_encoder: StrPath | None
    glove: StrPath | None
    changes: dict[str, Any]

    def __post_init__(self, examples: Any) -> None:
        self.has_features = self.reader.features is not None
        self.texts, self.counts, answers = examples["question"][:], counts_of(examples), examples["answer"][:]
        choices = examples["choices"][:] if self.counts["multiple_choice"] else [None] * len(answers)
        self.is_open_ended = is_open_ended(answers, choices)
        named = (self.parent, self.named_encoder, self.changes.get("text_encoder"), self.has_features)
        self.preset, self.why = default_preset(examples, any(named) or self.recipe not in (None, SMALL_DATA))
        if self.named_preset or self.earlier_plan:
            self.preset, self.why = self.named_preset or self.earlier_plan.get("preset", FAST), ""
        check_choice(self.preset, PRESETS, "preset")

    def recipe_for(self, texts: Sequence[str], images: int, encoder: ImageEncoder | None, has_grid: bool) -> Recipe:
        if parent := self.parent:
            base = choose_recipe(self.recipe, self.model or family_of(parent.model), texts, images, self.preset)
            chosen = fine_tuning_recipe(base, self.changes, parent.model, parent.processor)
        else:
            base, preset = choose_recipe(self.recipe, self.model, texts, images, self.preset), PRESETS[self.preset]
            base = replace(base, grounder=preset.grounder, grounder_size=preset.grounder_size)
            base.half_encoders = self.named_encoder is None and not self.has_features
            if base.name == SMALL_DATA and 2 * self.counts["multiple_choice"] > self.counts["questions"]:
                base.config = base.config | {"loss": "ce"}
            if base.name == SMALL_DATA and self.is_open_ended and base.grounder != NO_ENCODER:
                base = gentler(base, len(texts))
            has_tower = bool(encoder and encoder.has_text_tower)
            chosen = fitting_recipe(base, self.changes, has_tower, bool(self.glove), has_grid)
        return resumed_recipe(chosen, self.changes, self.earlier_plan)

    def announce(
        self, encoder: ImageEncoder | None, has_eval: bool, device: torch.device
    ) -> tuple[Recipe, ImageEncoder | None, Grounder | None]:
        """The likely recipe and its frozen parts. A bad setting is refused here, before anything is encoded."""
        pictures, questions = self.counts["pictures"], self.counts["questions"]
        recipe = self.recipe_for(self.texts, pictures, encoder, has_grid=False)
        encoder, grounder = self._frozen_parts(recipe, encoder, device)
        seconds = fitting_seconds(recipe, questions, fit_count(recipe, questions, has_eval), device)
        times = f"Training takes {duration(seconds)}"
        if not self.has_features:
            seconds = encoding_seconds(encoder, grounder, pictures, questions)
            times += f". Encoding, if nothing is cached, takes {duration(seconds)}"
        chosen = "Fine-tuning" if self.parent else f"Preset {self.preset}{self.why}: {PRESETS[self.preset].summary}"
        logger.info(f"{chosen}.\n{times}.")
        return recipe, encoder, grounder

    def _frozen_parts(
        self, recipe: Recipe, encoder: ImageEncoder | None, device: torch.device
    ) -> tuple[ImageEncoder | None, Grounder | None]:
        if self.parent:
            return self.parent.processor.to(device).encoder, self.parent.processor.grounder
        if encoder is None or self.has_features:
            if recipe.tuned_blocks or recipe.grounder != NO_ENCODER:
                raise InputError("tuned_blocks and a grounder need the pictures themselves. Leave out --features.")
            return encoder and encoder.to(device), None
        encoder = encoder.with_tuned_blocks(recipe.tuned_blocks).in_half(recipe.half_encoders).to(device)
        if recipe.grounder == NO_ENCODER:
            return encoder, None
        grounder = Grounder.from_name(recipe.grounder, image_size=recipe.grounder_size)
        return encoder, grounder.in_half(recipe.half_encoders).to(device)


def choose_encoder(
    reader: QuestionReader, name: StrPath | None, grid: int | None, size: int | None
) -> ImageEncoder | None:
    """The encoder that the model will carry. For ready-made features, the one that made them, if that is known."""
    if reader.features is None:
        return ImageEncoder.from_name(str(name or DEFAULT_ENCODER), grid, size)
    maker = ImageEncoder(**settings) if (settings := encoder_settings_of(reader.features)) else None
    if name is None and grid is None and size is None:
        return maker
    if maker is None:
        raise InputError("The features come from feature files, so --encoder, --grid and --image-size do not apply.")
    asked = ImageEncoder.from_name(str(name or maker.name), grid or maker.grid, size or maker.image_size)
    if differ(asked.identity, maker.identity):
        raise InputError(f"The features come from {maker.identity}, not from {asked.identity}.")
    return asked.in_half(maker.half)
