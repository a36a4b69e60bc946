"""Start-up on generated data of VQA v2's size and of a tenth of it, and the loader's rate at the real width (Linux)."""

import json
import multiprocessing
import sys
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
from measuring import private_megabytes, publish, sizes

import hf_mcan
from hf_mcan.features.store import FeatureStore

IMAGES, QUESTIONS, WORDS, ANSWERS = 120_000, 650_000, 18_000, 160_000


def generate(folder, images, questions, width):
    """VQA's two files and a store. Words and answers follow Zipf's law, as real ones do."""
    random = np.random.default_rng(0)
    features = random.random((100, width)).astype(np.float16)
    counts = enumerate(sizes("regions", images, random))
    FeatureStore.create(folder / "store").add((str(n), hf_mcan.Regions(features[:count]), None) for n, count in counts)
    words = (random.zipf(1.2, (questions, 24)) % WORDS).tolist()
    answers = random.zipf(1.25, (questions, 10)) % ANSWERS
    answers = np.where(random.random(answers.shape) < 0.7, answers[:, :1], answers).tolist()
    with (folder / "questions.json").open("w") as asked, (folder / "annotations.json").open("w") as answered:
        for n, length in enumerate(sizes("words", questions, random)):
            ids = {"question_id": n, "image_id": n % images}
            question = ids | {"question": " ".join(f"w{word}" for word in words[n][:length]) + "?"}
            votes = [
                {"answer": f"a{one}", "answer_confidence": "yes", "answer_id": k + 1}
                for k, one in enumerate(answers[n])
            ]
            kinds = {"question_type": "what", "answer_type": "other", "multiple_choice_answer": votes[0]["answer"]}
            asked.write(("," if n else '{"questions": [') + json.dumps(question))
            answered.write(("," if n else '{"annotations": [') + json.dumps(ids | kinds | {"answers": votes}))
        asked.write("]}")
        answered.write("]}")


def until_first_step(folder, launched, results):
    """Runs in a fresh process, so the time includes the imports."""
    from torch.optim.optimizer import register_optimizer_step_post_hook

    peak = [0]

    def watch():
        while True:
            peak[0] = max(peak[0], private_megabytes())
            time.sleep(0.02)

    def report(*_):
        results.send((time.time() - launched, max(peak[0], private_megabytes())))
        sys.exit()

    threading.Thread(target=watch, daemon=True).start()
    register_optimizer_step_post_hook(report)
    data = {"annotations": folder / "annotations.json", "features": folder / "store"}
    hf_mcan.train(
        folder / "questions.json", folder / "model", recipe="mcan-small", settings={"min_answer_count": 9}, **data
    )


def start_up(share):
    processes = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder:
        generate(Path(folder), int(IMAGES * share), int(QUESTIONS * share), width=16)
        receiver, sender = processes.Pipe(duplex=False)
        (process := processes.Process(target=until_first_step, args=(Path(folder), time.time(), sender))).start()
        sender.close()
        seconds, megabytes = receiver.recv()
        process.join()
    return [f"{int(QUESTIONS * share):,}", f"{int(IMAGES * share):,}", f"{seconds:.0f}", f"{megabytes:,.0f}"]


def loader_rate():
    from torch.utils.data import DataLoader

    from hf_mcan.features.joining import QuestionReader

    with tempfile.TemporaryDirectory() as folder:
        generate(Path(folder), images=6000, questions=32_000, width=2048)
        reader = QuestionReader({"annotations": f"{folder}/annotations.json", "features": f"{folder}/store"})
        questions = reader.join(reader.examples(f"{folder}/questions.json", None), None)
        processor = hf_mcan.MCANProcessor(hf_mcan.build_tokenizer(questions.columns["question"]))
        config = hf_mcan.MCANConfig(id2label={n: f"a{n}" for n in range(3129)})
        loader = DataLoader(
            questions, 64, shuffle=True, collate_fn=hf_mcan.VQACollator(processor, config, questions.regions)
        )
        started = time.perf_counter()
        return sum(len(batch["labels"]) for batch in loader) / (time.perf_counter() - started)


if __name__ == "__main__":
    note = f"At width 2,048, one loader process gave {loader_rate():,.0f} questions a second from a cached store."
    header = ["Questions", "Images", "Launch to end of first step (s)", "Peak private memory (MB)"]
    publish("scale", header, [start_up(0.1), start_up(1)], note)
