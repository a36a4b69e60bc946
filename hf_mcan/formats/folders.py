"""The files that earlier releases left in a model's folder, and in its private one."""

import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

FINGERPRINTS_IN_MODEL = "trained_on.hashes"  # format 1 kept them, and rehearsed questions, in the model's own folder
REHEARSAL = "rehearsal"
OLD_DATA_FILES = (FINGERPRINTS_IN_MODEL, f"{REHEARSAL}/questions.json")
OLD_FINGERPRINT_KEYS = {"gists": "text_hashes"}
# Code that checkpoints carried, and that a later upload to the same repository must remove.
OLD_CODE_FILES = """
    blip_text.py choices.py dropout.py grounded_prior.py inputs.py labels.py mentions.py migration.py mix.py
    networks.py outputs.py picture_formats.py pretrained_vqa.py probe.py refusals.py rows.py text_models.py words.py
""".split()  # noqa: SIM905


def rehearsal_files(folder: Path) -> Iterator[Path]:
    for name in ("regions", "readings"):
        store = folder / REHEARSAL / name
        yield store / "store.json"
        yield from store.glob(f"{'[0-9]' * 20}-????????.safetensors")


def hide_old_card(card: Path, private: Path) -> None:
    """A card of format 1 quotes a training question, so it moves to `private` when its model is replaced."""
    with suppress(OSError):
        if card.with_name(FINGERPRINTS_IN_MODEL).exists():
            private.parent.mkdir(mode=0o700, exist_ok=True)
            shutil.move(card, private)


def upgraded_fingerprints(arrays: dict) -> dict:
    return {OLD_FINGERPRINT_KEYS.get(key, key): value for key, value in arrays.items()}
