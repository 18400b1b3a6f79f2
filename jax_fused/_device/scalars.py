"""Numbers that a launch passes to its kernel. All others are compiled into the binary.

`run_time` marks a number. To the host and the interpreter it stays an ordinary one. Device code
must work with a scalar and with a constexpr in its place, since jax-triton gets only constexprs.
"""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any, TypeVar

Number = TypeVar("Number", int, float)


@dataclasses.dataclass(frozen=True)
class Symbol:
    """All that the compiler knows of a run-time number."""

    name: str | None  # Those of one name share a parameter. None is named after its field.
    type: str
    multiple_of: int


class _Int(int):
    symbol: Symbol


class _Float(float):
    symbol: Symbol


def run_time(
    value: Number, name: str | None = None, *, type: str = "i32", multiple_of: int = 1
) -> Number:
    """`type` is Triton's, for an integer. Arithmetic on the result gives an unmarked number."""
    is_float = isinstance(value, float)
    assert is_float or value % multiple_of == 0
    marked: Any = _Float(value) if is_float else _Int(value)
    marked.symbol = Symbol(name, "fp32" if is_float else type, multiple_of)
    return marked


def symbol_of(value: Any) -> Symbol | None:
    return value.symbol if isinstance(value, _Int | _Float) else None


@dataclasses.dataclass(frozen=True)
class Divisor:
    """For `addressing.divide`. A GPU has no instruction that divides integers."""

    size: int
    multiplier: int | None = None  # None for a constant, where the compiler finds its own.
    shift: int | None = None

    @classmethod
    def at_run_time(cls, size: int, name: str | None = None) -> "Divisor":
        """Exact for dividends below 2^31 (Granlund and Montgomery, 1994)."""
        shift = (size - 1).bit_length()
        return cls(
            run_time(size, name),
            run_time(-(-(2**31 << shift) // size), name and f"{name}_multiplier", type="u32"),
            run_time(shift, name and f"{name}_shift"),
        )


@dataclasses.dataclass(frozen=True)
class Fields:
    """A dataclass as the compiler gets it: each run-time number is a `Symbol`."""

    items: tuple[tuple[str, Any], ...]

    @functools.cached_property
    def symbols(self) -> tuple[Symbol, ...]:
        return tuple(dict.fromkeys(_symbols_in(self.items)))


def _symbols_in(value: Any) -> Iterator[Symbol]:
    if isinstance(value, Symbol):
        yield value
    elif isinstance(value, Fields):
        yield from value.symbols
    elif isinstance(value, tuple):
        for item in value:
            yield from _symbols_in(item)
