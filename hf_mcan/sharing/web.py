"""`serve`: a web page and an HTTP API for one model."""

import io
from collections.abc import Sequence
from typing import Any

from PIL import Image

from ..answering.answerer import Answerer
from ..processing.pictures import read_picture
from ..questions.image_files import pictures_in
from ..saving.history import is_hub_id
from ..support.devices import AUTO, Device
from ..support.errors import USER_ERRORS, need
from ..support.files import Paths, StrPath, as_paths
from ..support.jpeg import data_url
from ..support.servers import LOOPBACK, guarded
from .routes import build_routes
from .service import PREVIEW_SIZE, Job, Service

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
) -> Any:
    """Serve the page, the JSON routes and Gradio's `/ask`. With `block=False`, return the running `gradio.Blocks`.

    The page offers its visitors `examples`, which are pictures or folders of them, and `questions`.
    """
    from fastapi.middleware import Middleware

    service = Service(Answerer.load(model, device))
    about = _about(str(service.answerer.folder), examples, questions)
    routes, api = build_routes(service, max_upload_mb, about), _gradio_api(service)
    api.launch(
        server_name=host,
        server_port=port,
        max_file_size=f"{max_upload_mb}mb",
        share=False,
        ssr_mode=False,
        app_kwargs={"middleware": [Middleware(guarded)] * (host in LOOPBACK) + [Middleware(_in_front, routes)]},
        prevent_thread_lock=not block,
    )
    return api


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


def _gradio_api(service: Service) -> Any:
    """It gives the drawn figure too, and so is far slower than the JSON route."""
    gradio = need("gradio", "serve")

    def ask(content: bytes | None, question: str) -> tuple[dict[str, float], Image.Image]:
        try:
            explanation = service.submit(Job(content or b"", question if content else "", explains=True)).result()
        except USER_ERRORS as error:
            raise gradio.Error(str(error).replace(" in memory", ""), print_exception=False) from error
        explanation.plot().savefig(drawing := io.BytesIO(), format="png")
        return {one["answer"]: one["score"] for one in explanation.answers}, Image.open(drawing)

    with gradio.Blocks(analytics_enabled=False, delete_cache=(3600, 3600)) as api:
        inputs = [gradio.File(label="Picture", type="binary"), gradio.Textbox(label="Question")]
        outputs = [gradio.Label(label="Answers"), gradio.Image(label="Attention", format="png")]
        gradio.Button().click(ask, inputs, outputs, api_name="ask")
    for component in inputs:
        _refuse_urls(component, gradio.Error("Upload the picture itself. URLs are not fetched.", print_exception=False))
    return api


def _refuse_urls(component: Any, refusal: Exception) -> None:
    """Gradio downloads a URL that a request puts in a file's place, for any input. It already refuses server paths."""
    to_cache = component.async_move_resource_to_block_cache

    async def uploads_only(path: str) -> str:
        if "://" in str(path):
            raise refusal
        return await to_cache(path)

    component.async_move_resource_to_block_cache = uploads_only


def _in_front(app: Any, routes: Any) -> Any:
    """Our routes come before Gradio's, whose `/file=` would also download a URL that follows it."""
    refusal = need("starlette.responses", "serve").PlainTextResponse("URLs are not fetched.", 403)
    ours = {route.path for route in routes.routes}

    async def routed(scope: dict, receive: Any, send: Any) -> None:
        path = scope.get("path", "")
        is_ours = path in ours and scope.get("method") != "HEAD"  # with which Gradio checks that it has started
        await (refusal if "://" in path else routes if is_ours else app)(scope, receive, send)

    return routed
