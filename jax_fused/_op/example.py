"""A small and typical call of an op on random operands, which runs another call's binaries.

The first call may be a poor witness for all that share them: one token long, or with a scale of 0.
"""

import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

from jax_fused._kernel.primitive import calls_of
from jax_fused._kernel.specialization import Specialization, specialize
from jax_fused._op.op import Op
from jax_fused._op.rule import Arrays, Operand, Span
from jax_fused._op.time_shards import WHOLE
from jax_fused._runtime.settings import Backend

_TILE = 128  # A size keeps its remainder by this, and with it its divisibility flags.
_SHORTEST = 2 * _TILE
_SPLIT_TIME = 64 * _TILE  # Long enough for a scan to chain its slices, as shards do.


@dataclasses.dataclass(frozen=True)
class Example:
    op: Op
    forward: Op | None  # It makes the residuals, which cannot be random.
    types: dict[str, Any]  # Of the other operands.

    @classmethod
    def of(cls, op: Op, types: dict[str, Any]) -> "Example":
        forward, operands = op.forward, op.rule.operands
        inputs = {x.name for x in forward.rule.operands} if forward else set()
        if not (forward and inputs <= set(types) and any(x.is_residual for x in operands)):
            return cls(op, None, types)
        vmaps = tuple(shared for shared in op.vmaps if not inputs <= set(shared))
        forward = dataclasses.replace(forward, vmaps=vmaps, saves=True)
        return cls(op, forward, {x.name: types[x.name] for x in operands if not x.is_residual})

    def function(self, backend: Backend | None) -> Callable[[Arrays], Arrays]:
        def run(op: Op, arrays: Arrays) -> Arrays:
            return op.untuned(backend)({x.name: arrays[x.name] for x in op.rule.operands})

        return lambda x: run(self.op, x | run(self.forward, x) if self.forward else x)

    def binaries(self, backend: Backend) -> frozenset[Specialization]:
        return frozenset(specialize(x)[0] for x in calls_of(self.function(backend), self.types))

    def operands(self, key: jax.Array) -> Arrays:
        keys = jax.random.split(key, len(self._operands))
        return {x.name: self._drawn(x, own) for x, own in zip(self._operands, keys, strict=True)}

    def smallest(self, backend: Backend, wanted: frozenset[Specialization]) -> "Example":
        """Changes one thing after another, where that loses none of the `wanted` binaries."""
        is_sharded = self.op.rule.time_shards.count > 1
        example = self._on_one_device() if is_sharded else self
        covered = wanted & example.binaries(backend)

        def take_first(trials: Iterable[Example]) -> None:
            nonlocal example, covered
            for trial in trials:
                if (own := wanted & trial.binaries(backend)) >= covered:
                    example, covered = trial, own
                    return

        if hasattr(self.op.options, "typical"):
            take_first([example._with_options(example.op.options.typical())])
        for factor in example._factors():
            sizes = example._sizes_for(factor, 1 if is_sharded else 2, not backend.interpreted)
            take_first([example._resized({factor: size}) for size in sizes])
        return example

    @property
    def _operands(self) -> list[Operand]:
        return [x for x in self.op.rule.operands if x.name in self.types]

    @property
    def _sizes(self) -> dict[str, int]:
        return self.op.rule.keeping(self.types).sizes(self.types)

    def _factors(self) -> list[str]:
        """Those that no weight has."""
        fixed = "".join(x.factors for x in self._operands if x.is_weight)
        every = dict.fromkeys("".join(x.factors for x in self._operands))
        return [factor for factor in every if factor not in fixed]

    def _sizes_for(self, factor: str, fewest: int, may_grow: bool) -> Iterator[int]:
        """Shortest first. A batch may be very short, and any other axis gets a few tiles."""
        first, size = self._operands[0].factors, self._sizes[factor]
        is_batch = factor.isupper() or factor in first[:-2][: len(self.op.vmaps) + 1]
        shortest = fewest if is_batch else _SHORTEST
        is_length = factor in (self.op.rule.time or self.op.rule.split[: len(first) - 1])
        # A batch that cannot be split is no plain one: a ragged batch is one row.
        grows = is_length or (is_batch and factor in self.op.rule.split)
        if size < shortest and may_grow and grows:
            yield shortest + size % _TILE * (not is_batch)
        for power in (2**n for n in range(size.bit_length())):
            if shortest <= (candidate := power + size % _TILE * (power >= _TILE)) < size:
                yield candidate

    def _with_options(self, options: Any) -> "Example":
        forward = self.forward and dataclasses.replace(self.forward, options=options)
        return Example(dataclasses.replace(self.op, options=options), forward, self.types)

    def _resized(self, changes: dict[str, int]) -> "Example":
        sizes = self._sizes | changes
        types = {
            x.name: jax.ShapeDtypeStruct([sizes[f] for f in x.factors], self.types[x.name].dtype)
            for x in self._operands
        }
        return dataclasses.replace(self, types=types)

    def _on_one_device(self) -> "Example":
        def alone(op: Op) -> tuple[Op, dict[str, Any]]:
            op, types = (op.definition.stand_in or (lambda *x: x))(op, self.types)
            rule = dataclasses.replace(op.element_rule, time_shards=WHOLE)
            options = dataclasses.replace(op.options, time=WHOLE)
            return dataclasses.replace(op, element_rule=rule, options=options), types

        op, types = alone(self.op)
        example = Example(op, self.forward and alone(self.forward)[0], types)
        if self.op.definition.stand_in:
            return example
        length = example._sizes[time := op.rule.time[0]]
        return example._resized({time: max(length, _SPLIT_TIME + length % _TILE)})

    def _drawn(self, operand: Operand, key: jax.Array) -> jax.Array:
        shape, dtype = self.types[operand.name].shape, self.types[operand.name].dtype
        is_integer = jnp.issubdtype(dtype, jnp.integer)
        if dtype == jnp.bool_:
            return jax.random.bernoulli(key, 0.8, shape)
        if is_integer and operand.span is None:
            return jax.random.bits(key, shape, jnp.uint32).astype(dtype)
        span = operand.span or Span(-1, 1)
        values = jax.random.uniform(key, shape, jnp.float32, span.low, span.high)
        values *= math.prod(self._sizes.get(factor, 1) for factor in span.of)
        values = jnp.sort(values) if span.is_sorted else values
        return (jnp.floor(values) if is_integer else values).astype(dtype)
