"""MCAN-small at batch 64 beside a padded baseline, and the pipeline beside BLIP."""

import argparse
import copy
import statistics
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from measuring import alternate, publish, row, sizes
from padded_mcan import REGIONS, WORDS, PaddedMCAN
from torch.nn import functional as F
from torch.utils.flop_counter import FlopCounterMode

import hf_mcan
from hf_mcan.models import onednn
from hf_mcan.processing.encoder import has_quick_bf16
from hf_mcan.sharing.exporting import export_network

BATCH = 64
HEADER = ["Work", "Against", "Ours (ms)", "Theirs (ms)", "Speed-up", "Our GFLOP/s"]
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def make_batches(config, count):
    """Each batch twice: padded to the authors' sizes, and to its own longest, as the processor pads it."""
    random = np.random.default_rng(0)
    lengths = (
        torch.from_numpy(sizes(kind, count * BATCH, random)).view(count, BATCH, 1) for kind in ("words", "regions")
    )
    for words, regions in zip(*lengths, strict=True):
        text, visual = torch.arange(WORDS) < words, torch.arange(REGIONS) < regions
        padded = {
            "input_ids": torch.randint(2, config.vocab_size, text.shape) * text,
            "attention_mask": text.long(),
            "visual_feats": torch.rand(*visual.shape, config.visual_feat_dim) * visual[..., None],
            "visual_attention_mask": visual.long(),
        }
        padded = {name: value.to(DEVICE) for name, value in padded.items()}
        yield (
            padded,
            {
                name: value[:, : (regions if "visual" in name else words).max()].contiguous()
                for name, value in padded.items()
            },
        )


def precision():
    return torch.autocast(DEVICE, torch.bfloat16, enabled=DEVICE == "cuda")


def inference(forward, batches):
    def run(turn):
        with torch.inference_mode(), precision():
            forward(**batches[turn])

    return run


def training(model, logits_of, batches, targets):
    optimizer = torch.optim.Adam(model.parameters(), 1e-4, fused=True)

    def run(turn):
        with precision():
            loss = F.binary_cross_entropy_with_logits(logits_of(batches[turn]), targets, reduction="sum") / BATCH
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return run


def int8_inference(model, batches):
    import onnxruntime

    with tempfile.TemporaryDirectory() as folder:
        export_network(copy.deepcopy(model), file := Path(folder, "model.onnx"), int8=True)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        options.add_session_config_entry("session.force_spinning_stop", "1")  # or it would slow the next contender
        session = onnxruntime.InferenceSession(file, options)
    return lambda turn: session.run(None, {name: value.numpy() for name, value in batches[turn].items()})


def on_default_products(run):
    return mock.patch.object(onednn, "MKL_IS_SLOW", False)(run)


def product(left, right):
    with onednn.fast_linear_layers(left.device):
        return F.linear(left, right)


def gigaflops(run, turn):
    """Of the matrix products that PyTorch's counter knows, which leaves out the LSTM and fused attention on a CPU."""
    with FlopCounterMode(display=False) as counter:
        on_default_products(run)(turn)
    return counter.get_total_flops() / 1e9


def model_rows(rounds, config, other_precisions):
    ours, baseline = hf_mcan.MCANForVisualQuestionAnswering(config).to(DEVICE), PaddedMCAN(config).to(DEVICE)
    assert ours.num_parameters() == sum(parameter.numel() for parameter in baseline.parameters())
    padded, tight = zip(*make_batches(config, rounds + 1), strict=True)
    left, right = torch.rand(2048, 2048, device=DEVICE), torch.rand(2048, 2048, device=DEVICE)

    contenders = {"baseline": inference(baseline.eval(), padded), "ours": inference(ours.eval(), tight)}
    contenders["product"] = inference(lambda: product(left, right), [{}] * (rounds + 1))
    if other_precisions:
        contenders["int8"] = int8_inference(ours, tight)
    if other_precisions and has_quick_bf16(torch.device(DEVICE)):
        contenders["bf16"] = inference(copy.deepcopy(ours).bfloat16(), tight)
    answering = alternate(contenders, rounds)
    work = gigaflops(contenders["ours"], 1)
    rows = [row("Inference", answering, "ours", work)]
    others = {"bf16": "Inference, bf16", "int8": "Inference, int8 in ONNX Runtime"}
    rows += [row(name, answering, key) for key, name in others.items() if key in answering]

    targets = (torch.rand(BATCH, config.num_labels, device=DEVICE) < 1e-3).float()
    contenders = {
        "baseline": training(baseline.train(), lambda batch: baseline(**batch), padded, targets),
        "ours": training(ours.train(), lambda batch: ours(**batch).logits, tight, targets),
    }
    steps = alternate(contenders, max(rounds // 2, 1))
    rows.append(row("Training step", steps, "ours", gigaflops(contenders["ours"], 1)))
    rate = 2 * 2048**3 / 1e9 / statistics.median(answering["product"])
    return rows, f"A 2048 x 2048 matrix product ran at {rate:,.0f} GFLOP/s."


if __name__ == "__main__":
    from new_pictures import pipeline_rows  # it needs `datasets`, which gpu.py does not

    assert DEVICE == "cpu", "Set CUDA_VISIBLE_DEVICES= for this table, or run `make gpu-check`."
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=4)
    arguments = parser.parse_args()
    torch.manual_seed(0)
    rows, note = model_rows(arguments.rounds, hf_mcan.MCANConfig(), other_precisions=True)
    note = f"Its kernels were {torch.backends.cpu.get_cpu_capability()}. {note}"
    publish("speed-cpu", HEADER, rows + pipeline_rows(arguments.rounds, 32), note)
