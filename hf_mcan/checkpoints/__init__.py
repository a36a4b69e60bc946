"""The pretrained models that come with the package. Each is a folder of data, with its card and no code."""

from os import PathLike
from pathlib import Path

FOLDER = Path(__file__).parent
DEFAULT_MODEL = "mcan-base"
TINY_MODEL = "mcan-tiny"
NAMES = (DEFAULT_MODEL, TINY_MODEL)


def pretrained(name: str = DEFAULT_MODEL) -> str:
    """The folder of a pretrained model, for `from_pretrained` and `pipeline`."""
    if name not in NAMES:
        raise ValueError(f"There is no pretrained model {name!r}. The package has {', '.join(NAMES)}.")
    return str(FOLDER / name)


def located(model: str | PathLike) -> str:
    """A pretrained model's name stands for its folder, unless the user has a file or folder of that name."""
    return pretrained(str(model)) if str(model) in NAMES and not Path(model).exists() else str(model)


def is_pretrained(model: str | PathLike) -> bool:
    return Path(located(model)).resolve().parent == FOLDER.resolve()
