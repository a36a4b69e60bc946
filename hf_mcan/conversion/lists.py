"""The word and answer lists, which the authors' checkpoints leave out."""

from pathlib import Path

from transformers import PreTrainedTokenizerBase

from ..processing.tokenizer import PAD, UNKNOWN, build_tokenizer
from ..support.errors import InputError, reading
from ..support.files import read_json

VQA_ANSWERS = 3129
VQA_ANCHORS = {0: "net", 1: "pitcher", 2: "orange", 3: "yes", 9: "no", 17: "2", 82: "0", 125: ""}
SPLIT_ORDER = ("train", "val", "test")
NEEDED_FILES = "For VQA v2, give train2014, val2014, test2015 (not test-dev) and VG_questions.json, in that order."


def read_answers(file: Path, check_order: bool) -> list[str]:
    """From `answer_dict.json`, GQA's `dicts.json`, a mapping from answer to index, or a plain list."""
    with reading(file):
        content = read_json(file)
        if all(isinstance(answer, str) for answer in content) and isinstance(content, list):
            answers = content
        else:
            indices = content if isinstance(content, dict) else content[0]
            answers = sorted(indices, key=indices.__getitem__)
            if [indices[answer] for answer in answers] != list(range(len(answers))):
                raise InputError(f"{file} does not number its answers 0 to {len(answers) - 1}.")
            if isinstance(content, list) and content[1] != {str(index): one for index, one in enumerate(answers)}:
                raise InputError(f"The two mappings in {file} disagree.")
    if check_order and len(answers) == VQA_ANSWERS:
        for index, expected in VQA_ANCHORS.items():
            if answers[index] != expected:
                raise InputError(
                    f"Answer {index} of {file} is {answers[index]!r}, and in the authors' answer_dict.json it is "
                    f"{expected!r}. In another order, the model would load and answer wrongly. If it really was "
                    "trained with this list, pass --trust-answer-order."
                )
    return answers


def read_words(files: list[Path], answers: Path, is_openvqa: bool) -> tuple[PreTrainedTokenizerBase, int | None]:
    """The tokenizer and, for GQA and CLEVR, which do not cut at 14 words, the longest question."""
    content = read_json(answers)
    if len(content) == 4 and isinstance(content, list) and isinstance(content[2], dict):
        words = sorted(content[2], key=content[2].__getitem__)
        return build_tokenizer([], [PAD, UNKNOWN, *words[2:]], authors_rule=True), content[3]
    if not files:
        raise InputError(f"The word list comes from the question files, and none was given. {NEEDED_FILES}")
    questions = []
    splits = []
    is_clevr = False
    for file in files:
        with reading(file):
            content = read_json(file)
            questions += [record["question"] for record in content["questions"]]
            splits += [
                rank for rank, name in enumerate(SPLIT_ORDER) if content.get("data_subtype", "").startswith(name)
            ]
            is_clevr = "image_index" in content["questions"][0]
    if splits != sorted(splits):
        raise InputError(f"The question files are out of order, which would give the words wrong ids. {NEEDED_FILES}")
    tokenizer = build_tokenizer(questions, [PAD, UNKNOWN, "[CLS]"][: 2 + is_openvqa], authors_rule=True)
    return tokenizer, max(map(len, tokenizer(questions).input_ids)) if is_clevr else None
