"""The one processor of all model families."""

import inspect
import json
import re
import shutil
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from transformers import BatchFeature, PreTrainedConfig, PreTrainedTokenizerBase, ProcessorMixin
from transformers.dynamic_module_utils import get_relative_import_files

from .blip import BlipQuestionEncoder  # noqa: F401  (it registers the default encoders)
from .encoder import FrozenEncoder, ImageEncoder, answer_prompt, differ, encoder_from
from .errors import InputError
from .pictures import Picture, read_picture
from .pretrained import HUB_OPTIONS, without_paths
from .question_encoder import QuestionEncoder, equal_batches
from .regions import Pixels, Regions, as_regions, pad_regions

FORMAT_VERSION = 6
MAX_QUESTION_CHARACTERS = 10_000
SURROGATE = re.compile("[\ud800-\udfff]")
PART_FOLDERS = ("image_encoder", "question_encoder", "grounder")  # where local encoders are copied to
PROCESSOR_WITH_PARTS = "processor_with_parts"  # the module that is written for a checkpoint that has optional parts
LEADING_ARTICLE = re.compile(r"^(a|an|the) (?=\w\w|\d)", re.IGNORECASE)
NEEDS_PICTURES = (
    "This model's question encoder needs the pictures themselves, and cannot use ready-made regions. "
    "Give it pictures, or train a model with `--preset fast`."
)

Encoded = Regions | Pixels


class Cache:
    """What the frozen encoders gave earlier. This one is empty, and `hf_mcan` registers one that reads its stores."""

    def regions(self, processor: "MCANProcessor", image: object) -> Regions | None:
        """The regions of a picture's file."""
        return None

    def question_inputs(
        self, processor: "MCANProcessor", images: Sequence[object], questions: Sequence[str], offered: Tensor | None
    ) -> list[np.ndarray | None]:
        """What the question encoder gave for each question, if its image has a `digest`."""
        return [None] * len(questions)


# A checkpoint's own code has these two. `hf_mcan` registers a cache on disk, and the upgrader of stored settings.
HOOKS: dict[str, Callable] = {"cache": Cache, "upgrade": lambda settings, read_config: settings}


def register_hook(name: str, hook: Callable) -> None:
    HOOKS[name] = hook


class MCANProcessor(ProcessorMixin):
    """Turns questions, and images or ready-made regions, into model inputs.

    Args:
        tokenizer: From `build_tokenizer`, or a pretrained text encoder's own.
        encoder: The frozen image encoder: an `ImageEncoder`, a Hub id or a folder. Without one, only regions are taken.
        max_question_length: A question of more tokens is refused.
        max_regions: Only the first so many regions of an image are used.
        feature_source: What made the training regions, if not `encoder`. Regions that name another maker are refused.
        question_encoder: A frozen encoder that reads each question, perhaps with its picture, and gives `text_feats`.
        answers: The model's answers, once any have been added to it.
        cuts_questions: Cut a long question, as the papers do, and do not refuse it.
        is_unmixed: Its model is a stored ensemble after `unmix`, which loading an adapter has to repeat.
    """

    model_input_names = ["input_ids", "attention_mask", "visual_feats", "visual_attention_mask", "visual_pos"]

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        encoder: ImageEncoder | dict | str | Path | None = None,
        max_question_length: int = 64,
        max_regions: int | None = None,
        feature_source: str | None = None,
        question_encoder: QuestionEncoder | dict | None = None,
        answers: Sequence[str] = (),
        cuts_questions: bool = False,
        is_unmixed: bool = False,
    ) -> None:
        super().__init__(tokenizer)
        if isinstance(encoder, str | Path):
            encoder = ImageEncoder.from_name(encoder)
        self.encoder: ImageEncoder | None = encoder_from(encoder) if isinstance(encoder, dict) else encoder
        self.question_encoder: QuestionEncoder | None = (
            encoder_from(question_encoder) if isinstance(question_encoder, dict) else question_encoder
        )
        self.max_question_length = max_question_length
        self.max_regions = max_regions
        self.feature_source = feature_source
        self.answers = list(answers)
        self.cuts_questions = cuts_questions
        self.is_unmixed = is_unmixed
        self.cache = HOOKS["cache"]()
        self._last_picture: dict[tuple, Encoded] = {}
        self._has_cut = False

    def __call__(
        self,
        images: Any = None,
        text: str | Sequence[str] | None = None,
        regions: Any = None,
        return_tensors: str | None = "pt",
        share_images: bool = False,
        padding: bool | str = True,
        truncation: bool | str = True,
        max_length: int | None = None,
        choice_mask: Tensor | None = None,
        dtype: type | None = np.float32,
    ) -> BatchFeature:
        """Give one image for each question, or one for all. Questions are always padded.

        Args:
            images: Or an example, or a batch of them, as `datasets.Dataset.map` gives it. Their files are looked for
                in the cache.
            share_images: An image that is repeated appears once, and `image_index` says whose it is.
            padding: With "max_length", pad every question to `max_length`, and not to the longest.
            max_length: Cut questions here, as a tokenizer would.
            dtype: The type of the features. With None, a store's fp16 is left for the model to widen on its device.
        """
        is_one_example = False
        if text is None and isinstance(images, Mapping) and "question" in images:
            text = images["question"]
            is_one_example = isinstance(text, str)
            columns = {name: [images[name]] for name in ("image", "question")} if is_one_example else images
            images = self._from_cache(columns["image"], columns["question"], choice_mask)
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
        if self.question_encoder is not None:
            read = self._read_questions(self.question_encoder, regions, questions, choice_mask)
            inputs |= self.question_encoder.batch(read, inputs["input_ids"].shape[1], dtype)
        if choice_mask is not None:
            inputs["choice_mask"] = choice_mask.numpy()
        if share_images:
            distinct = {id(one): one for one in regions}
            rows = {key: row for row, key in enumerate(distinct)}
            inputs["image_index"] = np.array([rows[id(one)] for one in regions])
            regions = list(distinct.values())
        batch = BatchFeature(inputs | self.pad_regions(regions, dtype), tensor_type=return_tensors)
        return BatchFeature({name: value[0] for name, value in batch.items()}) if is_one_example else batch

    def _from_cache(self, images: Sequence, questions: Sequence[str], offered: Tensor | None) -> list:
        """Each image, or its regions if the cache has all that its question needs."""
        found = [self.cache.regions(self, image) for image in images]
        is_enough = self.can_answer_from(found, questions, offered)
        return [own if own and enough else image for own, enough, image in zip(found, is_enough, images, strict=True)]

    def can_answer_from(
        self, regions: Sequence[object], questions: Sequence[str], offered: Tensor | None
    ) -> list[bool]:
        """For each question, whether stored regions serve without their picture."""
        if not self.needs_pictures:
            return [True] * len(questions)
        return [one is not None for one in self.cache.question_inputs(self, regions, questions, offered)]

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

    def pad_regions(self, regions: Sequence[Encoded], dtype: type | None = np.float32) -> dict[str, np.ndarray]:
        for identity in {getattr(one, "encoder", None) for one in regions}:
            self.check_source(identity)
        if self.encoder is None:
            return pad_regions(list(map(as_regions, regions)), self.max_regions, dtype)
        return self.encoder.batch(regions, self.max_regions, dtype)

    def _read_questions(
        self, reader: QuestionEncoder, regions: Sequence[Encoded], questions: Sequence[str], offered: Tensor | None
    ) -> list[np.ndarray]:
        """What the question encoder gives for each question: from the cache, or from the `patches` of its image."""
        found = self.cache.question_inputs(self, regions, questions, offered)
        rows = [row for row, own in enumerate(found) if own is None]
        if reader.reads_pictures:
            rows, states = _read_with_pictures(reader, regions, questions, rows)
        else:
            states = reader.encode_texts([questions[row] for row in rows])
        if rows:
            inputs = reader.question_inputs(states, self.answers, None if offered is None else offered[rows])
            for row, own in zip(rows, inputs, strict=True):
                found[row] = own
        return found

    @property
    def needs_pictures(self) -> bool:
        """Whether ready-made regions are not enough for its question encoder."""
        return self.question_encoder is not None and self.question_encoder.reads_pictures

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

    def token_vectors(self, answers: Sequence[str]) -> torch.Tensor:
        """(answers, width) unit vectors from the question encoder. A pretrained model's rows start as these."""
        assert self.question_encoder is not None
        return self.question_encoder.answer_vectors(self.text_tokens(answers))

    def answer_vectors(self, answers: Sequence[str]) -> torch.Tensor | None:
        """(answers, width) unit vectors, from the image encoder's text tower or else from the question encoder."""
        if self.encoder is None or not self.encoder.has_text_tower:
            return self.token_vectors(answers) if self.gives_word_states else None
        vectors = self.encoder.text_vectors([answer_prompt(answer) for answer in answers])
        return torch.nn.functional.normalize(torch.stack(list(vectors)), dim=-1)

    def check_source(self, identity: str | None) -> None:
        expected = self.feature_source if self.encoder is None else self.encoder.identity
        if identity and expected and differ(identity, expected):
            raise InputError(f"The model was trained on {expected}, and these features come from {identity}.")

    def to_regions(self, images: Sequence[Picture | Encoded | Tensor], timeout: float | None = None) -> list:
        """Encode each distinct image once, and let ready-made regions through.

        The last picture's regions are kept, so that further questions about it do not encode it again.
        """
        keys = [image if isinstance(image, str | Path) else id(image) for image in images]
        found: dict = dict(zip(keys, images, strict=True))
        for image in found.values():
            self._check_bare_regions(image)
        unencoded = [key for key, image in found.items() if not _is_regions(image)]
        if not unencoded:
            return list(images)
        if self.encoder is None:
            raise InputError(
                "This model was trained on ready-made regions and has no image encoder. Give it regions made the same "
                "way, or train one with an encoder."
            )
        parts = self._frozen_parts() if self.needs_pictures else [self.encoder]
        resizers = {part.image_size: part.resize for part in parts}
        known = dict(self._last_picture)
        contents = {}
        new = {}
        for key in unencoded:
            opened = read_picture(found[key], timeout, self.encoder.least_side)
            pixels = {size: resize(opened) for size, resize in resizers.items()}
            contents[key] = (*(part.identity for part in parts), *(one.tobytes() for one in pixels.values()))
            if contents[key] not in known:
                new[contents[key]] = pixels
        if new:
            known.update(zip(new, self._encode(self.encoder, list(new.values())), strict=True))
        last = contents[unencoded[-1]]
        self._last_picture = {last: known[last]}
        return [known[contents[key]] if key in contents else found[key] for key in keys]

    def _encode(self, encoder: ImageEncoder, pictures: list[dict[int, np.ndarray]]) -> Iterable[Encoded]:
        """Each picture is given by the sizes that are needed of it."""
        regions: Iterable = encoder.encode(one[encoder.image_size] for one in pictures)  # lazily
        reader = self.question_encoder
        if reader is None or not reader.reads_pictures:
            return regions
        patches = reader.encode_images([one[reader.image_size] for one in pictures])
        if reader.has_tower_of(encoder):
            regions = reader.regions(patches, encoder)
        return [replace(one, patches=own) for one, own in zip(regions, patches, strict=True)]

    def _check_bare_regions(self, image: object) -> None:
        """A 2-D array of floats is always regions. It names no encoder, so only its length can show a mistake."""
        if self.encoder is None or not isinstance(image, np.ndarray | torch.Tensor) or not _is_regions(image):
            return
        count = self.encoder.region_count
        as_picture = "If it is a grey picture, give it as a PIL image."
        if self.needs_pictures:
            raise InputError(f"A 2-D array of floats is regions. {NEEDS_PICTURES} {as_picture}")
        if count and len(image) not in (count, self.max_regions):
            raise InputError(
                f"A 2-D array of floats is regions, and this model takes {count}, not {len(image)}. {as_picture}"
            )

    def to(self, device: torch.device | str) -> Self:
        """Choose where images are encoded."""
        for part in self._frozen_parts():
            part.to(device)
        return self

    def _frozen_parts(self) -> list[FrozenEncoder]:
        return [part for part in (self.encoder, self.question_encoder) if part]

    def _subfolder(self, part: FrozenEncoder) -> str:
        """Where a part from a local folder is copied to. One checkpoint is copied once."""
        reader = self.question_encoder
        return reader.kind if reader and reader.revision == part.revision else ImageEncoder.kind

    def _settings_of(self, part: FrozenEncoder | None) -> dict | None:
        if part is None:
            return None
        return part.to_dict() | ({"name": self._subfolder(part)} if part.is_local else {})

    def _optional_code(self) -> list:
        """The classes that its encoders run, and that the processor does not import."""
        imported = _files_of(MCANProcessor)
        code = [one for part in self._frozen_parts() for one in part.code]
        return [one for one in code if one.__module__.startswith(f"{__package__}.") and not _files_of(one) <= imported]

    def to_dict(self) -> dict:
        module = PROCESSOR_WITH_PARTS if self._optional_code() else "processor"
        return {
            "format_version": FORMAT_VERSION,
            "processor_class": MCANProcessor.__name__,
            "auto_map": {"AutoProcessor": f"{module}.{MCANProcessor.__name__}"},
            "encoder": self._settings_of(self.encoder),
            "question_encoder": self._settings_of(self.question_encoder),
            "answers": self.answers,
            "max_question_length": self.max_question_length,
            "cuts_questions": self.cuts_questions,
            "max_regions": self.max_regions,
            "feature_source": self.feature_source,
            "is_unmixed": self.is_unmixed,
        }

    def save_pretrained(self, save_directory: str | Path, push_to_hub: bool = False, **kwargs: object) -> list[str]:
        """Also copy the processor's code, and an encoder that came from a local folder."""
        folder = Path(save_directory)
        folder.mkdir(parents=True, exist_ok=True)
        classes = [*self._optional_code(), MCANProcessor]
        for file in set().union(*map(_files_of, classes)):
            shutil.copyfile(file, folder / file.name)
        if len(classes) > 1:
            lines = [f"from .{Path(inspect.getfile(one)).stem} import {one.__name__}\n" for one in classes]
            (folder / f"{PROCESSOR_WITH_PARTS}.py").write_text("".join(lines), encoding="utf-8")
        for part in self._frozen_parts():
            if part.is_local:
                part.copy_to(folder / self._subfolder(part))
        files = super().save_pretrained(str(folder))
        _forget_local_paths(folder / "tokenizer_config.json")
        if push_to_hub:
            self.push_to_hub(kwargs.pop("repo_id", folder.name), **kwargs)
        return files

    @classmethod
    def get_processor_dict(cls, pretrained_model_name_or_path: str | Path, **kwargs: object) -> tuple[dict, dict]:
        where = {key: kwargs[key] for key in (*HUB_OPTIONS, "revision", "subfolder") if key in kwargs}
        stored, kwargs = super().get_processor_dict(pretrained_model_name_or_path, **kwargs)
        if stored:
            stored = HOOKS["upgrade"](
                stored, lambda: PreTrainedConfig.get_config_dict(pretrained_model_name_or_path, **where)[0]
            )
        if stored.pop("format_version", FORMAT_VERSION) > FORMAT_VERSION:
            raise InputError(f"{pretrained_model_name_or_path} was saved by a later release. Upgrade hf_mcan.")
        return stored, kwargs

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: str | Path, **kwargs: Any) -> Any:
        loaded = super().from_pretrained(pretrained_model_name_or_path, **kwargs)
        processor = loaded[0] if isinstance(loaded, tuple) else loaded
        hub = {key: kwargs[key] for key in (*HUB_OPTIONS, "revision") if key in kwargs}
        subfolder = kwargs.get("subfolder", "")
        for part in processor._frozen_parts():
            part._hub = {key: value for key, value in hub.items() if key in HUB_OPTIONS}
            if part.is_local and part.name in PART_FOLDERS:
                part.find_in(str(pretrained_model_name_or_path), Path(subfolder, part.name), hub)
        return loaded

    @classmethod
    def register_for_auto_class(cls, auto_class: str = "AutoProcessor") -> None:
        """Nothing to do: the code is always saved."""


def _read_with_pictures(
    reader: QuestionEncoder, regions: Sequence[Encoded], questions: Sequence[str], rows: list[int]
) -> tuple[list[int], list[np.ndarray]]:
    """Those rows, in the order in which they were read, and their states."""
    by_picture: dict[int, list[int]] = {}
    for row in rows:
        by_picture.setdefault(id(regions[row]), []).append(row)
    order = []
    states = []
    for alike in equal_batches(sorted(by_picture.values(), key=len), len, reader.batch_size):
        patches: list = [getattr(regions[own[0]], "patches", None) for own in alike]
        if any(one is None for one in patches):
            raise InputError(NEEDS_PICTURES)
        asked = [row for own in alike for row in own]
        order += asked
        states += reader.encode_questions(torch.stack(patches), [questions[row] for row in asked])
    return order, states


def _files_of(one: type) -> set[Path]:
    """A class's file, and the siblings that it imports."""
    source = inspect.getfile(one)
    return {Path(source), *map(Path, get_relative_import_files(source))}


def _is_regions(value: object) -> bool:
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
