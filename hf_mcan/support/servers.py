"""What the pages' servers share."""

import json
import socket
import threading
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, Self
from urllib.parse import urlsplit

from .errors import InputError, need

PAGE_POLICY = "default-src 'self'; img-src 'self' data: blob:; script-src 'unsafe-inline'; style-src 'unsafe-inline'"


class TooLarge(InputError):
    pass


class Running:
    """An ASGI app, served by a thread. `held` is let go when it closes."""

    def __init__(self, app: Any, host: str, port: int, held: ExitStack) -> None:
        uvicorn = need("uvicorn", "serve")
        with held:
            listener = held.enter_context(socket.create_server((host, port)))
            self.held = held.pop_all()
        self.local_url = f"http://{host}:{listener.getsockname()[1]}/"
        self.server = uvicorn.Server(uvicorn.Config(app, log_level="warning"))
        self.thread = threading.Thread(target=self.server.run, args=([listener],), daemon=True)
        self.thread.start()

    def wait(self) -> Self:
        with suppress(KeyboardInterrupt):
            self.thread.join()
        self.close()
        return self

    def close(self) -> None:
        self.server.should_exit = True
        self.thread.join()
        self.held.close()


def html_page(file: Path) -> Any:
    response = need("fastapi.responses", "serve").HTMLResponse
    return response(file.read_text(encoding="utf-8"), headers={"Content-Security-Policy": PAGE_POLICY})


def is_own_request(request: Any) -> bool:
    """Not from another site's page in the same browser, whatever its name resolves to."""
    host, origin = request.headers.get("host", ""), request.headers.get("origin")
    return urlsplit(f"//{host}").hostname in ("127.0.0.1", "localhost") and origin in (None, f"http://{host}")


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
