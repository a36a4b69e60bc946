"""Reading a table, as it grows: python benchmarks/table_size.py (Linux)"""

import subprocess
import sys
import tempfile
from pathlib import Path

from measuring import publish

READ = """
import resource, sys, time, datasets, hf_mcan
before, started = resource.getrusage(0).ru_maxrss, time.process_time()
hf_mcan.load_examples(sys.argv[1])
print(time.process_time() - started, (resource.getrusage(0).ru_maxrss - before) / 1024)
"""


def measure(rows):
    with tempfile.TemporaryDirectory() as folder:
        lines = (f'{n},{n // 5}.jpg,"What is part {n}, if any?",answer {n % 3000}\n' for n in range(rows))
        (file := Path(folder, "table.csv")).write_text("id,image,question,answer\n" + "".join(lines))
        return [
            f"{rows:,}",
            *(f"{float(one):,.0f}" for one in subprocess.check_output([sys.executable, "-c", READ, file]).split()),
        ]


if __name__ == "__main__":
    publish(
        "table-size",
        ["Rows of a CSV", "Processor time (s)", "Added memory (MB)"],
        [measure(250_000), measure(1_000_000)],
    )
