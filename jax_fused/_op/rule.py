"""How an op's arrays relate: one letter, a factor, for each dimension, as in einsum."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

from jax_fused._op.time_shards import WHOLE, TimeShards

Arrays = dict[str, jax.Array]
Names = tuple[str, ...]
Axes = dict[str, Names]  # The mesh axes over which each sharded factor is split.


@dataclasses.dataclass(frozen=True)
class Span:
    """Where an example draws an operand's values from, evenly. Integers are rounded down."""

    low: float
    high: float
    of: str = ""  # Both are multiplied by the sizes of those of these factors that the op has.
    is_sorted: bool = False  # Along the last axis.


DOCUMENT_IDS = Span(-0.2, 3, is_sorted=True)  # Some padding, and three documents.


@dataclasses.dataclass(frozen=True)
class Operand:
    name: str
    factors: str
    is_weight: bool = False  # Gathered where its sharding does not fit, as FSDP needs.
    is_addend: bool = False  # Enters a sum across shards once, not once for each shard.
    span: Span | None = None  # None is -1 to 1 for floats, and any value for other types.
    is_residual: bool = False  # The forward pass saved it.
    # Pairs of one of its factors, which counts blocks of entries, and the factor of those entries.
    # Both are split alike, and so that no block is cut.
    blocks: tuple[str, ...] = ()


@dataclasses.dataclass(frozen=True)
class Result:
    name: str
    factors: str
    dtype: Any
    summed: str = ""  # Shards of these factors give partial sums. Other missing ones give copies.
    is_saved: bool = False  # The backward pass reads it.
    is_output: bool = True  # If not, it has no derivative, and is made only for a backward pass.
    is_unique: bool = True  # If not, a kernel and the reference may rightly differ in it.
    stands_for: Callable[[Arrays], jax.Array] | None = None  # What comparisons read in its place.


@dataclasses.dataclass(frozen=True)
class Rule:
    operands: tuple[Operand, ...]
    results: tuple[Result, ...]
    split: str  # Factors that may be sharded. A shard sees the whole of every other one.
    result_sizes: tuple[tuple[str, int], ...] = ()  # Factors that no operand has.
    time: str = ""  # Factors that `time_shards` split together. The op exchanges what they need.
    time_shards: TimeShards = WHOLE
    resident: str = ""  # Split factors along which weights stay put, whatever that costs.
    # A split factor across whose shards the op exchanges values. Its options get the mesh `axes`.
    exchanged: str = ""

    @property
    def arrays(self) -> tuple[Operand | Result, ...]:
        return self.operands + self.results

    @property
    def blocks(self) -> dict[str, str]:
        """From each factor that counts blocks to that of their entries."""
        return {pair[0]: pair[1] for operand in self.operands for pair in operand.blocks}

    def cut_block(self, axes: Axes, types: Mapping[str, Any], mesh: Any) -> tuple[str, str] | None:
        """An operand whose blocks these shards would cut, and the factor that they split."""
        sizes = self.sizes(types)
        for operand in self.operands:
            for pair in operand.blocks:
                shards = math.prod(mesh.shape[name] for name in axes.get(pair[1], ()))
                if any(sizes[factor] % shards for factor in pair):
                    return operand.name, pair[1]
        return None

    def keeping(self, names: Collection[str]) -> "Rule":
        """Drops the optional operands that a call does not have."""
        return dataclasses.replace(
            self, operands=tuple(x for x in self.operands if x.name in names)
        )

    def widened(self, factor: str, shared: Collection[str]) -> "Rule":
        """Puts a split factor in front of all but the `shared` arrays. Such a result is a sum."""

        def widen(array: Any) -> Any:
            if array.name not in shared:
                return dataclasses.replace(array, factors=factor + array.factors)
            if isinstance(array, Result):
                return dataclasses.replace(array, summed=factor + array.summed)
            return array

        operands, results = (tuple(map(widen, side)) for side in (self.operands, self.results))
        split = self.split + factor
        return dataclasses.replace(self, operands=operands, results=results, split=split)

    def partial_gradients(self, operand: Operand) -> str:
        """The factors whose shards each hold a part of its gradient.

        The shards of a sum that an addend enters once each hold the whole of its gradient.
        """
        time = self.time[:1] if set(self.time).isdisjoint(operand.factors) else ""
        whole = operand.factors + "".join(x.summed for x in self.results if operand.is_addend)
        return "".join(factor for factor in self.split if factor not in whole) + time

    def sizes(self, types: Mapping[str, Any]) -> dict[str, int]:
        sizes = dict(self.result_sizes)
        for operand in self.operands:
            sizes.update(zip(operand.factors, types[operand.name].shape, strict=True))
        return sizes

    def assign(self, specs: Mapping[str, Sequence[Names]]) -> Axes:
        """Maps split factors to mesh axes. The first claim wins, and resident factors go first."""
        summed = "".join(result.summed for result in self.results)
        over_time = self.time_shards.explicit
        axes: Axes = dict.fromkeys(self.time, over_time) if over_time else {}
        claims = [
            (self.blocks.get(factor, factor), names, isinstance(array, Operand) and array.is_weight)
            for array in self.arrays
            if array.name in specs
            for factor, names in zip(array.factors, specs[array.name], strict=True)
        ]
        kept_split = self.resident + self.exchanged
        for factor, names, is_weight in sorted(claims, key=lambda x: x[0] not in self.resident):
            # As a plain matmul does, gather a weight rather than sum activations for its sake.
            is_gathered = is_weight and factor in summed and factor not in kept_split
            if factor not in self.split or is_gathered:
                continue
            unclaimed = set(names).difference(*axes.values())
            if free := tuple(itertools.takewhile(unclaimed.__contains__, names)):
                axes.setdefault(factor, free)
        return axes | {block: axes[own] for block, own in self.blocks.items() if own in axes}

    def summed_axes(self, axes: Axes) -> Names:
        return _over(axes, dict.fromkeys("".join(result.summed for result in self.results)))

    def completing_sums(self, per_shard: Callable[[Arrays], Arrays], axes: Axes) -> Callable:
        """Wraps a function of shards so that its partial sums are added across the mesh."""
        every_sum = self.summed_axes(axes)
        addends = [operand.name for operand in self.operands if operand.is_addend and every_sum]

        def complete(shards: Arrays) -> Arrays:
            once = {x: jnp.where(jax.lax.axis_index(every_sum) == 0, shards[x], 0) for x in addends}
            parts = per_shard(shards | once)
            return {
                x.name: jax.lax.psum(parts[x.name], _over(axes, x.summed)) for x in self.results
            }

        return complete


def _over(axes: Axes, factors: Iterable[str]) -> Names:
    return tuple(name for factor in factors for name in axes.get(factor, ()))


def named(arrays: Sequence[Operand | Result], values: Iterable[Any]) -> dict[str, Any]:
    return {array.name: value for array, value in zip(arrays, values, strict=True)}


def ordered(arrays: Sequence[Operand | Result], values: Mapping[str, Any]) -> tuple:
    return tuple(values[array.name] for array in arrays)


def specs(arrays: Sequence[Operand | Result], axes: Axes) -> dict[str, PartitionSpec]:
    return {array.name: PartitionSpec(*map(axes.get, array.factors)) for array in arrays}


def shardings(
    mesh: Any, arrays: Sequence[Operand | Result], axes: Axes
) -> dict[str, NamedSharding]:
    return {name: NamedSharding(mesh, spec) for name, spec in specs(arrays, axes).items()}
