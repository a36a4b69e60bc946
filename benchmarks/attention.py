"""What each of attention's shortcuts is worth: MCAN-small at batch 64 with all of them, and without each."""

from unittest import mock

import torch
from measuring import alternate, publish, ratio
from speed import BATCH, DEVICE, inference, make_batches, training

import hf_mcan
from hf_mcan.models import attention

ROUNDS = 3
WITHOUT = {
    "Projections folded into the words": lambda model: mock.patch.object(
        attention, "_is_only_weights", lambda _: False
    ),
    "One example at a time, and so the folding": lambda model: mock.patch.object(attention, "WIDE", 10**9),
    "Those and the fused kernel (eager)": lambda model: mock.patch.object(
        model.config, "_attn_implementation_internal", "eager"
    ),
}


def under(patch, model, run):
    def patched(turn):
        with patch(model):
            run(turn)

    return patched


def slowdowns(model, run):
    seconds = alternate({"all": run} | {name: under(patch, model, run) for name, patch in WITHOUT.items()}, ROUNDS)
    return [f"{ratio(seconds, name, 'all'):.2f}x" for name in WITHOUT]


if __name__ == "__main__":
    torch.manual_seed(0)
    model = hf_mcan.MCANForVisualQuestionAnswering(hf_mcan.MCANConfig()).to(DEVICE)
    batches = [tight for _, tight in make_batches(model.config, ROUNDS + 1)]
    targets = torch.zeros(BATCH, model.config.num_labels, device=DEVICE)
    answering = slowdowns(model, inference(model.eval(), batches))
    steps = slowdowns(model, training(model.train(), lambda batch: model(**batch).logits, batches, targets))
    publish(
        "attention",
        ["Without", "Inference takes", "A training step takes"],
        list(zip(WITHOUT, answering, steps, strict=True)),
    )
