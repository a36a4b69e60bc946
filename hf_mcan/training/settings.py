"""The user's changes to a recipe, and the changes that the encoders call for."""

import dataclasses
import json
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from huggingface_hub.errors import StrictDataclassError
from transformers import PreTrainedConfig

from ..models.answer_text import NEED_TEXT_TOWER
from ..support.errors import InputError, check_choice
from .families import FAMILIES, family_of
from .parent import Parent
from .recipe import NO_ENCODER, Recipe
from .recipes import SMALL_DATA, fine_tuning_settings, small_data_rates

FINE_TUNING_RATE = 0.3  # of the small-data recipe's
# These follow from the data, the encoders or the held-out questions.
DERIVED_FIELDS = {"vocab_size", "visual_feat_dim", "pad_token_id", "text_encoder_config", "format_version"}
DERIVED_FIELDS |= {"image_blocks_config", "whole_by_box", "text_rows", "mix", "has_grounder"}
DERIVED_FIELDS |= {"probe_shape", "probe_frequencies", "probe_floor"}


def config_fields(model: str) -> list[str]:
    inherited = {one.name for one in dataclasses.fields(PreTrainedConfig)} | DERIVED_FIELDS
    return [
        one.name for one in dataclasses.fields(FAMILIES[model].model_class.config_class) if one.name not in inherited
    ]


def parse_settings(assignments: Iterable[str]) -> dict[str, Any]:
    """From NAME=VALUE texts. A value is JSON where it can be, and text otherwise."""
    settings = {}
    for assignment in assignments:
        name, equals, text = (part.strip() for part in assignment.partition("="))
        if not equals:
            raise InputError(f"A setting is written NAME=VALUE, not {assignment!r}.")
        try:
            settings[name] = json.loads(text.lower() if text.lower() in ("true", "false") else text)
        except ValueError:
            settings[name] = text
    return settings


def with_settings(recipe: Recipe, settings: Mapping[str, Any]) -> Recipe:
    """Change fields of the recipe and of its model's config, by name."""
    own = [one.name for one in dataclasses.fields(Recipe) if one.name not in ("name", "model", "config", "preset")]
    for name in settings:
        if name in DERIVED_FIELDS | {"num_labels"}:
            raise InputError(f"{name} follows from the data and the encoders, and cannot be set.")
        check_choice(name, config_fields(recipe.model) + own, f"{recipe.model} setting")
    if "report_to" in settings:
        _check_loggers(settings["report_to"])
    config = recipe.config | {name: value for name, value in settings.items() if name not in own}
    try:
        FAMILIES[recipe.model].model_class.config_class(**config)
        return replace(recipe, config=config, **{name: value for name, value in settings.items() if name in own})
    except StrictDataclassError as error:
        raise InputError(f"Bad setting: {error.__cause__ or error}") from error


def _check_loggers(names: Any) -> None:
    from transformers.integrations import get_available_reporting_integrations

    for name in names if isinstance(names, list) else [names]:
        check_choice(str(name), ["none", "all", *get_available_reporting_integrations()], "installed logger")


def fitting_recipe(
    recipe: Recipe, changes: dict[str, Any], has_text_tower: bool, has_glove: bool, has_grid: bool
) -> Recipe:
    """For a new model: drop what the recipe cannot have with these encoders, and apply the user's changes."""
    has_text_encoder = changes.get("text_encoder", recipe.text_encoder) != NO_ENCODER
    if has_glove and has_text_encoder:
        raise InputError("Give --glove or --text-encoder, not both.")
    if recipe.name == SMALL_DATA:
        recipe = _resized(recipe, changes)
    config = dict(recipe.config)
    if has_text_encoder and "question_encoder" in config_fields(recipe.model):
        config["question_encoder"] = "linear"
    if not has_text_encoder and (not has_glove or recipe.name == SMALL_DATA):
        config.pop("freeze_words", None)
    if not has_text_tower:
        config = {name: value for name, value in config.items() if name not in NEED_TEXT_TOWER}
    # The first regions of a detector are its best, but those of a grid are the top of the picture.
    return with_settings(replace(recipe, config=config, max_regions=None if has_grid else recipe.max_regions), changes)


def _resized(recipe: Recipe, changes: dict[str, Any]) -> Recipe:
    """The other widths and the rate follow the user's width and depth. `with_settings` refuses a bad one later."""
    sizes = {name: value for name, value in changes.items() if isinstance(value, int) and value > 1}
    config = (
        recipe.config | FAMILIES[recipe.model].config_at(sizes["hidden_size"])
        if "hidden_size" in sizes
        else recipe.config
    )
    return replace(recipe, config=config, **small_data_rates(recipe.model, config | sizes))


def resumed_recipe(recipe: Recipe, changes: dict[str, Any], plan: dict[str, Any]) -> Recipe:
    """A run goes on as its plan says, even if a later release would choose other defaults for it."""
    if (plan.get("name"), plan.get("model")) != (recipe.name, recipe.model):
        return recipe
    # An old plan lacks these.
    later = ("half_encoders", "int8_encoders", "stop_early", "residual_rate")
    recipe = replace(recipe, **{name: getattr(Recipe, name) for name in later})
    # The plan has only the last part of a local model's path.
    kept = {one.name for one in dataclasses.fields(Recipe)} & plan.keys() - {"text_encoder"}
    return with_settings(replace(recipe, **{name: plan[name] for name in kept}), changes)


def fine_tuning_recipe(recipe: Recipe, changes: dict[str, Any], parent: Parent, questions: int) -> Recipe:
    """For a saved model, whose config and processor stand."""
    old = parent.model
    processor = parent.processor
    family = FAMILIES[recipe.model]
    tuned_blocks = processor.encoder.tuned_blocks if processor.encoder else 0
    if "text_encoder" in changes or changes.get("tuned_blocks", tuned_blocks) != tuned_blocks:
        raise InputError("With --from, the question encoder and the tuned blocks are the saved model's.")
    if not issubclass(family.model_class.config_class, type(old.config)):
        raise InputError(f"{recipe.model} is not a variant of {old.config.model_type}, so it cannot start from one.")
    recipe = replace(
        recipe,
        config={} if recipe.model == family_of(old) else family.variant,
        text_encoder=NO_ENCODER,
        question_only=recipe.question_only and parent.is_pretrained,
        max_question_length=processor.max_question_length,
        max_regions=processor.max_regions,
    )
    if recipe.name == SMALL_DATA and old.config.text_rows:
        recipe = replace(recipe, **fine_tuning_settings(questions, recipe.batch_size))
    elif recipe.name == SMALL_DATA:
        rates = small_data_rates(recipe.model, {"hidden_size": old.model.output_size} | vars(old.config))
        rates["learning_rate"] *= FINE_TUNING_RATE
        recipe = replace(recipe, stop_early=False, **rates)
    return with_settings(recipe, changes)
