"""The model that a run starts from."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..features.joining import Questions
from ..models.layers import WeightNormLinear
from ..models.mentions import token_table
from ..models.modeling_vqa import VQAForAnswering
from ..processing.encoder import ImageEncoder
from ..processing.processor import MCANProcessor
from ..processing.regions import Regions
from ..processing.tokenizer import build_tokenizer, extend_tokenizer
from ..questions.answers import AnswerList
from ..support.errors import InputError
from ..support.files import StrPath
from .answer_vectors import NEED_TEXT_TOWER, answer_vectors, has_text_tower
from .families import FAMILIES
from .glove import read_glove
from .recipes import NO_ENCODER, Recipe
from .text_encoders import load_text_model

FEATURE_FILES = "ready-made feature files"
SAMPLED_IMAGES, SAMPLED_QUESTIONS = 1000, 2000

# A run may fit twice, so it gets a function that makes a fresh model for the questions that it will train on.
Start = tuple[Callable[[Questions], VQAForAnswering], MCANProcessor]


def new_model(recipe: Recipe, questions: Questions, encoder: ImageEncoder | None, glove: StrPath | None) -> Start:
    """Words and answers come from all of `questions`."""
    answers = AnswerList([])
    answers.extend(questions.columns["answers"], recipe.min_answer_count or 1)
    if not answers.names:
        raise InputError(f"No answer occurs {recipe.min_answer_count} times. Lower it with --set min_answer_count=1.")
    regions = questions.first_regions()
    settings: dict[str, Any] = {
        "visual_feat_dim": regions.features.shape[1],
        "id2label": dict(enumerate(answers.names)),
    }

    word_weights: dict[str, Tensor] = {}
    limit = recipe.max_question_length
    if recipe.text_encoder == NO_ENCODER:
        tokenizer = build_tokenizer(questions.columns["question"])
        if glove is not None:
            word_weights = {"weight": read_glove(glove, tokenizer.get_vocab())}
            settings["word_dim"] = word_weights["weight"].shape[1]
    else:
        text_model, tokenizer = load_text_model(recipe.text_encoder)
        word_weights = {f"model.{name}": value for name, value in text_model.state_dict().items()}
        settings["text_encoder_config"] = {k: v for k, v in text_model.config.to_dict().items() if k != "_name_or_path"}
        limit = min(limit, tokenizer.model_max_length, getattr(text_model.config, "max_position_embeddings", limit))
    settings |= {"vocab_size": len(tokenizer), "pad_token_id": tokenizer.pad_token_id}

    source = None if encoder else regions.encoder or FEATURE_FILES
    processor = MCANProcessor(tokenizer, encoder, limit, recipe.max_regions, source)

    model_class = FAMILIES[recipe.model].model_class
    config = model_class.config_class(**recipe.config | settings)
    vectors = None
    if asked := [name for name in NEED_TEXT_TOWER if getattr(config, name)]:
        if encoder is None or not has_text_tower(encoder):
            raise InputError(f"A SigLIP encoder that has its text tower is needed for {' and '.join(asked)}.")
        vectors = answer_vectors(encoder, answers.names)

    def make(training: Questions) -> VQAForAnswering:
        model = model_class(copy.deepcopy(config))
        if word_weights:
            model.model.words.load_state_dict({name: word_weights[name] for name in model.model.words.state_dict()})
        if recipe.start_from_frequencies:
            _start_from_frequencies(model, answers, training)
        if config.standardize_features:
            features = torch.cat([torch.from_numpy(one.features.copy()) for one in _sample(training)]).float()
            spread = features.std(0, correction=0)
            # A feature that hardly varies in training must not be magnified without bound later.
            model.model.standardizer.load_state_dict(
                {"mean": features.mean(0), "std": spread.clamp(min=spread.mean() / 10 + 1e-6)}
            )
        if model.answer_text is not None and vectors is not None:
            model.answer_text.set_vectors(
                vectors, torch.from_numpy(np.stack([one.features[-1] for one in _sample(training)]))
            )
            if mentions := model.answer_text.mentions:
                texts = training.columns["question"][:: -(-len(training) // SAMPLED_QUESTIONS)]
                sample = {name: torch.from_numpy(value) for name, value in processor.tokenize(texts).items()}
                mentions.set_answers(_answer_tokens(tokenizer, answers.names), **sample)
        return model

    return make, processor


def _answer_tokens(tokenizer: Any, answers: list[str]) -> list[list[int]]:
    """As each would be split inside a question. One with an unknown word has none."""
    rows = tokenizer([f" {answer.lower()}" for answer in answers], add_special_tokens=False, verbose=False).input_ids
    return [[] if tokenizer.unk_token_id in ids else ids for ids in rows]


def _sample(questions: Questions) -> list[Regions]:
    keys = list(dict.fromkeys(questions.columns["image_id"]))
    return [questions.regions[key] for key in keys[:: -(-len(keys) // SAMPLED_IMAGES)]]


@torch.no_grad()
def _start_from_frequencies(model: VQAForAnswering, answers: AnswerList, training: Questions) -> None:
    counts = np.full(len(answers.names), 0.5)
    for references in training.columns["answers"]:
        for index, share in answers.targets(references, shares=True).items():
            counts[index] += share
    shares = torch.from_numpy(counts / counts.sum())
    model.classifier.get_parameter("bias").copy_(shares.logit(1e-6) if model.config.loss == "bce" else shares.log())
    if not isinstance(model.classifier, WeightNormLinear):
        model.classifier.get_parameter("weight").zero_()  # a rare answer would keep its random start


def grown_model(old: VQAForAnswering, processor: MCANProcessor, recipe: Recipe, questions: Questions) -> Start:
    """A saved model, with the new words and answers added after those that it knows."""
    config = type(old.config).from_dict(old.config.to_dict() | recipe.config)
    answers = AnswerList(old.config.id2label[index] for index in range(old.config.num_labels))
    answers.extend(questions.columns["answers"], recipe.min_answer_count or 1)
    config.id2label = dict(enumerate(answers.names))
    config.label2id = {name: index for index, name in config.id2label.items()}
    added = answers.names[old.config.num_labels :]

    weights = old.float().state_dict()
    if config.text_encoder_config is None:
        unknown = weights["model.words.weight"][processor.tokenizer.unk_token_id]
        processor.tokenizer = extend_tokenizer(processor.tokenizer, questions.columns["question"])
        config.vocab_size = len(processor.tokenizer)
        # New words start as the unknown word that they were, so no logit moves.
        _extend(weights, "model.words.weight", unknown, config.vocab_size)
    matrix = "classifier.direction" if isinstance(old.classifier, WeightNormLinear) else "classifier.weight"
    norm = weights[matrix].norm()
    _extend(weights, matrix, weights[matrix].mean(0), len(answers.names))
    _extend(weights, "classifier.bias", weights["classifier.bias"].min(), len(answers.names))
    if "classifier.gain" in weights:
        weights["classifier.gain"] = weights["classifier.gain"] * weights[matrix].norm() / norm
    if old.answer_text is not None and processor.encoder is not None and added:
        vectors = old.answer_text.centred(answer_vectors(processor.encoder, added))
        weights["answer_text.vectors"] = torch.cat([weights["answer_text.vectors"], vectors])
        if mentions := old.answer_text.mentions:
            tokens = token_table(_answer_tokens(processor.tokenizer, added))
            weights["answer_text.mentions.tokens"] = torch.cat([mentions.tokens, tokens])
            # A new answer has no say in the verdict, which would move the old answers' logits.
            _extend(weights, "answer_text.mentions.rarity", torch.zeros(()), len(answers.names))
    return partial(_loaded, type(old), config, weights), processor


def _extend(weights: dict[str, Tensor], name: str, row: Tensor, rows: int) -> None:
    weights[name] = torch.cat([weights[name], row.expand(rows - len(weights[name]), *row.shape)])


def _loaded(model_class: type[VQAForAnswering], config: Any, weights: dict, training: Questions) -> VQAForAnswering:
    model = model_class(copy.deepcopy(config))
    shapes = {name: value.shape for name, value in model.state_dict().items()}
    if shapes != {name: value.shape for name, value in weights.items()}:
        raise InputError("With --from, settings cannot change the shape of the model.")
    model.load_state_dict(weights)
    return model
