"""Fits a network's probe, on the vectors that its frozen encoders give."""

import math
from dataclasses import replace
from itertools import count

import numpy as np
import torch
from torch import Tensor

from ..answering.answerer import Answerer
from ..answering.collator import token_key
from ..features.joining import Questions
from ..features.question_states import question_states, state_key
from ..models.choices import with_own_head
from ..models.probe import Probe
from ..processing.grounder import Grounder
from ..questions.answer_list import AnswerList

MOST_QUESTIONS, MOST_ANSWERS = 8000, 2000
# The random features' noise adds up over the questions: with 1,024 frequencies, 5,000 questions lose over a point.
FEWEST_FREQUENCIES, MOST_FREQUENCIES = 1024, 4096
FLOOR = 0.03  # below this score, the differences are noise


def can_be_probed(fit: Answerer, training: Questions) -> bool:
    """Both encoders must be frozen, and one region that the model reads must be the whole picture."""
    if fit.text_states is None or fit.model.config.blind or fit.model.config.image_blocks_config:
        return False
    whole = training.first_regions().whole
    return whole is not None and whole < (fit.processor.max_regions or math.inf)


def with_probe(fit: Answerer, training: Questions, grounder: Grounder | None) -> Answerer:
    """A copy whose probe has learnt `training`, or as many of its pictures' questions as it can take."""
    numbers = dict(zip(dict.fromkeys(keys := training.columns["image_id"]), count()))
    step = -(-len(training) // MOST_QUESTIONS)
    training = training.select([row for row, key in enumerate(keys) if numbers[key] % step == 0][:MOST_QUESTIONS])
    model, vectors = with_own_head(fit.model), probe_inputs(fit, training, grounder)
    targets = AnswerList(model.config.answers[:MOST_ANSWERS]).dense_targets(training.columns["answers"])
    model.config.probe_shape = [targets.shape[1], *(one.shape[1] for one in vectors)]
    model.config.probe_frequencies = min(max(2 * len(training), FEWEST_FREQUENCIES), MOST_FREQUENCIES)
    model.config.probe_floor = FLOOR
    model.probe = Probe(model.config)
    model.probe.fit(vectors, torch.from_numpy(targets))
    model.probe.to(model.device)
    return replace(fit, model=model)


def probe_inputs(fit: Answerer, questions: Questions, grounder: Grounder | None) -> list[Tensor]:
    """What the model will give its probe, from the caches."""
    words, processor = fit.text_states or {}, fit.processor
    tokens = (one or [processor.tokenizer.pad_token_id] for one in processor.token_ids(questions.columns["question"]))
    images = map(questions.regions.__getitem__, questions.columns["image_id"])
    parts = [(words[token_key(one)] for one in tokens), (one.features[None, one.whole] for one in images)]
    if grounder and grounder.gives_state:
        states = question_states(grounder, questions.asked, questions.sources)
        parts.append(states[state_key(*one)] for one in questions.asked)
    return [torch.from_numpy(np.stack([rows.mean(0, dtype=np.float32) for rows in part])) for part in parts]
