"""`demo`: asks the pretrained model about a photograph, and fine-tunes it on easy-VQA (Victor Zhou, MIT licence)."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..answering.explanation import ask
from ..answering.predictor import Predictor
from ..evaluation.evaluating import evaluate
from ..models.abstention import Answer
from ..planning.recipes import DEFAULT_PRESET, PRESETS
from ..support.devices import AUTO, Device
from ..support.errors import need
from ..support.files import StrPath
from .run import train

if TYPE_CHECKING:
    from datasets import Dataset

PHOTOGRAPH = Path(__file__).with_name("coffee.jpg")  # by Rachel Michetti, CC0
QUESTIONS = ("What is in the cup?", "What color is the saucer?", "Is there a fork?", "What utensil is next to the cup?")

Answers = list[Answer]


def demo(
    output: StrPath = "demo-model",
    *,
    train_images: int = 300,
    test_images: int = 100,
    device: Device = AUTO,
    on_answer: Callable[[str, Answers], None] = lambda question, answers: None,
) -> dict[str, Any]:
    """Use the questions about the first `train_images` of 4,000 pictures and the first `test_images` of 1,000.

    `on_answer` is given each question about the photograph, with its answers, before any training. Returns the file of
    the last one's `heatmap`, the fine-tuned model's `scores`, and a test `image` and `question` with their `answers`.
    A second call reuses the model.
    """
    easy_vqa = need("easy_vqa", "demo")
    need("matplotlib", "demo")
    heatmap = Path(f"{Path(output).resolve()}-heatmap.png")
    pretrained = Predictor.load(PRESETS[DEFAULT_PRESET].start, device)
    for question in QUESTIONS:
        plot = heatmap if question == QUESTIONS[-1] else None
        on_answer(question, ask((pretrained.model, pretrained.processor), PHOTOGRAPH, question, top_k=3, plot=plot))
    del pretrained

    training = _examples(easy_vqa.get_train_questions(), easy_vqa.get_train_image_paths(), train_images)
    test = _examples(easy_vqa.get_test_questions(), easy_vqa.get_test_image_paths(), test_images)
    train(training, output, settings={"final_fit": False}, resume=True, device=device)
    example = next(row for row in test if row["question"].startswith("what"))
    return {
        "heatmap": heatmap,
        "scores": evaluate(output, test, device=device),
        "image": example["image"],
        "question": example["question"],
        "answers": ask(output, Path(example["image"]), example["question"], top_k=3, device=device),
    }


def _examples(columns: tuple[list, list, list], paths: dict[int, str], images: int) -> "Dataset":
    from datasets import Dataset

    return Dataset.from_list(
        [
            {"image": paths[image], "question": question, "answer": answer}
            | {"answer_type": "yes/no" if answer in ("yes", "no") else "shape or colour"}
            for question, answer, image in zip(*columns, strict=True)
            if image < images
        ]
    )
