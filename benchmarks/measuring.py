"""What the benchmarks share: the workload, timing, scoring, and writing results into the docs."""

import json
import os
import platform
import re
import statistics
import time
from pathlib import Path

import numpy as np
import torch

import hf_mcan
from hf_mcan.support.escaping import markdown_table
from hf_mcan.support.files import read_json, write_json

HERE = Path(__file__).parent


def sizes(kind, count, random):
    """Draws region counts or question lengths as they really occur."""
    histogram = json.loads((HERE / "workload.json").read_text())[kind]
    values = np.repeat([int(size) for size in histogram], list(histogram.values()))
    return random.permutation(np.resize(random.permutation(values), count))


def alternate(contenders, rounds):
    """Each contender's seconds in each turn. They take turns, so that a slow spell of the machine falls on all."""
    seconds = {name: [] for name in contenders}
    for turn in range(rounds + 1):
        for name, run in contenders.items():
            started = time.perf_counter()
            run(turn)
            if torch.cuda.is_available():
                torch.cuda.synchronize()
            seconds[name].append(time.perf_counter() - started)
    return {name: times[1:] for name, times in seconds.items()}  # the first turn warms up


def ratio(seconds, slow, fast):
    """The median over turns, each of which compares the two on the same input."""
    return statistics.median(theirs / ours for theirs, ours in zip(seconds[slow], seconds[fast], strict=True))


def milliseconds(seconds):
    return f"{1000 * seconds:,.{int(seconds < 0.02)}f}"


def row(name, seconds, ours, work=None, against="padded MCAN"):
    times = [milliseconds(statistics.median(seconds[one])) for one in (ours, "baseline")]
    rate = f"{work / statistics.median(seconds[ours]):,.0f}" if work else ""
    return [name, against, *times, f"{ratio(seconds, 'baseline', ours):.1f}x", rate]


def scored(folder, training, test, **options):
    """What `evaluate` says of a model trained into `folder`. A finished run is kept."""
    if not (file := folder.with_name(f"{folder.name}.json")).exists():
        hf_mcan.train(training, folder, resume=True, **options)
        write_json(file, hf_mcan.evaluate(folder, test))
    return read_json(file)


def private_megabytes():
    """Resident memory that no file backs (Linux)."""
    return int(re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def machine():
    if torch.cuda.is_available():
        return f"{torch.cuda.get_device_name()}, torch {torch.__version__}"
    info = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return f"{found[1] if found else platform.processor()}, {os.cpu_count()} cores, torch {torch.__version__}"


def publish(name, header, rows, note="", page="speed.md"):
    """Writes results/NAME.json, and the table between NAME's two marks in that page of the docs."""
    record = {"machine": machine(), "note": note, "rows": [dict(zip(header, row, strict=True)) for row in rows]}
    (HERE / "results" / f"{name}.json").write_text(json.dumps(record, indent=2) + "\n")
    table = markdown_table(list(record["rows"][0]), [list(row.values()) for row in record["rows"]])
    table += f"\n\nMeasured on {record['machine']}. {record['note']}".rstrip()
    print(table)
    page, mark = HERE.parent / "docs" / page, f"<!-- {name} -->"
    if page.exists() and len(parts := page.read_text().split(mark)) == 3:
        page.write_text(mark.join([parts[0], f"\n{table}\n", parts[2]]))
