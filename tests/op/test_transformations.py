"""Each transformation of an op's kernels equals the same transformation of its oracle."""

import functools
import re

import jax
import jax.numpy as jnp
import pytest

import transformed
from accuracy import assert_close
from catalog import LORA, SCAN, for_each_toy, total, with_gradients
from programs import exported_text, launch_count, lowered_for_cpu
from transformed import assert_transforms_alike


@pytest.mark.each_value
@for_each_toy
@pytest.mark.parametrize(
    "transformation",
    transformed.TRANSFORMATIONS,
)
def test_transformation(op, kernel, transformation):
    assert_transforms_alike(transformation, op, kernel)


@for_each_toy
def test_every_launch_declares_its_layouts(op):
    text = exported_text(with_gradients(op.using("triton")), op.inputs("float16"))
    calls = re.findall("@jax_fused_launch.*", text)
    assert len(calls) == op.launches(on_hopper=True)
    assert all("operand_layouts = [" in x and "result_layouts = [" in x for x in calls)


def checkpointed(op, implementation, *names):
    policy = jax.checkpoint_policies.save_only_these_names(*names)
    layer = jax.checkpoint(lambda x: total(op.using(implementation)(**x)), policy=policy)
    return jax.value_and_grad(layer)


@for_each_toy
def test_a_checkpoint_policy_can_keep_the_residuals(op):
    arrays = op.inputs("float32")
    kept, redone = (checkpointed(op, "interpret", name) for name in (f"fused_{op.name}", "other"))
    assert launch_count(lowered_for_cpu(kept, arrays)) == op.launches(on_hopper=False)
    assert launch_count(lowered_for_cpu(redone, arrays)) == op.forward_launches + op.launches(False)
    expected = jax.value_and_grad(lambda x: total(op.oracle(**x)))(arrays)
    with jax.default_matmul_precision("highest"):
        assert_close(jax.jit(kept)(arrays), expected, 2e-3)


def test_only_the_recomputed_scan_writes_its_states():
    text = lowered_for_cpu(checkpointed(SCAN, "interpret"), SCAN.inputs("float32"))
    results = re.findall(r"@jax_fused_interpret.*scan_forward.* -> \((.*)\)", text)
    assert sorted(x.count("tensor") for x in results) == [2, 4]


@pytest.mark.each_value
@for_each_toy
@pytest.mark.parametrize(
    "derivative",
    [
        lambda f: lambda x: jax.jvp(f, (x,), (x,)),
        lambda f: lambda x: jax.linearize(f, x)[1](x),
        lambda f: jax.jit(jax.jacfwd(f)),
        lambda f: jax.grad(lambda x: jax.grad(f)(x).sum()),
        jax.hessian,
    ],
    ids=["jvp", "linearize", "jacfwd", "grad-of-grad", "hessian"],
)
def test_other_derivatives_point_to_xla(op, derivative):
    arrays = op.inputs("float32")

    def loss(function, scales):
        return total(function(**{k: x * scales[i] for i, (k, x) in enumerate(arrays.items())}))

    def derivative_of(function):
        with jax.default_matmul_precision("highest"):
            return jax.jit(derivative(functools.partial(loss, function)))(jnp.ones(len(arrays)))

    assert_close(derivative_of(op.using("xla")), derivative_of(op.oracle), 1e-4)
    for implementation in (None, "interpret"):
        with pytest.raises(NotImplementedError, match='implementation="xla"'):
            derivative_of(op.using(implementation))


def test_a_second_derivative_through_a_residual_is_refused():
    """b's gradient depends on x only through the saved x @ a."""
    arrays = LORA.inputs("float32")

    def d_b(x):
        return jax.grad(lambda b: LORA.function(**arrays | {"x": x, "b": b}).sum())(arrays["b"])

    with pytest.raises(NotImplementedError, match='implementation="xla"'):
        jax.grad(lambda x: d_b(x).sum())(arrays["x"])


def check_strict_promotion(op, implementation):
    function, arrays = with_gradients(op.using(implementation)), op.inputs("bfloat16")
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        strict = function(arrays)
    assert_close(strict, function(arrays))


@for_each_toy
def test_strict_promotion(op, implementation):
    check_strict_promotion(op, implementation)


@for_each_toy
def test_strict_promotion_in_the_backward_references(op, on_the_cpu):
    """Only the default reaches them, and only off a GPU."""
    check_strict_promotion(op, None)
