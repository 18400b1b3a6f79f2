"""Runs a portable kernel on the CPU, between poisoned guard bands that expose stray accesses."""

import functools
import time
import types
from collections.abc import Sequence
from typing import Any

import numpy as np

from jax_fused._device.view import View
from jax_fused._kernel import compat
from jax_fused._kernel.arguments import Buffer, KernelCall
from jax_fused._kernel.guards import Guarded
from jax_fused._kernel.signature import bundled, signature_of
from jax_fused._runtime.interpreter import run_in_place
from jax_fused._runtime.tracing import ROW


def interpret(call: KernelCall, *inputs: Any) -> list[np.ndarray]:
    """`call` is from JSON. Outputs start as NaN, which stays where the kernel does not write."""
    arrays = call.inputs + call.outputs
    memory = {buffer.name: _guarded(buffer) for buffer in arrays}
    memory |= {x.name: memory[x.overwrites] for x in call.outputs if x.overwrites}
    contents = {name: own.contents for name, own in memory.items()}
    for buffer, array in zip(call.inputs, inputs, strict=True):
        contents[buffer.name][:] = np.asarray(array).ravel()
    kernel, names, bundles = signature_of(call.kernel, call.device_functions, memory)
    arguments = dict.fromkeys(names) | {k: _resolved(x) for k, x in call.other_arguments().items()}
    for buffer in arrays:
        pointer = compat.interpreted_pointer(memory[buffer.name].address, buffer.element_type)
        arguments[buffer.name] = View(pointer, buffer.layout)
    arguments = bundled(arguments, bundles, lambda name, views: bundles[name](*views))
    timeline = np.zeros((call.grid.total, 1), ROW)
    # A GPU does not warn about infinities either.
    with compat.interpreting(kernel, (call.grid.total, 1, 1)) as run, np.errstate(all="ignore"):
        for program in range(call.grid.total):
            start = time.perf_counter_ns()
            run((program, 0, 0), **arguments)
            timeline[program] = (start, time.perf_counter_ns(), 0, call.grid.total)
    for name, own in memory.items():
        own.check(f"{call.name} wrote outside {name}.")
    outputs = [contents[x.name].reshape(x.array_type.shape) for x in call.outputs]
    return [*outputs, timeline.view(np.int32)] if call.traced else outputs


def interpret_in_place(description: bytes, memory: Sequence[np.ndarray]) -> None:
    """Serves the handler. `memory` has the bytes of each operand and then of each result."""
    call = KernelCall.from_json(description)
    planned, actual = [x.nbytes for x in call.buffers], [x.nbytes for x in memory]
    if planned != actual:
        raise ValueError(f"{call.name} was planned for buffers of {planned} bytes, not {actual}.")
    operands, results = ([x.array_type for x in side] for side in (call.inputs, call.results))
    run_in_place(functools.partial(interpret, call), operands, results, memory)


def _resolved(constant: Any) -> Any:
    """With each `DeviceFunction` among its fields replaced by the function itself."""
    if hasattr(constant, "device_function"):
        return compat.kernel_named(constant.device_function)
    if hasattr(constant, "__dict__"):
        return types.SimpleNamespace(**{k: _resolved(x) for k, x in vars(constant).items()})
    return constant


def _guarded(buffer: Buffer) -> Guarded:
    memory = Guarded(buffer.copies * buffer.layout.size, buffer.dtype)
    if buffer.is_zeroed:
        memory.contents[:] = 0
    return memory
