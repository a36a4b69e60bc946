"""`serve`: a web page and an HTTP API for one model."""

import io
from functools import lru_cache
from typing import Any

from PIL import Image

from ..answering.answerer import Answerer
from ..answering.explanation import Explanation
from ..processing.pictures import read_picture
from ..processing.regions import Regions
from ..support.devices import AUTO, Device
from ..support.errors import USER_ERRORS, InputError, need
from ..support.files import StrPath

MAX_UPLOAD_MB = 20
REMEMBERED_PICTURES = 16
PREVIEW_SIZE = (1000, 1000)


def serve(
    model: StrPath,
    *,
    host: str = "127.0.0.1",
    port: int = 7860,
    max_upload_mb: int = MAX_UPLOAD_MB,
    block: bool = True,
    device: Device = AUTO,
) -> Any:
    """Serve the page, and its API at `/ask`. With `block=False`, return the running `gradio.Blocks`."""
    page = build_page(Answerer.load(model, device))
    page.launch(
        server_name=host,
        server_port=port,
        max_file_size=f"{max_upload_mb}mb",
        share=False,
        ssr_mode=False,
        app_kwargs={"middleware": [need("starlette.middleware", "serve").Middleware(_without_url_routes)]},
        prevent_thread_lock=not block,
    )
    return page


def build_page(answerer: Answerer) -> Any:
    gradio = need("gradio", "serve")
    if answerer.processor.encoder is None:
        raise InputError(
            "This model was trained on ready-made regions and has no image encoder, so it cannot take pictures."
        )

    @lru_cache(REMEMBERED_PICTURES)
    def look(content: bytes) -> tuple[Image.Image, Regions]:
        picture = read_picture(content)
        [regions] = answerer.processor.to_regions([picture])
        picture.thumbnail(PREVIEW_SIZE)
        return picture, regions

    def ask(content: bytes | None, question: str) -> tuple[dict[str, float], Image.Image]:
        if content is None or not (question or "").strip():
            raise gradio.Error("Give a picture and a question.", print_exception=False)
        try:
            picture, regions = look(content)
            explanation = Explanation.of(answerer, picture, question, regions)
        except USER_ERRORS as error:
            raise gradio.Error(str(error).replace(" in memory", ""), print_exception=False) from error
        explanation.plot().savefig(drawing := io.BytesIO(), format="png")
        return {one["answer"]: one["score"] for one in explanation.answers}, Image.open(drawing)

    with gradio.Blocks(title="Ask about a picture", analytics_enabled=False, delete_cache=(3600, 3600)) as page:
        gradio.Markdown("# Ask about a picture")
        with gradio.Row():
            with gradio.Column(scale=1):
                picture = gradio.File(label="Picture", type="binary")
                question = gradio.Textbox(label="Question")
                button = gradio.Button("Ask", variant="primary")
                answers = gradio.Label(label="Answers", elem_id="answers")
            attention = gradio.Image(label="Attention", format="png", interactive=False, scale=2, elem_id="attention")
        gradio.on([button.click, question.submit], ask, [picture, question], [answers, attention], api_name="ask")
    for component in (picture, question):
        _refuse_urls(component, gradio.Error("Upload the picture itself. URLs are not fetched.", print_exception=False))
    return page


def _refuse_urls(component: Any, refusal: Exception) -> None:
    """Gradio downloads a URL that a request puts in a file's place, for any input. It already refuses server paths."""
    to_cache = component.async_move_resource_to_block_cache

    async def uploads_only(path: str) -> str:
        if "://" in str(path):
            raise refusal
        return await to_cache(path)

    component.async_move_resource_to_block_cache = uploads_only


def _without_url_routes(app: Any) -> Any:
    """Gradio's `/file=` route also downloads a URL that follows it."""
    refusal = need("starlette.responses", "serve").PlainTextResponse("URLs are not fetched.", 403)

    async def guarded(scope: dict, receive: Any, send: Any) -> None:
        await (refusal if "://" in scope.get("path", "") else app)(scope, receive, send)

    return guarded
