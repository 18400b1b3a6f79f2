"""Device code that finds a program's work and its memory. No kernel does its own addressing.

`load` and `store` index like NumPy, with one scalar or tile of indices for each axis:

    load(query, (batch, rows[:, None], head, columns[None, :]))

A scalar must be in range. A tile must start in range, at a multiple of its length. Whatever it
holds past the end reads as 0 and is not written, at no cost where the axis is whole tiles. Any
other tile of indices needs a `when` that is false wherever it is out of range.
"""

import math

import triton
import triton.language as tl

from jax_fused._device.view import Grid, Layout, View

_MOST_PREFETCHED_LINES = tl.constexpr(1024)


@triton.constexpr_function
def _period(grid: Grid, axis: int) -> int:
    return math.prod(grid.shape[axis + 1 :])


@triton.jit
def coordinates(grid: tl.constexpr, work: tl.tensor) -> tl.tuple:
    """Where a work item lies on the grid."""
    found: tl.tuple = ()
    for axis in tl.static_range(len(grid.shape)):
        found = found + (work // _period(grid, axis) % grid.shape[axis],)
    return found


@triton.jit
def vmap_element(layout: tl.constexpr, work: tl.tensor) -> tl.tensor:
    """Which of the arrays that vmap stacked belongs to a work item."""
    element = work * 0
    for i in tl.static_range(len(layout.mapping)):
        element += work // layout.mapping[i][0] % layout.mapping[i][1] * layout.mapping[i][2]
    return element


@triton.constexpr_function
def _complaint(name: str, axis: int) -> str:
    return f"{name} is indexed out of bounds on axis {axis}"


@triton.jit
def check_index(
    index: tl.tensor, size: tl.tensor, name: tl.constexpr, axis: tl.constexpr, when: tl.tensor
) -> None:
    """`size` is None where an index past the end is masked."""
    is_inside = index >= 0
    if size is not None:
        is_inside &= index < size
    tl.device_assert(is_inside, _complaint(name, axis), mask=when)


@triton.constexpr_function
def loop_stages(layout: Layout, stages: int) -> int:
    """For a loop that names its own. Triton 3.6 cannot pipeline an assert for AMD."""
    return 1 if layout.checked_as else stages


@triton.jit
def _check_indices(layout: tl.constexpr, indices: tl.tuple, when: tl.tensor) -> None:
    for axis in tl.static_range(len(indices)):
        if layout.shape[axis] % indices[axis].numel.value == 0:
            check_index(indices[axis], layout.shape[axis], layout.checked_as, axis, when)
        else:
            check_index(indices[axis], None, layout.checked_as, axis, when)


@triton.jit
def _as_tensors(indices: tl.tuple) -> tl.tuple:
    """A constant is a plain integer, and so is a loop's variable in the interpreter."""
    tensors: tl.tuple = ()
    for axis in tl.static_range(len(indices)):
        index = indices[axis]  # Triton converts what is assigned.
        tensors = tensors + (index,)
    return tensors


@triton.jit
def _locate(view: View, given: tl.tuple, work: tl.tensor, when: tl.tensor = True) -> tl.tuple:
    layout: tl.constexpr = view.layout
    indices = _as_tensors(given)
    tl.static_assert(len(indices) == len(layout.shape))
    if layout.checked_as is not None:
        _check_indices(layout, indices, when)
    if work is None:
        work = tl.program_id(0)
    pointer = view.data + vmap_element(layout, work).to(tl.int64) * layout.size
    # Scalars first, so that the tile's offsets are the same in every pass of a loop.
    for axis in tl.static_range(len(indices)):
        if len(indices[axis].shape) == 0:
            pointer += indices[axis].to(tl.int64) * layout.strides[axis]
    in_range = True
    for axis in tl.static_range(len(indices)):
        if len(indices[axis].shape) > 0:
            pointer += indices[axis].to(tl.int64) * layout.strides[axis]
            if layout.shape[axis] % indices[axis].numel.value != 0:
                in_range &= indices[axis] < layout.shape[axis]
    return pointer, in_range


@triton.jit
def load(
    view: View, indices: tl.tuple, work: tl.tensor = None, when: tl.tensor = True
) -> tl.tensor:
    """A persistent kernel passes its current `work` item. Where not `when`, it reads 0."""
    pointer, in_range = _locate(view, indices, work, when)
    return tl.load(pointer, mask=in_range & when, other=0.0)


@triton.jit
def address(view: View, indices: tl.tuple, work: tl.tensor) -> tl.tensor:
    """Of one entry, for an atomic."""
    return _locate(view, indices, work)[0]


@triton.jit
def load_broadcast(view: View, indices: tl.tuple, work: tl.tensor = None) -> tl.tensor:
    """Like `load`, but an axis of size 1 takes any index. The first index must be a scalar."""
    own: tl.tuple = ()
    for axis in tl.static_range(len(indices)):
        own = own + (indices[0] * 0 if view.layout.shape[axis] == 1 else indices[axis],)
    return load(view, own, work)


@triton.jit
def load_pairs(view: View, rows: tl.tensor, pairs: tl.tensor) -> tl.tensor:
    """From a matrix of bytes with an even width: columns 2 i and 2 i + 1 as one int16."""
    start, in_range = _locate(view, (0, 0), None)[0], _locate(view, (rows, 0), None)[1]
    width: tl.constexpr = view.layout.shape[1] // 2
    if width % pairs.numel.value != 0:
        in_range &= pairs < width
    pointer = start.to(tl.pointer_type(tl.int16)) + rows.to(tl.int64) * width + pairs.to(tl.int64)
    return tl.load(pointer, mask=in_range, other=0)


@triton.jit
def store(
    view: View, indices: tl.tuple, value: tl.tensor, work: tl.tensor = None, when: tl.tensor = True
) -> None:
    """Rounds `value` to the array's dtype.

    Use `when`, not a branch: Gluon 3.6 crashes on a store in a branch that it can prove dead.
    """
    pointer, in_range = _locate(view, indices, work, when)
    tl.store(pointer, value.to(view.data.dtype.element_ty), mask=in_range & when)


@triton.jit
def prefetch(view: View, part: tl.tensor, parts: tl.constexpr) -> None:
    """NVIDIA only. Starts to bring part of an array into L2, if that is small. It may be None."""
    if view is not None:
        layout: tl.constexpr = view.layout
        per_line: tl.constexpr = 128 * 8 // view.data.dtype.element_ty.primitive_bitwidth
        each: tl.constexpr = (layout.size - 1) // (per_line * parts) + 1
        if each <= _MOST_PREFETCHED_LINES:
            lines = part * each + tl.arange(0, triton.next_power_of_2(each))
            start = view.data + vmap_element(layout, tl.program_id(0)).to(tl.int64) * layout.size
            pointers = start + tl.minimum(lines * per_line, layout.size - 1)
            tl.inline_asm_elementwise(
                "prefetch.global.L2 [$1];", "=r,l", [pointers], tl.int32, False, 1
            )
