"""The error report: one HTML page that needs no other file and runs no script."""

from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jinja2 import Template
from PIL import Image

from ..answering.explanation import Explanation
from ..answering.overlay import LEGEND, overlay
from ..answering.predictor import Predictor
from ..features.encoding import undecoded_images
from ..features.joining import Questions
from ..processing.pictures import Picture, read_picture
from ..questions.examples import SOURCE_ROW
from ..support.files import StrPath
from ..support.jpeg import data_url
from ..support.outputs import own_file
from .calibration import MIN_QUESTIONS, threshold_texts
from .summary import Outcome, Scores

if TYPE_CHECKING:
    from datasets import Dataset

MISTAKES = 24
HEATMAPS = 4
CONFUSIONS = 15
FEWEST_TO_RANK = 10  # questions of a type
THUMBNAIL = (320, 320)


def write_report(
    file: StrPath,
    scores: Scores,
    predictor: Predictor,
    questions: Questions,
    outcome: Outcome,
    examples: "Dataset",
    title: str,
) -> None:
    wrong = sorted((outcome.scores == 0).nonzero()[0].tolist(), key=lambda row: -outcome.confidence[row])
    confusions = Counter((questions[row]["answer"].casefold(), outcome.answers[row].casefold()) for row in wrong)
    images = undecoded_images(examples) if "image" in examples.column_names else None
    mistakes = []
    source_rows = examples.select_columns([SOURCE_ROW])
    for place, row in enumerate(wrong[:MISTAKES]):
        asked = questions[row]
        cell = images[questions[row]["row"]]["image"] if images else {}
        picture = _thumbnail(cell)
        name = Path((cell or {}).get("path") or "").name
        heatmap = None
        if picture and predictor.processor.encoder and place < HEATMAPS:
            regions = None if predictor.processor.needs_pictures else questions.regions[asked["image_id"]]
            heat: Any = Explanation.of(predictor, cell, asked["question"], regions, 1, asked.get("choices")).heatmap
            heatmap = data_url(overlay(picture, heat), quality=75)
        found = {"given": outcome.answers[row], "confidence": outcome.confidence[row], "heatmap": heatmap}
        where = ", ".join(filter(None, [source_rows[asked["row"]][SOURCE_ROW], name]))
        mistakes.append(asked | found | {"picture": picture and data_url(picture, quality=75), "where": where})
    template = Template(Path(__file__).with_name("report.html.jinja").read_text(encoding="utf-8"), autoescape=True)
    extras = {
        "confusions": confusions.most_common(CONFUSIONS),
        "thresholds": threshold_texts(scores["accuracy_at_coverage"]) if len(questions) >= MIN_QUESTIONS else None,
        "legend": LEGEND,
        "weakest_of": _weakest,
    }
    with own_file(file) as draft:
        draft.write_text(template.render(scores | extras, mistakes=mistakes, title=title), encoding="utf-8")


def _weakest(types: dict[str, Scores]) -> str | None:
    """The one type with the lowest accuracy, among those with enough questions to tell."""
    accuracies = {name: one["accuracy"] for name, one in types.items() if one["questions"] >= FEWEST_TO_RANK}
    ranked = sorted(accuracies, key=accuracies.__getitem__)
    return ranked[0] if len(ranked) > 1 and accuracies[ranked[0]] < accuracies[ranked[1]] else None


def _thumbnail(image: Picture | None) -> Image.Image | None:
    try:
        picture = read_picture(image)
    except ValueError:  # with --features, the image files need not exist
        return None
    picture.thumbnail(THUMBNAIL)
    return picture
