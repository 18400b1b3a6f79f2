"""XLA hands a launch a slice in place, at any offset, if its bytes are a multiple of 256."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_fused
from accuracy import assert_same_bits, document_ids, multi_lora_inputs, normal, random_ids
from catalog import ATTENTION, LORA, for_each, for_each_op, with_gradients
from programs import AS_GRAPH, WITH_XLAS_MATMULS, WITHOUT_GRAPH
from transformed import stacked

pytestmark = pytest.mark.gpu

with_and_without_graphs = pytest.mark.parametrize(
    "options", [{}, AS_GRAPH, WITHOUT_GRAPH], ids=["default", "graph", "no-graph"]
)


def assert_slices_work(function, arrays, options=None):
    """Each array is cut from a flat one, an entry past its start, as from flattened parameters."""

    def sliced(flat):
        return function({name: x[1:].reshape(arrays[name].shape) for name, x in flat.items()})

    options = WITH_XLAS_MATMULS | (options or {})  # cuBLAS can fail on such slices.
    on_slices = jax.jit(sliced, compiler_options=options)
    on_whole = jax.jit(function, compiler_options=WITH_XLAS_MATMULS)
    rolled = [{name: np.roll(x, i) for name, x in arrays.items()} for i in range(3)]
    flat = [{name: np.pad(x.ravel(), (1, 0)) for name, x in own.items()} for own in rolled]
    assert_same_bits(list(map(on_slices, flat * 2)), list(map(on_whole, rolled * 2)))


def many_of(op):
    both = with_gradients(jax.vmap(op.using("triton")))
    return both, stacked(op.inputs("bfloat16"), list(op.dimensions), 128)


@for_each_op
def test_every_operand_may_be_misaligned(op):
    assert_slices_work(*many_of(op))


@for_each([ATTENTION, LORA])
@pytest.mark.usefixtures("jax_triton")
def test_under_jax_triton_too(op):
    with jax_fused.use_launcher("jax-triton"):
        assert_slices_work(*many_of(op))


@with_and_without_graphs
def test_ids_without_their_first(options):
    query = normal(0, (1, 128, 2, 64), "bfloat16")
    attend = functools.partial(jax_fused.dot_product_attention, query, query, query)
    assert_slices_work(lambda x: attend(**x), {"segment_ids": document_ids(50, 78)}, options)
    matmul = functools.partial(
        jax_fused.multi_lora_matmul, **multi_lora_inputs((64,), 64, 64, 3, 8, "bfloat16")
    )
    assert_slices_work(lambda x: matmul(**x), {"adapter_ids": random_ids(64, 3)}, options)


@with_and_without_graphs
def test_a_loop_whose_slice_is_misaligned_in_some_steps(options):
    arrays, ids = multi_lora_inputs((64,), 64, 64, 3, 8, "bfloat16"), random_ids(72, 3)
    matmul = jax.jit(lambda ids: jax_fused.multi_lora_matmul(**arrays, adapter_ids=ids))

    def looped(ids):
        def step(i, outs):
            return outs.at[i].set(matmul(jax.lax.dynamic_slice_in_dim(ids, i, 64)))

        return jax.lax.fori_loop(0, 9, step, jnp.zeros((9, 64, 64), "bfloat16"))

    expected = np.stack([matmul(ids[i : i + 64]) for i in range(9)])
    assert_same_bits(jax.jit(looped, compiler_options=options)(ids), expected)


def test_weights_that_a_scan_stacks_are_not_copied():
    def model(x, layers):
        def layer(x, w):
            return jax_fused.lora_matmul(x, w, None, None, implementation="triton"), None

        return jax.lax.scan(layer, x, layers)[0]

    x, layers = (jax.ShapeDtypeStruct(x, "bfloat16") for x in [(128, 4096), (3, 4096, 4096)])
    scratch = jax.jit(model).lower(x, layers).compile().memory_analysis().temp_size_in_bytes
    assert scratch < 4096 * 4096  # Half of one layer's bytes.
