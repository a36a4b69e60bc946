"""`Trainer`, set up from a recipe."""

import copy
import multiprocessing
from collections import ChainMap
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import RandomSampler
from transformers import PrinterCallback, Trainer, TrainerCallback, TrainingArguments

from ..answering.answerer import Answerer
from ..answering.collator import VQACollator
from ..evaluation.summary import Outcome, percent
from ..features.grounding import grounder_scores, score_keys
from ..features.joining import Questions
from ..support.devices import training_precision, within_memory
from ..support.errors import USER_ERRORS, InputError
from ..support.files import writing
from ..support.runtime import PATIENCE, agreed, process_count, progress
from .checkpoints import WholeCheckpoints, last_whole_checkpoint
from .optimization import loss_scale, make_optimizer, make_schedule
from .recipe import Recipe
from .rehearsal import joined, repeats
from .stopping import StopAfterPeak

# Any other way of starting a worker imports the user's script again, which then needs a `__main__` guard.
CAN_FORK = "fork" in multiprocessing.get_all_start_methods()
GPU_WORKERS = 4
LOGIT_PENALTY = 0.1  # as in dark experience replay (Buzzega et al. 2020)
SHORT_RUN_QUESTIONS = 50_000


class VQATrainer(Trainer):
    control: Any

    def __init__(self, *args: Any, accuracy: Callable[[], float], parent: Any = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.accuracy, self.parent = accuracy, parent
        self.first_bad_step = torch.tensor(0, device=self.args.device)
        if rank := self.args.process_index:  # or every process would draw the same dropout and noise
            torch.manual_seed(hash((self.args.seed, rank)) % 2**32)
        if self.args.fp16 and self.args.device.type == "cpu":  # where Accelerate would silently stay in fp32
            self.accelerator.native_amp, self.accelerator.scaler = True, torch.amp.GradScaler("cpu")

    def _get_train_sampler(self, train_dataset: Any = None) -> RandomSampler:
        """Whole batches only, so that neither the processes nor the accumulation steps change what a step sees."""
        batch = self.args.train_batch_size * self.args.gradient_accumulation_steps * self.args.world_size
        return RandomSampler(self.train_dataset, num_samples=len(self.train_dataset) // batch * batch)

    def compute_loss(self, model: Any, inputs: dict[str, Any], return_outputs: bool = False, **kwargs: Any) -> Any:
        """A rehearsed question's targets are the parent's scores, under the same dropout and noise."""
        if self.parent is None:
            return super().compute_loss(model, inputs, return_outputs, **kwargs)
        device = self.args.device
        with torch.no_grad(), torch.random.fork_rng([device] * (device.type != "cpu"), device_type=device.type):
            before = self.parent(**inputs | {"labels": None}).logits
        labels = inputs.get("labels", torch.zeros_like(before))
        is_old = ~labels.any(1, keepdim=True)
        inputs = inputs | {"labels": torch.where(is_old, self.parent.scores(before), labels)}
        loss, output = super().compute_loss(model, inputs, True, **kwargs)
        if self.parent.config.has_grounder:  # which may favour any answer on a new picture, so every logit matters
            moved = (output.logits - before) * is_old * (self.parent.mix.network_weights != 0)
            loss = loss + LOGIT_PENALTY * moved.square().sum(1).mean() / self.args.gradient_accumulation_steps
        return loss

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


def fit(
    answerer: Answerer,
    recipe: Recipe,
    questions: Questions,
    validation: Questions | None,
    folder: Path,
    seed: int,
    rehearsed: Questions | None = None,
) -> list[dict[str, float]]:
    """Train the model in place on its device, from the last checkpoint in `folder` if it has one. Returns the log."""
    if recipe.epochs == 0:
        return []
    model, pieces = answerer.model, process_count() * recipe.accumulation_steps
    grounded = _grounder_scores(answerer, questions, rehearsed)
    questions = joined(questions, rehearsed, repeats(len(rehearsed or ()), len(questions)))
    if recipe.batch_size % pieces or len(questions) < pieces:
        raise InputError(
            f"A batch of {min(recipe.batch_size, len(questions))} cannot be split evenly over {process_count()} "
            f"processes and {recipe.accumulation_steps} accumulation steps. Change --batch-size."
        )
    recipe = replace(recipe, batch_size=min(recipe.batch_size, len(questions) // pieces * pieces))
    optimizer = make_optimizer(model, recipe)
    bar = ProgressBar(f"Training on {len(questions):,} questions ({folder.name})")
    trainer = VQATrainer(
        model,
        _arguments(model, recipe, len(questions), validation is not None, folder, seed),
        data_collator=VQACollator(
            answerer.processor, model.config, questions.regions, answerer.text_states, grounded=grounded
        ),
        train_dataset=questions,
        eval_dataset=validation,
        optimizers=(optimizer, make_schedule(optimizer, recipe, len(questions) // recipe.batch_size)),
        callbacks=[
            WholeCheckpoints(),
            bar,
            *([StopAfterPeak(len(validation))] if validation and recipe.stop_early else []),
        ],
        parent=copy.deepcopy(model, _frozen_words(model)).train() if rehearsed else None,
        accuracy=lambda: percent(Outcome.of(answerer, validation or questions).scores),
    )
    trainer.remove_callback(PrinterCallback)
    advice = f"Lower --batch-size from {recipe.batch_size}, or split each batch with --set accumulation_steps=N."
    with closing(bar), writing(folder), within_memory(advice), _plain_errors_from_workers():
        trainer.train(resume_from_checkpoint=agreed(last_whole_checkpoint(folder)))
    # Score in fp32, as the saved model will. Accelerate's own unwrapping would strip our decorator with its autocast.
    for wrapper in ("forward", "_original_forward"):
        model.__dict__.pop(wrapper, None)
    return trainer.state.log_history


def _frozen_words(model: Any) -> dict[int, Any]:
    return {id(model.model.words): model.model.words} if model.config.freeze_words else {}


def _grounder_scores(answerer: Answerer, questions: Questions, rehearsed: Questions | None) -> Any:
    """A rehearsed question has no picture, so there all the answers are alike."""
    if (scores := grounder_scores(answerer.processor, questions)) is None or not rehearsed:
        return scores
    even = np.zeros((1, answerer.model.config.num_labels), np.float16)
    return ChainMap(scores, dict.fromkeys(score_keys(rehearsed), even))  # type: ignore[arg-type]


def _arguments(model: Any, recipe: Recipe, questions: int, validates: bool, folder: Path, seed: int) -> Any:
    device, steps_per_epoch = model.device, questions // recipe.batch_size
    steps_between = steps_per_epoch * (1 if questions > SHORT_RUN_QUESTIONS else -(-recipe.epochs // 5))
    on_gpu, precision = device.type == "cuda", training_precision(device)
    workers = GPU_WORKERS * (on_gpu and CAN_FORK) if recipe.workers is None else recipe.workers
    arguments = TrainingArguments(
        output_dir=str(folder),
        seed=seed,
        data_seed=seed,
        num_train_epochs=recipe.epochs,
        per_device_train_batch_size=recipe.batch_size // (process_count() * recipe.accumulation_steps),
        gradient_accumulation_steps=recipe.accumulation_steps,
        learning_rate=recipe.learning_rate,
        max_grad_norm=recipe.max_grad_norm / loss_scale(recipe),
        use_cpu=device.type == "cpu",
        bf16=precision == "bf16",
        fp16=precision == "fp16",
        torch_compile=recipe.compile,
        ddp_find_unused_parameters=model.model.image_blocks is not None,  # an encoder may hold a mask token or a pooler
        ddp_timeout=int(PATIENCE.total_seconds()),
        # Workers that outlived an epoch would draw other random numbers than a resumed run's.
        dataloader_num_workers=workers,
        dataloader_multiprocessing_context="fork" if workers and CAN_FORK else None,
        dataloader_pin_memory=on_gpu,
        accelerator_config={"non_blocking": on_gpu},
        remove_unused_columns=False,
        eval_strategy="steps" if validates else "no",
        eval_steps=steps_between,
        save_steps=recipe.checkpoint_steps or steps_between,
        logging_steps=min(steps_per_epoch, 50),
        logging_nan_inf_filter=False,
        disable_tqdm=True,
        report_to=recipe.report_to,
    )
    # `Trainer` would take the first GPU, and spread over the others with `DataParallel`, which multiplies the batch.
    arguments._n_gpu = min(arguments.n_gpu, 1)
    arguments._setup_devices = arguments.distributed_state.device = device
    if device.index is not None and device.type != "cpu":
        torch.accelerator.set_device_index(device.index)
    return arguments


@contextmanager
def _plain_errors_from_workers() -> Iterator[None]:
    """PyTorch raises a loader worker's error again with the worker's traceback as its message."""
    try:
        yield
    except USER_ERRORS as error:
        if "in DataLoader worker process" not in str(error):
            raise
        raise type(error)(str(error).rpartition(f"{type(error).__name__}: ")[2].strip()) from error
