"""Device code that finds a program's work and its memory. No kernel does its own addressing.

`load` and `store` index like NumPy, with one scalar or tile of indices for each axis:

    load(query, (batch, rows[:, None], head, columns[None, :]))

A scalar must be in range. A tile must start in range, at a multiple of its length. Whatever it
holds past the end reads as 0 and is not written, at no cost where the axis is known to be whole
tiles. Any other tile of indices needs a `when` that is false wherever it is out of range.

A tile of indices may be a pair, `(start, offsets)`. The compiler cannot bound an index along a
run-time size, so only then does it see that the addresses are constants apart.
"""

from typing import Any

import triton
import triton.language as tl

from jax_fused._device.compat import Record
from jax_fused._device.view import Layout, View

_MOST_PREFETCHED_LINES = tl.constexpr(1024)


@triton.constexpr_function
def is_one(size: Any) -> bool:
    """Whether it is the constant 1. Pass the field itself: assigning makes a tensor of it."""
    return isinstance(size, int) and size == 1


@triton.jit
def divide(x: tl.tensor, divisor: Record) -> tl.tuple:
    """The quotient and the remainder by a `Divisor`, for an `x` that is not negative."""
    unsigned = x.to(tl.uint32)  # Signed division takes more instructions.
    if divisor.multiplier is None:
        return (unsigned // divisor.size).to(tl.int32), (unsigned % divisor.size).to(tl.int32)
    else:
        multiplier = unsigned * 0 + divisor.multiplier
        quotient = (tl.umulhi(2 * unsigned, multiplier) >> divisor.shift).to(tl.int32)
        return quotient, x - quotient * divisor.size


@triton.jit
def is_within(index: tl.tensor, size: tl.tensor) -> tl.tensor:
    """`0 <= index < size` for an int32, in one comparison."""
    tl.static_assert(index.dtype == tl.int32)
    return index.to(tl.uint32) < size


@triton.jit
def coordinates(grid: Record, work: tl.tensor) -> tl.tuple:
    """Where a work item lies on the grid."""
    found: tl.tuple = ()
    for axis in tl.static_range(len(grid.shape) - 1, -1, -1):
        if axis == 0 and is_one(grid.elements) and not is_one(grid.shape[0]):
            index = work
        else:
            work, index = divide(work, grid.divisors[axis])
        tl.assume(index >= 0)
        found = (index,) + found
    return found


@triton.jit
def vmap_element(layout: Record, work: tl.tensor) -> tl.tensor:
    """Which of the arrays that vmap stacked belongs to a work item."""
    element = work * 0
    for i in tl.static_range(len(layout.vmaps)):
        vmap = layout.vmaps[i]
        element += divide(divide(work, vmap.period)[0], vmap.elements)[1] * vmap.stride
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
def _check_indices(
    layout: Record, indices: tl.tuple, when: tl.tensor, covers: tl.constexpr
) -> None:
    for axis in tl.static_range(len(indices)):
        if axis == covers or layout.multiples[axis] % indices[axis].numel.value == 0:
            check_index(indices[axis], layout.shape[axis], layout.checked_as, axis, when)
        else:
            check_index(indices[axis], None, layout.checked_as, axis, when)


@triton.constexpr_function
def _is_pair(index: Any) -> bool:
    return isinstance(index, tuple | tl.tuple)


@triton.jit
def _as_tensors(indices: tl.tuple) -> tl.tuple:
    """A constant is a plain integer, and so is a loop's variable in the interpreter."""
    tensors: tl.tuple = ()
    for axis in tl.static_range(len(indices)):
        # Triton converts what is assigned.
        index = indices[axis][0] + indices[axis][1] if _is_pair(indices[axis]) else indices[axis]
        tensors = tensors + (index,)
    return tensors


@triton.jit
def locate(
    view: View, given: tl.tuple, work: tl.tensor, when: tl.tensor = True, covers: tl.constexpr = -1
) -> tl.tuple:
    """The pointers and the mask of a `load`."""
    layout = view.layout
    indices = _as_tensors(given)
    tl.static_assert(len(indices) == len(layout.shape))
    if layout.checked_as is not None:
        _check_indices(layout, indices, when, covers)
    if work is None:
        work = tl.program_id(0)
    pointer = view.data + vmap_element(layout, work).to(tl.int64) * layout.size
    # Scalars first, so that the tile's offsets are the same in every pass of a loop.
    for axis in tl.static_range(len(indices)):
        if len(indices[axis].shape) == 0:
            pointer += indices[axis].to(tl.int64) * layout.strides[axis]
        elif _is_pair(given[axis]):
            start = given[axis][0]
            pointer += start.to(tl.int64) * layout.strides[axis]
    in_range = True
    for axis in tl.static_range(len(indices)):
        if len(indices[axis].shape) > 0:
            offsets = given[axis][1] if _is_pair(given[axis]) else indices[axis]
            pointer += offsets.to(tl.int64) * layout.strides[axis]
            if axis != covers and layout.multiples[axis] % indices[axis].numel.value != 0:
                in_range &= indices[axis] < layout.shape[axis]
    return pointer, in_range


@triton.jit
def load(
    view: View,
    indices: tl.tuple,
    work: tl.tensor = None,
    when: tl.tensor = True,
    covers: tl.constexpr = -1,
    other: tl.constexpr = 0.0,
) -> tl.tensor:
    """A persistent kernel passes its current `work` item. Where not `when`, it reads `other`.

    If `when` keeps the indices of an axis in range, naming it as `covers` spares that axis's mask.
    """
    pointer, in_range = locate(view, indices, work, when, covers)
    return tl.load(pointer, mask=in_range & when, other=other)


@triton.jit
def address(view: View, indices: tl.tuple, work: tl.tensor) -> tl.tensor:
    """Of one entry, for an atomic."""
    return locate(view, indices, work)[0]


@triton.jit
def load_broadcast(view: View, indices: tl.tuple, work: tl.tensor = None) -> tl.tensor:
    """Like `load`, but an axis of size 1 takes any index. The first index must be a scalar."""
    own: tl.tuple = ()
    for axis in tl.static_range(len(indices)):
        own = own + (indices[0] * 0 if is_one(view.layout.shape[axis]) else indices[axis],)
    return load(view, own, work)


@triton.jit
def load_words(view: View, at: tl.tuple, words: tl.tensor, word: tl.constexpr) -> tl.tensor:
    """Neighbouring columns as one integer of the type `word`. A row must be whole words.

    `at` has the rows, after the index of a matrix if the array is a stack of them.
    """
    last: tl.constexpr = len(at) - 1
    each: tl.constexpr = word.primitive_bitwidth // view.data.dtype.element_ty.primitive_bitwidth
    rows, width = at[last], view.layout.shape[last + 1] // each
    if last == 0:
        start, in_range = locate(view, (0, 0), None)[0], locate(view, (rows, 0), None)[1]
    else:
        start = locate(view, (at[0], 0, 0), None)[0]
        in_range = locate(view, (at[0], rows, 0), None)[1]
    if view.layout.shape[last + 1] // each % words.numel.value != 0:
        in_range &= words < width
    pointer = start.to(tl.pointer_type(word)) + rows.to(tl.int64) * width + words.to(tl.int64)
    return tl.load(pointer, mask=in_range, other=0)


@triton.jit
def load_pairs(view: View, at: tl.tuple, pairs: tl.tensor, when: tl.tensor) -> tl.tensor:
    """Neighbouring bytes of the last axis, whose size is even, as int16. `when` covers the rest."""
    start = locate(view, at + (tl.program_id(0) * 0,), None, when, 0)[0].to(
        tl.pointer_type(tl.int16)
    )
    width: tl.constexpr = view.layout.shape[len(at)] // 2
    if width % pairs.numel.value != 0:
        when &= pairs < width
    return tl.load(start + pairs, mask=when, other=0)


@triton.jit
def store(
    view: View, indices: tl.tuple, value: tl.tensor, work: tl.tensor = None, when: tl.tensor = True
) -> None:
    """Rounds `value` to the array's dtype.

    Use `when`, not a branch: Gluon 3.6 crashes on a store in a branch that it can prove dead.
    """
    pointer, in_range = locate(view, indices, work, when)
    tl.store(pointer, value.to(view.data.dtype.element_ty), mask=in_range & when)


@triton.jit
def prefetch(view: View, part: tl.tensor, parts: tl.constexpr) -> None:
    """NVIDIA only. Starts to bring part of an array into L2, if that is small. It may be None."""
    if view is not None:
        layout = view.layout
        per_line: tl.constexpr = 128 * 8 // view.data.dtype.element_ty.primitive_bitwidth
        each: tl.constexpr = (layout.size - 1) // (per_line * parts) + 1
        if each <= _MOST_PREFETCHED_LINES:
            lines = part * each + tl.arange(0, triton.next_power_of_2(each))
            start = view.data + vmap_element(layout, tl.program_id(0)).to(tl.int64) * layout.size
            pointers = start + tl.minimum(lines * per_line, layout.size - 1)
            _to_l2(pointers)


@triton.jit
def prefetch_entries(view: View, indices: tl.tuple) -> None:
    """NVIDIA only. The same for the sectors of these entries, which must be in range."""
    if view is not None:
        _to_l2(address(view, indices, None))


@triton.jit
def _to_l2(pointers: tl.tensor) -> None:
    tl.inline_asm_elementwise("prefetch.global.L2 [$1];", "=r,l", [pointers], tl.int32, False, 1)
