"""What may be handed on of an ensemble that format 5 stored."""

from ..models.answer_head import VQAForAnswering
from ..models.ensemble import drop_probe
from ..processing.processor import MCANProcessor
from ..support.runtime import logger


def leave_out_probe(model: VQAForAnswering, processor: MCANProcessor | None) -> None:
    """In place."""
    if model.probe is None:
        return
    drop_probe(model, processor)
    logger.warning(
        "This model's probe would give away its training rows, so it is left out, and the answers and scores differ "
        "from the saved model's. Train the model again to get one that is handed on whole."
    )
