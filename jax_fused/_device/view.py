"""How a kernel sees its grid and its arrays. Shapes are compile-time constants."""

import dataclasses
import math
from typing import Any, NamedTuple


@dataclasses.dataclass(frozen=True)
class Grid:
    """A flat range of work items, read as coordinates. The last one varies fastest."""

    shape: tuple[int, ...]
    total: int  # The product of the shape and of every vmap size.


@dataclasses.dataclass(frozen=True)
class Layout:
    """A dense array as one vmap element sees it."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    size: int
    # For each vmap over this array: (work items per element, elements, stride in arrays).
    # A shared array has no entry, so every element reads the same memory.
    mapping: tuple[tuple[int, int, int], ...]
    checked_as: str | None  # If set, indices are asserted to be in range, under this name.

    @classmethod
    def dense(
        cls,
        shape: tuple[int, ...],
        mapping: tuple[tuple[int, int, int], ...] = (),
        checked_as: str | None = None,
    ) -> "Layout":
        strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        return cls(shape, strides, math.prod(shape), mapping, checked_as)


class View(NamedTuple):
    """An array inside a kernel. `addressing` and `sm90.pipeline` read and write through it."""

    data: Any  # A pointer, or a TMA descriptor.
    layout: Any
