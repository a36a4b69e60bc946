"""`distill`: pretrains an MCAN to give a teacher's scores from the teacher's own word states, without its decoder."""

import copy
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save
from torch import Tensor
from torch.nn import functional as F

from ..answering.collator import Example, VQACollator
from ..answering.predictor import Predictor
from ..building.from_random_weights import sample_regions, standardize
from ..evaluation.scores import question_score
from ..evaluation.summary import Outcome, percent, summarize
from ..features.answer_scores import answer_scores, score_key
from ..features.cache import digest_of, file_digest
from ..features.joining import QuestionReader, Questions, encoded
from ..features.store import ArrayStore
from ..models.answer_head import VQAForAnswering
from ..models.answers import AnswerRows
from ..models.configuration_mcan import MCANConfig
from ..models.modeling_mcan import MCANForVisualQuestionAnswering
from ..planning.recipes import LONGEST_QUESTION, with_settings
from ..planning.settings import Recipe, TrainingSettings
from ..processing.encoder import ImageEncoder
from ..processing.grounder import Grounder
from ..processing.pictures import read_picture
from ..processing.processor import MCANProcessor
from ..processing.question_encoder import BLIP_VQA, IMAGE_SIZE, QuestionEncoder
from ..questions.answer_list import common_answers
from ..questions.examples import Data, load_examples
from ..questions.image_files import file_id, pictures_in
from ..questions.overview import picture_keys
from ..questions.references import References
from ..questions.splits import FOR_SCORING, labelled, rows_for
from ..saving.history import RECORD, History, public_names, weights_digest
from ..saving.writing import check_replaceable, saving_model
from ..support.devices import AUTO, Device, choose_device, training_precision
from ..support.errors import InputError
from ..support.files import Paths, StrPath, as_paths, write_json
from ..support.outputs import claimed, paths_among
from ..support.runtime import is_main_process, logger, wait_for_everyone
from .question_pool import QuestionPool, varied
from .run import describe
from .run_folder import RunFolder

UNLISTED_ANSWERS = 5000  # they are distilled too, by their text alone, so that any new answer's text serves as its row
TEMPERATURES = (1, 2)
DISTILLATION = Recipe(
    "distillation",
    config={
        "hidden_size": 256,
        "num_hidden_layers": 1,
        "num_attention_heads": 4,
        "intermediate_size": 512,
        "pool_size": 256,
        "question_encoder": "linear",
        "word_shortcut": True,
        "dropout": 0.0,
        "standardize_features": True,
        "loss": "ce",
    },
    epochs=6,
    batch_size=128,
    optimizer="adamw",
    learning_rate=2e-3,
    classifier_rate=1,
    epsilon=1e-8,
    weight_decay=0.05,
    max_grad_norm=1.0,
    summed_loss=False,
    schedule="linear",
    max_question_length=LONGEST_QUESTION,
    max_regions=None,
    holdout=0,
)


def distill(
    pictures: Paths,
    pool: Data,
    output: StrPath,
    *,
    eval: Data | None = None,
    teacher: StrPath = BLIP_VQA,
    epochs: int | None = None,
    settings: Mapping[str, object] | None = None,
    seed: int = 0,
    resume: bool = False,
    overwrite: bool = False,
    device: Device = AUTO,
) -> dict[str, Any]:
    """Make a pretrained model, as `mcan-base` was made. Returns the record that is saved as `training.json`.

    Args:
        pictures: Folders of pictures. They need no labels.
        pool: Questions with answers and picture ids, in any layout. Its answers choose like questions and name the
            answers to score; they are never labels.
        eval: Data to score the model and its teacher on. None of its pictures or questions is trained on.
        teacher: A BLIP-VQA.
        settings: Any field of the recipe or of `MCANConfig`.
        resume: Go on with the run in `output`. The teacher's work is kept in the cache in any case.
    """
    device = choose_device(device)
    recipe = with_settings(DISTILLATION, ({} if epochs is None else {"epochs": epochs}) | dict(settings or {}))
    with claimed(output):
        folder = RunFolder(output, resume, overwrite)
        if folder.is_finished:
            return folder.record()
        check_replaceable(output, paths_among(pool, eval))

        encoder = ImageEncoder.from_name(teacher, image_size=IMAGE_SIZE).to(device).at_its_quickest()
        reader = QuestionEncoder.from_name(teacher).to(device).at_its_quickest()
        scorer = Grounder.from_name(teacher).to(device).at_its_quickest()
        scored = None
        if eval is not None:
            scored = QuestionReader({}).join(rows_for(FOR_SCORING, load_examples(eval)), encoder, scorer)

        question_pool = read_pool(pool, scored.columns["question"] if scored else [])
        questions = _ask(as_paths(pictures), question_pool, scored, encoder, scorer)
        listed = common_answers()
        unlisted = question_pool.answers_beside(listed, UNLISTED_ANSWERS)
        plan = asdict(recipe) | {"text_encoder": public_names(teacher)[0], "data": describe(questions), "seed": seed}
        folder.start(plan | {"teacher": scorer.identity, "answers": digest_of("\n".join(unlisted).encode())})
        targets = answer_scores(scorer, listed + unlisted, questions)

        transformers.set_seed(seed)
        student = _student(recipe, listed, questions, encoder, reader)
        student.model.to(device)
        log = _train(student, unlisted, recipe, questions, targets, folder.checkpoints / "final", seed)
        student.model = with_bilinear_pooling(student.model).to(device)
        student.model.half().float()  # as it is saved

        history = _history(student, scorer, questions, scored, folder.plan)
        history = replace(
            history, data=public_names(pool), scored_data=None if eval is None else public_names(eval), history=log
        )
        if is_main_process():
            _save(student, history, folder.path)
            folder.discard_checkpoints()
        wait_for_everyone()
    return asdict(history)


def _wording(question: str) -> str:
    return re.sub(r"[\W_]+", "", question.casefold())


def read_pool(pool: Data, scored: Sequence[str]) -> QuestionPool:
    """The pool, without the questions that are to be scored."""
    examples = labelled(load_examples(pool))
    barred = set(map(_wording, scored))
    pictures = (file_id(str(key)) for key in picture_keys(examples))
    rows = zip(pictures, examples["question"][:], examples["answer"][:], strict=True)
    kept = [row for row in rows if _wording(row[1]) not in barred]
    if not kept:
        raise InputError("Every question of the pool is also in the data to score on.")
    return QuestionPool(*zip(*kept, strict=True))


def _ask(
    folders: list[Path], pool: QuestionPool, scored: Questions | None, encoder: ImageEncoder, teacher: Grounder
) -> Questions:
    """A view of each picture with its questions, encoded into the cache."""
    barred = set(scored.columns["image_id"] if scored else ())
    sources = {}
    asked = []
    for file in sorted(pictures_in(folders)):
        digest = file_digest(file)
        if digest not in barred:
            name = file_id(file)
            key = f"{digest} as {name}"
            sources[key] = partial(_view, file, name)
            asked += [(key, question) for question in pool.questions_for(name)]
    if not asked:
        raise InputError("There are no pictures to distil on, apart from those to score on.")
    logger.info(f"The teacher answers {len(asked):,} questions about {len(sources):,} pictures.")
    keys, texts = map(list, zip(*asked, strict=True))
    columns: dict[str, list] = {"image_id": keys, "question": texts, "answers": [References()] * len(asked)}
    return Questions(columns, encoded(encoder, teacher, asked, sources), sources)


def _view(file: Path, name: str) -> Image.Image:
    return varied(read_picture(file), name)


@torch.no_grad()
def _student(
    recipe: Recipe, answers: list[str], questions: Questions, encoder: ImageEncoder, reader: QuestionEncoder
) -> Predictor:
    processor = MCANProcessor(reader.load_tokenizer(), encoder, recipe.max_question_length, question_encoder=reader)
    vectors = reader.answer_vectors(processor.text_tokens(answers))
    config = MCANConfig(
        **recipe.config,
        vocab_size=None,
        pad_token_id=processor.tokenizer.pad_token_id,
        word_dim=reader.text_config.hidden_size,
        visual_feat_dim=questions.first_regions().features.shape[1],
        fused_size=vectors.shape[1],
        id2label=dict(enumerate(answers)),
        text_rows=True,
    )
    model = MCANForVisualQuestionAnswering(config)
    model.classifier.weight.copy_(vectors)
    model.classifier.bias.zero_()
    standardize(model, sample_regions(questions))
    return Predictor(model, processor)


def with_bilinear_pooling(model: VQAForAnswering) -> VQAForAnswering:
    """It changes no output until it is fine-tuned."""
    config = copy.deepcopy(model.config)
    config.bilinear_size = config.bilinear_size or 2 * config.hidden_size
    return type(model).starting_from(model, config)[0]


def scores_of(scores: ArrayStore, examples: Sequence[Example]) -> np.ndarray:
    """(examples, answers)."""
    return np.concatenate([scores[score_key(one["image_id"], one["question"])] for one in examples])


@dataclass
class TeachingCollator:
    """Its `labels` are the teacher's log-probabilities."""

    collate: VQACollator
    targets: ArrayStore

    def __call__(self, examples: Sequence[Example]) -> dict[str, Tensor]:
        return self.collate(examples) | {"labels": torch.from_numpy(scores_of(self.targets, examples))}


def _distillation_loss(
    unlisted: AnswerRows, model: MCANForVisualQuestionAnswering, inputs: dict[str, Tensor]
) -> Tensor:
    teacher = inputs["labels"].float()
    logits = model(**inputs | {"labels": None}, extra_answers=unlisted).logits.float()
    return torch.stack([F.cross_entropy(logits / one, (teacher / one).softmax(1)) for one in TEMPERATURES]).sum()


def _train(
    student: Predictor,
    unlisted: list[str],
    recipe: Recipe,
    questions: Questions,
    targets: ArrayStore,
    folder: Path,
    seed: int,
) -> list[dict[str, float]]:
    from .trainer import train_with_recipe  # `Trainer` takes seconds to import

    processor = student.processor
    vectors = processor.answer_vectors(unlisted or [""])
    assert vectors is not None
    vectors = vectors[: len(unlisted)].to(student.model.device)
    loss = partial(_distillation_loss, AnswerRows(unlisted, vectors, vectors.new_zeros(len(unlisted))))
    inputs = VQACollator(processor, None, questions.regions)
    return train_with_recipe(
        student, TrainingSettings.of(recipe), questions, None, folder, seed, TeachingCollator(inputs, targets), loss
    )


def teacher_accuracy(teacher: Grounder, answers: Sequence[str], questions: Questions) -> float:
    """Of its likeliest answer among these."""
    questions = replace(questions, columns=questions.columns | {"choices": [None] * len(questions)})
    scores = answer_scores(teacher, answers, questions)
    best = (answers[int(scores_of(scores, [questions[row]]).argmax())] for row in range(len(questions)))
    return percent(list(map(question_score, best, questions.columns["answers"])))


def _history(
    student: Predictor, teacher: Grounder, questions: Questions, scored: Questions | None, plan: dict
) -> History:
    model = student.model
    scores = None
    if scored:
        scores = summarize(student, scored, Outcome.of(student, scored))
        scores["teacher_accuracy"] = teacher_accuracy(teacher, model.config.answers, scored)
        scores |= {"seen_in_training": 0, "on_known_pictures": 0, "folds": 1}
    digest = weights_digest(model)
    return History(
        plan=plan,
        data=[],
        questions=len(questions),
        parameters=model.num_parameters(),
        weights=digest,
        scored_weights=digest if scores else None,
        scores=scores,
        question_encoder=teacher.name,
        device=model.device.type,
        precision=training_precision(model.device, model.num_parameters(only_trainable=True)),
        teachers={teacher.name: len(questions)},
        is_distilled=True,
    )


def _save(student: Predictor, history: History, output: Path) -> None:
    with saving_model(student.model, student.processor, history, output) as draft:
        write_json(draft / RECORD, asdict(history))
        file = draft / "model.safetensors"
        weights = load_file(file)  # fp16 halves the file, and it loads as fp32
        halved = {name: tensor.half() for name, tensor in weights.items()}
        del weights
        file.write_bytes(save(halved, {"format": "pt"}))
