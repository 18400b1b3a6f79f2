"""Lowers the primitive. Only here are the platform and the number of devices known."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jax_fused._op import auto, explicit, first_use, lookahead
from jax_fused._op.dispatch import choose
from jax_fused._op.op import Op
from jax_fused._op.rule import Arrays, named, ordered


def lower(primitive: Primitive, platform: str | None, context: Any, *values: Any, op: Op) -> Any:
    rule = op.rule
    # Varying axes are hidden, so that no implementation has to know of them.
    plain = [t.update(manual_axis_type=jax.sharding.ManualAxisType()) for t in context.avals_in]
    context, types = context.replace(avals_in=plain), named(rule.operands, plain)
    backend = choose(op.definition.name, op.request, platform, types)
    if backend and backend.checks_first_use:
        backend = dataclasses.replace(backend, gate=first_use.may_run)
    has_auto_axes = auto.has_auto_axes(context, explicit.mesh_of(types))
    if backend and has_auto_axes and (backend.settings.traces or backend.settings.recorder):
        raise NotImplementedError(
            f"{'trace_programs' if backend.settings.traces else 'tune'} cannot follow "
            f"{op.definition.name} under Auto mesh axes. Use Explicit axes, as jax.make_mesh does "
            "by default, or shard_map."
        )

    function: Callable[[Arrays], Arrays]
    if backend is None:
        function = op.plain(types)
    elif has_auto_axes and backend.launcher == "callback":
        # XLA crashes on a host callback that is made while it partitions.
        function = explicit.over_whole(op.function(backend), rule, types)
    elif has_auto_axes:
        context = auto.with_devices(context, op.definition.name)
        function = explicit.over_whole(auto.partitioned(primitive, op, backend), rule, types)
    else:
        # A shard_map made here, not while tracing, also works under a vmap over a sharded axis.
        function = explicit.over_shards(functools.partial(op.on_a_shard, backend), rule, types)

    def positional(*operands: jax.Array) -> tuple:
        arrays = named(rule.operands, operands)
        # Loops must carry the types that collectives return, unless our shard_map stops the checks.
        if rule.time_shards.manual and not explicit.mesh_of(types).explicit_axes:
            arrays = explicit.aligned(arrays, rule.time_shards.manual)
        return ordered(rule.results, function(arrays))

    with lookahead.while_lowering(op, types, backend):
        return mlir.lower_fun(positional)(context, *values)
