"""From examples to a saved model."""

from ..features.joining import QuestionReader
from .building import new_model
from .choosing import Options, choose_encoder, choose_grounder, resolve
from .fitting import Fitter
from .holdout import hold_out
from .validation import mix, score

__all__ = ["Fitter", "Options", "QuestionReader", "choose_encoder", "choose_grounder", "hold_out", "mix", "new_model"]
__all__ += ["resolve", "score"]
