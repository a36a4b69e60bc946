"""The error report: one HTML page that needs no other file and runs no script."""

from collections import Counter
from pathlib import Path
from typing import Any

from jinja2 import Template

from ..features.encoding import undecoded_images
from ..features.joining import Questions
from ..processing.pictures import read_picture
from ..support.files import StrPath
from ..support.jpeg import data_url
from ..support.outputs import own_file
from .calibration import threshold_texts
from .summary import Outcome

MISTAKES, CONFUSIONS = 24, 15
THUMBNAIL = (320, 320)


def write_report(
    file: StrPath, scores: dict[str, Any], questions: Questions, outcome: Outcome, examples: Any, title: str
) -> None:
    wrong = sorted((outcome.scores == 0).nonzero()[0].tolist(), key=lambda row: -outcome.confidence[row])
    confusions = Counter((questions[row]["answer"].casefold(), outcome.answers[row].casefold()) for row in wrong)
    images = undecoded_images(examples) if "image" in examples.column_names else None
    mistakes = [
        questions[row]
        | {
            "given": outcome.answers[row],
            "confidence": outcome.confidence[row],
            "picture": images and _thumbnail(images[questions[row]["row"]]["image"]),
        }
        for row in wrong[:MISTAKES]
    ]
    template = Template(Path(__file__).with_name("report.html.jinja").read_text(encoding="utf-8"), autoescape=True)
    extras = {
        "confusions": confusions.most_common(CONFUSIONS),
        "thresholds": threshold_texts(scores["accuracy_at_coverage"]),
    }
    with own_file(file) as draft:
        draft.write_text(template.render(scores | extras, mistakes=mistakes, title=title), encoding="utf-8")


def _thumbnail(image: Any) -> str | None:
    try:
        picture = read_picture(image)
    except ValueError:  # with --features, the image files need not exist
        return None
    picture.thumbnail(THUMBNAIL)
    return data_url(picture, quality=75)
