"""Arguments and flags that several commands share."""

import inspect
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

DATA = "Data"
MODEL = "Model"

Model = Annotated[str, Argument(metavar="MODEL", help="A model's folder, its id on the Hub, or mcan-base.")]
Data = Annotated[list[str], Argument(metavar="DATA...", help="Tables, benchmark files, or saved or Hub data sets.")]
Output = Annotated[Path, Option("--output", "-o", help="Where to write the result.")]
Overwrite = Annotated[bool, Option("--overwrite", metavar="", help="Replace what is in the output folder.")]
Device = Annotated[str, Option(help="auto, cpu, cuda, cuda:N or mps.")]
Json = Annotated[bool, Option("--json", metavar="", help="Print JSON.")]

Images = Annotated[list[Path] | None, Option(help="A folder of images. May repeat.", rich_help_panel=DATA)]
Features = Annotated[list[Path] | None, Option(help="Ready-made regions. May repeat.", rich_help_panel=DATA)]
Column = Annotated[
    list[str] | None,
    Option(metavar="ROLE=NAME", help="Name a column, or give its position. May repeat.", rich_help_panel=DATA),
]
Encoding = Annotated[
    str | None, Option(help="The code page of a table that is not UTF-8, such as cp1252.", rich_help_panel=DATA)
]
FeatureWidth = Annotated[
    int | None, Option(help="A region's width, if .npz files do not show it.", rich_help_panel=DATA)
]
SkipMissing = Annotated[
    bool, Option("--skip-missing", metavar="", help="Skip missing and unreadable images.", rich_help_panel=DATA)
]
Questions = Annotated[
    list[str] | None, Option("--question", "-q", help=r"Ask this of every picture. It may end in \[a|b]. May repeat.")
]
Choices = Annotated[list[str] | None, Option("--choice", help="An answer to choose among. Repeat it for each.")]
Threshold = Annotated[float | None, Option(min=0, max=1, help="Give no answer that scores less than this.")]
Precision = Annotated[
    float | None,
    Option(metavar="PERCENT", help="Answer only where held-out questions showed that so many answers are right."),
]
Port = Annotated[int, Option(min=1, max=65535)]

Encoder = Annotated[str | None, Option(help="The image encoder: a Hub id or a folder.", rich_help_panel=MODEL)]
Grid = Annotated[int | None, Option(help="Cells on each side of an image.", rich_help_panel=MODEL)]
ImageSize = Annotated[int | None, Option(help="Pixels on each side, for the encoder.", rich_help_panel=MODEL)]


def _flag(kind: Any, panel: str, help: str, *names: str, **options: Any) -> Any:
    return Annotated[kind | None, Option(*names, help=help, rich_help_panel=panel, **options)]


READING = {
    "images": Images,
    "features": Features,
    "annotations": _flag(list[Path], DATA, "A VQA annotations file. May repeat."),
    "column": Column,
    "split": _flag(str, DATA, "The split of a saved or Hub data set."),
    "feature_width": FeatureWidth,
    "layout": _flag(str, DATA, "How DATA is stored, if it cannot be told."),
    "choice_key": _flag(str, DATA, "How an answer names its choice: text, letter, from-0 or from-1."),
    "encoding": Encoding,
}
RUNNING = {"skip_missing": SkipMissing, "device": Device}
TRAINING = {
    "eval_split": _flag(str, DATA, "The split to score on."),
    "preset": _flag(str, MODEL, "tiny, fast, balanced or best."),
    "recipe": _flag(str, MODEL, "small-data, paper, mcan-small, mcan-large, ..."),
    "from_model": _flag(str, MODEL, "A saved model to start from.", "--from", metavar="MODEL"),
    "encoder": Encoder,
    "grid": Grid,
    "image_size": ImageSize,
    "text_encoder": _flag(str, MODEL, "A pretrained question encoder, or 'none'."),
    "glove": _flag(Path, MODEL, "GloVe vectors to start the words from."),
    "epochs": _flag(int, MODEL, "Passes over the data.", min=0),
    "settings": _flag(list[str], MODEL, "Any config or recipe field. May repeat.", "--set", metavar="NAME=VALUE"),
}
DEFAULTS = {"skip_missing": False, "device": "auto"}


def with_flags(*groups: dict[str, Any]) -> Callable[[Any], Any]:
    """Gives a command these flags too. It finds their values in its context."""
    flags = {name: kind for group in groups for name, kind in group.items()}

    def add(command: Any) -> Any:
        own = inspect.signature(command)
        keyword = inspect.Parameter.KEYWORD_ONLY
        added = [inspect.Parameter(name, keyword, default=DEFAULTS.get(name), annotation=flags[name]) for name in flags]
        run: Any = wraps(command)(lambda **values: command(**{name: values[name] for name in own.parameters}))
        run.__signature__ = own.replace(parameters=[*own.parameters.values(), *added])
        return run

    return add


def library_keywords(context: typer.Context, *handled: str) -> dict[str, Any]:
    """A command's parameters as its library function takes them: the names are the same, but for `--column`."""
    keywords = {
        name: value for name, value in context.params.items() if name not in handled and value not in (None, ())
    }
    pairs = keywords.pop("column", None)
    if pairs:
        if not all("=" in pair for pair in pairs):
            raise typer.BadParameter("Write it as ROLE=NAME, such as question=prompt.", param_hint="--column")
        keywords["columns"] = dict(pair.split("=", 1) for pair in pairs)
    if "settings" in keywords:
        from hf_mcan.planning.settings import parse_settings

        keywords["settings"] = parse_settings(keywords["settings"])
    return keywords
