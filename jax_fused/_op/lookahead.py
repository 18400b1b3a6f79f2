"""Finds the kernels that a program is yet to need, so that they compile in parallel.

JAX lowers one op at a time, and shows it nothing of the others. But it has traced them all by then,
so each op is noted as it is traced. A wrong guess only compiles a kernel that is not needed.
"""

import contextlib
import dataclasses
import threading
from collections.abc import Iterator

import jax

from jax_fused._kernel import binaries, workers
from jax_fused._kernel.arguments import KernelCall
from jax_fused._kernel.primitive import calls_of
from jax_fused._op import explicit
from jax_fused._op.op import Op
from jax_fused._runtime.settings import Backend
from jax_fused._runtime.threads import outside_any_trace

_MOST_NOTED = 256

_noted: list[tuple[Op, explicit.Types]] = []
_lock = threading.Lock()


def note(op: Op, types: explicit.Types) -> None:
    with _lock:
        _noted[:] = [*_noted[1 - _MOST_NOTED :], (op, types)]


def forget(op: Op) -> None:
    """A transformation has put another op in its place."""
    with _lock:
        _noted[:] = [entry for entry in _noted if entry[0] != op]


@contextlib.contextmanager
def while_lowering(op: Op, types: explicit.Types, backend: Backend | None) -> Iterator[None]:
    """The first kernel that the cache lacks starts the others. A warm run does no more work."""

    def start() -> None:
        if backend and backend.launcher == "native" and workers.COUNT and _noted:
            with _lock:
                ahead, _noted[:] = [(op, types), *_noted], []
            calls = outside_any_trace(lambda: [x for own in ahead for x in _calls(backend, *own)])
            workers.compile_ahead(calls, backend.target)

    token = binaries.on_miss.set(start)
    try:
        yield
    finally:
        binaries.on_miss.reset(token)
        with _lock:
            _noted[:] = [x for x in _noted if x[0] != op or _shapes(x[1]) != _shapes(types)]


def _shapes(types: explicit.Types) -> list[tuple[int, ...]]:
    return [x.shape for x in types.values()]


def _calls(backend: Backend, op: Op, types: explicit.Types) -> list[KernelCall]:
    request = op.request
    is_alike = request.settings == backend.settings and request.implementation != "interpret"
    if not is_alike or request.settings.recorder:  # The tuner must see only what runs.
        return []
    own = dataclasses.replace(backend, may_use_xla=request.implementation is None, gate=None)
    try:
        layout = explicit.layout(op.rule, types)
        shapes = {name: layout[name].shard_shape(x.shape) for name, x in types.items()}
        shards = {name: jax.ShapeDtypeStruct(shapes[name], x.dtype) for name, x in types.items()}
        return calls_of(op.function(own), shards)
    except Exception:  # It may need its mesh. Any real fault shows when the op is lowered.
        return []
