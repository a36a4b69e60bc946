"""MCAN-small at batch 64 beside a padded baseline, and the pipeline beside BLIP. On a GPU, only the first, in bf16."""

import argparse
import statistics
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from measuring import alternate, publish, ratio, sizes
from padded_mcan import REGIONS, WORDS, PaddedMCAN
from PIL import Image
from torch.nn import functional as F
from torch.utils.flop_counter import FlopCounterMode

import hf_mcan
from hf_mcan.models import onednn
from hf_mcan.sharing.exporting import export_network

BATCH = 64
VQA_V2_TRAIN = 444_000
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
PEER = "Salesforce/blip-vqa-base"
SUBJECTS = ["dog", "table", "woman", "bus", "umbrella"]
FORMS = ["What color is the {}?", "Is there a {} in the picture?", "Where is the {}?", "What is next to the {}?"]
QUESTIONS = [form.format(subject) for form in FORMS for subject in SUBJECTS]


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
        export_network(model, file := Path(folder, "model.onnx"), int8=True)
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


def model_rows(rounds):
    config = hf_mcan.MCANConfig()
    ours, baseline = hf_mcan.MCANForVisualQuestionAnswering(config).to(DEVICE), PaddedMCAN(config).to(DEVICE)
    assert ours.num_parameters() == sum(parameter.numel() for parameter in baseline.parameters())
    padded, tight = zip(*make_batches(config, rounds + 1), strict=True)
    left, right = torch.rand(2048, 2048, device=DEVICE), torch.rand(2048, 2048, device=DEVICE)

    contenders = {"baseline": inference(baseline.eval(), padded), "ours": inference(ours.eval(), tight)}
    contenders["product"] = inference(lambda: product(left, right), [{}] * (rounds + 1))
    if DEVICE == "cpu":
        contenders["int8"] = int8_inference(ours, tight)
        contenders["default"] = on_default_products(contenders["ours"])
    answering = alternate(contenders, rounds)
    work = gigaflops(contenders["ours"], 1)
    rows = [row("Inference", answering, "ours", work)]
    if DEVICE == "cpu":
        rows.append(row("Inference, on the baseline's matrix library", answering, "default", work))
        rows.append(row("Inference, int8 in ONNX Runtime", answering, "int8"))

    targets = (torch.rand(BATCH, config.num_labels, device=DEVICE) < 1e-3).float()
    contenders = {
        "baseline": training(baseline.train(), lambda batch: baseline(**batch), padded, targets),
        "ours": training(ours.train(), lambda batch: ours(**batch).logits, tight, targets),
    }
    steps = alternate(contenders, max(rounds // 2, 1))
    rows.append(row("Training step", steps, "ours", gigaflops(contenders["ours"], 1)))
    rate = 2 * 2048**3 / 1e9 / statistics.median(answering["product"])
    note = f"A 2048 x 2048 matrix product ran at {rate:,.0f} GFLOP/s."
    if DEVICE == "cuda":
        epoch = statistics.median(steps["ours"]) * VQA_V2_TRAIN / BATCH
        note += f" At this pace an epoch of VQA v2 takes {epoch:.0f} s, loading aside."
    return rows, note


def row(name, seconds, ours, work=None, against="padded MCAN"):
    times = [f"{1000 * statistics.median(seconds[one]):,.0f}" for one in (ours, "baseline")]
    rate = f"{work / statistics.median(seconds[ours]):,.0f}" if work else ""
    return [name, against, *times, f"{ratio(seconds, 'baseline', ours):.1f}x", rate]


def default_model(folder, pictures):
    """What `train` makes with no flags. Its weights do not change its speed, so it is not trained."""
    from datasets import Dataset

    rows = [
        {"image": pictures[n % 2], "question": question, "answer": SUBJECTS[n % 5]}
        for n, question in enumerate(QUESTIONS)
    ]
    hf_mcan.train(Dataset.from_list(rows), folder, epochs=0)
    return folder


def pipeline_rows(rounds):
    from transformers import BlipForQuestionAnswering, BlipProcessor, pipeline

    random = np.random.default_rng(0)
    pictures = [
        Image.fromarray(random.integers(256, size=(12, 16, 3), dtype=np.uint8)).resize((640, 480))
        for _ in range(rounds + 1)
    ]
    with tempfile.TemporaryDirectory() as folder:
        vqa = pipeline("visual-question-answering", model=default_model(folder, pictures))
    blip, processor = BlipForQuestionAnswering.from_pretrained(PEER).eval(), BlipProcessor.from_pretrained(PEER)

    def ask_blip(picture, questions):
        blip.generate(
            **processor([picture] * len(questions), questions, padding=True, return_tensors="pt"), max_new_tokens=10
        )

    def compare(name, questions, rounds):
        contenders = {
            "baseline": lambda turn: ask_blip(pictures[turn], questions),
            "ours": lambda turn: vqa(pictures[turn], questions),
        }
        return row(name, alternate(contenders, rounds), "ours", against="BLIP")

    return [
        compare("One question on a new picture", QUESTIONS[:1], rounds),
        compare("20 questions on a new picture", QUESTIONS, 1),
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=10)
    rounds = parser.parse_args().rounds
    torch.manual_seed(0)
    rows, note = model_rows(rounds)
    header = ["Work", "Against", "Ours (ms)", "Theirs (ms)", "Speed-up", "Our GFLOP/s"]
    publish(f"speed-{DEVICE}", header, rows + (pipeline_rows(rounds // 2) if DEVICE == "cpu" else []), note)
