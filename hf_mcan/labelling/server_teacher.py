"""A teacher behind any server with the OpenAI chat protocol."""

import math
import os
import re
from collections.abc import Iterator, Sequence
from typing import Any

from PIL import Image

from ..models.labels import label_key
from ..support.errors import InputError, need
from ..support.jpeg import data_url
from ..support.runtime import logger
from .teacher import Answers, Asked, Teacher, as_label, chat_prompt

LARGEST_SIDE = 1024
RETRIES, TIMEOUT_SECONDS, MOST_TOKENS = 6, 300, 32
ABOUT_ONE_REQUEST = (400, 413, 422)


class ServerTeacher(Teacher):
    """The client waits and tries again after a limit or a server's error, as long as `Retry-After` says."""

    at_once = 4

    def __init__(self, name: str, server: str) -> None:
        if not re.match(r"https?://", server):
            raise InputError(f"--server is an address such as http://localhost:8000/v1, not {server!r}.")
        self.openai, self.model, self.server = need("openai", "label"), name, server
        key = os.environ.get("OPENAI_API_KEY") or "none"
        self.client = self.openai.OpenAI(base_url=server, api_key=key, max_retries=RETRIES, timeout=TIMEOUT_SECONDS)
        self.gives_scores = True

    def answer(self, picture: Image.Image, asked: Sequence[Asked]) -> Iterator[Answers]:
        picture.thumbnail((LARGEST_SIDE, LARGEST_SIDE))
        url = data_url(picture)
        for one in asked:
            try:
                yield _read_reply(self._reply(url, one), one.choices)
            except self.openai.OpenAIError as error:
                if getattr(error, "status_code", None) not in ABOUT_ONE_REQUEST:
                    raise InputError(f"The server {self.server} failed: {str(error)[:300]}") from error
                logger.warning(f"The server refused {one.question[:80]!r}: {str(error)[:200]}")
                yield {}

    def _reply(self, url: str, asked: Asked) -> Any:
        # The picture comes first, so that a server can reuse its work on it.
        content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": chat_prompt(asked)}]
        request = {
            "model": self.model,
            "messages": [{"role": "user", "content": content}],
            "temperature": 0,
            "max_tokens": MOST_TOKENS,
        }
        if self.gives_scores:
            try:
                return self.client.chat.completions.create(**request, logprobs=True)
            except self.openai.BadRequestError as error:
                if "logprobs" not in str(error).lower():
                    raise
                self.gives_scores = False
        return self.client.chat.completions.create(**request)


def _read_reply(reply: Any, choices: Sequence[str] | None) -> Answers:
    if not (best := next(iter(getattr(reply, "choices", None) or []), None)):
        return {}
    text = as_label(best.message.content or "")
    if choices:
        exact = [one for one in choices if label_key(one.removesuffix(".")) == label_key(text)]
        named = exact or [
            one for one in choices if re.search(rf"(?<!\w){re.escape(label_key(one))}(?!\w)", label_key(text))
        ]
        text = named[0] if len(named) == 1 else ""
    tokens = best.logprobs and best.logprobs.content
    score = round(min(math.exp(sum(token.logprob for token in tokens)), 1), 4) if tokens else None
    return {text: score} if text else {}
