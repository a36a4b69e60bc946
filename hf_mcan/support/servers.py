"""What the pages' servers share."""

import json
import re
import socket
import threading
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, Self

from .errors import InputError

LOOPBACK = ("127.0.0.1", "localhost", "::1")
PAGE_POLICY = "default-src 'self'; img-src 'self' data: blob:; script-src 'unsafe-inline'; style-src 'unsafe-inline'"


class TooLarge(InputError):
    pass


class Running:
    """An ASGI app, served to this machine alone by a thread. `held` is let go when it closes."""

    def __init__(self, app: Any, port: int, held: ExitStack) -> None:
        import uvicorn

        with held:
            listener = held.enter_context(socket.create_server((LOOPBACK[0], port)))
            self.held = held.pop_all()
        self.local_url = f"http://{LOOPBACK[0]}:{listener.getsockname()[1]}/"
        self.server = uvicorn.Server(uvicorn.Config(guarded(app), log_level="warning", timeout_graceful_shutdown=5))
        self.thread = threading.Thread(target=self.server.run, args=([listener],), daemon=True)
        self.thread.start()

    def wait(self) -> Self:
        with suppress(KeyboardInterrupt):
            while self.thread.is_alive():
                self.thread.join(0.5)  # on Windows, Ctrl-C cannot end a wait that has no limit
        self.close()
        return self

    def close(self) -> None:
        self.server.should_exit = True
        self.thread.join()
        self.held.close()


def html_page(file: Path) -> Any:
    from fastapi.responses import HTMLResponse

    return HTMLResponse(file.read_text(encoding="utf-8"), headers={"Content-Security-Policy": PAGE_POLICY})


def guarded(app: Any) -> Any:
    """For an app on loopback. Refuses another site's page in the same browser, whatever its name resolves to."""
    from fastapi.datastructures import Headers
    from fastapi.responses import JSONResponse

    async def own_requests(scope: dict, receive: Any, send: Any) -> None:
        headers = Headers(raw=scope.get("headers", []))
        host = headers.get("host", LOOPBACK[0])
        is_own = re.sub(r":\d+$", "", host).strip("[]") in LOOPBACK and headers.get("origin") in (
            None,
            f"http://{host}",
        )
        await (app if is_own else JSONResponse({"error": "This page answers only itself."}, 403))(scope, receive, send)

    return own_requests


async def json_body(request: Any, limit: int) -> dict[str, Any]:
    """Refuses a body over `limit` bytes from its header, or as soon as that much has come."""
    refusal, body = TooLarge(f"The request is over the limit of {limit:,} bytes."), bytearray()
    if int(request.headers.get("content-length") or 0) > limit:
        raise refusal
    async for chunk in request.stream():
        body += chunk
        if len(body) > limit:
            raise refusal
    with suppress(ValueError, RecursionError):
        if isinstance(content := json.loads(body), dict):
            return content
    raise InputError("The request must be a JSON object.")
