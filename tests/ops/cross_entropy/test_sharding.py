"""`linear_cross_entropy` with its vocabulary split over devices."""

import functools

import jax
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import oracles
from accuracy import assert_close, loss_inputs, random_labels
from catalog import with_gradients
from jax_fused import linear_cross_entropy
from meshes import AUTO, EXPLICIT, for_each_axis_type, make_mesh, on, placed
from programs import moved_shapes

pytestmark = pytest.mark.usefixtures("on_the_cpu")

WORDS, LABELS = 80, random_labels((4, 3), 80)
SPECS = {"x": P("data"), "w": P(None, "model"), "a": P(), "b": P(None, "model"), "bias": P("model")}


def expected_for(arrays, **options):
    return with_gradients(functools.partial(oracles.cross_entropy, **options))(arrays)


@pytest.mark.each_value
@for_each_axis_type
@pytest.mark.parametrize("implementation", [None, "xla", "interpret"])
@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_a_tied_embedding_is_never_gathered(axis_type, implementation, reduction):
    arrays, mesh = loss_inputs((4, 3), 16, WORDS, 5), make_mesh((2, 4), axis_type)
    arrays["w"], specs = arrays["w"].T, SPECS | {"w": P("model")}
    options = {"labels": LABELS, "transposed": True, "reduction": reduction}
    loss = functools.partial(linear_cross_entropy, **options, implementation=implementation)
    with jax.set_mesh(mesh):
        given = placed(arrays, mesh, specs)
        both = jax.jit(with_gradients(loss), out_shardings=(None, on(mesh, specs)))
        program = both.lower(given).compile()
        actual = program(given)
    assert_close(actual, expected_for(arrays, **options))
    assert not [x for shapes in moved_shapes(program).values() for x in shapes if WORDS in x]


@pytest.mark.parametrize("implementation", [None, "interpret"])
def test_shards_that_xla_pads(implementation):
    arrays, mesh = loss_inputs((4, 3), 16, 77, 5), make_mesh((2, 4), AUTO)
    options = {"labels": LABELS.clip(max=76), "logits_soft_cap": 2.0}

    def loss(**arrays):
        arrays = jax.lax.with_sharding_constraint(arrays, on(mesh, SPECS))
        return linear_cross_entropy(**arrays, **options, implementation=implementation)

    assert_close(jax.jit(with_gradients(loss))(arrays), expected_for(arrays, **options))


@pytest.mark.each_value
@pytest.mark.parametrize("implementation", [None, "xla", "interpret"])
@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize("reduction", ["none", "sum"])
def test_inside_a_shard_map(implementation, check_vma, reduction):
    arrays, mesh = loss_inputs((4, 3), 16, WORDS, 5), make_mesh((2, 4), AUTO)
    options = {"vocabulary_axis": "model", "implementation": implementation, "reduction": reduction}
    out_specs = P("data") if reduction == "none" else P()

    @jax.shard_map(mesh=mesh, in_specs=(SPECS, P("data")), out_specs=out_specs, check_vma=check_vma)
    def of_shard(arrays, labels):
        losses = linear_cross_entropy(**arrays, labels=labels, **options)
        return losses if reduction == "none" else jax.lax.psum(losses, "data")

    actual = jax.jit(with_gradients(lambda **x: of_shard(x, LABELS)))(arrays)
    assert_close(actual, expected_for(arrays, labels=LABELS, reduction=reduction))


def test_a_shard_is_not_taken_for_the_whole_vocabulary():
    specs = {"in_specs": (P(), P(None, "model")), "out_specs": P("model")}
    loss = functools.partial(linear_cross_entropy, labels=LABELS)
    with pytest.raises(ValueError, match="vocabulary_axis"):
        jax.shard_map(loss, mesh=make_mesh((1, 4), AUTO), **specs)(
            *loss_inputs((4, 3), 16, WORDS, None).values()
        )


def test_a_label_past_every_shard_gives_nan():
    mesh, labels = make_mesh((1, 4), EXPLICIT), np.array([0, WORDS, WORDS - 1])
    with jax.set_mesh(mesh):
        arrays = placed(loss_inputs((3,), 16, WORDS, None), mesh, {"w": SPECS["w"]})
        losses = linear_cross_entropy(**arrays, labels=labels)
    np.testing.assert_array_equal(np.isnan(losses), [False, True, False])
