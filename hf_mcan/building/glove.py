"""Word vectors from a GloVe text file."""

from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from ..support.errors import InputError, reading
from ..support.files import StrPath, opened
from ..support.runtime import logger, progress


def read_glove(file: StrPath, vocabulary: Mapping[str, int]) -> Tensor:
    """A (words, width) table. Words that the file lacks get random vectors of the same spread."""
    vectors: dict[int, Tensor] = {}
    width = 0
    with reading(file), opened(file, "rt", encoding="utf-8-sig") as lines:
        for number, line in enumerate(progress(lines, "Reading word vectors", "words"), 1):
            word, _, rest = line.rstrip().partition(" ")
            if " " not in rest and (number == 1 or not word):  # word2vec's header, or an empty line
                continue
            width = width or rest.count(" ") + 1
            # A longer line is a token with spaces in it, which no question has.
            if word in vocabulary and len(values := rest.split(" ")) <= width:
                if len(values) < width:
                    raise InputError(f"{file}, line {number}: {len(values)} numbers, where other words have {width}.")
                vectors.setdefault(vocabulary[word], torch.tensor([float(value) for value in values]))
    if not vectors:
        raise InputError(f"{file} has a vector for none of the questions' words.")
    logger.info(f"{Path(file).name} has {len(vectors):,} of the {len(vocabulary):,} words.")
    known = torch.stack(list(vectors.values()))
    table = torch.randn(len(vocabulary), width, generator=torch.Generator().manual_seed(0)) * known.std()
    table[list(vectors)] = known
    return table
