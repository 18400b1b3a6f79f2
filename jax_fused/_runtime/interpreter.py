"""Lets XLA's CPU backend call the kernel interpreter through the native handler.

Unlike a host callback, such a call is self-contained: it can be partitioned and cached as a GPU's.
"""

import atexit
import ctypes
import functools
import pkgutil
import uuid
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jax_fused._runtime.handler import library, register_target
from jax_fused._runtime.targets import KernelsUnavailableError

INTERPRETER_TARGET = "jax_fused_interpret"
_INTERPRET = "jax_fused._kernel.interpreter:interpret_in_place"  # Named, as it imports Triton.


class _Buffer(ctypes.Structure):
    _fields_ = (("data", ctypes.POINTER(ctypes.c_uint8)), ("bytes", ctypes.c_uint64))


_TEXT = (ctypes.c_void_p, ctypes.c_size_t)
_Callback = ctypes.CFUNCTYPE(None, *_TEXT, ctypes.POINTER(_Buffer), ctypes.c_size_t, *_TEXT)


_PYTHON_CALLS: dict[str, Callable[[Sequence[np.ndarray]], None]] = {}


def run_in_place(
    function: Callable, operands: Sequence, results: Sequence, memory: Sequence[np.ndarray]
) -> None:
    """`memory` has the bytes of arrays of those types: each operand, and then each result."""
    pairs = zip(memory, (*operands, *results), strict=True)
    arrays = [raw.view(x.dtype).reshape(x.shape) for raw, x in pairs]
    found = function(*arrays[: len(operands)])
    for array, result in zip(arrays[len(operands) :], found, strict=True):
        array[...] = result.reshape(array.shape)


def python_call(function: Callable, operands: Sequence, results: Sequence) -> str:
    """Names a call that JSON cannot carry. Only this process can run it."""
    name = uuid.uuid4().hex
    _PYTHON_CALLS[name] = functools.partial(run_in_place, function, operands, results)
    return name


def _as_array(buffer: _Buffer) -> np.ndarray:
    if buffer.bytes == 0:  # Its address may be null.
        return np.empty(0, np.uint8)
    return np.ctypeslib.as_array(buffer.data, (buffer.bytes,))


@_Callback
def _serve(call: int, size: int, buffers: Any, count: int, message: int, room: int) -> None:
    try:
        memory, text = list(map(_as_array, buffers[:count])), ctypes.string_at(call, size)
        if text.startswith(b"{"):
            pkgutil.resolve_name(_INTERPRET)(text, memory)
        else:
            _PYTHON_CALLS[text.decode()](memory)
    except BaseException as error:  # ctypes would print it, and report success.
        text = f"{type(error).__name__}: {error}".encode(errors="replace")[:room]
        ctypes.memmove(message, text, len(text))


@functools.cache
def register_interpreter() -> bool:
    """Returns whether the handler can serve."""
    try:
        register_target(INTERPRETER_TARGET, "cpu", execute="jax_fused_interpret")
    except KernelsUnavailableError:
        return False
    library().jax_fused_set_interpreter(_serve)
    atexit.register(library().jax_fused_set_interpreter, None)
    return True
