"""python examples/ask_with_auto_model.py MODEL IMAGE QUESTION"""

import sys

import torch
from transformers import AutoModel, AutoModelForVisualQuestionAnswering, AutoProcessor

import hf_mcan  # noqa: F401 (registers the models)

name, image, question = sys.argv[1:]
inputs = AutoProcessor.from_pretrained(name)(images=[image], text=[question], return_tensors="pt")
model = AutoModelForVisualQuestionAnswering.from_pretrained(name)
with torch.no_grad():
    output = model(**inputs, output_attentions=True)
    fused = AutoModel.from_pretrained(name)(**inputs).pooler_output

print("Answer:", model.config.id2label[output.logits[0].argmax().item()])
print("Most attended region:", output.visual_weights[0].mean(0).argmax().item())
print("Width of the fused vector:", fused.shape[1])
