"""Each way of using a model, on real pictures that it has not seen: python benchmarks/ways_in.py TABLE"""

import base64
import http.client
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from timeit import timeit
from urllib.parse import urlsplit

import torch
from measuring import alternate, publish
from PIL import Image
from torch.utils.flop_counter import FlopCounterMode
from transformers import pipeline

import hf_mcan
from hf_mcan.models import onednn
from hf_mcan.planning.recipes import PRESETS
from hf_mcan.processing.packing import with_packed_weights
from hf_mcan.questions.examples import cells_of
from hf_mcan.sharing.runner import Runner

SIDE = 2048
BATCH = 16
TRAINED_PICTURES = 40
ROUNDS = 7  # of the short calls
ONE_QUESTION = "The pipeline: one question"
PACKED_PRODUCTS = dict.fromkeys(
    (torch.ops.onednn.qlinear_pointwise, torch.ops.mkldnn._linear_pointwise),
    lambda rows, *_, out_shape, **__: 2 * math.prod(rows) * out_shape[-1],
)


def matrix_rate(encoder):
    """Operations a second, in the encoder's precision."""
    layer = torch.nn.Sequential(torch.nn.Linear(SIDE, SIDE)).to(encoder.dtype).requires_grad_(False)
    layer, rows = with_packed_weights(layer, encoder.runs_in_int8), torch.randn(SIDE, SIDE).to(encoder.dtype)
    with onednn.fast_linear_layers(rows.device):
        return 2 * SIDE**3 / statistics.median(alternate({"": lambda _: layer(rows)}, ROUNDS)[""])


def operations(call):
    with FlopCounterMode(display=False, custom_mapping=PACKED_PRODUCTS) as counter:
        call(0)
    return counter.get_total_flops()


def ways(preset, rows, folder):
    """Each way's call, how often it is timed, and whether this thread does its work, so that it can be counted."""
    model, pictures = PRESETS[preset].start, [row["image"] for row in rows]
    question = rows[0]["question"]
    vqa = pipeline("vqa", model=hf_mcan.pretrained(model))
    large = [folder / f"{turn}.jpg" for turn in range(ROUNDS + 1)]
    for picture, file in zip(pictures, large, strict=False):
        Image.open(picture).convert("RGB").resize((4000, 3000)).save(file)
    hf_mcan.export(model, folder / "onnx", int8=True)
    runner = Runner(folder / "onnx")
    connection = http.client.HTTPConnection(urlsplit(hf_mcan.serve(model, port=0, block=False).local_url).netloc)

    def request(turn):
        image = base64.b64encode(Path(pictures[turn]).read_bytes()).decode()
        connection.request("POST", "/vqa", json.dumps({"inputs": {"image": image, "question": question}}))
        assert json.load(connection.getresponse())[0]["answer"]

    def uncached(work):
        def call(_):
            os.environ["HF_MCAN_CACHE"] = tempfile.mkdtemp(dir=folder)
            work(Path(tempfile.mkdtemp(dir=folder)))

        return call

    def command(*words):
        launch = partial(subprocess.run, check=True, capture_output=True)
        return lambda turn: launch([sys.executable, *words, pictures[turn], question])

    asked = [row["question"] for row in rows]
    return vqa.processor.encoder, {
        ONE_QUESTION: (lambda turn: vqa(pictures[turn], question), ROUNDS, True),
        "The pipeline: a picture of 12 megapixels": (lambda turn: vqa(str(large[turn]), question), ROUNDS, True),
        "The pipeline: a question of 100 words": (lambda turn: vqa(pictures[turn], "what is it " * 33), ROUNDS, True),
        "The pipeline: 20 questions": (lambda turn: vqa(pictures[turn], asked[:20]), ROUNDS, True),
        f"The pipeline: {BATCH} pictures": (lambda turn: vqa(rows[turn * BATCH : (turn + 1) * BATCH]), 1, True),
        f"predict: {TRAINED_PICTURES} pictures": (uncached(lambda _: hf_mcan.predict(vqa, rows)), 1, True),
        "serve: one question, on an open connection": (request, ROUNDS, False),
        "The int8 export: one question": (lambda turn: runner(pictures[turn], question), ROUNDS, False),
        "explain": (lambda turn: hf_mcan.explain(vqa, pictures[turn], question), 1, True),
        "hf-mcan ask, from launch": (command("-m", "hf_mcan", "ask", model), 1, False),
        "The export's runner.py, from launch": (command(folder / "onnx" / "runner.py"), 1, False),
        f"train: {TRAINED_PICTURES} pictures": (uncached(lambda to: hf_mcan.train(rows, to, preset=preset)), 1, True),
    }


def columns(preset, rows):
    with tempfile.TemporaryDirectory() as folder:
        encoder, calls = ways(preset, rows, Path(folder))
        rate, work, found = matrix_rate(encoder), {}, {}
        for name, (call, rounds, is_counted) in calls.items():
            work[name] = operations(call) if is_counted else work[ONE_QUESTION]
            if not is_counted:
                call(0)  # it warms up, as counting does
            seconds = statistics.median(timeit(partial(call, turn), number=1) for turn in range(1, rounds + 1))
            found[name] = [f"{1000 * seconds:,.0f}", f"{work[name] / seconds / rate:.0%}"]
    return found, f"{rate / 1e9:,.0f} billion operations a second in {encoder.precision}"


if __name__ == "__main__":
    examples = hf_mcan.load_examples(sys.argv[1])
    cells = zip(cells_of(examples, "image"), examples["question"][:], examples["answer"][:], strict=True)
    rows = {image: {"image": image, "question": question, "answer": answer} for image, question, answer in cells}
    rows = list(rows.values())[:TRAINED_PICTURES]
    (default, rate), (tiny, _) = (columns(preset, rows) for preset in ("balanced", "tiny"))
    header = ["Way in", "The default (ms)", "Its share", "Tiny (ms)", "Tiny's share"]
    table = [[name, *default[name], *tiny[name]] for name in default]
    publish("ways-in", header, table, f"A linear layer of {SIDE} x {SIDE} ran at {rate}.")
