"""From the options and the data to a run's recipe, once, and to its frozen parts."""

from dataclasses import replace
from typing import Any

import torch

from ..features.opening import encoder_settings_of
from ..models.answer_text import NEED_TEXT_TOWER
from ..processing.encoder import DEFAULT_ENCODER, ImageEncoder, differ
from ..processing.question_encoder import BLIP_VQA, QuestionEncoder, reads_pictures
from ..questions.overview import counts_of
from ..questions.taught import teacher_of
from ..support.errors import InputError, check_choice
from ..support.runtime import logger
from .families import family_of
from .options import Options, hub_options, settings_of
from .parent import Parent
from .recipe import NO_ENCODER, Recipe
from .recipes import DEFAULT_PRESET, FAST, PRESETS, SMALL_DATA, Preset, are_foreign, choose_recipe
from .settings import config_fields, fine_tuning_recipe, fitting_recipe, resumed_recipe

KEEP_THE_START = {"dropout", "feature_noise"}  # the config's fields that do not change what its weights mean


def named_encoder(options: Options, preset: Preset) -> str | None:
    """The image encoder, if the user named one that is not the preset's."""
    name = options.get("encoder")
    return None if name is None or str(name) == preset.question_encoder else str(name)


def named_text_encoder(options: Options, preset: Preset) -> str | None:
    name = settings_of(options).get("text_encoder")
    return None if name == preset.question_encoder else name


def choose_preset(options: Options, examples: Any, has_features: bool, plan: dict) -> str:
    if preset := options.get("preset") or plan.get("preset"):
        check_choice(preset, PRESETS, "preset")
        return preset
    if options.get("recipe") not in (None, SMALL_DATA):
        return FAST
    labellers = examples["labelled_by"][:] if "labelled_by" in examples.column_names else []
    taught = sum(teacher_of(one) is not None for one in labellers)
    texts = examples["question"][:]
    default = PRESETS[DEFAULT_PRESET]
    reasons = {
        "another encoder was named": named_encoder(options, default) or named_text_encoder(options, default),
        "the features are ready-made": has_features,
        "BLIP-VQA reads English alone": are_foreign(texts),
        "a teacher has answered the same few questions for many pictures": taught > 100 * len(set(texts)),
    }
    why = next((reason for reason, holds in reasons.items() if holds), None)
    logger.info(f"Preset {FAST}, since {why}." if why else f"Preset {DEFAULT_PRESET}.")
    return FAST if why else DEFAULT_PRESET


def needs_own_tower(options: Options) -> bool:
    """Whether the settings ask for something that a question encoder's image tower cannot give."""
    return any(map(settings_of(options).get, ("tuned_blocks", *NEED_TEXT_TOWER)))


def pretrained_start(options: Options, preset: Preset) -> Parent | None:
    """The preset's pretrained model, unless the options ask for another network or other encoders."""
    settings = settings_of(options)
    if preset.start is None or settings.get("pretrained") is False:
        return None
    changed = sorted(settings.keys() & set(config_fields("mcan")) - KEEP_THE_START)
    reasons = {
        "it is an MCAN": options.get("model") not in (None, "mcan"),
        "a paper's recipe was asked for": options.get("recipe") not in (None, SMALL_DATA),
        "it has other encoders": named_encoder(options, preset) or named_text_encoder(options, preset),
        "its image encoder is frozen": settings.get("tuned_blocks"),
        f"it has its own {' and '.join(changed)}": changed,
    }
    if why := next((reason for reason, holds in reasons.items() if holds), None):
        logger.info(f"Training from random weights, and not from {preset.start}, since {why}.")
        return None
    parent = Parent.load(preset.start, **hub_options(options))
    parent.processor.resize(options.get("image_size") or preset.image_size, options.get("grid"))
    return parent


def choose_question_encoder(options: Options, preset: Preset) -> QuestionEncoder | None:
    """For a model from random weights. None, if its question encoder reads text alone."""
    name = settings_of(options).get("text_encoder", preset.question_encoder)
    hub = hub_options(options)
    if name in (None, NO_ENCODER) or not reads_pictures(name, **hub):
        return None
    has_own_tower = named_encoder(options, preset) or needs_own_tower(options)
    size = preset.image_size if has_own_tower else options.get("image_size") or preset.image_size
    return QuestionEncoder.from_name(name, image_size=size, **hub)


def resolve(
    options: Options,
    preset: str,
    examples: Any,
    encoder: ImageEncoder | None,
    question_encoder: QuestionEncoder | None,
    features: Any,
    parent: Parent | None,
    plan: dict,
) -> Recipe:
    """A bad setting is refused here, before anything is encoded. `plan` is that of a run to go on with."""
    check_choice(options.get("preset") or FAST, PRESETS, "preset")
    texts = examples["question"][:]
    counts = counts_of(examples)
    settings = settings_of(options)
    family = options.get("model") or (family_of(parent.model) if parent else None)
    recipe = choose_recipe(options.get("recipe") or plan.get("name") or None, family, texts, counts["pictures"])
    recipe = replace(recipe, preset=preset)
    if encoder and features is None:
        recipe = replace(recipe, half_encoders=encoder.half, int8_encoders=encoder.int8)
    if parent:
        if not options.get("from_model"):
            settings.pop("text_encoder", None)  # it names the preset's own
        recipe = fine_tuning_recipe(recipe, settings, parent, len(texts))
    else:
        if question_encoder:
            recipe = replace(recipe, text_encoder=question_encoder.name)
        if recipe.name == SMALL_DATA and 2 * counts["multiple_choice"] > counts["questions"]:
            recipe = replace(recipe, config=recipe.config | {"loss": "ce"})
        grid = encoder.grid if encoder else next((getattr(one, "grid", None) for one in features.values()), None)
        has_tower = bool(encoder and encoder.has_text_tower)
        recipe = fitting_recipe(recipe, settings, has_tower, bool(options.get("glove")), bool(grid))
    recipe = resumed_recipe(recipe, settings, plan)
    if features is not None and (recipe.tuned_blocks or question_encoder):
        raise InputError("This model needs the pictures themselves. Leave out --features, or pass --preset fast.")
    return recipe


def choose_encoder(
    options: Options,
    features: Any,
    parent: Parent | None,
    device: torch.device,
    tower: QuestionEncoder | None = None,
) -> ImageEncoder | None:
    """The encoder that the model will carry. For ready-made features, the one that made them, if that is known."""
    name, grid, size = options.get("encoder"), options.get("grid"), options.get("image_size")
    hub = hub_options(options)
    if parent:
        flags = ("encoder", "grid", "image_size", "text_encoder", "glove")
        if options.get("from_model") and any(options.get(flag) is not None for flag in flags):
            raise InputError(f"With --from, the encoders are those of {options['from_model']}. Leave out their flags.")
        encoder = parent.processor.encoder
        return encoder.to(device).at_its_quickest() if encoder and parent.is_pretrained else encoder
    if features is None:
        if tower and name is None and not needs_own_tower(options):
            name, size = tower.name, tower.image_size
        encoder = ImageEncoder.from_name(name or DEFAULT_ENCODER, grid, size, **hub).to(device)
        is_default = options.get("encoder") is None or str(name) in (str(DEFAULT_ENCODER), BLIP_VQA)
        return encoder.at_its_quickest() if is_default else encoder
    maker = ImageEncoder(**settings, _hub=hub) if (settings := encoder_settings_of(features)) else None
    if name is None and grid is None and size is None:
        return maker
    if maker is None:
        raise InputError("The features come from feature files, so --encoder, --grid and --image-size do not apply.")
    asked = ImageEncoder.from_name(name or maker.name, grid or maker.grid, size or maker.image_size, **hub)
    if differ(asked.identity, maker.identity):
        raise InputError(f"The features come from {maker.identity}, not from {asked.identity}.")
    return asked.in_half(maker.half, maker.int8)
