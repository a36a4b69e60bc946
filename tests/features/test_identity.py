"""A picture and an encoder are known by their content, and each keeps its own features."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import COLOURS, QUICK, make_encoder, tiny_processor, write_table
from PIL import Image
from torch.testing import assert_close
from transformers import AutoModel, AutoModelForVisualQuestionAnswering, AutoProcessor

import hf_mcan
from hf_mcan import InputError

GREY = np.full((9, 9), 90, np.uint8)


@pytest.fixture
def twins(tmp_path):
    """A/0.png is red, and B/0.png is blue."""
    for folder, colour in (("A", "red"), ("B", "blue")):
        (tmp_path / folder).mkdir()
        Image.new("RGB", (9, 9), COLOURS[colour]).save(tmp_path / folder / "0.png")
    return tmp_path / "A", tmp_path / "B"


def asking(*images):
    return [{"image": str(image), "question": "What colour is it?"} for image in images]


def resave(folder, form):
    model = AutoModel.from_pretrained(folder)
    if form == "shards":
        model.save_pretrained(f"{folder}-new", max_shard_size=4000)
    else:
        model.config.save_pretrained(f"{folder}-new")
        torch.save(model.state_dict(), f"{folder}-new/pytorch_model.bin")
    return f"{folder}-new"


@pytest.mark.parametrize("form", ["shards", "bin"])
def test_a_local_encoders_weights_count_in_any_form(form, tmp_path):
    first, second = (tiny_processor(resave(make_encoder("siglip", tmp_path / str(n), n), form)) for n in (0, 1))
    assert first.encoder.identity != second.encoder.identity
    expected = first(images=GREY, text="w1").visual_feats
    first.save_pretrained(tmp_path / "saved")
    shutil.rmtree(tmp_path / "0-new")
    assert_close(hf_mcan.MCANProcessor.from_pretrained(tmp_path / "saved")(GREY, "w1").visual_feats, expected)


def test_extract_does_not_replace_another_picture_of_the_same_name(twins, encoder, tmp_path):
    red = hf_mcan.extract(twins[0], tmp_path / "store", encoder=encoder)["0"].features
    with pytest.raises(InputError, match=r"A.0\.png had other bytes than .*B.0\.png.*--overwrite"):
        hf_mcan.extract(twins[1], tmp_path / "store", encoder=encoder)
    assert np.array_equal(hf_mcan.load_regions(tmp_path / "store")["0"].features, red)
    replaced = hf_mcan.extract(twins[1], tmp_path / "store", encoder=encoder, overwrite=True)
    assert not np.array_equal(replaced["0"].features, red)


def test_extract_does_not_replace_another_feature_file_of_the_same_name(tmp_path):
    for value, folder in enumerate(("A", "B"), 1):
        (tmp_path / folder).mkdir()
        np.save(tmp_path / folder / "0.npy", np.full((2, 4), value, np.float32))
    hf_mcan.extract(tmp_path / "A", tmp_path / "store")
    with pytest.raises(InputError, match=r"A.0\.npy had other bytes than .*B.0\.npy"):
        hf_mcan.extract(tmp_path / "B", tmp_path / "store")


@pytest.mark.parametrize("copied", [False, True])
def test_a_stores_features_go_only_to_the_picture_that_gave_them(twins, trained, encoder, copied, tmp_path):
    store = hf_mcan.extract(twins[0], tmp_path / "store", encoder=encoder).folder
    store = hf_mcan.extract(store, tmp_path / "copy").folder if copied else store
    blue, renamed = twins[1] / "0.png", shutil.copy(twins[0] / "0.png", tmp_path / "renamed.png")
    with pytest.raises(InputError, match=r"B.0\.png is not the picture.*A.0\.png"):
        hf_mcan.predict(trained, write_table(tmp_path / "b.csv", asking(blue)), features=store)
    with pytest.raises(InputError, match="is not the picture"):
        hf_mcan.explain(trained, blue, "What colour is it?", features=store)
    [answer] = hf_mcan.predict(trained, write_table(tmp_path / "a.csv", asking(renamed)), features=store)
    assert answer["answer"] == "red"


def test_windows_paths_are_told_apart_by_their_folders(twins, tmp_path):
    table = write_table(tmp_path / "a.csv", asking(r"C:\data\A\0.png", r"C:\data\B\0.png"))
    assert [Path(one).parent for one in hf_mcan.load_examples(table, images=tmp_path)["image"]] == list(twins)
    with pytest.raises(InputError, match=r"A\\0.png and C:\\data\\B\\0.png would both be"):
        hf_mcan.load_examples(table, images=twins[0])


def test_a_skipped_picture_loses_its_old_features(twins, encoder, tmp_path):
    shutil.copy(twins[1] / "0.png", twins[0] / "1.png")
    kept = hf_mcan.extract(twins[0], tmp_path / "store", encoder=encoder)["1"].features
    (twins[0] / "0.png").write_text("corrupt")
    hf_mcan.extract(twins[0], tmp_path / "store", encoder=encoder, skip_missing=True)
    store = hf_mcan.load_regions(tmp_path / "store")
    assert list(store) == ["1"] and np.array_equal(store["1"].features, kept)


def test_merged_stores_keep_their_encoder(twins, encoder, tmp_path):
    (twins[1] / "0.png").rename(twins[1] / "1.png")
    stores = [hf_mcan.extract(folder, f"{folder}-store", encoder=encoder) for folder in twins]
    merged = hf_mcan.extract([store.folder for store in stores], tmp_path / "merged")
    assert sorted(merged) == ["0", "1"] and merged.encoder_settings == stores[0].encoder_settings


def test_fine_tuning_keeps_or_changes_the_processors_limits(trained, shapes, tmp_path):
    limits = {"max_regions": 4, "max_question_length": 9}
    hf_mcan.train(shapes / "test.csv", tmp_path / "cut", from_model=trained, epochs=0, settings=limits)
    record = hf_mcan.train(shapes / "test.csv", tmp_path / "kept", from_model=tmp_path / "cut", epochs=0)
    for name in ("cut", "kept"):
        assert limits.items() <= json.loads((tmp_path / name / "processor_config.json").read_text()).items()
    assert limits.items() <= record["plan"].items()


def test_a_papers_recipe_reads_all_of_a_fine_grid(shapes, encoder, picture, tmp_path):
    options = {"encoder": encoder, "grid": 14, "recipe": "mcan-small", "epochs": 0}
    hf_mcan.train(shapes / "test.csv", tmp_path, settings=hf_mcan.FAMILIES["mcan"].config_at(16), **options)
    assert AutoProcessor.from_pretrained(tmp_path)(picture, "why").visual_feats.shape[1] == 14 * 14 + 1


def test_the_prior_reads_the_whole_picture_even_beside_a_cell_of_its_size(shapes, picture, tmp_path):
    siglip = make_encoder("siglip-with-text", tmp_path / "siglip")
    hf_mcan.train(shapes / "test.csv", tmp_path / "model", encoder=siglip, grid=1, **QUICK | {"epochs": 0})
    inputs = AutoProcessor.from_pretrained(tmp_path / "model")(picture, "why")

    def rows_read():  # untrained, the logits depend on the picture through the prior alone
        features = inputs["visual_feats"].clone().requires_grad_()
        model = AutoModelForVisualQuestionAnswering.from_pretrained(tmp_path / "model")
        model(**inputs | {"visual_feats": features}).logits[0, 0].backward()
        return features.grad[0].any(1).tolist()

    assert rows_read() == [False, True]
    config = json.loads((file := tmp_path / "model" / "config.json").read_text())
    config["format_version"] = 1  # whose models were trained on the cell
    file.write_text(json.dumps(config))
    assert rows_read() == [True, False]
