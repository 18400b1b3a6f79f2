"""One launch of a user's kernel, with nothing left open but the target."""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax
import numpy as np


@dataclasses.dataclass(frozen=True)
class Pointer:
    buffer: int  # Among the operands, and then the results.


@dataclasses.dataclass(frozen=True)
class Scalar:
    """A run-time value. Its bytes tell apart what `==` does not, such as the two zeros."""

    dtype: np.dtype
    data: bytes
    is_multiple_of_16: bool = False  # A promise to the compiler.

    @classmethod
    def of(cls, value: Any, dtype: Any, specialises: bool = True) -> "Scalar":
        number = np.array(value, dtype)
        is_multiple = specialises and number.dtype.kind in "iu" and int(number) % 16 == 0
        return cls(number.dtype, number.tobytes(), is_multiple)


@dataclasses.dataclass(frozen=True)
class Constant:
    value: Any = dataclasses.field(compare=False, repr=False)  # `Call.digest` stands for it.


Argument = Pointer | Scalar | Constant | tuple  # A tuple holds arguments.


class Vmap(NamedTuple):
    size: int
    is_mapped: tuple[bool, ...]  # For each buffer.


@dataclasses.dataclass(frozen=True)
class Call:
    kernel: Any  # A `triton.jit` function.
    digest: str  # Of the kernel and the constants.
    name: str
    arguments: tuple[tuple[str, Argument], ...]
    # Both are those of one vmap element.
    operands: tuple[jax.ShapeDtypeStruct, ...]
    results: tuple[jax.ShapeDtypeStruct, ...]
    aliases: tuple[tuple[int, int], ...]  # An operand, and the result that starts as it.
    grid: tuple[int, ...]
    options: tuple[tuple[str, Any], ...]  # For Triton's compiler.
    vmaps: tuple[Vmap, ...] = ()  # Outermost first.

    @property
    def elements(self) -> int:
        return math.prod(vmap.size for vmap in self.vmaps)

    @functools.cached_property
    def buffers(self) -> list[jax.ShapeDtypeStruct]:
        """The operands and then the results, with the axes of the vmaps that map them."""
        return [
            x.update(shape=(*(v.size for v in self.vmaps if v.is_mapped[i]), *x.shape))
            for i, x in enumerate(self.operands + self.results)
        ]

    def strides(self, buffer: int) -> list[int]:
        """For each vmap, the entries between a buffer's elements. They are 0 where it is shared."""
        stride, strides = math.prod((self.operands + self.results)[buffer].shape), []
        for vmap in reversed(self.vmaps):
            strides.append(stride * vmap.is_mapped[buffer])
            stride *= vmap.size if vmap.is_mapped[buffer] else 1
        return strides[::-1]


def _is_leaf(argument: Any) -> bool:
    """Only tuples are containers, as in Triton. None is a leaf."""
    return not isinstance(argument, tuple)


leaves = functools.partial(jax.tree.leaves, is_leaf=_is_leaf)
map_leaves = functools.partial(jax.tree.map, is_leaf=_is_leaf)
