"""Which column plays which role."""

import re
from collections.abc import Collection, Iterable, Mapping
from string import ascii_lowercase
from typing import NamedTuple

from ..support.errors import InputError, check_choice, listing

POSITION_NAMES = ["correctchoiceidx", "answeridx", "answerindex", "correctindex"]
# For each role, its usual names in lower case without punctuation. The first that is present wins.
USUAL_NAMES = {
    "question_id": ["questionid", "qid", "qaid", "questionindex", "id"],
    "question": ["question", "questions", "questiontext", "query", "sent", "prompt", "text", "q"],
    "image": [
        *("image", "imagepath", "imagefile", "imagename", "imagefilename", "img", "imgpath", "imgname", "imgfile"),
        *("filename", "filepath", "file", "path", "picture", "photo", "images", "imageurl"),
    ],
    "image_id": ["imageid", "imgid", "imageindex"],
    "answers": ["answers"],
    "answer": ["answer", "multiplechoiceanswer", "answertext", "ans", "label", "target", "a"],
    "answer_scores": ["answerscores"],
    "choices": ["choices", "options", "multiplechoices"],
    "answer_type": ["answertype"],
    "question_type": ["questiontype"],
    "split": ["split"],
    "labelled_by": ["labelledby"],
    "teacher_answers": ["teacheranswers"],
    "review": [],
    "group": [],
}
# A role, and the names that it has only beside a column of another role.
BESIDE = [
    ("answer", "choices", [*POSITION_NAMES, "answerkey", "correctanswer", "correctoption", "correctchoice"]),
    ("answer_scores", "answers", ["scores"]),
    ("review", "labelled_by", ["review"]),
]
CHAT_NAMES = {"messages", "conversations", "conversation", "dialogue", "texts"}
# A vague name is not trusted beside an unused column that matches its role's pattern.
VAGUE_NAMES = {"prompt", "text", "q", "label", "target", "a"}
RIVALS = {"question": "question|^(prompt|text)$", "answer": "answer|correct|gold|truth|^(label|target|b)$"}
_ABOUT_ANOTHER = re.compile(r"(ids?|type|category|family|index|length|count|scores?|confidence|able)$")
_CHOICE_COLUMN = re.compile(r"(choice|option|opt|op)?([a-z]|(?<=[a-z])\d\d?)")


class Plan(NamedTuple):
    roles: dict[str, str]
    choice_columns: list[str]


class Columns:
    """Matches a table's column names to roles. `chosen` maps a role to the name that the user gave for it.

    An empty name gives the role to no column, and `choices` may have several names with commas between them.
    """

    def __init__(self, chosen: Mapping[str, str | int] | None) -> None:
        self.chosen = {role: str(name) for role, name in (chosen or {}).items()}
        for role in self.chosen:
            check_choice(role, USUAL_NAMES, "column role")

    @property
    def positions(self) -> list[int]:
        """The 1-based places that were given, if the question's column was given by its place."""
        if not self.chosen.get("question", "").isdecimal():
            return []
        return [int(name) for names in self.chosen.values() for name in names.split(",") if name.isdecimal()]

    def match(self, names: Iterable[str]) -> dict[str, list[str]]:
        by_key: dict[str, list[str]] = {}
        for name in names:
            by_key.setdefault(name_key(name), []).append(name)
        roles = {
            role: by_key[name_key(name)] for role, name in self.chosen.items() if name and name_key(name) in by_key
        }
        # A group is usually a column with another role too, such as the image.
        taken = {name_key(name) for role, name in self.chosen.items() if role != "group"}
        choice_columns = self._choice_columns(by_key, taken)
        taken |= set(map(name_key, choice_columns))
        if choice_columns:
            roles["choices"] = choice_columns
        for role, other, usual in [*((role, None, usual) for role, usual in USUAL_NAMES.items()), *BESIDE]:
            is_open = role not in roles | self.chosen and not (role == "answers" and "answer" in self.chosen)
            found = [key for key in usual if key in by_key and key not in taken]
            if found and is_open and (other is None or other in roles):
                roles[role] = by_key[found[0]]
        return roles

    def _choice_columns(self, by_key: dict[str, list[str]], taken: set[str]) -> list[str]:
        """A run such as A, B, C or option_1, option_2."""
        if "choices" in self.chosen:
            keys = list(map(name_key, self.chosen["choices"].split(",")))
            return [by_key[key][0] for key in keys] if len(keys) > 1 and by_key.keys() >= set(keys) else []
        for prefix in dict.fromkeys(found[1] or "" for key in by_key if (found := _CHOICE_COLUMN.fullmatch(key))):
            for marks in (ascii_lowercase, range(100), range(1, 100)) if prefix else (ascii_lowercase[:16],):
                keys = [f"{prefix}{mark}" for mark in marks]
                count = next((place for place, key in enumerate(keys) if key not in by_key or key in taken), len(keys))
                if count > 1:
                    return [by_key[key][0] for key in keys[:count]]
        return []

    def is_header(self, names: Collection[str]) -> bool:
        """A chat may hold its own picture."""
        roles = self.match(names)
        keys = set(map(name_key, names))
        is_plain = not any(set(name) & set("\t|;,") for name in names)  # or it was split at the wrong separator
        has_question = "question" in roles or keys & {"q1", "question1"}
        return bool(has_question and roles.keys() & {"image", "image_id"} or keys & CHAT_NAMES and is_plain)

    def assign(self, names: list[str], source: object) -> Plan:
        roles = self.match(names)
        for role, name in self.chosen.items():
            # Test files have no answers and need no groups.
            if name and role not in roles and role not in ("answer", "answers", "group"):
                raise InputError(f"{source} has no column {name!r}. It has {listing(names, 30)}.")
        if not ("question" in roles and roles.keys() & {"image", "image_id"}):
            role = "image" if "question" in roles else "question"
            raise InputError(f"{source} has no {role} column among {listing(names, 30)}. Pass --column {role}=NAME.")
        unused = [name for name in names if not any(name in found for found in roles.values())]
        choice_columns = roles.pop("choices") if len(set(map(name_key, roles.get("choices", [])))) > 1 else []
        for role, candidates in roles.items():
            if role not in self.chosen and name_key(candidates[0]) in VAGUE_NAMES:
                keys = {name: name_key(name) for name in unused}
                rivals = [
                    n for n, key in keys.items() if re.search(RIVALS[role], key) and not _ABOUT_ANOTHER.search(key)
                ]
                candidates = candidates + rivals
            if len(candidates) > 1 and self.chosen.get(role) not in candidates:
                raise InputError(
                    f"{source} has several {role} columns: {listing(candidates)}. Pass --column {role}=NAME."
                )
        return Plan(
            {role: one[0] if len(one) == 1 else self.chosen[role] for role, one in roles.items()}, choice_columns
        )


def name_key(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())
