"""The page and the JSON routes."""

import asyncio
import base64
from pathlib import Path
from typing import Any

from ..answering.explanation import Explanation
from ..answering.overlay import LEGEND, is_colourless, overlay
from ..support.devices import within_memory
from ..support.errors import USER_ERRORS, InputError, listing
from ..support.jpeg import data_url
from ..support.servers import Refusal, Uploads, html_page
from .service import Job, Service

PARAMETERS = ("top_k", "candidate_labels", "threshold", "precision")
WITHHELD = "X-Withheld"  # the header that says why a list of answers is empty
ROOM_FOR_TEXT = 2**18  # bytes of a request, beside its picture


def build_routes(service: Service, max_upload_mb: int, about: dict[str, Any], defaults: dict) -> Any:
    """`defaults` are parameters for a request that leaves them out."""
    from fastapi import FastAPI, responses  # it takes half a second to import

    app = FastAPI(openapi_url=None)
    limit = max_upload_mb * 2**20
    uploads = Uploads()

    async def answer(request: Any) -> Any:
        try:
            with within_memory("Send a smaller picture, or try again shortly."):
                job = _job(await uploads.json_body(request, limit * 4 // 3 + ROOM_FOR_TEXT), limit, defaults)
                job.explains = request.url.path == "/explain"
                result = await asyncio.wrap_future(service.submit(job))
                if job.explains:
                    return responses.JSONResponse(await asyncio.to_thread(_shown, result))
                return responses.JSONResponse(result, headers=result.withheld and {WITHHELD: result.withheld})
        except USER_ERRORS as error:
            status = 503 if isinstance(error.__cause__, MemoryError | RuntimeError) else getattr(error, "status", 400)
            message = str(error).replace(" in memory", "")
            return responses.JSONResponse({"error": message}, status, {"Retry-After": "1"} if status == 503 else None)

    app.get("/")(lambda: html_page(Path(__file__).with_name("page.html")))
    app.get("/about")(lambda: about | {"max_upload_mb": max_upload_mb, "legend": LEGEND})
    app.get("/health")(
        lambda: {"status": "ok", "waiting": service.waiting.qsize(), "uploading": len(uploads.deadlines)}
    )
    for path in ("/", "/vqa", "/explain"):
        app.add_route(path, answer, ["POST"])
    return app


def _job(body: dict[str, Any], limit: int, defaults: dict) -> Job:
    inputs = body.get("inputs")
    parameters = body.get("parameters") or {}
    if not (isinstance(inputs, dict) and isinstance(parameters, dict) and isinstance(inputs.get("image"), str)):
        raise InputError('Send {"inputs": {"image": BASE64, "question": TEXT}, "parameters": {"top_k": 5}}.')
    unknown = parameters.keys() - set(PARAMETERS)
    if unknown:
        raise InputError(f"The parameters are {listing(PARAMETERS)}, not {min(unknown)[:80]!a}.")
    digits = "".join(inputs["image"].rpartition(";base64,")[2].split()).rstrip("=")
    try:
        content = base64.b64decode(digits + "=" * (-len(digits) % 4), validate=True)
    except ValueError:
        raise InputError("The image must be base64 text. URLs and paths are not read.") from None
    if len(content) > limit:
        raise Refusal(f"The picture is over the limit of {limit // 2**20} MB.", 413)
    given: dict = {"top_k": 5} | defaults | {name: value for name, value in parameters.items() if value is not None}
    return Job(content, inputs.get("question", ""), choices=given.pop("candidate_labels", None), **given)


def _shown(explanation: Explanation) -> dict[str, Any]:
    picture = explanation.picture
    heat = explanation.heatmap
    assert picture is not None and heat is not None
    levels = [
        {"name": name, "words": level.words, "picture": data_url(overlay(picture, level.heat, least=0))}
        for name, level in explanation.levels.items()
        if level.heat is not None
    ]
    evidence: dict = {"heatmap": data_url(overlay(picture, heat)), "words": explanation.word_evidence}
    evidence["is_colourless"] = is_colourless(heat)
    return {"answers": explanation.answers, "picture": data_url(picture), "levels": levels} | evidence
