"""The second launcher: hands a kernel call to jax-triton, which compiles and packs it afresh."""

import contextlib
import functools
import warnings
from collections.abc import Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jax_triton import triton_lib

from jax_fused._kernel import barriers, compat
from jax_fused._kernel.arguments import Buffer, KernelCall
from jax_fused._kernel.compiler import compile_call, descriptor_axes
from jax_fused._kernel.entry import entry_for
from jax_fused._runtime import releases
from jax_fused._runtime.settings import Backend
from jax_fused._runtime.targets import Target, local_gpus

_PTX_VERSION = 87  # jaxlib assembles the PTX with its own ptxas. This one needs CUDA 12.8.

# jax-triton compiles while JAX lowers. Our own primitive lets us hold Triton's lock then.
_launch_p = Primitive("fused_launch")
_launch_p.multiple_results = True


def launch(call: KernelCall, backend: Backend, arrays: Sequence[jax.Array]) -> Sequence[jax.Array]:
    # Or XLA may pass a slice in place, misaligned. Only our own handler can copy just those.
    arrays = jax.lax.optimization_barrier(arrays)
    return _launch_p.bind(*arrays, call=call, backend=backend)


@_launch_p.def_abstract_eval
def _result_types(*operands: Any, call: KernelCall, backend: Backend) -> list[Any]:
    return [jax.core.ShapedArray(x.array_type.shape, x.dtype) for x in call.results]


def _lower(context: Any, *values: Any, call: KernelCall, backend: Backend) -> Any:
    binary = compile_call(call, backend.target)  # For the same limits, and the number of warps.
    passes = compat.passes_for(compat.kernel_named(call.kernel))
    with compat.compiling(backend.target), passes, _launching(binary), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "input_output_aliases")  # A lowering cannot make Refs.
        return mlir.lower_fun(functools.partial(_call, call, backend))(context, *values)


mlir.register_lowering(_launch_p, _lower)


@contextlib.contextmanager
def _launching(binary: compat.Binary) -> Iterator[None]:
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
    entry = entry_for(call, target.platform)
    given = {buffer.name: array for buffer, array in zip(call.inputs, arrays, strict=True)}
    results = entry.buffers[len(arrays) :]
    types = [buffer.array_type for buffer in results]
    options: dict[str, Any] = {"out_shape": types}
    if releases.jax_triton_takes_gluon():
        compiler = {"enable_fp_fusion": True, "ptx_version": _PTX_VERSION}
        options = {"out_type": types, "backend_options": compiler}
        # Only an operand can be a descriptor. jaxlib misplaces results unless all are aliased.
        fills = barriers.first_contents(call, arrays, backend.settings.poison_outputs)
        if fills or any(x.box for x in results):
            blanks = barriers.apart(fills[x] if x in fills else _blank(x) for x in results)
            given |= {buffer.name: x for buffer, x in zip(results, blanks, strict=True)}
            options["input_output_aliases"] = {len(arrays) + i: i for i in range(len(results))}
    outputs = triton_lib.triton_call(
        *(_operand(x, given[x.name]) for x in entry.buffers if x.name in given),
        kernel=entry.function,
        grid=_programs(call, target),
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
    if buffer.box is None:
        return array
    layout = compat.descriptor_layout(buffer.element_type, buffer.block)
    return triton_lib.TensorDescriptor(array, *descriptor_axes(buffer), buffer.block, layout)


def _programs(call: KernelCall, target: Target) -> int:
    if call.persistent and (devices := local_gpus(target.platform)):
        return min(call.grid.total, devices[0].core_count)
    return call.grid.total
