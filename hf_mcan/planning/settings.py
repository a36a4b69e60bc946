"""What a user can ask of a run: the keywords of `train`, and the fields of a recipe."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Literal, Self

from huggingface_hub.dataclasses import strict

from ..features.joining import DataOptions
from ..processing.pretrained import HUB_OPTIONS
from ..support.errors import InputError
from ..support.files import StrPath

NO_ENCODER = "none"


class Options(DataOptions, total=False):
    """The keywords of `train`, `prepare` and `compare`."""

    eval_split: str | None  # the split to score on, of `eval` or else of the data's own source
    group_by: str | None  # hold out by this column, such as a patient, and not by image
    model: str | None  # the family; `mcan` by default
    from_model: StrPath | None  # a saved model to fine-tune; with `model`, a variant starts from its weights
    preset: str | None  # `tiny`, `fast`, `balanced` or `best`; by default `balanced`, or else `fast`
    recipe: str | None  # `small-data`, which is the default, `paper`, or a paper's recipe by name
    encoder: StrPath | None  # these three are for `ImageEncoder.from_name`
    grid: int | None
    image_size: int | None
    text_encoder: StrPath | None  # a pretrained question encoder, or "none" for word vectors
    glove: StrPath | None  # a GloVe file that starts the word vectors
    epochs: int | None
    batch_size: int | None
    learning_rate: float | None
    settings: Mapping[str, object] | None  # any field of `Recipe` or of the model's config
    seed: int
    cache_dir: StrPath | None  # these three are for every model that is loaded
    token: str | bool | None
    local_files_only: bool


def data_options(options: Options) -> Any:
    """The keywords for reading the data. An unknown one is among them, so that the reader refuses it."""
    own = Options.__annotations__.keys() - DataOptions.__annotations__.keys()
    return {name: value for name, value in options.items() if name not in own}


def hub_options(options: Options) -> dict:
    return {name: value for name, value in options.items() if name in HUB_OPTIONS}


def settings_of(options: Options) -> dict:
    """`settings`, with the keywords that are fields of the recipe too."""
    words = options.get("text_encoder") or (NO_ENCODER if options.get("glove") else None)
    flags = {name: options.get(name) for name in ("epochs", "batch_size", "learning_rate")}
    flags["text_encoder"] = words and str(words)
    settings = {name: value for name, value in flags.items() if value is not None} | dict(options.get("settings") or {})
    grounder = settings.pop("grounder", NO_ENCODER)
    if grounder != NO_ENCODER:  # the question encoder, if that is a BLIP-VQA
        settings["text_encoder"] = str(grounder)
    return settings


def parse_settings(assignments: Iterable[str]) -> dict:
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


@dataclass(frozen=True)
class Settings:
    @classmethod
    def of(cls, recipe: "Settings") -> Self:
        """This part of a recipe."""
        return cls(**{one.name: getattr(recipe, one.name) for one in fields(cls)})


@dataclass(frozen=True)
class ModelSettings(Settings):
    """What is built.

    Args:
        name: The recipe's.
        model: The family's.
        config: Fields of the model's config.
        pretrained: Start from the preset's pretrained model, where the other settings allow it.
        text_encoder: A pretrained question encoder, which may be a BLIP-VQA, or "none" for word vectors.
        tuned_blocks: How many of the image encoder's last blocks to train, or "all" for the whole encoder.
        half_encoders: See `ImageEncoder.half`. A run turns it on unless it is set.
        int8_encoders: See `ImageEncoder.int8`. A run turns it on unless it is set.
        max_regions: Only the first so many regions are read. A recipe's own limit does not cut a grid.
        min_answer_count: Rarer answers are not learnt. It is 1, but rises to 9 with the data in a paper's recipe.
        start_from_frequencies: Start each answer's bias where it gives the answer's frequency.
    """

    name: str = ""
    model: str = "mcan"
    config: dict = field(default_factory=dict)
    preset: str = "fast"
    pretrained: bool = True
    text_encoder: str = NO_ENCODER
    tuned_blocks: int | Literal["all"] = 0
    half_encoders: bool = False
    int8_encoders: bool = False
    max_question_length: int = 14
    max_regions: int | None = 100
    min_answer_count: int | None = None
    start_from_frequencies: bool = False


@dataclass(frozen=True)
class ValidationSettings(Settings):
    """How it is scored.

    Args:
        holdout: The share of the images or groups to hold out, when there is no evaluation data.
        folds: With a final fit, up to so many such parts are held out in turn, until 200 questions have been.
        final_fit: After scoring and calibrating on the held-out part, train again on everything.
        calibrate: Choose the blend and the temperature on the held-out questions.
        question_only: Also fit a model that never sees the pictures, for a score to compare with.
        stop_early: With a final fit, stop if the held-out accuracy falls clearly, and shorten every fit to its peak.
    """

    holdout: float | int = 0.1
    folds: int = 1
    final_fit: bool = False
    calibrate: bool = True
    question_only: bool = False
    stop_early: bool = False


@dataclass(frozen=True)
class TrainingSettings(Settings):
    """How it is trained, in the papers' terms. `VQATrainingArguments` is the same in `Trainer`'s.

    Args:
        batch_size: Questions in one update, over all processes and accumulation steps.
        summed_loss: `epsilon`, `max_grad_norm` and coupled `weight_decay` suit a loss summed over the batch.
        schedule: `steps` warms up by whole epochs and multiplies by `decay_factor` at each of `decay_epochs`, counted
            from 0. `linear` rises for a tenth of the run and falls to zero. `exponential` multiplies by `decay_factor`
            over each `decay_steps` steps.
        text_rate: The text encoder's learning rate as a share of `learning_rate`, when `freeze_words` is false.
        image_rate: The same share for tuned image blocks.
        classifier_rate: The same share for the last layer, in a model that uses the answers' text.
        residual_rate: The same share for the end of each residual branch, which also starts so much smaller.
        checkpoint_steps: Steps between checkpoints. By default an epoch, or a fifth of a short run.
        workers: Loader processes. By default none on a CPU or for a short epoch, and up to four for each GPU.
        compile: Use `torch.compile`.
        report_to: `Trainer`'s loggers, such as `tensorboard` or `wandb`.
    """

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
    text_rate: float | int = 0.05
    image_rate: float | int = 0.02
    classifier_rate: float | int = 0.3
    residual_rate: float | int = 1.0
    checkpoint_steps: int | None = None
    workers: int | None = None
    compile: bool = False
    report_to: str | list = "none"


@strict
@dataclass(frozen=True)
class Recipe(ValidationSettings, TrainingSettings, ModelSettings):
    """Everything about a run but its data. Its bases describe its fields, and the defaults are MCAN's paper's."""

    def validate_ranges(self) -> None:
        sizes = ("batch_size", "accumulation_steps", "max_question_length", "max_regions", "checkpoint_steps", "folds")
        for name in (*sizes, "learning_rate"):
            value = getattr(self, name)
            if value is not None and not value > 0:
                raise ValueError(f"{name} must be above 0, not {value}.")
        rates = ("text_rate", "image_rate", "classifier_rate", "residual_rate")
        for name in (*rates, "epsilon", "weight_decay", "max_grad_norm", "workers"):
            value = getattr(self, name) or 0
            if value < 0:
                raise ValueError(f"{name} cannot be negative, as {value} is.")
        if len(self.betas) != 2 or not all(isinstance(beta, float | int) and 0 <= beta < 1 for beta in self.betas):
            raise ValueError(f"betas are two numbers from 0 to under 1, not {self.betas}.")
        if self.epochs < 0 or not 0 <= self.holdout < 1:
            raise ValueError(
                f"epochs ({self.epochs}) cannot be negative, and holdout ({self.holdout}) is from 0 to under 1."
            )
