"""From the options and the data to a run's recipe, once, and to its frozen parts."""

from dataclasses import dataclass, field, replace
from typing import Any

import torch

from ..features.joining import QuestionReader
from ..features.opening import encoder_settings_of
from ..processing.encoder import DEFAULT_ENCODER, ImageEncoder, differ
from ..processing.grounder import Grounder
from ..questions.overview import counts_of
from ..questions.taught import teacher_of
from ..support.errors import InputError, check_choice
from ..support.files import StrPath
from ..support.runtime import logger
from .families import family_of
from .parent import Parent
from .recipe import NO_ENCODER, Recipe
from .recipes import DEFAULT_PRESET, ENGLISH_ENCODER, FAST, PRESETS, SMALL_DATA, are_foreign, choose_recipe
from .settings import fine_tuning_recipe, fitting_recipe, resumed_recipe


@dataclass(frozen=True)
class Options:
    """What the user asked for; see `train`. `settings` has the flags that are fields of the recipe too."""

    recipe: str | None = None
    model: str | None = None
    preset: str | None = None
    encoder: StrPath | None = None
    glove: StrPath | None = None
    settings: dict[str, Any] = field(default_factory=dict)

    @property
    def has_own_encoder(self) -> bool:
        return str(self.encoder or DEFAULT_ENCODER) != str(DEFAULT_ENCODER)


def choose_preset(options: Options, examples: Any, has_features: bool) -> str:
    labellers = examples["labelled_by"][:] if "labelled_by" in examples.column_names else []
    taught, texts = sum(teacher_of(one) is not None for one in labellers), examples["question"][:]
    has_own_words = options.settings.get("text_encoder", ENGLISH_ENCODER) != ENGLISH_ENCODER
    reasons = {
        "another encoder was named": options.has_own_encoder or has_own_words,
        "the features are ready-made": has_features,
        "BLIP-VQA reads English alone": are_foreign(texts),
        "a teacher has answered the same few questions for many pictures": taught > 100 * len(set(texts)),
    }
    if options.preset or options.recipe not in (None, SMALL_DATA):
        return options.preset or FAST
    why = next((reason for reason, holds in reasons.items() if holds), None)
    logger.info(f"Preset {FAST}, since {why}." if why else f"Preset {DEFAULT_PRESET}.")
    return FAST if why else DEFAULT_PRESET


def resolve(
    options: Options,
    examples: Any,
    encoder: ImageEncoder | None,
    features: Any = None,
    parent: Parent | None = None,
    earlier_plan: dict[str, Any] | None = None,
) -> Recipe:
    """A bad setting is refused here, before anything is encoded."""
    check_choice(options.preset or FAST, PRESETS, "preset")
    texts, counts, plan = examples["question"][:], counts_of(examples), earlier_plan or {}
    family = options.model or (family_of(parent.model) if parent else None)
    recipe = choose_recipe(options.recipe or plan.get("name") or None, family, texts, counts["pictures"])
    if parent:
        recipe = fine_tuning_recipe(parent.sized(recipe, options.settings, len(texts)), options.settings, parent)
    else:
        preset = options.preset or plan.get("preset") or choose_preset(options, examples, features is not None)
        is_half = not options.has_own_encoder and features is None
        recipe = replace(recipe, **PRESETS[preset], preset=preset, half_encoders=is_half)
        if recipe.name == SMALL_DATA and 2 * counts["multiple_choice"] > counts["questions"]:
            recipe = replace(recipe, config=recipe.config | {"loss": "ce"})
        grid = encoder.grid if encoder else next((getattr(one, "grid", None) for one in features.values()), None)
        has_tower = bool(encoder and encoder.has_text_tower)
        recipe = fitting_recipe(recipe, options.settings, has_tower, bool(options.glove), bool(grid))
    recipe = resumed_recipe(recipe, options.settings, plan)
    if features is not None and not parent and (recipe.tuned_blocks or recipe.grounder != NO_ENCODER):
        raise InputError("tuned_blocks and a grounder need the pictures themselves. Leave out --features.")
    return recipe


def choose_encoder(
    reader: QuestionReader, name: StrPath | None = None, grid: int | None = None, size: int | None = None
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


def choose_grounder(recipe: Recipe, device: torch.device | str = "cpu") -> Grounder | None:
    if recipe.grounder == NO_ENCODER:
        return None
    return Grounder.from_name(recipe.grounder, image_size=recipe.grounder_size).in_half(recipe.half_encoders).to(device)
