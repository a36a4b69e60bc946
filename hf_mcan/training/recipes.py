"""Named ways to train: the papers' own, and one that is sized to small data."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from huggingface_hub.dataclasses import strict

from ..questions.answers import PAPER_MIN_COUNT
from ..support.errors import InputError, check_choice
from .families import FAMILIES

SMALL_DATA, PAPER = "small-data", "paper"
LARGE_DATA_QUESTIONS = 100_000
EXAMPLES_SEEN, FEWEST_EPOCHS, MOST_EPOCHS = 72_000, 5, 40  # by a small-data run
ENGLISH_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
MULTILINGUAL_ENCODER = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
NO_ENCODER = "none"


@strict
@dataclass
class Recipe:
    """Everything about a run but its data. The defaults are MCAN's paper's.

    Args:
        config: Fields of the model's config.
        batch_size: Questions in one update, over all processes and accumulation steps.
        schedule: `steps` warms up by whole epochs and multiplies by `decay_factor` at each of `decay_epochs`, counted
            from 0. `linear` rises for a tenth of the run and falls to zero. `exponential` multiplies by `decay_factor`
            over each `decay_steps` steps.
        summed_loss: `epsilon`, `max_grad_norm` and coupled `weight_decay` suit a loss summed over the batch.
        text_encoder: A pretrained question encoder, or "none" for word vectors.
        text_rate: The text encoder's learning rate, as a share of the rest's, when `freeze_words` is false.
        classifier_rate: The same for the last layer, when the answers' text vectors share its work.
        min_answer_count: Rarer answers are not learnt. By default 1, and the paper's 9 on large data.
        holdout: The share of the images or groups to hold out, when there is no evaluation data.
        start_from_frequencies: Start each answer's bias where it gives the answer's frequency.
        final_fit: After scoring and calibrating on the held-out part, train again on everything.
        checkpoint_steps: Steps between checkpoints. By default an epoch, or a fifth of a short run.
        workers: Loader processes. By default none on a CPU, and four for each GPU.
        compile: Use `torch.compile`.
        report_to: `Trainer`'s loggers, such as `tensorboard` or `wandb`.
    """

    name: str = ""
    model: str = "mcan"
    config: dict = field(default_factory=dict)
    epochs: int = 13
    batch_size: int = 64
    accumulation_steps: int = 1
    optimizer: Literal["adam", "adamw", "adamax", "rmsprop"] = "adam"
    learning_rate: float | int = 1e-4
    betas: list = field(default_factory=lambda: [0.9, 0.98])
    epsilon: float | int = 1e-9
    weight_decay: float | int = 0.0
    max_grad_norm: float | int = 0.0
    summed_loss: bool = True
    schedule: Literal["steps", "linear", "exponential"] = "steps"
    warmup_epochs: int = 3
    decay_epochs: list = field(default_factory=lambda: [10, 12])
    decay_factor: float | int = 0.2
    decay_steps: int = 360_000
    text_encoder: str = NO_ENCODER
    text_rate: float | int = 0.05
    classifier_rate: float | int = 0.3
    max_question_length: int = 14
    max_regions: int | None = 100
    min_answer_count: int | None = None
    holdout: float | int = 0.1
    start_from_frequencies: bool = False
    final_fit: bool = False
    calibrate: bool = True
    checkpoint_steps: int | None = None
    workers: int | None = None
    compile: bool = False
    report_to: str | list = "none"

    def validate_ranges(self) -> None:
        for name in (
            "batch_size",
            "accumulation_steps",
            "learning_rate",
            "max_question_length",
            "max_regions",
            "checkpoint_steps",
        ):
            if (value := getattr(self, name)) is not None and not value > 0:
                raise ValueError(f"{name} must be above 0, not {value}.")
        if self.epochs < 0 or not 0 <= self.holdout < 1:
            raise ValueError(
                f"epochs ({self.epochs}) cannot be negative, and holdout ({self.holdout}) is from 0 to under 1."
            )


_ADAMAX: dict[str, Any] = {
    "optimizer": "adamax",
    "learning_rate": 2e-3,
    "betas": [0.9, 0.999],
    "batch_size": 512,
    "max_grad_norm": 0.25,
}
_MFB: dict[str, Any] = {"learning_rate": 7e-4, "betas": [0.9, 0.99]}
_OWN_CODE: dict[str, Any] = {"epsilon": 1e-8, "warmup_epochs": 0, "max_regions": None}  # the rest follow OpenVQA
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


def small_data_rate(width: int) -> float:
    """Adam's best rate falls as the width grows."""
    return 2e-3 * min(1, 128 / width)


def small_data_recipe(model: str, questions: Sequence[str], images: int) -> Recipe:
    """docs/results.md has what each choice is worth."""
    foreign = sum(
        any(letter.isalpha() and not letter.isascii() for letter in text) for text in questions if not text.isascii()
    )
    width = 128 if len(questions) < 30_000 else 256
    shared = {"loss": "bce", "standardize_features": True, "freeze_words": True}
    # The fewer questions an image has, the sooner a model learns its answers by heart from its vector.
    noise = round(min(1.0, 3 * images / len(questions)), 2)
    shared |= {"feature_noise": noise, "answer_vectors": True, "answer_prior": True, "answer_mentions": True}
    return Recipe(
        SMALL_DATA,
        model,
        FAMILIES[model].config_at(width) | shared,
        epochs=min(max(round(EXAMPLES_SEEN / len(questions)), FEWEST_EPOCHS), MOST_EPOCHS),
        batch_size=min(max(len(questions) // 8, 8), 64),
        optimizer="adamw",
        learning_rate=small_data_rate(width),
        epsilon=1e-8,
        weight_decay=0.05,
        max_grad_norm=1.0,
        summed_loss=False,
        schedule="linear",
        text_encoder=MULTILINGUAL_ENCODER if foreign > 0.02 * len(questions) else ENGLISH_ENCODER,
        max_question_length=64,
        max_regions=None,
        start_from_frequencies=True,
        final_fit=True,
    )


def choose_recipe(name: str | None, model: str | None, questions: Sequence[str] = ("",), images: int = 1) -> Recipe:
    is_large = len(questions) >= LARGE_DATA_QUESTIONS
    name = name or (PAPER if is_large else SMALL_DATA)
    check_choice(name, [SMALL_DATA, PAPER, *PAPER_RECIPES], "recipe")
    model = model or (PAPER_RECIPES[name].model if name in PAPER_RECIPES else "mcan")
    check_choice(model, FAMILIES, "model")
    if name == SMALL_DATA:
        recipe = small_data_recipe(model, questions, images)
    else:
        recipe = PAPER_RECIPES[FAMILIES[model].paper if name == PAPER else name]
        if name != PAPER and FAMILIES[recipe.model].paper != FAMILIES[model].paper:
            raise InputError(f"The recipe {name} is for {recipe.model}, not {model}. Try --recipe {PAPER}.")
    config = recipe.config | FAMILIES[model].variant
    return replace(recipe, model=model, config=config, min_answer_count=PAPER_MIN_COUNT if is_large else 1)
