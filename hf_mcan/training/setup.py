"""The steps before any training: read, resolve, encode, split and build."""

from dataclasses import dataclass
from typing import Any

import torch

from ..answering.answerer import check_fit
from ..answering.text_states import frozen_text_states
from ..features.joining import QuestionReader, Questions
from ..processing.encoder import ImageEncoder
from ..processing.grounder import Grounder
from ..saving.fingerprints import Fingerprints
from ..support.devices import AUTO, Device, choose_device, training_precision
from ..support.errors import InputError
from ..support.runtime import logger
from .building import Factory, grown_model, new_model
from .choosing import choose_encoder, choose_grounder, choose_preset, resolve, shared_tower
from .holdout import Fold, hold_out
from .independence import check_examples_are_independent
from .options import Options, data_options, hub_options
from .parent import Parent
from .recipe import Recipe
from .recipes import FAST
from .teaching import without_overruled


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
    grounder: Grounder | None
    parent: Parent | None

    def build(self, questions: Questions, *others: Questions | None) -> Factory:
        """Networks with the words and answers of `questions`, checked against the data. `others` will be asked too."""
        recipe, (training, validation), seed = self.recipe, self.folds[0], self.options.get("seed", 0)
        if self.parent:
            factory = grown_model(self.parent.model, self.parent.processor.to(self.device), recipe, questions)
        else:
            factory = new_model(recipe, questions, self.encoder, self.options)
        model, processor = factory.start(Fold(training, None), seed, self.device).model, factory.processor
        check_examples_are_independent(model)
        parts = [self.questions, validation if training is self.questions else None]
        for part in filter(None, parts):
            check_fit(model, processor, part)
        logger.info(
            f"Recipe {recipe.name}: {recipe.model} with {model.num_parameters(only_trainable=True):,} trainable "
            f"parameters and {model.config.num_labels:,} answers; {recipe.epochs} epochs at batch {recipe.batch_size} "
            f"and rate {recipe.learning_rate:.2g}.\n"
            f"Images: {processor.encoder.identity if processor.encoder else processor.feature_source}.\n"
            f"{len(training):,} questions to train on and {len(validation or []):,} to score on"
            + (f", in each of {len(self.folds)} folds.\n" if len(self.folds) > 1 else ".\n")
            + f"Device: {self.device}. The network trains in {training_precision(self.device)}."
        )
        if recipe.holdout and not validation:
            logger.warning("There is no score: no picture or group can be held out without taking most of the data.")
        texts = [text for one in filter(None, (*parts, *others)) for text in one.columns["question"]]
        factory.text_states = frozen_text_states(model, processor, texts)
        return factory


def set_up(data: Any, eval: Any, options: Options, device: Device = AUTO, plan: dict | None = None) -> Setup:
    """`plan` is that of an unfinished run."""
    device, source, group_by = choose_device(device), options.get("from_model"), options.get("group_by")
    parent = Parent.load(source, **hub_options(options)) if source else None
    reader = QuestionReader(data_options(options), parent.model.config.visual_feat_dim if parent else None)
    examples, scored, sources = reader.training_examples(data, eval, options.get("eval_split"), group_by)

    plan = plan or {}
    preset = FAST if parent else choose_preset(options, examples, reader.features is not None, plan)
    encoder = choose_encoder(options, reader.features, parent, device, shared_tower(options, preset, plan))
    recipe = resolve(options, preset, examples, encoder, reader.features, parent, plan)
    if encoder and not parent and reader.features is None:
        encoder = encoder.with_tuned_blocks(recipe.tuned_blocks).in_half(recipe.half_encoders, recipe.int8_encoders)
    grounder = choose_grounder(options, recipe)
    for part in filter(None, (encoder, grounder)):
        part.to(device)

    frozen = encoder, parent.processor.to(device).grounder if parent else grounder
    questions = without_overruled(reader.join(examples, *frozen))
    _check_region_limit(recipe, questions, encoder)
    Fingerprints().adding(questions)  # first, so that the folds inherit the hashes
    if scored is None:
        folds = hold_out(questions, recipe.holdout, group_by, recipe.folds if recipe.final_fit else 1)
    else:
        folds = [Fold(questions, reader.join(scored, *frozen))]
    return Setup(options, recipe, device, reader, sources, questions, folds, encoder, grounder, parent)


def _check_region_limit(recipe: Recipe, questions: Questions, encoder: ImageEncoder | None) -> None:
    if recipe.max_regions is None:
        return
    if encoder and encoder.tuned_blocks:
        raise InputError("max_regions does not apply to tuned blocks. Choose a coarser --grid.")
    if (first := questions.first_regions()).grid and recipe.max_regions < len(first.features):
        logger.warning(f"max_regions={recipe.max_regions} leaves out the bottom of each grid of {len(first.features)}.")
