"""Runs a portable kernel on the CPU, between poisoned guard bands that expose stray accesses."""

import time
import types
from collections.abc import Sequence
from typing import Any

import numpy as np

from jax_fused._device.view import View
from jax_fused._kernel import compat
from jax_fused._kernel.arguments import Buffer, KernelCall
from jax_fused._kernel.signature import signature_of
from jax_fused._runtime.tracing import ROW

_GUARD = 1 << 14  # Elements on each side of a buffer.


def interpret(call: KernelCall, *inputs: Any) -> list[np.ndarray]:
    """Outputs start as NaN, so an element that the kernel does not write stays NaN."""
    arrays = call.inputs + call.outputs
    memory = {buffer.name: _guarded(buffer) for buffer in arrays}
    memory |= {x.name: memory[x.overwrites] for x in call.outputs if x.overwrites}
    contents = {name: array[_GUARD:-_GUARD] for name, array in memory.items()}
    for buffer, array in zip(call.inputs, inputs, strict=True):
        contents[buffer.name][:] = np.asarray(array).ravel()
    kernel, names, bundles = signature_of(call)
    arguments = dict.fromkeys(names) | {k: _resolved(x) for k, x in call.other_arguments().items()}
    arguments |= {
        buffer.name: View(compat.interpreted_pointer(contents[buffer.name]), buffer.layout)
        for buffer in arrays
    }
    for name, bundle in bundles.items():
        arguments[name] = bundle(*map(arguments.pop, bundle._fields))
    timeline = np.zeros((call.grid.total, 1), ROW)
    # A GPU does not warn about infinities either.
    with compat.interpreting(kernel, call.grid.total) as run, np.errstate(all="ignore"):
        for program in range(call.grid.total):
            start = time.perf_counter_ns()
            run(program, **arguments)
            timeline[program] = (start, time.perf_counter_ns(), 0, call.grid.total)
    for name, array in memory.items():
        guards = np.concatenate([array[:_GUARD], array[-_GUARD:]])
        if guards.tobytes() != _poison(2 * _GUARD, array.dtype).tobytes():
            raise RuntimeError(f"{call.name} wrote outside {name}.")
    outputs = [contents[x.name].reshape(x.array_type.shape) for x in call.outputs]
    return [*outputs, timeline.view(np.int32)] if call.traced else outputs


def interpret_in_place(description: bytes, memory: Sequence[np.ndarray]) -> None:
    """Serves the handler. `memory` has the bytes of each operand and then of each result."""
    call = KernelCall.from_json(description)
    planned, actual = [x.nbytes for x in call.buffers], [x.nbytes for x in memory]
    if planned != actual:
        raise ValueError(f"{call.name} was planned for buffers of {planned} bytes, not {actual}.")
    arrays = [raw.view(buffer.dtype) for raw, buffer in zip(memory, call.buffers, strict=True)]
    inputs, outputs = arrays[: len(call.inputs)], arrays[len(call.inputs) :]
    for output, result in zip(outputs, interpret(call, *inputs), strict=True):
        output[:] = result.ravel()


def _resolved(constant: Any) -> Any:
    """With each `DeviceFunction` among its fields replaced by the function itself."""
    if hasattr(constant, "device_function"):
        return compat.kernel_named(constant.device_function)
    if hasattr(constant, "__dict__"):
        return types.SimpleNamespace(**{k: _resolved(x) for k, x in vars(constant).items()})
    return constant


def _guarded(buffer: Buffer) -> np.ndarray:
    dtype = "uint8" if buffer.dtype == bool else buffer.dtype
    array = _poison(buffer.copies * buffer.layout.size + 2 * _GUARD, np.dtype(dtype))
    if buffer.is_zeroed:
        array[_GUARD:-_GUARD] = 0
    return array


def _poison(size: int, dtype: np.dtype) -> np.ndarray:
    return np.full(size, np.iinfo(dtype).max if dtype.kind in "iu" else np.nan, dtype)
