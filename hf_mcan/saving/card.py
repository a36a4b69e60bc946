"""The model card that is saved with each model."""

import re
from typing import Any

from huggingface_hub import EvalResult, ModelCardData

from ..processing.processor import MCANProcessor
from ..support.escaping import markdown, markdown_table

PLACEHOLDER_ID = "path/to/this-model"
_HUB_ID = re.compile(r"[\w.-]+/[\w.-]+")

_ASK_IMAGE = """from transformers import pipeline

vqa = pipeline("visual-question-answering", model="{name}", trust_remote_code=True)
print(vqa(image="picture.jpg", question={question}, top_k=3))"""
_ASK_REGIONS = """import numpy as np
from transformers import pipeline

vqa = pipeline("visual-question-answering", model="{name}", trust_remote_code=True)
regions = np.load("regions.npy")  # (regions, {width}), made as the training features were
print(vqa(image=regions, question={question}, top_k=3))"""


def model_card(
    config: Any,
    processor: MCANProcessor | None,
    record: dict[str, Any] | None,
    name: str = PLACEHOLDER_ID,
    tags: list[str] | None = None,
) -> str:
    """`record` is the model's `training.json`, if it has one."""
    family = type(config).__name__.removesuffix("Config")
    encoder = processor.encoder if processor else None
    text_encoder = record["plan"]["text_encoder"] if record else "none"
    facts = [
        ("Architecture", family),
        ("Images", encoder.identity if encoder else f"{config.visual_feat_dim}-wide regions"),
        (
            "Questions",
            "word vectors" if not config.text_encoder_config else text_encoder.replace("none", "a text encoder"),
        ),
        (
            "Answers",
            f"{config.num_labels:,}, such as: {'; '.join(one[:40] for one in list(config.id2label.values())[:8])}",
        ),
    ]
    if record:
        plan = record["plan"]
        facts.append(("Training data", f"{record['questions']:,} questions from {', '.join(record['data'])}"))
        facts.append(("Recipe", f"{plan['name']}, {plan['epochs']} epochs, seed {plan['seed']}"))
    question = repr(record["example_question"] if record else "What is in the picture?").replace("`", r"\x60")
    example = (_ASK_IMAGE if encoder else _ASK_REGIONS).format(
        name=name, question=question, width=config.visual_feat_dim
    )
    return f"""---
{_metadata(config, encoder, record, name, tags or []).to_yaml()}
---

# {family} for visual question answering

A co-attention classifier made with `hf_mcan`. It picks one of a fixed list of answers.

{markdown_table(("Part", "Value"), facts)}

## Use

```python
{example}
```

With `hf_mcan` installed, `import hf_mcan` takes the place of `trust_remote_code=True`.

## Scores

{_scores(record)}

## Limits

- It gives an answer from its list to any question about any picture, even where none is right.
- Part of its accuracy comes from the wording of questions alone, and it repeats the biases of its training data.
- Long questions are cut short{f", after {processor.max_question_length} tokens" if processor else ""}.
- It is not a medical device, and no decision about a person should rest on it.
"""


def _scores(record: dict[str, Any] | None) -> str:
    if not record or not (scores := record["scores"]):
        return "None has been measured for this model. `hf-mcan evaluate` scores it on your data."
    rows = [("All", scores["questions"], scores["accuracy"])]
    rows += [(kind, one["questions"], one["accuracy"]) for kind, one in scores["by_answer_type"].items()]
    notes = [f"Scored by {markdown(scores['metric'])} on questions that were set aside from training."]
    notes.append("The 95% interval is {} to {}.".format(*scores["interval_95"]))
    if scores["shuffled_accuracy"] is not None:
        notes.append(f"With the pictures shuffled, the accuracy is {scores['shuffled_accuracy']}.")
    if record["refitted"]:
        notes.append("These weights were then trained afresh on all the data, those questions included.")
    return markdown_table(("Answer type", "Questions", "Accuracy (%)"), rows) + "\n\n" + " ".join(notes)


def _metadata(config: Any, encoder: Any, record: dict[str, Any] | None, name: str, tags: list[str]) -> ModelCardData:
    encoders = [encoder.name] if encoder and not encoder.is_local else []
    sources = record["data"] if record else []
    results = None
    if record and (scores := record["scores"]):
        results = [
            EvalResult(
                task_type="visual-question-answering",
                dataset_type="held-out",
                dataset_name="Held-out questions",
                metric_type="accuracy",
                metric_name=scores["metric"],
                metric_value=scores["accuracy"],
            )
        ]
    return ModelCardData(
        library_name="transformers",
        pipeline_tag="visual-question-answering",
        tags=["hf_mcan", config.model_type, "co-attention", *tags],
        base_model=encoders or None,
        datasets=[source for source in sources if _HUB_ID.fullmatch(source)] or None,
        model_name=name.rpartition("/")[2],
        eval_results=results,
    )
