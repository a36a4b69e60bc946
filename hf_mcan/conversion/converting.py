"""`convert`: the one strict loader behind every key table."""

import pickle
from pathlib import Path
from typing import Any

import torch
import yaml
from huggingface_hub.errors import StrictDataclassError
from torch import Tensor

from ..models.answer_head import VQAForAnswering
from ..models.modeling_vqa import OPENVQA_REGIONS, OPENVQA_WORDS
from ..planning.families import FAMILIES
from ..processing.processor import MCANProcessor
from ..saving.writing import check_replaceable, saving_model
from ..support.errors import InputError, listing, reading
from ..support.files import Paths, StrPath, as_paths
from ..support.outputs import check_unused, claimed, paths_among
from .lists import NEEDED_FILES, read_answers, read_words
from .tables import SOURCES, Source

LOSSES = {"bce": "bce", "ce": "ce", "kld": "kl"}
IMAGE_PROJECTION = "adapter.frcn_linear"


def convert(
    checkpoint: StrPath,
    config: StrPath,
    questions: Paths = None,
    answers: StrPath = "answer_dict.json",
    output: StrPath | None = None,
    *,
    trust_answer_order: bool = False,
    overwrite: bool = False,
) -> tuple[VQAForAnswering, MCANProcessor]:
    """Import MCAN from mcan-vqa or OpenVQA, or OpenVQA's BAN, BUTD, MFB or MFH.

    Args:
        checkpoint: Their `epoch<N>.pkl`. Only its tensors are read.
        config: The YAML file that it was trained with.
        questions: The question files that gave it its words, in their order. GQA needs none.
        answers: Their `answer_dict.json`, or GQA's `dicts.json`.
        output: Where to save the model, if anywhere.
        trust_answer_order: Accept 3,129 answers in another order than the authors'.
    """
    if output is None:
        return _convert(checkpoint, config, questions, answers, trust_answer_order)
    with claimed(output):
        check_unused(output, overwrite)
        check_replaceable(output, paths_among(checkpoint, config, as_paths(questions), answers))
        model, processor = _convert(checkpoint, config, questions, answers, trust_answer_order)
        with saving_model(model, processor, None, output):
            return model, processor


def _convert(
    checkpoint: StrPath, config: StrPath, questions: Paths, answers: StrPath, trust_answer_order: bool
) -> tuple[VQAForAnswering, MCANProcessor]:
    with reading(config):
        settings = dict(yaml.safe_load(Path(config).read_text(encoding="utf-8-sig")))
    weights = _read_weights(checkpoint)
    is_openvqa = "img_feat_linear.weight" not in weights
    is_grid = "adapter.grid_linear.weight" in weights
    family = _family(weights, settings)
    # The three programs and data sets differ only in what they call MCAN's image projection.
    for name in ("img_feat_linear", "adapter.grid_linear"):
        weights = {key.replace(name, IMAGE_PROJECTION): value for key, value in weights.items()}

    labels = read_answers(Path(answers), check_order=not trust_answer_order)
    tokenizer, longest = read_words(as_paths(questions), Path(answers), is_openvqa)
    if longest is not None and family != "mcan":
        raise InputError(f"OpenVQA's {family.upper()} for GQA and CLEVR is not supported; its VQA models are.")
    model = _build(family, weights, settings, labels, len(tokenizer))
    regions = None if is_grid else OPENVQA_REGIONS
    source = "the authors' feature files"
    return model, MCANProcessor(tokenizer, None, longest or OPENVQA_WORDS, regions, source, cuts_questions=True)


def _read_weights(checkpoint: StrPath) -> dict[str, Tensor]:
    with reading(checkpoint):
        try:
            content = torch.load(checkpoint, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError as error:
            raise InputError(f"{checkpoint} is damaged, or holds code besides tensors, which is never run.") from error
        if "model_state" in content:
            raise InputError(
                f"{checkpoint} is from the original BAN code (ban-vqa), which is not supported. OpenVQA's is."
            )
        return {key.removeprefix("module."): value.float() for key, value in content.get("state_dict", content).items()}


def _family(weights: dict[str, Tensor], settings: dict[str, Any]) -> str:
    family = str(settings.get("MODEL_USE", "mcan"))
    if family not in SOURCES:
        raise InputError(f"OpenVQA's {family} is not supported. These are: {', '.join(SOURCES)}.")
    if "adapter.grid_linear.weight" in weights and f"{IMAGE_PROJECTION}.weight" in weights:
        raise InputError(
            "Models that take grid cells beside regions (USE_AUX_FEAT, adapter.grid_linear) are not supported."
        )
    if "adapter.bbox_linear.weight" in weights and not settings.get("BBOX_NORMALIZE", True):
        raise InputError("Models that take boxes in pixels (BBOX_NORMALIZE: False) are not supported.")
    if settings.get("LOSS_FUNC", "bce") not in LOSSES:
        raise InputError(f"LOSS_FUNC {settings['LOSS_FUNC']} is not supported. These are: {', '.join(LOSSES)}.")
    return "mfh" if family == "mfb" and "backbone.mfh1.proj_i.weight" in weights else family


def _build(family: str, weights: dict[str, Tensor], settings: dict, labels: list[str], words: int) -> VQAForAnswering:
    def shape(key: str) -> tuple[int, ...]:
        if key not in weights:
            raise InputError(
                f"The checkpoint has no {key}, which {family} needs. Is this the YAML file it was trained with?"
            )
        return tuple(weights[key].shape)

    def count(prefix: str) -> int:
        return len(
            {key.removeprefix(f"{prefix}.").partition(".")[0] for key in weights if key.startswith(f"{prefix}.")}
        )

    source = SOURCES[family]
    model_class = FAMILIES[family].model_class
    fields = source.config(shape, count, settings)
    for theirs, ours in source.stated.items():
        if settings.get(theirs, fields[ours]) != fields[ours]:
            raise InputError(f"The YAML file has {theirs}: {settings[theirs]}, and the checkpoint has {fields[ours]}.")
    rows, fields["word_dim"] = shape("embedding.weight")
    if rows != words:
        raise InputError(f"The checkpoint has {rows:,} words, and the question files give {words:,}. {NEEDED_FILES}")
    outputs = shape(source.keys_for("classifier.bias")[0])[0]
    if outputs != len(labels):
        raise InputError(f"The checkpoint has {outputs:,} answers, and the answer file has {len(labels):,}.")
    if "LOSS_FUNC" in settings:
        fields["loss"] = LOSSES[settings["LOSS_FUNC"]]
    try:
        model = model_class(model_class.config_class(vocab_size=words, id2label=dict(enumerate(labels)), **fields))
    except StrictDataclassError as error:
        raise InputError(f"The YAML file does not fit the checkpoint: {error.__cause__}") from error
    model.load_state_dict(_renamed(source, weights, model.state_dict()))
    return model.eval()


def _renamed(source: Source, theirs: dict[str, Tensor], ours: dict[str, Tensor]) -> dict[str, Tensor]:
    parts = {key: source.keys_for(key) for key in ours}
    wanted = {key for keys in parts.values() for key in keys}
    missing = wanted - theirs.keys()
    leftover = theirs.keys() - wanted - set(source.unused)
    if missing or leftover:
        raise InputError(
            f"The checkpoint has {len(theirs)} tensors, and this model takes {len(wanted) + len(source.unused)}. "
            f"Missing: {listing(sorted(missing)) or 'none'}. Left over: {listing(sorted(leftover)) or 'none'}."
        )
    renamed = {}
    for key, keys in parts.items():
        expected = ours[key].chunk(len(keys)) if len(keys) > 1 else [ours[key]]
        for name, part in zip(keys, expected, strict=True):
            if theirs[name].squeeze().shape != part.squeeze().shape:
                raise InputError(
                    f"{name} has the shape {tuple(theirs[name].shape)}, and the model takes {tuple(part.shape)}."
                )
        renamed[key] = torch.cat([theirs[name].flatten() for name in keys]).view_as(ours[key])
    return renamed
