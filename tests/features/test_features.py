"""Other programs' feature files, and our store."""

import base64
import csv
import json
import os
import pickle
import tempfile

import h5py
import numpy as np
import pytest
import torch
from helpers import make_encoder
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import hf_mcan
from hf_mcan import InputError, Regions, load_regions
from hf_mcan.features.store import FeatureStore

# Thirteen boxes of 2,048 floats are more than the csv module takes in a cell.
FEATURES = np.random.default_rng(0).random((13, 2048), np.float32)
BOXES = np.tile(np.float32([64, 120, 320, 480]), (13, 1))
SCALED = BOXES / [640, 480, 640, 480]


def cell(array):
    return base64.b64encode(array.tobytes()).decode()


def tsv_row(image_id=42, features=None):
    return f"{image_id}\t640\t480\t13\t{cell(BOXES)}\t{features or cell(FEATURES)}\r\n"


def write_ban(folder, adaptive):
    with h5py.File(folder / "train.hdf5", "w") as file:
        join = np.concatenate if adaptive else np.stack
        file["image_features"] = join([FEATURES + 1, FEATURES])
        file["spatial_features"] = join([np.hstack([SCALED, SCALED[:, :2]])] * 2)
        if adaptive:
            file["pos_boxes"] = [[0, 13], [13, 26]]
    (folder / "train_imgid2idx.pkl").write_bytes(pickle.dumps({7: 0, 42: 1}, protocol=0))


def write_gqa(folder):
    with h5py.File(folder / "gqa_objects_3.h5", "w") as file:
        file["features"], file["bboxes"] = (
            np.pad(one, ((0, 87), (0, 0)), constant_values=9)[None] for one in (FEATURES, BOXES)
        )
    info = {"42": {"file": 3, "idx": 0, "objectsNum": 13, "width": 640, "height": 480}}
    (folder / "gqa_objects_info.json").write_text(json.dumps(info))


def write_mmf(folder):
    np.save(folder / "42.npy", FEATURES)
    np.save(folder / "42_info.npy", {"bbox": BOXES, "num_boxes": 9, "image_width": 640, "image_height": 480})


SIZE = {"bbox": BOXES, "num_bbox": 13, "image_w": 640, "image_h": 480}
WRITERS = {
    "mcan": lambda folder: np.savez_compressed(folder / "COCO_val2014_000000000042.jpg.npz", x=FEATURES.T, **SIZE),
    "pytorch-extractor": lambda folder: np.savez(folder / "42.npz", x=FEATURES, info={"a": object}, **SIZE),
    "openvqa-gqa": lambda folder: np.savez(folder / "42.npz", x=FEATURES, bbox=BOXES, width=640, height=480),
    "bottom-up": lambda folder: [(folder / f"a.tsv.{n}").write_text(tsv_row(n * 42)) for n in (0, 1)],
    "lxmert": lambda folder: (folder / "a.tsv").write_text(
        f"COCO_val2014_000000000042\t480\t640\tA\tA\tA\tA\t13\t{cell(BOXES)}\t{cell(FEATURES)}"
    ),
    "ban-fixed": lambda folder: write_ban(folder, adaptive=False),
    "ban-adaptive": lambda folder: write_ban(folder, adaptive=True),
    "gqa": write_gqa,
    "mmf": write_mmf,
}


@pytest.fixture(params=WRITERS)
def folder(request, tmp_path):
    (tmp_path / "features").mkdir()
    WRITERS[request.param](tmp_path / "features")
    return tmp_path / "features"


def test_every_layout_gives_the_same_regions(folder):
    limit = csv.field_size_limit()
    for regions in (load_regions(folder), pickle.loads(pickle.dumps(load_regions(folder)))):
        np.testing.assert_array_equal(regions["42"].features, FEATURES)
        np.testing.assert_allclose(regions["42"].boxes, SCALED, atol=1e-6)
    assert "41" not in regions and csv.field_size_limit() == limit


def test_every_layout_goes_into_the_store_and_through_loader_workers(folder, tmp_path):
    hf_mcan.extract(folder, tmp_path / "store")
    for regions in (load_regions(folder), load_regions(tmp_path / "store")):
        expected = regions["42"].features  # read in the parent first
        np.testing.assert_allclose(expected, FEATURES, atol=1e-3)
        loader = torch.utils.data.DataLoader(regions, None, sampler=["42"] * 4, num_workers=2, collate_fn=vars)
        assert [np.array_equal(one["features"], expected) for one in loader] == [True] * 4


def test_opening_reads_no_features(tmp_path):
    with h5py.File(tmp_path / "big.hdf5", "w") as file:  # 300 GB, none of it written
        file.create_dataset("image_features", (10**6, 36, 2048), "f4", chunks=(1, 36, 2048), fillvalue=1)
    (tmp_path / "big_imgid2idx.pkl").write_bytes(pickle.dumps({42: 999_999}))
    assert load_regions(tmp_path / "big.hdf5")["42"].features.sum() == 36 * 2048


def test_a_tsv_is_named_without_its_part_numbers(tmp_path):
    WRITERS["bottom-up"](tmp_path)
    assert sorted(load_regions(tmp_path / "a.tsv")) == ["0", "42"] and list(load_regions(tmp_path / "a.tsv.1")) == [
        "42"
    ]


@pytest.mark.parametrize("cut", [1, 4, 4000])
def test_a_broken_row_is_named_and_its_whole_twin_is_kept(cut, tmp_path):
    broken = cell(FEATURES)[:-cut]
    (file := tmp_path / "a.tsv").write_text(tsv_row(1, broken) + tsv_row(1) + tsv_row(2, broken))
    with pytest.raises(InputError, match="a.tsv, line 3, image 2.*--skip-missing"):
        load_regions(file)
    regions = load_regions(file, skip_broken=True)
    assert list(regions) == ["1"] and np.array_equal(regions["1"].features, FEATURES)


def test_an_unknown_orientation_is_refused_until_the_width_is_given(tmp_path):
    np.savez(tmp_path / "scan.npz", x=np.ones((48, 5)))
    with pytest.raises(InputError, match=r"cannot tell which axis of \(48, 5\)"):
        load_regions(tmp_path)["scan"]
    assert load_regions(tmp_path, width=48)["scan"].features.shape == (5, 48)


@pytest.mark.parametrize("shape", [(1, 2, 3, 8), (1, 8, 2, 3)])
def test_a_feature_map_becomes_a_grid(shape, tmp_path):
    np.save(tmp_path / "a.npy", np.ones(shape))
    regions = load_regions(tmp_path)["a"]
    assert (regions.features.shape, regions.grid) == ((6, 8), (2, 3))


def test_ids_are_stems_and_a_collision_is_an_error(tmp_path):
    for name in ("a_1", "b_1", "007"):
        np.save(tmp_path / f"{name}.npy", FEATURES)
    assert sorted(load_regions(tmp_path)) == ["007", "a_1", "b_1"]
    with pytest.raises(InputError, match="image id '007'"):
        load_regions([tmp_path, tmp_path / "007.npy"])
    np.savez(tmp_path / "a_1.npz", x=FEATURES)
    with pytest.raises(InputError, match="image id 'a_1'"):
        load_regions(tmp_path)


def test_pickles_run_no_code(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    np.save(tmp_path / "a.npy", {"features": MakesAFolder()})
    write_ban(tmp_path, adaptive=False)
    (tmp_path / "train_imgid2idx.pkl").write_bytes(pickle.dumps(MakesAFolder()))
    for name in ("a.npy", "train.hdf5"):
        with pytest.raises(InputError, match="only plain data"):
            load_regions(tmp_path / name)["a"]
    assert not (tmp_path / "ran").exists()


def test_an_array_past_the_limit_is_refused_from_its_header(tmp_path):
    with (tmp_path / "a.npy").open("wb") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": (10**6, 10**6)})
    with pytest.raises(InputError, match="limit of 16,777,216 cells"):
        load_regions(tmp_path)["a"]


@pytest.mark.parametrize("layout", ["mcan", "lxmert", "mmf"])
@given(place=st.integers(-400, 400), noise=st.binary(max_size=4), length=st.integers(0, 8))
def test_a_mutated_file_gives_regions_or_our_error(layout, tmp_path, place, noise, length):
    WRITERS[layout](tmp_path)
    content = (file := max(tmp_path.iterdir())).read_bytes()
    file.write_bytes(content[:place] + noise + content[place + length :])
    try:
        assert all(np.isfinite(one.features).all() for one in load_regions(tmp_path).values())
    except InputError as error:
        assert str(error)


@given(st.dictionaries(st.text(max_size=5), st.tuples(st.integers(0, 5), st.booleans()), min_size=1, max_size=5))
def test_the_store_round_trips(images):
    written = {
        key: Regions(FEATURES[:count, :3], SCALED[:count] if boxes else None) for key, (count, boxes) in images.items()
    }
    with tempfile.TemporaryDirectory() as folder:
        FeatureStore.create(folder).add((key, regions, None) for key, regions in written.items())
        store = load_regions(folder)
        assert list(store) == list(written)
        for key, regions in written.items():
            np.testing.assert_array_equal(store[key].features, regions.features.astype(np.float16))
            np.testing.assert_equal(store[key].boxes, regions.boxes)


def test_two_writers_share_a_store(tmp_path):
    first, second = FeatureStore.create(tmp_path), FeatureStore.create(tmp_path)
    first.add([("a", Regions(FEATURES), None), ("both", Regions(FEATURES), None)])
    second.add([("b", Regions(FEATURES), None), ("both", Regions(FEATURES), None)])
    assert sorted(load_regions(tmp_path)) == ["a", "b", "both"] and first["both"].features.shape == FEATURES.shape


def test_the_store_refuses_what_it_cannot_hold_or_read(tmp_path):
    store = FeatureStore.create(tmp_path)
    store.add([("a", Regions(FEATURES), None)])
    for features, message in ((FEATURES * 1e6, "beyond fp16"), (FEATURES[:, :3], "width 3, and the store's are 2048")):
        with pytest.raises(InputError, match=message):
            store.add([("b", Regions(features), None)])
    [shard] = tmp_path.glob("*.safetensors")
    shard.write_bytes(shard.read_bytes()[:-10])
    with pytest.raises(InputError, match=shard.name):
        load_regions(tmp_path)
    (tmp_path / "store.json").write_text('{"format_version": 2}')
    with pytest.raises(InputError, match="version 2, and this release reads up to 1"):
        load_regions(tmp_path)


def test_extract_encodes_only_what_changed_and_keeps_to_one_encoder(encoder, tmp_path):
    (images := tmp_path / "images").mkdir()
    for name in "ab":
        Image.new("RGB", (9, 9), "red").save(images / f"{name}.png")
    before = hf_mcan.extract(images, tmp_path / "store", encoder=encoder)
    Image.new("RGB", (9, 9), "blue").save(images / "b.png")
    after = hf_mcan.extract(images, tmp_path / "store", encoder=encoder)
    assert after.entries["a"] == before.entries["a"] and not np.array_equal(after["b"].features, before["b"].features)
    with pytest.raises(InputError, match="holds features from a local siglip.*not from a local siglip"):
        hf_mcan.extract(images, tmp_path / "store", encoder=make_encoder("siglip", tmp_path / "other", seed=1))
    with pytest.raises(InputError, match="not empty and is not a feature store"):
        hf_mcan.extract(images, images, encoder=encoder)
