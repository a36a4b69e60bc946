"""Arguments and flags that several commands share."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

DATA, MODEL = "Data", "Model"

Model = Annotated[str, Argument(metavar="MODEL", help="A model's folder, or its id on the Hub.")]
Data = Annotated[list[str], Argument(metavar="DATA...", help="Tables, benchmark files, or saved or Hub data sets.")]
Output = Annotated[Path, Option("--output", "-o", help="Where to write the result.")]
Overwrite = Annotated[bool, Option("--overwrite", metavar="", help="Replace what is in the output folder.")]
Device = Annotated[str, Option(help="auto, cpu, cuda, cuda:N or mps.")]
FromModel = Annotated[str | None, Option("--from", metavar="MODEL", help="A saved model to start from.")]
Json = Annotated[bool, Option("--json", metavar="", help="Print JSON.")]

Images = Annotated[list[Path] | None, Option(help="A folder of images. May repeat.", rich_help_panel=DATA)]
Features = Annotated[list[Path] | None, Option(help="Ready-made regions. May repeat.", rich_help_panel=DATA)]
Annotations = Annotated[list[Path] | None, Option(help="A VQA annotations file. May repeat.", rich_help_panel=DATA)]
Column = Annotated[
    list[str] | None,
    Option(metavar="ROLE=NAME", help="Name a column, or give its position. May repeat.", rich_help_panel=DATA),
]
Split = Annotated[str | None, Option(help="The split of a saved or Hub data set.", rich_help_panel=DATA)]
EvalSplit = Annotated[str | None, Option(help="The split to score on.", rich_help_panel=DATA)]
FeatureWidth = Annotated[
    int | None, Option(help="A region's width, if .npz files do not show it.", rich_help_panel=DATA)
]
SkipMissing = Annotated[
    bool, Option("--skip-missing", metavar="", help="Skip missing and unreadable images.", rich_help_panel=DATA)
]
Layout = Annotated[str | None, Option(help="How DATA is stored, if it cannot be told.", rich_help_panel=DATA)]
ChoiceKey = Annotated[
    str | None, Option(help="How an answer names its choice: text, letter, from-0 or from-1.", rich_help_panel=DATA)
]
Questions = Annotated[
    list[str] | None, Option("--question", "-q", help="Ask this of every picture. It may end in [a|b]. May repeat.")
]
Choices = Annotated[list[str] | None, Option("--choice", help="An answer to choose among. Repeat it for each.")]
Threshold = Annotated[float | None, Option(min=0, max=1, help="Give no answer that scores less than this.")]
Port = Annotated[int, Option(min=1, max=65535)]

Preset = Annotated[str | None, Option(help="fast, balanced or best.", rich_help_panel=MODEL)]
Recipe = Annotated[str | None, Option(help="small-data, paper, mcan-small, mcan-large, ...", rich_help_panel=MODEL)]
Encoder = Annotated[str | None, Option(help="The image encoder: a Hub id or a folder.", rich_help_panel=MODEL)]
Grid = Annotated[int | None, Option(help="Cells on each side of an image.", rich_help_panel=MODEL)]
ImageSize = Annotated[int | None, Option(help="Pixels on each side, for the encoder.", rich_help_panel=MODEL)]
TextEncoder = Annotated[str | None, Option(help="A pretrained question encoder, or 'none'.", rich_help_panel=MODEL)]
Glove = Annotated[Path | None, Option(help="GloVe vectors to start the words from.", rich_help_panel=MODEL)]
Epochs = Annotated[int | None, Option(min=0, help="Passes over the data.", rich_help_panel=MODEL)]
Set = Annotated[
    list[str] | None,
    Option("--set", metavar="NAME=VALUE", help="Any config or recipe field. May repeat.", rich_help_panel=MODEL),
]


def library_keywords(context: typer.Context, *handled: str) -> dict[str, Any]:
    """A command's parameters as its library function takes them: the names are the same, but for `--column`."""
    keywords = {
        name: value for name, value in context.params.items() if name not in handled and value not in (None, ())
    }
    if pairs := keywords.pop("column", None):
        if not all("=" in pair for pair in pairs):
            raise typer.BadParameter("Write it as ROLE=NAME, such as question=prompt.", param_hint="--column")
        keywords["columns"] = dict(pair.split("=", 1) for pair in pairs)
    if "settings" in keywords:
        from hf_mcan.training.settings import parse_settings

        keywords["settings"] = parse_settings(keywords["settings"])
    return keywords
