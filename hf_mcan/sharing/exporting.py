"""`export`: a saved model as ONNX files that need no torch."""

import math
import shutil
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import PreTrainedTokenizerBase

from ..formats.models import leave_out_probe
from ..models.abstention import promise_of
from ..models.answer_head import VQAForAnswering
from ..models.configuration_vqa import VQAConfig
from ..models.layers import WeightNormLinear
from ..processing.backbones import grid_features
from ..processing.encoder import ImageEncoder
from ..processing.grounder import Grounder
from ..processing.processor import MCANProcessor
from ..processing.question_encoder import QuestionEncoder
from ..processing.tuned_encoder import TunedEncoder
from ..saving.history import RECORD
from ..saving.loading import load_model
from ..saving.words import sort_words
from ..saving.writing import model_files
from ..support.errors import InputError
from ..support.files import StrPath, write_json
from ..support.folders import FolderFormat
from ..support.outputs import check_spared, check_unused, claimed
from ..support.runtime import logger
from .graphs import Sample, difference, quantize, write_graph

FORMAT_VERSION = 3
MANIFEST = "export.json"
RUNNER = "runner.py"
GRAPH_NAMES = ("model", "image_encoder", QuestionEncoder.kind, Grounder.kind)
GRAPHS = [f"{name}.onnx{end}" for name in GRAPH_NAMES for end in ("", ".data")]
FILES = (MANIFEST, RUNNER, "tokenizer.json", *(f"{name}_tokenizer.json" for name in GRAPH_NAMES[2:]), *GRAPHS)
EXPORT = FolderFormat(MANIFEST, FILES, lambda folder: [folder / name for name in FILES if (folder / MANIFEST).exists()])
AXES = {
    "input_ids": ("batch", "words"),
    "attention_mask": ("batch", "words"),
    "visual_feats": ("batch", "regions"),
    "visual_attention_mask": ("batch", "regions"),
    "visual_pos": ("batch", "regions"),
    "text_feats": ("batch", "words"),
    "grounded_feats": ("batch",),
    "pixels": ("batch",),
}


class _Logits(nn.Module):
    """With `ends_with_whole`, each image's last real region is the whole picture, as a grid encoder gives it."""

    def __init__(self, model: VQAForAnswering, names: list[str], ends_with_whole: bool) -> None:
        super().__init__()
        self.model = model
        self.names = names
        self.ends_with_whole = ends_with_whole

    @property
    def outputs(self) -> list[str]:
        return ["logits"] if self.model.familiarity is None else ["logits", "unfamiliarity"]

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        whole = (inputs[3].sum(1) - 1).clamp(min=0) if self.ends_with_whole else None
        named = dict(zip(self.names, inputs, strict=True))
        output = self.model(**named, whole_region=whole, output_familiarity=True, return_dict=True)
        return tuple(output[name] for name in self.outputs)


class _SharedTower(nn.Module):
    """The features and boxes, and the `patches` that they come from, which the question encoder reads too."""

    def __init__(self, encoder: ImageEncoder) -> None:
        super().__init__()
        self.normalizer = encoder.normalizer
        self.encoder = encoder.grid_encoder()

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        tokens = self.encoder.tokens(self.normalizer(pixels))
        return grid_features(*tokens, self.encoder.grid), self.encoder.boxes.expand(pixels.shape[0], -1, -1), tokens[0]


class _WordStates(nn.Module):
    """Of any number of questions about one picture, which is given as its pixels or as its patches."""

    output = "text_feats"

    def __init__(self, reader: QuestionEncoder) -> None:
        super().__init__()
        self.normalizer = reader.normalizer
        self.network = reader.network

    def forward(self, picture: Tensor, input_ids: Tensor, mask: Tensor) -> Tensor:
        patches = picture if picture.is_floating_point() else self.network.encode_images(self.normalizer(picture))
        return self.network.encode_questions(patches, input_ids, mask) * mask[..., None]


class _GrounderScores(_WordStates):
    """A stored ensemble's."""

    output = "grounded_feats"

    def __init__(self, grounder: Grounder, answers: list[str]) -> None:
        super().__init__(grounder)
        self.tree = self.network.answer_tree(answers, grounder.whole_answers)
        self.prefixes = grounder.prefixes_among(len(answers))

    def forward(self, picture: Tensor, input_ids: Tensor, mask: Tensor) -> Tensor:
        return self.network.score(super().forward(picture, input_ids, mask), mask, self.tree, self.prefixes)


def export(model: StrPath, output: StrPath, *, int8: bool = False, overwrite: bool = False) -> dict[str, float]:
    """Write the graphs, the tokenizers, `export.json`, and `runner.py`, which answers with them.

    Each graph is run at other shapes than it was traced at, and refused if it differs from PyTorch. Returns those
    differences. `int8` then quantises them all.
    """
    with claimed(output):
        check_unused(output, overwrite)
        check_spared(EXPORT.files(output), model_files(model))
        EXPORT.check_replaceable(output)
        network, processor = load_model(model)
        leave_out_probe(network, processor)
        return _export(network, sort_words(network, processor, Path(model, RECORD).exists()), output, int8)


def _export(network: VQAForAnswering, processor: MCANProcessor, output: StrPath, int8: bool) -> dict[str, float]:
    encoder = processor.encoder
    reader = processor.question_encoder
    if reader and not reader.network_class.can_be_exported:
        raise InputError(f"A {reader.model_type} question encoder cannot be exported. Serve it with `hf-mcan serve`.")
    promise = promise_of(network)
    blocks = network.model.image_blocks
    network.model.image_blocks = None  # they go into the image encoder's graph
    ends_with_whole = bool(encoder and encoder.grid and (processor.max_regions or math.inf) > encoder.grid**2)
    if int8:
        logger.info("Check the accuracy of the int8 export on your data before you rely on it.")
    with EXPORT.saving(output) as draft:
        cut = processor.max_question_length if processor.cuts_questions else None
        _save_tokenizer(processor.tokenizer, cut, draft / "tokenizer.json")
        differences = export_network(network, draft / "model.onnx", int8, ends_with_whole)
        is_shared = bool(reader and reader.has_tower_of(encoder))
        if encoder:
            differences |= _export_encoder(encoder.in_half(False), blocks, is_shared, draft, int8)
        if reader:
            differences |= _export_question_encoder(reader.in_half(False), processor.answers, is_shared, draft, int8)
        shutil.copyfile(Path(__file__).with_name(RUNNER), draft / RUNNER)
        readers_size = reader.image_size if reader and reader.reads_pictures else None
        manifest = {
            "format_version": FORMAT_VERSION,
            "answers": network.config.answers,
            "scores": "sigmoid" if network.config.loss == "bce" else "softmax",
            "image_size": encoder and encoder.image_size,
            "least_side": encoder and encoder.least_side,
            "question_encoder": reader and {"name": reader.kind, "image_size": readers_size},
            "max_question_length": processor.max_question_length,
            "max_regions": processor.max_regions,
            "int8": int8,
            "promise": None if int8 else promise,  # quantising moves the scores that the thresholds were chosen on
        }
        write_json(draft / MANIFEST, manifest)
    return differences


def _graph(
    module: nn.Module, samples: list[Sample], axes: dict, outputs: list[str], file: Path, int8: bool
) -> dict[str, float]:
    logger.info(f"Exporting {file.name}.")
    differences = {file.stem: write_graph(module, samples, axes, outputs, file)}
    if int8:
        quantize(file)
        differences[f"{file.stem}_int8"] = difference(module, samples[1], file)
    return differences


def export_network(network: VQAForAnswering, file: Path, int8: bool, ends_with_whole: bool = False) -> dict[str, float]:
    _fold_weight_norms(network)
    samples = [_sample(network.config, *shape) for shape in ((4, 5, 7), (3, 9, 12), (1, 2, 3))]
    module = _Logits(network.float(), list(samples[0]), ends_with_whole)
    return _graph(module.eval(), samples, AXES, module.outputs, file, int8)


def _export_encoder(
    encoder: ImageEncoder, blocks: nn.Module | None, is_shared: bool, folder: Path, int8: bool
) -> dict[str, float]:
    if isinstance(encoder, TunedEncoder) and blocks is not None:
        module = encoder.followed_by(blocks)
    else:
        module = _SharedTower(encoder) if is_shared else encoder.network
    samples = [{"pixels": _pictures(encoder.image_size, count)} for count in (2, 1)]
    outputs = ["features", "boxes", *["patches"] * is_shared]
    return _graph(module.eval(), samples, AXES, outputs, folder / "image_encoder.onnx", int8)


def _export_question_encoder(
    reader: QuestionEncoder, answers: list[str], is_shared: bool, folder: Path, int8: bool
) -> dict[str, float]:
    tokenizer = reader.network.tokenizer
    _save_tokenizer(tokenizer, None, folder / f"{reader.kind}_tokenizer.json")
    asked = (["what colour is it?", "is it?", "what is it?"], ["what is it, and what colour?", "is it?"], ["is it?"])
    tokens = (tokenizer(one, padding=True, return_tensors="pt", return_token_type_ids=False) for one in asked)
    pixels = _pictures(reader.image_size, 1)
    picture = {"patches": reader.encode_images([pixels[0].numpy()]).clone()} if is_shared else {"pixels": pixels}
    module = _GrounderScores(reader, answers) if isinstance(reader, Grounder) else _WordStates(reader)
    samples = [picture | dict(one) for one in tokens]
    axes = AXES | dict.fromkeys(picture, ())
    return _graph(module.eval(), samples, axes, [module.output], folder / f"{reader.kind}.onnx", int8)


def _fold_weight_norms(network: nn.Module) -> None:
    """Make them plain layers, or the graph would compute each weight on every call and could not quantise it."""
    for name, layer in list(network.named_modules()):
        if isinstance(layer, WeightNormLinear):
            plain = nn.Linear(layer.direction.shape[1], layer.direction.shape[0])
            plain.weight = nn.Parameter(layer.weight.detach())
            plain.bias = layer.bias  # type: ignore[assignment]
            network.set_submodule(name, plain)


def _seeded() -> torch.Generator:
    return torch.Generator().manual_seed(0)


def _sample(config: VQAConfig, batch: int, words: int, regions: int) -> dict[str, Tensor]:
    """Inputs in which each example is one item shorter than the one before."""
    random = _seeded()
    shorter = torch.arange(batch)[:, None]
    corners = torch.rand(batch, regions, 2, generator=random) / 2
    grounded = {"grounded_feats": -9 * torch.rand(batch, config.grounded_width, generator=random)}
    states = {"text_feats": torch.randn(batch, words, config.word_dim, generator=random)}
    return {
        "input_ids": torch.randint(config.vocab_size or 2, (batch, words), generator=random),
        "attention_mask": (torch.arange(words) < words - shorter).long(),
        "visual_feats": torch.randn(batch, regions, config.visual_feat_dim, generator=random),
        "visual_attention_mask": (torch.arange(regions) < regions - shorter).long(),
        "visual_pos": torch.cat([corners, corners + 0.4], -1),
    } | (grounded if config.has_grounder else states if config.vocab_size is None else {})


def _pictures(side: int, count: int) -> Tensor:
    """Smooth, as photographs are."""
    coarse = torch.rand(count, 3, 6, 6, generator=_seeded()) * 255
    return F.interpolate(coarse, side, mode="bilinear").permute(0, 2, 3, 1).to(torch.uint8).contiguous()


def _save_tokenizer(tokenizer: PreTrainedTokenizerBase, most_tokens: int | None, file: Path) -> None:
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if backend is None:
        raise InputError(f"{type(tokenizer).__name__} has no tokenizer.json form, so it cannot be exported.")
    backend.no_truncation()
    if most_tokens:
        backend.enable_truncation(most_tokens)
    backend.enable_padding(pad_id=tokenizer.pad_token_id, pad_token=tokenizer.pad_token)
    backend.save(str(file))
