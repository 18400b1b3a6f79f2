"""Which calls share a binary, and the numbers that their launches pass."""

import functools
import struct

import jax
import numpy as np
import pytest

import accuracy
import jax_fused
from catalog import with_gradients
from jax_fused._device.scalars import Divisor
from jax_fused._kernel.kernel import Config, Kernel
from jax_fused._kernel.launch import launch, like
from jax_fused._kernel.layouts import Layouts
from jax_fused._kernel.primitive import calls_of
from jax_fused._kernel.specialization import specialize
from jax_fused._op.dispatch import backend_for, make_request
from programs import lowered_for

LENGTHS = [100, 128, 197, 256, 384, 500, 777, 1000, 1024, 1500]
LENGTHS += [2048, 3001, 4096, 5000, 6144, 8192, 10_000, 12_345, 16_384, 20_000]


def typed(dtype="bfloat16", **shapes):
    return {name: jax.ShapeDtypeStruct(shape, dtype) for name, shape in shapes.items()}


def trained(function, arrays, **options):
    return with_gradients(functools.partial(function, **options)), arrays


def attention(b, t, **options):
    arrays = typed(query=(b, t, 32, 128), key=(b, t, 8, 128), value=(b, t, 8, 128))
    return trained(jax_fused.dot_product_attention, arrays, scale=500 / t, **options)


def paged(b, t):
    pools = typed(key_pages=(t, 16, 8, 128), value_pages=(t, 16, 8, 128), query=(b, 1, 32, 128))
    where = typed("int32", page_table=(b, t // 16), lengths=(b,))
    return lambda arrays: jax_fused.paged_attention(**arrays, scale=1 / t), pools | where


def lora(b, t):
    arrays = typed(x=(b, t, 576), w=(576, 1536), a=(576, 8), b=(8, 1536))
    return trained(jax_fused.lora_matmul, arrays, scale=1 / t, implementation="triton")


def multi_lora(b, t):
    arrays = typed(x=(b, t, 4096), w=(4096, 4096), a=(32, 4096, 16), b=(32, 16, 4096))
    return trained(jax_fused.multi_lora_matmul, arrays, adapter_ids=np.arange(b), scale=1 / t)


def grouped(b, t):
    arrays = typed(x=(b * t, 2048), w=(128, 2048, 1536))
    return trained(jax_fused.grouped_matmul, arrays, group_sizes=np.full(128, b))


def experts(b, t):
    arrays = typed(x=(b, t, 2048), gate_up=(128, 2048, 1536), down=(128, 768, 2048))
    arrays |= typed(expert_weights=(b, t, 8))
    return trained(jax_fused.moe_mlp, arrays, expert_ids=np.zeros((b, t, 8), np.int32))


def selective_scan(b, t):
    arrays = typed(x=(b, t, 2048), dt=(b, t, 2048), A=(2048, 16), B=(b, t, 16), C=(b, t, 16))
    return trained(jax_fused.selective_scan, arrays)


def ssd_scan(b, t):
    arrays = typed(x=(b, t, 32, 64), dt=(b, t, 32), A=(32,), B=(b, t, 128), C=(b, t, 128))
    return trained(jax_fused.ssd_scan, arrays, dt_limit=(0.0, float(t)))


def gated_delta_rule(b, t):
    arrays = typed(query=(b, t, 16, 128), key=(b, t, 16, 128), value=(b, t, 32, 128))
    arrays |= typed(g=(b, t, 32), beta=(b, t, 32))
    return trained(jax_fused.gated_delta_rule, arrays, scale=1 / t)


def convolution(b, t):
    return trained(jax_fused.causal_conv1d, typed(x=(b, t, 2048), weight=(4, 2048)))


def ssd_step(_, b):
    arrays = typed(x=(b, 4, 64), dt=(b, 4), A=(4,), B=(b, 16), C=(b, 16))
    step = functools.partial(jax_fused.ssd_step, dt_limit=(0.0, float(b)))
    return lambda arrays: step(**arrays), arrays | typed("float32", state=(b, 4, 64, 16))


@pytest.mark.parametrize(
    ("target", "problem", "most"),
    [
        ("sm_90", functools.partial(attention, is_causal=True), 4),
        ("sm_90", attention, 8),
        ("gfx942", functools.partial(attention, is_causal=True), 8),
        ("sm_90", paged, 14),  # Most are the small kernel that combines KV splits.
        ("sm_90", lora, 8),
        ("gfx942", lora, 4),
        ("sm_90", multi_lora, 24),
        ("sm_90", grouped, 8),
        ("sm_90", experts, 15),  # Two matmuls, each with three products, for few rows and many.
        ("sm_90", selective_scan, 8),
        ("sm_90", ssd_scan, 8),
        ("sm_90", gated_delta_rule, 10),
        ("sm_90", convolution, 3),
        ("sm_90", ssd_step, 1),
    ],
)
def test_twenty_lengths_at_any_batch_and_scale_take_few_binaries(
    calls_lowered, target, problem, most
):
    for i, length in enumerate(LENGTHS):
        lowered_for(target, *problem([1, 2, 3, 8, 1, 5][i % 6], length))
    assert len(calls_lowered) >= len(LENGTHS)
    assert len({specialize(call)[0] for call in calls_lowered}) <= most


def test_a_vmap_of_any_size_takes_one_binary_and_none_for_one_element(calls_lowered):
    def attend(query, key):
        return jax_fused.dot_product_attention(query, key, key)

    for size in (2, 3, 40):
        arrays = typed(query=(size, 2, 300, 4, 64), key=(2, 300, 4, 64))
        lowered_for("sm_80", jax.vmap(attend, (0, None)), *arrays.values())
    assert len(calls_lowered) == 3
    assert len({specialize(call)[0] for call in calls_lowered}) == 1


@pytest.mark.targets
def test_the_plan_passes_the_numbers_that_the_binary_lacks(kernels_planned):
    for length, scale in [(300, 0.25), (777, 3.0)]:
        attend = functools.partial(jax_fused.dot_product_attention, scale=scale)
        lowered_for("sm_80", attend, **accuracy.attention_inputs(1, length, length, 1, 1, 16))
        bits = [getattr(x, "bits", None) for x in kernels_planned[-1].plan.parameters]
        assert {length, 16 * length, *struct.unpack("<I", struct.pack("<f", scale))} <= set(bits)
    assert len({launch.plan.image for launch in kernels_planned}) == 1


def test_a_flag_is_the_first_multiple_that_fits():
    layouts = Layouts(multiples={"t": [64, 4]})
    found = [layouts.of("x", (3, t, 10), "bt").multiples for t in (128, 100, 7)]
    assert found == [(1, 64, 10), (1, 4, 10), (1, 1, 10)]


def test_axes_of_one_letter_must_agree():
    kernel = Kernel("toy_kernels:toy_divide", lambda _: Config(), axes={"t": "x quotients"})
    x, backend = np.zeros(4, np.int32), backend_for(make_request("", "interpret", None), "cpu")
    outputs = {"quotients": like(x[1:])}
    (call,) = calls_of(lambda x: launch(kernel, backend, Config(), (1,), {"x": x}, outputs), x)
    with pytest.raises(ValueError, match="t = 3 and 4"):
        specialize(call)


@pytest.mark.parametrize("size", [1, 2, 3, 7, 64, 641, 2**16 + 1, 2**30 + 1, 2**31 - 1])
def test_division_by_a_run_time_number_is_exact(kernel, size):
    edges = np.array([0, size - 1, size, (2**31 - 1) // size * size - 1, 2**31 - 1])
    x = np.append(edges, np.random.default_rng(size).integers(0, 2**31, 59)).astype(np.int32)
    platform = "cpu" if jax.default_backend() == "cpu" else "cuda"
    backend = backend_for(make_request("", kernel, None), platform)
    toy, divisor = Kernel("toy_kernels:toy_divide", lambda _: Config()), Divisor.at_run_time(size)

    @jax.jit
    def divide(x):
        outputs = dict.fromkeys(["quotients", "remainders"], like(x))
        return launch(toy, backend, Config(), (1,), {"x": x}, outputs, divisor=divisor)

    np.testing.assert_array_equal(list(divide(x).values()), np.divmod(x, size))
