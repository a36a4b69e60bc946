"""What a user can ask of a run."""

from collections.abc import Mapping
from typing import Any

from ..features.joining import DataOptions
from ..processing.pretrained import HUB_OPTIONS
from ..support.files import StrPath
from .recipe import NO_ENCODER


class Options(DataOptions, total=False):
    """The keywords of `train`, `prepare` and `compare`."""

    eval_split: str | None  # the split to score on, of `eval` or else of the data's own source
    group_by: str | None  # hold out by this column, such as a patient, and not by image
    model: str | None  # the family; `mcan` by default
    from_model: StrPath | None  # a saved model to fine-tune; with `model`, a variant starts from its weights
    preset: str | None  # `fast`, `balanced` or `best`; by default `balanced`, or `fast` where that cannot serve
    recipe: str | None  # `small-data`, which is the default, `paper`, or a paper's recipe by name
    encoder: StrPath | None  # these three are for `ImageEncoder.from_name`
    grid: int | None
    image_size: int | None
    text_encoder: StrPath | None  # a pretrained question encoder, or "none" for word vectors
    glove: StrPath | None  # a GloVe file that starts the word vectors
    epochs: int | None
    batch_size: int | None
    learning_rate: float | None
    settings: Mapping[str, Any] | None  # any field of `Recipe` or of the model's config
    seed: int
    cache_dir: StrPath | None  # these three are for every model that is loaded
    token: str | bool | None
    local_files_only: bool


def data_options(options: Options) -> Any:
    """With any keyword that is not known, for the reader to refuse."""
    own = Options.__annotations__.keys() - DataOptions.__annotations__.keys()
    return {name: value for name, value in options.items() if name not in own}


def hub_options(options: Options) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name in HUB_OPTIONS}


def settings_of(options: Options) -> dict[str, Any]:
    """`settings`, with the keywords that are fields of the recipe too."""
    words = options.get("text_encoder") or (NO_ENCODER if options.get("glove") else None)
    flags = {name: options.get(name) for name in ("epochs", "batch_size", "learning_rate")}
    flags["text_encoder"] = words and str(words)
    settings = {name: value for name, value in flags.items() if value is not None} | dict(options.get("settings") or {})
    if (grounder := settings.pop("grounder", NO_ENCODER)) != NO_ENCODER:  # the question encoder, if that is a BLIP-VQA
        settings["text_encoder"] = str(grounder)
    return settings
