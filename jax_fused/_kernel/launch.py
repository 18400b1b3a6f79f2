"""Calls a kernel from traced JAX code, as one launch under any number of vmaps."""

import dataclasses
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax

from jax_fused._kernel import barriers
from jax_fused._kernel.arguments import Buffer, KernelCall
from jax_fused._kernel.kernel import Config, Kernel
from jax_fused._kernel.layouts import Layouts, VmapLevel, flagged, grid_of
from jax_fused._kernel.primitive import launch_p
from jax_fused._runtime import tracing
from jax_fused._runtime.settings import Backend

# Coordinates are int32 and may run a few tiles past the end. Offsets are int64.
_MAX_COORDINATE = 2**31 - 2**16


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

    Arguments are matched by name. The kernel takes each array as a `View`, and `grid`, `config` and
    any dataclass among the `constants` as a `Record`. Numbers are constexprs unless `run_time` has
    marked them. An array that is None or left out is None there. A parameter annotated with another
    named tuple gets the arrays that its fields name.

    A reshape around an in-place call can make XLA copy after all, so `seen_as` gives the kernel
    other shapes for the same memory.
    """
    given = {name: x for name, x in inputs.items() if x is not None}
    wanted = {name: x for name, x in outputs.items() if x is not None}
    present: dict[str, Any] = {**given, **wanted}
    types = {name: (x.shape, x.dtype) for name, x in present.items()}
    boxes = kernel.tma_boxes(config, **constants)
    multiples = kernel.multiples(config, types.keys())
    scalars = {name: flagged(vars(config)[name], name, multiples) for name in kernel.scalars}
    config = dataclasses.replace(config, **scalars)
    input_names = tuple(given)  # `run` outlives this trace, so it must hold no tracer.

    def run(vmaps: Sequence[VmapLevel], *arrays: jax.Array) -> Sequence[jax.Array]:
        layouts = Layouts(math.prod(grid), vmaps, multiples, backend.settings.checks_bounds)

        def buffer(name: str) -> Buffer:
            shape, dtype = types[name]
            seen = (seen_as or {}).get(name)
            layout = layouts.of(name, seen or shape, kernel.pattern(name))
            source = kernel.in_place.get(name)
            is_shared = not all(source in mapped for _, mapped in vmaps)
            source = source if source in input_names and not is_shared else None
            box, is_zeroed = boxes.get(name), name in kernel.zeroed
            is_update = source in kernel.updated
            return Buffer(name, dtype, layout, box, is_zeroed, source, is_update, seen and shape)

        call = KernelCall(
            kernel.source,
            grid_of(grid, kernel.pattern("grid"), vmaps),
            tuple(map(buffer, input_names)),
            tuple(map(buffer, wanted)),
            config,
            tuple(constants.items()),
            kernel.persistent,
            backend.settings.traces,
            kernel.zeroed_after,
        )
        _check_limits(call, backend)
        if backend.launcher == "jax-triton":
            # Or XLA may pass a slice in place, misaligned. Our own handler can copy just those.
            arrays = jax.lax.optimization_barrier(arrays)
        arrays = barriers.kept_in_place(arrays, call)
        with jax.named_scope(call.name):
            results = launch_p.bind(*arrays, call=call, backend=backend)
        results = barriers.unstacked(results, call, backend, kernel.only_kept)
        if call.traced:
            tracing.collect(call.name, results[-1], backend.target.clock_tick_ns)
        return results[: len(wanted)]

    results = _batchable(run, input_names, tuple(wanted), kernel.updated, ())(*given.values())
    varying = frozenset().union(*(jax.typeof(x).manual_axis_type.varying for x in given.values()))
    results = jax.lax.pcast(results, tuple(sorted(varying)), to="varying")
    return dict(zip(wanted, results, strict=True))


def _batchable(
    run: Callable,
    inputs: tuple[str, ...],
    outputs: tuple[str, ...],
    updated: Collection[str],
    vmaps: tuple[VmapLevel, ...],
) -> Callable:
    call = jax.custom_batching.custom_vmap(lambda *arrays: tuple(run(vmaps, *arrays)))

    @call.def_vmap
    def add_vmap(size: int, is_mapped: Sequence[bool], *arrays: jax.Array) -> tuple:
        mapped = [name for name, flag in zip(inputs, is_mapped, strict=True) if flag]
        copied = [name for name in inputs if name in updated and name not in mapped]
        own = (
            jax.lax.broadcast(x, (size,)) if name in copied else x
            for name, x in zip(inputs, arrays, strict=True)
        )
        level = size, frozenset([*mapped, *copied, *outputs])
        wider = _batchable(run, inputs, outputs, updated, (level, *vmaps))
        return wider(*own), (True,) * len(outputs)

    return call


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
