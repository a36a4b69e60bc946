"""For `make gpu-check`: MCAN-small beside the padded model, each training path on generated VQA v2, and the default.

With no GPU it runs at a small size, and only prints its table.
"""

import tempfile
import time
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from measuring import alternate, publish, sizes
from speed import DEVICE, HEADER, model_rows
from torch.optim.optimizer import register_optimizer_step_post_hook
from transformers import BlipConfig, BlipForQuestionAnswering

import hf_mcan
from hf_mcan.answering.predictor import Predictor
from hf_mcan.features import resident
from hf_mcan.features.joining import Questions
from hf_mcan.planning.recipes import PAPER_RECIPES
from hf_mcan.processing.question_encoder import QuestionEncoder
from hf_mcan.questions.references import Votes
from hf_mcan.support.escaping import markdown_table
from hf_mcan.training import trainer
from hf_mcan.training.trainer import train_with_recipe

ON_GPU = DEVICE == "cuda"
QUESTIONS, IMAGES, ROUNDS = (443_757, 10_000, 50) if ON_GPU else (256, 20, 1)
CONFIG = hf_mcan.MCANConfig(**{} if ON_GPU else {"hidden_size": 32, "num_hidden_layers": 1})
TIMED_STEPS = 300
PATHS = {
    "Plain steps": {"graphs": False, "on_device": False},
    "CUDA graphs": {"on_device": False},
    "CUDA graphs and features on the GPU, the default": {},
    "CUDA graphs, with no loader workers": {"on_device": False, "workers": 0},
    "The default, with no loader workers": {"workers": 0},
} | ({"The default with `compile=true`": {"compile": True}} if ON_GPU else {})


def generated(folder):
    """VQA v2's sizes, with fewer distinct images, so that the store takes 1.3 GB."""
    random, store = np.random.default_rng(0), hf_mcan.FeatureStore.create(folder)
    features = random.random((100, CONFIG.visual_feat_dim), np.float32)
    store.add(
        (str(n), hf_mcan.Regions(features[:count]), None) for n, count in enumerate(sizes("regions", IMAGES, random))
    )
    words, answers = np.array([f"w{n}" for n in range(CONFIG.vocab_size - 2)]), np.array(CONFIG.answers)
    columns = {
        "question": [" ".join(random.choice(words, length)) for length in sizes("words", QUESTIONS, random)],
        "image_id": list(map(str, random.integers(IMAGES, size=QUESTIONS))),
        "answers": [Votes([one] * 7 + [other] * 3) for one, other in random.choice(answers, (QUESTIONS, 2)).tolist()],
    }
    return Questions(columns, store), hf_mcan.MCANProcessor(hf_mcan.build_tokenizer(words.tolist()))


def training_rows():
    """Whole steps of `Trainer`, loading included, and then an epoch by the default path."""
    with tempfile.TemporaryDirectory() as folder:
        questions, processor = generated(Path(folder, "store"))

        def step_ends(questions, graphs=True, on_device=True, **settings):
            torch.manual_seed(0)
            predictor = Predictor(hf_mcan.MCANForVisualQuestionAnswering(CONFIG).to(DEVICE), processor)
            recipe, ends = replace(PAPER_RECIPES["mcan-small"], epochs=1, **settings), [time.perf_counter()]
            with (
                mock.patch.object(trainer, "replays_steps", lambda _: graphs and ON_GPU),
                mock.patch.object(resident, "SHARE_OF_MEMORY", on_device * resident.SHARE_OF_MEMORY),
                register_optimizer_step_post_hook(lambda *_: ends.append(time.perf_counter())),
            ):
                log = train_with_recipe(predictor, recipe, questions, None, Path(tempfile.mkdtemp(dir=folder)), seed=0)
            return np.array(ends) - ends[0], log[-1]["train_loss"]

        rows, part = [], questions.select(range(min(TIMED_STEPS * 64, len(questions))))
        for name, path in PATHS.items():
            ends, loss = step_ends(part, **path)
            half = len(ends) // 2
            rows.append([name, 1000 * np.diff(ends[half:]).mean(), f"{ends[half]:.0f}", f"{loss:.0f}"])
        started = time.perf_counter()
        step_ends(questions)
        note = f"An epoch of {QUESTIONS:,} generated questions took {time.perf_counter() - started:.0f} s."
    return [[name, f"{step:.1f}", f"{rows[0][1] / step:.1f}x", *others] for name, step, *others in rows], note


def default_model(folder):
    """`mcan-base` over a BLIP of the true sizes with random weights, since no network may be there."""
    depth = {} if ON_GPU else {"num_hidden_layers": 1}
    blip = BlipForQuestionAnswering(BlipConfig(text_config=depth, vision_config=depth))
    blip.save_pretrained(folder)
    processor = hf_mcan.MCANProcessor.from_pretrained(hf_mcan.pretrained())
    processor.tokenizer.save_pretrained(folder)
    processor.encoder = hf_mcan.ImageEncoder.from_name(folder, image_size=224).at_its_quickest()
    processor.question_encoder = QuestionEncoder.from_name(folder).at_its_quickest()
    model = hf_mcan.MCANForVisualQuestionAnswering.from_pretrained(hf_mcan.pretrained())
    return hf_mcan.VQAPipeline(model=model, processor=processor, device=DEVICE)


def default_model_note():
    random = np.random.default_rng(0)
    questions = [" ".join(["what"] * length) for length in sizes("words", 20 * (ROUNDS + 1), random)]

    def pictures(count):
        return list(random.integers(256, size=(count, 480, 640, 3), dtype=np.uint8))

    with tempfile.TemporaryDirectory() as folder:
        vqa = default_model(folder)
        calls = {
            "one question on a new picture": lambda turn: vqa(pictures(1), questions[turn]),
            "20 questions on one": lambda turn: vqa(pictures(1), questions[20 * turn : 20 * turn + 20]),
            "one question on each of 32": lambda turn: vqa(pictures(32), questions[turn]),
        }
        seconds = alternate(calls, ROUNDS)
    times = [f"{1000 * np.median(own):,.0f} ms for {name}" for name, own in seconds.items()]
    return f" The default model's pipeline took {', '.join(times)}."


def show(name, header, rows, note):
    if ON_GPU:
        publish(name, header, rows, note)
    else:
        print(markdown_table(header, rows), note, "This was on the CPU, at a small size.", sep="\n")


if __name__ == "__main__":
    rows, note = model_rows(ROUNDS, CONFIG, other_precisions=False)
    show("speed-cuda", HEADER, rows, note + default_model_note())
    show("steps-cuda", ["Path", "Step (ms)", "Speed-up", "First half (s)", "Mean loss"], *training_rows())
