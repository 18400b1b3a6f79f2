"""Tokens, the hidden width and the experts over a mesh, while the experts' weights stay put."""

import functools
import math

import jax
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jax_fused
import oracles
from accuracy import assert_close, grouped_inputs, moe_inputs, random_ids, with_flat_adapters
from catalog import with_gradients
from meshes import AUTO, EXPLICIT, make_mesh, on, placed
from programs import moved_shapes

pytestmark = [pytest.mark.integration, pytest.mark.usefixtures("on_the_cpu")]

moe_mlp, oracle = with_flat_adapters(jax_fused.moe_mlp), with_flat_adapters(oracles.moe)
IDS = random_ids((8, 3), 4)
PAIRED = ("gate_up", "gate_up_b", "gate_up_bias")
DIMENSIONS = {"x": "td", "expert_weights": "tj", "expert_ids": "tj"}
DIMENSIONS |= {"gate_up": "edgi", "gate_up_a": "edr", "gate_up_b": "ergi", "gate_up_bias": "egi"}
DIMENSIONS |= {"down": "eid", "down_a": "eir", "down_b": "erd", "down_bias": "ed"}
LAYOUTS = {
    "experts": {"t": "data", "e": "model"},
    "experts and tokens on one axis": {"t": "data", "e": "data"},
    "experts and tokens on both": {"t": ("data", "model"), "e": ("data", "model")},
    "hidden": {"t": "data", "i": "model"},
    "all three": {"t": "data", "e": "data", "i": "model"},
}
for_each_way = pytest.mark.parametrize(
    ("implementation", "axis_type"),
    [("interpret", EXPLICIT), ("interpret", AUTO), (None, EXPLICIT), ("xla", EXPLICIT)],
    ids=str,
)


@functools.cache
def layer_and_expected():
    arrays = moe_inputs((8,), 3, 24, 40, 4, 2)
    return arrays, jax.jit(with_gradients(functools.partial(oracle, expert_ids=IDS)))(arrays)


def in_halves(arrays):
    return arrays | {name: arrays[name].reshape(*arrays[name].shape[:-1], 2, -1) for name in PAIRED}


def run_sharded(function, arrays, specs, axis_type, **constants):
    """The results, with each gradient where its input is, and the collectives' shapes."""
    mesh = make_mesh((2, 2), axis_type)
    arrays, constants = placed(arrays, mesh, specs), placed(constants, mesh, specs)
    like_inputs = (None, on(mesh, {name: specs.get(name, P()) for name in arrays}))

    def both(arrays, constants):
        return with_gradients(functools.partial(function, **constants))(arrays)

    with jax.set_mesh(mesh):
        compiled = jax.jit(both, out_shardings=like_inputs).lower(arrays, constants).compile()
        return compiled(arrays, constants), moved_shapes(compiled)


def largest_copied(moved):
    shapes = [shape for kind in moved.keys() - {"all-reduce"} for shape in moved[kind]]
    return max(map(math.prod, shapes), default=0)


@pytest.mark.each_pair
@for_each_way
@pytest.mark.parametrize("split", LAYOUTS.values(), ids=LAYOUTS)
def test_a_layers_weights_are_never_moved(implementation, axis_type, split):
    arrays, (out, gradients) = layer_and_expected()
    specs = {name: P(*map(split.get, own)) for name, own in DIMENSIONS.items()}
    layer = functools.partial(moe_mlp, implementation=implementation)
    actual, moved = run_sharded(layer, in_halves(arrays), specs, axis_type, expert_ids=IDS)
    assert_close(actual, (out, in_halves(gradients)), 1e-4)
    # Of the arrays with an axis of tokens, only what it saves is as large as a shard of a weight.
    others = {kind: [x for x in shapes if x[1:3] != [3, 2]] for kind, shapes in moved.items()}
    assert largest_copied(others) <= arrays["x"].size
    if axis_type == EXPLICIT:
        assert actual[0].sharding.spec == specs["x"]
        assert not any(x[-3:-1] == [3, 2] for shapes in moved.values() for x in shapes)


@for_each_way
def test_gate_and_up_side_by_side_are_exchanged_and_not_gathered(implementation, axis_type):
    arrays, expected = layer_and_expected()
    split = LAYOUTS["hidden"]
    specs = {name: P(*map(split.get, own.replace("g", ""))) for name, own in DIMENSIONS.items()}
    layer = functools.partial(moe_mlp, implementation=implementation)
    actual, moved = run_sharded(layer, arrays, specs, axis_type, expert_ids=IDS)
    assert_close(actual, expected, 1e-4)
    is_xlas_choice = axis_type == AUTO and jax.__version_info__ >= (0, 11)
    assert "all-gather" not in moved or is_xlas_choice


@for_each_way
def test_only_the_bases_need_be_sharded(implementation, axis_type):
    arrays, expected = layer_and_expected()
    specs = {"x": P("model"), "gate_up": P("model", "data"), "down": P("model", None, "data")}
    layer = functools.partial(moe_mlp, implementation=implementation)
    assert_close(run_sharded(layer, arrays, specs, axis_type, expert_ids=IDS)[0], expected, 1e-4)


@for_each_way
@pytest.mark.parametrize("rows", ["data", "model"])
def test_a_matmuls_weights_are_never_moved(implementation, axis_type, rows):
    arrays, sizes = grouped_inputs(12, 24, 40, 4, 2), np.int32([2, 0, 5, 4])
    specs = dict.fromkeys([*arrays, "group_sizes"], P("model")) | {"x": P(rows)}
    matmul = functools.partial(jax_fused.grouped_matmul, implementation=implementation)
    actual, moved = run_sharded(matmul, arrays, specs, axis_type, group_sizes=sizes)
    assert_close(
        actual, with_gradients(functools.partial(oracles.grouped, group_sizes=sizes))(arrays)
    )
    assert largest_copied(moved) <= actual[0].size


@pytest.mark.parametrize(
    "split", [{"t": "data", "e": "model"}, {"e": "data", "i": "model"}], ids=str
)
def test_uneven_shards_under_auto_axes(split):
    """Three experts over four shards leave one with nothing but padding."""
    arrays, ids = in_halves(moe_inputs((7,), 3, 8, 5, 3, 2)), random_ids((7, 3), 3)
    mesh = make_mesh((2, 4), AUTO)

    def layer(**arrays):
        specs = {name: P(*map(split.get, DIMENSIONS[name])) for name in arrays}
        arrays = jax.lax.with_sharding_constraint(arrays, on(mesh, specs))
        return moe_mlp(**arrays, expert_ids=ids, implementation="interpret")

    expected = with_gradients(functools.partial(moe_mlp, expert_ids=ids, implementation="xla"))
    with jax.set_mesh(mesh):
        actual = jax.jit(with_gradients(layer))(arrays)
    assert_close(actual, expected(arrays), 1e-4)


@pytest.mark.parametrize("implementation", ["interpret", "xla"])
def test_experts_inside_shard_map(implementation):
    arrays, expected = layer_and_expected()
    specs = {name: P("data" if DIMENSIONS[name][0] == "t" else "model") for name in arrays}
    mesh = make_mesh((2, 2), EXPLICIT)

    @functools.partial(jax.shard_map, mesh=mesh, in_specs=(specs, P("data")), out_specs=P("data"))
    def layer(arrays, ids):
        own = ids - jax.lax.axis_index("model") * len(arrays["down"])
        return jax.lax.psum(
            moe_mlp(**arrays, expert_ids=own, implementation=implementation), "model"
        )

    ids = jax.device_put(IDS, on(mesh, P("data")))
    with jax.set_mesh(mesh):
        actual = jax.jit(with_gradients(lambda **x: layer(x, ids)))(placed(arrays, mesh, specs))
    assert_close(actual, expected, 1e-4)


@pytest.mark.parametrize("implementation", ["interpret", None, "xla"])
def test_a_vmap_over_a_sharded_axis(implementation):
    arrays, (expected, _) = layer_and_expected()
    mesh = make_mesh((2, 2), EXPLICIT)
    by_token = {"x": arrays["x"], "expert_weights": arrays["expert_weights"], "expert_ids": IDS}
    weights = placed({k: x for k, x in arrays.items() if k not in by_token}, mesh, {})
    by_token = {name: x.reshape(2, 4, -1) for name, x in by_token.items()}
    layer = jax.vmap(lambda own: moe_mlp(**own, **weights, implementation=implementation))
    with jax.set_mesh(mesh):
        actual = jax.jit(layer)(placed(by_token, mesh, dict.fromkeys(by_token, P("data"))))
    assert_close(actual, expected.reshape(2, 4, -1), 1e-4)
