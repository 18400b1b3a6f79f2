"""Lets XLA's CPU backend call the kernel interpreter through the native handler.

Unlike a host callback, such a call is self-contained: it can be partitioned and cached as a GPU's.
"""

import atexit
import ctypes
import functools
import pkgutil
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


@_Callback
def _serve(call: int, size: int, buffers: Any, count: int, message: int, room: int) -> None:
    try:
        memory = [np.ctypeslib.as_array(x.data, (x.bytes,)) for x in buffers[:count]]
        pkgutil.resolve_name(_INTERPRET)(ctypes.string_at(call, size), memory)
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
