"""Text and images to model inputs. Files here import only their siblings, because checkpoints carry copies."""

from . import chat, detector, grounder, picture_readers, tuned_encoder  # noqa: F401  (each registers its rows)
