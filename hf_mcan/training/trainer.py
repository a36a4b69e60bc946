"""`Trainer`, set up from a recipe's settings."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from torch.utils.data import RandomSampler
from transformers import PreTrainedModel, PrinterCallback, Trainer, TrainerControl

from ..answering.collator import VQACollator
from ..answering.predictor import Predictor
from ..evaluation.summary import Outcome, percent
from ..features.joining import Questions
from ..features.processor_cache import cache_questions
from ..features.resident import ResidentFeatures
from ..planning.settings import TrainingSettings
from ..support.devices import within_memory
from ..support.errors import USER_ERRORS, InputError
from ..support.files import writing
from ..support.runtime import agreed, process_count
from .arguments import trainer_options
from .callbacks import ProgressBar, StopAfterPeak, WholeCheckpoints, last_whole_checkpoint
from .static_steps import Batch, GraphedStep, Step, bucketed
from .teaching import Teaching

Loss = Callable[[PreTrainedModel, dict[str, torch.Tensor]], torch.Tensor]  # of a model on a batch, in place of its own

COUNT = "num_items_in_batch"


def replays_steps(device: torch.device) -> bool:
    """Several processes exchange their gradients during a step, which a graph would have to capture too."""
    return device.type == "cuda" and process_count() == 1


class VQATrainer(Trainer):
    control: TrainerControl

    def __init__(
        self,
        *args: object,
        accuracy: Callable[[], float],
        loss: Loss | None = None,
        resident: ResidentFeatures | None = None,
        **kwargs: object,
    ) -> None:
        super().__init__(*args, **kwargs)
        self.accuracy = accuracy
        self.loss = loss
        self.resident = resident
        self.step: Step = self._forward_and_backward
        is_graphed = replays_steps(self.args.device)
        if is_graphed:
            self.step = GraphedStep(self.step, self.model.parameters())
        self.has_few_shapes = is_graphed or self.args.torch_compile
        self.first_bad_step = torch.tensor(0, device=self.args.device)
        rank = self.args.process_index
        if rank:  # or every process would draw the same dropout and noise
            torch.manual_seed(hash((self.args.seed, rank)) % 2**32)
        if self.args.fp16 and self.args.device.type == "cpu":  # where Accelerate would silently stay in fp32
            self.accelerator.native_amp = True
            self.accelerator.scaler = torch.amp.GradScaler("cpu")

    def _get_train_sampler(self, train_dataset: Questions | None = None) -> RandomSampler:
        """Whole batches only, so that neither the processes nor the accumulation steps change what a step sees."""
        batch = self.args.train_batch_size * self.args.gradient_accumulation_steps * self.args.world_size
        return RandomSampler(self.train_dataset, num_samples=len(self.train_dataset) // batch * batch)

    def compute_loss(
        self, model: PreTrainedModel, inputs: dict[str, torch.Tensor], *args: object, **kwargs: object
    ) -> torch.Tensor:
        if self.loss is None:
            return super().compute_loss(model, inputs, *args, **kwargs)
        return self.loss(model, inputs) / self.args.gradient_accumulation_steps

    def training_step(
        self, model: PreTrainedModel, inputs: Batch, num_items_in_batch: torch.Tensor | None = None
    ) -> torch.Tensor:
        batch = self._prepare_inputs(bucketed(inputs) if self.has_few_shapes else inputs)
        if self.resident:
            batch = self.resident.filled(batch)
        loss = self.step(batch if num_items_in_batch is None else batch | {COUNT: num_items_in_batch})
        # Noted on the device and read at the next log or save, so that a GPU never waits for the check.
        self.first_bad_step += (self.first_bad_step == 0) * ~loss.isfinite() * (self.state.global_step + 1)
        return loss

    def _forward_and_backward(self, batch: Batch) -> torch.Tensor:
        inputs = dict(batch)
        count = inputs.pop(COUNT, None)
        with torch._dynamo.config.patch(allow_rnn=True):  # or a recurrent layer would break the compiled graph
            return super().training_step(self.model_wrapped, inputs, count)

    def floating_point_ops(self, inputs: Batch) -> int:
        """The inherited guess is for language models, and counts the weights anew at every step."""
        return 0

    def check_loss(self) -> None:
        step = int(self.first_bad_step)
        if step:
            raise InputError(f"The loss is not finite at step {step}. Check the features, or lower --learning-rate.")

    def log(self, *args: object, **kwargs: object) -> None:
        self.check_loss()
        super().log(*args, **kwargs)

    def save_model(self, *args: object, **kwargs: object) -> None:
        self.check_loss()
        super().save_model(*args, **kwargs)

    def evaluate(self, *args: object, **kwargs: object) -> dict[str, float]:
        """Score answers as `hf_mcan.evaluate` does. The inherited loop would gather every logit and dense target."""
        metrics = {"eval_accuracy": self.accuracy()}
        self.log(metrics)
        self.control = self.callback_handler.on_evaluate(self.args, self.state, self.control, metrics)
        return metrics


def train_with_recipe(
    predictor: Predictor,
    settings: TrainingSettings,
    questions: Questions,
    validation: Questions | None,
    folder: Path,
    seed: int,
    teaching: Teaching | None = None,
    stops: bool = False,
) -> list[dict[str, float]]:
    """Train the model in place on its device, from the last checkpoint in `folder` if it has one. Returns the log."""
    if settings.epochs == 0:
        return []
    model = predictor.model
    pieces = process_count() * settings.accumulation_steps
    if settings.batch_size % pieces or len(questions) < pieces:
        raise InputError(
            f"A batch of {min(settings.batch_size, len(questions))} cannot be split evenly over {process_count()} "
            f"processes and {settings.accumulation_steps} accumulation steps. Change --batch-size."
        )
    settings = replace(settings, batch_size=min(settings.batch_size, len(questions) // pieces * pieces))
    bar = ProgressBar(f"Training on {len(questions):,} questions ({folder.name})")
    cache_questions(predictor.processor, questions)
    resident = None if "image_blocks" in model.config.parts else ResidentFeatures.of(questions, model.device)
    collate: Callable = VQACollator(
        predictor.processor,
        None if teaching else model.config,
        resident.regions if resident else questions.regions,
        predictor.text_states,
        allow_unknown=True,
    )
    if teaching:
        collate = partial(teaching.labelled, collate)
    parts = {"model": model, "data_collator": collate, "train_dataset": questions, "eval_dataset": validation}
    stopping = [StopAfterPeak(len(validation))] if validation and stops else []
    trainer = VQATrainer(
        **trainer_options(parts, settings, len(questions) // settings.batch_size, folder, seed, disable_tqdm=True),
        loss=teaching.loss if teaching else None,
        resident=resident,
        callbacks=[WholeCheckpoints(), bar, *stopping],
        accuracy=lambda: percent(Outcome.of(predictor, validation or questions).scores),
    )
    trainer.remove_callback(PrinterCallback)
    advice = f"Lower --batch-size from {settings.batch_size}, or split each batch with --set accumulation_steps=N."
    with closing(bar), writing(folder), within_memory(advice), _plain_errors_from_workers():
        trainer.train(resume_from_checkpoint=agreed(last_whole_checkpoint(folder, model.config.num_labels)))
    del trainer.step  # it refers back to the trainer, which would keep the device's memory until a collection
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
