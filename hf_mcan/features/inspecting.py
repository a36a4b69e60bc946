"""`inspect`: how DATA is read and what is amiss in it, without running any model."""

from collections import Counter, defaultdict
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

from ..models.answers import label_key
from ..questions.examples import Data, load_examples
from ..questions.overview import counts_of, picture_keys, what_was_read
from .joining import DataOptions, QuestionReader
from .matching import match_features

if TYPE_CHECKING:
    from datasets import Dataset

SHOWN = 10


def inspect(data: Data, **data_options: Unpack[DataOptions]) -> dict[str, Any]:
    """Return what `hf-mcan inspect --json` prints. Questions are numbered from 1, in the order of the data.

    Rows with one picture, question and set of choices are `repeated` if their answers agree, and else `conflicting`.
    """
    reader = QuestionReader(data_options)
    examples = load_examples(data, split=data_options.get("split"), **reader.reading_options())
    answers = examples["answer"][:]
    choices = examples["choices"][:] if "choices" in examples.column_names else [None] * len(answers)
    alike = defaultdict(list)
    for number, (picture, question, own) in enumerate(
        zip(picture_keys(examples), examples["question"][:], choices, strict=True), 1
    ):
        alike[picture, label_key(question), frozenset(own) if own else None].append(number)
    groups = [numbers for numbers in alike.values() if len(numbers) > 1]
    differ = [
        len({label_key(answers[number - 1]) for number in numbers if answers[number - 1]}) > 1 for numbers in groups
    ]
    return {
        "reading": what_was_read(examples),
        **counts_of(examples),
        "commonest_answers": dict(Counter(label_key(one) for one in answers if one).most_common(SHOWN)),
        "repeated": [numbers for numbers, differs in zip(groups, differ, strict=True) if not differs],
        "conflicting": [numbers for numbers, differs in zip(groups, differ, strict=True) if differs],
        "missing_pictures": _missing(examples, reader),
    }


def _missing(examples: "Dataset", reader: QuestionReader) -> list[str]:
    ids, paths = (
        examples[name][:] if getattr(examples.features.get(name), "dtype", None) == "string" else [None] * len(examples)
        for name in ("image_id", "image")
    )
    if reader.features is not None:
        return list(match_features([(*one, None) for one in zip(ids, paths, strict=True)], reader.features)[1])
    if "image" not in examples.column_names:
        return list(dict.fromkeys(map(str, ids)))
    return [path for path in dict.fromkeys(paths) if path and not Path(path).is_file()]
