"""A module as an ONNX graph that has been checked against it, and that graph in int8."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..support.errors import InputError, need

OPSET = 20
TOLERANCE = 1e-4
OUTLYING = 40  # a layer's greatest input over the inputs' root mean square

Sample = dict[str, Tensor]


@contextmanager
def _quietly() -> Iterator[None]:
    """The exporter's cautions are about what our check tests."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(before)


def write_graph(
    module: nn.Module, samples: list[Sample], axes: dict[str, tuple], outputs: list[str], file: Path
) -> float:
    """Export at the first sample's shape, and check at the others'. `axes` names each input's axes that vary."""
    need("onnxscript", "onnx")
    shapes = tuple(dict(enumerate(axes[name])) for name in samples[0])
    with _quietly(), torch.no_grad():
        program = torch.onnx.export(
            _Positional(module).eval(),
            (tuple(samples[0].values()),),
            input_names=list(samples[0]),
            output_names=outputs,
            dynamic_shapes=(shapes,),
            opset_version=OPSET,
            verbose=False,
        )
        assert program is not None
        graph = program.model.graph
        for node in graph.all_nodes():
            node.metadata_props.clear()  # stack traces, with this machine's paths
        _drop_unread_inputs(graph, axes)
        program.save(file)
    worst = max(difference(module, sample, file) for sample in samples[1:])
    if not worst <= TOLERANCE:
        raise InputError(f"{file.name} differs from PyTorch by {worst:.2g}, and the limit is {TOLERANCE}.")
    return worst


def _drop_unread_inputs(graph: Any, axes: dict[str, tuple]) -> None:
    """The exporter may take a size from any input that has it, also from one whose values nothing reads."""
    for one in list(graph.inputs):
        twin = next(other for other in graph.inputs if axes[other.name] == axes[one.name])
        ends = [node.attributes.get_int("end", -1) if node.op_type == "Shape" else -1 for node in one.consumers()]
        if (twin is not one or not ends) and all(0 < end <= len(axes[one.name]) for end in ends):
            one.replace_all_uses_with(twin)
            graph.inputs.remove(one)


class _Positional(nn.Module):
    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, inputs: tuple[Tensor, ...]) -> Any:
        return self.module(*inputs)


def _run(graph: Any, sample: Sample) -> list[np.ndarray]:
    session = need("onnxruntime", "onnx").InferenceSession(graph, providers=["CPUExecutionProvider"])
    return session.run(None, {one.name: sample[one.name].numpy() for one in session.get_inputs()})


def difference(module: nn.Module, sample: Sample, file: Path) -> float:
    """The largest difference in the first output, relative to its largest value where that is above 1."""
    with torch.no_grad():
        outputs = module(*sample.values())
    expected = (outputs[0] if isinstance(outputs, tuple) else outputs).numpy()
    return float(np.abs(_run(file, sample)[0] - expected).max() / max(np.abs(expected).max(), 1))


def quantize(file: Path, sample: Sample) -> None:
    """All of a layer's inputs share one scale in int8, so a layer that gets outliers on `sample` stays in fp32."""
    onnx, quantization = need("onnx", "onnx"), need("onnxruntime.quantization", "onnx")
    model = onnx.load(file)
    weights, kept = {one.name for one in model.graph.initializer}, len(model.graph.output)
    layers = [node for node in model.graph.node if node.op_type in ("MatMul", "Gemm") and node.input[1] in weights]
    watched = list(dict.fromkeys(node.input[0] for node in layers))
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in watched)
    inputs = dict(zip(watched, _run(model.SerializeToString(), sample)[kept:], strict=True))
    del model.graph.output[kept:], model.graph.value_info[:]
    outlying = {name for name, one in inputs.items() if np.abs(one).max() > OUTLYING * np.sqrt(np.square(one).mean())}
    spared = [f"{node.name}{end}" for node in layers if node.input[0] in outlying for end in ("", "_MatMul")]
    with _quietly():
        quantization.quantize_dynamic(
            model,
            file,
            op_types_to_quantize=["MatMul", "LSTM"],
            nodes_to_exclude=spared,
            per_channel=True,
            reduce_range=True,  # 8-bit weights overflow on processors without VNNI
            extra_options={"DefaultTensorType": onnx.TensorProto.FLOAT},
        )
