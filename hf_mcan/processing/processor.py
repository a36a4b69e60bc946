"""The one processor of all model families."""

import inspect
import json
import re
import shutil
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from transformers import BatchFeature, PreTrainedConfig, ProcessorMixin
from transformers.dynamic_module_utils import get_relative_import_files

from .detector import DETECTIONS
from .encoder import INT8, ImageEncoder, differ
from .errors import InputError
from .grounder import Grounder
from .pictures import read_picture
from .pretrained import HUB_OPTIONS, without_paths
from .regions import Regions
from .text_models import answer_prompt

MAX_QUESTION_CHARACTERS = 10_000
SURROGATE = re.compile("[\ud800-\udfff]")
ENCODER_FOLDER, GROUNDER_FOLDER = "image_encoder", "grounder"
NEEDS_PICTURES = (
    "This model has a grounder, which needs the pictures themselves and cannot use ready-made regions. "
    "Give it pictures, or train a model with `--preset fast`."
)


class MCANProcessor(ProcessorMixin):
    """Turns questions, and images or ready-made regions, into model inputs.

    Args:
        tokenizer: From `build_tokenizer`, or a pretrained text encoder's own.
        encoder: The frozen image encoder: an `ImageEncoder`, a Hub id or a folder. Without one, only regions are taken.
        max_question_length: Tokens past this are cut, with a warning.
        max_regions: Only the first so many regions of an image are used.
        feature_source: What made the training regions, if not `encoder`. Regions that name another maker are refused.
        grounder: A pretrained VQA model, whose log-probabilities are the model's `grounded_feats`.
        answers: The model's answers, for the grounder to score, and once any have been added.
    """

    model_input_names = ["input_ids", "attention_mask", "visual_feats", "visual_attention_mask", "visual_pos"]

    def __init__(
        self,
        tokenizer: Any,
        encoder: ImageEncoder | dict | str | Path | None = None,
        max_question_length: int = 64,
        max_regions: int | None = None,
        feature_source: str | None = None,
        grounder: Grounder | dict | None = None,
        answers: Sequence[str] = (),
    ) -> None:
        super().__init__(tokenizer)
        if isinstance(encoder, dict):
            encoder = ImageEncoder(**encoder)
        self.encoder = ImageEncoder.from_name(encoder) if isinstance(encoder, str | Path) else encoder
        self.max_question_length = max_question_length
        self.max_regions = max_regions
        self.feature_source = feature_source
        self.grounder = Grounder(**grounder) if isinstance(grounder, dict) else grounder
        self.answers = list(answers)
        self._last_picture: tuple[Any, Regions] | None = None

    def __call__(
        self,
        images: Any = None,
        text: str | Sequence[str] | None = None,
        regions: Any = None,
        return_tensors: str | None = "pt",
        share_images: bool = False,
        padding: Any = True,
        truncation: Any = True,
        max_length: int | None = None,
        choice_mask: torch.Tensor | None = None,
    ) -> BatchFeature:
        """Give one image for each question, or one for all. Questions are always padded and truncated.

        Args:
            images: Or an example, or a batch of them, as `datasets.Dataset.map` gives it.
            share_images: An image that is repeated appears once, and `image_index` says whose it is.
            padding: With "max_length", pad every question to `max_length`, and not to the longest.
            max_length: Cut questions here, in place of `max_question_length`.
        """
        if text is None and isinstance(images, Mapping) and "question" in images:
            options = {"return_tensors": return_tensors, "padding": padding, "max_length": max_length}
            is_one = isinstance(images["question"], str)
            pictures, asked = ([images[name]] if is_one else images[name] for name in ("image", "question"))
            inputs = self(self.cached_regions(pictures, asked), asked, **options)
            return BatchFeature({name: value[0] for name, value in inputs.items()}) if is_one else inputs
        if text is None or (images is None) == (regions is None):
            raise InputError("Give `text`, and either `images` or `regions`.")
        questions = [text] if isinstance(text, str) else list(text)
        if regions is None:
            regions = self.to_regions(images if isinstance(images, list | tuple) else [images])
        elif _is_regions(regions):
            regions = [regions]
        regions = list(regions) * (len(questions) if len(regions) == 1 else 1)
        if len(regions) != len(questions) or not questions:
            raise InputError(f"Got {len(questions)} questions for {len(regions)} images.")

        inputs = self.tokenize(questions, max_length, to_limit=padding == "max_length")
        inputs |= self.ground(regions, questions, choice_mask)
        if choice_mask is not None:
            inputs["choice_mask"] = choice_mask.numpy()
        if share_images:
            distinct = {id(one): one for one in regions}
            rows = {key: row for row, key in enumerate(distinct)}
            inputs["image_index"] = np.array([rows[id(one)] for one in regions])
            regions = list(distinct.values())
        return BatchFeature(inputs | self.pad_regions(regions), tensor_type=return_tensors)

    def cached_regions(self, images: Sequence[Any], questions: Sequence[str]) -> list[Any]:
        """For each image, its regions or else itself. A checkpoint's own code has no cache: `hf_mcan` replaces this."""
        return list(images)

    def token_ids(self, questions: Sequence[str], max_length: int | None = None) -> list[list[int]]:
        """Each question's ids, cut to `max_length` or else `max_question_length`."""
        for question in questions:
            if not isinstance(question, str):
                raise InputError(f"A question must be text, not {type(question).__name__}.")
            if SURROGATE.search(question):
                raise InputError(f"The question {question[:80]!a} has half of a character, such as half an emoji.")
            if len(question) > MAX_QUESTION_CHARACTERS:
                raise InputError(
                    f"A question has {len(question):,} characters; the limit is {MAX_QUESTION_CHARACTERS:,}."
                )
        options = {"split_special_tokens": True, "return_attention_mask": False, "verbose": False}
        ids = self.tokenizer(list(questions), **options).input_ids
        limit = max_length or self.max_question_length
        if any(len(one) > limit for one in ids):
            warnings.warn(f"Questions longer than this model's {limit} tokens are cut short.", stacklevel=1)
            ids = self.tokenizer(list(questions), truncation=True, max_length=limit, **options).input_ids
        return ids

    def tokenize(
        self, questions: Sequence[str], max_length: int | None = None, to_limit: bool = False
    ) -> dict[str, np.ndarray]:
        ids = self.token_ids(questions, max_length)
        lengths = np.array([len(one) for one in ids])
        longest = max_length or self.max_question_length if to_limit else max(lengths.max(), 1)
        mask = np.arange(longest) < lengths[:, None]
        input_ids = np.full(mask.shape, self.tokenizer.pad_token_id)
        input_ids[mask] = [token for one in ids for token in one]
        return {"input_ids": input_ids, "attention_mask": mask.astype(np.int64)}

    def pad_regions(self, regions: Sequence[Any], dtype: Any = np.float32) -> dict[str, np.ndarray]:
        if self.encoder is not None and self.encoder.gives_pixels:
            if not all(hasattr(one, "rgb") for one in regions):
                raise InputError("This model owns its whole image encoder, so it takes pictures and not regions.")
            pixels = torch.from_numpy(np.stack([one.rgb for one in regions]))
            return {"pixel_values": self.encoder.normalizer(pixels).contiguous().numpy()}
        # A checkpoint's own code has its own `Regions` class, so look for the attribute and not the type.
        images = [one if hasattr(one, "features") else Regions(one) for one in regions]
        for identity in {image.encoder for image in images}:
            self.check_source(identity)
        if len(widths := {image.features.shape[1] for image in images}) > 1:
            raise InputError(f"The regions have different widths: {sorted(widths)}.")
        counts = np.array([len(image.features[: self.max_regions]) for image in images])
        mask = np.arange(max(counts.max(), 1)) < counts[:, None]
        features = np.zeros((*mask.shape, widths.pop()), dtype)
        for row, image, count in zip(features, images, counts, strict=True):
            row[:count] = image.features[:count]
        inputs = {"visual_feats": features, "visual_attention_mask": mask.astype(np.int64)}
        boxes = [image.boxes[: self.max_regions] for image in images if image.boxes is not None]
        if len(boxes) == len(images):
            inputs["visual_pos"] = np.zeros((*mask.shape, 4), np.float32)
            inputs["visual_pos"][mask] = np.concatenate(boxes)
        wholes = [image.whole for image in images]
        if all(whole is not None and whole < count for whole, count in zip(wholes, counts, strict=True)):
            inputs["whole_region"] = np.array(wholes)
        return inputs

    def ground(self, regions: Sequence[Any], questions: Sequence[str], choice_mask: Any = None) -> dict[str, Any]:
        """Any grounder's scores. `regions` are from `to_regions`, which encodes the pictures for it."""
        if self.grounder is None:
            return {}
        states = {
            row: one.grounder_state
            for row, one in enumerate(regions)
            if getattr(one, "grounder_state", None) is not None
        }
        asked: dict[int, list[int]] = {}
        for row in (row for row in range(len(regions)) if row not in states):
            if getattr(regions[row], "grounder_image", None) is None:
                raise InputError(NEEDS_PICTURES)
            asked.setdefault(id(regions[row]), []).append(row)
        for rows in asked.values():
            image = regions[rows[0]].grounder_image[None]
            own = self.grounder.encode_questions(image, [questions[row] for row in rows])
            states |= dict(zip(rows, own, strict=True))
        own = [states[row] for row in sorted(states)]
        return {"grounded_feats": self.grounder.with_state(self.grounder.score(own, self.answers, choice_mask), own)}

    def answer_tokens(self, answers: Sequence[str]) -> list[list[int]]:
        """As each would be split inside a question. One with an unknown word has none."""
        texts = [f" {answer.lower()}" for answer in answers]
        rows = self.tokenizer(texts, add_special_tokens=False, verbose=False).input_ids
        return [[] if self.tokenizer.unk_token_id in ids else ids for ids in rows]

    def answer_vectors(self, answers: Sequence[str]) -> torch.Tensor | None:
        """(answers, width) unit vectors in the pictures' space, if the encoder has a text tower."""
        if self.encoder is None or not self.encoder.has_text_tower:
            return None
        vectors = self.encoder.text_vectors([answer_prompt(answer) for answer in answers])
        return torch.nn.functional.normalize(torch.stack(list(vectors)), dim=-1)

    def check_source(self, identity: str | None) -> None:
        expected = self.feature_source if self.encoder is None else self.encoder.identity
        if identity and expected and differ(identity, expected):
            raise InputError(f"The model was trained on {expected}, and these features come from {identity}.")
        if identity and expected and (INT8 in identity) != (INT8 in expected):
            warnings.warn(f"These features have another precision than the model's own: {identity}.", stacklevel=1)

    def to_regions(self, images: Sequence[Any], timeout: float | None = None) -> list[Any]:
        """Encode each distinct image once, and let ready-made regions through.

        The last picture's regions are kept, so that further questions about it do not encode it again.
        """
        keys = [image if isinstance(image, str | Path) else id(image) for image in images]
        found = dict(zip(keys, images, strict=True))
        if not (unencoded := [key for key, image in found.items() if self._is_picture(image)]):
            return list(images)
        if self.encoder is None:
            raise InputError(
                "This model was trained on ready-made regions and has no image encoder. Give it regions made the same "
                "way, or train one with an encoder."
            )
        parts, contents, known = self._frozen_parts(), {}, dict([self._last_picture] if self._last_picture else [])
        new: dict[tuple, dict[int, np.ndarray]] = {}
        for key in unencoded:
            opened = read_picture(found[key], timeout, self.encoder.least_side)
            pixels = {size: part.resize(opened) for size, part in {one.image_size: one for one in parts}.items()}
            contents[key] = (*(part.identity for part in parts), *(one.tobytes() for one in pixels.values()))
            new |= {} if contents[key] in known else {contents[key]: pixels}
        known.update(zip(new, self._encode(self.encoder, list(new.values())) if new else (), strict=True))
        self._last_picture = (last := contents[unencoded[-1]]), known[last]
        return [known[contents[key]] if key in contents else found[key] for key in keys]

    def _encode(self, encoder: ImageEncoder, pictures: list[dict[int, np.ndarray]]) -> Iterable[Any]:
        """Each picture is given by the sizes that are needed of it."""
        regions: Iterable = encoder.encode(one[encoder.image_size] for one in pictures)  # lazily
        if (grounder := self.grounder) is None:
            return regions
        images = grounder.encode_images([one[grounder.image_size] for one in pictures])
        regions = grounder.regions(images, encoder) if grounder.has_tower_of(encoder) else regions
        return [replace(one, grounder_image=image) for one, image in zip(regions, images, strict=True)]

    def _is_picture(self, image: Any) -> bool:
        """A bare 2-D array of floats is regions only if there is no encoder, or it has as many as the encoder gives."""
        if not isinstance(image, np.ndarray) or not _is_regions(image) or self.encoder is None:
            return not _is_regions(image)
        return len(image) not in (self.max_regions, self.encoder.grid**2 + 1 if self.encoder.grid else DETECTIONS)

    def to(self, device: torch.device | str) -> Self:
        """Choose where images are encoded."""
        for part in self._frozen_parts():
            part.to(device)
        return self

    def _frozen_parts(self) -> list[ImageEncoder]:
        return [part for part in (self.encoder, self.grounder) if part]

    def _subfolder(self, part: ImageEncoder) -> str:
        """Where a part from a local folder is copied to. One checkpoint is copied once."""
        return GROUNDER_FOLDER if self.grounder and self.grounder.revision == part.revision else ENCODER_FOLDER

    def to_dict(self) -> dict[str, Any]:
        encoder, grounder = (
            part and part.to_dict() | ({"name": self._subfolder(part)} if part.is_local else {})
            for part in (self.encoder, self.grounder)
        )
        return {
            "processor_class": MCANProcessor.__name__,
            "auto_map": {"AutoProcessor": f"processor.{MCANProcessor.__name__}"},
            "encoder": encoder,
            "grounder": grounder,
            "answers": self.answers,
            "max_question_length": self.max_question_length,
            "max_regions": self.max_regions,
            "feature_source": self.feature_source,
        }

    def save_pretrained(self, save_directory: str | Path, push_to_hub: bool = False, **kwargs: Any) -> Any:
        """Also copy the processor's code, and an encoder that came from a local folder."""
        folder = Path(save_directory)
        folder.mkdir(parents=True, exist_ok=True)
        source = inspect.getfile(MCANProcessor)
        for file in (source, *get_relative_import_files(source)):
            shutil.copyfile(file, folder / Path(file).name)
        for part in self._frozen_parts():
            if part.is_local:
                part.copy_to(folder / self._subfolder(part))
        files = super().save_pretrained(str(folder))
        _forget_local_paths(folder / "tokenizer_config.json")
        if push_to_hub:
            self.push_to_hub(kwargs.pop("repo_id", folder.name), **kwargs)
        return files

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: str | Path, **kwargs: Any) -> Any:
        loaded = super().from_pretrained(pretrained_model_name_or_path, **kwargs)
        hub = {key: kwargs[key] for key in (*HUB_OPTIONS, "revision") if key in kwargs}
        processor, subfolder = loaded[0] if isinstance(loaded, tuple) else loaded, kwargs.get("subfolder", "")
        if processor.grounder and not processor.answers:  # format 1 had them in the model's config alone
            config = PreTrainedConfig.get_config_dict(pretrained_model_name_or_path, subfolder=subfolder, **hub)[0]
            processor.answers = [config["id2label"][str(index)] for index in range(len(config["id2label"]))]
        for part in processor._frozen_parts():
            part._hub = {key: value for key, value in hub.items() if key in HUB_OPTIONS}
            if part.is_local and part.name in (ENCODER_FOLDER, GROUNDER_FOLDER):
                part.find_in(str(pretrained_model_name_or_path), Path(subfolder, part.name), hub)
        return loaded

    @classmethod
    def register_for_auto_class(cls, auto_class: str = "AutoProcessor") -> None:
        """Nothing to do: the code is always saved."""


def _is_regions(value: Any) -> bool:
    """A 2-D array of floats is an image's regions. One of integers is a grey picture."""
    if isinstance(value, np.ndarray):
        return value.ndim == 2 and value.dtype.kind == "f"
    if isinstance(value, torch.Tensor):
        return value.ndim == 2
    return hasattr(value, "features") or hasattr(value, "rgb")


def _forget_local_paths(file: Path) -> None:
    """Tokenizers record the files that they were read from, which are no one else's business."""
    settings = json.loads(file.read_text(encoding="utf-8"))
    file.write_text(json.dumps(without_paths(settings), indent=2, ensure_ascii=False), encoding="utf-8")
