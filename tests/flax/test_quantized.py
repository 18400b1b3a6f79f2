"""The NNX modules on a quantised base, whichever comes first: the adapters or the quantiser."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx

from accuracy import assert_close, assert_same_bits, normal
from jax_fused import QuantizedWeight, dequantize, quantize
from jax_fused.flax import MoE, add_adapters

pytestmark = pytest.mark.usefixtures("in_full_precision")

X = normal(0, (2, 3, 32))
call = nnx.jit(lambda model, x: model(x))


def make(seed=0):
    rngs = nnx.Rngs(seed)
    heads = (
        nnx.LinearGeneral(32, (2, 8), rngs=rngs),
        nnx.LinearGeneral((2, 8), 32, axis=(-2, -1), rngs=rngs),
    )
    return nnx.Sequential(nnx.Linear(32, 32, rngs=rngs), *heads, MoE(32, 16, 4, 2, rngs=rngs))


def with_rounded_kernels(stored):
    model = make()
    experts = model.layers[3].experts
    shapes = [(32, 32), (32, 16), (16, 32), (4, 32, 32), (4, 16, 32)]
    for layer, shape in zip(
        [*model.layers[:3], experts.gate_up_proj, experts.down_proj], shapes, strict=True
    ):
        w = dequantize(quantize(layer.kernel[...].reshape(shape), stored))
        layer.kernel[...] = w.reshape(layer.kernel.shape)
    return model


TARGETS = ["0", "1", "2", "gate_up_proj", "down_proj"]


@pytest.mark.parametrize("stored", ["int4", "int8"])
def test_add_adapters_can_quantise(stored):
    model = make()
    added = add_adapters(model, 2, targets=TARGETS, quantize=stored, rngs=nnx.Rngs(1))
    assert {type(layer.kernel.get_value()) for layer in added.values()} == {QuantizedWeight}
    assert_close(call(model, X), call(with_rounded_kernels(stored), X))


@pytest.mark.each_value
@pytest.mark.parametrize("kind", ["lora", "dora", "loha"])
@pytest.mark.parametrize("is_quantised_first", [True, False])
@pytest.mark.parametrize("hold", [nnx.Param, nnx.Variable, nnx.data])
def test_either_order(kind, is_quantised_first, hold):
    model = nnx.Sequential(linear := nnx.Linear(32, 8, rngs=nnx.Rngs(0)))
    w = quantize(linear.kernel[...], "nf4")
    linear.kernel[...] = dequantize(w)
    expected = model(X)
    if is_quantised_first:
        linear.kernel = hold(w)
    add_adapters(model, 2, kind=kind, rngs=nnx.Rngs(1))
    if not is_quantised_first:
        model.layers[0].kernel = hold(w)
    assert_close(call(model, X), expected)


def test_quantised_layers_that_are_no_target_run_and_can_be_adapted_later():
    model, expected = make(), with_rounded_kernels("nf4")
    experts = model.layers[3].experts
    for layer, shape in [(model.layers[1], (32, 16)), (experts.gate_up_proj, (4, 32, 32))]:
        layer.kernel = nnx.Variable(quantize(layer.kernel[...].reshape(shape), "nf4"))
    assert (
        len(
            add_adapters(
                model, 2, targets=["0", "2", "down_proj"], quantize="nf4", rngs=nnx.Rngs(1)
            )
        )
        == 3
    )
    assert_close(call(model, X), call(expected, X))
    assert len(add_adapters(model, 2, targets=["1", "gate_up_proj"], rngs=nnx.Rngs(1))) == 2
    assert_close(call(model, X), call(expected, X))


@pytest.mark.parametrize("kernel_dtype", ["bfloat16", "float32"])
def test_the_outputs_dtype_stays(kernel_dtype):
    model = nnx.Sequential(nnx.Linear(32, 8, use_bias=False, rngs=nnx.Rngs(0)))
    model.layers[0].kernel = nnx.Param(model.layers[0].kernel[...].astype(kernel_dtype))
    add_adapters(model, 2, quantize="nf4", rngs=nnx.Rngs(1))
    assert model(X.astype(jnp.bfloat16)).dtype == kernel_dtype


def test_layers_that_are_stacked():
    keys = jax.random.split(jax.random.key(0), 2)
    stack = nnx.vmap(lambda key: nnx.Sequential(nnx.Linear(32, 32, rngs=nnx.Rngs(key))))(keys)
    first, second = dequantize(quantize(stack.layers[0].kernel[...], "mxfp4", 16))
    add_adapters(stack, 2, quantize="mxfp4", group_size=16, rngs=nnx.Rngs(1))
    through = nnx.scan(lambda x, layer: layer(x), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
    assert_close(through(jnp.asarray(X), stack), X @ first @ second)


@pytest.mark.integration
def test_it_trains_and_a_checkpoint_restores_it(tmp_path):
    def quantized(seed):
        add_adapters(model := make(seed), 2, targets=TARGETS, quantize="int4", rngs=nnx.Rngs(seed))
        return model

    @nnx.jit
    def step(model, optimizer):
        loss, gradients = nnx.value_and_grad(lambda model: jnp.square(model(X) - X).mean())(model)
        optimizer.update(model, gradients)
        return loss

    model, other = quantized(0), quantized(1)
    optimizer = nnx.Optimizer(model, optax.adam(0.02), wrt=nnx.Param)
    losses = [step(model, optimizer) for _ in range(20)]
    assert losses[-1] < 0.9 * losses[0]
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", nnx.state(model))
        checkpointer.wait_until_finished()
        nnx.update(other, checkpointer.restore(tmp_path / "state", nnx.state(other)))
    assert_same_bits(call(other, X), call(model, X))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"group_size": 16}, "group_size=16 needs quantize"),
        ({"quantize": "nf3"}, "dtype='nf3' is not supported"),
        ({"quantize": "nf4", "group_size": 32}, "Cannot adapt layers.2: Groups of 32"),
    ],
)
def test_a_mistake_is_named_and_changes_nothing(options, message):
    model = make()
    with pytest.raises(ValueError, match=message):
        add_adapters(model, 2, **options, rngs=nnx.Rngs(1))
    assert_same_bits(*(jax.tree.leaves(nnx.state(x)) for x in (model, make())))


def test_a_kernel_that_is_quantised_wrongly_or_twice_is_named():
    model = make()
    model.layers[1].kernel = nnx.Variable(quantize(model.layers[1].kernel[...]))
    with pytest.raises(ValueError, match=r"shape \(32, 2, 8\). Quantise it as \(32, 16\)"):
        add_adapters(model, 2, rngs=nnx.Rngs(1))
    model.layers[1].kernel = nnx.Variable(quantize(np.ones((32, 16))))
    with pytest.raises(ValueError, match="quantised already"):
        add_adapters(model, 2, quantize="nf4", rngs=nnx.Rngs(1))
