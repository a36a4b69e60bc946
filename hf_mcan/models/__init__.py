"""The families and the pipeline. Files here import only their siblings, because checkpoints carry copies."""

from . import answer_text, ensemble, image_blocks, onednn, text_encoder  # noqa: F401  (each registers its parts)
