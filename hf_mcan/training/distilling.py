"""`distill`: pretrains an MCAN to give a teacher's scores, over the encoders of a preset."""

import copy
import re
from collections.abc import Container, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save

from ..answering.predictor import Predictor
from ..building.from_random_weights import sample_regions, standardize
from ..evaluation.scores import question_score
from ..evaluation.summary import Outcome, percent, summarize
from ..features.answer_scores import answer_scores
from ..features.cache import digest_of, file_digest
from ..features.joining import QuestionReader, Questions, encoded
from ..models.answer_head import VQAForAnswering
from ..models.answers import AnswerRows, label_key
from ..models.configuration_mcan import MCANConfig
from ..models.modeling_mcan import MCANForVisualQuestionAnswering
from ..planning.recipes import DEFAULT_PRESET, LONGEST_QUESTION, PRESETS, TINY, Preset, with_settings
from ..planning.settings import Recipe, TrainingSettings
from ..processing.encoder import ImageEncoder
from ..processing.grounder import Grounder
from ..processing.pictures import read_picture
from ..processing.processor import MCANProcessor
from ..processing.question_encoder import BLIP_VQA, QuestionEncoder
from ..questions.answer_list import common_answers
from ..questions.examples import Data, load_examples
from ..questions.image_files import file_id, pictures_in
from ..questions.overview import picture_keys
from ..questions.references import References
from ..questions.splits import FOR_SCORING, labelled, rows_for
from ..saving.history import RECORD, History, public_names, weights_digest
from ..saving.writing import check_replaceable, saving_model
from ..support.devices import AUTO, Device, choose_device, training_precision
from ..support.errors import InputError, check_choice
from ..support.files import Paths, StrPath, as_paths, write_json
from ..support.outputs import claimed, paths_among
from ..support.runtime import is_main_process, logger, wait_for_everyone
from .question_pool import QuestionPool, varied
from .run import describe
from .run_folder import RunFolder
from .teaching import Teaching, scores_of

UNLISTED_ANSWERS = 5000  # they are distilled too, by their text alone, so that any new answer's text serves as its row
VIEWED_AS = " as "  # between a file's digest and its name, which seeds its view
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


@dataclass(frozen=True)
class Distillation:
    """
    Args:
        lookalikes: Each of the pool's own answers is also taught, on so many pictures that are like its own.
    """

    recipe: Recipe
    temperatures: tuple[float, ...]
    lookalikes: int = 0


# By preset. Over the teacher's own encoders, a student has only to do the work of the teacher's decoder.
DISTILLATIONS = {
    DEFAULT_PRESET: Distillation(DISTILLATION, (1, 2)),
    TINY: Distillation(
        replace(
            DISTILLATION,
            config=DISTILLATION.config | {"bilinear_size": 512, "feature_noise": 0.5},
            epochs=2,
            batch_size=256,
        ),
        temperatures=(1,),
        lookalikes=3,
    ),
}


def distill(
    pictures: Paths,
    pool: Data,
    output: StrPath,
    *,
    eval: Data | None = None,
    teacher: StrPath = BLIP_VQA,
    preset: str = DEFAULT_PRESET,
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
            answers to score. None is ever the label of its own picture.
        eval: Data to score the model and its teacher on. None of its pictures or questions is trained on.
        teacher: A BLIP-VQA.
        preset: `balanced` reads through the teacher's encoders, as `mcan-base` does, and `tiny` as `mcan-tiny` does.
        settings: Any field of the recipe or of `MCANConfig`.
        resume: Go on with the run in `output`. The teacher's work is kept in the cache in any case.
    """
    device = choose_device(device)
    check_choice(preset, DISTILLATIONS, "preset to distil")
    changes = ({} if epochs is None else {"epochs": epochs}) | dict(settings or {})
    method = DISTILLATIONS[preset]
    recipe = with_settings(replace(method.recipe, preset=preset), changes)
    with claimed(output):
        folder = RunFolder(output, resume, overwrite)
        if folder.is_finished:
            return folder.record()
        check_replaceable(output, paths_among(pool, eval))

        encoder, reader = _encoders(PRESETS[preset], teacher, device)
        scorer = Grounder.from_name(teacher).to(device).at_its_quickest()
        scored = None
        if eval is not None:
            scored = QuestionReader({}).join(rows_for(FOR_SCORING, load_examples(eval)), encoder, scorer)

        question_pool = read_pool(pool, scored.columns["question"] if scored else [])
        questions = _ask(as_paths(pictures), question_pool, scored, encoder, scorer)
        listed = common_answers()
        unlisted = question_pool.answers_beside(listed, UNLISTED_ANSWERS)
        plan = asdict(recipe) | {"text_encoder": public_names(reader.name)[0]}
        plan |= {"data": describe(questions), "seed": seed}
        folder.start(plan | {"teacher": scorer.identity, "answers": digest_of("\n".join(unlisted).encode())})
        targets = answer_scores(scorer, listed + unlisted, questions)
        places = {label_key(name): place for place, name in enumerate(listed + unlisted)}
        taught = _with_lent_answers(questions, question_pool, method.lookalikes, places)

        transformers.set_seed(seed)
        student = _student(recipe, listed, questions, encoder, reader)
        student.model.to(device)
        teaching = Teaching(targets, places, _text_rows(student, unlisted), method.temperatures)
        log = _train(student, recipe, teaching, taught, folder.checkpoints / "final", seed)
        student.model = with_bilinear_pooling(student.model).to(device)
        student.model.half().float()  # as it is saved

        history = _history(student, scorer, questions, scored, folder.plan)
        history = replace(
            history,
            data=public_names(pool),
            questions=len(taught),
            scored_data=None if eval is None else public_names(eval),
            history=log,
        )
        if is_main_process():
            _save(student, history, folder.path)
            folder.discard_checkpoints()
        wait_for_everyone()
    return asdict(history)


def _encoders(preset: Preset, teacher: StrPath, device: torch.device) -> tuple[ImageEncoder, QuestionEncoder]:
    for_pictures, for_questions = (
        teacher if name in (BLIP_VQA, None) else name for name in (preset.encoder, preset.question_encoder)
    )
    encoder = ImageEncoder.from_name(for_pictures, image_size=preset.image_size)
    reader = QuestionEncoder.from_name(for_questions, preset.question_size)
    return encoder.to(device).at_its_quickest(), reader.to(device).at_its_quickest()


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
            key = f"{digest}{VIEWED_AS}{name}"
            sources[key] = partial(_view, file, name)
            asked += [(key, question) for question in pool.questions_for(name)]
    if not asked:
        raise InputError("There are no pictures to distil on, apart from those to score on.")
    logger.info(f"The teacher answers {len(asked):,} questions about {len(sources):,} pictures.")
    keys, texts = map(list, zip(*asked, strict=True))
    columns: dict[str, list] = {"image_id": keys, "question": texts, "answers": [References()] * len(asked)}
    return Questions(columns, encoded(encoder, teacher, asked, sources), sources)


def _with_lent_answers(questions: Questions, pool: QuestionPool, count: int, known: Container[str]) -> Questions:
    keys = {key.partition(VIEWED_AS)[2]: key for key in questions.sources}
    columns = {name: list(cells) for name, cells in questions.columns.items()}
    for picture, question, answer in pool.lent_to(keys, count):
        if label_key(answer) in known:
            columns["image_id"].append(keys[picture])
            columns["question"].append(question)
            columns["answers"].append(References([answer]))
    return replace(questions, columns=columns)


def _view(file: Path, name: str) -> Image.Image:
    return varied(read_picture(file), name)


@torch.no_grad()
def _student(
    recipe: Recipe, answers: list[str], questions: Questions, encoder: ImageEncoder, reader: QuestionEncoder
) -> Predictor:
    processor = MCANProcessor(reader.load_tokenizer(), encoder, recipe.max_question_length, question_encoder=reader)
    vectors = processor.token_vectors(answers)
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


def _text_rows(student: Predictor, answers: list[str]) -> AnswerRows:
    vectors = student.processor.token_vectors(answers or [""])[: len(answers)].to(student.model.device)
    return AnswerRows(answers, vectors, vectors.new_zeros(len(answers)))


def _train(
    student: Predictor, recipe: Recipe, teaching: Teaching, questions: Questions, folder: Path, seed: int
) -> list[dict[str, float]]:
    from .trainer import train_with_recipe  # `Trainer` takes seconds to import

    return train_with_recipe(student, TrainingSettings.of(recipe), questions, None, folder, seed, teaching)


def teacher_accuracy(teacher: Grounder, answers: Sequence[str], questions: Questions) -> float:
    """Of its likeliest answer among these."""
    questions = replace(questions, columns=questions.columns | {"choices": [None] * len(questions)})
    scores = answer_scores(teacher, answers, questions)
    best = (answers[int(scores_of(scores, questions[row]).argmax())] for row in range(len(questions)))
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
        question_encoder=plan["text_encoder"],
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
