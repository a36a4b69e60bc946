"""A recipe's optimiser and learning-rate schedule."""

from typing import Any

import torch
from torch.optim.lr_scheduler import LambdaLR

from ..models.answer_head import VQAForAnswering
from .recipe import Recipe

WARMUP_SHARE = 0.1


def loss_scale(recipe: Recipe) -> int:
    """The papers sum the loss over the batch, and we average it. Only the optimiser's constants notice."""
    return recipe.batch_size if recipe.summed_loss else 1


def make_optimizer(model: VQAForAnswering, recipe: Recipe) -> torch.optim.Optimizer:
    model = getattr(model, "get_base_model", lambda: model)()  # an adapter's layers are inside it
    uses_answer_text = model.answer_text or model.text_rows
    shares = dict.fromkeys(model.classifier.parameters(), recipe.classifier_rate) if uses_answer_text else {}
    shares |= {one: recipe.residual_rate for layer in model.model.residual_outputs() for one in layer.parameters()}
    if model.config.text_encoder_config:
        shares |= dict.fromkeys(model.model.words.parameters(), recipe.text_rate)
    if model.model.image_blocks is not None:
        shares |= dict.fromkeys(model.model.image_blocks.parameters(), recipe.image_rate)
    groups: dict[tuple[float, float], list] = {}
    for parameter in model.parameters():
        if parameter.requires_grad:
            rate = recipe.learning_rate * shares.get(parameter, 1)
            is_spared = recipe.optimizer == "adamw" and parameter.ndim < 2
            groups.setdefault((rate, 0 if is_spared else recipe.weight_decay), []).append(parameter)
    decay_scale = 1 if recipe.optimizer == "adamw" else loss_scale(recipe)
    parameters = [
        {"params": group, "lr": rate, "weight_decay": decay / decay_scale} for (rate, decay), group in groups.items()
    ]

    options: dict[str, Any] = {"lr": recipe.learning_rate, "eps": recipe.epsilon / loss_scale(recipe)}
    first, second = recipe.betas
    if recipe.optimizer == "rmsprop":
        return torch.optim.RMSprop(parameters, momentum=first, alpha=second, **options)
    if recipe.optimizer == "adamax":
        return torch.optim.Adamax(parameters, betas=(first, second), **options)
    adam = torch.optim.AdamW if recipe.optimizer == "adamw" else torch.optim.Adam
    return adam(parameters, betas=(first, second), fused=True, **options)


def rate_factor(recipe: Recipe, step: int, steps_per_epoch: int, total: int) -> float:
    step %= total  # a `Trainer` that trains again keeps its scheduler, which then starts again too
    if recipe.schedule == "exponential":
        return recipe.decay_factor ** (step / recipe.decay_steps)
    if recipe.schedule == "linear":
        return min((step + 1) / (WARMUP_SHARE * total), (total - step) / ((1 - WARMUP_SHARE) * total), 1)
    epoch = step // steps_per_epoch
    warmup = min((epoch + 1) / (recipe.warmup_epochs + 1), 1)
    return warmup * recipe.decay_factor ** sum(epoch >= start for start in recipe.decay_epochs)


def make_schedule(optimizer: torch.optim.Optimizer, recipe: Recipe, steps_per_epoch: int, total: int) -> LambdaLR:
    return LambdaLR(optimizer, lambda step: rate_factor(recipe, step, steps_per_epoch, total))
