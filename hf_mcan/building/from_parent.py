"""A saved model, grown by the words and answers of new data."""

import copy

from ..features.answer_vectors import cached_vectors
from ..features.joining import Questions
from ..formats.models import leave_out_probe
from ..models.answer_head import VQAForAnswering
from ..models.answers import label_key, plain_text
from ..models.ensemble import unmix
from ..planning.families import FAMILIES
from ..planning.parent import Parent
from ..planning.resolver import Plan
from ..planning.settings import ModelSettings
from ..processing.processor import MCANProcessor
from ..processing.tokenizer import extend_tokenizer
from ..questions.answer_list import AnswerList
from ..support.errors import InputError, listing
from ..support.runtime import logger
from .model_init import ModelInit, add_answers_of
from .second_view import with_second_view


def grown_model(parent: Parent, plan: Plan, questions: Questions) -> ModelInit:
    """A saved model, or a variant of it, with the new words and answers added after those that it knows."""
    settings = plan.model
    old = parent.model.float()
    processor = parent.processor
    has_second_view = plan.encoder and processor.encoder and plan.encoder.revision != processor.encoder.revision
    processor.encoder = plan.encoder
    processor.question_encoder = plan.question_encoder
    known = old.config.num_labels
    leave_out_probe(old, processor)
    unmix(old, processor)
    processor.max_question_length = settings.max_question_length
    processor.max_regions = settings.max_regions
    if old.config.learns_words:
        processor.tokenizer = extend_tokenizer(processor.tokenizer, questions.columns["question"])
        old.add_words(len(processor.tokenizer), processor.tokenizer.unk_token_id)
    if parent.is_pretrained:
        _respell(old, processor, questions, settings)
    answers = AnswerList.of(old.config)
    add_answers_of(answers, questions, settings)
    old.add_answers(answers.names[known:], processor, cached_vectors(processor))

    model_class = FAMILIES[settings.model].model_class
    fields = {name: value for name, value in old.config.to_dict().items() if name not in ("model_type", "auto_map")}
    config = model_class.config_class.from_dict(fields | settings.config)

    def create(training: Questions) -> VQAForAnswering:
        model, fresh, left = model_class.starting_from(old, copy.deepcopy(config))
        if fresh or left:
            if model_class is type(old) and (fresh or not model.config.blind):
                raise InputError("With --from, settings cannot change the shape of the model.")
            logger.info(f"Starting afresh: {listing(fresh) or 'nothing'}. Left behind: {listing(left) or 'nothing'}.")
        return with_second_view(model, training) if has_second_view else model

    return ModelInit(create, processor, known)


def _respell(model: VQAForAnswering, processor: MCANProcessor, questions: Questions, settings: ModelSettings) -> None:
    """A pretrained model's answers take the labels' spelling, such as "CT", "night_stand" or "a truck"."""
    labels = AnswerList([])
    add_answers_of(labels, questions, settings)
    spellings = {plain_text(name): name for name in reversed(labels.names)}
    exact = {label_key(name): name for name in labels.names}
    listed = set(map(label_key, model.config.answers))
    names = []
    for name in model.config.answers:
        twin = spellings.pop(plain_text(name), name)
        names.append(exact.get(label_key(name), name if label_key(twin) in listed else twin))
    model.config.name_answers(names)
    processor.answers = names
