"""The models' error for a user's mistake, and their table of optional parts.

An optional part has a file of its own, which registers it. A checkpoint carries only the parts that it runs.
"""

from collections.abc import Callable

PARTS: dict[str, Callable] = {}


class ModelInputError(ValueError):
    """A model or its pipeline cannot take what it was given."""


def register_part(name: str, part: Callable) -> None:
    PARTS[name] = part


def part(name: str) -> Callable:
    if name not in PARTS:
        raise ModelInputError(f"This checkpoint's own code has no {name}. Install hf_mcan, and import it.")
    return PARTS[name]
