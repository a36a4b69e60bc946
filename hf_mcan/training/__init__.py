"""From examples to a saved model."""

from .fitting import Fitter
from .setup import set_up
from .validation import mix, score

__all__ = ["Fitter", "mix", "score", "set_up"]
