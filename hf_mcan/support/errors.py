"""Helpers for wording a user's mistake."""

import difflib
import importlib
import json
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from types import ModuleType

from ..models.layers import ModelInputError
from ..processing.errors import InputError

# What a user can put right. Any other error is a fault of ours, and keeps its traceback.
USER_ERRORS = (InputError, ModelInputError, OSError)


@contextmanager
def reading(source: object) -> Iterator[None]:
    """Report what a file format's library raises as a fault of that file."""
    try:
        yield
    except InputError:
        raise
    except UnicodeDecodeError as error:
        raise InputError(f"{source} is not UTF-8 text. Save it as UTF-8 (in Excel: 'CSV UTF-8').") from error
    except json.JSONDecodeError as error:
        raise InputError(f"{source}, line {error.lineno}: {json_problem(error)}.") from error
    except Exception as error:  # each library has errors of its own for a damaged file
        raise InputError(f"Cannot read {source}: {error or type(error).__name__}") from error


def json_problem(error: json.JSONDecodeError) -> str:
    if not error.doc.strip():
        return "it is empty"
    return f"not valid JSON near {error.doc[max(error.pos - 30, 0) : error.pos + 30]!r} ({error.msg})"


def listing(items: Collection[object], most: int = 10) -> str:
    shown = ", ".join(str(item)[:200] for item, _ in zip(items, range(most), strict=False))
    return shown + (f" and {len(items) - most:,} more" if len(items) > most else "")


def check_choice(name: str, choices: Collection[str], kind: str) -> None:
    if name not in choices:
        close = difflib.get_close_matches(name, list(choices), n=1)
        hint = f"Did you mean {close[0]!r}? " if close else ""
        raise InputError(f"There is no {kind} {name!r}. {hint}Choose from {', '.join(choices)}.")


def need(module: str, extra: str) -> ModuleType:
    """Import an optional dependency."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(
            f"This needs {module.split('.')[0]}, from the '{extra}' extra. In the project's folder: "
            f"pip install '.[{extra}]'"
        ) from error
