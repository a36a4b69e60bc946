"""What the pages' servers share."""

import asyncio
import errno
import json
import re
import socket
import threading
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, Self

from .errors import InputError

LOOPBACK = ("127.0.0.1", "localhost", "::1")
PAGE_POLICY = "default-src 'self'; img-src 'self' data: blob:; script-src 'unsafe-inline'; style-src 'unsafe-inline'"
MOST_UPLOADS = 64
UPLOAD_SECONDS = 60


class Refusal(InputError):
    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


class Running:
    """An ASGI app, served by a thread. `held` is let go when it closes."""

    def __init__(self, app: Any, port: int, held: ExitStack | None = None, host: str = LOOPBACK[0]) -> None:
        import uvicorn

        with held or ExitStack() as stack:
            listener = stack.enter_context(_listener(host, port))
            self.held = stack.pop_all()
        name = f"[{host}]" if ":" in host else host
        self.local_url = f"http://{name}:{listener.getsockname()[1]}/"
        if host in LOOPBACK:
            app = guarded(app)
        self.server = uvicorn.Server(uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=5))
        self.thread = threading.Thread(target=self.server.run, args=([listener],), daemon=True)
        self.thread.start()

    def wait(self) -> Self:
        with suppress(KeyboardInterrupt):
            while self.thread.is_alive():
                time.sleep(0.5)  # a `join` that Ctrl-C interrupts takes the thread for finished
        self.close()
        return self

    def close(self) -> None:
        self.server.should_exit = True
        self.thread.join()
        self.held.close()


def _listener(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise InputError(f"Port {port} is in use. Stop what uses it, or choose another with --port.") from error
        raise InputError(f"Cannot serve on {host}, port {port}: {error.strerror}. Choose another address.") from error
    # Its connections inherit this. Without it, a reply's body waits 40 ms for its headers to be acknowledged.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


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
        origin = headers.get("origin")
        name = re.sub(r":\d+$", "", host).strip("[]")
        is_own = name in LOOPBACK and origin in (None, f"http://{host}")
        await (app if is_own else JSONResponse({"error": "This page answers only itself."}, 403))(scope, receive, send)

    return own_requests


class Uploads:
    """The bodies that are on their way. Past `MOST_UPLOADS` the oldest gives way, so stalled ones hold up nobody."""

    def __init__(self) -> None:
        self.deadlines: dict[asyncio.Timeout, None] = {}

    async def json_body(self, request: Any, limit: int) -> dict[str, Any]:
        if len(self.deadlines) >= MOST_UPLOADS:
            oldest = next(iter(self.deadlines))
            del self.deadlines[oldest]
            with suppress(RuntimeError):  # it has just expired
                oldest.reschedule(0)
        try:
            async with asyncio.timeout(UPLOAD_SECONDS) as deadline:
                self.deadlines[deadline] = None
                return await json_body(request, limit)
        except TimeoutError:
            limits = f"{UPLOAD_SECONDS} s, or was the oldest of {MOST_UPLOADS} at once"
            raise Refusal(f"The upload took over {limits}.", 408) from None
        finally:
            self.deadlines.pop(deadline, None)


async def json_body(request: Any, limit: int) -> dict[str, Any]:
    """Refuses a body over `limit` bytes from its header, or as soon as that much has come."""
    from starlette.requests import ClientDisconnect

    refusal = Refusal(f"The request is over the limit of {limit / 2**20:.1f} MB.", 413)
    body = bytearray()
    if int(request.headers.get("content-length") or 0) > limit:
        raise refusal
    try:
        async for chunk in request.stream():
            body += chunk
            if len(body) > limit:
                raise refusal
    except ClientDisconnect:
        raise InputError("The caller hung up.") from None
    with suppress(ValueError, RecursionError):
        content = json.loads(body)
        if isinstance(content, dict):
            return content
    raise InputError("The request must be a JSON object.")
