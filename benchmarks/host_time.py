"""What the host does in one training step of MCAN-small on a GPU, beside the padded model.

The models have their real depth and a tiny width, so that the arithmetic takes no time. Dropout and attention are one
fused operation each, as they are on a GPU.
"""

import statistics
from collections import Counter
from unittest import mock

import torch
from measuring import alternate, publish, ratio
from padded_mcan import PaddedMCAN
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode

import hf_mcan
from hf_mcan.models.attention import Attention
from hf_mcan.models.layers import Dropout

ROUNDS = 200
CONFIG = hf_mcan.MCANConfig(hidden_size=16, visual_feat_dim=8, vocab_size=9, num_labels=5)
MASK = torch.tensor([[1, 1, 1], [1, 1, 0]])
BATCH = {"input_ids": MASK, "attention_mask": MASK, "visual_feats": torch.rand(2, 3, 8), "visual_attention_mask": MASK}


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if not op.is_view:  # a view starts no kernel
            self.counts[op.overloadpacket.__name__] += 1
        return op(*args, **(kwargs or {}))


def stepper(model, logits_of):
    optimizer = torch.optim.Adam(model.train().parameters(), 1e-4, fused=True)

    def step(turn):
        F.binary_cross_entropy_with_logits(logits_of(model(**BATCH)), torch.zeros(2, 5)).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def operations(step):
    with Operations() as mode:
        step(0)
    return mode.counts


if __name__ == "__main__":
    torch.set_num_threads(1)
    baseline = PaddedMCAN(CONFIG)
    for layer in baseline.modules():
        if isinstance(layer, torch.nn.MultiheadAttention):
            layer.dropout = 0.0  # the CPU's fused kernel has none
    steps = {"ours": stepper(hf_mcan.MCANForVisualQuestionAnswering(CONFIG), lambda output: output.logits)}
    steps["baseline"] = stepper(baseline, lambda logits: logits)
    with (
        mock.patch.object(F, "dropout", lambda states, rate, *_: torch.native_dropout(states, rate, True)[0]),
        mock.patch.object(Dropout, "forward", torch.nn.Dropout.forward),
        mock.patch.object(Attention, "rate", 0.0),
    ):
        seconds = alternate(steps, ROUNDS)
        counts = {name: operations(step) for name, step in steps.items()}
    rows = [
        [
            title,
            counts[name].total(),
            f"{1000 * statistics.median(seconds[name]):.1f}",
            f"{ratio(seconds, name, 'baseline'):.2f}x",
        ]
        for name, title in (("ours", "Ours"), ("baseline", "Padded MCAN"))
    ]
    commonest = ", ".join(f"{count} `{name}`" for name, count in counts["ours"].most_common(6))
    publish("host-time", ["Model", "Operations", "Host's time (ms)", "Ratio"], rows, f"Ours are mostly {commonest}.")
