"""`demo`: trains on easy-VQA (Victor Zhou, MIT licence), scores its test questions and answers one."""

from pathlib import Path
from typing import Any

from ..answering.explanation import ask
from ..evaluation.evaluating import evaluate
from ..support.devices import AUTO, Device
from ..support.errors import need
from ..support.files import StrPath
from .run import train

ENCODER = "microsoft/resnet-18"


def demo(
    output: StrPath = "demo-model", *, train_images: int = 1500, test_images: int = 1000, device: Device = AUTO
) -> dict[str, Any]:
    """Use the questions about the first `train_images` of 4,000 pictures and the first `test_images` of 1,000.

    Returns the `scores`, and a test `image` and `question` with their `answers`. A second call reuses the model.
    """
    easy_vqa = need("easy_vqa", "demo")
    training = _examples(easy_vqa.get_train_questions(), easy_vqa.get_train_image_paths(), train_images)
    test = _examples(easy_vqa.get_test_questions(), easy_vqa.get_test_image_paths(), test_images)
    # The pictures are 64-pixel shapes and the questions have 26 words, so small encoders are enough.
    options: dict[str, Any] = {"encoder": ENCODER, "image_size": 128, "text_encoder": "none", "epochs": 8}
    train(training, output, settings={"final_fit": False}, resume=True, device=device, **options)
    example = next(row for row in test if row["question"].startswith("what"))
    return {
        "scores": evaluate(output, test, device=device),
        "image": example["image"],
        "question": example["question"],
        "answers": ask(output, Path(example["image"]), example["question"], top_k=3, device=device),
    }


def _examples(columns: tuple[list, list, list], paths: dict[int, str], images: int) -> Any:
    from datasets import Dataset

    return Dataset.from_list(
        [
            {"image": paths[image], "question": question, "answer": answer}
            | {"answer_type": "yes/no" if answer in ("yes", "no") else "shape or colour"}
            for question, answer, image in zip(*columns, strict=True)
            if image < images
        ]
    )
