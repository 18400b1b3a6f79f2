"""What compiling and interpreting need that is private to Triton, or differs in 3.6 to 3.9."""

import contextlib
import dataclasses
import functools
import hashlib
import inspect
import linecache
import os
import pkgutil
import sys
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import numpy as np
import triton
import triton.language as tl
from triton.backends.amd.compiler import HIPOptions
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia import compiler as nvidia
from triton.compiler import code_generator
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon._runtime import GluonASTSource
from triton.language.extra import cuda, hip
from triton.language.semantic import TritonSemantic
from triton.runtime import Autotuner, Heuristics, interpreter

from jax_fused._kernel.checked_cache import with_checked_cache
from jax_fused._kernel.progress import Progress
from jax_fused._runtime import assemblers
from jax_fused._runtime.binary import Binary
from jax_fused._runtime.releases import major_minor
from jax_fused._runtime.targets import Target

# 3.9 never frees Gluon's layout classes, and at exit prints a page about all that they still reach.
# Python empties the modules that are alive then, so keeping them alive ends the report.
gl.BlockedLayout._modules = [
    x for name, x in sys.modules.copy().items() if name.startswith("triton")
]

# The interpreter patches `triton.language` for the whole process, so it excludes compiling.
_language_lock = threading.RLock()
_progress = Progress()


# On sm_100 to sm_110. Past it, Triton compiles a kernel that only traps.
_TENSOR_MEMORY_COLUMNS = 512


@triton.jit
def _unknown_unit() -> tl.tensor:
    return -1


# The intrinsics that tracing reads. AMD's compute unit has one from 3.8 on.
CLOCK_AND_UNIT = {
    "cuda": (cuda.globaltimer, cuda.smid),
    "rocm": (hip.memrealtime, getattr(hip, "smid", _unknown_unit)),
}


OPTION_NAMES = {
    platform: {field.name for field in dataclasses.fields(options)} - {"arch", "backend_name"}
    for platform, options in [("cuda", nvidia.CUDAOptions), ("rocm", HIPOptions)]
}


def kernel_named(name: str) -> Any:
    """Of "module:function", or of a `DeviceFunction` that has its own source."""
    module, _, source = name.partition(":")
    with _language_lock:
        return _defined_in(module, source) if "\n" in source else pkgutil.resolve_name(name)


@functools.lru_cache(maxsize=1024)
def _defined_in(module: str, source: str) -> Any:
    return define(source, vars(pkgutil.resolve_name(module)), is_gluon=False)


def define(source: str, scope: dict[str, Any], is_gluon: bool) -> Any:
    """The one Triton function in `source`, whose globals are `scope`."""
    # Triton reads a function's source through `inspect`.
    file = f"<source {hashlib.sha256(source.encode()).hexdigest()[:16]}>"
    linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
    defined: dict[str, Any] = {}
    exec(compile(source, file, "exec"), {"__name__": __name__, **scope}, defined)
    (function,) = defined.values()
    return (gluon.jit if is_gluon else triton.jit)(function)


def undecorated(kernel: Any) -> tuple[Any, list[Any]]:
    """A user's jitted function, and the autotuners and heuristics around it, outermost first."""
    decorators: list[Any] = []
    while isinstance(kernel, Autotuner | Heuristics):
        kernel, decorators = kernel.fn, [*decorators, kernel]
    if not isinstance(kernel, triton.JITFunction):
        raise TypeError(
            f"kernel={kernel!r} must be a triton.jit or gluon.jit function. In place of "
            'TRITON_INTERPRET, use implementation="interpret".'
        )
    return kernel, decorators


def names_set_by(decorator: Any) -> set[str]:
    if isinstance(decorator, Heuristics):
        return set(decorator.values)
    return {name for config in decorator.configs for name in config.kwargs}


def values_set_by(decorator: Any, defaults: dict, given: dict) -> dict[str, Any]:
    """Arguments and options. An autotuner's come from the one config that fits `given`."""
    if isinstance(decorator, Heuristics):
        found: dict[str, Any] = {}
        for name, heuristic in decorator.values.items():
            found[name] = heuristic(defaults | given | found)
        return found
    fitting = [
        config
        for config in decorator.configs
        if all(given.get(name, x) == x for name, x in config.all_kwargs().items())
    ]
    if len(fitting) != 1:
        raise NotImplementedError(
            f"triton.autotune is not supported with {len(fitting)} fitting configs, since nothing "
            "is timed while a program runs. Pass the values of one of them."
        )
    if fitting[0].pre_hook:
        raise NotImplementedError("A config's pre_hook is not supported. Use zeroed_outputs.")
    return fitting[0].all_kwargs()


@contextlib.contextmanager
def fourth_axis(folded: tuple[int, int] | None) -> Iterator[None]:
    """Splits an axis of the grid, for the kernels that are compiled or interpreted inside.

    `folded` is that axis and the size that it seems to have. `program_id(3)` gives the rest.
    """
    if folded is None:
        yield
        return
    split, size = folded

    def program_id(semantic: Any, axis: int) -> Any:
        if axis == 3:
            return semantic.floordiv(usual[0](semantic, split), size)
        found = usual[0](semantic, axis)
        return semantic.mod(found, size) if axis == split else found

    def num_programs(semantic: Any, axis: int) -> Any:
        return semantic.to_tensor(size) if axis == split else usual[1](semantic, axis)

    with _language_lock:
        usual = TritonSemantic.program_id, TritonSemantic.num_programs
        TritonSemantic.program_id, TritonSemantic.num_programs = program_id, num_programs
        try:
            yield
        finally:
            TritonSemantic.program_id, TritonSemantic.num_programs = usual


def descriptor_layout(element: str, block: tuple[int, ...]) -> Any:
    return gl.NVMMASharedLayout.get_default_for(list(block), tl.str_to_ty(element, None))


def compile_kernel(
    kernel: Any, signature: dict, constants: dict, promises: dict, target: Target, options: dict
) -> Binary:
    source_type = GluonASTSource if kernel.is_gluon() else triton.compiler.ASTSource
    is_cuda = target.platform == "cuda"
    if is_cuda:
        gpu = GPUTarget("cuda", target.capability, target.warp_size)
    else:
        gpu = GPUTarget("hip", target.architecture, target.warp_size)
    with compiling(target), _progress.compiling(kernel.__name__, target.architecture):
        source = source_type(kernel, signature, constants, promises)
        options = {"enable_fp_fusion": True, **options}
        compiled = with_checked_cache(lambda: triton.compile(source, target=gpu, options=options))
        image = compiled.asm["cubin" if is_cuda else "hsaco"]
        # Byte 8 of an AMD ELF file is its code object version, less 2.
        toolchain = _assembler(target).release if is_cuda else (image[8] + 2, 0)
    metadata = compiled.metadata
    _refuse_unsupported_launch(metadata)
    descriptors = getattr(metadata, "tensordesc_meta", None) or ()
    return Binary(
        name=metadata.name,
        image=image,
        toolchain=toolchain,
        warps=metadata.num_warps,  # Warp specialisation adds to the number that was asked for.
        warp_size=metadata.warp_size,
        shared_bytes=metadata.shared,
        scratch_bytes=getattr(metadata, "global_scratch_size", 0),
        cluster=metadata.num_ctas,
        is_cooperative=metadata.launch_cooperative_grid,
        uses_pdl=getattr(metadata, "launch_pdl", False),
        descriptors=tuple((d["swizzle"], tuple(d["block_size"])) for d in descriptors),
        stages=compiled.asm,
    )


@contextlib.contextmanager
def compiling(target: Target) -> Iterator[None]:
    """Holds Triton, set up to compile for `target`."""
    knobs = triton.knobs
    with (
        _language_lock,
        knobs.compilation.scope(),
        knobs.nvidia.scope(),
        knobs.amd.scope(),
        _nested_tuples(),
        _nesting_in_names(),
        _keeping_negations(),
    ):
        knobs.compilation.disable_line_info = True  # It would embed the install path.
        if target.platform == "rocm":
            knobs.amd.use_async_copy = False  # On gfx950, 3.9 fails in it on a short vector.
        if target.platform == "rocm" and major_minor(triton.__version__) < (3, 9):
            knobs.amd.use_in_thread_transpose = False  # 3.6 fails in it on some ragged tiles.
        named_by_user = {os.environ.get(f"TRITON_{x}_PATH") for x in ("PTXAS", "PTXAS_BLACKWELL")}
        if target.platform == "cuda":
            own = _assembler(target)
            choose = assemblers.require_sound if own.path in named_by_user else assemblers.choose
            knobs.nvidia.ptxas = knobs.nvidia.ptxas_blackwell = choose(own, target).path
        _forget_assembler()
        try:
            yield
        finally:
            _forget_assembler()


@contextlib.contextmanager
def _nested_tuples() -> Iterator[None]:
    """3.6 fills in an argument's inner tuples, but leaves their old types in the outer ones."""
    if (set_path := getattr(code_generator, "set_iterable_path", None)) is None:
        yield
        return

    def set_and_retype(outer: Any, path: tuple[int, ...], value: Any) -> None:
        if len(path) > 1:
            set_and_retype(outer[path[0]], path[1:], value)
            value = outer[path[0]]
        set_path(outer, path[:1], value)

    with mock.patch.object(code_generator, "set_iterable_path", set_and_retype):
        yield


def _keeping_negations() -> contextlib.AbstractContextManager:
    make_ptx = nvidia.CUDABackend.make_ptx

    def make_sound_ptx(*arguments: Any) -> str:
        return assemblers.with_negations_kept(make_ptx(*arguments))

    return mock.patch.object(nvidia.CUDABackend, "make_ptx", make_sound_ptx)


@contextlib.contextmanager
def _nesting_in_names() -> Iterator[None]:
    """3.6 takes calls with `(a, (b, c))` and with `(a, b, c)` for calls of one function."""
    if (find_paths := getattr(code_generator, "find_paths_if", None)) is None:
        yield
        return

    def find_and_note(arguments: Any, is_wanted: Callable) -> list:
        paths[:] = find_paths(arguments, is_wanted)
        return list(paths)

    def mangle_with_paths(*arguments: Any) -> str:  # It follows the search for a call's tensors.
        return f"{mangle(*arguments)}_{hashlib.sha256(repr(paths).encode()).hexdigest()[:8]}"

    paths: list[tuple[int, ...]] = []
    mangle = code_generator.mangle_fn
    with mock.patch.multiple(
        code_generator, find_paths_if=find_and_note, mangle_fn=mangle_with_paths
    ):
        yield


@contextlib.contextmanager
def passes_for(kernel: Any) -> Iterator[None]:
    """For jax-triton, which would have Triton's passes undo the layouts of a Gluon kernel."""
    backend = nvidia.CUDABackend
    usual = vars(backend)["make_ttir"], vars(backend)["make_ttgir"]
    if kernel.is_gluon():
        backend.make_ttir = staticmethod(lambda module, *_: module)
        backend.make_ttgir = backend.gluon_to_ttgir
    try:
        yield
    finally:
        backend.make_ttir, backend.make_ttgir = usual


def _assembler(target: Target) -> assemblers.Assembler:
    tool = nvidia.get_ptxas(target.capability)
    return assemblers.Assembler(tool.path, major_minor(tool.version))


def _forget_assembler() -> None:
    """Triton remembers these by architecture, so its cache would serve another's cubin."""
    nvidia.get_ptxas_version.cache_clear()
    nvidia.get_features.cache_clear()


def _refuse_unsupported_launch(metadata: Any) -> None:
    if getattr(metadata, "profile_scratch_size", 0):
        raise NotImplementedError(
            f"{metadata.name} was compiled with scratch for a profiler, which our launcher lacks. "
            "Turn off Triton's instrumentation."
        )
    if (getattr(metadata, "tmem_size", None) or 0) > _TENSOR_MEMORY_COLUMNS:
        raise ValueError(
            f"{metadata.name} needs {metadata.tmem_size} columns of tensor memory, but there are "
            f'{_TENSOR_MEMORY_COLUMNS}. Use implementation="xla".'
        )


def interpreted_pointer(address: int, element_type: str) -> Any:
    return interpreted_scalar(np.array([address], np.uint64), f"*{element_type}")


def interpreted_scalar(number: np.ndarray, triton_type: str) -> Any:
    dtype = tl.str_to_ty(triton_type, None)
    return tl.tensor(interpreter.TensorHandle(number, dtype), dtype)


@contextlib.contextmanager
def interpreting(
    kernel: Any, grid: tuple[int, ...], is_ours: bool = True
) -> Iterator[Callable[..., None]]:
    """Yields a function that runs one program of `kernel` with NumPy."""
    builder = interpreter.interpreter_builder
    # A rewritten function has a copy of its globals, which a user may change before the next call.
    rewritten = _rewritten_once if is_ours else functools.cache(_rewritten)

    def call_helper(helper: Any, /, *args: Any, **kwargs: Any) -> Any:
        return rewritten(helper.fn)(*args, **kwargs)

    def run_program(index: tuple[int, ...], /, **arguments: Any) -> None:
        builder.set_grid_idx(*index)
        call_helper(kernel, **arguments)

    with _language_lock:
        # Triton patches the language modules that it finds among a function's globals.
        scope = interpreter._patch_lang(types.SimpleNamespace(__globals__={0: tl, 1: tl.core}))
        try:
            scope.set_attr(triton.JITFunction, "__call__", call_helper)
            for name, member in list(vars(tl.tensor).items()):
                if isinstance(member, triton.JITFunction):  # Or `x.sum()` would not get `x`.
                    scope.set_attr(tl.tensor, name, functools.partialmethod(member))
            scope.set_attr(tl.tensor, "__index__", lambda tensor: int(tensor.handle.data.item()))
            scope.set_attr(builder, "create_dot", _dot_rounded_once)
            # Triton would compute on the raw bits of bfloat16, and truncate to it.
            scope.set_attr(interpreter, "_get_np_dtype", _numpy_dtype)
            scope.set_attr(interpreter, "_interpreter", _MEMORY)
            scope.set_attr(builder, "cast_impl", _cast)
            scope.set_attr(builder, "get_bf16", lambda x: _cast(builder.get_fp32(x), tl.bfloat16))
            # Debug mode keeps our asserts. Its overflow checks would take a sixth of the time.
            scope.set_attr(
                builder,
                "options",
                interpreter.InterpreterOptions(debug=True, sanitize_overflow=False),
            )
            builder.set_grid_dim(*grid)
            yield run_program
        finally:
            scope.restore()


def _numpy_dtype(dtype: Any, usual: Callable = interpreter._get_np_dtype) -> np.dtype:
    return np.dtype("bfloat16") if dtype.scalar.is_bf16() else usual(dtype)


def _bits(array: np.ndarray) -> np.ndarray:
    return array.view(np.uint16) if array.dtype == "bfloat16" else array


def _load(pointers: np.ndarray, mask: np.ndarray, other: np.ndarray, dtype: np.dtype) -> np.ndarray:
    return _NATIVE.load(pointers, mask, _bits(other), _bits(other).dtype).view(dtype)


# Its C++ part takes only NumPy's own dtypes.
_NATIVE = interpreter._interpreter
_MEMORY = types.SimpleNamespace(**vars(_NATIVE))
_MEMORY.load = _load
_MEMORY.store = lambda pointers, values, mask: _NATIVE.store(pointers, _bits(values), mask)


def _cast(source: Any, dtype: Any) -> Any:
    return interpreter.TensorHandle(source.data.astype(_numpy_dtype(dtype)), dtype.scalar)


def _dot_rounded_once(a: Any, b: Any, total: Any, *options: Any) -> Any:
    """Some BLAS kernels order a sum by the tile's shape, so two passes would differ on a score."""
    builder = interpreter.interpreter_builder
    wide = interpreter.TensorHandle(total.data.astype(np.float64), tl.float64)
    wide = type(builder).create_dot(builder, a, b, wide, *options)
    return interpreter.TensorHandle(wide.data.astype(total.data.dtype), total.dtype.scalar)


def _rewritten(function: Any) -> Callable:
    # Rewriting adds names to the function's globals, and loses its closure. So it gets a copy.
    scope = function.__globals__ | inspect.getclosurevars(function).nonlocals
    copy = types.FunctionType(function.__code__, scope, closure=function.__closure__)
    return interpreter.FunctionRewriter(copy).rewrite_ast()


_rewritten_once = functools.cache(_rewritten)
