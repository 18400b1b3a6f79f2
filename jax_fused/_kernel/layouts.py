"""Lays out a launch's grid and arrays, with the sizes marked that are run-time numbers.

A pattern has a character for each of the first axes. The other axes are constants.

    .   A constant.
    *   A run-time size.
    t   A run-time size that all axes with this letter share, and so do their masks and strides.
    T   The same, but a size of 1 is a constant. An array can only be broadcast along such an axis.
"""

import dataclasses
import math
from collections.abc import Mapping, Sequence

from jax_fused._device.scalars import Divisor, run_time, symbol_of
from jax_fused._device.view import Grid, Layout, Vmap

# One vmap: its size, and the names of the arrays that it maps.
VmapLevel = tuple[int, frozenset[str]]
# For a letter or a config's field. Each one that spares masks or widens loads costs a binary.
Multiples = Mapping[str, Sequence[int]]


def flagged(size: int, name: str, multiples: Multiples) -> int:
    """A run-time number, of which the compiler knows the first of its multiples that fits."""
    multiple = next((x for x in multiples.get(name, ()) if size % x == 0), 1)
    return run_time(size, name, multiple_of=multiple)


def grid_of(shape: Sequence[int], pattern: str, vmaps: Sequence[VmapLevel] = ()) -> Grid:
    divisors = tuple(
        Divisor(size) if _is_constant(size, mark) else Divisor.at_run_time(size)
        for size, mark in zip(shape, pattern.ljust(len(shape), "."), strict=True)
    )
    elements = math.prod(size for size, _ in vmaps)
    return Grid(
        tuple(divisor.size for divisor in divisors),
        divisors,
        run_time(elements) if vmaps else 1,
        run_time(math.prod(shape) * elements),
    )


@dataclasses.dataclass(frozen=True)
class Layouts:
    """What all the arrays of one launch have in common."""

    programs: int = 1  # Of one vmap element.
    vmaps: Sequence[VmapLevel] = ()  # The outermost first.
    multiples: Multiples = dataclasses.field(default_factory=dict)
    checks_bounds: bool = False

    def of(self, name: str, shape: Sequence[int], pattern: str) -> Layout:
        marks = enumerate(zip(shape, pattern.ljust(len(shape), "."), strict=True))
        sizes = tuple(self._size(size, mark, f"{name}{axis}") for axis, (size, mark) in marks)
        return Layout(
            sizes,
            tuple(map(_multiple, sizes)),
            tuple(_product(sizes[axis + 1 :]) for axis in range(len(sizes))),
            _product(sizes),
            self._vmaps_over(name),
            name if self.checks_bounds else None,
        )

    def _size(self, size: int, mark: str, own_name: str) -> int:
        if _is_constant(size, mark):
            return size
        return flagged(size, own_name if mark == "*" else mark.lower(), self.multiples)

    def _vmaps_over(self, name: str) -> tuple[Vmap, ...]:
        found, period = [], self.programs
        inner: list[int] = []
        for level, (size, mapped) in enumerate(reversed(self.vmaps)):
            if name in mapped:
                elements = Divisor.at_run_time(size, f"vmap{level}")
                own = Divisor.at_run_time(period, f"period{level}")
                found.append(Vmap(own, elements, _product(inner, "i32")))
                inner.append(elements.size)
            period *= size
        return tuple(reversed(found))


def _is_constant(size: int, mark: str) -> bool:
    return mark == "." or (mark.isupper() and size == 1)


def _multiple(size: int) -> int:
    return symbol.multiple_of if (symbol := symbol_of(size)) else size


def _product(sizes: Sequence[int], type: str = "i64") -> int:
    """A parameter of its own, which unlike a product in the kernel takes no register."""
    names = [str(symbol.name) for symbol in map(symbol_of, sizes) if symbol]
    if not names:
        return math.prod(sizes)
    name = "_".join([*names, f"x{math.prod(x for x in sizes if not symbol_of(x))}"])
    return run_time(math.prod(sizes), name, type=type, multiple_of=math.prod(map(_multiple, sizes)))
