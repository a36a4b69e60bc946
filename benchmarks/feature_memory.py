"""The private memory that opening a 2 GB feature file and reading 100 of its images adds (Linux)."""

import base64
import json
import multiprocessing
import pickle
import tempfile
from pathlib import Path

import h5py
import numpy as np
from measuring import private_megabytes, publish

import hf_mcan

FEATURES = np.random.default_rng(0).random((36, 2048), np.float32)
BOXES = np.tile(np.float32([0, 0, 1, 1]), (36, 1))
IMAGES = 2**31 // FEATURES.nbytes + 1


def write_tsv(folder, extra_columns):
    cells = [b"640", b"480", *[b"AAAA"] * extra_columns, b"36", *map(base64.b64encode, (BOXES, FEATURES))]
    with (folder / "features.tsv").open("wb") as file:
        for image in range(IMAGES * 3 // 4 + 1):
            file.write(b"\t".join([b"%d" % image, *cells]) + b"\r\n")


def write_hdf5(folder, layout):
    names = ("features", "bboxes") if layout == "gqa" else ("image_features", "spatial_features")
    with h5py.File(folder / "objects_0.h5", "w") as file:
        for name, one in zip(names, (FEATURES, BOXES), strict=True):
            shape = (IMAGES * 36, one.shape[1]) if layout == "adaptive" else (IMAGES, *one.shape)
            rows = file.create_dataset(name, shape, "f4")
            for image in range(IMAGES):
                rows[slice(36 * image, 36 * image + 36) if layout == "adaptive" else image] = one
        if layout == "adaptive":
            file["pos_boxes"] = 36 * np.arange(IMAGES)[:, None] + [0, 36]
    if layout == "gqa":
        info = {
            image: {"file": 0, "idx": image, "objectsNum": 36, "width": 640, "height": 480} for image in range(IMAGES)
        }
        (folder / "objects_info.json").write_text(json.dumps(info))
    else:
        (folder / "objects_0_imgid2idx.pkl").write_bytes(pickle.dumps({image: image for image in range(IMAGES)}))


def write_store(folder):
    regions = hf_mcan.Regions(FEATURES.astype(np.float16), BOXES)
    hf_mcan.features.store.FeatureStore.create(folder).add((str(image), regions, None) for image in range(2 * IMAGES))


def measure(folder):
    before = private_megabytes()
    regions = hf_mcan.load_regions(folder)
    kept = [regions[key] for key in np.random.default_rng(0).choice(list(regions), 100, replace=False)]
    assert all(np.allclose(one.features, FEATURES, atol=1e-3) for one in kept)
    return f"{private_megabytes() - before:.0f}"


WRITERS = {
    "Bottom-up TSV": lambda folder: write_tsv(folder, 0),
    "LXMERT TSV": lambda folder: write_tsv(folder, 4),
    "HDF5, fixed": lambda folder: write_hdf5(folder, "fixed"),
    "HDF5, adaptive": lambda folder: write_hdf5(folder, "adaptive"),
    "HDF5, GQA": lambda folder: write_hdf5(folder, "gqa"),
    "Feature store": write_store,
}

if __name__ == "__main__":
    rows = []
    (processes := multiprocessing.get_context("forkserver")).set_forkserver_preload(["hf_mcan"])
    for name, write in WRITERS.items():
        with tempfile.TemporaryDirectory() as folder, processes.Pool(1) as fresh:
            write(Path(folder))
            size = sum(file.stat().st_size for file in Path(folder).iterdir()) / 2**30
            rows.append([name, f"{size:.1f}", fresh.apply(measure, [folder])])
    publish("feature-memory", ["Kind", "Size (GB)", "Added private memory (MB)"], rows)
