"""A recipe as `Trainer`'s own arguments."""

from pathlib import Path
from typing import Any

import torch
from transformers import TrainingArguments

from ..answering.workers import CONTEXT, worker_count
from ..features.opening import stores_in
from ..support.devices import training_precision
from ..support.runtime import PATIENCE, logger, process_count
from .optimization import loss_scale, make_optimizer, make_schedule
from .recipe import Recipe

SHORT_RUN_QUESTIONS = 50_000


def trainer_options(
    parts: dict[str, Any], recipe: Recipe, steps_per_epoch: int, folder: Path, seed: int, **changes: Any
) -> dict[str, Any]:
    """`parts` with their `args` and `optimizers`. `changes` are further keywords of `TrainingArguments`."""
    model, questions = parts["model"], parts["train_dataset"]
    size = recipe.batch_size // (process_count() * recipe.accumulation_steps)
    if (workers := recipe.workers) is None:
        workers = worker_count(
            model.device, lambda: parts["data_collator"]([questions[row % len(questions)] for row in range(size)])
        )
    if model.device.type == "cuda" and not stores_in(questions.regions) and not questions.sources:
        logger.info("A GPU may wait for these feature files. `hf-mcan extract` copies them into a quicker store.")
    device, precision, optimizer = model.device, training_precision(model.device), make_optimizer(model, recipe)
    is_long = steps_per_epoch * recipe.batch_size > SHORT_RUN_QUESTIONS
    steps_between = steps_per_epoch * (1 if is_long else -(-recipe.epochs // 5))
    settings = {
        "seed": seed,
        "data_seed": seed,
        "num_train_epochs": recipe.epochs,
        "per_device_train_batch_size": size,
        "per_device_eval_batch_size": 64,
        "gradient_accumulation_steps": recipe.accumulation_steps,
        "learning_rate": recipe.learning_rate,
        "max_grad_norm": recipe.max_grad_norm / loss_scale(recipe),
        "use_cpu": device.type == "cpu",
        "bf16": precision == "bf16",
        "fp16": precision == "fp16",
        "torch_compile": recipe.compile,
        "ddp_find_unused_parameters": model.config.image_blocks_config is not None,  # an encoder may hold a mask token
        "ddp_timeout": int(PATIENCE.total_seconds()),
        # Workers that outlived an epoch would draw other random numbers than a resumed run's, so none is persistent.
        "dataloader_num_workers": workers,
        "dataloader_pin_memory": device.type == "cuda",
        "accelerator_config": {"non_blocking": device.type == "cuda"},
        "eval_strategy": "steps" if parts["eval_dataset"] else "no",
        "eval_steps": steps_between,
        "save_steps": recipe.checkpoint_steps or steps_between,
        "logging_steps": min(steps_per_epoch, 50),
        "logging_nan_inf_filter": False,
        "report_to": recipe.report_to,
    }
    settings |= {"dataloader_multiprocessing_context": CONTEXT} if workers else {}
    arguments = TrainingArguments(str(folder), **settings | changes)
    # `Trainer` would take the first GPU, and spread over the others with `DataParallel`, which multiplies the batch.
    arguments._n_gpu = min(arguments.n_gpu, 1)
    arguments._setup_devices = arguments.distributed_state.device = device
    if device.index is not None and device.type != "cpu":
        torch.accelerator.set_device_index(device.index)
    total = arguments.max_steps if arguments.max_steps > 0 else recipe.epochs * steps_per_epoch
    schedule = make_schedule(optimizer, recipe, steps_per_epoch, max(total, 1))
    return parts | {"args": arguments, "optimizers": (optimizer, schedule)}
