"""Compares a transformation of an op's kernels with the same one of its oracle."""

import jax
import jax.numpy as jnp
import numpy as np

from accuracy import assert_close
from catalog import total, with_gradients

COPIES = 3  # No input has a dimension of this size in front.


def stacked(arrays, axes, copies=COPIES):
    """Different values in each element. `axes` maps names to axes, or lists names for axis 0."""
    axes = dict.fromkeys(axes, 0) if isinstance(axes, list) else axes
    return {
        name: np.stack([np.roll(arrays[name], i) for i in range(copies)], axis)
        for name, axis in axes.items()
    }


def assert_transforms_alike(transformation, op, kernel):
    # The Hopper kernels take 16-bit dtypes only.
    dtype, tolerance = ("float32", 2e-5) if kernel == "interpret" else ("float16", 1e-2)
    arrays = {  # Half the batch, since the interpreter is slow.
        name: x[:2] if op.dimensions[name][0] == "b" else x for name, x in op.inputs(dtype).items()
    }
    with jax.default_matmul_precision("highest"):
        actual = transformation(op.using(kernel), arrays)
        expected = transformation(op.oracle, {k: x.astype("float32") for k, x in arrays.items()})
    assert_close(actual, expected, tolerance)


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


TRANSFORMATIONS = [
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
]


def mapped_axes(op, choice):
    """Which operands a vmap maps, and along which axis."""
    names = list(op.dimensions)
    if choice == "all":
        return dict.fromkeys(names, 0)
    if choice == "batched":  # The weights are shared.
        return {name: 0 for name in names if op.dimensions[name][0] == "b"}
    if choice == "first":
        return {names[0]: -1}
    generator = np.random.default_rng(choice)
    chosen = generator.choice(names[1:], generator.integers(1, len(names)), replace=False)
    return {str(name): int(generator.integers(len(op.dimensions[name]) + 1)) for name in chosen}


def vmapped(function, axes):
    def over(**arrays):
        in_axes = {name: axes.get(name) for name in arrays}
        return jax.vmap(function, (in_axes,))(arrays)

    return over


def grad_of_vmap(function, axes):
    return with_gradients(vmapped(lambda arrays: function(**arrays), axes))


def vmap_of_grad(function, axes):
    return lambda arrays: vmapped(with_gradients(function), axes)(**arrays)


def assert_vmaps_alike(op, kernel, choice, order):
    axes = mapped_axes(op, choice)

    def transformation(function, arrays):
        return jax.jit(order(function, axes))(arrays | stacked(arrays, axes))

    assert_transforms_alike(transformation, op, kernel)
