"""The cache mends itself, keeps its questions private, and still uses what earlier releases wrote."""

import json
import os

import numpy as np
import pytest
from safetensors.numpy import save_file

import hf_mcan
from hf_mcan import FeatureStore, InputError, Regions
from hf_mcan.features.cache import cache_for
from hf_mcan.features.store import ArrayStore

STATES = {f"picture\nIs {name} ill?": np.full((2, 8), 1 + place, np.float16) for place, name in enumerate("ABC")}
KEYS = list(STATES)


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_MCAN_CACHE", str(tmp_path / "cache"))


def cache():
    return cache_for("states", ArrayStore)


def new_shard():
    cache().add((key, states, None) for key, states in STATES.items())
    return next(cache().folder.glob("*.safetensors"))


def old_shard():
    """With no checksums."""
    file = cache().folder / "01798000000000000000-00000000.safetensors"
    rows = [[cache()._name(key), 2 * place, 2 * place + 2, False, None, None] for place, key in enumerate(STATES)]
    tensors = {"features": np.concatenate(list(STATES.values())), "boxes": np.zeros((6, 4), np.float32)}
    save_file(tensors, file, {"entries": json.dumps(rows), "details": "{}"})
    file.chmod(0o644)
    file.parent.chmod(0o755)
    return file


def change(file, old, new, quietly=False):
    """A disk's own fault leaves the file's time as it was."""
    before = file.stat()
    assert old in file.read_bytes()
    file.write_bytes(file.read_bytes().replace(old, new))
    if quietly:
        os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


def zero_body(file, quietly=False):
    content = file.read_bytes()
    body = content[8 + int.from_bytes(content[:8], "little") :]
    change(file, body, bytes(len(body)), quietly)


def test_a_zeroed_cache_gives_the_same_scores(trained, shapes, tmp_path):
    expected = hf_mcan.predict(trained, shapes / "test.csv", scores=True)
    for file in (tmp_path / "cache").rglob("*.safetensors"):
        zero_body(file)
    assert hf_mcan.predict(trained, shapes / "test.csv", scores=True) == expected


@pytest.mark.parametrize("shard", [new_shard, old_shard])
@pytest.mark.parametrize("quietly", [False, True])
def test_a_zeroed_shard_is_dropped(shard, quietly):
    file = shard()
    assert len(cache()) == 3
    zero_body(file, quietly)
    assert not cache()


@pytest.mark.parametrize("shard", [new_shard, old_shard])
def test_only_the_damaged_items_are_made_again(shard):
    change(shard(), STATES[KEYS[1]].tobytes(), bytes(32))
    assert [key in cache() for key in KEYS] == [True, False, True]
    cache().add([(KEYS[1], STATES[KEYS[1]], None)])
    np.testing.assert_equal({key: cache()[key] for key in KEYS}, STATES)


@pytest.mark.parametrize("shard", [new_shard, old_shard])
@pytest.mark.parametrize(("old", "new"), [(b"[[", b"[{"), (b"entries", b"entriez"), (b", 2, 4,", b", 0, 4,")])
def test_a_shard_with_a_damaged_list_is_dropped(shard, old, new):
    change(shard(), old, new)
    assert not cache()


def test_an_unchanged_shard_is_checked_only_as_it_is_used():
    change(new_shard(), STATES[KEYS[0]].tobytes(), STATES[KEYS[1]].tobytes(), quietly=True)
    store = cache()
    assert len(store) == 3
    with pytest.raises(InputError, match="is damaged. Run the command again"):
        store[KEYS[0]]
    assert [key in cache() for key in KEYS] == [False, True, True]


def test_a_users_damaged_store_is_refused_and_left_alone(tmp_path):
    FeatureStore.create(tmp_path / "store").add([("a", Regions(np.ones((2, 8))), None)])
    [file] = (tmp_path / "store").glob("*.safetensors")
    zero_body(file)
    with pytest.raises(InputError, match=f"{file.name} is damaged"):
        hf_mcan.load_regions(tmp_path / "store")["a"]
    assert file.exists()


def test_the_cache_holds_no_question_and_is_private():
    folder = new_shard().parent
    assert not any(b"ill?" in file.read_bytes() for file in folder.iterdir())
    assert not any(path.stat().st_mode & 0o077 for path in (folder, *folder.iterdir()))


def test_an_earlier_releases_shard_is_used_and_made_private():
    file = old_shard()
    content = file.read_bytes()
    cache_for("another encoder", ArrayStore)
    assert not file.parent.stat().st_mode & 0o077
    np.testing.assert_equal({key: cache()[key] for key in KEYS}, STATES)
    assert file.read_bytes() == content and not file.stat().st_mode & 0o077
