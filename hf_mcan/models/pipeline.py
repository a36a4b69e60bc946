"""The visual question answering pipeline. It lives beside the models so that it is copied into every checkpoint."""

from collections.abc import Iterable, Iterator, Mapping, Sized
from itertools import islice
from typing import Any

import torch
from transformers import AutoModelForVisualQuestionAnswering, Pipeline, PreTrainedModel, ProcessorMixin, pipelines

from .abstention import Answers, Thresholds
from .answers import Offer, checked
from .layers import ModelInputError, fast_kernels

TASK = "mcan-vqa"
REVIVED_TASKS = ("visual-question-answering", "vqa")
DEFAULT_BATCH_SIZE = 32
UNSET: Any = ...


class VQAPipeline(Pipeline):
    """Answers questions about images. Each answer is a list of `{"score", "answer"}`, best first.

    Call it with an image and a question; a dict with those two keys; a list, generator or data set of such dicts; or a
    list on either side. Two lists give every pair, with the questions as the outer loop. A generator of images is
    read lazily, with the images as the outer loop. An image is a PIL image, a path, a URL, base64 text or ready-made
    regions. `top_k=None` gives every answer.

    `candidate_labels`, or a dict's own `choices`, are the only answers that may be given, and need not be known ones.
    `threshold` leaves out answers that score less, so that an empty list means that the model does not know. Among
    choices it goes by their scores against all the model's answers, before they are made to sum to 1.
    `precision`, such as 95, sets the thresholds at which that percentage of the answers is right.

    If the picture or the question is unlike the model's training data, each answer has the key `unfamiliar`, and none
    passes a threshold. An empty list's `withheld` attribute says why it is empty.
    """

    _load_processor = True
    _load_tokenizer = _load_image_processor = _load_video_processor = _load_feature_extractor = False

    def __init__(
        self, model: PreTrainedModel, *args: object, device: torch.device | str | int | None = None, **kwargs: object
    ) -> None:
        if not hasattr(model, "top_answers"):
            raise ModelInputError(
                f"This pipeline runs the models of hf_mcan, and {type(model).__name__} is not one. Leave out `model` "
                "to get the pretrained one."
            )
        if device is None and torch.backends.mps.is_available() and not getattr(model, "hf_device_map", None):
            device = model.device  # Apple's GPUs keep a kernel for each shape, so they are taken only when named
        super().__init__(model, *args, device=device, **kwargs)
        self.processor: ProcessorMixin = (model.adapters_processor or self.processor).to(self.device)

    def __call__(self, image: Any = None, question: Any = None, **kwargs: Any) -> Any:
        batch_size = kwargs.pop("batch_size", None) or self._batch_size or DEFAULT_BATCH_SIZE
        kwargs.pop("num_workers", None)  # any pipeline takes it, and here a batch's pictures are encoded together
        if image is None:
            raise ModelInputError("Give an image and a question.")
        if question is None:
            single = isinstance(image, Mapping)
            pairs = [image] if single else image
        else:
            single = not (_is_many(image) or _is_many(question))
            pairs = _pairs(image if _is_many(image) else [image], question if _is_many(question) else [question])
        if not _is_many(pairs):
            raise ModelInputError("Give a question with the image, or dicts with the keys 'image' and 'question'.")

        preprocess, _, postprocess = self._sanitize_parameters(**kwargs)
        after = self._postprocess_params | postprocess
        after["thresholds"] = Thresholds.of(self.model, after.pop("threshold", None), after.pop("precision", None))
        answers = self._answer(_each(pairs), batch_size, self._preprocess_params | preprocess, after)
        if single:
            return next(answers)
        return list(answers) if isinstance(pairs, Sized) else answers

    def _answer(self, pairs: Iterator, batch_size: int, preprocess: dict, postprocess: dict) -> Iterator[Answers]:
        # The inherited loop preprocesses pairs one by one, and so would encode a picture for each of its questions.
        while batch := list(islice(pairs, batch_size)):
            yield from self.run_single(batch, preprocess, {}, postprocess)

    def _sanitize_parameters(
        self,
        top_k: int | None = UNSET,
        timeout: float | None = None,
        candidate_labels: str | Iterable[str] | None = None,
        threshold: float | None = None,
        precision: float | None = None,
    ) -> tuple[dict, dict, dict]:
        if top_k not in (UNSET, None) and top_k < 1:
            raise ModelInputError(f"top_k must be at least 1, not {top_k}.")
        before = {"timeout": timeout, "candidate_labels": checked(candidate_labels)}
        after: dict = _given({"threshold": threshold, "precision": precision})
        return _given(before), {}, after if top_k is UNSET else after | {"top_k": top_k}

    def preprocess(
        self, pairs: list[Mapping], timeout: float | None = None, candidate_labels: list[str] | None = None
    ) -> dict:
        if not all(isinstance(pair, Mapping) and "image" in pair and "question" in pair for pair in pairs):
            raise ModelInputError("Give a question with the image, or dicts with the keys 'image' and 'question'.")
        images, questions = ([pair[key] for pair in pairs] for key in ("image", "question"))
        choices = [checked(pair.get("candidate_labels") or pair.get("choices") or candidate_labels) for pair in pairs]
        with fast_kernels(self.device):
            regions = self.processor.to_regions(images, timeout)
            offer = Offer(self.model, self.processor, choices)
            batch = offer.encode(regions, questions, choices)
        return {"batch": batch, "offer": offer, "choices": choices, "questions": questions}

    def _forward(self, inputs: dict) -> dict:
        batch = inputs.pop("batch")
        return inputs | {"output": dict(inputs["offer"].run(batch, inputs["choices"]))}

    def postprocess(self, outputs: dict, thresholds: Thresholds, top_k: int | None = 5) -> list[Answers]:
        ranked = outputs["offer"].rank(outputs["output"], outputs["choices"], top_k)
        return list(map(thresholds.apply, ranked, outputs["questions"]))

    def save_pretrained(self, save_directory: str, **kwargs: object) -> None:
        # The inherited method leaves out the processor's settings.
        self.model.save_pretrained(save_directory, **kwargs)
        self.processor.save_pretrained(save_directory)

    def push_to_hub(self, repo_id: str, **kwargs: object) -> str:
        return self.model.push_to_hub(repo_id, self.processor, **kwargs)


def _given(options: dict) -> dict:
    return {name: value for name, value in options.items() if value is not None}


def _pairs(images: Iterable, questions: Iterable[str]) -> Iterable[dict]:
    questions = list(_each(questions))
    if not isinstance(images, Sized):
        return ({"image": image, "question": text} for image in images for text in questions)
    images = list(_each(images))
    return [{"image": image, "question": text} for text in questions for image in images]


def _is_many(value: object) -> bool:
    """Whether this is a collection of inputs. Arrays and open files are single images or regions."""
    if isinstance(value, str | bytes | Mapping) or getattr(value, "ndim", 0) > 1 or hasattr(value, "read"):
        return False
    return isinstance(value, Iterable) or (isinstance(value, Sized) and hasattr(value, "__getitem__"))


def _each(many: Any) -> Iterator:
    """A torch `Dataset` has a length, and need not raise `IndexError` past it."""
    return iter(many) if isinstance(many, Iterable) else map(many.__getitem__, range(len(many)))


def register_tasks(default_model: str | None = None) -> None:
    """Register our task, and bring back the two names that `transformers` removed unless someone else has them."""
    registry = pipelines.PIPELINE_REGISTRY
    if TASK not in registry.supported_tasks:
        registry.register_pipeline(TASK, VQAPipeline, pt_model=AutoModelForVisualQuestionAnswering, type="multimodal")
    if default_model is not None:
        registry.supported_tasks[TASK]["default"] = {"model": (default_model, "main")}
    for name in REVIVED_TASKS:
        if name not in registry.supported_tasks:
            getattr(pipelines, "REMOVED_TASKS", {}).pop(name, None)
            registry.task_aliases.setdefault(name, TASK)
