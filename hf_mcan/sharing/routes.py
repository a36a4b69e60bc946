"""The page and the JSON routes."""

import asyncio
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw

from ..answering.attention_plots import DRAWN_BOXES, spotlight
from ..answering.explanation import Explanation
from ..answering.levels import Level
from ..processing.pictures import decoded_picture
from ..support.errors import USER_ERRORS, InputError
from ..support.jpeg import data_url
from ..support.servers import TooLarge, html_page, json_body
from .service import MOST_WAITING, Busy, Job, Service

STATUSES: dict[type, int] = {TooLarge: 413, Busy: 503}
ROOM_FOR_TEXT = 2**17  # bytes of a request, beside its picture


def build_routes(service: Service, max_upload_mb: int, about: dict[str, Any]) -> Any:
    from fastapi import FastAPI, responses  # it takes half a second to import

    app, limit = FastAPI(openapi_url=None), max_upload_mb * 2**20
    room = asyncio.Semaphore(MOST_WAITING)  # taken before a body is read, so that bodies cannot pile up

    async def answer(request: Any) -> Any:
        try:
            if room.locked():
                raise Busy(f"{MOST_WAITING} requests are waiting already. Try again shortly.")
            async with room:
                job = _job(
                    await json_body(request, limit * 4 // 3 + ROOM_FOR_TEXT), limit, request.url.path == "/explain"
                )
                result = await asyncio.wrap_future(service.submit(job))
                return responses.JSONResponse(await asyncio.to_thread(_shown, result) if job.explains else result)
        except USER_ERRORS as error:
            status, message = STATUSES.get(type(error), 400), str(error).replace(" in memory", "")
            return responses.JSONResponse({"error": message}, status, {"Retry-After": "1"} if status == 503 else None)

    app.get("/")(lambda: html_page(Path(__file__).with_name("page.html")))
    app.get("/about")(lambda: about | {"max_upload_mb": max_upload_mb})
    app.get("/health")(lambda: {"status": "ok", "waiting": service.waiting.qsize()})
    for path in ("/", "/vqa", "/explain"):
        app.add_route(path, answer, ["POST"])
    return app


def _job(body: dict[str, Any], limit: int, explains: bool) -> Job:
    inputs, parameters = body.get("inputs"), body.get("parameters") or {}
    if not (isinstance(inputs, dict) and isinstance(parameters, dict) and isinstance(inputs.get("image"), str)):
        raise InputError('Send {"inputs": {"image": BASE64, "question": TEXT}, "parameters": {"top_k": 5}}.')
    if unknown := parameters.keys() - {"top_k", "candidate_labels"}:
        raise InputError(f"The parameters are top_k and candidate_labels, not {min(unknown)[:80]!r}.")
    image = inputs["image"]
    if not (content := decoded_picture(image if image.startswith("data:") else f"data:;base64,{image}")):
        raise InputError("The image must be base64 text. URLs and paths are not read.")
    if len(content) > limit:
        raise TooLarge(f"The picture is over the limit of {limit // 2**20} MB.")
    top_k = 5 if parameters.get("top_k") is None else parameters["top_k"]
    return Job(content, inputs.get("question", ""), top_k, parameters.get("candidate_labels"), explains)


def _shown(explanation: Explanation) -> dict[str, Any]:
    assert explanation.picture is not None
    levels = [
        {
            "name": name,
            "words": level.words,
            "picture": data_url(_lit(explanation.picture, explanation.regions.boxes, level)),
        }
        for name, level in explanation.levels.items()
    ]
    return {"answers": explanation.answers, "picture": data_url(explanation.picture), "levels": levels}


def _lit(picture: Image.Image, boxes: Any, level: Level) -> Image.Image:
    if level.heat is not None:
        return spotlight(picture, level.heat)
    draw = ImageDraw.Draw(picture := picture.copy())
    for index in (-level.regions).argsort()[:DRAWN_BOXES]:
        width = round(1 + 5 * level.regions[index] / level.regions.max())
        draw.rectangle((boxes[index] * (picture.size * 2)).tolist(), outline="#ff3b30", width=width)
    return picture
