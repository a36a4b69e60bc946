"""Importing this gives PyTorch a device, "sim", that has real values and refuses CPU tensors as CUDA does.

It cannot be undone, so import it in a process of its own, and before `transformers`.
"""

import os
from collections import Counter

import torch
from torch.utils._mode_utils import no_dispatch
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

_setup_privateuseone_for_python_backend("sim")
# Autograd's thread for the device would abort the process by freeing Python's tensors while the interpreter exits.
torch.autograd.set_multithreading_enabled(False)
DEVICE, aten = torch.device("sim", 0), torch.ops.aten
INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}  # their indices may be on the CPU
WAITING = {aten.nonzero, aten._local_scalar_dense, aten.masked_select, aten.equal}
counts = Counter()  # of "operations", and of "waits": those at which CUDA's host would wait for the device


def on_cpu(value):
    return value.held if isinstance(value, Simulated) else value


def tensors_in(*values):
    return [one for one in tree_leaves(values) if isinstance(one, torch.Tensor)]


class Simulated(torch.Tensor):
    """Says that it is on the device, and holds a CPU tensor that does the arithmetic."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, held):
        layout = held.shape, held.stride(), held.storage_offset()
        with torch.inference_mode(held.is_inference()):
            self = torch.Tensor._make_wrapper_subclass(cls, *layout, dtype=held.dtype, device=DEVICE)
        self.held = held
        return self

    def __repr__(self):
        return f"Simulated({self.held})"

    def __format__(self, spec):
        return format(self.held, spec)

    def __reduce_ex__(self, protocol):
        return self.held.__reduce_ex__(protocol)

    def __deepcopy__(self, memo):
        new = Simulated(self.held.clone())
        return torch.nn.Parameter(new, self.requires_grad) if isinstance(self, torch.nn.Parameter) else new

    def tolist(self):
        return self.cpu().tolist()

    def data_ptr(self):
        return self.held.data_ptr()

    def untyped_storage(self):
        return self.held.untyped_storage()

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if op._can_decompose() and (done := op.decompose(*args, **kwargs)) is not NotImplemented:
            return done
        check_placement(op, args, kwargs)
        leaves = torch.device(kwargs.get("device") or DEVICE).type == "cpu"
        counts.update(operations=1, waits=int(op.overloadpacket in WAITING or leaves))
        given = {id(on_cpu(one)): one for one in tensors_in(args, kwargs)}
        kwargs |= {"device": torch.device("cpu")} if "device" in kwargs else {}

        def on_device(result):
            if leaves or not isinstance(result, torch.Tensor):
                return result
            if not (op._schema.is_mutable and id(result) in given):
                return Simulated(result)
            if torch.Tag.inplace_view in op.tags:  # such as transpose_
                with no_dispatch():
                    given[id(result)].as_strided_(result.shape, result.stride(), result.storage_offset())
            return given[id(result)]

        return tree_map(on_device, op(*tree_map(on_cpu, args), **tree_map(on_cpu, kwargs)))


def check_placement(op, args, kwargs):
    if any(isinstance(one, Simulated) and one.dtype == torch.float64 for one in tensors_in(args)):
        raise TypeError(f"{op} has float64 on the device, which MPS refuses")
    checked = tensors_in(args[0], args[2:]) if op.overloadpacket in INDEXING else tensors_in(args, kwargs)
    if op.overloadpacket is not aten.copy_ and any(one.ndim and not isinstance(one, Simulated) for one in checked):
        raise RuntimeError(f"Expected all tensors to be on the same device, but {op} found sim:0 and cpu")


def made_on_cpu(op):
    return lambda *args, **kwargs: Simulated(op(*args, **kwargs | {"device": torch.device("cpu"), "pin_memory": None}))


def copy_from(source, target, non_blocking=False):
    on_cpu(target).copy_(on_cpu(source))
    return target


def lstm_cell(from_input, from_state, cell, input_bias=0, state_bias=0):
    keep, forget, new, show = (from_input + from_state + input_bias + state_bias).chunk(4, 1)
    cell = forget.sigmoid() * cell + keep.sigmoid() * new.tanh()
    return show.sigmoid() * cell.tanh(), cell, cell


def gru_cell(from_input, from_state, state, input_bias=0, state_bias=0):
    inputs, states = (from_input + input_bias).chunk(3, 1), (from_state + state_bias).chunk(3, 1)
    reset, update = ((inputs[gate] + states[gate]).sigmoid() for gate in (0, 1))
    new = (inputs[2] + reset * states[2]).tanh()
    return (state := new + update * (state - new)), state


library = torch.library.Library("aten", "IMPL")
for factory in (aten.empty.memory_format, aten.empty_strided.default, aten.arange.default, aten.arange.start):
    library.impl(factory, made_on_cpu(factory), "PrivateUse1")
library.impl(aten.arange.start_step, made_on_cpu(aten.arange.start_step), "PrivateUse1")
library.impl("_copy_from", copy_from, "PrivateUse1")
for key in ("AutogradPrivateUse1", "PrivateUse1"):  # any device but the CPU runs a recurrent layer through these
    library.impl("_thnn_fused_lstm_cell", lstm_cell, key)
    library.impl("_thnn_fused_gru_cell", gru_cell, key)

os.environ["ACCELERATE_TORCH_DEVICE"] = str(DEVICE)
torch.accelerator.current_accelerator = lambda check_available=False: torch.device("sim")
torch.accelerator.device_count = lambda: 1
torch.accelerator.set_device_index = lambda index: None
torch.accelerator.is_available = lambda: False  # keeps the loader and the optimiser away from streams
torch.sim.get_amp_supported_dtype = lambda: [torch.float16, torch.bfloat16]
