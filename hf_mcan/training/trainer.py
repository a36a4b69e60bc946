"""`Trainer`, set up from a recipe."""

import shutil
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import RandomSampler
from transformers import PrinterCallback, Trainer, TrainerCallback, TrainingArguments

from ..answering.answerer import Answerer
from ..answering.collator import VQACollator
from ..evaluation.summary import Outcome, percent
from ..features.joining import Questions
from ..support.errors import InputError
from ..support.files import flush, write_text, writing
from ..support.runtime import processes, progress
from .optimization import loss_scale, make_optimizer, make_schedule
from .recipes import Recipe

WHOLE_MARK = "whole"
SHORT_RUN_QUESTIONS = 50_000


class VQATrainer(Trainer):
    control: Any

    def __init__(self, *args: Any, accuracy: Callable[[], float], **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.accuracy = accuracy
        self.first_bad_step = torch.tensor(0, device=self.args.device)

    def _get_train_sampler(self, train_dataset: Any = None) -> RandomSampler:
        """Whole batches only, so that neither the processes nor the accumulation steps change what a step sees."""
        batch = self.args.train_batch_size * self.args.gradient_accumulation_steps * self.args.world_size
        return RandomSampler(self.train_dataset, num_samples=len(self.train_dataset) // batch * batch)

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


class WholeCheckpoints(TrainerCallback):
    """Marks a checkpoint once all of it is on disk, and only then removes the ones before it."""

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        processes().wait_for_everyone()
        if args.should_save:
            newest = Path(args.output_dir, f"checkpoint-{state.global_step}")
            for file in newest.iterdir():
                flush(file)
            write_text(newest / WHOLE_MARK, "")
            for older in set(newest.parent.glob("checkpoint-*")) - {newest}:
                (older / WHOLE_MARK).unlink(missing_ok=True)
                shutil.rmtree(older)


def last_whole_checkpoint(folder: Path) -> str | None:
    whole = [mark.parent for mark in folder.glob(f"checkpoint-*/{WHOLE_MARK}")]
    return str(max(whole, key=lambda one: int(one.name.rpartition("-")[2]))) if whole else None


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
    answerer: Answerer, recipe: Recipe, questions: Questions, validation: Questions | None, folder: Path, seed: int
) -> list[dict[str, float]]:
    """Train the model in place, from the last checkpoint in `folder` if it has one. Returns the log."""
    model, state = answerer.model, processes()
    model.to(state.device)
    if recipe.epochs == 0:
        return []
    pieces = state.num_processes * recipe.accumulation_steps
    if recipe.batch_size % pieces or len(questions) < pieces:
        raise InputError(
            f"A batch of {min(recipe.batch_size, len(questions))} cannot be split evenly over {state.num_processes} "
            f"processes and {recipe.accumulation_steps} accumulation steps. Change --batch-size."
        )
    recipe = replace(recipe, batch_size=min(recipe.batch_size, len(questions) // pieces * pieces))
    steps_per_epoch = len(questions) // recipe.batch_size
    epochs_between = 1 if len(questions) > SHORT_RUN_QUESTIONS else -(-recipe.epochs // 5)
    on_gpu = state.device.type == "cuda"
    workers = 4 * on_gpu if recipe.workers is None else recipe.workers
    arguments = TrainingArguments(
        output_dir=str(folder),
        seed=seed,
        data_seed=seed,
        num_train_epochs=recipe.epochs,
        per_device_train_batch_size=recipe.batch_size // pieces,
        gradient_accumulation_steps=recipe.accumulation_steps,
        learning_rate=recipe.learning_rate,
        max_grad_norm=recipe.max_grad_norm / loss_scale(recipe),
        use_cpu=state.device.type == "cpu",
        bf16=on_gpu and torch.cuda.is_bf16_supported(including_emulation=False),
        torch_compile=recipe.compile,
        ddp_find_unused_parameters=False,
        dataloader_num_workers=workers,
        dataloader_persistent_workers=workers > 0,
        dataloader_pin_memory=on_gpu,
        accelerator_config={"non_blocking": on_gpu},
        remove_unused_columns=False,
        eval_strategy="steps" if validation else "no",
        eval_steps=epochs_between * steps_per_epoch,
        save_steps=recipe.checkpoint_steps or epochs_between * steps_per_epoch,
        logging_steps=min(steps_per_epoch, 50),
        logging_nan_inf_filter=False,
        disable_tqdm=True,
        report_to=recipe.report_to,
    )
    arguments._n_gpu = min(arguments.n_gpu, 1)  # several GPUs take a launcher; `DataParallel` would multiply the batch
    optimizer = make_optimizer(model, recipe)
    bar = ProgressBar(f"Training on {len(questions):,} questions")
    trainer = VQATrainer(
        model,
        arguments,
        data_collator=VQACollator(answerer.processor, model.config, questions.regions, answerer.text_states),
        train_dataset=questions,
        eval_dataset=validation,
        optimizers=(optimizer, make_schedule(optimizer, recipe, steps_per_epoch)),
        callbacks=[WholeCheckpoints(), bar],
        accuracy=lambda: percent(Outcome.of(answerer, validation or questions).scores),
    )
    trainer.remove_callback(PrinterCallback)
    with closing(bar), writing(folder):
        trainer.train(resume_from_checkpoint=last_whole_checkpoint(folder))
    trainer.accelerator.unwrap_model(model, keep_fp32_wrapper=False)  # score in fp32, as the saved model will
    return trainer.state.log_history
