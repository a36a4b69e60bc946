"""Results, on standard output."""

import json
import os
import re
from typing import Any

import typer

MOST_QUESTIONS = 30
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
        say(f"The model does not know: {getattr(answers, 'withheld', None)}.")
    elif "unfamiliar" in answers[0]:
        say(f"The {answers[0]['unfamiliar']} is unlike the model's training data, so do not trust these scores.")


def say_cache(contents: dict[str, Any]) -> None:
    if contents["freed_bytes"]:
        say(f"Freed {contents['freed_bytes'] / 1e6:,.1f} MB")
    say(f"{contents['folder']} holds {sum(store['bytes'] for store in contents['stores']) / 1e6:,.1f} MB")
    for store in contents["stores"]:
        say(f"  {store['bytes'] / 1e6:>9,.1f} MB  {store['holds']}")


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
    say_automation(scores)
    for caution in scores.get("cautions", []):
        say(f"Warning: {caution}")


def say_automation(scores: dict[str, Any]) -> None:
    if "unfamiliar" in scores:
        say(
            "Unlike the training data: {picture:.1f}% by their picture, {question:.1f}% by their question".format(
                **scores["unfamiliar"]
            )
        )
    promised = scores.get("promised")
    if promised and promised["shortfall"]:
        say(promised["shortfall"])
    elif promised:
        right = (
            ""
            if promised["automated_accuracy"] is None
            else f", of which {promised['automated_accuracy']:.1f}% are right"
        )
        say(f"With --precision {promised['precision']}: {promised['automated']:.0f}% are answered{right}")
        say(f"That precision is promised with {promised['confidence']}% confidence, for data like the held-out data.")
    listed = scores.get("by_question") or []
    if listed:
        measure = "Agreement" if scores["accuracy"] is None else "Accuracy"
        say(f"By question:\n     Asked {measure:>9}    Floor  Automated")
    for one in listed[:MOST_QUESTIONS]:
        automated = f"{one['automated']:.0f}%" if "automated" in one else "-"
        text = " ".join(one["question"].split())[:100]
        say(f"  {one['questions']:>8,}  {one['accuracy']:7.1f}%  {one['floor']:6.1f}%  {automated:>9}  {text}")
    if len(listed) > MOST_QUESTIONS:
        say(f"  --json has {len(listed) - MOST_QUESTIONS:,} more.")
