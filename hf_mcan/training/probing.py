"""Fits a network's probe, on the vectors that its frozen encoders give."""

import copy
from dataclasses import replace
from itertools import count

import torch
from torch import Tensor

from ..answering.answerer import BATCH_SIZE, Answerer
from ..answering.collator import VQACollator
from ..features.grounding import question_states, state_key
from ..features.joining import Questions
from ..models.choices import with_own_head
from ..models.probe import Probe
from ..processing.grounder import Grounder
from ..questions.answer_list import AnswerList

MOST_QUESTIONS, MOST_ANSWERS = 8000, 2000


def can_be_probed(fit: Answerer) -> bool:
    config = fit.model.config
    return fit.text_states is not None and config.reads_whole_image and config.image_blocks_config is None


def with_probe(fit: Answerer, training: Questions, grounder: Grounder | None) -> Answerer:
    """A copy whose probe has learnt `training`, or as many of its pictures' questions as it can take."""
    numbers = dict(zip(dict.fromkeys(keys := training.columns["image_id"]), count()))
    step = -(-len(training) // MOST_QUESTIONS)
    training = training.select([row for row, key in enumerate(keys) if numbers[key] % step == 0][:MOST_QUESTIONS])
    model, vectors = with_own_head(fit.model), probe_inputs(fit, training, grounder)
    targets = AnswerList(model.config.answers[:MOST_ANSWERS]).dense_targets(training.columns["answers"])
    model.config.probe_shape = [targets.shape[1], *(one.shape[1] for one in vectors)]
    model.probe = Probe(*model.config.probe_shape)
    model.probe.fit(vectors, torch.from_numpy(targets))
    model.probe.to(model.device)
    return replace(fit, model=model)


def probe_inputs(fit: Answerer, questions: Questions, grounder: Grounder | None) -> list[Tensor]:
    (processor := copy.copy(fit.processor)).grounder = None
    collate, rows, batches = VQACollator(processor, None, questions.regions, fit.text_states), range(len(questions)), []
    with fit.evaluating():
        for start in rows[::BATCH_SIZE]:
            inputs = collate([questions[row] for row in rows[start : start + BATCH_SIZE]])
            output = fit.model.model(
                **{name: one.to(fit.model.device) for name, one in inputs.items()}, return_dict=True
            )
            batches.append((output.whole_question, output.whole_image))
    vectors = [torch.cat(parts).float().cpu() for parts in zip(*batches, strict=True)]
    if grounder and grounder.gives_state:
        states = question_states(grounder, questions)
        keys = map(state_key, questions.columns["image_id"], questions.columns["question"])
        vectors.append(torch.stack([torch.tensor(states[key]).float().mean(0) for key in keys]))
    return vectors
