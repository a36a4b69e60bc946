"""The steps before any training: read, resolve, encode, split and build."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from ..answering.answerer import check_fit
from ..answering.text_states import frozen_text_states
from ..features.answer_vectors import cached_vectors
from ..features.joining import QuestionReader, Questions
from ..models.answer_head import VQAForAnswering
from ..models.choices import Offer
from ..processing.encoder import ImageEncoder
from ..processing.processor import MCANProcessor
from ..processing.question_encoder import QuestionEncoder
from ..saving.fingerprints import Fingerprints
from ..support.devices import AUTO, Device, choose_device, training_precision
from ..support.errors import InputError
from ..support.runtime import logger
from .building import Factory, grown_model, new_model
from .choosing import choose_encoder, choose_preset, choose_question_encoder, pretrained_start, resolve
from .holdout import Fold, hold_out
from .independence import check_examples_are_independent
from .options import Options, data_options, hub_options
from .parent import Parent
from .recipe import NO_ENCODER, Recipe
from .recipes import FAST, PRESETS, SMALL_DATA, choose_recipe
from .settings import fitting_recipe
from .teaching import without_overruled

# The fields of a recipe that do not depend on the kind of model.
HOW_IT_RUNS = ("preset", "holdout", "final_fit", "folds", "batch_size", "accumulation_steps", "workers", "tuned_blocks")


@dataclass(frozen=True)
class Setup:
    """A run's data, encoded and split, with the recipe and the frozen parts that follow from it."""

    options: Options
    recipe: Recipe
    device: torch.device
    reader: QuestionReader
    sources: Any  # what the data was read from
    questions: Questions
    folds: list[Fold]
    encoder: ImageEncoder | None
    question_encoder: QuestionEncoder | None
    parent: Parent | None
    is_baseline: bool = False

    def build(self, questions: Questions) -> Factory:
        """Models with the words and answers of `questions`, checked against the data."""
        recipe = self.recipe
        training, validation = self.folds[0]
        if self.parent:
            factory = grown_model(self.parent, recipe, questions)
        else:
            factory = new_model(recipe, questions, self.encoder, self.question_encoder, self.options)
        model = factory.start(Fold(training, None), self.options.get("seed", 0), self.device).model
        check_examples_are_independent(model)
        processor = factory.processor
        parts = [self.questions, *filter(None, [validation if training is self.questions else None])]
        for part in parts:
            check_fit(model, processor, part)
        Offer(model, processor, parts[-1].choices, cached_vectors(processor))  # it refuses choices that it cannot read
        if not self.is_baseline:
            self._describe(model, processor)
        texts = [text for part in parts for text in part.columns["question"]]
        factory.text_states = frozen_text_states(model, processor, texts)
        return factory

    def _describe(self, model: VQAForAnswering, processor: MCANProcessor) -> None:
        recipe = self.recipe
        training, validation = self.folds[0]
        start = f", from {self.parent.lineage[-1]['name']}" if self.parent else ""
        logger.info(
            f"Recipe {recipe.name}: {recipe.model} with {model.num_parameters(only_trainable=True):,} trainable "
            f"parameters and {model.config.num_labels:,} answers{start}; {recipe.epochs} epochs at batch "
            f"{recipe.batch_size} and rate {recipe.learning_rate:.2g}.\n"
            f"Images: {processor.encoder.identity if processor.encoder else processor.feature_source}.\n"
            f"{len(training):,} questions to train on and {len(validation or []):,} to score on"
            + (f", in each of {len(self.folds)} folds.\n" if len(self.folds) > 1 else ".\n")
            + f"Device: {self.device}. The network trains in {training_precision(self.device)}."
        )
        if recipe.holdout and not validation:
            logger.warning(
                "There is no score: no new picture or group can be held out without taking most of the new data."
            )

    def question_only(self, epochs: int | None = None) -> "Setup":
        """The same run for a model that never sees the pictures."""
        if self.question_encoder is None:
            recipe = replace(
                self.recipe, config=self.recipe.config | {"blind": True}, epochs=epochs or self.recipe.epochs
            )
            return replace(self, recipe=recipe, is_baseline=True)
        # That encoder would show it the pictures, so it learns word vectors of its own.
        texts = self.questions.columns["question"]
        fresh = choose_recipe(SMALL_DATA, self.recipe.model, texts, len(set(self.questions.columns["image_id"])))
        recipe = fitting_recipe(fresh, {"text_encoder": NO_ENCODER, "blind": True}, False, False, has_grid=True)
        recipe = replace(recipe, **{name: getattr(self.recipe, name) for name in HOW_IT_RUNS})
        return replace(self, recipe=recipe, question_encoder=None, parent=None, is_baseline=True)


def set_up(data: Any, eval: Any, options: Options, device: Device = AUTO, plan: dict | None = None) -> Setup:
    """`plan` is that of an unfinished run."""
    device = choose_device(device)
    plan = plan or {}
    source = options.get("from_model")
    parent = Parent.load(source, **hub_options(options)) if source else None
    reader = QuestionReader(data_options(options), parent.model.config.visual_feat_dim if parent else None)
    group_by = options.get("group_by")
    examples, scored, sources = reader.training_examples(data, eval, options.get("eval_split"), group_by)

    preset = FAST if parent else choose_preset(options, examples, reader.features is not None, plan)
    parent = parent or pretrained_start(options, PRESETS[preset])
    words = parent.processor.question_encoder if parent else choose_question_encoder(options, PRESETS[preset])
    encoder = choose_encoder(options, reader.features, parent, device, words)
    recipe = resolve(options, preset, examples, encoder, words, reader.features, parent, plan)
    if encoder and reader.features is None and (parent is None or parent.is_pretrained):
        encoder = encoder.with_tuned_blocks(recipe.tuned_blocks).in_half(recipe.half_encoders, recipe.int8_encoders)
        words = words and words.in_half(recipe.half_encoders, recipe.int8_encoders)
    for part in filter(None, (encoder, words)):
        part.to(device)
    if parent:
        parent.processor.encoder = encoder
        parent.processor.question_encoder = words

    questions = without_overruled(reader.join(examples, encoder, words))
    _check_region_limit(recipe, questions, encoder)
    Fingerprints().adding(questions)  # first, so that the folds inherit the hashes
    if scored is None:
        folds = _split(questions, recipe, group_by, parent)
    else:
        folds = [Fold(questions, reader.join(scored, encoder, words))]
    setup = Setup(options, recipe, device, reader, sources, questions, folds, encoder, words, parent)
    return replace(setup.question_only(), is_baseline=False) if words and recipe.config.get("blind") else setup


def _split(questions: Questions, recipe: Recipe, group_by: str | None, parent: Parent | None) -> list[Fold]:
    """A picture that the parent was trained on is never held out, and nor is any other of its group."""
    most_folds = recipe.folds if recipe.final_fit else 1
    has_trained = parent is not None and len(parent.fingerprints.hashes)
    is_known = parent.fingerprints.knows_pictures(questions) if parent and has_trained else np.zeros(0, bool)
    if not is_known.any():
        return hold_out(questions, recipe.holdout, group_by, most_folds)
    groups = np.array(questions.groups())
    new = questions.select(np.flatnonzero(~np.isin(groups, groups[is_known])).tolist())
    folds = []
    for _, validation in hold_out(new, recipe.holdout, group_by, most_folds) if new else []:
        if validation:
            is_held = np.isin(questions.columns["row"], validation.columns["row"])
            folds.append(Fold(questions.select(np.flatnonzero(~is_held).tolist()), validation))
    return folds or [Fold(questions, None)]


def _check_region_limit(recipe: Recipe, questions: Questions, encoder: ImageEncoder | None) -> None:
    if recipe.max_regions is None:
        return
    if encoder and encoder.tuned_blocks:
        raise InputError("max_regions does not apply to tuned blocks. Choose a coarser --grid.")
    if (first := questions.first_regions()).grid and recipe.max_regions < len(first.features):
        logger.warning(f"max_regions={recipe.max_regions} leaves out the bottom of each grid of {len(first.features)}.")
