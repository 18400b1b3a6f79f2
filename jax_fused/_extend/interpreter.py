"""Runs a user's kernel on the CPU, between the guard bands that our own kernels get."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from jax_fused._extend.call import Call, Pointer, Scalar
from jax_fused._extend.entry import Entry
from jax_fused._kernel import compat
from jax_fused._kernel.arguments import TRITON_TYPES
from jax_fused._kernel.guards import Guarded


def interpreter_for(call: Call) -> Callable[..., list[np.ndarray]]:
    """A function from the operands to the results."""
    if call.kernel.is_gluon():
        raise NotImplementedError(f"{call.name} is a Gluon kernel, which Triton cannot interpret.")
    return functools.partial(_interpret, call)


def _interpret(call: Call, *inputs: Any) -> list[np.ndarray]:
    memory = [Guarded(math.prod(x.shape), x.dtype) for x in call.buffers]
    copied = [*enumerate(inputs), *((len(inputs) + to, inputs[i]) for i, to in call.aliases)]
    for buffer, array in copied:
        memory[buffer].contents[:] = np.asarray(array).ravel()

    def value(argument: Pointer | Scalar) -> Any:
        if isinstance(argument, Scalar):
            number = np.frombuffer(argument.data, argument.dtype).copy()
            return compat.interpreted_scalar(number, TRITON_TYPES[number.dtype.name])
        element_type = TRITON_TYPES[call.buffers[argument.buffer].dtype.name]
        return compat.interpreted_pointer(memory[argument.buffer].address, element_type)

    entry = Entry(call)
    arguments = {name: value(x) for name, x in entry.parameters.items()} | entry.constants
    with (
        compat.fourth_axis(entry.folded),
        compat.interpreting(entry.function, entry.grid, is_ours=False) as run,
        np.errstate(all="ignore"),
    ):
        for program in np.ndindex(*entry.grid):
            run(program, **arguments)

    for i, (own, array_type) in enumerate(zip(memory, call.buffers, strict=True)):
        own.check(f"{call.name} wrote outside its {array_type.dtype}{list(array_type.shape)}.")
        if i < len(inputs) and own.contents.tobytes() != np.asarray(inputs[i]).tobytes():
            raise RuntimeError(f"{call.name} wrote to an input. Pass a jax.Ref, or alias it.")
    results = zip(memory[len(inputs) :], call.buffers[len(inputs) :], strict=True)
    return [own.contents.astype(x.dtype).reshape(x.shape) for own, x in results]
