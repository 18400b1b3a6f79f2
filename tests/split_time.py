"""Runs an op with time split over CPU devices, as a function of whole arrays in their own order."""

import contextlib
import functools

import jax
import pytest
from jax.sharding import PartitionSpec as P

from jax_fused import from_balanced_order, to_balanced_order
from meshes import EXPLICIT, make_mesh

WAYS = ("explicit", "shard_map", "shard_map-unchecked")
for_each_way = pytest.mark.parametrize("way", WAYS)
for_each_path = pytest.mark.parametrize("path", ["interpret", None, "xla"])

# The dimensions that are time. A bias or mask has both, but only its first is split.
_TIME = dict.fromkeys(["query", "key", "value", "x", "dt", "z", "B", "C", "segment_ids"], (1,))
_TIME |= dict.fromkeys(["bias", "mask"], (2, 3))


@contextlib.contextmanager
def shards(count, others=1):
    """Time goes over "data"."""
    with jax.set_mesh(mesh := make_mesh((count, others), EXPLICIT)):
        yield mesh


def _time_axes(name, x):
    is_array = hasattr(x, "shape") and x.ndim > 1
    return [a for a in _TIME.get(name, ()) if is_array and a < x.ndim and x.shape[a] != 1]


def spec_of(name, x, axes="data"):
    return (
        P(*[None] * _TIME[name][0], axes) if _TIME.get(name, [0])[0] in _time_axes(name, x) else P()
    )


def split(function, way, axes="data", *, timed_outputs=(True, True)):
    """`function` returns a pair. Array arguments go in sharded, and its results come out whole."""

    def whole(**arguments):
        mesh = jax.sharding.get_abstract_mesh()
        count = 1
        for axis in jax.tree.leaves(axes):
            count *= mesh.shape[axis]
        is_balanced = arguments.get("balanced_order", False)

        def reordered(name, x):
            for axis in _time_axes(name, x) * is_balanced:
                x = to_balanced_order(x, count, axis=axis)
            return x

        def each(function, arrays):
            return {k: jax.tree.map(functools.partial(function, k), x) for k, x in arrays.items()}

        arrays = {
            k: x for k, x in arguments.items() if hasattr(jax.tree.leaves([x, 0])[0], "shape")
        }
        arrays = each(reordered, arrays)
        specs = each(functools.partial(spec_of, axes=axes), arrays)
        call = lambda arrays, **more: function(**arguments | arrays, **more)  # noqa: E731
        if way != "explicit":
            call = jax.shard_map(
                functools.partial(call, sequence_axis=axes),
                in_specs=(specs,),
                out_specs=tuple(P(None, axes) if x else P() for x in timed_outputs),
                check_vma=way == "shard_map",
            )
        results = jax.reshard(call(jax.reshard(arrays, specs)), P())
        return (
            jax.tree.map(lambda x: from_balanced_order(x, count), results)
            if is_balanced
            else results
        )

    return whole
