"""Which parts of a shard's matmul are kernels. All are, if a kernel was asked for.

The times are an H200's, in microseconds. The adapters' benchmark checks the choices, and `tune`
replaces them with measurements.
"""

import dataclasses
import math

import jax

from jax_fused._gemm import configs
from jax_fused._gemm.options import Options
from jax_fused._gemm.problem import EXACT_ROWS, Size, size_of
from jax_fused._op.dispatch import log_choice
from jax_fused._op.rule import Arrays
from jax_fused._runtime.settings import Backend
from jax_fused._runtime.targets import TMA_MULTIPLE

_BYTES = 4e6  # To or from memory in a microsecond.
_OPERATIONS = 780e6  # On the tensor cores, likewise.
_LAUNCH = 2.5
_MARGIN = 0.96  # Both times are estimates.
FEW_ROWS_RANK = 256  # Beyond it, the kernel that reduces the K splits is slow.
_LONG_SUM, _LARGE_BASE = 8192, 2**25
_SPLITTING_ROWS = 256  # Up to here, XLA tends to split K, and to sum in a second kernel.
_WIDENING_ROWS = 257  # From here on, writing an 8-bit base out costs less than converting it.


def runs_matmul(backend: Backend, options: Options, arrays: Arrays) -> bool:
    return runs_despite(backend, "matmul", _against_matmul(backend, options, arrays))


def _against_matmul(backend: Backend, options: Options, arrays: Arrays) -> str | None:
    size = size_of(options, arrays)
    if size.x_bytes == 4 and size.rows > EXACT_ROWS:
        return "it is in float32"
    if not size.rank and not (size.w_bytes == 1 and configs.has_few_rows(backend, size)):
        return "there is no update to fuse"
    if configs.has_few_rows(backend, size):
        return _against_split_k(options, size)
    if size.inputs % TMA_MULTIPLE or size.outputs % TMA_MULTIPLE:
        return "its rows are not aligned"
    is_hopper = backend.target.architecture == "sm_90"
    if size.w_bytes == 1:
        return "it converts 8 bits faster for so many rows"
    if is_hopper and _sm90_time(backend, size) > _MARGIN * _xla_time(size):
        return "our tiles would leave too much of the GPU idle"
    return None


def _against_split_k(options: Options, size: Size) -> str | None:
    if size.rank > FEW_ROWS_RANK:
        return "its rank is too large for so few rows"
    if size.rows <= configs.MMA_ROWS:
        return None
    if options.transposed and size.w_bytes == 1 and size.inputs * size.outputs > _LARGE_BASE:
        return "two tiles of rows would each convert a large base"
    if not options.transposed and options.dropout_rate and size.inputs > _LONG_SUM:
        return "two tiles of rows would each go through a long K"
    return None


def _sm90_time(backend: Backend, size: Size) -> float:
    config = configs.SM90.heuristic(backend, size)
    projection = 0 if config.projector_ctas else _LAUNCH + 2 * size.rows * size.inputs / _BYTES
    return _LAUNCH + configs.sm90_time(backend.target, config, size) + projection


def _matmul_time(size: Size) -> float:
    entries = (size.inputs + size.rank) * size.outputs
    return math.hypot(2 * size.rows * entries / _OPERATIONS, 2 * entries / _BYTES)


def _xla_time(size: Size) -> float:
    """Beside the matmul, it reads x once more, and writes the update and adds it."""
    traffic = size.rows * (2 * size.inputs + 6 * size.outputs) / _BYTES
    return 4 * _LAUNCH + _matmul_time(size) + traffic


def adds_to_update(backend: Backend, size: Size, w: jax.Array) -> bool:
    """Whether Hopper's kernel should add `x @ w` to an update, which spares a pass over y."""
    if not configs.SM90.supports(backend, w):
        return False
    bare = dataclasses.replace(size, rank=0)
    ours = configs.sm90_time(backend.target, configs.SM90.heuristic(backend, bare), bare)
    if size.rows <= _SPLITTING_ROWS:
        theirs = _matmul_time(bare) + _LAUNCH
    else:
        theirs = _MARGIN * _matmul_time(bare) + 2 * size.rows * size.outputs / _BYTES
    reason = None if ours < theirs else "our tiles would leave too much of the GPU idle"
    return runs_despite(backend, "base", reason)


def widens_base(backend: Backend, size: Size, arrays: Arrays) -> bool:
    """Whether to write an 8-bit base out in x's dtype, on Hopper."""
    if "scales" not in arrays or "x_int8" in arrays or size.rows < _WIDENING_ROWS:
        return False
    if not backend.fits_sm90(arrays["x"].dtype, *arrays["w"].shape):
        return False
    return not runs_despite(backend, "conversion", "each tile of rows would repeat it")


def runs_despite(
    backend: Backend, part: str, reason: str | None, owner: str = "an adapter's"
) -> bool:
    if not backend.may_use_xla:
        return True
    if tuned := backend.changes_to(f"{part} by a kernel", [{"runs": bool(reason)}]):
        reason = None if tuned["runs"] else "it was faster when tuned"
    if reason:
        log_choice(f"{owner} {part}", "xla", reason)
        return False
    return True
