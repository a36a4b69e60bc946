"""`extract`: images, or other programs' feature files, into a feature store of the user's own."""

from collections.abc import Iterator, Mapping
from pathlib import Path

from ..processing.encoder import DEFAULT_ENCODER, ImageEncoder
from ..processing.regions import Regions
from ..questions.image_files import IMAGE_SUFFIXES, file_id, files_in
from ..support.errors import InputError, listing
from ..support.files import Paths, StrPath, as_paths
from ..support.runtime import agreed, my_share, processes, progress
from .cache import digest_of, file_digest
from .encoding import encode_into, report_problems, unreadable
from .feature_files import collision
from .opening import load_regions, open_features
from .store import FeatureStore


def extract(
    source: Paths,
    output: StrPath,
    *,
    encoder: str | None = None,
    grid: int | None = None,
    image_size: int | None = None,
    feature_width: int | None = None,
    skip_missing: bool = False,
) -> FeatureStore:
    """Put images, or other programs' feature files, into a feature store. A second run adds what is new or changed.

    Args:
        source: Images or folders of them, or anything that `load_regions` opens.
        output: The store's folder.
        encoder, grid, image_size: How to encode images; see `ImageEncoder.from_name`.
        feature_width: See `load_regions`.
        skip_missing: Leave out unreadable images and damaged rows instead of refusing.
    """
    paths = as_paths(source)
    pictures = [file for path in paths for file in (files_in(path, IMAGE_SUFFIXES) if path.is_dir() else [path])]
    pictures = [file for file in pictures if file.suffix.lower() in IMAGE_SUFFIXES]
    if not pictures:
        if encoder is not None:
            raise InputError(f"There are no images in {listing(paths)} for the encoder {encoder}.")
        return _copy_features(load_regions(paths, width=feature_width, skip_broken=skip_missing), output)
    if encoder is None and any(_holds_features(path) for path in paths):
        raise InputError(f"There are both images and feature files in {listing(paths)}. Give one kind, or --encoder.")

    files: dict[str, Path] = {}
    for file in pictures:
        if files.setdefault(key := file_id(file.name), file) != file:
            raise collision(key, files[key], file)
    image_encoder = ImageEncoder.from_name(encoder or DEFAULT_ENCODER, grid=grid, image_size=image_size)
    store = FeatureStore.create(output, image_encoder.identity, image_encoder.to_dict())
    digests = {key: file_digest(file) for key, file in progress(files.items(), "Hashing", "images")}
    stale = agreed([key for key in files if key not in store or store.entries[key].digest != digests[key]])
    problems = unreadable({key: files[key] for key in stale})
    report_problems(list(problems.values()), skip_missing, f"{len(problems):,} images")
    encode_into(store, image_encoder, {key: files[key] for key in stale if key not in problems}, digests)
    return store


def _holds_features(path: Path) -> bool:
    try:
        return bool(open_features(path))
    except InputError:  # a table of questions may also end in .tsv
        return False


def _copy_features(regions: Mapping[str, Regions], output: StrPath) -> FeatureStore:
    first = regions[next(iter(regions))]
    store = FeatureStore.create(output, first.encoder, getattr(regions, "encoder_settings", None))

    def changed() -> Iterator[tuple[str, Regions, str]]:
        for key in progress(my_share(list(regions)), "Copying", "images"):
            image = regions[key]
            digest = digest_of(image.features.tobytes() + (b"" if image.boxes is None else image.boxes.tobytes()))
            if key not in store or store.entries[key].digest != digest:
                yield key, image, digest

    store.add(changed())
    processes().wait_for_everyone()
    store.refresh()
    return store
