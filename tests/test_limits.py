"""Each stated limit, passed by far under a 4 GB cap: the refusal must come before the memory is asked for."""

import struct
import zipfile
import zlib

import h5py
import numpy as np
import pytest
from forked import run
from helpers import QUICK, write_table

MEMORY = 4 * 2**30


def write_png_header(file, side):
    def chunk(kind, content):
        return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))

    header = struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0)
    file.write_bytes(b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", zlib.compress(bytes(1000))))


def write_features(folder, kind, rows, width):
    """A file for image 1 that claims this shape. Only a small array is really written."""
    file = folder / f"1.{kind}"
    if kind == "hdf5":
        with h5py.File(file, "w") as content:
            content.create_dataset("image_features", (1, rows, width), "f4", chunks=(1, 100, 1), fillvalue=1)
        (folder / "1_imgid2idx.pkl").write_bytes(b"(dI1\nI0\ns.")  # {1: 0}
    elif kind == "tsv":
        with file.open("wb") as stream:
            stream.write(f"1\t9\t9\t{rows}\tAAAA\tAAAA".encode())
            stream.truncate(max(stream.tell(), rows * width * 4 if width > 1 else 0))
    else:
        with (array := folder / "1.npy").open("wb") as stream:
            np.lib.format.write_array_header_1_0(
                stream, {"descr": "<f4", "fortran_order": False, "shape": (rows, width)}
            )
            stream.write(np.ones(rows, "<f4").tobytes())
        if kind == "npz":
            with zipfile.ZipFile(file, "w") as archive:
                archive.write(array, "x.npy")
                with archive.open("num_boxes.npy", "w") as stream:
                    np.save(stream, rows)
    return file


def refusal(tmp_path, row, **options):
    table = write_table(tmp_path / options.pop("table", "a.jsonl"), [{"question": "What?", "answer": "a"} | row])
    ending = run("train", QUICK | {"data": table, "output": tmp_path / "model"} | options, memory=MEMORY)
    assert ending.status == 2 and not (tmp_path / "model").exists()
    return ending.message


@pytest.mark.parametrize("side", [11_000, 100_000])
def test_pixels(side, encoder, tmp_path):
    write_png_header(tmp_path / "a.png", side)
    assert "the limit is 120,000,000" in refusal(tmp_path, {"image": "a.png"}, encoder=encoder)


@pytest.mark.parametrize("table", ["a.csv", "a.jsonl"])
def test_question_length(table, picture, encoder, tmp_path):
    message = refusal(tmp_path, {"image": picture, "question": "why " * 5_000_000}, encoder=encoder, table=table)
    assert ", row " in message and "limit" in message.rpartition(", row ")[2]


@pytest.mark.parametrize("kind", ["npy", "npz", "tsv", "hdf5"])
@pytest.mark.parametrize(("shape", "limit"), [((5000, 1), "4,096"), ((1000, 2_000_000), "16,777,216 cells")])
def test_regions_and_cells(kind, shape, limit, tmp_path):
    assert limit in refusal(tmp_path, {"image_id": 1}, features=write_features(tmp_path, kind, *shape))
