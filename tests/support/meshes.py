"""Meshes of CPU devices, and a catalog layout as the specs and shapes of an op's arrays."""

import math

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

AUTO, EXPLICIT = AxisType.Auto, AxisType.Explicit
AXES = ("data", "model")

for_each_axis_type = pytest.mark.parametrize(
    "axis_type", [AUTO, EXPLICIT], ids=["auto", "explicit"]
)


def for_each_layout(ops, keep=lambda layout: True):
    pairs = [(op, layout) for op in ops for layout in op.layouts if keep(layout)]
    ids = [f"{op.label}-{layout.name}" for op, layout in pairs]
    return pytest.mark.parametrize(("op", "layout"), pairs, ids=ids)


def make_mesh(shape, *axis_types):
    """Its devices are neither the first ones nor in order, since neither may matter."""
    devices = np.roll(jax.devices("cpu")[::-1][: math.prod(shape)], 1).reshape(shape)
    return Mesh(devices, AXES, axis_types=(axis_types * 2)[:2])


def spec_of(dimensions, layout):
    return P(*map(layout.split.get, dimensions))


def input_specs(op, layout):
    return {name: spec_of(x, layout) for name, x in op.dimensions.items()} | layout.stored


def output_specs(op, layout):
    return jax.tree.map(lambda dimensions: spec_of(dimensions, layout), op.outputs)


def on(mesh, specs):
    return jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs)


def placed(arrays, mesh, specs):
    return {n: jax.device_put(x, NamedSharding(mesh, specs.get(n, P()))) for n, x in arrays.items()}


def one_shard(op, layout, mesh_shape, dtype="float32"):
    """The types of the inputs as one device's kernel should see them."""

    sizes = dict(zip(AXES, mesh_shape, strict=True))

    def shard(name, array):
        counts = [sizes.get(axis, 1) for axis in spec_of(op.dimensions[name], layout)]
        shape = [math.ceil(size / count) for size, count in zip(array.shape, counts, strict=True)]
        return jax.ShapeDtypeStruct(shape, array.dtype)

    return {name: shard(name, array) for name, array in op.inputs(dtype).items()}


def abstract_inputs(op, layout, mesh):
    shardings = on(mesh, input_specs(op, layout))
    return {
        name: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=shardings[name])
        for name, x in op.inputs("float16").items()
    }
