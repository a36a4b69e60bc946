"""Which ready-made regions belong to a picture: by its content where both sides know that, or else by its name."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from ..processing.regions import Regions
from ..questions.image_files import IMAGE_SUFFIXES, coco_id, file_id, unpadded
from ..support.errors import InputError
from .cache import digest_of
from .feature_files import collision
from .opening import stores_in
from .store import FeatureStore

# An example's image id, path and digest, any of which may be unknown.
Picture = tuple[str | None, str | None, str | None]


def picture_stores(features: Mapping[str, Regions]) -> list[FeatureStore]:
    """The stores that were encoded from pictures, and so know their digests."""
    return [store for store in stores_in(features) if store.identity]


def features_digest(regions: Regions) -> str:
    return digest_of(regions.features.tobytes() + (b"" if regions.boxes is None else regions.boxes.tobytes()))


def match_features(pictures: Sequence[Picture], features: Mapping[str, Regions]) -> tuple[list[str], dict[str, str]]:
    """Each picture's key in `features`, and a problem for each key that is not there."""
    by_content = {entry.digest: key for store in picture_stores(features) for key, entry in store.entries.items()}
    by_content.pop(None, None)
    by_number: dict[str, list[str]] = {}
    for key in features:
        by_number.setdefault(unpadded(key), []).append(key)
    keys = {}
    problems = {}
    ids: dict[str, str] = {}
    owners: dict[str, str | None] = {}
    for picture in dict.fromkeys(pictures):
        image_id, path, digest = picture
        if digest in by_content:
            keys[picture] = by_content[digest]
            continue
        if not (image_id or path):
            raise InputError("Embedded images have no names to match to --features. Add an image_id column.")
        names = [image_id] if image_id and image_id in features else _names_for(image_id, path)
        alike = by_number.get(unpadded(names[0]), [])
        key = keys[picture] = next(
            (name for name in names if name in features), alike[0] if len(alike) == 1 else names[0]
        )
        if image_id and image_id.isdecimal() and ids.setdefault(key, image_id) != image_id:
            raise InputError(f"The images {ids[key]} and {image_id} would both have the features {key!r}.")
        if key not in features:
            problems[key] = f"{key}: no features"
        elif digest is not None:
            _check_not_another_picture(features, key, path or f"The embedded image {key}")
        if key in features and image_id is None and owners.setdefault(key, path) != path:
            raise collision(key, str(owners[key]), str(path))
    return [keys[picture] for picture in pictures], problems


def _check_not_another_picture(features: Mapping[str, Regions], key: str, picture: str) -> None:
    for store in picture_stores(features):
        # A digest of the features themselves says nothing of the picture.
        if key in store and store.entries[key].digest not in (None, features_digest(store[key])):
            raise InputError(
                f"{picture} is not the picture whose features are {key!r} in {store.folder}: "
                f"{encoded_from(store, key)} had other bytes or an older reader. Extract it, or leave out --features."
            )


def encoded_from(store: FeatureStore, key: str) -> str:
    path = store.entries[key].path
    return "that one" if path is None else str((store.folder / path).resolve())


def _names_for(image_id: str | None, path: str | None) -> list[str]:
    """What a feature file for this image may be called: `cat.npz` or `cat.jpg.npz`."""
    names = [coco_id(image_id)] if image_id else []
    for name in filter(None, (image_id, path)):
        is_image = Path(name).suffix.lower() in IMAGE_SUFFIXES
        names += [file_id(name), Path(name).name] if is_image else [Path(name).name, f"{name}.jpg", f"{name}.png"]
    return names
