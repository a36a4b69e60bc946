"""Which rows train a model, and which score it."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from ..support.errors import InputError, listing
from ..support.runtime import logger

if TYPE_CHECKING:
    from datasets import Dataset

SPELLINGS = {
    "train": ("train", "training"),
    "validation": ("validation", "valid", "val", "dev"),
    "test": ("test", "testing", "eval", "evaluation"),
}
USUAL_SPLITS = {spelling: name for name, spellings in SPELLINGS.items() for spelling in spellings}
FOR_TRAINING = ("train",)
FOR_TUNING = ("validation",)
FOR_SCORING = ("test", "validation")


def split_name(spelling: str) -> str:
    return USUAL_SPLITS.get(spelling.casefold(), spelling.casefold())


def splits_of(examples: "Dataset") -> list[str | None]:
    """A blank cell is "", and a row from a source with no such column is None."""
    cells = examples["split"][:] if "split" in examples.column_names else [None] * len(examples)
    return [cell and split_name(cell) for cell in cells]


def rows_of_split(examples: "Dataset", split: str, name: object) -> "Dataset":
    wanted = split_name(split)
    splits = splits_of(examples)
    if wanted not in splits:
        known = f"Its splits are {listing(_names(splits))}." if any(splits) else "It has no split column."
        raise InputError(f"{name} has no split {split!r}. {known}")
    return examples.select([row for row, one in enumerate(splits) if one == wanted])


def rows_for(purpose: Sequence[str], examples: "Dataset", eval_split: str | None = None) -> "Dataset":
    """The labelled rows of the first split of `purpose` that has any, and those of sources with no split column.

    Data that has one split beside `eval_split` is taken whatever its name, except that test rows are not trained on.
    """
    splits = splits_of(examples)
    is_training = purpose == FOR_TRAINING
    if not any(splits):
        return labelled(examples)
    names = [name for name in _names(splits) if name != split_name(eval_split or "")]
    flag = "--eval-split" if purpose == FOR_TUNING else "--split" if is_training else "--split or --eval-split"
    advice = f"Choose the rows with {flag}, or use them all with --column split=."
    if "" in splits:
        blank = [row for row, one in enumerate(splits, 1) if one == ""]
        raise InputError(f"The split is blank in questions {listing(blank)}. Fill it in. {advice}")
    if len(names) == 1 and not (is_training and names == ["test"]):
        purpose = names
    elif unknown := [name for name in names if name not in SPELLINGS]:
        raise InputError(f"Cannot tell whether the splits {listing(unknown)} are train, validation or test. {advice}")
    wanted = next((name for name in purpose if name in names and has_answers(examples, name)), None)
    rows = [row for row, one in enumerate(splits) if one in (wanted, None)]
    if not rows:
        raise InputError(
            f"The data has no answers for {' or '.join(purpose)}. Its splits are {listing(_names(splits))}. {advice}"
        )
    if len(rows) < len(splits):
        logger.info(f"{'Training' if is_training else 'Scoring'} on {len(rows):,} questions: the split {wanted!r}.")
    return labelled(examples.select(rows))


def has_answers(examples: "Dataset", split: str) -> bool:
    return any(one == split and answer for one, answer in zip(splits_of(examples), examples["answer"][:], strict=True))


def labelled(examples: "Dataset") -> "Dataset":
    """The examples that have answers."""
    has_answer = examples.select_columns(["answer"]).with_format("arrow")[:]["answer"].is_valid().to_numpy()
    if not has_answer.any():
        raise InputError(
            "The data has no answers. Name their column with --column answer=NAME, or give VQA's with --annotations."
        )
    if has_answer.all():
        return examples
    rows = (~has_answer).nonzero()[0] + 1
    logger.warning(f"Leaving out {len(rows):,} questions that have no answer: numbers {listing(rows)}.")
    return examples.select(has_answer.nonzero()[0])


def _names(splits: list[str | None]) -> list[str]:
    return list(filter(None, dict.fromkeys(splits)))
