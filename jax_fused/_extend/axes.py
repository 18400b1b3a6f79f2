"""Reads an einsum-like statement of an op's axes, and matches it to one call's shapes."""

import dataclasses
import re
import string
from collections.abc import Sequence
from typing import Any

_TERM = re.compile(r"(\.\.\.)?[a-z]*")


@dataclasses.dataclass(frozen=True)
class Axes:
    operands: tuple[str, ...]
    results: tuple[str, ...]
    shardable: str

    @classmethod
    def parsed(cls, axes: str, shardable: str, summed: str) -> "Axes":
        sides = [tuple(side.split(",")) for side in axes.replace(" ", "").split("->")]
        terms = [term for side in sides for term in side]
        if len(sides) != 2 or not all(map(_is_term, terms)):
            raise ValueError(
                f'axes={axes!r} must be like "...d,d->...d": for each array, distinct lower-case '
                'letters, with an optional "..." first.'
            )
        known = set("".join(sides[0]))
        if "." in "".join(sides[1]) and "." not in known:
            raise ValueError(f'axes={axes!r} has "..." in a result, but in no operand.')
        if not _is_term(shardable) or not set(shardable) <= known:
            raise ValueError(f"shardable={shardable!r} must name axes of the operands in {axes!r}.")
        lacked = {letter for letter in shardable for term in sides[1] if letter not in term}
        if lacked != set(summed):
            raise ValueError(
                f"summed={summed!r} must name the shardable axes that a result lacks, which are "
                f"{sorted(lacked)}. An axis that such a result is no sum over cannot be shardable."
            )
        return cls(sides[0], sides[1], shardable)

    def for_shapes(self, names: Sequence[str], arrays: Sequence[Any]) -> "Axes":
        """With unused letters in place of "...". Raises unless the operands fit."""
        terms = zip(self.operands, arrays, strict=True)
        count = next((x.ndim - len(term) + 3 for term, x in terms if "." in term), 0)
        used = set("".join(self.operands + self.results))
        leading = "".join(x for x in string.ascii_lowercase if x not in used)[: max(count, 0)]
        operands, results, (shardable,) = (
            tuple(term.replace("...", leading) for term in side)
            for side in (self.operands, self.results, [self.shardable])
        )
        sizes: dict[str, Any] = {}
        for name, stated, term, x in zip(names, self.operands, operands, arrays, strict=True):
            match_sizes(f"{name}, whose axes are {stated!r},", term, x.shape, sizes)
        return Axes(operands, results, shardable)


def _is_term(term: str) -> bool:
    letters = term.lstrip(".")
    return bool(_TERM.fullmatch(term)) and len(set(letters)) == len(letters)


def match_sizes(name: str, term: str, shape: tuple[int, ...], sizes: dict[str, Any]) -> None:
    """Adds the letters that `sizes` lacks, and raises where it differs."""
    expected = [sizes.get(letter, "any") for letter in term]
    if len(shape) != len(term) or any(
        sizes.setdefault(letter, size) != size for letter, size in zip(term, shape, strict=True)
    ):
        raise ValueError(f"{name} has shape {shape}. It must be [{', '.join(map(str, expected))}].")
