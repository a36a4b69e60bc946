"""python examples/ask_with_pipeline.py MODEL IMAGE QUESTION..."""

import sys

from transformers import pipeline

import hf_mcan  # noqa: F401 (registers the models and the task)

model, image, *questions = sys.argv[1:]
vqa = pipeline("visual-question-answering", model=model)
for question, [best] in zip(questions, vqa(image=image, question=questions, top_k=1), strict=True):
    print(f"{question} {best['answer']} ({best['score']:.2f})")
