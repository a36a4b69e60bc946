"""The network that a run starts from."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor

from ..answering.answerer import Answerer
from ..features.answer_vectors import answer_vectors, cached_vectors, patch_projection
from ..features.joining import Questions
from ..models.answer_text import NEED_TEXT_TOWER
from ..models.choices import add_answers
from ..models.layers import WeightNormLinear
from ..models.modeling_vqa import VQAForAnswering
from ..processing.encoder import ImageEncoder
from ..processing.processor import MCANProcessor
from ..processing.text_models import load_text_model
from ..processing.tokenizer import build_tokenizer, extend_tokenizer
from ..questions.answer_list import AnswerList
from ..questions.references import References
from ..support.errors import InputError, listing
from ..support.runtime import logger
from .families import FAMILIES
from .glove import read_glove
from .holdout import Fold, thinned
from .options import Options, hub_options
from .recipe import NO_ENCODER, Recipe
from .tuned_blocks import TunedBlocks

FEATURE_FILES = "ready-made feature files"
SAMPLED_IMAGES, SAMPLED_QUESTIONS, SAMPLED_FOR_SCALE = 1000, 2000, 50
MOST_ANSWERS = 10_000


@dataclass
class Factory:
    """A run fits several times, so `model_init` makes a fresh model, blind if asked, for the questions to train on."""

    model_init: Callable[[Questions, bool], VQAForAnswering]
    processor: MCANProcessor
    known_answers: int = 0  # so many do not come from this run's labels
    text_states: Mapping | None = None

    def start(self, fold: Fold, seed: int, device: torch.device, blind: bool = False) -> Answerer:
        """An untrained network. An answer that only the held-out questions gave must not help to score them."""
        transformers.set_seed(seed)
        model = self.model_init(fold.training, blind).to(device)
        counts = AnswerList.of(model.config).counts(fold.training.columns["answers"]) if fold.validation else []
        barred = [index for index, count in enumerate(counts) if not count and index >= self.known_answers]
        return Answerer(model, self.processor, self.text_states, barred * (len(barred) < len(counts)))


def new_model(recipe: Recipe, questions: Questions, encoder: ImageEncoder | None, options: Options) -> Factory:
    """Words and answers come from all of `questions`."""
    answers = AnswerList([])
    _add_answers(answers, questions, recipe)
    if not answers.names:
        raise InputError(f"No answer occurs {recipe.min_answer_count} times. Lower it with --set min_answer_count=1.")
    tokenizer, limit, settings, word_weights = _words(recipe, questions, options)
    first, tuned = questions.first_regions(), TunedBlocks(encoder) if encoder and encoder.tuned_blocks else None
    settings |= tuned.config_fields if tuned else {"visual_feat_dim": first.features.shape[1]}
    settings["id2label"] = dict(enumerate(answers.names))
    source = None if encoder else first.encoder or FEATURE_FILES
    processor = MCANProcessor(tokenizer, encoder, limit, recipe.max_regions, source)

    model_class = FAMILIES[recipe.model].model_class
    config = model_class.config_class(**recipe.config | settings)
    vectors = to_text = None
    if asked := [name for name in NEED_TEXT_TOWER if getattr(config, name)]:
        if encoder is None or not encoder.has_text_tower:
            raise InputError(f"An encoder with a text tower, such as SigLIP, is needed for {' and '.join(asked)}.")
        vectors = answer_vectors(encoder, answers.names)
        to_text = patch_projection(encoder, vectors.shape[1]) if config.attends_by_mentions else None

    def model_init(training: Questions, blind: bool) -> VQAForAnswering:
        model = model_class(_copied(config, blind))
        for layer in model.model.residual_outputs():
            for parameter in layer.parameters() if isinstance(layer, torch.nn.Linear) else ():
                parameter.data *= recipe.residual_rate
        if word_weights:
            model.model.words.load_state_dict({name: word_weights[name] for name in model.model.words.state_dict()})
        if tuned:
            tuned.load_into(model)
        if config.standardize_features or vectors is not None:
            sample = tuned.regions(model, processor, _sample(training)) if tuned else _sample(training)
        if config.standardize_features:
            _standardize(model, torch.from_numpy(np.concatenate([one.features for one in sample])).float())
        if model.answer_text is not None and vectors is not None:
            _set_answer_text(model.answer_text, vectors, to_text, sample)
            if mentions := model.answer_text.mentions:
                texts = thinned(training.columns["question"], SAMPLED_QUESTIONS)
                inputs = {name: torch.from_numpy(value) for name, value in processor.tokenize(texts).items()}
                mentions.set_answers(processor.answer_tokens(answers.names), **inputs)
        if recipe.start_from_frequencies:
            _start_from_frequencies(model, answers, training)
        return model

    return Factory(model_init, processor)


def _set_answer_text(answer_text: Any, vectors: Tensor, to_text: Tensor | None, sample: list[Any]) -> None:
    images = [
        (torch.tensor(one.features).float(), len(one.features) - 1 if one.whole is None else one.whole)
        for one in sample
    ]
    answer_text.set_vectors(vectors, torch.stack([regions[whole] for regions, whole in images]))
    if answer_text.attention is not None:
        cells = [regions[torch.arange(len(regions)) != whole] for regions, whole in thinned(images, SAMPLED_FOR_SCALE)]
        answer_text.attention.set_projection(to_text, answer_text.vectors, cells)


def _add_answers(answers: AnswerList, questions: Questions, recipe: Recipe) -> None:
    answers.extend(questions.columns["answers"], recipe.min_answer_count or 1, MOST_ANSWERS)
    answers.extend(map(References, filter(None, questions.columns.get("choices", []))))


def _copied(config: Any, blind: bool) -> Any:
    config = copy.deepcopy(config)
    config.blind |= blind
    return config


def _words(recipe: Recipe, questions: Questions, options: Options) -> tuple[Any, int, dict, dict[str, Tensor]]:
    """The tokenizer, its limit, the config's fields for the words, and any weights that they start from."""
    settings: dict[str, Any] = {}
    weights, limit = {}, recipe.max_question_length
    if recipe.text_encoder == NO_ENCODER:
        # In order of first use, which checkpoints rely on. The words are sorted when the model is saved.
        tokenizer = extend_tokenizer(build_tokenizer([]), questions.columns["question"])
        if glove := options.get("glove"):
            weights = {"weight": read_glove(glove, tokenizer.get_vocab())}
            settings["word_dim"] = weights["weight"].shape[1]
    else:
        text_model, tokenizer = load_text_model(recipe.text_encoder, **hub_options(options))
        weights = {f"model.{name}": value for name, value in text_model.state_dict().items()}
        settings["text_encoder_config"] = {k: v for k, v in text_model.config.to_dict().items() if k != "_name_or_path"}
        limit = min(limit, tokenizer.model_max_length, getattr(text_model.config, "max_position_embeddings", limit))
    return tokenizer, limit, settings | {"vocab_size": len(tokenizer), "pad_token_id": tokenizer.pad_token_id}, weights


def _sample(questions: Questions) -> list[Any]:
    keys = list(dict.fromkeys(questions.columns["image_id"]))
    return [questions.regions[key] for key in thinned(keys, SAMPLED_IMAGES)]


def _standardize(model: VQAForAnswering, features: Tensor) -> None:
    spread = features.std(0, correction=0)
    # A feature that hardly varies in training must not be magnified without bound later.
    spread = spread.clamp(min=spread.mean() / 10 + 1e-6)
    model.model.standardizer.load_state_dict({"mean": features.mean(0), "std": spread})


@torch.no_grad()
def _start_from_frequencies(model: VQAForAnswering, answers: AnswerList, training: Questions) -> None:
    """Multiple choice is not counted: how often a choice is offered says nothing of whether it is right."""
    asked = zip(training.columns["answers"], training.choices, strict=True)
    counts = torch.tensor(answers.counts(references for references, own in asked if not own), dtype=torch.float64)
    shares = (counts + 0.5) / (counts + 0.5).sum()
    model.classifier.bias.copy_(shares.logit(1e-6) if model.config.loss == "bce" else shares.log())
    if not isinstance(model.classifier, WeightNormLinear):
        model.classifier.weight.zero_()  # a rare answer would keep its random start


def grown_model(old: VQAForAnswering, processor: MCANProcessor, recipe: Recipe, questions: Questions) -> Factory:
    """A saved model, or a variant of it, with the new words and answers added after those that it knows."""
    answers, known = AnswerList.of(old.float().config), old.config.num_labels
    _add_answers(answers, questions, recipe)
    processor.max_question_length, processor.max_regions = recipe.max_question_length, recipe.max_regions
    if old.config.text_encoder_config is None:
        processor.tokenizer = extend_tokenizer(processor.tokenizer, questions.columns["question"])
        old.add_words(len(processor.tokenizer), processor.tokenizer.unk_token_id)
    is_labelled = answers.counts(questions.columns["answers"])
    wanted = [name for index, name in enumerate(answers.names) if index >= known or is_labelled[index]]
    add_answers(old, processor, wanted, cached_vectors(processor))

    model_class = FAMILIES[recipe.model].model_class
    fields = {name: value for name, value in old.config.to_dict().items() if name not in ("model_type", "auto_map")}
    config = model_class.config_class.from_dict(fields | recipe.config)

    def model_init(training: Questions, blind: bool) -> VQAForAnswering:
        model, fresh, left = model_class.starting_from(old, _copied(config, blind))
        if (fresh or left) and not blind:
            if model_class is type(old) and (fresh or not model.config.blind):
                raise InputError("With --from, settings cannot change the shape of the model.")
            logger.info(f"Starting afresh: {listing(fresh) or 'nothing'}. Left behind: {listing(left) or 'nothing'}.")
        return model

    return Factory(model_init, processor, known)
