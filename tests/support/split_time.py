"""Runs an op with time split over CPU devices, as a function of whole arrays in their own order."""

import contextlib
import functools

import jax
import pytest
from jax.sharding import PartitionSpec as P

from jax_fused import from_balanced_order, to_balanced_order
from meshes import EXPLICIT, make_mesh
from oracles import PER_STEP

WAYS = ("explicit", "shard_map", "shard_map-unchecked")
for_each_path = pytest.mark.parametrize("path", ["interpret", None, "xla"])

# The dimensions that are time. A bias or mask has both, but only its first is split.
_TIME = dict.fromkeys([*PER_STEP, "segment_ids"], (1,))
_TIME |= dict.fromkeys(["bias", "mask"], (2, 3))


@contextlib.contextmanager
def shards(count, others=1):
    """Time goes over "data"."""
    with jax.set_mesh(mesh := make_mesh((count, others), EXPLICIT)):
        yield mesh


def _time_axes(name, x):
    return [axis for axis in _TIME.get(name, ()) if axis < x.ndim and x.shape[axis] != 1]


def _spec(name, x):
    first = _TIME.get(name, [0])[0]
    return P(*[None] * first, "data") if first in _time_axes(name, x) else P()


def _each(function, arrays):
    return {name: jax.tree.map(functools.partial(function, name), x) for name, x in arrays.items()}


def _is_array(argument):
    """Or a pair of them."""
    return any(hasattr(x, "shape") for x in jax.tree.leaves(argument))


def split(function, way, *, timed_outputs=(True, True)):
    """`function` returns a pair. Array arguments go in sharded, and its results come out whole."""

    def whole(**arguments):
        count = jax.sharding.get_abstract_mesh().shape["data"]
        is_balanced = arguments.get("balanced_order", False)

        def reordered(name, x):
            for axis in _time_axes(name, x) if is_balanced else ():
                x = to_balanced_order(x, count, axis=axis)
            return x

        def call(arrays, **more):
            return function(**arguments | arrays, **more)

        arrays = _each(reordered, {name: x for name, x in arguments.items() if _is_array(x)})
        specs = _each(_spec, arrays)
        if way != "explicit":
            call = jax.shard_map(
                functools.partial(call, sequence_axis="data"),
                in_specs=(specs,),
                out_specs=tuple(P(None, "data") if x else P() for x in timed_outputs),
                check_vma=way == "shard_map",
            )
        results = jax.reshard(call(jax.reshard(arrays, specs)), P())
        return tuple(from_balanced_order(x, count) if is_balanced else x for x in results)

    return whole
