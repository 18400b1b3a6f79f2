"""Each transformation of each op's kernels equals the same transformation of its oracle."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from accuracy import assert_close
from catalog import LORA, SCAN, for_each_op, total, with_gradients
from programs import exported_text, launch_count, lowered_for_cpu
from transformed import assert_transforms_alike, stacked


def eager(function, arrays):
    return function(**arrays), with_gradients(function)(arrays)


def without_jit(function, arrays):
    with jax.disable_jit():
        return with_gradients(function)(arrays)


def jit(function, arrays):
    return jax.jit(with_gradients(function))(arrays)


def grad_of_each_output(function, arrays):
    """JAX hands over the other outputs' cotangents as symbolic zeros."""
    outputs = range(len(jax.tree.leaves(jax.eval_shape(function, **arrays))))
    losses = [lambda x, i=i: total(jax.tree.leaves(function(**x))[i]) for i in outputs]
    return jax.jit(lambda x: [jax.grad(loss)(x) for loss in losses])(arrays)


def grad_of_each_input(function, arrays):
    def gradient(name, arrays):
        return jax.grad(lambda x: total(function(**arrays | {name: x})))(arrays[name])

    return jax.jit(lambda arrays: [gradient(name, arrays) for name in arrays])(arrays)


def jacrev(function, arrays):
    def three_numbers(arrays):
        return sum(x.ravel()[-3:].astype("float32") for x in jax.tree.leaves(function(**arrays)))

    return jax.jit(jax.jacrev(three_numbers))(arrays)


def nested_vmap(function, arrays):
    first, second, *_ = arrays
    inner = jax.vmap(lambda x, y, rest: function(**rest | x | y), (0, None, None))
    outer = jax.vmap(inner, (None, 0, None))
    rest = {name: x for name, x in arrays.items() if name not in (first, second)}
    varying = {"x": stacked(arrays, [first], 2), "y": stacked(arrays, [second]), "rest": rest}
    return jit(lambda x, y, rest: outer(x, y, rest), varying)


def transposed_vmap_of_linearize(function, arrays):
    """The tangents are mapped, but not the point at which they are taken."""

    def pull_back(arrays, tangents):
        out, linear = jax.linearize(lambda x: function(**x), arrays)
        cotangents = jax.tree.map(lambda x: jnp.stack([x, 2 * x[::-1], -x]), out)
        return jax.linear_transpose(jax.vmap(linear), tangents)(cotangents)

    return jax.jit(pull_back)(arrays, stacked(arrays, list(arrays)))


def scan(function, arrays, wrap=lambda body: body):
    first = next(iter(arrays))

    def looped(**arrays):
        def body(loss, x):
            out = function(**arrays | {first: x})
            return loss + total(out) / 1000, out

        return jax.lax.scan(wrap(body), jnp.float32(0), arrays[first])

    return jit(looped, arrays | stacked(arrays, [first], 2))


def checkpoint_in_scan(function, arrays):
    return scan(function, arrays, jax.checkpoint)


def checkpoint_in_vmap(function, arrays):
    return jit(jax.vmap(jax.checkpoint(function)), stacked(arrays, list(arrays), 2))


def cond(function, arrays):
    def either(**arrays):
        branches = (lambda: function(**arrays), lambda: jax.tree.map(jnp.sin, function(**arrays)))
        return jax.lax.cond(total(arrays) > 0, *branches)

    return jit(either, arrays)


def donation(function, arrays):
    donated = jax.tree.map(jnp.array, arrays)
    results = jax.jit(with_gradients(function), donate_argnums=0)(donated)
    assert any(x.is_deleted() for x in donated.values())
    return results


def x64(function, arrays):
    with jax.enable_x64():
        out, gradients = jit(function, arrays)
    assert {x.dtype.itemsize for x in jax.tree.leaves(out)} <= {2, 4}
    assert {k: x.dtype for k, x in gradients.items()} == {k: x.dtype for k, x in arrays.items()}
    return out, gradients


def jax_self_checks(function, arrays):
    jax.clear_caches()
    with jax.enable_checks(), jax.checking_leaks():
        return jit(function, arrays)


def transposed_layouts(function, arrays):
    """XLA would leave a transpose undone before a call that declares no layout."""

    def flipped(**arrays):
        return jax.tree.map(jnp.transpose, function(**jax.tree.map(jnp.transpose, arrays)))

    return jit(flipped, {name: np.ascontiguousarray(x.T) for name, x in arrays.items()})


def unused_second_derivative(function, arrays):
    """As in adversarial training, where the inner gradient is a constant to the outer one."""

    def loss(arrays):
        step = jax.lax.stop_gradient(with_gradients(function)(arrays)[1])
        return total(function(**jax.tree.map(lambda x, g: x + jnp.tanh(g) / 64, arrays, step)))

    return jax.jit(jax.grad(loss))(arrays)


@for_each_op
@pytest.mark.parametrize(
    "transformation",
    [
        eager,
        without_jit,
        jit,
        grad_of_each_output,
        grad_of_each_input,
        jacrev,
        nested_vmap,
        transposed_vmap_of_linearize,
        scan,
        checkpoint_in_scan,
        checkpoint_in_vmap,
        cond,
        donation,
        x64,
        jax_self_checks,
        transposed_layouts,
        unused_second_derivative,
    ],
)
def test_transformation(op, kernel, transformation):
    assert_transforms_alike(transformation, op, kernel)


@for_each_op
def test_every_launch_declares_its_layouts(op):
    text = exported_text(with_gradients(op.using("triton")), op.inputs("float16"))
    calls = re.findall("@jax_fused_launch.*", text)
    assert len(calls) == op.launches(on_hopper=True)
    assert all("operand_layouts = [" in x and "result_layouts = [" in x for x in calls)


def checkpointed(op, implementation, *names):
    policy = jax.checkpoint_policies.save_only_these_names(*names)
    layer = jax.checkpoint(lambda x: total(op.using(implementation)(**x)), policy=policy)
    return jax.value_and_grad(layer)


@for_each_op
def test_a_checkpoint_policy_can_keep_the_residuals(op):
    arrays = op.inputs("float32")
    kept, redone = (checkpointed(op, "interpret", name) for name in (f"fused_{op.name}", "other"))
    assert launch_count(lowered_for_cpu(kept, arrays)) == op.launches(on_hopper=False)
    assert launch_count(lowered_for_cpu(redone, arrays)) == op.forward_launches + op.launches(False)
    expected = jax.value_and_grad(lambda x: total(op.oracle(**x)))(arrays)
    with jax.default_matmul_precision("highest"):
        assert_close(jax.jit(kept)(arrays), expected, 2e-3)


@for_each_op
def test_the_xla_path_has_the_same_checkpoint_name(op):
    jaxpr = jax.make_jaxpr(op.using("xla"))(**op.inputs("float32"))
    assert f"name[name=fused_{op.name}]" in str(jaxpr)


def test_only_the_recomputed_scan_writes_its_states():
    text = lowered_for_cpu(checkpointed(SCAN, "interpret"), SCAN.inputs("float32"))
    results = re.findall(r"@jax_fused_interpret.*scan_forward.* -> \((.*)\)", text)
    assert sorted(x.count("tensor") for x in results) == [2, 4]


@for_each_op
def test_is_a_named_primitive(op):
    jaxpr = str(jax.make_jaxpr(with_gradients(op.function))(op.inputs("float32")))
    assert f"= fused_{op.name}[" in jaxpr
    assert f"= fused_{op.name}_backward[" in jaxpr


@for_each_op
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


@for_each_op
def test_strict_promotion(op, implementation):
    check_strict_promotion(op, implementation)


@for_each_op
def test_strict_promotion_in_the_backward_references(op, on_the_cpu):
    """Only the default reaches them, and only off a GPU."""
    check_strict_promotion(op, None)
