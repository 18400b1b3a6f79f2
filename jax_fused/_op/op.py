"""What an op family defines, and the op that it calls."""

import dataclasses
import functools
import string
from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import Primitive
from jax.sharding import NamedSharding

from jax_fused._op import batching, explicit
from jax_fused._op.dispatch import Request, log_choice
from jax_fused._op.rule import Arrays, Axes, Names, Operand, Rule, named, ordered
from jax_fused._runtime.settings import Backend

# (backward op, its operands, the shardings that its results should end in) -> its results
Gradients = Callable[["Op", Arrays, dict[str, NamedSharding]], Arrays]


@dataclasses.dataclass(frozen=True)
class Definition:
    """The two ways to compute an op on one shard, and its derivative. Arrays go by name.

    Either way may return more than is wanted. XLA drops the rest, but cannot reach into a kernel.
    """

    name: str
    reference: Callable[..., Arrays]  # (options, **arrays)
    kernel: Callable[..., Arrays]  # (backend, options, names of the wanted results, **arrays)
    gradients: Gradients | None = None
    # Where a kernel goes on from a sum that shards may have to share: the ops before and after it.
    around_sum: Callable[["Op"], tuple["Op", "Op"]] | None = None
    # Where time is sharded: `(op, a shard's types)` to the same for one device, with its kernels.
    stand_in: Callable[["Op", dict[str, Any]], tuple["Op", dict[str, Any]]] | None = None
    # Where residuals depend on what is differentiated: `(op, those operands, dtypes)` to the op.
    saving: Callable[["Op", Collection[str], dict[str, Any]], "Op"] | None = None
    in_turn: bool = False  # A vmap that cannot join the batch is a loop, which bounds the scratch.

    @classmethod
    def without_kernel(cls, name: str, reference: Callable[..., Arrays]) -> "Definition":
        """Runs the reference on each shard, as a kernel would, with the same collectives."""

        def per_shard(backend: Backend, options: Any, wanted: Any, **arrays: jax.Array) -> Arrays:
            log_choice(name, "xla", "it has no kernel")
            return reference(options, **arrays)

        return cls(name, reference, per_shard)


@dataclasses.dataclass(frozen=True)
class Op:
    """One call of a definition. `apply.apply` runs it."""

    definition: Definition
    element_rule: Rule  # For one element of every vmap.
    options: Any  # The family's own frozen dataclass.
    request: Request
    vmaps: tuple[Names, ...] = ()  # Innermost first, each as the arrays that lack its axis.
    saves: bool = False  # It also returns what only its backward pass needs.
    forward: "Op | None" = None  # In a backward pass, the op whose gradients these are.

    def __repr__(self) -> str:
        return repr(self.options)

    def with_operands(self, *operands: Operand) -> "Op":
        """With these too, or in the place of those of their names. No vmap maps a new one."""
        rule, names = self.element_rule, [x.name for x in self.element_rule.operands]
        merged = {x.name: x for x in (*rule.operands, *operands)}
        rule = dataclasses.replace(rule, operands=tuple(merged.values()))
        vmaps = tuple((*shared, *(x for x in merged if x not in names)) for shared in self.vmaps)
        return dataclasses.replace(self, element_rule=rule, vmaps=vmaps)

    def exchanging_over(self, axes: Names) -> "Op":
        """With no axes, one shard runs the same kernels on its own."""
        if not self.rule.exchanged:
            return self
        forward = self.forward and self.forward.exchanging_over(axes)
        options = dataclasses.replace(self.options, axes=axes)
        return dataclasses.replace(self, options=options, forward=forward)

    def bind(self, primitive: Primitive, operands: Mapping[str, jax.Array]) -> Arrays:
        results = primitive.bind(*ordered(self.rule.operands, operands), op=self)
        return named(self.rule.results, results)

    def named_for_checkpoint(self, results: Arrays) -> Arrays:
        return {name: checkpoint_name(x, self.definition.name) for name, x in results.items()}

    @property
    def rule(self) -> Rule:
        """For the arrays that the primitive takes and returns."""
        return self._rules[-1]

    def function(self, backend: Backend | None) -> Callable[[Arrays], Arrays]:
        """The op by its kernel, for one shard, or with None by its reference."""
        if backend is None:
            return self.untuned(None)

        def by_kernels(arrays: Arrays) -> Arrays:
            alone = self.exchanging_over(())
            call, settings = alone._described(backend, arrays), backend.settings
            if settings.recorder:
                settings.recorder(call, alone, backend, arrays)
            file = settings.tuning_file
            tuned = backend.with_changes(file.changes(backend.target, call) if file else {})
            may_run = backend.gate is None or backend.gate(alone, tuned, arrays)
            return self.untuned(tuned if may_run else None)(arrays)

        return by_kernels

    def _described(self, backend: Backend, arrays: Arrays) -> str:
        """All that decides a call's kernels, in the same words in every process."""
        given = (f"{x.name}: {_type(arrays[x.name])}" for x in self.rule.operands)
        results = ", ".join(result.name for result in self.rule.results)
        vmaps = "".join(f", under a vmap that shares {sorted(x)}" for x in self.vmaps)
        way = "by default" if backend.may_use_xla else "by kernels"
        return f"{self.definition.name}({', '.join(given)}) -> {results}{vmaps}, {way}, {self!r}"

    def untuned(self, backend: Backend | None) -> Callable[[Arrays], Arrays]:
        """As `function`, with only the changes that `backend` has already."""
        wanted = [result.name for result in self.rule.results]
        if backend is not None:
            weights = frozenset(x.name for x in self.rule.operands if x.is_weight)
            backend = dataclasses.replace(backend, weights=weights)

        def on_element(arrays: Arrays) -> Arrays:
            # vmap and shard_map sort the names, and another order would compile another kernel.
            arrays = {operand.name: arrays[operand.name] for operand in self.rule.operands}
            with jax.numpy_rank_promotion("allow"):  # The caller's rule is for the caller's code.
                if backend is None:
                    results = self.definition.reference(self.options, **arrays)
                else:
                    results = self.definition.kernel(backend, self.options, wanted, **arrays)
            return {name: results[name] for name in wanted}

        function: Callable[[Arrays], Arrays] = on_element
        for rule, shared in zip(self._rules, self.vmaps, strict=False):
            # The reference gets whole arrays, where merging two sharded axes would move data.
            folds = backend is not None and batching.can_fold(rule, shared)
            mapped = batching.in_turn if self.definition.in_turn else batching.mapped
            function = (batching.folded if folds else mapped)(function, shared)
        return function

    def plain(self, types: explicit.Types) -> Callable[[Arrays], Arrays]:
        """The reference. XLA partitions it, unless it exchanges arrays between shards itself.

        Nor where it might move weights that must stay split, except inside a shard_map.
        """
        stays_split = self.rule.resident or self.rule.exchanged
        keeps_weights = stays_split and explicit.splits_explicitly(self.rule, types)
        if self.rule.time_shards.count == 1 and not keeps_weights:
            return explicit.over_whole(self.function(None), self.rule, types)
        return explicit.over_shards(functools.partial(self.on_a_shard, None), self.rule, types)

    def on_a_shard(self, backend: Backend | None, axes: Axes) -> Callable[[Arrays], Arrays]:
        """The op on one shard of a mesh, with its partial sums added across `axes`."""
        around_sum, op = self.definition.around_sum, self
        if names := axes.get(self.rule.exchanged):
            op = self.exchanging_over(names)

        def complete(shards: Arrays) -> Arrays:
            if around_sum is None or jax.lax.axis_size(self.rule.summed_axes(axes)) == 1:
                return self.rule.completing_sums(op.function(backend), axes)(shards)
            for part in around_sum(self):
                operands = {operand.name: shards[operand.name] for operand in part.rule.operands}
                shards = shards | part.on_a_shard(backend, axes)(operands)
            return {result.name: shards[result.name] for result in self.rule.results}

        return complete

    @functools.cached_property
    def _rules(self) -> list[Rule]:
        """The element's rule, then that under each further vmap."""
        results = tuple(x for x in self.element_rule.results if x.is_output or self.saves)
        rules = [dataclasses.replace(self.element_rule, results=results)]
        for level, shared in enumerate(self.vmaps):
            rules.append(rules[-1].widened(string.ascii_uppercase[level], shared))
        return rules


def _type(array: jax.Array) -> str:
    return f"{array.dtype}{list(array.shape)}"
