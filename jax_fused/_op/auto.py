"""Auto mesh axes: Shardy chooses the layout from the rule, then the op is lowered for one shard."""

import dataclasses
import functools
import hashlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.custom_partitioning import custom_partitioning
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.core import Primitive
from jax.sharding import AbstractMesh, Mesh

from jax_fused._op import proposed
from jax_fused._op.explicit import splits_automatically
from jax_fused._op.op import Op
from jax_fused._op.rule import Arrays, Axes, Rule, named, ordered, shardings
from jax_fused._runtime.releases import warn_once
from jax_fused._runtime.settings import Backend
from jax_fused._runtime.sources import package_digest

# It is safe for our ops, but not for every other library's, so only the user may set it.
_CACHE_FLAG = "jax_remove_custom_partitioning_ptr_from_cache_key"


def has_auto_axes(context: Any, mesh: AbstractMesh) -> bool:
    """Whether XLA, and not the operands' types, will decide how they are split."""
    program = context.module_context.axis_context
    if mesh.empty:  # With no mesh in sight, jit may still be given sharded arguments.
        if getattr(program, "num_devices", 1) == 1:
            return False
        mesh = program.abstract_mesh
    return mesh is None or splits_automatically(mesh)


def with_devices(context: Any, name: str) -> Any:
    """`custom_partitioning` wants devices, which JAX supplies only if it sees it in the jaxpr.

    Shardings refer to devices by position, so any that are distinct will do.
    """
    module = context.module_context
    count, mesh = module.axis_context.num_devices, module.axis_context.abstract_mesh
    devices = tuple((module.backend.devices() if module.backend else jax.devices())[:count])
    if module.lowering_parameters.for_export or len(devices) < count:
        raise NotImplementedError(
            f"{name} cannot be exported, or lowered without its devices, under Auto mesh axes: its "
            "kernel is compiled only once XLA has chosen the shards. Use Explicit axes, as "
            'jax.make_mesh does by default, or shard_map, or implementation="xla".'
        )
    mesh = mesh or AbstractMesh((count,), ("devices",))
    program = dataclasses.replace(
        module.axis_context, device_assignment=devices, abstract_mesh=mesh
    )
    return context.replace(module_context=module.replace(axis_context=program))


def partitioned(primitive: Primitive, op: Op, backend: Backend) -> Callable[[Arrays], Arrays]:
    _warn_if_never_cached()
    rule = op.rule
    # Only its types are used. Tracing the kernel here would compile it for the whole arrays.
    call: Any = custom_partitioning(lambda *operands: tuple(primitive.bind(*operands, op=op)))
    partition = functools.partial(_partition, op, backend)
    call.def_partition(partition, decode_shardings=False, **_shardy_rule(rule))
    # The kernel is compiled after JAX's cache key is taken, so the key needs this in its place.
    parts = (package_digest(), op.definition.name, op.options, rule, op.vmaps, backend)
    fingerprint = hashlib.sha256(repr(parts).encode()).hexdigest()

    def function(arrays: Arrays) -> Arrays:
        with set_xla_metadata(jax_fused_op=fingerprint):
            return named(rule.results, call(*ordered(rule.operands, arrays)))

    return function


def _warn_if_never_cached() -> None:
    config = jax.config.values
    uses_cache = config["jax_enable_compilation_cache"] and config["jax_compilation_cache_dir"]
    if uses_cache and not config[_CACHE_FLAG]:
        warn_once(
            "Under Auto mesh axes, programs with jax_fused kernels miss JAX's persistent cache. "
            f'Use Explicit axes or shard_map, or set jax.config.update("{_CACHE_FLAG}", True).'
        )


def _shardy_rule(rule: Rule) -> dict[str, Any]:
    operands, results = ([x.factors for x in side] for side in (rule.operands, rule.results))
    factors = dict.fromkeys("".join(operands + results))  # Shardy wants them in this order.
    kept = "".join(results)
    whole = (f for f in factors if rule.blocks.get(f, f) not in rule.split)
    return {
        "sharding_rule": " -> ".join(", ".join(map(" ".join, x)) for x in (operands, results)),
        "need_replication_factors": tuple(whole),
        "reduction_factors": tuple(f for f in factors if f in rule.split and f not in kept),
    }


def _partition(op: Op, backend: Backend, mesh: Mesh, operands: tuple, results: tuple) -> Any:
    rule = op.rule
    types = named(rule.arrays, (*operands, *results))
    mesh, specs = proposed.as_specs(mesh.devices, types)
    axes = rule.assign(specs)
    while cut := rule.cut_block(axes, types, mesh):  # XLA then gathers along that factor.
        axes = {f: names for f, names in axes.items() if rule.blocks.get(f, f) != cut[1]}
    sizes, layout = rule.sizes(types), shardings(mesh, rule.arrays, axes)

    def per_shard(*shards: jax.Array) -> tuple:
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):  # The caller's may be ambient.
            arrays = {
                operand.name: _zero_padding(shard, operand.factors, axes, sizes)
                for operand, shard in zip(rule.operands, shards, strict=True)
            }
            return ordered(rule.results, op.on_a_shard(backend, axes)(arrays))

    return mesh, per_shard, ordered(rule.results, layout), ordered(rule.operands, layout)


def _zero_padding(shard: jax.Array, factors: str, axes: Axes, sizes: dict[str, int]) -> jax.Array:
    """XLA pads uneven shards with garbage, which would leak into sums. Zeros add nothing."""
    for axis, factor in enumerate(factors):
        if factor in axes and sizes[factor] % jax.lax.axis_size(axes[factor]) != 0:
            start = jax.lax.axis_index(axes[factor]) * shard.shape[axis]
            position = start + jax.lax.broadcasted_iota(start.dtype, shard.shape, axis)
            shard = jnp.where(position < sizes[factor], shard, jnp.zeros_like(shard))
    return shard
