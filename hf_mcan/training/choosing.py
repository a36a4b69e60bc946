"""From the options and the data to a run's recipe, once, and to its frozen parts."""

from dataclasses import replace
from typing import Any

import torch

from ..features.opening import encoder_settings_of
from ..models.answer_text import NEED_TEXT_TOWER
from ..processing.encoder import DEFAULT_ENCODER, ImageEncoder, differ
from ..processing.grounder import Grounder
from ..questions.overview import counts_of
from ..questions.taught import teacher_of
from ..support.errors import InputError, check_choice
from ..support.runtime import logger
from .families import family_of
from .options import Options, hub_options, settings_of
from .parent import Parent
from .recipe import NO_ENCODER, Recipe
from .recipes import DEFAULT_PRESET, ENGLISH_ENCODER, FAST, PRESETS, SMALL_DATA, are_foreign, choose_recipe
from .settings import fine_tuning_recipe, fitting_recipe, resumed_recipe, with_settings


def has_own_encoder(options: Options) -> bool:
    return str(options.get("encoder") or DEFAULT_ENCODER) != str(DEFAULT_ENCODER)


def choose_preset(options: Options, examples: Any, has_features: bool, plan: dict) -> str:
    if preset := options.get("preset") or plan.get("preset"):
        check_choice(preset, PRESETS, "preset")
        return preset
    if options.get("recipe") not in (None, SMALL_DATA):
        return FAST
    labellers = examples["labelled_by"][:] if "labelled_by" in examples.column_names else []
    taught, texts = sum(teacher_of(one) is not None for one in labellers), examples["question"][:]
    has_own_words = settings_of(options).get("text_encoder", ENGLISH_ENCODER) != ENGLISH_ENCODER
    reasons = {
        "another encoder was named": has_own_encoder(options) or has_own_words,
        "the features are ready-made": has_features,
        "BLIP-VQA reads English alone": are_foreign(texts),
        "a teacher has answered the same few questions for many pictures": taught > 100 * len(set(texts)),
    }
    why = next((reason for reason, holds in reasons.items() if holds), None)
    logger.info(f"Preset {FAST}, since {why}." if why else f"Preset {DEFAULT_PRESET}.")
    return FAST if why else DEFAULT_PRESET


def shared_tower(options: Options, preset: str, plan: dict) -> tuple[str, int] | None:
    """The grounder's name and size, unless the options ask for something that its tower cannot give."""
    settings, fields = settings_of(options), ("shared_tower", "grounder_size", "tuned_blocks")
    earlier = {name: plan.get(name, getattr(Recipe, name)) for name in fields if plan}
    asked = {name: settings[name] for name in (*fields, "grounder") if name in settings}
    recipe = with_settings(Recipe(), PRESETS[preset] | earlier | asked)
    needs_own = [options.get("encoder"), options.get("image_size"), *map(settings.get, NEED_TEXT_TOWER)]
    is_shared = recipe.shared_tower and recipe.grounder != NO_ENCODER and not (recipe.tuned_blocks or any(needs_own))
    return (recipe.grounder, recipe.grounder_size) if is_shared else None


def resolve(
    options: Options,
    preset: str,
    examples: Any,
    encoder: ImageEncoder | None,
    features: Any,
    parent: Parent | None,
    plan: dict,
) -> Recipe:
    """A bad setting is refused here, before anything is encoded. `plan` is that of a run to go on with."""
    check_choice(options.get("preset") or FAST, PRESETS, "preset")
    texts, counts, settings = examples["question"][:], counts_of(examples), settings_of(options)
    family = options.get("model") or (family_of(parent.model) if parent else None)
    recipe = choose_recipe(options.get("recipe") or plan.get("name") or None, family, texts, counts["pictures"])
    if parent:
        recipe = fine_tuning_recipe(parent.sized(recipe, settings, len(texts)), settings, parent)
    else:
        recipe = replace(recipe, **PRESETS[preset], preset=preset)
        if encoder and features is None:
            recipe = replace(recipe, half_encoders=encoder.half, int8_encoders=encoder.int8)
        if recipe.name == SMALL_DATA and 2 * counts["multiple_choice"] > counts["questions"]:
            recipe = replace(recipe, config=recipe.config | {"loss": "ce"})
        grid = encoder.grid if encoder else next((getattr(one, "grid", None) for one in features.values()), None)
        has_tower = bool(encoder and encoder.has_text_tower)
        recipe = fitting_recipe(recipe, settings, has_tower, bool(options.get("glove")), bool(grid))
    recipe = resumed_recipe(recipe, settings, plan)
    if features is not None and not parent and (recipe.tuned_blocks or recipe.grounder != NO_ENCODER):
        raise InputError("tuned_blocks and a grounder need the pictures themselves. Leave out --features.")
    return recipe


def choose_encoder(
    options: Options, features: Any, parent: Parent | None, device: torch.device, tower: tuple[str, int] | None = None
) -> ImageEncoder | None:
    """The encoder that the model will carry. For ready-made features, the one that made them, if that is known."""
    name, grid, size, hub = options.get("encoder"), options.get("grid"), options.get("image_size"), hub_options(options)
    if parent:
        if any(options.get(one) is not None for one in ("encoder", "grid", "image_size", "text_encoder", "glove")):
            raise InputError(f"With --from, the encoders are those of {options['from_model']}. Leave out their flags.")
        return parent.processor.encoder
    if features is None:
        name, size = tower or (name or DEFAULT_ENCODER, size)
        encoder = ImageEncoder.from_name(name, grid, size, **hub).to(device)
        return encoder if has_own_encoder(options) else encoder.at_its_quickest()
    maker = ImageEncoder(**settings, _hub=hub) if (settings := encoder_settings_of(features)) else None
    if name is None and grid is None and size is None:
        return maker
    if maker is None:
        raise InputError("The features come from feature files, so --encoder, --grid and --image-size do not apply.")
    asked = ImageEncoder.from_name(name or maker.name, grid or maker.grid, size or maker.image_size, **hub)
    if differ(asked.identity, maker.identity):
        raise InputError(f"The features come from {maker.identity}, not from {asked.identity}.")
    return asked.in_half(maker.half, maker.int8)


def choose_grounder(options: Options, recipe: Recipe) -> Grounder | None:
    if recipe.grounder == NO_ENCODER:
        return None
    grounder = Grounder.from_name(recipe.grounder, image_size=recipe.grounder_size, **hub_options(options))
    return grounder.in_half(recipe.half_encoders, recipe.int8_encoders)
