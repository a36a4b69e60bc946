"""Results, on standard output."""

import json
import os
import re
from typing import Any

import typer

BASELINES = {
    "by_chance": "Picking a choice at random",
    "commonest_answer_accuracy": "Always answering {!r}",
    "question_only_accuracy": "From the question alone",
    "teacher_accuracy": "Its teacher",
    "parent_accuracy": "The model that it started from",
}


def say(text: str) -> None:
    """Print from the main process only. Control characters in users' text could command the terminal."""
    if os.environ.get("RANK", "0") == "0":
        typer.echo(re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "\N{REPLACEMENT CHARACTER}", text))


def say_json(value: object) -> None:
    say(json.dumps(value, indent=2))


def say_answers(answers: list[dict[str, Any]]) -> None:
    for one in answers:
        say(f"{one['score']:.3f}  {one['answer']}")
    if not answers:
        say("The model does not know.")


def say_question(question: str, answers: list[dict[str, Any]]) -> None:
    say(f"\n{question}")
    say_answers(answers)


def say_inspection(found: dict[str, Any]) -> None:
    from hf_mcan.support.errors import listing

    say(found["reading"])
    say("Commonest answers:")
    for answer, count in found["commonest_answers"].items():
        say(f"  {count:>7,}  {answer[:80]}")
    for kind, title in (("repeated", "Repeated questions"), ("conflicting", "Questions with conflicting answers")):
        numbers = [" = ".join(map(str, group)) for group in found[kind]]
        say(f"{title}: {len(numbers):,}" + (f" (numbers {listing(numbers)})" if numbers else ""))
    missing = found["missing_pictures"]
    say(f"Missing pictures: {len(missing):,}" + (f" ({listing(missing)})" if missing else ""))


def say_scores(scores: dict[str, Any]) -> None:
    from hf_mcan.evaluation.calibration import MIN_QUESTIONS, threshold_texts

    new = scores.get("new_pictures")
    if new:
        measure = "agreement" if new["accuracy"] is None else "accuracy"
        say(f"{measure.title()} on new pictures: {new[measure]:.2f}% on {new['questions']:,} questions")
        say("95% interval: {:.1f} to {:.1f}".format(*new["interval_95"]))
        say("The figures below count the pictures that it was trained on too.")
    low, high = scores["interval_95"]
    lines = [f"95% interval: {low:.1f} to {high:.1f}"]
    if "agreement" in scores:
        agreement = (
            f"Agreement with the teacher: {scores['agreement']:.2f}% on {scores['teacher_questions']:,} questions"
        )
        lines.insert(scores["accuracy"] is not None, agreement)
    if scores["accuracy"] is not None:
        lines.insert(
            0, f"Accuracy: {scores['accuracy']:.2f}% on {scores['questions']:,} questions, by {scores['metric']}"
        )
    say("\n".join(lines))
    baselines = {
        name.format(scores.get("commonest_answer")): scores[key] for key, name in BASELINES.items() if key in scores
    }
    if scores["accuracy"] is not None:
        baselines["This model"] = scores["accuracy"]
    say("On the same questions:")
    for name, accuracy in sorted(baselines.items(), key=lambda one: one[1]):
        say(f"  {accuracy:6.2f}%  {name}")
    known = scores.get("on_known_pictures")
    if known:
        say(f"About pictures that it was trained on: {known:,}, of which {scores['seen_in_training']:,} are repeats")
    if scores["shuffled_accuracy"] is not None:
        say(f"With the pictures shuffled: {scores['shuffled_accuracy']:.2f}%")
    say(f"The answer list covers {scores['answers_covered']:,} of the questions ({scores['answer_coverage']:.1f}%)")
    say(f"Calibration error: {scores['calibration_error']:.1f} points")
    for kind in ("answer", "question"):
        types = scores[f"by_{kind}_type"]
        if types:
            say(f"By {kind} type:")
            for name, one in types.items():
                say(f"  {one['accuracy']:6.2f}% of {one['questions']:<7,} {name}")
    if scores["questions"] >= MIN_QUESTIONS:
        say("Answering only when sure:")
        rows = scores["accuracy_at_coverage"]
        for one, threshold in zip(rows, threshold_texts(rows), strict=True):
            say(f"  {one['accuracy']:6.2f}% on the {one['coverage']:.0f}% that score at least {threshold}")
    for caution in scores.get("cautions", []):
        say(f"Warning: {caution}")
