"""python examples/ask_with_onnx.py EXPORTED_FOLDER IMAGE QUESTION

Needs onnxruntime, tokenizers and Pillow, and neither torch nor hf_mcan. It reads ordinary 8-bit pictures.
"""

import json
import sys
from pathlib import Path

import numpy as np
from onnxruntime import InferenceSession
from PIL import Image, ImageOps
from tokenizers import Tokenizer

folder, image, question = Path(sys.argv[1]), *sys.argv[2:]
settings = json.loads((folder / "export.json").read_text(encoding="utf-8"))

picture = ImageOps.exif_transpose(Image.open(image)).convert("RGB")
pixels = np.asarray(picture.resize((settings["image_size"],) * 2, Image.Resampling.BICUBIC))
features, boxes = InferenceSession(folder / "image_encoder.onnx").run(None, {"pixels": pixels[None]})
features, boxes = features[:, : settings["max_regions"]], boxes[:, : settings["max_regions"]]

tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
tokenizer.encode_special_tokens = True  # "[PAD]" in a question is only text
tokens = tokenizer.encode(question)
tokens.pad(1, pad_id=tokenizer.padding["pad_id"])  # "?" has no words

model = InferenceSession(folder / "model.onnx")
inputs = {
    "input_ids": np.array([tokens.ids]),
    "attention_mask": np.array([tokens.attention_mask]),
    "visual_feats": features,
    "visual_attention_mask": np.ones(features.shape[:2], np.int64),
    "visual_pos": boxes,
}
[[logits]] = model.run(None, {one.name: inputs[one.name] for one in model.get_inputs()})
score = 1 / (1 + np.exp(-logits.max())) if settings["scores"] == "sigmoid" else 1 / np.exp(logits - logits.max()).sum()
print(f"{score:.4f}  {settings['answers'][logits.argmax()]}")
