"""Named ways to train: the papers' own, and one that is sized to the data. A preset chooses the encoders."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from huggingface_hub.errors import StrictDataclassError
from transformers import PreTrainedConfig

from ..checkpoints import DEFAULT_MODEL, TINY_MODEL
from ..models.answer_head import VQAForAnswering
from ..models.configuration_vqa import NEED_TEXT_TOWER
from ..processing.question_encoder import BLIP_VQA, IMAGE_SIZE
from ..questions.answers import PAPER_MIN_COUNT
from ..support.errors import InputError, check_choice
from .families import FAMILIES
from .settings import Recipe

SMALL_DATA = "small-data"
PAPER = "paper"
EXAMPLES_SEEN = 72_000  # in a small-data run from random weights
FEWEST_EPOCHS = 5
MOST_EPOCHS = 40
TUNING_EXAMPLES = 60_000
FEWEST_TUNING_EPOCHS = 3
MOST_TUNING_EPOCHS = 20
FEWEST_TUNING_STEPS = 50
QUESTIONS_PER_COUNT = 12_500  # so that a paper's recipe has its `min_answer_count` from 100,000 questions
HELD_OUT_PICTURES = 60
LONGEST_QUESTION = 256  # tokens
ENGLISH_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
MULTILINGUAL_ENCODER = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
# These fields of a config follow from the data, the encoders or the held-out questions.
DERIVED_FIELDS = {"vocab_size", "visual_feat_dim", "pad_token_id", "text_encoder_config", "format_version"}
DERIVED_FIELDS |= {"image_blocks_config", "whole_by_box", "text_rows", "standardize_words", "mix", "has_grounder"}
DERIVED_FIELDS |= {"probe_shape", "probe_frequencies", "probe_floor", "familiar_shapes", "promise"}


@dataclass(frozen=True)
class Preset:
    """
    Args:
        encoder, question_encoder: The frozen encoders. By default, SigLIP and the recipe's own text encoder.
        image_size: The side in pixels at which the image encoder sees the pictures. By default, its own.
        start: The pretrained model over that question encoder, which is fine-tuned.
        question_size: The side at which the question encoder sees the pictures, if it does.
    """

    encoder: str | None = None
    question_encoder: str | None = None
    image_size: int | None = None
    start: str | None = None
    question_size: int = IMAGE_SIZE


TINY = "tiny"
FAST = "fast"
DEFAULT_PRESET = "balanced"
PRESETS = {
    TINY: Preset("facebook/dinov2-small", ENGLISH_ENCODER, 168, TINY_MODEL),
    FAST: Preset(),
    DEFAULT_PRESET: Preset(BLIP_VQA, BLIP_VQA, IMAGE_SIZE, DEFAULT_MODEL),
    "best": Preset("google/siglip2-base-patch16-224", BLIP_VQA, start=DEFAULT_MODEL, question_size=384),
}

_ADAMAX: dict = {
    "optimizer": "adamax",
    "learning_rate": 2e-3,
    "betas": [0.9, 0.999],
    "batch_size": 512,
    "max_grad_norm": 0.25,
}
_MFB: dict = {"learning_rate": 7e-4, "betas": [0.9, 0.99]}
_OWN_CODE: dict = {"epsilon": 1e-8, "warmup_epochs": 0, "max_regions": None}  # the rest follow OpenVQA
PAPER_RECIPES = {
    recipe.name: recipe
    for recipe in (
        Recipe("mcan-small"),
        Recipe("mcan-large", config={"hidden_size": 1024}, learning_rate=7e-5, accumulation_steps=2),
        Recipe("ban", "ban", decay_factor=0.25, **_ADAMAX),
        Recipe("butd", "butd", **_ADAMAX),
        Recipe("mfb", "mfb", decay_epochs=[6, 12], decay_factor=0.5, **_MFB),
        Recipe("mfh", "mfh", decay_factor=0.25, **_MFB),
        Recipe(
            "dcn",
            "dcn",
            {"freeze_words": True},
            epochs=16,
            batch_size=320,
            learning_rate=1e-3,
            betas=[0.9, 0.999],
            weight_decay=1e-4,
            decay_epochs=[7, 14],
            decay_factor=0.5,
            **_OWN_CODE,
        ),
        Recipe(
            "hiecoatt",
            "hiecoatt-parallel",
            epochs=256,
            batch_size=300,
            optimizer="rmsprop",
            learning_rate=4e-4,
            betas=[0.0, 0.99],
            summed_loss=False,
            schedule="exponential",
            decay_factor=0.1,
            max_question_length=26,
            **_OWN_CODE,
        ),
    )
}


def small_data_rates(model: str, config: Mapping) -> dict:
    """Adam's best rate falls as the width grows. The layers' updates add up, so each gets 1 / depth of it."""
    rate = 2e-3 * FAMILIES[model].rate * min(1, 128 / config.get("hidden_size", 128))
    return {"learning_rate": rate, "residual_rate": 1 / config.get("num_hidden_layers", 1)}


def are_foreign(questions: Sequence[str]) -> bool:
    """Whether over 2% have letters outside ASCII."""
    unusual = (text for text in questions if not text.isascii())
    count = sum(any(letter.isalpha() and not letter.isascii() for letter in text) for text in unusual)
    return count > 0.02 * len(questions)


def _held_out_share(questions: int, images: int) -> float:
    """Questions about one picture are right or wrong together, so a score needs many pictures as well."""
    return 0.2 if questions < 1000 else round(min(max(HELD_OUT_PICTURES / images, 0.1), 0.25), 2)


def small_data_recipe(model: str, questions: Sequence[str], images: int) -> Recipe:
    """For a model that starts from random weights."""
    width = 16 * round(min(max(8 * (len(questions) / 15_000) ** 0.5, 8), 16))  # from 128 to 256
    shared = {"loss": "bce", "standardize_features": True, "freeze_words": True}
    # The fewer questions an image has, the sooner a model learns its answers by heart from its vector.
    noise = round(min(1.0, 3 * images / len(questions)), 2)
    shared |= {"feature_noise": noise} | dict.fromkeys(NEED_TEXT_TOWER, True)
    return Recipe(
        SMALL_DATA,
        model,
        FAMILIES[model].config_at(width) | shared,
        epochs=min(max(round(EXAMPLES_SEEN / len(questions)), FEWEST_EPOCHS), MOST_EPOCHS),
        batch_size=min(max(len(questions) // 8, 8), 64),
        optimizer="adamw",
        **small_data_rates(model, {"hidden_size": width}),
        epsilon=1e-8,
        weight_decay=0.05,
        max_grad_norm=1.0,
        summed_loss=False,
        schedule="linear",
        text_encoder=MULTILINGUAL_ENCODER if are_foreign(questions) else ENGLISH_ENCODER,
        max_question_length=LONGEST_QUESTION,
        max_regions=None,
        min_answer_count=1,
        holdout=_held_out_share(len(questions), images),
        start_from_frequencies=True,
        final_fit=True,
        folds=5,
        question_only=True,
        stop_early=True,
    )


def fine_tuning_settings(recipe: Recipe, model: VQAForAnswering, questions: int) -> dict:
    """The small-data recipe's changes for a model that has been trained. docs/results.md has what each is worth."""
    fewest_epochs = math.ceil(FEWEST_TUNING_STEPS / max(questions // recipe.batch_size, 1))
    epochs = min(max(round(TUNING_EXAMPLES / questions), FEWEST_TUNING_EPOCHS), MOST_TUNING_EPOCHS)
    rates = {"learning_rate": 1e-3, "residual_rate": 1}
    if not model.config.text_rows:
        rates = small_data_rates(recipe.model, {"hidden_size": model.model.output_size} | vars(model.config))
    # The blend takes back what is overfitted, so the fit need not stop early.
    return rates | {"epochs": max(epochs, fewest_epochs), "classifier_rate": 1.5, "stop_early": False}


def choose_recipe(name: str | None, model: str | None, questions: Sequence[str] = ("",), images: int = 1) -> Recipe:
    name = name or SMALL_DATA
    check_choice(name, [SMALL_DATA, PAPER, *PAPER_RECIPES], "recipe")
    model = model or (PAPER_RECIPES[name].model if name in PAPER_RECIPES else "mcan")
    check_choice(model, FAMILIES, "model")
    if name == SMALL_DATA:
        recipe = small_data_recipe(model, questions, images)
    else:
        paper = FAMILIES[model].paper if name == PAPER else name
        recipe = PAPER_RECIPES[paper] if isinstance(paper, str) else paper
        if name != PAPER and FAMILIES[recipe.model].paper != FAMILIES[model].paper:
            raise InputError(f"The recipe {name} is for {recipe.model}, not {model}. Try --recipe {PAPER}.")
        recipe = replace(recipe, min_answer_count=min(1 + len(questions) // QUESTIONS_PER_COUNT, PAPER_MIN_COUNT))
    return replace(recipe, model=model, config=recipe.config | FAMILIES[model].variant)


def config_fields(model: str) -> list[str]:
    inherited = {one.name for one in dataclasses.fields(PreTrainedConfig)} | DERIVED_FIELDS
    return [
        one.name for one in dataclasses.fields(FAMILIES[model].model_class.config_class) if one.name not in inherited
    ]


def with_settings(recipe: Recipe, settings: Mapping) -> Recipe:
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


def _check_loggers(names: object) -> None:
    from transformers.integrations import get_available_reporting_integrations

    for name in names if isinstance(names, list) else [names]:
        check_choice(str(name), ["none", "all", *get_available_reporting_integrations()], "installed logger")
