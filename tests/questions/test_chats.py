"""Chat data, as today's tools write it."""

import base64
import io
import json
import tracemalloc

import datasets
import numpy as np
import pyarrow
import pytest
from helpers import write_table
from PIL import Image

from hf_mcan import InputError, load_examples


def png(side):
    Image.fromarray(np.random.default_rng(side).integers(256, size=(side, side), dtype=np.uint8)).save(
        file := io.BytesIO(), "PNG"
    )
    return file.getvalue()


def data_url(content):
    return f"data:image/png;base64,{base64.b64encode(content).decode()}"


def text(words):
    return {"type": "text", "text": words}


def messages(*parts):
    said = [("system", [text("Be brief.")]), ("user", [*parts, text("p")]), ("assistant", [text("a")])]
    return [{"role": role, "content": one} for role, one in [*said, ("user", [text("q")]), ("assistant", [text("b")])]]


def conversation(first):
    return [{"from": who, "value": one} for who, one in zip(["human", "gpt"] * 2, [first, "a", "q", "b"], strict=True)]


PAIRS = [{"user": "p", "assistant": "a"}, {"user": "q", "assistant": "b"}]
SHAPES = {
    "TRL": lambda picture: {"images": [picture], "messages": messages({"type": "image", "text": None})},
    "prompt and completion": lambda picture: {
        "image": picture,
        "prompt": messages()[:-1],
        "completion": messages()[-1:],
    },
    "preferences": lambda picture: {
        "images": [picture],
        "prompt": messages()[:-1],
        "chosen": messages()[-1:],
        "rejected": messages()[2:3],
    },
    "Qwen": lambda picture: {"dialogue": messages({"type": "image", "image": picture})},
    "Qwen-VL": lambda picture: {"conversations": conversation(f"Picture 1: <img>{picture}</img>\np")},
    "OpenAI": lambda picture: {"messages": messages({"type": "image_url", "image_url": {"url": picture}})},
    "LLaMA-ModelInit": lambda picture: {"images": [picture], "conversations": conversation("<image>p")},
    "the Cauldron": lambda picture: {"images": [picture], "texts": PAIRS},
    "written out": lambda picture: {"image": picture, "messages": f" {json.dumps(messages())} "},
}


def check(examples):
    assert [(row["question"], row["answer"]) for row in examples] == [("p", "a"), ("q", "b")] * 2
    pictures = (Image.open(one) if isinstance(one, str) else one for one in examples["image"])
    assert [one.width for one in pictures] == [3, 3, 4, 4]


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("suffix", [".json", ".jsonl", ".csv"])
@pytest.mark.parametrize("is_embedded", [False, True])
def test_every_shape_in_a_file(shape, suffix, is_embedded, tmp_path):
    for side in (3, 4):
        (tmp_path / f"{side}.png").write_bytes(png(side))
    rows = [SHAPES[shape](data_url(png(side)) if is_embedded else f"{side}.png") for side in (3, 4)]
    check(load_examples(write_table(tmp_path / f"a{suffix}", rows)))


@pytest.mark.parametrize("shape", ["TRL", "prompt and completion", "the Cauldron", "Qwen"])
def test_embedded_pictures_in_memory_and_in_parquet(shape, tmp_path):
    check(load_examples([SHAPES[shape](Image.open(io.BytesIO(png(side)))) for side in (3, 4)]))
    rows = [SHAPES[shape]({"bytes": png(side), "path": None}) for side in (3, 4)]
    table = datasets.Dataset(pyarrow.Table.from_pylist(rows))
    table = table.cast_column("images", datasets.List(datasets.Image())) if "images" in rows[0] else table
    table.to_parquet(tmp_path / "a.parquet")
    check(load_examples(tmp_path / "a.parquet"))


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"images": ["a.png", "b.png"], "texts": PAIRS}, "row 1: it has 2 pictures"),
        ({"messages": messages({"image": "a.png"}, {"image": "b.png"})}, "row 1: it has 2 pictures"),
        ({"image": "a.png", "messages": "Why?"}, "row 1: messages is not a chat"),
        ({"image": "a.png", "messages": [{"role": "usr", "content": "Why?"}]}, "'usr'. Write the roles as"),
        ({"scan": "a.png", "texts": PAIRS}, "No conversation in .* has a picture.*--column image=NAME"),
    ],
)
def test_refusals_say_what_is_so(row, message):
    with pytest.raises(InputError, match=message):
        load_examples([row])


@pytest.mark.parametrize("suffix", [".jsonl", ".parquet"])
def test_memory_does_not_grow_with_the_pictures(suffix, tmp_path):
    content, file = png(150), tmp_path / f"a{suffix}"
    pictures = (content + str(n).encode() for n in range(2000))
    if suffix == ".jsonl":
        write_table(file, [SHAPES["OpenAI"](data_url(one)) for one in pictures])
    else:
        datasets.Dataset.from_list([SHAPES["TRL"]({"bytes": one}) for one in pictures]).to_parquet(file, batch_size=50)
    before = pyarrow.total_allocated_bytes()
    tracemalloc.start()
    examples = load_examples(file)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(examples) == 4000 and peak + pyarrow.total_allocated_bytes() - before < 2000 * len(content) / 3
