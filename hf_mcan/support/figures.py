"""The ground that all plots share."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from .errors import check_choice, need
from .files import StrPath
from .outputs import own_file

if TYPE_CHECKING:
    from matplotlib.figure import Figure

BLUE = "#3572b0"
GREY = "#6b7480"


@contextmanager
def new_figure(width: float, height: float, file: StrPath | None, text: str = "") -> Iterator["Figure"]:
    """A figure that needs no display, is saved to `file` if there is one, and takes no text for mathematics.

    It has whichever installed fonts the users' `text` needs.
    """
    style = {"text.parse_math": False, "text.usetex": False, "font.size": 10, "font.family": _fonts_for(text)}
    with need("matplotlib", "plot").rc_context(style):
        figure = need("matplotlib.figure", "plot").Figure((width, height), dpi=110, layout="constrained")
        yield figure
        if file is not None:
            kind = Path(file).suffix[1:].lower() or "png"
            check_choice(kind, figure.canvas.get_supported_filetypes(), "format")
            with own_file(file) as draft:
                figure.savefig(draft, format=kind)


def _fonts_for(text: str) -> list[str]:
    fonts = need("matplotlib.font_manager", "plot")
    families = ["DejaVu Sans"]
    lacking = {ord(letter) for letter in text if letter.isprintable()} - fonts.get_font(
        fonts.findfont(families[0])
    ).get_charmap().keys()
    for file in sorted(fonts.findSystemFonts(), key=lambda name: "Regular" not in name) if lacking else []:
        with suppress(OSError, RuntimeError, NotImplementedError):  # a font of bitmaps cannot be drawn
            font = fonts.get_font(file)
            if font.scalable and (covered := lacking & font.get_charmap().keys()):
                fonts.fontManager.addfont(file)
                families.append(font.family_name)
                lacking -= covered
    return families
