"""Which preset, pretrained start and frozen encoders a run has. Only the checkpoints' settings are read."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

from ..features.opening import encoder_settings_of
from ..models.configuration_vqa import NEED_TEXT_TOWER
from ..processing.backbones import BACKBONES
from ..processing.encoder import DEFAULT_ENCODER, ImageEncoder, differ, encoder_from
from ..processing.question_encoder import QuestionEncoder, reads_pictures
from ..processing.regions import Regions
from ..questions.overview import counts_of
from ..questions.teacher_labels import teacher_of
from ..support.errors import InputError, check_choice
from ..support.runtime import logger
from .parent import Parent
from .recipes import DEFAULT_PRESET, FAST, PRESETS, SMALL_DATA, Preset, are_foreign, config_fields
from .settings import NO_ENCODER, Options, hub_options, settings_of

if TYPE_CHECKING:
    from datasets import Dataset

KEEP_THE_START = {"dropout", "feature_noise"}  # the config's fields that do not change what its weights mean
PICTURES_OF_A_CHECKLIST = 100  # for each question, on average
ENCODER_FLAGS = ("encoder", "grid", "image_size", "text_encoder", "glove")


@dataclass(frozen=True)
class DataSummary:
    """All that the settings depend on in the training data."""

    questions: list[str]
    pictures: int
    multiple_choice: int = 0  # these two count questions
    model_labelled: int = 0
    features: Mapping[str, Regions] | None = None  # ready-made ones

    @classmethod
    def of(cls, examples: "Dataset", features: Mapping[str, Regions] | None) -> Self:
        counts = counts_of(examples)
        labellers = examples["labelled_by"][:] if "labelled_by" in examples.column_names else []
        model_labelled = sum(teacher_of(one) is not None for one in labellers)
        return cls(examples["question"][:], counts["pictures"], counts["multiple_choice"], model_labelled, features)


def _first_reason(reasons: dict[str, object]) -> str | None:
    return next((reason for reason, holds in reasons.items() if holds), None)


def _is_other(name: object, own: str | None) -> bool:
    return name is not None and str(name) != own


def _names_other_encoders(options: Options, preset: Preset) -> bool:
    reader_name = settings_of(options).get("text_encoder")
    return _is_other(options.get("encoder"), preset.encoder) or _is_other(reader_name, preset.question_encoder)


def _leaves_the_start_blind(options: Options, preset: Preset) -> bool:
    """Under another image encoder, a start keeps only what its question encoder tells it of the picture."""
    is_replaced = _is_other(options.get("encoder"), preset.encoder)
    return is_replaced and not reads_pictures(str(preset.question_encoder), **hub_options(options))


def choose_preset(options: Options, data: DataSummary, saved: dict) -> str:
    """The user's, or else that of the `saved` plan, or else the default wherever that can serve."""
    preset = options.get("preset") or saved.get("preset")
    if preset:
        check_choice(preset, PRESETS, "preset")
    if options.get("from_model"):
        return FAST
    if preset:
        return preset
    if options.get("recipe") not in (None, SMALL_DATA):
        return FAST
    is_checklist = data.model_labelled > PICTURES_OF_A_CHECKLIST * len(set(data.questions))
    why = _first_reason(
        {
            "another encoder was named": _names_other_encoders(options, PRESETS[DEFAULT_PRESET]),
            "the features are ready-made": data.features is not None,
            "BLIP-VQA reads English alone": are_foreign(data.questions),
            "a teacher has answered the same few questions for many pictures": is_checklist,
        }
    )
    logger.info(f"Preset {FAST}, since {why}." if why else f"Preset {DEFAULT_PRESET}.")
    return FAST if why else DEFAULT_PRESET


def pretrained_start(options: Options, preset: Preset) -> str | None:
    """The preset's pretrained model, unless the options ask for another network or other encoders."""
    settings = settings_of(options)
    if preset.start is None or settings.get("pretrained") is False:
        return None
    changed = sorted(settings.keys() & set(config_fields("mcan")) - KEEP_THE_START)
    why = _first_reason(
        {
            "it is an MCAN": options.get("model") not in (None, "mcan"),
            "a paper's recipe was asked for": options.get("recipe") not in (None, SMALL_DATA),
            "it has another question encoder": _is_other(settings.get("text_encoder"), preset.question_encoder),
            "it has another image encoder": _leaves_the_start_blind(options, preset),
            "its image encoder is frozen": settings.get("tuned_blocks"),
            f"it has its own {' and '.join(changed)}": changed,
        }
    )
    if why:
        logger.info(f"Training from random weights, and not from {preset.start}, since {why}.")
    return None if why else preset.start


def choose_encoders(
    options: Options, data: DataSummary, preset: Preset, parent: Parent | None
) -> tuple[ImageEncoder | None, QuestionEncoder | None]:
    """The processor's encoders. The second is None where the model has a question encoder of its own."""
    if parent:
        return _encoders_of(parent, options, preset)
    hub = hub_options(options)
    settings = settings_of(options)
    name = options.get("encoder")
    size = options.get("image_size")
    if name is None and preset.encoder != preset.question_encoder:
        name = preset.encoder
        size = size or preset.image_size
    reader_name = settings.get("text_encoder", preset.question_encoder)
    has_own_tower = _is_other(name, reader_name) or any(map(settings.get, ("tuned_blocks", *NEED_TEXT_TOWER)))

    reader = None
    if reader_name not in (None, NO_ENCODER) and reads_pictures(reader_name, **hub):
        reader_size = preset.question_size if has_own_tower else size or preset.question_size
        reader = QuestionEncoder.from_name(reader_name, reader_size, **hub)
    if data.features is not None:
        return _maker_of(data.features, options), reader
    if reader and not has_own_tower and reader.model_type in BACKBONES:
        name = reader.name
        size = reader.image_size
    return ImageEncoder.from_name(name or DEFAULT_ENCODER, options.get("grid"), size, **hub), reader


def _encoders_of(
    parent: Parent, options: Options, preset: Preset
) -> tuple[ImageEncoder | None, QuestionEncoder | None]:
    encoder = parent.processor.encoder
    reader = parent.processor.question_encoder
    if options.get("from_model"):
        if any(options.get(flag) is not None for flag in ENCODER_FLAGS):
            raise InputError(f"With --from, the encoders are those of {options['from_model']}. Leave out their flags.")
        return encoder, reader

    assert encoder is not None and reader is not None
    name = options.get("encoder") or preset.encoder or DEFAULT_ENCODER
    size = options.get("image_size")
    if encoder.comes_from(name):
        size = size or preset.image_size or preset.question_size
        return encoder.resized(size, options.get("grid")), reader.resized(size)
    other = ImageEncoder.from_name(name, options.get("grid"), size, **hub_options(options))
    return other, reader.resized(preset.question_size)


def _maker_of(features: Mapping[str, Regions], options: Options) -> ImageEncoder | None:
    """The encoder that made ready-made features, if that is known."""
    hub = hub_options(options)
    settings = encoder_settings_of(features)
    maker = encoder_from(settings, **hub) if settings else None
    name = options.get("encoder")
    grid = options.get("grid")
    size = options.get("image_size")
    if name is None and grid is None and size is None:
        return maker
    if maker is None:
        raise InputError("The features come from feature files, so --encoder, --grid and --image-size do not apply.")
    asked = ImageEncoder.from_name(name or maker.name, grid or maker.grid, size or maker.image_size, **hub)
    if differ(asked.identity, maker.identity):
        raise InputError(f"The features come from {maker.identity}, not from {asked.identity}.")
    return asked.in_half(maker.half, maker.int8)
