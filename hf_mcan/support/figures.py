"""The ground that all plots share."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from .errors import check_choice, need
from .files import StrPath, whole_file

BLUE, GREY = "#3572b0", "#6b7480"


@contextmanager
def new_figure(width: float, height: float, file: StrPath | None) -> Iterator[Any]:
    """A figure that needs no display, is saved to `file` if there is one, and takes no text for mathematics."""
    with need("matplotlib", "plot").rc_context({"text.parse_math": False, "text.usetex": False, "font.size": 10}):
        figure = need("matplotlib.figure", "plot").Figure((width, height), dpi=110, layout="constrained")
        yield figure
        if file is not None:
            check_choice(
                kind := Path(file).suffix[1:].lower() or "png", figure.canvas.get_supported_filetypes(), "format"
            )
            with whole_file(file) as draft:
                figure.savefig(draft, format=kind)
