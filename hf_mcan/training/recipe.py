"""The record of how to train."""

from dataclasses import dataclass, field
from typing import Literal

from huggingface_hub.dataclasses import strict

NO_ENCODER = "none"


@strict
@dataclass(frozen=True)
class Recipe:
    """Everything about a run but its data. The defaults are MCAN's paper's.

    Args:
        config: Fields of the model's config.
        batch_size: Questions in one update, over all processes and accumulation steps.
        schedule: `steps` warms up by whole epochs and multiplies by `decay_factor` at each of `decay_epochs`, counted
            from 0. `linear` rises for a tenth of the run and falls to zero. `exponential` multiplies by `decay_factor`
            over each `decay_steps` steps.
        summed_loss: `epsilon`, `max_grad_norm` and coupled `weight_decay` suit a loss summed over the batch.
        text_encoder: A pretrained question encoder, which may be a BLIP-VQA, or "none" for word vectors.
        text_rate: The text encoder's learning rate, as a share of the rest's, when `freeze_words` is false.
        tuned_blocks: How many of the image encoder's last blocks to train, or "all" for the whole encoder.
        image_rate: The same share for them.
        residual_rate: The same for the end of each residual branch, which also starts so much smaller.
        pretrained: Start from the preset's pretrained model, where the other settings allow it.
        half_encoders: See `ImageEncoder.half`. It is on for the default image encoder.
        int8_encoders: See `ImageEncoder.int8`. It is on for that encoder, on a processor that is slow at bf16.
        classifier_rate: The same for the last layer, in a model that uses the answers' text.
        max_regions: Only the first so many regions are read. A recipe's own limit does not cut a grid.
        min_answer_count: Rarer answers are not learnt. It is 1, but rises to 9 with the data in a paper's recipe.
        holdout: The share of the images or groups to hold out, when there is no evaluation data.
        folds: With a final fit, up to so many such parts are held out in turn, until 200 questions have been.
        question_only: Also fit a model that never sees the pictures, for a score to compare with.
        stop_early: With a final fit, stop if the held-out accuracy falls clearly, and shorten every fit to its peak.
        start_from_frequencies: Start each answer's bias where it gives the answer's frequency.
        calibrate: Choose the blend and the temperature on the held-out questions.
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
    tuned_blocks: int | Literal["all"] = 0
    image_rate: float | int = 0.02
    folds: int = 1
    question_only: bool = False
    stop_early: bool = False
    half_encoders: bool = False
    preset: str = "fast"
    residual_rate: float | int = 1.0
    int8_encoders: bool = False
    pretrained: bool = True

    def validate_ranges(self) -> None:
        sizes = ("batch_size", "accumulation_steps", "max_question_length", "max_regions", "checkpoint_steps", "folds")
        for name in (*sizes, "learning_rate"):
            if (value := getattr(self, name)) is not None and not value > 0:
                raise ValueError(f"{name} must be above 0, not {value}.")
        rates = ("text_rate", "image_rate", "classifier_rate", "residual_rate")
        for name in (*rates, "epsilon", "weight_decay", "max_grad_norm", "workers"):
            if (value := getattr(self, name) or 0) < 0:
                raise ValueError(f"{name} cannot be negative, as {value} is.")
        if len(self.betas) != 2 or not all(isinstance(beta, float | int) and 0 <= beta < 1 for beta in self.betas):
            raise ValueError(f"betas are two numbers from 0 to under 1, not {self.betas}.")
        if self.epochs < 0 or not 0 <= self.holdout < 1:
            raise ValueError(
                f"epochs ({self.epochs}) cannot be negative, and holdout ({self.holdout}) is from 0 to under 1."
            )
