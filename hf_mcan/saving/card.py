"""The model card that is saved with each model."""

from typing import Any

from huggingface_hub import EvalResult, ModelCardData

from ..models.configuration_vqa import VQAConfig
from ..processing.processor import MCANProcessor
from ..support.escaping import markdown, markdown_table
from .history import UNNAMED, History, is_hub_id

PLACEHOLDER_ID = "path/to/this-model"
FROZEN_KNOWLEDGE = "What it knows of the world is mostly in its frozen encoders.\n"
NO_ROWS = (
    "It stores no training question, picture, file name or vector. Like any trained weights, these can still reveal "
    "something of their data, most of all about answers that occurred only once or twice."
)
PROBE_LEAKS = (
    "Its kernel regression gives away which pictures and answers trained it. `hf-mcan publish` leaves that out."
)
BASELINES = {
    "question_only_accuracy": "From the questions alone, it is",
    "parent_accuracy": "Before fine-tuning, it was",
    "teacher_accuracy": "Its teacher scores",
}

_ASK_IMAGE = """from transformers import pipeline

vqa = pipeline("visual-question-answering", model="{name}", trust_remote_code=True)
print(vqa(image="picture.jpg", question="What is in the picture?", top_k=3))"""
_ASK_REGIONS = """import numpy as np
from transformers import pipeline

vqa = pipeline("visual-question-answering", model="{name}", trust_remote_code=True)
regions = np.load("regions.npy")  # (regions, {width}), made as the training features were
print(vqa(image=regions, question="What is in the picture?", top_k=3))"""


def model_card(
    config: VQAConfig,
    processor: MCANProcessor | None,
    history: History | None,
    name: str = PLACEHOLDER_ID,
    tags: list[str] | None = None,
) -> str:
    """It claims only what `history` supports."""
    family = type(config).__name__.removesuffix("Config")
    encoder = processor.encoder if processor else None
    words = _question_encoder(config, processor, history)
    answers = "; ".join(one[:40] for one in list(config.id2label.values())[:8])
    experts = _other_experts(config, processor)
    facts = [
        ("Architecture", family),
        ("Images", encoder.identity if encoder else f"{config.visual_feat_dim}-wide regions"),
        ("Questions", words),
        *([("Mixed with", " and ".join(experts))] if experts else []),
        ("Answers", f"{config.num_labels:,}, such as: {answers}"),
        *(_training_facts(history) if history else []),
    ]
    title = f"{family}{' in an ensemble' * bool(experts)} for visual question answering"
    word_list = ", and a list of the words of its training questions" * config.learns_words
    example = (_ASK_IMAGE if encoder else _ASK_REGIONS).format(name=name, width=config.visual_feat_dim)
    return f"""---
{_metadata(config, processor, history, title if name == PLACEHOLDER_ID else name, tags or []).to_yaml()}
---

# {title}

A co-attention classifier made with `hf_mcan`. It picks one of a list of answers, or one of a question's choices.
{FROZEN_KNOWLEDGE * (config.vocab_size is None)}

{markdown_table(("Part", "Value"), facts)}

## Use

```python
{example}
```

With `hf_mcan` installed, `import hf_mcan` takes the place of `trust_remote_code=True`.

## Scores

{_scores(history)}

## What it holds of its training data

It holds the list of answers{word_list}.
{PROBE_LEAKS if config.probe_shape else NO_ROWS}

## Limits

- It gives an answer from its list to any question about any picture, even where none is right.
- Part of its accuracy comes from the wording of questions alone, and it repeats the biases of its training data.
{_long_questions(processor)}
- It is not a medical device, and no decision about a person should rest on it.

## Licence

The code in this folder is under the Apache License 2.0. The weights' terms are for their owner to set, within those of
the training data. Each pretrained model that is named above keeps its own licence.
"""


def _question_encoder(config: VQAConfig, processor: MCANProcessor | None, history: History | None) -> str:
    if config.learns_words:
        return "word vectors"
    if config.text_encoder_config is None:
        reader = processor.question_encoder if processor else None
        if reader is None:
            return "a frozen encoder"
        return reader.identity + ", which also reads the picture" * reader.reads_pictures
    named = history.question_encoder if history else None
    return named if named and named != UNNAMED else f"a {config.text_encoder_config['model_type']} encoder"


def _other_experts(config: VQAConfig, processor: MCANProcessor | None) -> list[str]:
    """Those of a stored ensemble."""
    grounder = processor.question_encoder if processor else None
    experts = [grounder.identity if grounder else "a pretrained VQA model"] * config.has_grounder
    return experts + ["a kernel regression on its training rows"] * bool(config.probe_shape)


def _long_questions(processor: MCANProcessor | None) -> str:
    if processor is None:
        return "- It reads questions of a limited length."
    fate = "cut short, as in its paper" if processor.cuts_questions else "refused"
    return f"- A question of over {processor.max_question_length} tokens is {fate}."


def _training_facts(history: History) -> list[tuple[str, str]]:
    def data_of(run: dict[str, Any]) -> str:
        return f"{run['questions']:,} questions from {', '.join(run['data'])}" if "data" in run else "unknown data"

    starts = [("Started from", f"{one['name']}, trained on {data_of(one)}") for one in history.ancestors]
    if history.fine_tuned and not starts:
        starts = [("Started from", "another model, trained on unknown data")]
    plan = history.plan
    return [
        *starts,
        ("Training data", data_of(vars(history))),
        *(("Model-labelled", f"{count:,} answers, by {name}") for name, count in history.teachers.items()),
        ("Recipe", f"{plan['name']}, {history.stopped_after or plan['epochs']} epochs, seed {plan['seed']}"),
    ]


def _scores(history: History | None) -> str:
    if not history or not (scores := history.scores):
        return "None has been measured for this model. `hf-mcan evaluate` scores it on your data."
    is_agreement = scores["accuracy"] is None
    rows = [("All", scores["questions"], scores["agreement" if is_agreement else "accuracy"])]
    rows += [(kind, one["questions"], one["accuracy"]) for kind, one in scores["by_answer_type"].items()]
    notes = [f"Scored by {scores['metric']}.", *_standing(history, scores)]
    notes.append("The 95% interval is {} to {}.".format(*scores["interval_95"]))
    if scores["shuffled_accuracy"] is not None:
        notes.append(f"With the pictures shuffled, the score is {scores['shuffled_accuracy']}.")
    notes += [f"{words} {scores[key]}." for key, words in BASELINES.items() if key in scores]
    if "agreement" in scores and not is_agreement:
        notes.append(f"Only people's answers count. On the teacher's, the agreement is {scores['agreement']}.")
    notes += scores.get("cautions", [])
    measure = "Agreement with the teacher (%)" if is_agreement else "Accuracy (%)"
    return markdown_table(("Answer type", "Questions", measure), rows) + "\n\n" + markdown(" ".join(notes))


def _standing(history: History, scores: dict[str, Any]) -> list[str]:
    """Which questions were scored, how they stand to the training data, and whose score it is."""
    if history.weights is None:
        return [
            "The record does not say whether it is for these weights, or whether they were trained on its questions."
        ]
    notes = [f"The questions are from {', '.join(history.scored_data or history.data)}."]
    repeats = scores["seen_in_training"]
    if repeats:
        notes.append(f"Training included {repeats:,} of them, so the score does not show how it does on new data.")
    elif known := scores["on_known_pictures"]:
        notes.append(f"Training included the pictures of {known:,} of them, so it may do worse on new pictures.")
    elif known is None:
        notes.append("Whether the model that it started from was trained on them is not known.")
    else:
        notes.append("They and their pictures were set aside from training.")
    if not history.scores_own_weights:
        fits = (
            "a first fit's" if scores["folds"] == 1 else f"that of {scores['folds']} fits, each without its questions"
        )
        notes.append(f"The score is {fits}. These weights were then trained afresh, on those questions too.")
    return notes


def _metadata(
    config: VQAConfig, processor: MCANProcessor | None, history: History | None, name: str, tags: list[str]
) -> ModelCardData:
    parts = (processor.encoder, processor.question_encoder) if processor else ()
    bases = [part.name for part in parts if part and not part.is_local]
    bases += filter(is_hub_id, [history.question_encoder or ""] if history else [])
    bases += [one["name"] for one in (history.ancestors[-1:] if history else []) if is_hub_id(one["name"])]
    sources = history.data if history else []
    results = None
    if history and history.scores and history.has_headline:
        results = [
            EvalResult(
                task_type="visual-question-answering",
                dataset_type="held-out",
                dataset_name="Held-out questions",
                metric_type="accuracy",
                metric_name=history.scores["metric"],
                metric_value=history.scores["accuracy"],
            )
        ]
    return ModelCardData(
        library_name="transformers",
        pipeline_tag="visual-question-answering",
        tags=["hf_mcan", config.model_type, "co-attention", *tags],
        base_model=list(dict.fromkeys(bases)) or None,
        license="other",
        datasets=[source for source in sources if is_hub_id(source)] or None,
        model_name=name.rpartition("/")[2],
        eval_results=results,
    )
