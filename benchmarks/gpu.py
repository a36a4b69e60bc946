"""For `make gpu-check`: MCAN-small beside the padded model, an epoch of generated VQA v2, and the default model.

With no GPU it runs at a small size, and only prints its table.
"""

import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
from measuring import alternate, publish, sizes
from speed import DEVICE, HEADER, model_rows
from transformers import BlipConfig, BlipForQuestionAnswering

import hf_mcan
from hf_mcan.answering.predictor import Predictor
from hf_mcan.features.joining import Questions
from hf_mcan.planning.recipes import PAPER_RECIPES
from hf_mcan.processing.question_encoder import QuestionEncoder
from hf_mcan.questions.references import Votes
from hf_mcan.support.escaping import markdown_table
from hf_mcan.training.trainer import train_with_recipe

ON_GPU = DEVICE == "cuda"
QUESTIONS, IMAGES, ROUNDS = (443_757, 10_000, 50) if ON_GPU else (256, 20, 1)
CONFIG = hf_mcan.MCANConfig(**{} if ON_GPU else {"hidden_size": 32, "num_hidden_layers": 1})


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


def epoch_seconds():
    with tempfile.TemporaryDirectory() as folder:
        questions, processor = generated(Path(folder, "store"))
        predictor = Predictor(hf_mcan.MCANForVisualQuestionAnswering(CONFIG).to(DEVICE), processor)
        started = time.perf_counter()
        recipe = replace(PAPER_RECIPES["mcan-small"], epochs=1)
        train_with_recipe(predictor, recipe, questions, None, Path(folder, "run"), seed=0)
        return time.perf_counter() - started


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


if __name__ == "__main__":
    rows, note = model_rows(ROUNDS, CONFIG, other_precisions=False)
    note += f" An epoch of {QUESTIONS:,} generated questions took {epoch_seconds():.0f} s, loading included."
    note += default_model_note()
    if ON_GPU:
        publish("speed-cuda", HEADER, rows, note)
    else:
        print(markdown_table(HEADER, rows), note, "This was on the CPU, at a small size.", sep="\n")
