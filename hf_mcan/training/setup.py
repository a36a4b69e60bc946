"""The steps before any training: read, resolve, encode, split and build."""

from dataclasses import dataclass, replace

import numpy as np
import torch

from ..answering.predictor import check_fit
from ..answering.text_states import frozen_text_states
from ..building.from_parent import grown_model
from ..building.from_random_weights import new_model
from ..building.independence import check_examples_are_independent
from ..building.model_init import ModelInit
from ..features.answer_vectors import cached_vectors
from ..features.joining import Fold, QuestionReader, Questions
from ..models.answer_head import VQAForAnswering
from ..models.answers import Offer
from ..planning.encoders import DataSummary, choose_preset, pretrained_start
from ..planning.parent import Parent
from ..planning.recipes import PRESETS
from ..planning.resolver import Plan, question_only_plan, resolve
from ..planning.settings import Options, ValidationSettings, data_options, hub_options
from ..processing.processor import MCANProcessor
from ..questions.examples import Data
from ..saving.fingerprints import Fingerprints
from ..support.devices import AUTO, Device, choose_device, training_precision
from ..support.runtime import logger
from .holdout import hold_out, without_overruled


@dataclass(frozen=True)
class Setup:
    """A run's plan, and its data, encoded and split."""

    options: Options
    plan: Plan
    device: torch.device
    parent: Parent | None
    reader: QuestionReader
    sources: Data  # what the data was read from
    questions: Questions
    folds: list[Fold]
    is_baseline: bool = False

    @property
    def seed(self) -> int:
        return self.options.get("seed", 0)

    def question_only(self, epochs: int | None = None) -> "Setup":
        """The same run for a baseline that never sees the pictures."""
        data = DataSummary(self.questions.columns["question"], len(set(self.questions.columns["image_id"])))
        parent = None if self.plan.question_encoder else self.parent
        return replace(self, plan=question_only_plan(self.plan, data, epochs), parent=parent, is_baseline=True)


def set_up(data: Data, eval: Data | None, options: Options, device: Device = AUTO, saved: dict | None = None) -> Setup:
    """`saved` is the plan of an unfinished run."""
    device = choose_device(device)
    saved = saved or {}
    group_by = options.get("group_by")

    # Read.
    parent = Parent.load(options.get("from_model"), **hub_options(options))
    reader = QuestionReader(data_options(options), parent.model.config.visual_feat_dim if parent else None)
    examples, scored, sources = reader.training_examples(data, eval, options.get("eval_split"), group_by)

    # Resolve.
    summary = DataSummary.of(examples, reader.features)
    preset = choose_preset(options, summary, saved)
    parent = parent or Parent.load(pretrained_start(options, PRESETS[preset]), **hub_options(options))
    plan = resolve(options, summary, preset, parent, saved, device)

    # Encode.
    questions = without_overruled(reader.join(examples, plan.encoder, plan.question_encoder))
    _warn_of_cut_grids(questions, plan.model.max_regions)
    Fingerprints().adding(questions)  # first, so that the folds inherit the hashes

    # Split.
    if scored is None:
        folds = split(questions, plan.validation, group_by, parent)
    else:
        folds = [Fold(questions, reader.join(scored, plan.encoder, plan.question_encoder))]
    return Setup(options, plan, device, parent, reader, sources, questions, folds)


def _warn_of_cut_grids(questions: Questions, max_regions: int | None) -> None:
    if max_regions is None:
        return
    first = questions.first_regions()
    if first.grid and max_regions < len(first.features):
        logger.warning(f"max_regions={max_regions} leaves out the bottom of each grid of {len(first.features)}.")


def split(
    questions: Questions, settings: ValidationSettings, group_by: str | None, parent: Parent | None
) -> list[Fold]:
    """A picture that the parent was trained on is never held out, and nor is any other of its group."""
    most_folds = settings.folds if settings.final_fit else 1
    has_trained = parent is not None and len(parent.fingerprints.hashes)
    is_known = parent.fingerprints.knows_pictures(questions) if parent and has_trained else np.zeros(0, bool)
    if not is_known.any():
        return hold_out(questions, settings.holdout, group_by, most_folds)
    groups = np.array(questions.groups())
    new = questions.select(np.flatnonzero(~np.isin(groups, groups[is_known])).tolist())
    folds = []
    for _, validation in hold_out(new, settings.holdout, group_by, most_folds) if new else []:
        if validation:
            is_held = np.isin(questions.columns["row"], validation.columns["row"])
            folds.append(Fold(questions.select(np.flatnonzero(~is_held).tolist()), validation))
    return folds or [Fold(questions, None)]


def build(setup: Setup, questions: Questions) -> ModelInit:
    """Models with the words and answers of `questions`, checked against the data."""
    if setup.parent:
        model_init = grown_model(setup.parent, setup.plan, questions)
    else:
        model_init = new_model(setup.plan, questions, setup.options)
    processor = model_init.processor
    training, validation = setup.folds[0]
    parts = [setup.questions]
    if validation and training is setup.questions:
        parts.append(validation)

    model = model_init.start(Fold(training, None), setup.seed, setup.device).model
    check_examples_are_independent(model)
    for part in parts:
        check_fit(model, processor, part)
    Offer(model, processor, parts[-1].choices, cached_vectors(processor))  # it refuses choices that it cannot read
    if not setup.is_baseline:
        _describe(setup, model, processor)
    texts = [text for part in parts for text in part.columns["question"]]
    return replace(model_init, text_states=frozen_text_states(model, processor, texts))


def _describe(setup: Setup, model: VQAForAnswering, processor: MCANProcessor) -> None:
    plan = setup.plan
    training, validation = setup.folds[0]
    parameters = model.num_parameters(only_trainable=True)
    start = f", from {setup.parent.lineage[-1]['name']}" if setup.parent else ""
    folds = f", in each of {len(setup.folds)} folds" if len(setup.folds) > 1 else ""
    logger.info(
        f"Recipe {plan.model.name}: {plan.model.model} with {parameters:,} trainable "
        f"parameters and {model.config.num_labels:,} answers{start}; {plan.training.epochs} epochs at batch "
        f"{plan.training.batch_size} and rate {plan.training.learning_rate:.2g}.\n"
        f"Images: {processor.encoder.identity if processor.encoder else processor.feature_source}.\n"
        f"{len(training):,} questions to train on and {len(validation or []):,} to score on{folds}.\n"
        f"Device: {setup.device}. The network trains in {training_precision(setup.device, parameters)}."
    )
    if plan.validation.holdout and not validation:
        logger.warning(
            "There is no score: no new picture or group can be held out without taking most of the new data."
        )
