"""A saved model's accuracy on some data, beside that of its int8 export."""

import argparse
import tempfile
from pathlib import Path

import torch
from onnxruntime import InferenceSession
from torch.utils.data import DataLoader

import hf_mcan
from hf_mcan.answering.answerer import Answerer
from hf_mcan.evaluation.summary import Outcome, percent
from hf_mcan.questions.examples import labelled
from hf_mcan.sharing.exporting import export_network


def int8_outcome(answerer, questions):
    with tempfile.TemporaryDirectory() as folder:
        export_network(
            answerer.model,
            file := Path(folder, "model.onnx"),
            int8=True,
            ends_with_whole=questions.first_regions().whole is not None,
        )
        session = InferenceSession(file)
    ranked = []
    for batch in DataLoader(questions, 64, collate_fn=hf_mcan.VQACollator(answerer.processor, None, questions.regions)):
        batch["visual_feats"] = batch["visual_feats"].float()
        [logits] = session.run(None, {one.name: batch[one.name].numpy() for one in session.get_inputs()})
        ranked += answerer.model.top_answers(torch.from_numpy(logits), 1)
    return Outcome.scored(ranked, questions)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("data")
    parser.add_argument("--images")
    parser.add_argument("--features")
    options = vars(parser.parse_args())
    answerer = Answerer.load(options.pop("model"))
    questions, _ = answerer.read(options.pop("data"), options, labelled)
    exact, int8 = Outcome.of(answerer, questions), int8_outcome(answerer, questions)
    changed = sum(before != after for before, after in zip(exact.answers, int8.answers, strict=True))
    print(f"fp32 {percent(exact.scores)}, int8 {percent(int8.scores)}; {changed} of {len(questions):,} answers changed")
