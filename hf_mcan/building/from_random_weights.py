"""A new model, with the words and answers of its data."""

import copy

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from ..features.answer_vectors import answer_vectors, patch_projection
from ..features.joining import Questions, thinned
from ..features.question_states import question_states, state_key
from ..models.answer_head import VQAForAnswering
from ..models.answer_text import AnswerText
from ..models.configuration_vqa import NEED_TEXT_TOWER
from ..models.layers import WeightNormLinear
from ..planning.families import FAMILIES
from ..planning.recipes import SMALL_DATA
from ..planning.resolver import Plan
from ..planning.settings import NO_ENCODER, ModelSettings, Options, hub_options
from ..processing.encoder import load_text_model
from ..processing.processor import MCANProcessor
from ..processing.question_encoder import QuestionEncoder
from ..processing.regions import Regions
from ..processing.tokenizer import build_tokenizer, extend_tokenizer
from ..processing.tuned_encoder import TunedEncoder
from ..questions.answer_list import AnswerList
from ..support.errors import InputError
from .glove import read_glove
from .model_init import SAMPLED_QUESTIONS, ModelInit, add_answers_of
from .tuned_blocks import TunedBlocks

FEATURE_FILES = "ready-made feature files"
SAMPLED_IMAGES = 1000
SAMPLED_FOR_SCALE = 50


def new_model(plan: Plan, questions: Questions, options: Options) -> ModelInit:
    """Words and answers come from all of `questions`."""
    settings = plan.model
    encoder = plan.encoder
    answers = AnswerList([])
    add_answers_of(answers, questions, settings)
    if not answers.names:
        raise InputError(f"No answer occurs {settings.min_answer_count} times. Lower it with --set min_answer_count=1.")
    tokenizer, limit, fields, word_weights = _words(settings, questions, plan.question_encoder, options)
    first = questions.first_regions()
    tuned = TunedBlocks(encoder) if isinstance(encoder, TunedEncoder) else None
    fields |= tuned.config_fields if tuned else {"visual_feat_dim": first.features.shape[1]}
    fields["id2label"] = dict(enumerate(answers.names))
    processor = MCANProcessor(
        tokenizer,
        encoder,
        limit,
        settings.max_regions,
        feature_source=None if encoder else first.encoder or FEATURE_FILES,
        question_encoder=plan.question_encoder,
        cuts_questions=settings.name != SMALL_DATA,  # as the papers do
    )

    model_class = FAMILIES[settings.model].model_class
    config = model_class.config_class(**settings.config | fields)
    vectors = to_text = None
    asked = [name for name in NEED_TEXT_TOWER if getattr(config, name)]
    if asked:
        if encoder is None or not encoder.has_text_tower:
            raise InputError(f"An encoder with a text tower, such as SigLIP, is needed for {' and '.join(asked)}.")
        vectors = answer_vectors(encoder, answers.names)
        to_text = patch_projection(encoder, vectors.shape[1]) if config.attends_by_mentions else None

    def create(training: Questions) -> VQAForAnswering:
        model = model_class(copy.deepcopy(config))
        for layer in model.model.residual_outputs():
            for parameter in layer.parameters() if isinstance(layer, torch.nn.Linear) else ():
                parameter.data *= plan.training.residual_rate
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
            mentions = model.answer_text.mentions
            if mentions:
                texts = thinned(training.columns["question"], SAMPLED_QUESTIONS)
                inputs = {name: torch.from_numpy(value) for name, value in processor.tokenize(texts).items()}
                mentions.set_answers(processor.answer_tokens(answers.names), **inputs)
        if settings.start_from_frequencies:
            _start_from_frequencies(model, answers, training)
        if model.model.word_standardizer is not None and plan.question_encoder:
            states = _sample_words(training, plan.question_encoder)
            model.model.word_standardizer.load_state_dict(_statistics(states))
        if config.text_rows:
            model.classifier.weight.data.copy_(processor.token_vectors(answers.names))
            torch.nn.init.eye_(model.model.shortcut.weight)
        return model

    return ModelInit(create, processor)


def _set_answer_text(answer_text: AnswerText, vectors: Tensor, to_text: Tensor | None, sample: list[Regions]) -> None:
    images = [
        (torch.tensor(one.features).float(), len(one.features) - 1 if one.whole is None else one.whole)
        for one in sample
    ]
    answer_text.set_vectors(vectors, torch.stack([regions[whole] for regions, whole in images]))
    if answer_text.attention is not None and to_text is not None:
        cells = [regions[torch.arange(len(regions)) != whole] for regions, whole in thinned(images, SAMPLED_FOR_SCALE)]
        answer_text.attention.set_projection(to_text, answer_text.vectors, cells)


def _words(
    settings: ModelSettings, questions: Questions, question_encoder: QuestionEncoder | None, options: Options
) -> tuple[PreTrainedTokenizerBase, int, dict, dict[str, Tensor]]:
    """The tokenizer, its limit, the config's fields for the words, and any weights that they start from."""
    fields: dict = {}
    weights = {}
    limit = settings.max_question_length
    if question_encoder is not None:
        tokenizer = question_encoder.load_tokenizer()
        fields = {"vocab_size": None, "word_dim": question_encoder.text_config.hidden_size}
        limit = min(limit, question_encoder.text_config.max_position_embeddings)
    elif settings.text_encoder == NO_ENCODER:
        # In order of first use, which checkpoints rely on. The words are sorted when the model is saved.
        tokenizer = extend_tokenizer(build_tokenizer([]), questions.columns["question"])
        glove = options.get("glove")
        if glove:
            weights = {"weight": read_glove(glove, tokenizer.get_vocab())}
            fields["word_dim"] = weights["weight"].shape[1]
    else:
        text_model, tokenizer = load_text_model(settings.text_encoder, **hub_options(options))
        weights = {f"model.{name}": value for name, value in text_model.state_dict().items()}
        fields["text_encoder_config"] = {k: v for k, v in text_model.config.to_dict().items() if k != "_name_or_path"}
        limit = min(limit, tokenizer.model_max_length, getattr(text_model.config, "max_position_embeddings", limit))
    return tokenizer, limit, {"vocab_size": len(tokenizer), "pad_token_id": tokenizer.pad_token_id} | fields, weights


def sample_regions(questions: Questions) -> list:
    keys = list(dict.fromkeys(questions.columns["image_id"]))
    return [questions.regions[key] for key in thinned(keys, SAMPLED_IMAGES)]


def _sample_words(questions: Questions, reader: QuestionEncoder) -> list[np.ndarray]:
    states = question_states(reader, questions.asked, questions.sources)
    return [states[state_key(*one)] for one in thinned(list(questions.asked), SAMPLED_QUESTIONS)]


def standardize(model: VQAForAnswering, sample: list[Regions]) -> None:
    model.model.standardizer.load_state_dict(_statistics([one.features for one in sample]))


def _statistics(sample: list[np.ndarray]) -> dict[str, Tensor]:
    features = torch.from_numpy(np.concatenate(sample)).float()
    spread = features.std(0, correction=0)
    # A feature that hardly varies in training must not be magnified without bound later.
    spread = spread.clamp(min=spread.mean() / 10 + 1e-6)
    return {"mean": features.mean(0), "std": spread}


@torch.no_grad()
def _start_from_frequencies(model: VQAForAnswering, answers: AnswerList, training: Questions) -> None:
    """Multiple choice is not counted: how often a choice is offered says nothing of whether it is right."""
    asked = zip(training.columns["answers"], training.choices, strict=True)
    counts = torch.tensor(answers.counts(references for references, own in asked if not own), dtype=torch.float64)
    shares = (counts + 0.5) / (counts + 0.5).sum()
    model.classifier.bias.copy_(shares.logit(1e-6) if model.config.loss == "bce" else shares.log())
    if not isinstance(model.classifier, WeightNormLinear):
        model.classifier.weight.zero_()  # a rare answer would keep its random start
