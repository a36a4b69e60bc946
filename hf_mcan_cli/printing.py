"""Results, on standard output."""

import json
import os
import re
from typing import Any

import typer


def say(text: str) -> None:
    """Print from the main process only. Control characters in users' text could command the terminal."""
    if os.environ.get("RANK", "0") == "0":
        typer.echo(re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "\N{REPLACEMENT CHARACTER}", text))


def say_json(value: Any) -> None:
    say(json.dumps(value, indent=2))


def say_answers(answers: list[dict[str, Any]]) -> None:
    for one in answers:
        say(f"{one['score']:.3f}  {one['answer']}")


def say_scores(scores: dict[str, Any]) -> None:
    """A finished run of an earlier release, which `--resume` shows again, lacks some of the keys."""
    from hf_mcan.evaluation.calibration import MIN_QUESTIONS

    low, high = scores["interval_95"]
    say(f"Accuracy: {scores['accuracy']:.2f}% on {scores['questions']:,} questions, by {scores['metric']}")
    say(f"95% interval: {low:.1f} to {high:.1f}")
    if "commonest_answer" in scores:
        say(f"Always answering {scores['commonest_answer']!r}: {scores['commonest_answer_accuracy']:.2f}%")
    if "question_only_accuracy" in scores:
        say(f"From the question alone: {scores['question_only_accuracy']:.2f}%")
    if known := scores.get("on_known_pictures"):
        say(f"About pictures that it was trained on: {known:,}, of which {scores['seen_in_training']:,} are repeats")
    if scores["shuffled_accuracy"] is not None:
        say(f"With the pictures shuffled: {scores['shuffled_accuracy']:.2f}%")
    say(f"The answer list covers {scores['answers_covered']:,} of the questions ({scores['answer_coverage']:.1f}%)")
    fitted = ", on the questions that it was calibrated on" * scores.get("calibrated", False)
    say(f"Calibration error: {scores['calibration_error']:.1f} points{fitted}")
    for kind in ("answer", "question"):
        if types := scores[f"by_{kind}_type"]:
            say(f"By {kind} type:")
            for name, one in types.items():
                say(f"  {one['accuracy']:6.2f}% of {one['questions']:<7,} {name}")
    if scores["questions"] >= MIN_QUESTIONS:
        say("Answering only when sure:")
        for one in scores["accuracy_at_coverage"]:
            say(f"  {one['accuracy']:6.2f}% on the {one['coverage']:.0f}% that score at least {one['threshold']:.6g}")
    for caution in scores.get("cautions", []):
        say(f"Warning: {caution}")
