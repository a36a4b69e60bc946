"""`resolve`: from the user's options and the data to a frozen plan. It changes nothing that it is given."""

from dataclasses import asdict, dataclass, fields, replace

import torch

from ..models.configuration_vqa import NEED_TEXT_TOWER
from ..processing.encoder import ImageEncoder
from ..processing.question_encoder import QuestionEncoder
from ..processing.tuned_encoder import TunedEncoder
from ..support.errors import InputError
from .encoders import DataSummary, choose_encoders
from .families import FAMILIES, family_of
from .parent import Parent
from .recipes import (
    PRESETS,
    SMALL_DATA,
    choose_recipe,
    config_fields,
    fine_tuning_settings,
    small_data_rates,
    with_settings,
)
from .settings import NO_ENCODER, ModelSettings, Options, Recipe, TrainingSettings, ValidationSettings, settings_of


@dataclass(frozen=True)
class Plan:
    model: ModelSettings
    validation: ValidationSettings
    training: TrainingSettings
    encoder: ImageEncoder | None
    question_encoder: QuestionEncoder | None  # None where the model reads the questions itself

    @classmethod
    def of(cls, recipe: Recipe, encoder: ImageEncoder | None, question_encoder: QuestionEncoder | None) -> "Plan":
        parts = ModelSettings.of(recipe), ValidationSettings.of(recipe), TrainingSettings.of(recipe)
        return cls(*parts, encoder, question_encoder)

    def settings(self) -> dict:
        return asdict(self.model) | asdict(self.validation) | asdict(self.training)


def resolve(
    options: Options, data: DataSummary, preset: str, parent: Parent | None, saved: dict, device: torch.device
) -> Plan:
    """A bad setting is refused here, before anything is encoded.

    Args:
        parent: The model to fine-tune, if any.
        saved: The plan of the unfinished run to go on with, if any.
    """
    user = settings_of(options)
    encoder, reader = choose_encoders(options, data, PRESETS[preset], parent)
    family = options.get("model") or (family_of(parent.model) if parent else None)
    default = choose_recipe(options.get("recipe") or saved.get("name") or None, family, data.questions, data.pictures)
    if parent and not options.get("from_model"):
        user.pop("text_encoder", None)  # it names the preset's own
    if reader and reader.reads_pictures and user.get("blind"):  # that encoder would show it the pictures
        user["text_encoder"] = NO_ENCODER
        reader = None
        if parent:
            raise InputError("This model's question encoder sees the pictures, so it cannot be made blind.")
    sets_precision = data.features is None and (parent is None or parent.is_pretrained)

    # The precedence: the default < the preset or the start < the saved plan < the user.
    changes: dict = {"preset": preset}
    if sets_precision:
        changes |= {"half_encoders": True, "int8_encoders": True}
    elif encoder and data.features is None:
        changes |= {"half_encoders": encoder.half, "int8_encoders": encoder.int8}
    if parent:
        changes |= _to_fine_tune(default, parent, data, user)
    else:
        changes |= _from_random_weights(default, encoder, reader, data, user, bool(options.get("glove")))
    changes |= _as_begun(default, saved)
    recipe = with_settings(replace(default, **changes), user)

    if data.features is not None and (recipe.tuned_blocks or (reader and reader.reads_pictures)):
        raise InputError("This model needs the pictures themselves. Leave out --features, or pass --preset fast.")
    if recipe.tuned_blocks and recipe.max_regions is not None:
        raise InputError("max_regions does not apply to tuned blocks. Choose a coarser --grid.")
    if encoder and recipe.tuned_blocks and not parent:
        encoder = TunedEncoder.cut_from(encoder, recipe.tuned_blocks)
    if sets_precision:
        encoder = encoder and encoder.in_half(recipe.half_encoders, recipe.int8_encoders)
        reader = reader and reader.in_half(recipe.half_encoders, recipe.int8_encoders)
    return Plan.of(recipe, encoder and encoder.to(device), reader and reader.to(device))


def _to_fine_tune(recipe: Recipe, parent: Parent, data: DataSummary, user: dict) -> dict:
    """A saved model's config and processor stand."""
    old = parent.model
    processor = parent.processor
    family = FAMILIES[recipe.model]
    tuned_blocks = getattr(processor.encoder, "tuned_blocks", 0)
    if "text_encoder" in user or user.get("tuned_blocks", tuned_blocks) != tuned_blocks:
        raise InputError("With --from, the question encoder and the tuned blocks are the saved model's.")
    if not issubclass(family.model_class.config_class, type(old.config)):
        raise InputError(f"{recipe.model} is not a variant of {old.config.model_type}, so it cannot start from one.")
    changes = {
        "config": {} if recipe.model == family_of(old) else family.variant,
        "text_encoder": NO_ENCODER,
        "question_only": recipe.question_only and parent.is_pretrained,
        "max_question_length": processor.max_question_length,
        "max_regions": processor.max_regions,
    }
    if recipe.name != SMALL_DATA:
        return changes
    return changes | fine_tuning_settings(recipe, old, len(data.questions))


def _from_random_weights(
    recipe: Recipe,
    encoder: ImageEncoder | None,
    reader: QuestionEncoder | None,
    data: DataSummary,
    user: dict,
    has_glove: bool,
) -> dict:
    """Fit the recipe to the encoders, and to the user's width and depth."""
    changes: dict = {"text_encoder": reader.name} if reader else {}
    config = dict(recipe.config)
    if recipe.name == SMALL_DATA:
        sizes = {name: value for name, value in user.items() if isinstance(value, int) and value > 1}
        if "hidden_size" in sizes:
            config |= FAMILIES[recipe.model].config_at(sizes["hidden_size"])
        changes |= small_data_rates(recipe.model, config | sizes)
        if 2 * data.multiple_choice > len(data.questions):
            config["loss"] = "ce"

    has_text_encoder = (changes | user).get("text_encoder", recipe.text_encoder) != NO_ENCODER
    if has_glove and has_text_encoder:
        raise InputError("Give --glove or --text-encoder, not both.")
    if has_text_encoder and "question_encoder" in config_fields(recipe.model):
        config["question_encoder"] = "linear"
    if not has_text_encoder and (not has_glove or recipe.name == SMALL_DATA):
        config.pop("freeze_words", None)
    if reader and reader.network_class.is_language_model:
        config |= _over_language_model(recipe, reader, user)
    if config.get("text_rows") or not (encoder and encoder.has_text_tower):
        config = {name: value for name, value in config.items() if name not in NEED_TEXT_TOWER}

    first_features = next(iter((data.features or {}).values()), None)
    if getattr(encoder or first_features, "grid", None):
        changes["max_regions"] = None  # a detector's first regions are its best, but a grid's are its top
    return changes | {"config": config}


def _over_language_model(recipe: Recipe, reader: QuestionEncoder, user: dict) -> dict:
    """MCAN starts as that model's own last layer: its states go straight to the answers' text vectors."""
    config = {"standardize_words": True}  # a few of their features are dozens of times the others
    shortcut = {"word_shortcut": True, "fused_size": reader.text_config.hidden_size}
    is_overruled = user.keys() & {*shortcut, *NEED_TEXT_TOWER}
    if recipe.name != SMALL_DATA or "word_shortcut" not in config_fields(recipe.model) or is_overruled:
        return config
    return config | shortcut | {"text_rows": True, "loss": "ce"}


def _as_begun(recipe: Recipe, saved: dict) -> dict:
    """A run goes on as its plan says, even if a later release would choose other defaults for it."""
    if (saved.get("name"), saved.get("model")) != (recipe.name, recipe.model):
        return {}
    names = {one.name for one in fields(Recipe)} - {"text_encoder"}  # the plan has only the last part of its path
    return {name: saved[name] for name in names & saved.keys()}


def question_only_plan(plan: Plan, data: DataSummary, epochs: int | None) -> Plan:
    """The same run for a baseline that never sees the pictures."""
    if plan.question_encoder is None:
        model = replace(plan.model, config=plan.model.config | {"blind": True})
        return replace(plan, model=model, training=replace(plan.training, epochs=epochs or plan.training.epochs))
    # That encoder would show it the pictures, so it learns word vectors from random weights.
    user = {"text_encoder": NO_ENCODER, "blind": True}
    default = choose_recipe(SMALL_DATA, plan.model.model, data.questions, data.pictures)
    changes = _from_random_weights(default, None, None, data, user, has_glove=False)
    changes |= {name: getattr(plan.training, name) for name in ("batch_size", "accumulation_steps", "workers")}
    baseline = Plan.of(with_settings(replace(default, **changes), user), plan.encoder, None)
    return replace(baseline, validation=plan.validation)
