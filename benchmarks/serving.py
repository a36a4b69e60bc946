"""The JSON route under load: python benchmarks/serving.py MODEL PICTURE... (Linux)

Each reply is compared with what one client alone got for the same request.
"""

import base64
import json
import random
import sys
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from measuring import private_megabytes, publish
from new_pictures import QUESTIONS

import hf_mcan

CLIENTS, REQUESTS = 32, 2000


def ask(request):
    picture, question = request
    body = json.dumps({"inputs": {"image": pictures[picture], "question": question}, "parameters": {"top_k": 1}})
    with urllib.request.urlopen(f"{server.local_url}vqa", body.encode()) as response:
        return json.load(response)[0]


def load(clients, requests):
    started = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        replies = list(pool.map(ask, requests))
    rate = len(requests) / (time.perf_counter() - started)
    wrong = sum(
        reply["answer"] != alone[request]["answer"] or abs(reply["score"] - alone[request]["score"]) > 1e-3
        for request, reply in zip(requests, replies, strict=True)
    )
    return [clients, len(replies), wrong, f"{rate:.0f}", f"{private_megabytes():,.0f}"]


if __name__ == "__main__":
    pictures = [base64.b64encode(Path(file).read_bytes()).decode() for file in sys.argv[2:]]
    server = hf_mcan.serve(sys.argv[1], block=False)
    distinct = [(picture, question) for picture in range(len(pictures)) for question in QUESTIONS]
    alone = {request: ask(request) for request in distinct}
    rows = [
        load(1, distinct),
        *(load(CLIENTS, random.Random(part).choices(distinct, k=REQUESTS // 4)) for part in range(4)),
    ]
    header = ["Clients", "Replies", "Differing", "Requests/s", "Private memory after (MB)"]
    publish("serving", header, rows, f"The {len(pictures)} pictures stay encoded, and the clients share the process.")
