"""Reads the shardings that XLA proposes as specs on a mesh whose axes have prime sizes.

Shardy may shard over part of an axis. A PartitionSpec cannot, unless the parts are axes.
"""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jax_fused._op.rule import Names


def as_specs(devices: np.ndarray, arrays: Mapping[str, Any]) -> tuple[Mesh, dict[str, list[Names]]]:
    """If no mesh fits every array, the specs are only near. XLA then moves data to match them."""
    for shape in _prime_factorisations(devices.size):
        mesh = Mesh(devices.reshape(shape), [f"p{i}" for i in range(len(shape))])
        specs = {name: _axis_names(mesh, array) for name, array in arrays.items()}
        if all(_is_exact(mesh, specs[name], array) for name, array in arrays.items()):
            break
    return mesh, specs


def _prime_factorisations(n: int) -> Iterator[tuple[int, ...]]:
    """Each distinct order of the factors."""
    if n == 1:
        yield ()
    for p in range(2, n + 1):
        if n % p == 0 and all(p % q for q in range(2, p)):
            yield from ((p, *rest) for rest in _prime_factorisations(n // p))


def _axis_names(mesh: Mesh, array: Any) -> list[Names]:
    """From the shard that one step along each mesh axis reaches."""
    slices = array.sharding.devices_indices_map((mesh.size,) * array.ndim)
    step = {
        name: slices[mesh.devices.flat[math.prod(mesh.axis_sizes[i + 1 :])]]
        for i, name in enumerate(mesh.axis_names)
    }

    def names_along(dimension: int) -> Names:
        starts = {name: shard[dimension].start for name, shard in step.items()}
        return tuple(sorted((name for name in starts if starts[name]), key=lambda n: -starts[n]))

    return [names_along(dimension) for dimension in range(array.ndim)]


def _is_exact(mesh: Mesh, spec: list[Names], array: Any) -> bool:
    names = [name for entry in spec for name in entry]
    if len(set(names)) < len(names):
        return False
    return NamedSharding(mesh, PartitionSpec(*spec)).is_equivalent_to(array.sharding, array.ndim)
