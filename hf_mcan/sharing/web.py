"""`serve`: a web page and an HTTP API for one model."""

from collections.abc import Sequence
from typing import Any

from ..answering.predictor import Predictor
from ..models.abstention import Thresholds
from ..processing.pictures import read_picture
from ..questions.image_files import pictures_in
from ..saving.history import is_hub_id
from ..support.devices import AUTO, Device
from ..support.files import Paths, StrPath, as_paths
from ..support.jpeg import data_url
from ..support.runtime import logger
from ..support.servers import Running
from .routes import build_routes
from .service import PREVIEW_SIZE, Service

MAX_UPLOAD_MB = 20
MOST_EXAMPLES = 8


def serve(
    model: StrPath,
    *,
    host: str = "127.0.0.1",
    port: int = 7860,
    max_upload_mb: int = MAX_UPLOAD_MB,
    block: bool = True,
    device: Device = AUTO,
    examples: Paths = None,
    questions: str | Sequence[str] = (),
    threshold: float | None = None,
    precision: float | None = None,
) -> Running:
    """Serve the page and the JSON routes. With `block=False`, return the server, which has `local_url` and `close`.

    The page offers its visitors `examples`, which are pictures or folders of them, and `questions`. `threshold`
    and `precision` are the pipeline's, for the page and for each request that does not give its own.
    """
    predictor = Predictor.load(model, device)
    Thresholds.of(predictor.model, threshold, precision)  # it refuses a precision that the model cannot promise
    service = Service(predictor)
    about = _about(str(service.predictor.folder), examples, questions)
    routes = build_routes(service, max_upload_mb, about, {"threshold": threshold, "precision": precision})
    server = Running(routes, port, host=host)
    logger.info(f"Ask at {server.local_url}")
    return server.wait() if block else server


def _about(model: str, examples: Paths, questions: str | Sequence[str]) -> dict[str, Any]:
    files = pictures_in(as_paths(examples))
    pictures = [read_picture(file) for file in files[:: len(files) // MOST_EXAMPLES or 1][:MOST_EXAMPLES]]
    for picture in pictures:
        picture.thumbnail(PREVIEW_SIZE)
    return {
        "model": model if is_hub_id(model) else None,
        "questions": [questions] if isinstance(questions, str) else list(questions),
        "examples": list(map(data_url, pictures)),
    }
