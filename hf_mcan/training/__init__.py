"""From examples to a saved model."""

from .fitting import Fitter
from .guarding import guard
from .setup import set_up
from .validation import mix, score

__all__ = ["Fitter", "guard", "mix", "score", "set_up"]
