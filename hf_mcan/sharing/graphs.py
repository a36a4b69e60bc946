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

from ..processing.packing import INPUT_LEVELS, WEIGHT_LEVELS, row_scales
from ..support.errors import InputError, need

OPSET = 20
TOLERANCE = 1e-4
LARGE = 2**12  # weights in a layer that is worth quantising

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


def quantize(file: Path) -> None:
    """Store the weights of linear layers and embeddings in int8, and scale each token as `with_packed_weights` does."""
    ir = need("onnxscript", "onnx").ir
    rewriter = need("onnxscript.rewriter", "onnx")

    made: dict[tuple[str, int], list] = {}  # a decoder's weights are used in two passes

    def in_int8(op: Any, rows: np.ndarray, levels: int, name: str, axis: int) -> list:
        """Each row in whole steps, laid along `axis`, and each row's step."""
        if (name, axis) not in made:
            scales = row_scales(torch.tensor(rows), levels).numpy()
            whole = np.ascontiguousarray(np.moveaxis((rows / scales).round().astype(np.int8), 0, axis))
            parts = {f"{name}.int8_{axis}": whole, f"{name}.scales_{axis}": scales[:, 0] if axis else scales}
            made[name, axis] = [op.initializer(ir.tensor(one), name=own) for own, one in parts.items()]
        return made[name, axis]

    def product(op: Any, x: Any, weight: Any, is_transposed: bool = True) -> Any:
        rows = weight.const_value.numpy() if is_transposed else weight.const_value.numpy().T
        whole, scales = in_int8(op, rows, WEIGHT_LEVELS, weight.name + ".T" * is_transposed, 1)
        greatest = op.ReduceMax(op.Abs(x), op.Constant(value_ints=[-1]))
        step = op.Max(op.Div(greatest, op.Constant(value_float=float(INPUT_LEVELS))), op.Constant(value_float=1e-8))
        unit = op.Constant(value_float=1.0)
        zero = op.Constant(value=ir.tensor(np.array(128, np.uint8)))
        levels = op.QuantizeLinear(op.Div(x, step), unit, zero)
        return op.Mul(op.MatMulIntegerToFloat(levels, whole, unit, scales, zero, _domain="com.microsoft"), step)

    def embedding(op: Any, weight: Any, ids: Any) -> Any:
        whole, scales = in_int8(op, weight.const_value.numpy(), INPUT_LEVELS, weight.name, 0)
        return op.Mul(op.Cast(op.Gather(whole, ids), to=ir.DataType.FLOAT), op.Gather(scales, ids))

    def is_large(context: Any, weight: Any, **_: object) -> bool:
        value = weight.const_value
        return value is not None and value.dtype == ir.DataType.FLOAT and len(value.shape) == 2 and value.size >= LARGE

    rules = {
        lambda op, x, weight: op.MatMul(x, weight): lambda op, x, weight: product(op, x, weight, False),
        lambda op, x, weight: op.MatMul(x, op.Transpose(weight, perm=[1, 0])): product,
        lambda op, x, weight, bias: op.Gemm(x, weight, bias, transB=1): (
            lambda op, x, weight, bias: op.Add(product(op, x, weight), bias)
        ),
        lambda op, weight, ids: op.Gather(weight, ids, axis=0): embedding,
    }
    rewrites = [rewriter.RewriteRule(*rule, is_large, remove_nodes=False) for rule in rules.items()]
    ir.save(rewriter.rewrite(ir.load(file), rewrites), file)
