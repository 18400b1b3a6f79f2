"""Compiles a user's kernel for a target, and plans its launch."""

import math
import re
from typing import Any

import triton

from jax_fused._extend.call import Call, Pointer
from jax_fused._extend.entry import MOST_ALONG_YZ, Entry
from jax_fused._kernel import compat
from jax_fused._kernel.arguments import TRITON_TYPES
from jax_fused._kernel.planning import bare_plan, check_shared_memory
from jax_fused._runtime import plan
from jax_fused._runtime.binary import Binary
from jax_fused._runtime.settings import Backend
from jax_fused._runtime.targets import Target

_MOST_PARAMETERS = 254  # The handler's, less Triton's two scratch pointers.
_LARGEST_CLUSTER = 8
_READS_THE_GRID = re.compile(r'inline_asm "[^"]*%n?(ctaid|clusterid)')


def plan_launch(call: Call, backend: Backend) -> plan.Plan:
    """Device scratch, if the kernel needs any, is one more result."""
    target, entry, options = backend.target, Entry(call), _options(call, backend)
    _check_limits(entry, options, target)
    binary = _compile(entry, options, target)
    if call.vmaps and _READS_THE_GRID.search(binary.stages["ttgir"]):
        raise NotImplementedError(
            f"{call.name} reads the grid in inline assembly, which under vmap would see every "
            "element's programs. Use tl.program_id and tl.num_programs, or jax.lax.map."
        )
    check_shared_memory(binary, target, "Use smaller tiles or fewer stages.")
    buffer_bytes = [x.size * x.dtype.itemsize for x in call.buffers]
    if binary.scratch_bytes:
        buffer_bytes.append(binary.scratch_bytes * binary.cluster * math.prod(entry.grid))
    parameters: list[plan.Parameter] = [
        plan.Pointer(x.buffer)
        if isinstance(x, Pointer)
        else plan.Scalar(int.from_bytes(x.data, "little"))
        for x in entry.parameters.values()
    ]
    return bare_plan(binary, target, entry.grid, buffer_bytes, parameters)


def _options(call: Call, backend: Backend) -> dict[str, Any]:
    options, platform = dict(call.options), backend.target.platform
    if foreign := options.keys() - compat.OPTION_NAMES[platform]:
        raise ValueError(f"Triton has no option {', '.join(sorted(foreign))} for {platform}.")
    if platform == "rocm" and options.get("launch_cooperative_grid"):
        raise NotImplementedError("launch_cooperative_grid is not supported on ROCm.")
    return options | ({"debug": True} if backend.settings.checks_bounds else {})


def _check_limits(entry: Entry, options: dict[str, Any], target: Target) -> None:
    name, cluster = entry.call.name, options.get("num_ctas", 1)
    if max(len(entry.parameters), len(entry.call.buffers)) > _MOST_PARAMETERS:
        raise ValueError(f"{name} has more than {_MOST_PARAMETERS} run-time arguments.")
    if cluster > _LARGEST_CLUSTER:
        raise NotImplementedError(f"num_ctas={cluster} is not supported. Use {_LARGEST_CLUSTER}.")
    most = target.most_programs(options.get("num_warps", 4), on_cuda=(2**31 - 1) // cluster)
    if entry.grid[0] > most or max(entry.grid[1:]) > MOST_ALONG_YZ:
        raise ValueError(
            f"{name} has the grid {entry.grid}, but {target.architecture} allows "
            f"{most, MOST_ALONG_YZ, MOST_ALONG_YZ}."
        )


def _compile(entry: Entry, options: dict[str, Any], target: Target) -> Binary:
    signature, promises = {}, {}
    for i, (name, x) in enumerate(entry.parameters.items()):
        if isinstance(x, Pointer):
            signature[name] = f"*{TRITON_TYPES[entry.call.buffers[x.buffer].dtype.name]}"
        else:
            signature[name] = TRITON_TYPES[x.dtype.name]
        if isinstance(x, Pointer) or x.is_multiple_of_16:  # The handler aligns every buffer.
            promises[i,] = [["tt.divisibility", 16]]
    signature |= dict.fromkeys(entry.constants, "constexpr")
    try:
        with compat.fourth_axis(entry.folded):
            return compat.compile_kernel(
                entry.function, signature, entry.constants, promises, target, options
            )
    except triton.CompilationError as error:
        own = error.__cause__ or error  # The outermost shows only our entry.
        raise own from own.__cause__
