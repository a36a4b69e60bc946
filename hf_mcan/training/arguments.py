"""`TrainingArguments` with what the papers' recipes add to them, and their optimiser and schedule."""

import math
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Self

import torch
from torch.optim.lr_scheduler import LambdaLR
from transformers import TrainingArguments

from ..answering.workers import CONTEXT, worker_count
from ..features.opening import stores_in
from ..models.answer_head import VQAForAnswering
from ..planning.settings import TrainingSettings
from ..support.devices import training_precision
from ..support.runtime import PATIENCE, logger, process_count

SHORT_RUN_QUESTIONS = 50_000
WARMUP_SHARE = 0.1
EVAL_BATCH_SIZE = 64


@dataclass
class VQATrainingArguments(TrainingArguments):
    """`TrainingSettings` describes the added fields. They take the place of `optim` and `lr_scheduler_type`."""

    optimizer: str = "adamw"
    schedule: str = "linear"
    warmup_epochs: int = 0
    decay_epochs: list[int] = field(default_factory=list)
    decay_factor: float = 1.0
    decay_steps: int = 1
    text_rate: float = 1.0
    image_rate: float = 1.0
    classifier_rate: float = 1.0
    residual_rate: float = 1.0

    @classmethod
    def of(cls, settings: TrainingSettings, folder: Path, **others: object) -> Self:
        # The papers sum the loss over the batch, and we average it. Only the optimiser's constants notice.
        scale = settings.batch_size if settings.summed_loss else 1
        arguments = {one.name: getattr(settings, one.name) for one in fields(cls) if hasattr(settings, one.name)}
        arguments |= {
            "num_train_epochs": settings.epochs,
            "per_device_train_batch_size": settings.batch_size // (process_count() * settings.accumulation_steps),
            "gradient_accumulation_steps": settings.accumulation_steps,
            "adam_beta1": settings.betas[0],
            "adam_beta2": settings.betas[1],
            "adam_epsilon": settings.epsilon / scale,
            "max_grad_norm": settings.max_grad_norm / scale,
            "weight_decay": settings.weight_decay / (1 if settings.optimizer == "adamw" else scale),
            "torch_compile": settings.compile,
        }
        arguments |= {"output_dir": str(folder)} | others
        return cls(**arguments)


def trainer_options(
    parts: dict, settings: TrainingSettings, steps_per_epoch: int, folder: Path, seed: int, **changes: object
) -> dict:
    """`parts` with their `args` and `optimizers`. `changes` are further keywords of `TrainingArguments`."""
    model = parts["model"]
    device = model.device
    precision = training_precision(device, model.num_parameters(only_trainable=True))
    workers = _workers(parts, settings, steps_per_epoch)
    is_long = steps_per_epoch * settings.batch_size > SHORT_RUN_QUESTIONS
    steps_between = steps_per_epoch * (1 if is_long else -(-settings.epochs // 5))
    others = {
        "seed": seed,
        "data_seed": seed,
        "per_device_eval_batch_size": EVAL_BATCH_SIZE,
        "use_cpu": device.type == "cpu",
        "bf16": precision == "bf16",
        "fp16": precision == "fp16",
        "ddp_find_unused_parameters": "image_blocks" in model.config.parts,  # an encoder may hold a mask token
        "ddp_timeout": int(PATIENCE.total_seconds()),
        # Workers that outlived an epoch would draw other random numbers than a resumed run's, so none is persistent.
        "dataloader_num_workers": workers,
        "dataloader_pin_memory": device.type == "cuda",
        "accelerator_config": {"non_blocking": device.type == "cuda"},
        "eval_strategy": "steps" if parts["eval_dataset"] else "no",
        "eval_steps": steps_between,
        "save_steps": settings.checkpoint_steps or steps_between,
        "logging_steps": min(steps_per_epoch, 50),
        "logging_nan_inf_filter": False,
    }
    if workers:
        others["dataloader_multiprocessing_context"] = CONTEXT
    arguments = VQATrainingArguments.of(settings, folder, **others | changes)

    # `Trainer` would take the first GPU, and spread over the others with `DataParallel`, which multiplies the batch.
    arguments._n_gpu = min(arguments.n_gpu, 1)
    arguments._setup_devices = arguments.distributed_state.device = device
    if device.index is not None and device.type != "cpu":
        torch.accelerator.set_device_index(device.index)

    optimizer = make_optimizer(model, arguments)
    total = arguments.max_steps if arguments.max_steps > 0 else math.ceil(arguments.num_train_epochs * steps_per_epoch)
    schedule = LambdaLR(optimizer, lambda step: rate_factor(arguments, step, steps_per_epoch, max(total, 1)))
    return parts | {"args": arguments, "optimizers": (optimizer, schedule)}


def _workers(parts: dict, settings: TrainingSettings, steps_per_epoch: int) -> int:
    device = parts["model"].device
    questions = parts["train_dataset"]
    if device.type == "cuda" and not stores_in(questions.regions) and not questions.sources:
        logger.info("A GPU may wait for these feature files. `hf-mcan extract` copies them into a quicker store.")
    if settings.workers is not None:
        return settings.workers
    size = settings.batch_size // (process_count() * settings.accumulation_steps)
    return worker_count(
        device, steps_per_epoch, lambda: parts["data_collator"]([questions[row] for row in range(size)])
    )


def make_optimizer(model: VQAForAnswering, arguments: VQATrainingArguments) -> torch.optim.Optimizer:
    model = getattr(model, "get_base_model", lambda: model)()  # an adapter's layers are inside it
    trunk = model.model
    modules_at_rates = [
        ([model.classifier] if model.answer_text or model.text_rows else [], arguments.classifier_rate),
        (trunk.residual_outputs(), arguments.residual_rate),
        ([trunk.words] if model.config.text_encoder_config else [], arguments.text_rate),
        ([trunk.image_blocks] if trunk.image_blocks else [], arguments.image_rate),
    ]
    shares = {one: rate for modules, rate in modules_at_rates for module in modules for one in module.parameters()}
    groups: dict[tuple[float, float], list] = {}
    for parameter in model.parameters():
        if parameter.requires_grad:
            rate = arguments.learning_rate * shares.get(parameter, 1)
            is_spared = arguments.optimizer == "adamw" and parameter.ndim < 2
            groups.setdefault((rate, 0 if is_spared else arguments.weight_decay), []).append(parameter)
    parameters = [{"params": group, "lr": rate, "weight_decay": decay} for (rate, decay), group in groups.items()]

    options = {"lr": arguments.learning_rate, "eps": arguments.adam_epsilon}
    betas = arguments.adam_beta1, arguments.adam_beta2
    if arguments.optimizer == "rmsprop":
        return torch.optim.RMSprop(parameters, momentum=betas[0], alpha=betas[1], **options)
    if arguments.optimizer == "adamax":
        return torch.optim.Adamax(parameters, betas=betas, **options)
    adam = torch.optim.AdamW if arguments.optimizer == "adamw" else torch.optim.Adam
    return adam(parameters, betas=betas, fused=True, **options)


def rate_factor(arguments: VQATrainingArguments, step: int, steps_per_epoch: int, total: int) -> float:
    step %= total  # a `Trainer` that trains again keeps its scheduler, which then starts again too
    if arguments.schedule == "exponential":
        return arguments.decay_factor ** (step / arguments.decay_steps)
    if arguments.schedule == "linear":
        return min((step + 1) / (WARMUP_SHARE * total), (total - step) / ((1 - WARMUP_SHARE) * total), 1)
    epoch = step // steps_per_epoch
    warmup = min((epoch + 1) / (arguments.warmup_epochs + 1), 1)
    return warmup * arguments.decay_factor ** sum(epoch >= start for start in arguments.decay_epochs)
