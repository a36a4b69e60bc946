"""`Trainer`, set up from a recipe."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import RandomSampler
from transformers import PrinterCallback, Trainer, TrainerCallback

from ..answering.answerer import Answerer
from ..answering.collator import VQACollator
from ..evaluation.summary import Outcome, percent
from ..features.joining import Questions
from ..features.question_inputs import question_inputs
from ..support.devices import within_memory
from ..support.errors import USER_ERRORS, InputError
from ..support.files import writing
from ..support.runtime import agreed, process_count, progress
from .arguments import trainer_options
from .checkpoints import WholeCheckpoints, last_whole_checkpoint
from .recipe import Recipe
from .stopping import StopAfterPeak

Loss = Callable[[Any, dict[str, torch.Tensor]], torch.Tensor]  # of a model on a batch, in place of its own


class VQATrainer(Trainer):
    control: Any

    def __init__(self, *args: Any, accuracy: Callable[[], float], loss: Loss | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.accuracy = accuracy
        self.loss = loss
        self.first_bad_step = torch.tensor(0, device=self.args.device)
        if rank := self.args.process_index:  # or every process would draw the same dropout and noise
            torch.manual_seed(hash((self.args.seed, rank)) % 2**32)
        if self.args.fp16 and self.args.device.type == "cpu":  # where Accelerate would silently stay in fp32
            self.accelerator.native_amp, self.accelerator.scaler = True, torch.amp.GradScaler("cpu")

    def _get_train_sampler(self, train_dataset: Any = None) -> RandomSampler:
        """Whole batches only, so that neither the processes nor the accumulation steps change what a step sees."""
        batch = self.args.train_batch_size * self.args.gradient_accumulation_steps * self.args.world_size
        return RandomSampler(self.train_dataset, num_samples=len(self.train_dataset) // batch * batch)

    def compute_loss(self, model: Any, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        if self.loss is None:
            return super().compute_loss(model, inputs, *args, **kwargs)
        return self.loss(model, inputs) / self.args.gradient_accumulation_steps

    def training_step(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        loss = super().training_step(*args, **kwargs)
        # Noted on the device and read at the next log or save, so that a GPU never waits for the check.
        self.first_bad_step += (self.first_bad_step == 0) * ~loss.isfinite() * (self.state.global_step + 1)
        return loss

    def check_loss(self) -> None:
        if step := int(self.first_bad_step):
            raise InputError(f"The loss is not finite at step {step}. Check the features, or lower --learning-rate.")

    def log(self, *args: Any, **kwargs: Any) -> None:
        self.check_loss()
        super().log(*args, **kwargs)

    def save_model(self, *args: Any, **kwargs: Any) -> None:
        self.check_loss()
        super().save_model(*args, **kwargs)

    def evaluate(self, *args: Any, **kwargs: Any) -> dict[str, float]:
        """Score answers as `hf_mcan.evaluate` does. The inherited loop would gather every logit and dense target."""
        self.log(metrics := {"eval_accuracy": self.accuracy()})
        self.control = self.callback_handler.on_evaluate(self.args, self.state, self.control, metrics)
        return metrics


class ProgressBar(TrainerCallback):
    """`Trainer`'s own bar prints its logs to standard output, which is for results."""

    def __init__(self, description: str) -> None:
        self.description = description
        self.bar: Any = None
        self.shown: dict[str, str] = {}

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.bar = progress(None, self.description, "steps", total=state.max_steps, initial=state.global_step)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.bar.update()

    def on_log(self, args: Any, state: Any, control: Any, logs: dict, **kwargs: Any) -> None:
        self.shown |= {name: f"{logs[name]:.3g}" for name in ("loss", "eval_accuracy") if name in logs}
        self.bar.set_postfix(self.shown, refresh=False)

    def close(self) -> None:
        """Not left to `on_train_end`, which a failure skips: the bar would then be drawn after the error."""
        if self.bar is not None:
            self.bar.close()


def train_with_recipe(
    answerer: Answerer,
    recipe: Recipe,
    questions: Questions,
    validation: Questions | None,
    folder: Path,
    seed: int,
    collate: Callable | None = None,
    loss: Loss | None = None,
) -> list[dict[str, float]]:
    """Train the model in place on its device, from the last checkpoint in `folder` if it has one. Returns the log."""
    if recipe.epochs == 0:
        return []
    model = answerer.model
    pieces = process_count() * recipe.accumulation_steps
    if recipe.batch_size % pieces or len(questions) < pieces:
        raise InputError(
            f"A batch of {min(recipe.batch_size, len(questions))} cannot be split evenly over {process_count()} "
            f"processes and {recipe.accumulation_steps} accumulation steps. Change --batch-size."
        )
    recipe = replace(recipe, batch_size=min(recipe.batch_size, len(questions) // pieces * pieces))
    bar = ProgressBar(f"Training on {len(questions):,} questions ({folder.name})")
    collate = collate or VQACollator(
        answerer.processor,
        model.config,
        questions.regions,
        answerer.text_states,
        question_inputs=question_inputs(answerer.processor, questions),
        allow_unknown=True,
    )
    parts = {"model": model, "data_collator": collate, "train_dataset": questions, "eval_dataset": validation}
    stopping = [StopAfterPeak(len(validation))] if validation and recipe.stop_early else []
    trainer = VQATrainer(
        **trainer_options(parts, recipe, len(questions) // recipe.batch_size, folder, seed, disable_tqdm=True),
        loss=loss,
        callbacks=[WholeCheckpoints(), bar, *stopping],
        accuracy=lambda: percent(Outcome.of(answerer, validation or questions).scores),
    )
    trainer.remove_callback(PrinterCallback)
    advice = f"Lower --batch-size from {recipe.batch_size}, or split each batch with --set accumulation_steps=N."
    with closing(bar), writing(folder), within_memory(advice), _plain_errors_from_workers():
        trainer.train(resume_from_checkpoint=agreed(last_whole_checkpoint(folder, model.config.num_labels)))
    # Score in fp32, as the saved model will. Accelerate's own unwrapping would strip our decorator with its autocast.
    for wrapper in ("forward", "_original_forward"):
        model.__dict__.pop(wrapper, None)
    return trainer.state.log_history


@contextmanager
def _plain_errors_from_workers() -> Iterator[None]:
    """PyTorch raises a loader worker's error again with the worker's traceback as its message."""
    try:
        yield
    except USER_ERRORS as error:
        if "in DataLoader worker process" not in str(error):
            raise
        raise type(error)(str(error).rpartition(f"{type(error).__name__}: ")[2].strip()) from error
