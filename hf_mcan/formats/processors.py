"""The stored settings of processors and of their encoders."""

from collections.abc import Callable

from ..processing.grounder import PREFIXES_OF_CHOICES, Grounder
from ..processing.tuned_encoder import TunedEncoder

AUTHORS_LENGTHS = (14, 26)  # at which the papers cut questions
GROUNDER_OF_FORMAT_1 = {"whole_answers": False, "prefixes": PREFIXES_OF_CHOICES}


def upgraded_processor(stored: dict, read_config: Callable[[], dict]) -> dict:
    """Before format 6, the settings had no version. `read_config` gives the model's config from beside them."""
    if "format_version" in stored:
        return stored
    settings: dict = {"cuts_questions": stored["max_question_length"] in AUTHORS_LENGTHS} | stored
    settings["encoder"] = upgraded_encoder(stored["encoder"])
    grounder = settings.pop("grounder", None)
    if grounder:
        settings["question_encoder"] = GROUNDER_OF_FORMAT_1 | _without_grid(grounder) | {"kind": Grounder.kind}
    if grounder and not settings.get("answers"):  # format 1 had them in the model's config alone
        names = read_config()["id2label"]
        settings["answers"] = [names[str(index)] for index in range(len(names))]
    return settings


def upgraded_encoder(stored: dict | None) -> dict | None:
    """An image encoder's settings, from a processor or from a feature store's header."""
    if stored is None or "kind" in stored:
        return stored
    settings = {name: value for name, value in stored.items() if name != "is_listed"}
    if settings.get("tuned_blocks"):
        return settings | {"kind": TunedEncoder.kind}
    settings.pop("tuned_blocks", None)
    return settings


def _without_grid(stored: dict) -> dict:
    return {name: value for name, value in stored.items() if name not in ("grid", "tuned_blocks", "is_listed")}
