"""Answers with an exported model: python runner.py PICTURE QUESTION

It needs onnxruntime, tokenizers, Pillow and NumPy, and reads the export that it lies in.
"""

import json
import re
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from PIL import Image, ImageOps, TiffImagePlugin
from tokenizers import Tokenizer

# The headers of files with more than 8 bits a channel.
DEEP = re.compile(
    rb"""\x89PNG.{20}\x10                                                # PNG
    | P[36] (?:(?:\s|\#[^\n]*\n)+\d+){2} (?:\s|\#[^\n]*\n)+ 65535\s      # PPM
    | \x01\xda.\x02                                                      # SGI
    | (?:\0\0\0\x0cjP.*?)? \xff\x4f\xff\x51 .{38} [^\0-\x07]             # JPEG 2000
    """,
    re.DOTALL | re.VERBOSE,
)


class Runner:
    def __init__(self, folder: str | Path = Path(__file__).parent) -> None:
        folder = Path(folder)
        self.settings = json.loads((folder / "export.json").read_text(encoding="utf-8"))
        if self.settings["image_size"] is None:
            raise ValueError("This model was trained on ready-made regions, so it cannot take pictures.")
        has_grounder = bool(self.settings.get("grounder_size"))
        files = ["image_encoder.onnx", "model.onnx", "grounder.onnx"][: 2 + has_grounder]
        with ThreadPoolExecutor() as pool:
            self.encoder, self.model, *self.grounders = pool.map(_session, (folder / name for name in files))
        self.tokenizer = _tokenizer(folder / "tokenizer.json")
        self.grounder_tokenizer = _tokenizer(folder / "grounder_tokenizer.json") if has_grounder else None

    def __call__(self, image: Any, question: str | Sequence[str], top_k: int = 5) -> list:
        """As the pipeline: a list of `{"score", "answer"}`, or one such list for each of several questions."""
        questions = [question] if isinstance(question, str) else list(question)
        picture = _read(image, self.settings.get("least_side"))
        encoded = self.encoder.run(None, {"pixels": _pixels(picture, self.settings["image_size"])})
        features, boxes = (one[:, : self.settings["max_regions"]].repeat(len(questions), 0) for one in encoded[:2])
        inputs = _tokens(self.tokenizer, questions) | {"visual_feats": features, "visual_pos": boxes}
        inputs["visual_attention_mask"] = np.ones(features.shape[:2], np.int64)
        for grounder in self.grounders:
            size = self.settings["grounder_size"]
            seen = {"patches": encoded[2]} if encoded[2:] else {"pixels": _pixels(picture, size)}
            [inputs["grounded_feats"]] = grounder.run(None, seen | _tokens(self.grounder_tokenizer, questions))
        [logits] = self.model.run(None, {one.name: inputs[one.name] for one in self.model.get_inputs()})
        rivals = (
            np.logaddexp(logits, 0)
            if self.settings["scores"] == "sigmoid"
            else np.logaddexp.reduce(logits, 1, keepdims=True)
        )
        ranked = [
            [{"score": float(scores[index]), "answer": self.settings["answers"][index]} for index in best[:top_k]]
            for scores, best in zip(np.exp(logits - rivals), np.argsort(-logits), strict=True)
        ]
        return ranked[0] if isinstance(question, str) else ranked


def _session(file: Path) -> Any:
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.force_spinning_stop", "1")  # or one graph's threads would slow the next
    return onnxruntime.InferenceSession(file, options, providers=["CPUExecutionProvider"])


def _tokenizer(file: Path) -> Callable[[list[str]], list]:
    """It takes "[PAD]" in a question as only text."""
    tokenizer = Tokenizer.from_file(str(file))
    if hasattr(tokenizer, "compile"):  # from version 1 of `tokenizers`
        return partial(tokenizer.compile().encode_batch, encode_special_tokens=True)
    tokenizer.encode_special_tokens = True
    return tokenizer.encode_batch


def _tokens(tokenizer: Any, questions: list[str]) -> dict[str, np.ndarray]:
    rows = tokenizer(questions)  # all are empty if "?" has no words
    return {
        "input_ids": np.array([row.ids or [0] for row in rows]),
        "attention_mask": np.array([row.attention_mask or [0] for row in rows]),
    }


def _read(image: Any, least_side: int | None) -> Image.Image:
    picture = image if isinstance(image, Image.Image) else Image.open(image)
    if not _is_plain(picture):
        raise ValueError(
            "The runner reads single grey or colour pictures of 8 bits a channel. Save this one as an 8-bit PNG first."
        )
    if least_side and picture is not image:
        picture.draft(None, (least_side, least_side))
    picture = ImageOps.exif_transpose(picture)
    if picture.has_transparency_data:
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    return picture.convert("RGB")


def _is_plain(picture: Image.Image) -> bool:
    """Pillow drops the low byte of deeper colour, and a TIFF's other bands and pages, without a word."""
    if picture.mode.startswith(("I", "F")):
        return False
    if isinstance(picture, TiffImagePlugin.TiffImageFile):
        tags = picture.tag_v2
        bands = tags.get(TiffImagePlugin.SAMPLESPERPIXEL, 1)
        return (
            not picture.is_animated
            and bands <= len(picture.getbands())
            and max(tags.get(TiffImagePlugin.BITSPERSAMPLE, [1])) <= 8
            and max(tags.get(TiffImagePlugin.SAMPLEFORMAT, [1])) == 1
            and (bands == 1 or tags.get(TiffImagePlugin.PLANAR_CONFIGURATION, 1) == 1)
        )
    return not DEEP.match(_head(picture))


def _head(picture: Image.Image) -> bytes:
    """The start of the file that the picture was opened from, if there is one."""
    stream = getattr(picture, "fp", None) or getattr(picture, "_fp", None)  # a loaded PNG keeps only `_fp`
    with suppress(OSError, ValueError):
        if stream:
            stream.seek(0)
            return stream.read(4096)
    with suppress(OSError), Path(getattr(picture, "filename", "")).open("rb") as file:
        return file.read(4096)
    return b""


def _pixels(picture: Image.Image, side: int) -> np.ndarray:
    return np.asarray(picture.resize((side, side), Image.Resampling.BICUBIC))[None]


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    for one in Runner()(sys.argv[1], sys.argv[2]):
        print(f"{one['score']:.3f}  {one['answer']}")
