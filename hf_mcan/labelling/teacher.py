"""What every teacher is."""

import math
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from PIL import Image

from ..models.answers import label_key
from ..questions.answers import NUMBERS

KEPT_ANSWERS = 3
MOST_TOKENS = 8192  # of a reply with its thoughts
MOST_WORDS = 12  # of an open answer
THOUGHT, THOUGHT_END = (re.compile(rf"[<◁\[]{slash}(?:think|thinking|thought)[>▷\]]", re.I) for slash in ("", "/"))
_MARKUP = re.compile(r"</?answer>|<\|\w+\|>|\*\*")
_LEAD = re.compile(r"\A.*^(?:the )?(?:final )?answer(?: is:?|:)\s", re.I | re.M | re.S)
_ARTICLE = re.compile(r"^(an?|the) (?=\w\w|\w ?-)")
_BETWEEN_LETTERS = re.compile(r"(?<=[^\W\d])( ?['’-] ?| )(?=[^\W\d])")
_REFUSAL = re.compile(
    r"^(I['’ ](m|am|can|could|do|have|will|won|apolog|need|must)|sorry|unfortunately|please |as an ai|error:)"
    r"|\b(not sure|no idea|not enough information)"
    r"|\b(can ?not|can['’]t|unable to|(no way|not possible|impossible|hard) to) (be )?"
    r"(tell|say|know|determin|answer|identif|help|assist|provid|see)",
    re.I,
)

Answers = dict[str, float | None]  # the best first, each with its score if there is one; empty if there is no answer


class Asked(NamedTuple):
    question: str
    choices: tuple[str, ...] | None


class Teacher:
    at_once = 1  # pictures

    def answer(self, picture: Image.Image, asked: Sequence[Asked]) -> Iterable[Answers]:
        """All of one picture's questions."""
        raise NotImplementedError


def best_of(scores: dict[str, float], choices: Sequence[str] | None = None) -> Answers:
    """The likeliest answers. An answer's spellings add up under the likeliest of them, unless they are `choices`."""
    spellings: dict[str, str] = {}
    totals: dict[str, float] = {}
    for answer in sorted(scores, key=lambda one: -scores[one]):
        kept = answer if choices else spellings.setdefault(_spelling_key(answer), answer)
        totals[kept] = totals.get(kept, 0) + scores[answer]
    best = sorted(totals, key=lambda one: -totals[one])[:KEPT_ANSWERS]
    return {answer: round(min(totals[answer], 1.0), 4) for answer in best}  # a sigmoid's scores may add up to more


def _spelling_key(answer: str) -> str:
    """The same for "two" and "2", "a dog" and "dog", or "t - shirt" and "tshirt".

    The VQA evaluator's own steps would also join "B+" with "B-", and "vitamin A" with "vitamin".
    """
    words = _ARTICLE.sub("", label_key(answer)).split()
    return _BETWEEN_LETTERS.sub("", " ".join(NUMBERS.get(word, word) for word in words))


def chat_prompt(asked: Asked) -> str:
    how = f"exactly one of: {'; '.join(asked.choices)}" if asked.choices else "a single word or a short phrase"
    return f"{asked.question}\nAnswer with {how}."


def final_part(reply: str) -> str:
    return THOUGHT_END.split(reply)[-1].strip()


def read_reply(reply: str, choices: Sequence[str] | None, log_probability: float | None) -> Answers:
    """The answer in a chat model's finished reply. "Red." is "red", "MRI" stays, and a thought or a refusal is none."""
    text = _LEAD.sub("", _MARKUP.sub("", final_part(reply))).strip().partition("\n")[0].strip(' *"\r').removesuffix(".")
    exact = [one for one in choices or () if label_key(one.removesuffix(".")) == label_key(text)]
    if exact:
        text = exact[0]
    elif THOUGHT.search(final_part(reply)) or _REFUSAL.search(text) or text.endswith(":"):
        text = ""
    elif choices:
        text = _choice_in(label_key(text), choices)
    elif len(text.split()) > MOST_WORDS:
        text = ""
    elif text == text.capitalize() and text[1:2].islower():
        text = text.lower()
    return {text: None if log_probability is None else round(min(math.exp(log_probability), 1), 4)} if text else {}


def _choice_in(sentence: str, choices: Sequence[str]) -> str:
    """The only choice that is named, if it is also asserted: "No, it is flat" or "It is red", but not "No view"."""
    named = [one for one in choices if re.search(rf"(?<!\w){re.escape(label_key(one))}(?!\w)", sentence)]
    form = r"(^|\b(is|are|to be|shows|it's) )(an? |the )?{}($|[,.;!]| [-–—(])"
    return named[0] if len(named) == 1 and re.search(form.format(re.escape(label_key(named[0]))), sentence) else ""
