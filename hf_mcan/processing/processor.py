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
from .question_encoder import QuestionEncoder
from .regions import Regions
from .text_models import answer_prompt

MAX_QUESTION_CHARACTERS = 10_000
SURROGATE = re.compile("[\ud800-\udfff]")
ENCODER_FOLDER = "image_encoder"
PART_FOLDERS = (ENCODER_FOLDER, QuestionEncoder.saved_as, Grounder.saved_as)
AUTHORS_LENGTHS = (14, 26)  # at which the papers cut questions
LEADING_ARTICLE = re.compile(r"^(a|an|the) (?=\w\w)", re.IGNORECASE)
NEEDS_PICTURES = (
    "This model's question encoder needs the pictures themselves, and cannot use ready-made regions. "
    "Give it pictures, or train a model with `--preset fast`."
)


class MCANProcessor(ProcessorMixin):
    """Turns questions, and images or ready-made regions, into model inputs.

    Args:
        tokenizer: From `build_tokenizer`, or a pretrained text encoder's own.
        encoder: The frozen image encoder: an `ImageEncoder`, a Hub id or a folder. Without one, only regions are taken.
        max_question_length: A question of more tokens is refused.
        max_regions: Only the first so many regions of an image are used.
        feature_source: What made the training regions, if not `encoder`. Regions that name another maker are refused.
        grounder: The settings of a stored ensemble's grounder, which takes the place of `question_encoder`.
        answers: The model's answers, once any have been added to it.
        question_encoder: A frozen encoder that reads each question with its picture, and gives `text_feats`.
        cuts_questions: Cut a long question, as the papers do. By default, only at the lengths that they use.
        is_unmixed: Its model is a stored ensemble after `unmix`, which loading an adapter has to repeat.
    """

    model_input_names = ["input_ids", "attention_mask", "visual_feats", "visual_attention_mask", "visual_pos"]

    def __init__(
        self,
        tokenizer: Any,
        encoder: ImageEncoder | dict | str | Path | None = None,
        max_question_length: int = 64,
        max_regions: int | None = None,
        feature_source: str | None = None,
        grounder: dict | None = None,
        answers: Sequence[str] = (),
        question_encoder: QuestionEncoder | dict | None = None,
        cuts_questions: bool | None = None,
        is_unmixed: bool = False,
    ) -> None:
        super().__init__(tokenizer)
        if isinstance(encoder, dict):
            encoder = ImageEncoder(**encoder)
        self.encoder = ImageEncoder.from_name(encoder) if isinstance(encoder, str | Path) else encoder
        self.max_question_length = max_question_length
        self.max_regions = max_regions
        self.feature_source = feature_source
        if isinstance(question_encoder, dict):
            question_encoder = QuestionEncoder(**question_encoder)
        self.question_encoder = Grounder.stored(grounder) if grounder else question_encoder
        self.cuts_questions = max_question_length in AUTHORS_LENGTHS if cuts_questions is None else cuts_questions
        self.is_unmixed = is_unmixed
        self.answers = list(answers)
        self._last_picture: tuple[Any, Regions] | None = None
        self._has_cut = False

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
        """Give one image for each question, or one for all. Questions are always padded.

        Args:
            images: Or an example, or a batch of them, as `datasets.Dataset.map` gives it.
            share_images: An image that is repeated appears once, and `image_index` says whose it is.
            padding: With "max_length", pad every question to `max_length`, and not to the longest.
            max_length: Cut questions here, as a tokenizer would.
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
        inputs |= self.read_with_pictures(regions, questions, inputs["input_ids"].shape[1], choice_mask)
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
        """Each question's ids. With `max_length`, they are cut there."""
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
        long = [(question, len(own)) for question, own in zip(questions, ids, strict=True) if len(own) > limit]
        if not long:
            return ids
        if max_length is None and not self.cuts_questions:
            question, length = long[0]
            raise InputError(
                f"The question {question[:80]!r}... has {length:,} tokens, and this model reads {limit}. Shorten it."
            )
        if max_length is None and not self._has_cut:
            warnings.warn(f"As in this model's paper, questions are cut after {limit} tokens.", stacklevel=1)
            self._has_cut = True
        return self.tokenizer(list(questions), truncation=True, max_length=limit, **options).input_ids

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

    def read_with_pictures(
        self, regions: Sequence[Any], questions: Sequence[str], words: int, choice_mask: torch.Tensor | None = None
    ) -> dict[str, np.ndarray]:
        """What any question encoder gives. `regions` are from `to_regions`, which encodes the pictures for it."""
        if self.question_encoder is None:
            return {}
        states: list[Any] = [getattr(one, "word_states", None) for one in regions]
        rows_by_picture: dict[int, list[int]] = {}
        for row in (row for row, own in enumerate(states) if own is None):
            if getattr(regions[row], "patches", None) is None:
                raise InputError(NEEDS_PICTURES)
            rows_by_picture.setdefault(id(regions[row]), []).append(row)
        for rows in rows_by_picture.values():
            patches = regions[rows[0]].patches[None]
            read = self.question_encoder.encode_questions(patches, [questions[row] for row in rows])
            for row, own in zip(rows, read, strict=True):
                states[row] = own
        return self.question_encoder.model_inputs(states, words, self.answers, choice_mask)

    @property
    def gives_word_states(self) -> bool:
        return type(self.question_encoder) is QuestionEncoder

    def check_readable(self, choices: Sequence[str]) -> None:
        """A choice that is scored by its tokens alone must not have unknown ones, which all look alike."""
        if not self.gives_word_states:
            return
        for choice, tokens in zip(choices, self.text_tokens(choices), strict=True):
            if self.tokenizer.unk_token_id in tokens:
                raise InputError(
                    f"The model cannot read the choice {choice[:80]!r}. Write it in English, or fine-tune the model "
                    "on examples that have it as their answer."
                )

    def text_tokens(self, answers: Sequence[str]) -> list[list[int]]:
        """Those from which the question encoder makes each answer's vector."""
        texts = [LEADING_ARTICLE.sub("", answer.replace("_", " ")) for answer in answers]
        rows = self.tokenizer(texts, add_special_tokens=False, split_special_tokens=True, verbose=False).input_ids
        return [tokens or [self.tokenizer.unk_token_id] for tokens in rows]

    def answer_tokens(self, answers: Sequence[str]) -> list[list[int]]:
        """As each would be split inside a question. One with an unknown word has none."""
        texts = [f" {answer.lower()}" for answer in answers]
        rows = self.tokenizer(texts, add_special_tokens=False, verbose=False).input_ids
        return [[] if self.tokenizer.unk_token_id in ids else ids for ids in rows]

    def answer_vectors(self, answers: Sequence[str]) -> torch.Tensor | None:
        """(answers, width) unit vectors, from the image encoder's text tower or else from the question encoder."""
        if self.encoder is None or not self.encoder.has_text_tower:
            reader = self.question_encoder if self.gives_word_states else None
            return reader.answer_vectors(self.text_tokens(answers)) if reader else None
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
        for image in found.values():
            self._check_bare_regions(image)
        if not (unencoded := [key for key, image in found.items() if not _is_regions(image)]):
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
        if (reader := self.question_encoder) is None:
            return regions
        patches = reader.encode_images([one[reader.image_size] for one in pictures])
        if reader.has_tower_of(encoder):
            regions = reader.regions(patches, encoder)
        return [replace(one, patches=own) for one, own in zip(regions, patches, strict=True)]

    def _check_bare_regions(self, image: Any) -> None:
        """A 2-D array of floats is always regions. It names no encoder, so only its length can show a mistake."""
        if self.encoder is None or not isinstance(image, np.ndarray | torch.Tensor) or not _is_regions(image):
            return
        count = self.encoder.grid**2 + 1 if self.encoder.grid else DETECTIONS
        as_picture = "If it is a grey picture, give it as a PIL image."
        if self.question_encoder is not None:
            raise InputError(f"A 2-D array of floats is regions. {NEEDS_PICTURES} {as_picture}")
        if len(image) not in (count, self.max_regions) and not self.encoder.tuned_blocks:
            raise InputError(
                f"A 2-D array of floats is regions, and this model takes {count}, not {len(image)}. {as_picture}"
            )

    def resize(self, image_size: int | None, grid: int | None) -> None:
        """Let the frozen encoders see pictures at another size, or in another grid."""
        self.encoder = self.encoder and self.encoder.resized(image_size, grid)
        self.question_encoder = self.question_encoder and self.question_encoder.resized(image_size, None)

    def to(self, device: torch.device | str) -> Self:
        """Choose where images are encoded."""
        for part in self._frozen_parts():
            part.to(device)
        return self

    def _frozen_parts(self) -> list[ImageEncoder]:
        return [part for part in (self.encoder, self.question_encoder) if part]

    def _subfolder(self, part: ImageEncoder) -> str:
        """Where a part from a local folder is copied to. One checkpoint is copied once."""
        reader = self.question_encoder
        return reader.saved_as if reader and reader.revision == part.revision else ENCODER_FOLDER

    def _settings_of(self, part: ImageEncoder) -> dict[str, Any]:
        return part.to_dict() | ({"name": self._subfolder(part)} if part.is_local else {})

    def to_dict(self) -> dict[str, Any]:
        reader = self.question_encoder
        return {
            "processor_class": MCANProcessor.__name__,
            "auto_map": {"AutoProcessor": f"processor.{MCANProcessor.__name__}"},
            "encoder": self.encoder and self._settings_of(self.encoder),
            **({reader.saved_as: self._settings_of(reader)} if reader else {}),
            **({"is_unmixed": True} if self.is_unmixed else {}),
            "cuts_questions": self.cuts_questions,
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
        if (
            isinstance(processor.question_encoder, Grounder) and not processor.answers
        ):  # format 1 had them in the model's config alone
            config = PreTrainedConfig.get_config_dict(pretrained_model_name_or_path, subfolder=subfolder, **hub)[0]
            processor.answers = [config["id2label"][str(index)] for index in range(len(config["id2label"]))]
        for part in processor._frozen_parts():
            part._hub = {key: value for key, value in hub.items() if key in HUB_OPTIONS}
            if part.is_local and part.name in PART_FOLDERS:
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
        return value.ndim == 2 and value.is_floating_point()
    return hasattr(value, "features") or hasattr(value, "rgb")


def _forget_local_paths(file: Path) -> None:
    """Tokenizers record the files that they were read from, which are no one else's business."""
    settings = json.loads(file.read_text(encoding="utf-8"))
    file.write_text(json.dumps(without_paths(settings), indent=2, ensure_ascii=False), encoding="utf-8")
