"""Calls a kernel from traced JAX code, as one launch under any number of vmaps."""

import functools
import logging
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax

from jax_fused._device.view import Grid, Layout
from jax_fused._kernel import barriers
from jax_fused._kernel.arguments import Buffer, KernelCall
from jax_fused._kernel.kernel import Config, Kernel
from jax_fused._runtime import cache, sources, tracing
from jax_fused._runtime.interpreter import INTERPRETER_TARGET
from jax_fused._runtime.plan import CALL_TARGET, call_attributes
from jax_fused._runtime.settings import Backend

# Coordinates are int32 and may run a few tiles past the end. Offsets are int64.
_MAX_COORDINATE = 2**31 - 2**16

_logger = logging.getLogger("jax_fused")

# One vmap: its size, and the names of the arrays that it maps.
_Vmap = tuple[int, frozenset[str]]


def like(array: jax.Array | None) -> jax.ShapeDtypeStruct | None:
    return None if array is None else jax.ShapeDtypeStruct(array.shape, array.dtype)


def float32(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jax.numpy.float32)


def launch(
    kernel: Kernel,
    backend: Backend,
    config: Config,
    grid: tuple[int, ...],
    inputs: Mapping[str, jax.Array | None],
    outputs: Mapping[str, jax.ShapeDtypeStruct | None],
    seen_as: Mapping[str, tuple[int, ...]] | None = None,
    **constants: Any,
) -> dict[str, jax.Array]:
    """Runs `kernel` at each point of `grid`, and returns the outputs by name.

    Arguments are matched by name. The kernel takes `grid`, `config` and the `constants` as
    constexprs, and each array as a `View`. An array that is None or left out is None there. A
    parameter annotated with another named tuple gets the arrays that its fields name.

    A reshape around an in-place call can make XLA copy after all, so `seen_as` gives the kernel
    other shapes for the same memory.
    """
    given = {name: x for name, x in inputs.items() if x is not None}
    wanted = {name: x for name, x in outputs.items() if x is not None}
    present: dict[str, Any] = {**given, **wanted}
    types = {name: (x.shape, x.dtype) for name, x in present.items()}
    boxes = kernel.tma_boxes(config, **constants)
    input_names = tuple(given)  # `run` outlives this trace, so it must hold no tracer.

    def run(vmaps: Sequence[_Vmap], *arrays: jax.Array) -> Sequence[jax.Array]:
        programs = math.prod(grid)

        def buffer(name: str) -> Buffer:
            shape, dtype = types[name]
            checked_as = name if backend.settings.checks_bounds else None
            seen = (seen_as or {}).get(name)
            layout = Layout.dense(seen or shape, _mapping(name, vmaps, programs), checked_as)
            source = kernel.in_place.get(name)
            if not all(source in mapped for _, mapped in vmaps):  # Several elements read it.
                source = None
            box, is_zeroed = boxes.get(name), name in kernel.zeroed
            return Buffer(name, dtype, layout, box, is_zeroed, source, seen and shape)

        call = KernelCall(
            kernel.source,
            Grid(grid, programs * math.prod(size for size, _ in vmaps)),
            tuple(map(buffer, input_names)),
            tuple(map(buffer, wanted)),
            config,
            tuple(constants.items()),
            kernel.persistent,
            backend.settings.traces,
            kernel.zeroed_after,
        )
        _check_limits(call, backend)
        facts = {"kernel": call.name, "items": call.grid.total, "launcher": backend.launcher}
        _logger.debug("%(kernel)s: %(items)s work items (%(launcher)s)", facts, extra=facts)
        with jax.named_scope(call.name):
            results = _LAUNCHERS[backend.launcher](call, backend, arrays)
        results = barriers.unstacked(results, call, backend, kernel.only_kept)
        if call.traced:
            tracing.collect(call.name, results[-1], backend.target.clock_tick_ns)
        return results[: len(wanted)]

    results = _batchable(run, input_names, tuple(wanted), ())(*given.values())
    varying = frozenset().union(*(jax.typeof(x).manual_axis_type.varying for x in given.values()))
    results = jax.lax.pcast(results, tuple(sorted(varying)), to="varying")
    return dict(zip(wanted, results, strict=True))


def _batchable(
    run: Callable, inputs: tuple[str, ...], outputs: tuple[str, ...], vmaps: tuple[_Vmap, ...]
) -> Callable:
    call = jax.custom_batching.custom_vmap(lambda *arrays: tuple(run(vmaps, *arrays)))

    @call.def_vmap
    def add_vmap(size: int, is_mapped: Sequence[bool], *arrays: jax.Array) -> tuple:
        mapped = [name for name, flag in zip(inputs, is_mapped, strict=True) if flag]
        wider = _batchable(run, inputs, outputs, ((size, frozenset([*mapped, *outputs])), *vmaps))
        return wider(*arrays), (True,) * len(outputs)

    return call


def _mapping(name: str, vmaps: Sequence[_Vmap], programs: int) -> tuple[tuple[int, int, int], ...]:
    entries = []
    period, stride = programs, 1
    for size, mapped in reversed(vmaps):
        if name in mapped:
            entries.append((period, size, stride))
            stride *= size
        period *= size
    return tuple(reversed(entries))


def _check_limits(call: KernelCall, backend: Backend) -> None:
    limit = backend.target.most_programs(call.config.num_warps, on_cuda=_MAX_COORDINATE)
    if call.grid.total > limit:
        raise ValueError(
            f"{call.name} needs {call.grid.total} programs, but "
            f"{backend.target.architecture} allows {limit}. Split the batch."
        )
    for buffer in call.buffers:
        if max(buffer.layout.shape) > _MAX_COORDINATE:
            raise ValueError(
                f"{buffer.name} has shape {buffer.layout.shape}, but kernels allow "
                f"{_MAX_COORDINATE} along one axis. Split the call."
            )


def _interpret(
    call: KernelCall, backend: Backend, arrays: Sequence[jax.Array]
) -> Sequence[jax.Array]:
    from jax_fused._kernel.interpreter import interpret

    types = [buffer.array_type for buffer in call.results]
    if backend.launcher == "callback":
        return jax.pure_callback(functools.partial(interpret, call), types, *arrays)
    custom_call = jax.ffi.ffi_call(INTERPRETER_TARGET, types, input_output_aliases=call.aliases)
    return custom_call(*arrays, call=call.to_json())


def _custom_call(
    call: KernelCall, backend: Backend, arrays: Sequence[jax.Array]
) -> Sequence[jax.Array]:
    types = [buffer.array_type for buffer in call.results]
    fills = barriers.first_contents(call, arrays, backend.settings.poison_outputs)
    prefilled = tuple(fills)

    def compile_now() -> dict[str, bytes]:
        from jax_fused._kernel.compiler import plan_launch

        return call_attributes(plan_launch(call, backend.target, prefilled=prefilled))

    digests = [sources.function_digest(x) for x in (call.kernel, *call.device_functions)]
    key = repr((digests, call, backend.target, prefilled))
    attributes = cache.read_or_make(key, compile_now) if all(digests) else compile_now()
    aliases = {len(arrays) + i: call.outputs.index(x) for i, x in enumerate(prefilled)}
    # ffi_call declares row-major layouts for every operand and result.
    custom_call = jax.ffi.ffi_call(CALL_TARGET, types, input_output_aliases=call.aliases | aliases)
    pairs = zip(call.inputs, arrays, strict=True)
    arrays = [x if own.name in backend.weights else barriers.steadied(x) for own, x in pairs]
    return custom_call(*arrays, *barriers.apart(fills.values()), **attributes)


def _through_jax_triton(
    call: KernelCall, backend: Backend, arrays: Sequence[jax.Array]
) -> Sequence[jax.Array]:
    from jax_fused._kernel import through_jax_triton

    return through_jax_triton.launch(call, backend, arrays)


_LAUNCHERS = {
    "native": _custom_call,
    "jax-triton": _through_jax_triton,
    "interpreter": _interpret,
    "callback": _interpret,
}
