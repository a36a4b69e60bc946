"""`review`: a page on which a person accepts or corrects a table's answers. The table holds all of its progress."""

import shutil
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

from ..support.errors import USER_ERRORS, InputError
from ..support.files import Paths, StrPath, as_paths, whole_file
from ..support.outputs import check_writable
from ..support.runtime import logger
from ..support.servers import Running, html_page, json_body
from .review_steps import Review, Stale
from .table import Table, held

if TYPE_CHECKING:
    from fastapi import FastAPI


def review(
    table: StrPath,
    *,
    images: Paths = None,
    columns: Mapping[str, str] | None = None,
    encoding: str | None = None,
    port: int = 7861,
    block: bool = True,
) -> Running:
    """Serve the page on this machine alone. Each answer is written to its cell of `table` at once.

    The table as it was is first copied to NAME.before-review.EXT. With `block=False`, returns the running server.
    """
    file = Path(table)
    if not file.is_file():
        raise InputError(f"{file} does not exist.")
    check_writable(file)
    with ExitStack() as stack:
        stack.enter_context(held(file))
        work = Review(Table(file, as_paths(images), columns, encoding))
        backup = file.with_suffix(f".before-review{file.suffix}")
        if not backup.exists():
            with whole_file(backup, like=file) as draft:
                shutil.copyfile(file, draft)
        waiting = len(work.waiting())
        server = Running(_app(work), port, stack.pop_all())
    logger.info(f"{waiting:,} answers to review at {server.local_url}")
    return server.wait() if block else server


def _app(work: Review) -> "FastAPI":
    from fastapi import FastAPI, Request, Response
    from fastapi.concurrency import run_in_threadpool
    from fastapi.responses import JSONResponse

    async def refusal(_: Request, error: Exception) -> Response:
        return JSONResponse({"error": str(error)}, 409 if isinstance(error, Stale) else 400)

    async def step(request: Request) -> Response:
        return JSONResponse(await run_in_threadpool(work.step, await json_body(request, 1_000_000)))

    app = FastAPI(openapi_url=None, exception_handlers=dict.fromkeys(USER_ERRORS, refusal))
    app.get("/")(lambda: html_page(Path(__file__).with_name("review.html")))
    app.get("/picture/{id}")(lambda id: Response(work.picture(id), media_type="image/jpeg"))
    app.post("/step")(step)
    return app
