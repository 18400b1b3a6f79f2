"""The second launcher: hands a kernel call to jax-triton, which compiles and packs it afresh.

It cannot be told that a scalar is a multiple of a tile, so every size and number is a constant.
"""

import contextlib
import functools
import warnings
from collections.abc import Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import jax
from jax.interpreters import mlir
from jax_triton import triton_lib

from jax_fused._kernel import barriers, binaries, compat
from jax_fused._kernel.arguments import Buffer, KernelCall
from jax_fused._kernel.entry import entry_for
from jax_fused._kernel.planning import check_fits, descriptor_axes
from jax_fused._kernel.specialization import in_entry_order, specialize
from jax_fused._runtime import releases
from jax_fused._runtime.binary import Binary
from jax_fused._runtime.settings import Backend
from jax_fused._runtime.targets import Target, local_gpus

_PTX_VERSION = 87  # jaxlib assembles the PTX with its own ptxas. This one needs CUDA 12.8.


def lower(context: Any, values: Sequence[Any], call: KernelCall, backend: Backend) -> Any:
    """jax-triton compiles while JAX lowers, so this holds Triton's lock."""
    binary = binaries.read_or_compile(specialize(call)[0], backend.target)  # For its warps.
    check_fits(binary, call, backend.target)
    passes = compat.passes_for(compat.kernel_named(call.kernel))
    with compat.compiling(backend.target), passes, _launching(binary), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "input_output_aliases")  # A lowering cannot make Refs.
        return mlir.lower_fun(functools.partial(_call, call, backend))(context, *values)


@contextlib.contextmanager
def _launching(binary: Binary) -> Iterator[None]:
    """jax-triton launches the warps that it compiled for, but specialised warps come on top."""
    jaxlib = triton_lib.triton_kernel_call_lib

    def kernel(name: str, warps: int, *others: Any) -> Any:
        return jaxlib.TritonKernel(name, binary.warps if name == binary.name else warps, *others)

    triton_lib.triton_kernel_call_lib = SimpleNamespace(**vars(jaxlib) | {"TritonKernel": kernel})
    try:
        yield
    finally:
        triton_lib.triton_kernel_call_lib = jaxlib


def _call(call: KernelCall, backend: Backend, *arrays: jax.Array) -> list[jax.Array]:
    target = backend.target
    entry = entry_for(specialize(call, for_jax_triton=True)[0], target.platform)
    buffers = in_entry_order(call, for_jax_triton=True)
    given = {buffer.name: array for buffer, array in zip(call.inputs, arrays, strict=True)}
    results = buffers[len(arrays) :]
    types = [buffer.array_type for buffer in results]
    updates = {i: x for i, x in enumerate(results) if x.is_update}
    names = [buffer.name for buffer in buffers]
    options: dict[str, Any] = {
        "out_shape": types,
        "zeroed_outputs": tuple(i for i, x in enumerate(results) if x.is_zeroed),
        "input_output_aliases": {names.index(str(x.overwrites)): i for i, x in updates.items()},
    }
    if releases.jax_triton_takes_gluon():
        compiler = {"enable_fp_fusion": True, "ptx_version": _PTX_VERSION}
        options = {"out_type": types, "backend_options": compiler}
        # Only an operand can be a descriptor. jaxlib misplaces results unless all are aliased.
        fills = barriers.first_contents(call, arrays, backend.settings.poison_outputs)
        fills |= {x: given[str(x.overwrites)] for x in updates.values()}
        if fills or any(x.box for x in results):
            blanks = barriers.apart(fills[x] if x in fills else _blank(x) for x in results)
            given |= {buffer.name: x for buffer, x in zip(results, blanks, strict=True)}
            options["input_output_aliases"] = {len(arrays) + i: i for i in range(len(results))}
    outputs = triton_lib.triton_call(
        *(_operand(x, given[x.name]) for x in buffers if x.name in given),
        kernel=entry.function,
        grid=int(_programs(call, target)),
        name=call.name,
        num_warps=call.config.num_warps,
        num_stages=call.config.num_stages,
        compute_capability=target.capability if target.platform == "cuda" else None,
        **options,
        **entry.constants,
    )
    found = {buffer.name: output for buffer, output in zip(results, outputs, strict=True)}
    return [found[buffer.name] for buffer in call.results]


def _blank(buffer: Buffer) -> jax.Array:
    return jax.lax.empty(buffer.array_type.shape, buffer.dtype)


def _operand(buffer: Buffer, array: jax.Array) -> Any:
    if array.dtype == "float8_e4m3fn":  # jax-triton would not read `buffer.element_type`.
        array = jax.lax.bitcast_convert_type(array, "uint8")
    if buffer.box is None:
        return array
    layout = compat.descriptor_layout(buffer.element_type, buffer.block)
    return triton_lib.TensorDescriptor(array, *descriptor_axes(buffer), buffer.block, layout)


def _programs(call: KernelCall, target: Target) -> int:
    if call.persistent and (devices := local_gpus(target.platform)):
        return min(call.grid.total, devices[0].core_count)
    return call.grid.total
