"""`export`: a saved model as ONNX files that need no torch."""

import math
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..models.layers import WeightNormLinear
from ..models.modeling_vqa import VQAForAnswering
from ..processing.encoder import ImageEncoder
from ..processing.processor import MCANProcessor
from ..saving.loading import load_model
from ..saving.writing import model_files
from ..support.errors import InputError, need
from ..support.files import StrPath, matching, whole_folder, write_json
from ..support.outputs import check_spared, check_unused, claimed
from ..support.runtime import logger

FORMAT_VERSION = 1
OPSET = 17
TOLERANCE = 1e-4
MANIFEST = "export.json"
EXPORTED_FILES = (MANIFEST, "model.onnx", "image_encoder.onnx", "tokenizer.json")
AXES = {
    "input_ids": ("batch", "words"),
    "attention_mask": ("batch", "words"),
    "visual_feats": ("batch", "regions"),
    "visual_attention_mask": ("batch", "regions"),
    "visual_pos": ("batch", "regions"),
    "boxes": ("batch",),
    "features": ("batch",),
    "pixels": ("batch",),
    "logits": ("batch",),
}


class _Logits(nn.Module):
    """With `ends_with_whole`, each image's last real region is the whole picture, as a grid encoder gives it."""

    def __init__(self, model: VQAForAnswering, ends_with_whole: bool) -> None:
        super().__init__()
        self.model, self.ends_with_whole = model, ends_with_whole

    def forward(self, *inputs: Tensor) -> Tensor:
        whole = (inputs[3].sum(1) - 1).clamp(min=0) if self.ends_with_whole else None
        return self.model(*inputs, whole_region=whole, return_dict=True).logits


class _WholeEncoder(nn.Module):
    """The frozen part of the image encoder, and then the model's own."""

    def __init__(self, encoder: ImageEncoder, blocks: nn.Module) -> None:
        super().__init__()
        self.gives_pixels = encoder.gives_pixels
        self.frozen, self.blocks = encoder.normalizer if self.gives_pixels else encoder.network, blocks

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        return self.blocks(self.frozen(pixels) if self.gives_pixels else self.frozen(pixels)[0])


def export(model: StrPath, output: StrPath, *, int8: bool = False, overwrite: bool = False) -> dict[str, float]:
    """Write `model.onnx`, `image_encoder.onnx`, `tokenizer.json` and `export.json`.

    Each graph is run at other shapes than it was traced at, and refused if it differs from PyTorch. Returns those
    differences. `int8` then quantises the VQA model's weights; the image and text encoders stay in fp32.
    """
    with claimed(output):
        check_unused(output, overwrite)
        check_spared(matching(Path(output), EXPORTED_FILES), model_files(model))
        return _export(*load_model(model), output, int8)


def _export(network: VQAForAnswering, processor: MCANProcessor, output: StrPath, int8: bool) -> dict[str, float]:
    if processor.grounder is not None:
        raise InputError("A model with a grounder cannot be exported. Train one with --preset fast.")
    encoder, blocks = processor.encoder, network.model.image_blocks
    network.model.image_blocks = None  # they go into the image encoder's graph
    ends_with_whole = bool(encoder and encoder.grid and (processor.max_regions or math.inf) > encoder.grid**2)
    with whole_folder(output, last=MANIFEST, replaces=EXPORTED_FILES) as draft:
        differences = export_network(network, draft / "model.onnx", int8, ends_with_whole)
        if encoder:
            side = encoder.image_size
            pixels = [
                {"pixels": torch.randint(256, (n, side, side, 3), dtype=torch.uint8, generator=_seeded())}
                for n in (2, 1)
            ]
            module = encoder.network if blocks is None else _WholeEncoder(encoder, blocks).eval()
            differences["image_encoder"] = _trace(module, pixels, ["features", "boxes"], draft / "image_encoder.onnx")
        _save_tokenizer(processor, draft / "tokenizer.json")
        manifest = {
            "format_version": FORMAT_VERSION,
            "answers": [network.config.id2label[index] for index in range(network.config.num_labels)],
            "scores": "sigmoid" if network.config.loss == "bce" else "softmax",
            "image_size": encoder.image_size if encoder else None,
            "max_regions": processor.max_regions,
            "int8": int8,
        }
        write_json(draft / MANIFEST, manifest)
    return differences


def export_network(network: VQAForAnswering, file: Path, int8: bool, ends_with_whole: bool = False) -> dict[str, float]:
    _fold_weight_norms(network)
    samples = [_sample(network.config, *shape) for shape in ((2, 5, 7), (3, 9, 12), (1, 2, 3))]
    logits = _Logits(network.float(), ends_with_whole).eval()
    differences = {"model": _trace(logits, samples, ["logits"], file)}
    if int8:
        logger.info("Quantising. Check the accuracy on your data before you rely on it.")
        _quantize(file)
        differences["model_int8"] = _difference(logits, samples[1], file)
    return differences


def _fold_weight_norms(network: nn.Module) -> None:
    """Make them plain layers, or the graph would compute each weight on every call and could not quantise it."""
    for name, layer in list(network.named_modules()):
        if isinstance(layer, WeightNormLinear):
            plain = nn.Linear(layer.direction.shape[1], layer.direction.shape[0])
            plain.weight, plain.bias = nn.Parameter(layer.weight.detach()), layer.bias  # type: ignore[assignment]
            network.set_submodule(name, plain)


def _seeded() -> torch.Generator:
    return torch.Generator().manual_seed(0)


def _sample(config: Any, batch: int, words: int, regions: int) -> dict[str, Tensor]:
    """Inputs in which each example is one item shorter than the one before."""
    random, shorter = _seeded(), torch.arange(batch)[:, None]
    corners = torch.rand(batch, regions, 2, generator=random) / 2
    return {
        "input_ids": torch.randint(config.vocab_size, (batch, words), generator=random),
        "attention_mask": (torch.arange(words) < words - shorter).long(),
        "visual_feats": torch.randn(batch, regions, config.visual_feat_dim, generator=random),
        "visual_attention_mask": (torch.arange(regions) < regions - shorter).long(),
        "visual_pos": torch.cat([corners, corners + 0.4], -1),
    }


def _trace(module: nn.Module, samples: list[dict[str, Tensor]], outputs: list[str], file: Path) -> float:
    """Export at the first sample's shape, and check at the others'."""
    need("onnx", "onnx")
    names = list(samples[0])
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")  # the tracer's cautions are about what the check below tests
        # The newer exporter fixes an LSTM's length at the example's.
        torch.onnx.export(
            module,
            tuple(samples[0].values()),
            file,
            input_names=names,
            output_names=outputs,
            dynamic_axes={name: dict(enumerate(AXES[name])) for name in names + outputs},
            opset_version=OPSET,
            dynamo=False,
        )
    difference = max(_difference(module, sample, file) for sample in samples[1:])
    if not difference <= TOLERANCE:
        raise InputError(f"{file.name} differs from PyTorch by {difference:.2g}, and the limit is {TOLERANCE}.")
    return difference


def _difference(module: nn.Module, sample: dict[str, Tensor], file: Path) -> float:
    """The largest difference in the first output, relative to its largest value where that is above 1."""
    session = need("onnxruntime", "onnx").InferenceSession(file, providers=["CPUExecutionProvider"])
    exported = session.run(None, {one.name: sample[one.name].numpy() for one in session.get_inputs()})[0]
    with torch.no_grad():
        outputs = module(*sample.values())
    expected = (outputs[0] if isinstance(outputs, tuple) else outputs).numpy()
    return float(np.abs(exported - expected).max() / max(np.abs(expected).max(), 1))


def _quantize(file: Path) -> None:
    quantization = need("onnxruntime.quantization", "onnx")
    graph = need("onnx", "onnx").load(file).graph
    # Text encoders have outlying activations, and lose accuracy in int8.
    spared = [node.name for node in graph.node if "/words/" in node.name or "/answer_text/" in node.name]
    quantization.quantize_dynamic(
        file,
        file,
        op_types_to_quantize=["MatMul", "LSTM"],
        nodes_to_exclude=spared,
        per_channel=True,
        reduce_range=True,  # 8-bit weights overflow on processors without VNNI
    )


def _save_tokenizer(processor: MCANProcessor, file: Path) -> None:
    if (backend := getattr(processor.tokenizer, "backend_tokenizer", None)) is None:
        raise InputError(f"{type(processor.tokenizer).__name__} has no tokenizer.json form, so it cannot be exported.")
    backend.enable_truncation(processor.max_question_length)
    backend.enable_padding(pad_id=processor.tokenizer.pad_token_id, pad_token=processor.tokenizer.pad_token)
    backend.save(str(file))
