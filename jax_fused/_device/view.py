"""How a kernel sees its grid and its arrays. Any size may be a constant or a run-time number."""

import dataclasses
from typing import Any, NamedTuple

from jax_fused._device.scalars import Divisor


@dataclasses.dataclass(frozen=True)
class Grid:
    """A flat range of work items, read as coordinates. The last one varies fastest."""

    shape: tuple[int, ...]
    divisors: tuple[Divisor, ...]  # The same sizes.
    elements: int  # Of every vmap together.
    total: int  # The product of the shape and of the elements.


@dataclasses.dataclass(frozen=True)
class Vmap:
    """One vmap over an array."""

    period: Divisor  # The work items of one element.
    elements: Divisor
    stride: int  # In arrays.


@dataclasses.dataclass(frozen=True)
class Layout:
    """A dense array as one vmap element sees it."""

    shape: tuple[int, ...]
    multiples: tuple[int, ...]  # Constants that divide the sizes. A constant size is its own.
    strides: tuple[int, ...]
    size: int
    vmaps: tuple[Vmap, ...]  # A shared array has none, so every element reads the same memory.
    checked_as: str | None  # If set, indices are asserted to be in range, under this name.


class View(NamedTuple):
    """An array inside a kernel. `addressing` and `sm90.pipeline` read and write through it."""

    data: Any  # A pointer, or a TMA descriptor.
    layout: Any
