"""Answers with an exported model: python runner.py PICTURE QUESTION [PRECISION]

It needs onnxruntime, tokenizers, Pillow and NumPy, and reads the export that it lies in.
"""

import hashlib
import json
import re
import sys
import warnings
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


class Answers(list):
    """If it is empty, `withheld` says why."""

    def __init__(self, answers: Sequence[dict] = (), withheld: str | None = None) -> None:
        super().__init__(answers)
        self.withheld = withheld


class Runner:
    def __init__(self, folder: str | Path = Path(__file__).parent) -> None:
        folder = Path(folder)
        self.settings = json.loads((folder / "export.json").read_text(encoding="utf-8"))
        if self.settings["image_size"] is None:
            raise ValueError("This model was trained on ready-made regions, so it cannot take pictures.")
        self.reader = self.settings["question_encoder"]  # a frozen one, if the model has it
        names = ["image_encoder", "model", *([self.reader["name"]] if self.reader else [])]
        with ThreadPoolExecutor() as pool:
            self.graphs = dict(zip(names, pool.map(_session, (folder / f"{name}.onnx" for name in names)), strict=True))
        self.tokenizer = _tokenizer(folder / "tokenizer.json")
        self.readers_tokenizer = self.reader and _tokenizer(folder / f"{self.reader['name']}_tokenizer.json")
        self.has_cut = False

    def __call__(
        self,
        image: Any,
        question: str | Sequence[str],
        top_k: int = 5,
        threshold: float | None = None,
        precision: float | None = None,
    ) -> Any:
        """As the pipeline: a list of `{"score", "answer"}`, or one such list for each of several questions."""
        questions = [question] if isinstance(question, str) else list(question)
        thresholds = [self._threshold(one, threshold, precision) for one in questions]
        inputs = self._tokens(questions)
        picture = _read(image, self.settings["least_side"])
        encoded = self.graphs["image_encoder"].run(None, {"pixels": _pixels(picture, self.settings["image_size"])})
        features, boxes = (one[:, : self.settings["max_regions"]].repeat(len(questions), 0) for one in encoded[:2])
        inputs |= {"visual_feats": features, "visual_pos": boxes}
        inputs["visual_attention_mask"] = np.ones(features.shape[:2], np.int64)
        if self.reader:
            graph = self.graphs[self.reader["name"]]
            seen = {"patches": encoded[2]} if encoded[2:] else {}
            if self.reader["image_size"] and not seen:
                seen = {"pixels": _pixels(picture, self.reader["image_size"])}
            [read] = graph.run(None, seen | _as_inputs(self.readers_tokenizer(questions)))
            inputs[graph.get_outputs()[0].name] = read[:, : inputs["input_ids"].shape[1]] if read.ndim == 3 else read
        model = self.graphs["model"]
        logits, *unfamiliarity = model.run(None, {one.name: inputs[one.name] for one in model.get_inputs()})
        rivals = (
            np.logaddexp(logits, 0)
            if self.settings["scores"] == "sigmoid"
            else np.logaddexp.reduce(logits, 1, keepdims=True)
        )
        ranked = [
            [{"score": float(scores[index]), "answer": self.settings["answers"][index]} for index in best[:top_k]]
            for scores, best in zip(np.exp(logits - rivals), np.argsort(-logits), strict=True)
        ]
        distances = unfamiliarity[0] if unfamiliarity else np.zeros((len(questions), 2))
        given = list(map(_given, ranked, distances, thresholds))
        return given[0] if isinstance(question, str) else given

    def _threshold(self, question: str, threshold: float | None, precision: float | None) -> float | None:
        """It is infinite for a question that the promise does not cover."""
        if precision is None:
            return threshold
        rows = (self.settings["promise"] or {"rows": []})["rows"]
        promised: dict = next((row["thresholds"] for row in rows if row["precision"] >= precision > 1), {})
        if all(one is None for one in promised.values()):
            raise ValueError(f"This export cannot promise a precision of {precision}%. One in int8 promises none.")
        text = " ".join(question.casefold().split()).rstrip("?. ")
        own = promised.get(hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16], promised["others"])
        return np.inf if own is None else max(own, threshold or 0)

    def _tokens(self, questions: list[str]) -> dict[str, np.ndarray]:
        rows = self.tokenizer(questions)
        limit = self.settings["max_question_length"]
        longest = max(len(row.ids) for row in rows)
        if longest > limit:
            raise ValueError(f"A question has {longest} tokens, and this model reads {limit}. Shorten it.")
        if not self.has_cut and any(row.overflowing for row in rows):  # only a paper's model has a tokenizer that cuts
            warnings.warn(f"As in this model's paper, questions are cut after {limit} tokens.", stacklevel=1)
            self.has_cut = True
        return _as_inputs(rows)


def _given(ranked: list[dict], distances: np.ndarray, threshold: float | None) -> Answers:
    unfamiliar = [name for name, one in zip(("picture", "question"), distances, strict=True) if not one <= 1]
    if threshold is None:
        return Answers([one | {"unfamiliar": unfamiliar[0]} for one in ranked] if unfamiliar else ranked)
    if unfamiliar:
        return Answers(withheld=f"unfamiliar {unfamiliar[0]}")
    given = [one for one in ranked if one["score"] >= threshold]
    return Answers(given, None if given else "no promise for this question" if threshold == np.inf else "low score")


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


def _as_inputs(rows: list) -> dict[str, np.ndarray]:
    """All are empty if "?" has no words."""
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
    if len(sys.argv) not in (3, 4):
        sys.exit(__doc__)
    try:
        answers = Runner()(sys.argv[1], sys.argv[2], precision=float(sys.argv[3]) if sys.argv[3:] else None)
    except (OSError, ValueError) as error:
        sys.exit(f"Error: {error}")
    for one in answers:
        print(f"{one['score']:.3f}  {one['answer']}")
    if not answers:
        print(f"The model does not know: {answers.withheld}.")
    elif "unfamiliar" in answers[0]:
        print(f"The {answers[0]['unfamiliar']} is unlike the model's training data, so do not trust these scores.")
