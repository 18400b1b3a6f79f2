"""Explicit and manual mesh axes, which JAX records in each array's type."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from jax_fused._op.rule import Arrays, Axes, Names, Rule, shardings, specs
from jax_fused._op.time_shards import TimeShards

Types = Mapping[str, Any]


def types_of(arrays: Mapping[str, jax.Array]) -> dict[str, Any]:
    return {name: jax.typeof(array) for name, array in arrays.items()}


def mesh_of(types: Types) -> AbstractMesh:
    meshes = (jax.sharding.get_abstract_mesh(), *(t.sharding.mesh for t in types.values()))
    return next((mesh for mesh in meshes if not mesh.empty), meshes[0])


def splits_automatically(mesh: AbstractMesh) -> bool:
    return any(mesh.shape[name] > 1 for name in mesh.auto_axes)


def splits_explicitly(rule: Rule, types: Types) -> bool:
    """By Explicit axes alone."""
    return bool(_explicit_axes(rule, types)) and not mesh_of(types).manual_axes


def axis_names(array_type: Any) -> list[Names]:
    entries = list(array_type.sharding.spec.partitions)
    entries += [None] * (array_type.ndim - len(entries))
    return [(entry,) if isinstance(entry, str) else tuple(entry or ()) for entry in entries]


def sharding_like(array: jax.Array, names: Sequence[Names] | None = None) -> NamedSharding | None:
    """An `out_sharding` on the array's mesh, with its own axis names unless others are given."""
    array_type = jax.typeof(array)
    mesh = mesh_of({"array": array_type})
    names = axis_names(array_type) if names is None else names
    spec = PartitionSpec(*(entry or None for entry in names))
    return NamedSharding(mesh, spec) if mesh.explicit_axes else None


def time_shards(array: jax.Array, dimension: int, sequence_axis: Any) -> TimeShards:
    """Over the `sequence_axis` of the caller's shard_map, or the dimension's Explicit axes."""
    array_type = jax.typeof(array)
    mesh, axes = mesh_of({"array": array_type}), axis_names(array_type)[dimension]
    if sequence_axis is not None:
        axes = manual_axes("sequence_axis", sequence_axis, array, dimension)
    return TimeShards(axes, math.prod(mesh.shape[x] for x in axes), sequence_axis is not None)


def manual_axes(name: str, given: Any, array: jax.Array, dimension: int) -> Names:
    """An argument that says how the caller's shard_map splits this dimension. None says not."""
    if given is None:
        return ()
    array_type = jax.typeof(array)
    manual = mesh_of({"array": array_type}).manual_axes
    named = tuple(given if isinstance(given, tuple | list) else [given])
    is_known = all(x in manual for x in named) and len(set(named)) == len(named)
    if axis_names(array_type)[dimension] or not is_known:
        raise ValueError(
            f"{name}={given!r} must name, once each, axes of the enclosing shard_map, which has "
            f"{manual}. Or leave it out, and shard over Explicit axes alone."
        )
    return named


def layout(rule: Rule, types: Types) -> dict[str, NamedSharding]:
    """How each operand and result is sharded while the op runs."""
    return shardings(mesh_of(types), rule.arrays, _explicit_axes(rule, types))


def resharded(arrays: Arrays, wanted: Mapping[str, NamedSharding]) -> Arrays:
    return {
        name: jax.reshard(x, wanted[name]) if wanted[name].mesh.explicit_axes else x
        for name, x in arrays.items()
    }


def aligned(arrays: Arrays, also: Names = ()) -> Arrays:
    """Has all operands vary over the same manual axes, and completes any unreduced sum.

    It goes outside the primitive, so that JAX transposes it into the gradients' sums.
    """
    types = types_of(arrays)
    union = frozenset(also).union(*(t.manual_axis_type.varying for t in types.values()))

    def align(array: jax.Array, array_type: Any) -> jax.Array:
        if array_type.sharding.spec.unreduced or array_type.sharding.spec.reduced:
            array = jax.reshard(array, sharding_like(array))
        missing = tuple(sorted(union - array_type.manual_axis_type.varying))
        return jax.lax.pcast(array, missing, to="varying")

    return {name: align(array, types[name]) for name, array in arrays.items()}


def refuse_partly_manual(name: str, rule: Rule, types: Types) -> None:
    mesh = mesh_of(types)
    if rule.time_shards.explicit and splits_automatically(mesh):
        raise NotImplementedError(
            f"{name} has time sharded on a mesh whose axes {mesh.auto_axes} are Auto. "
            'Make them Explicit too, or use implementation="xla".'
        )
    if mesh.manual_axes and splits_automatically(mesh):
        raise NotImplementedError(
            f"{name} is inside a shard_map that leaves the mesh axes {mesh.auto_axes} Auto. "
            'Make them manual or Explicit too, or use implementation="xla".'
        )


def refuse_empty_shards(name: str, rule: Rule, types: Types) -> None:
    """XLA, as of JAX 0.11, crashes on a shard_map that has both an empty array and a sum."""
    sizes = rule.sizes(types)
    for array in rule.arrays if rule.time_shards.count > 1 else ():
        if 0 in map(sizes.get, array.factors):
            raise ValueError(f"{name} cannot have time sharded, since {array.name} is empty.")


def refuse_nested_shard_map(name: str, rule: Rule, types: Types) -> None:
    """JAX cannot differentiate the one that the XLA path would need for its collectives."""
    mesh = mesh_of(types)
    if rule.time_shards.count > 1 and mesh.manual_axes and mesh.explicit_axes:
        raise NotImplementedError(
            f"{name} takes the XLA path with time sharded, inside a shard_map that leaves the axes "
            f"{mesh.explicit_axes} Explicit. Make all axes manual, or none."
        )


def over_whole(function: Callable[[Arrays], Arrays], rule: Rule, types: Types) -> Callable:
    """Hides the Explicit axes from a function of whole arrays, and has XLA partition it."""
    if not (axes := mesh_of(types).explicit_axes):
        return function
    wanted = layout(rule, types)
    results = {result.name: wanted[result.name] for result in rule.results}
    automatic = jax.sharding.auto_axes(function, axes=axes, out_sharding=results)
    return lambda arrays: automatic(resharded(arrays, wanted))


def over_shards(on_a_shard: Callable[[Axes], Callable], rule: Rule, types: Types) -> Callable:
    """Applies a function of shards, made for the axes that split them, to whole arrays."""
    mesh = mesh_of(types)
    if not mesh.explicit_axes:
        return on_a_shard({})
    axes = _explicit_axes(rule, types)
    mapped = jax.shard_map(
        on_a_shard(axes),
        mesh=mesh,
        axis_names=set(mesh.explicit_axes),
        in_specs=(specs(rule.operands, axes),),
        out_specs=specs(rule.results, axes),
        check_vma=False,
    )
    return lambda arrays: mapped(resharded(arrays, layout(rule, types)))


def _explicit_axes(rule: Rule, types: Types) -> Axes:
    """Raises where an operand other than a weight would have to be gathered."""
    given = {name: axis_names(array_type) for name, array_type in types.items()}
    axes = rule.assign(given)

    if cut := rule.cut_block(axes, types, mesh_of(types)):
        name, factor = cut
        raise ValueError(
            f"The {factor!r} dimension is sharded over {axes[factor]}, which would cut the groups "
            f"or packed bytes of {name} ({types[name].str_short(True)}). Use fewer shards, or "
            "smaller groups."
        )

    def cuts(names: Names) -> Names:
        return tuple(name for name in names if mesh_of(types).shape[name] > 1)

    for operand in (operand for operand in rule.operands if not operand.is_weight):
        for factor, names in zip(operand.factors, given[operand.name], strict=True):
            # Where they are the first of the op's axes, a shard only has to be sliced further.
            if cuts(names) != cuts(axes.get(factor, ()))[: len(cuts(names))]:
                may_split = factor in rule.split + rule.time
                why = "other operands differ" if may_split else "the op needs all of it"
                raise ValueError(
                    f"{operand.name} ({types[operand.name].str_short(True)}) has its {factor!r} "
                    f"dimension sharded over {names}, but {why}. Gather it with jax.reshard first."
                )
    return axes
