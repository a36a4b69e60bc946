"""`predict` on many generated pictures, with a tiny encoder: python benchmarks/batch_job.py WORK"""

import os
import sqlite3
import subprocess
import sys
import time
from contextlib import closing, suppress
from pathlib import Path

import numpy as np
from measuring import publish
from PIL import Image
from transformers import SiglipVisionConfig, SiglipVisionModel

import hf_mcan

SIZES = (10_000, 100_000)
KILLS = 5
QUESTION = "What colour is it?"
COLOURS = ["red", "green", "blue"]


def table_of(work, count):
    (work / "pictures").mkdir(parents=True, exist_ok=True)
    lines = ["image,question,answer"]
    for number in range(count):
        file = f"pictures/{number}.png"
        if not (work / file).exists():
            pixels = np.random.default_rng(number).integers(100, size=(16, 16, 3), dtype=np.uint8)
            pixels[..., number % 3] += 150
            Image.fromarray(pixels).save(work / file)
        lines.append(f"{file},{QUESTION},{COLOURS[number % 3]}")
    (work / f"{count}.csv").write_text("\n".join(lines))
    return work / f"{count}.csv"


def train(work):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    SiglipVisionModel(SiglipVisionConfig(**sizes, image_size=32, patch_size=8)).save_pretrained(work / "encoder")
    options = {"encoder": work / "encoder", "text_encoder": "none", "epochs": 5, "settings": {"hidden_size": 32}}
    hf_mcan.train(table_of(work, 300), work / "model", resume=True, **options)


def start(work, table, output, launcher=()):
    command = [sys.executable, *launcher, "-m", "hf_mcan", "predict", work / "model", table, "--scores"]
    environment = os.environ | {"HF_MCAN_CACHE": str(work / "cache"), "OMP_NUM_THREADS": "1"}
    return subprocess.Popen([*command, "--output", work / output], env=environment, stderr=subprocess.DEVNULL)


def measured(work, count):
    table = table_of(work, count)
    started = time.perf_counter()
    _, status, usage = os.wait4(start(work, table, f"{count}-answers.csv").pid, 0)
    assert status == 0
    cached = sum(file.stat().st_size for file in (work / "cache").rglob("*") if file.is_file())
    return [
        f"{count:,}",
        f"{time.perf_counter() - started:.0f}",
        f"{usage.ru_maxrss / 1024:,.0f}",
        f"{cached / 1e6:.0f}",
    ]


def rows_done(work):
    journal = (work / ".hf-mcan/killed.csv.unfinished/0.sqlite").absolute().as_uri()
    with suppress(sqlite3.Error), closing(sqlite3.connect(f"{journal}?mode=ro", uri=True)) as database:
        return database.execute("SELECT count(*) FROM rows").fetchone()[0]
    return 0


def survives_kills(work, count):
    table = work / f"{count}.csv"
    for kill in range(1, KILLS + 1):
        job = start(work, table, "killed.csv")
        while rows_done(work) < count * kill / (KILLS + 1):
            assert job.poll() is None
            time.sleep(0.5)
        job.kill()
        job.wait()
    start(work, table, "killed.csv").wait()
    start(work, table, "two.csv", ["-m", "torch.distributed.run", "--nproc-per-node", "2"]).wait()
    return len({(work / name).read_bytes() for name in (f"{count}-answers.csv", "killed.csv", "two.csv")}) == 1


if __name__ == "__main__":
    work = Path(sys.argv[1])
    train(work)
    rows = [measured(work, count) for count in SIZES]
    verdict = "the same" if survives_kills(work, SIZES[-1]) else "ANOTHER"
    note = f"Killed {KILLS} times and resumed, and again in two processes, the larger job wrote {verdict} table."
    publish("batch-job", ["Pictures", "Seconds", "Peak memory (MB)", "Cache (MB)"], rows, note)
