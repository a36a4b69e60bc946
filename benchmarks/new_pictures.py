"""The rows of speed.py that start from a picture: the presets and the export beside BLIP, and encoding."""

import tempfile
from pathlib import Path

import numpy as np
import torch
from datasets import Dataset
from measuring import alternate, row
from PIL import Image
from transformers import BlipForQuestionAnswering, BlipProcessor, pipeline

import hf_mcan
from hf_mcan.features.encoding import pixels_of
from hf_mcan.planning.recipes import PRESETS
from hf_mcan.processing.grounder import Grounder
from hf_mcan.processing.packing import with_packed_weights
from hf_mcan.sharing.runner import Runner

PEER = "Salesforce/blip-vqa-base"
SUBJECTS = ["dog", "table", "woman", "bus", "umbrella"]
FORMS = ["What color is the {}?", "Is there a {} in the picture?", "Where is the {}?", "What is next to the {}?"]
QUESTIONS = [form.format(subject) for form in FORMS for subject in SUBJECTS]
ENCODED_IN_A_TURN = 16
TURNS_IN_A_ROUND = 5  # of one question: these are short, so a shared machine's slow spells move them most


def photographs(folder, count):
    random = np.random.default_rng(0)
    for number in range(count):
        Image.fromarray(random.integers(256, size=(12, 16, 3), dtype=np.uint8)).resize((640, 480)).save(
            folder / f"{number}.jpg"
        )
    return [str(folder / f"{number}.jpg") for number in range(count)]


def untrained(folder, picture, preset, **options):
    """What `train` makes. Its weights do not change its speed."""
    rows = [{"image": picture, "question": question, "answer": SUBJECTS[n % 5]} for n, question in enumerate(QUESTIONS)]
    hf_mcan.train(Dataset.from_list(rows), folder, epochs=0, preset=preset, settings={"holdout": 0}, **options)
    return pipeline("visual-question-answering", model=str(folder))


def blip_asker(careful=False):
    """BLIP-VQA as it is published, in fp32 at 384 pixels, but encoding a picture once for all its questions.

    A `careful` user runs it at our resolution and precision, which is the fair baseline.
    """
    blip, processor = BlipForQuestionAnswering.from_pretrained(PEER).eval(), BlipProcessor.from_pretrained(PEER)
    if careful:
        ours = Grounder.from_name(PEER).at_its_quickest()
        processor.image_processor.size = {"height": ours.image_size, "width": ours.image_size}
        with_packed_weights(blip.to(ours.dtype), ours.runs_in_int8)
    text = blip.config.text_config

    @torch.inference_mode()
    def ask(picture, questions):
        inputs = processor(Image.open(picture), questions, padding=True, return_tensors="pt")
        seen = blip.vision_model(inputs.pixel_values.to(blip.dtype), interpolate_pos_encoding=careful).last_hidden_state
        states = blip.text_encoder(
            inputs.input_ids, inputs.attention_mask, encoder_hidden_states=seen
        ).last_hidden_state
        starts = torch.full((len(questions), 1), blip.decoder_start_token_id)
        ends = {"eos_token_id": text.sep_token_id, "pad_token_id": text.pad_token_id, "max_new_tokens": 10}
        blip.text_decoder.generate(
            starts, encoder_hidden_states=states, encoder_attention_mask=inputs.attention_mask, **ends
        )

    return ask


def pipeline_rows(rounds, encoded_pictures):
    with tempfile.TemporaryDirectory() as name:
        pictures = photographs(folder := Path(name), max(TURNS_IN_A_ROUND * rounds + 1, encoded_pictures))
        askers = {preset: untrained(folder / preset, pictures[-1], preset) for preset in PRESETS}
        for preset in ("tiny", "fast", "balanced"):
            hf_mcan.export(folder / preset, exported := folder / f"{preset}-onnx", int8=True)
            askers[f"{preset}, exported in int8"] = Runner(exported)
        askers["BLIP as published"] = blip_asker()
        blip = blip_asker(careful=True)

        def against_blip(work, questions, names, rounds):
            calls = {"baseline": blip} | {name: askers[name] for name in names}
            seconds = alternate(
                {name: lambda turn, ask=ask: ask(pictures[turn], questions) for name, ask in calls.items()}, rounds
            )
            return [row(f"{work}: {name}", seconds, name, against="BLIP at our settings") for name in names]

        def encoding(encoder):
            def encode(turn):
                share = pictures[max(turn - 1, 0) * ENCODED_IN_A_TURN : max(turn * ENCODED_IN_A_TURN, 1)]
                return list(encoder.encode(pixels_of(one, encoder) for one in share))

            return encode

        encoders = {"baseline": (ours := askers["fast"].processor.encoder).in_half(False), "ours": ours}
        turns = alternate(
            {name: encoding(one) for name, one in encoders.items()}, encoded_pictures // ENCODED_IN_A_TURN
        )
        encoded = {name: [sum(seconds)] for name, seconds in turns.items()}
        return [
            *against_blip("One question on a new picture", QUESTIONS[:1], list(askers), TURNS_IN_A_ROUND * rounds),
            *against_blip("20 questions on a new picture", QUESTIONS, [one for one in askers if one != "best"], rounds),
            row(f"Encoding {encoded_pictures:,} photographs", encoded, "ours", against="the encoder in fp32"),
        ]
