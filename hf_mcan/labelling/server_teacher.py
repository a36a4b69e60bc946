"""A teacher behind any server with the OpenAI chat protocol."""

import os
import re
import threading
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from itertools import accumulate
from typing import Any

from PIL import Image

from ..support.errors import InputError, need
from ..support.jpeg import data_url
from ..support.runtime import logger
from .teacher import MOST_TOKENS, Answers, Asked, Teacher, chat_prompt, final_part, read_reply

LARGEST_SIDE = 1024
RETRIES = 6
TIMEOUT_SECONDS = 300
ABOUT_ONE_REQUEST = (400, 413, 422)
RENAMED = {"max_tokens": "max_completion_tokens"}
TOO_LONG = re.compile("context (length|size|window)|token count", re.I)  # vLLM and SGLang name no parameter
PATIENCE = 8  # questions in a row with no answer


class ServerTeacher(Teacher):
    """The client waits and tries again after a limit or a server's error, as long as `Retry-After` says."""

    at_once = 4

    def __init__(self, name: str, server: str) -> None:
        if not re.match(r"https?://", server):
            raise InputError(f"--server is an address such as http://localhost:8000/v1, not {server!r}.")
        self.openai = need("openai", "label")
        self.model = name
        self.server = server
        key = os.environ.get("OPENAI_API_KEY") or "none"
        self.client = self.openai.OpenAI(base_url=server, api_key=key, max_retries=RETRIES, timeout=TIMEOUT_SECONDS)
        self.parameters: dict[str, Any] = {"logprobs": True, "temperature": 0, "max_tokens": MOST_TOKENS}
        self.turn: Any = threading.Lock()  # one request at a time, until the server has taken the parameters
        self.failures = 0

    def answer(self, picture: Image.Image, asked: Sequence[Asked]) -> Iterator[Answers]:
        picture.thumbnail((LARGEST_SIDE, LARGEST_SIDE))
        url = data_url(picture)
        for one in asked:
            answers, reply = self._ask(url, one)
            self.failures = 0 if answers else self.failures + 1
            # A rerun starts with the rows that were refused before, so only an easy question shows who is at fault.
            if self.failures >= PATIENCE:
                if not self._ask(data_url(Image.new("RGB", (224, 224), "red")), Asked("What colour is it?", None))[0]:
                    raise InputError(f"The server {self.server} answers nothing. Its last reply: {reply}")
                self.failures = 0
            if not answers:
                logger.warning(f"No answer to {one.question[:80]!r}: {reply}")
            yield answers

    def _ask(self, url: str, asked: Asked) -> tuple[Answers, str]:
        """Any answer, and what the server said. A parameter that it refuses is renamed or dropped."""
        # The picture comes first, so that a server can reuse its work on it.
        content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": chat_prompt(asked)}]
        messages = [{"role": "user", "content": content}]
        with self.turn:
            parameters = self.parameters
            while True:
                try:
                    reply = self.client.chat.completions.create(model=self.model, messages=messages, **parameters)
                    self.parameters = parameters
                    self.turn = nullcontext()
                    return _read(reply, asked.choices)
                except self.openai.OpenAIError as error:
                    status = getattr(error, "status_code", None)
                    said = str(error)
                    name = next((name for name in parameters if name in said.lower()), None)
                    if name is None and TOO_LONG.search(said):
                        name = next((name for name in parameters if name.endswith("tokens")), None)
                    if name and status in (*ABOUT_ONE_REQUEST, 403):
                        renamed = {RENAMED[name]: parameters[name]} if name in RENAMED else {}
                        parameters = {one: value for one, value in parameters.items() if one != name} | renamed
                    elif status in ABOUT_ONE_REQUEST:
                        return {}, said[:300]
                    else:
                        raise InputError(f"The server {self.server} failed: {said[:300]}") from error


def _read(reply: Any, choices: Sequence[str] | None) -> tuple[Answers, str]:
    best = next(iter(getattr(reply, "choices", None) or []), None)
    if not best or not best.message:
        return {}, str(reply)[:300]
    text = best.message.content or ""
    text = text if isinstance(text, str) else "".join(part.get("text", "") for part in text)
    said = f"{(best.message.refusal or text)[:200]!r} (finish_reason: {best.finish_reason})"
    if best.message.refusal or not re.match("stop|eos|end", best.finish_reason or "stop", re.I):
        return {}, said
    tokens = (best.logprobs and best.logprobs.content) or []  # they include the thoughts
    start = "".join(token.token for token in tokens).rfind(final_part(text))
    ends = accumulate(len(token.token) for token in tokens)
    own = [token.logprob for token, end in zip(tokens, ends, strict=True) if end > start]
    return read_reply(text, choices, sum(own) if own else None), said
