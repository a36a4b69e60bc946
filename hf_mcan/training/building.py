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
from ..formats.ensembles import leave_out_probe
from ..models.answer_head import VQAForAnswering
from ..models.answer_text import NEED_TEXT_TOWER
from ..models.ensemble import unmix
from ..models.labels import label_key, plain_text
from ..models.layers import WeightNormLinear
from ..processing.encoder import ImageEncoder
from ..processing.processor import MCANProcessor
from ..processing.question_encoder import QuestionEncoder
from ..processing.regions import Regions
from ..processing.text_models import load_text_model
from ..processing.tokenizer import build_tokenizer, extend_tokenizer
from ..questions.answer_list import AnswerList
from ..questions.references import References
from ..support.errors import InputError, listing
from ..support.runtime import logger
from .blending import Fit, trainable_weights
from .families import FAMILIES
from .glove import read_glove
from .holdout import Fold, thinned
from .options import Options, hub_options
from .parent import Parent
from .recipe import NO_ENCODER, Recipe
from .recipes import SMALL_DATA
from .tuned_blocks import TunedBlocks

FEATURE_FILES = "ready-made feature files"
SAMPLED_IMAGES, SAMPLED_QUESTIONS, SAMPLED_FOR_SCALE = 1000, 2000, 50
MOST_ANSWERS = 10_000
PRIOR_LABELS = 200  # the weight of a pretrained model's own frequencies, against the labels'


@dataclass
class Factory:
    """A run fits several times, so `model_init` makes a fresh model for the questions to train on."""

    model_init: Callable[[Questions], VQAForAnswering]
    processor: MCANProcessor
    known_answers: int = 0  # so many are those of the model that is started from
    text_states: Mapping | None = None
    follows_frequencies: bool = False  # see `shift_to_labels`

    def start(self, fold: Fold, seed: int, device: torch.device) -> Answerer:
        """An untrained model. An answer that only the held-out questions gave must not help to score them."""
        transformers.set_seed(seed)
        model = self.model_init(fold.training).to(device)
        counts = AnswerList.of(model.config).counts(fold.training.columns["answers"]) if fold.validation else []
        barred = [index for index, count in enumerate(counts) if not count and index >= self.known_answers]
        return Answerer(model, self.processor, self.text_states, barred * (len(barred) < len(counts)))

    def ready_to_train(self, answerer: Answerer, training: Questions) -> Fit:
        start = trainable_weights(answerer.model) if self.known_answers else None
        if self.follows_frequencies:
            shift_to_labels(answerer, training)
        return Fit(answerer, start)


def new_model(
    recipe: Recipe,
    questions: Questions,
    encoder: ImageEncoder | None,
    question_encoder: QuestionEncoder | None,
    options: Options,
) -> Factory:
    """From random weights. Words and answers come from all of `questions`."""
    answers = AnswerList([])
    _add_answers(answers, questions, recipe)
    if not answers.names:
        raise InputError(f"No answer occurs {recipe.min_answer_count} times. Lower it with --set min_answer_count=1.")
    tokenizer, limit, settings, word_weights = _words(recipe, questions, question_encoder, options)
    first, tuned = questions.first_regions(), TunedBlocks(encoder) if encoder and encoder.tuned_blocks else None
    settings |= tuned.config_fields if tuned else {"visual_feat_dim": first.features.shape[1]}
    settings["id2label"] = dict(enumerate(answers.names))
    source = None if encoder else first.encoder or FEATURE_FILES
    cuts = recipe.name != SMALL_DATA  # as the papers do
    processor = MCANProcessor(
        tokenizer, encoder, limit, recipe.max_regions, source, question_encoder=question_encoder, cuts_questions=cuts
    )

    model_class = FAMILIES[recipe.model].model_class
    config = model_class.config_class(**recipe.config | settings)
    vectors = to_text = None
    if asked := [name for name in NEED_TEXT_TOWER if getattr(config, name)]:
        if encoder is None or not encoder.has_text_tower:
            raise InputError(f"An encoder with a text tower, such as SigLIP, is needed for {' and '.join(asked)}.")
        vectors = answer_vectors(encoder, answers.names)
        to_text = patch_projection(encoder, vectors.shape[1]) if config.attends_by_mentions else None

    def model_init(training: Questions) -> VQAForAnswering:
        model = model_class(copy.deepcopy(config))
        for layer in model.model.residual_outputs():
            for parameter in layer.parameters() if isinstance(layer, torch.nn.Linear) else ():
                parameter.data *= recipe.residual_rate
        if word_weights:
            model.model.words.load_state_dict({name: word_weights[name] for name in model.model.words.state_dict()})
        if tuned:
            tuned.load_into(model)
        if config.standardize_features or vectors is not None:
            sample = tuned.regions(model, processor, sample_regions(training)) if tuned else sample_regions(training)
        if config.standardize_features:
            standardize(model, sample)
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


def _words(
    recipe: Recipe, questions: Questions, question_encoder: QuestionEncoder | None, options: Options
) -> tuple[Any, int, dict, dict[str, Tensor]]:
    """The tokenizer, its limit, the config's fields for the words, and any weights that they start from."""
    settings: dict[str, Any] = {}
    weights, limit = {}, recipe.max_question_length
    if question_encoder is not None:
        tokenizer = question_encoder.load_tokenizer()
        settings = {"vocab_size": None, "word_dim": question_encoder.width}
    elif recipe.text_encoder == NO_ENCODER:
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
    return tokenizer, limit, {"vocab_size": len(tokenizer), "pad_token_id": tokenizer.pad_token_id} | settings, weights


def sample_regions(questions: Questions) -> list[Any]:
    keys = list(dict.fromkeys(questions.columns["image_id"]))
    return [questions.regions[key] for key in thinned(keys, SAMPLED_IMAGES)]


def standardize(model: VQAForAnswering, sample: list[Regions]) -> None:
    features = torch.from_numpy(np.concatenate([one.features for one in sample])).float()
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


@torch.no_grad()
def shift_to_labels(answerer: Answerer, training: Questions) -> None:
    """Move each answer's bias by how much more often the labels give it than the model does."""
    model = answerer.model
    if not (rows := [row for row, own in enumerate(training.choices) if not own]):
        return
    sample = training.select(thinned(rows, SAMPLED_QUESTIONS))
    scores = answerer.map(sample, lambda offer, logits, choices: list(model.scores(logits).cpu()))
    expected = torch.stack(scores).mean(0).clamp(min=1e-7)
    counts = torch.tensor(AnswerList.of(model.config).counts(training.columns["answers"][row] for row in rows))
    frequencies = (counts + PRIOR_LABELS * expected) / (len(rows) + PRIOR_LABELS)
    shift = (frequencies / expected).log()
    model.classifier.bias += shift.to(model.classifier.bias)


def grown_model(parent: Parent, recipe: Recipe, questions: Questions) -> Factory:
    """A saved model, or a variant of it, with the new words and answers added after those that it knows."""
    old = parent.model.float()
    processor = parent.processor
    known = old.config.num_labels
    leave_out_probe(old, processor)
    unmix(old, processor)
    processor.max_question_length = recipe.max_question_length
    processor.max_regions = recipe.max_regions
    if old.config.learns_words:
        processor.tokenizer = extend_tokenizer(processor.tokenizer, questions.columns["question"])
        old.add_words(len(processor.tokenizer), processor.tokenizer.unk_token_id)
    if parent.is_pretrained:
        _respell(old, processor, questions, recipe)
    answers = AnswerList.of(old.config)
    _add_answers(answers, questions, recipe)
    old.add_answers(answers.names[known:], processor, cached_vectors(processor))

    model_class = FAMILIES[recipe.model].model_class
    fields = {name: value for name, value in old.config.to_dict().items() if name not in ("model_type", "auto_map")}
    config = model_class.config_class.from_dict(fields | recipe.config)

    def model_init(training: Questions) -> VQAForAnswering:
        model, fresh, left = model_class.starting_from(old, copy.deepcopy(config))
        if fresh or left:
            if model_class is type(old) and (fresh or not model.config.blind):
                raise InputError("With --from, settings cannot change the shape of the model.")
            logger.info(f"Starting afresh: {listing(fresh) or 'nothing'}. Left behind: {listing(left) or 'nothing'}.")
        return model

    return Factory(model_init, processor, known, follows_frequencies=config.text_rows and recipe.epochs > 0)


def _respell(model: VQAForAnswering, processor: MCANProcessor, questions: Questions, recipe: Recipe) -> None:
    """A pretrained model's answers take the labels' spelling, such as "CT", "night_stand" or "a truck"."""
    labels = AnswerList([])
    _add_answers(labels, questions, recipe)
    spellings = {plain_text(name): name for name in reversed(labels.names)}
    exact = {label_key(name): name for name in labels.names}
    listed = set(map(label_key, model.config.answers))
    names = []
    for name in model.config.answers:
        twin = spellings.pop(plain_text(name), name)
        names.append(exact.get(label_key(name), name if label_key(twin) in listed else twin))
    model.config.name_answers(names)
    processor.answers = names
