"""The real handler under XLA: graphs, threads, refusals and sizes past 32 bits."""

import concurrent.futures
import ctypes
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import accuracy
import jax_fused
import oracles
from accuracy import assert_accurate, assert_close, assert_same_bits
from catalog import (
    ATTENTION,
    CONV,
    DELTA,
    KDA,
    LORA,
    LORA_GELU,
    LORA_INT8,
    SCAN,
    SSD,
    for_each,
    for_each_op,
    int8_inputs,
    total,
    with_gradients,
)
from jax_fused._runtime.handler import library
from jax_fused._runtime.settings import override_settings
from jax_fused._runtime.targets import local_target
from programs import AS_GRAPH, WITHOUT_GRAPH, python
from transformed import stacked

pytestmark = pytest.mark.gpu


deterministic_attention = functools.partial(
    jax_fused.dot_product_attention, deterministic_backward=True
)


lora_with_options = functools.partial(
    jax_fused.lora_matmul, activation="gelu", dropout_rate=0.1, dropout_key=np.zeros(2, "uint32")
)

multi_lora = functools.partial(
    jax_fused.multi_lora_matmul, adapter_ids=accuracy.random_ids(4096, 32)
)
grouped = functools.partial(jax_fused.grouped_matmul, group_sizes=accuracy.uneven_sizes(8192, 32))
paged_attention = functools.partial(
    jax_fused.paged_attention, page_table=accuracy.shuffled_table(4, 256) // 2, lengths=[4000] * 4
)


def random_on_device(*shape, seed=0):
    return jax.jit(lambda key: jax.random.normal(key, shape, "bfloat16"))(jax.random.key(seed))


@for_each_op
def test_modules_load_in_the_initialize_stage(op):
    jax.block_until_ready(jax.jit(with_gradients(op.using("triton")))(op.inputs("bfloat16")))
    late_loads = library().jax_fused_late_loads
    late_loads.restype = ctypes.c_uint64
    assert late_loads() == 0


@for_each_op
def test_a_cuda_graph_follows_new_buffers(op):
    function = with_gradients(op.using("triton"))
    graphed = jax.jit(function, compiler_options=AS_GRAPH)
    direct = jax.jit(function, compiler_options=WITHOUT_GRAPH)
    rolled = [jax.tree.map(lambda x, i=i: np.roll(x, i), op.inputs("bfloat16")) for i in range(4)]
    rolled = jax.device_put(rolled)
    assert_same_bits([graphed(x) for x in rolled * 2], [direct(x) for x in rolled * 2])


@pytest.mark.each_value
@for_each_op
@pytest.mark.parametrize("poisons", [False, True], ids=["plain", "poisoned"])
def test_a_scan_over_layers_runs_each_kernel_once_and_is_right(op, poisons):
    """XLA fuses a launch with the loop's slices only if their bytes are a multiple of 256."""
    layer = jax.vmap(lambda arrays: op.using("triton")(**arrays))
    arrays = op.inputs("float16")
    arrays = stacked(stacked(arrays, list(arrays), 128), list(arrays), 2)

    def used_and_kept(**arrays):
        out = layer(arrays)
        return total(jax.tree.leaves(out)[0]) / 1e5, out  # A step's new state is only kept.

    def looped(**arrays):
        return jax.lax.map(lambda own: used_and_kept(**own), arrays)

    layers = [jax.tree.map(lambda x, i=i: x[i], arrays) for i in range(2)]
    with override_settings(poison_outputs=poisons):
        loop = jax.jit(with_gradients(looped)).lower(arrays).compile()
        alone = jax.jit(with_gradients(used_and_kept)).lower(layers[0]).compile()
    assert_close(loop(arrays), jax.tree.map(lambda *x: np.stack(x), *map(alone, layers)), 1e-2)
    launches = re.compile('custom_call_target="(jax_fused_launch|triton_kernel_call)').findall
    unshared = bool(op.merged_launches)  # Each pass's loop makes its own table of tiles.
    assert 0 < len(launches(loop.as_text())) <= len(launches(alone.as_text())) + unshared


@for_each_op
def test_concurrent_first_calls(op):
    function, arrays = jax.jit(with_gradients(op.using("triton"))), op.inputs("float16")
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda _: jax.device_get(function(arrays)), range(32)))
    assert_same_bits(results, [results[0]] * 32)
    assert_close(results[0], with_gradients(op.using("xla"))(arrays), 1e-2)


@pytest.mark.parametrize(
    ("function", "inputs", "sizes"),
    [
        (deterministic_attention, accuracy.attention_inputs, (4, 1024, 1024, 16, 4, 64)),
        (deterministic_attention, accuracy.attention_inputs, (4, 1024, 1024, 16, 4, 128)),
        (jax_fused.lora_matmul, accuracy.lora_inputs, ((4096,), 512, 2048, 16)),
        (jax_fused.dora_matmul, accuracy.dora_inputs, ((4096,), 512, 2048, 16)),
        (lora_with_options, accuracy.lora_inputs, ((4096,), 512, 2048, 16)),
        (LORA_INT8.function, int8_inputs, ((4096,), 512, 2048, 16)),
        (multi_lora, accuracy.multi_lora_inputs, ((4096,), 2048, 512, 32, 16)),
        (grouped, accuracy.grouped_inputs, (8192, 1024, 512, 32, 16)),
        (paged_attention, accuracy.paged_inputs, (4, 2, 512, 16, 16, 4, 128)),
        (SCAN.function, accuracy.scan_inputs, (8, 2048, 1024, 16)),
        (SCAN.function, accuracy.scan_inputs, (8, 512, 4096, 16)),
        (SSD.function, accuracy.ssd_inputs, (4, 512, 64, 64, 128)),
        (SSD.function, accuracy.ssd_inputs, (1, 2048, 8, 64, 128)),
        (CONV.function, accuracy.conv_inputs, (8, 2048, 1024, 4)),
        (DELTA.function, accuracy.delta_inputs, (5, 500, 32, 16, 128, 128)),
        (DELTA.function, accuracy.delta_inputs, (1, 8192, 4, 2, 128, 128)),
        (
            KDA.function,
            functools.partial(accuracy.delta_inputs, by_channel=True),
            (5, 500, 32, 32, 128, 128),
        ),
    ],
    ids=[
        *("attention-64", "attention-128", "lora", "dora", "lora-options", "lora-int8"),
        *("multi-lora", "grouped", "paged", "scan-spans", "scan", "ssd", "ssd-spans", "conv"),
        *("delta", "delta-slices", "kda"),
    ],
)
def test_every_run_gives_the_same_bits(gpu_kernel, function, inputs, sizes):
    run = jax.jit(with_gradients(functools.partial(function, implementation=gpu_kernel)))
    arrays = jax.device_put(inputs(*sizes, dtype="bfloat16"))
    first = run(arrays)
    for _ in range(20):
        assert jax.tree.all(jax.tree.map(jnp.array_equal, run(arrays), first))


@pytest.mark.parametrize("base", ["bfloat16", "int8"])
def test_decoding_one_token_gives_the_same_bits_in_every_process(base):
    script = """
        import accuracy, hashlib, jax, jax_fused
        arrays = jax.device_put(accuracy.lora_inputs((1,), 8192, 4096, 32, "bfloat16"))
        arrays["w"] = jax_fused.quantize(arrays["w"]) if sys.argv[1] == "int8" else arrays["w"]
        for _ in range(100):
            y = jax_fused.lora_matmul(**arrays, implementation="triton")
            print(hashlib.sha256(jax.device_get(y).tobytes()).hexdigest())"""
    digests = (python(script, base) + python(script, base)).split()
    assert digests == digests[:1] * 200


@pytest.mark.parametrize("donated", [(), (0,)], ids=["kept", "donated"])
def test_loras_first_gradient_equals_the_next_and_leaves_the_inputs_alone(donated):
    jax.clear_caches()
    function = functools.partial(jax_fused.lora_matmul, implementation="triton")
    run = jax.jit(with_gradients(function), donate_argnums=donated)
    arrays = accuracy.lora_inputs((4096,), 512, 512, 16, "bfloat16")
    first, second = jax.device_put(arrays), jax.device_put(arrays)
    assert_same_bits(run(first), run(second))
    if not donated:
        assert_same_bits(first, arrays)


def test_float32_attention_gives_the_same_bits():
    attend = functools.partial(jax_fused.dot_product_attention, precision="highest")
    run = jax.jit(with_gradients(attend))
    arrays = jax.device_put(accuracy.attention_inputs(4, 1024, 1024, 16, 16, 64))
    first = run(arrays)
    for _ in range(50):
        assert jax.tree.all(jax.tree.map(jnp.array_equal, run(arrays), first))


@pytest.mark.parametrize("head_size", [64, 128])
def test_by_default_only_the_last_bits_of_dq_may_vary(head_size):
    """As a graph, whose every replay must zero the sums and the queue of work again."""
    attend = functools.partial(jax_fused.dot_product_attention, is_causal=True)
    run = jax.jit(with_gradients(attend), compiler_options=AS_GRAPH)
    arrays = jax.device_put(accuracy.attention_inputs(4, 2048, 2048, 16, 4, head_size, "float16"))
    first = run(arrays)
    d_query = first[1].pop("query")
    for _ in range(30):
        again = run(arrays)
        assert jnp.allclose(again[1].pop("query"), d_query, rtol=2**-10, atol=1e-5)
        assert jax.tree.all(jax.tree.map(jnp.array_equal, again, first))


@for_each([ATTENTION, LORA, SCAN])
def test_a_program_exported_for_another_gpu_is_refused_and_the_process_goes_on(op):
    jax_fused.register()
    here, arrays = local_target("cuda").architecture, op.inputs("float16")

    def run_export_for(target):
        exported = jax_fused.export(jax.jit(op.using("triton")), target=target)(**arrays)
        return jax.device_get(jax.export.deserialize(exported.serialize()).call(**arrays))

    for other in {"sm_89", "sm_90", "sm_100"} - {here}:
        message = f'compiled for cuda {other}, but this device is cuda {here}.*target="{here}"'
        with pytest.raises(jax.errors.JaxRuntimeError, match=message):
            run_export_for(other)
        assert_close(run_export_for(here), op.oracle(**arrays), 1e-2)


def test_more_programs_than_a_short_grid_axis_allows(gpu_kernel):
    attend = functools.partial(jax_fused.dot_product_attention, implementation=gpu_kernel)
    for queries in (4, 17):  # Each has its own forward kernel.
        arrays = accuracy.attention_inputs(65536, queries, 4, 1, 1, 16, "float16")
        assert_accurate(attend, oracles.attention, arrays)
    scan = functools.partial(jax_fused.selective_scan, implementation=gpu_kernel)
    assert_accurate(scan, oracles.scan, accuracy.scan_inputs(65536, 2, 16, 2), dt_softplus=True)
    arrays = accuracy.ssd_inputs(65536, 2, 1, 4, 2)
    with jax.default_matmul_precision("highest"):
        results = [jax.jit(with_gradients(f))(arrays) for f in (SSD.using(gpu_kernel), SSD.oracle)]
    assert_close(*results, 1e-4)
    assert_accurate(CONV.using(gpu_kernel), CONV.oracle, accuracy.conv_inputs(65536, 2, 16, 4))


@pytest.mark.each_value
@pytest.mark.parametrize(("inputs", "outputs"), [(64, 32768), (32768, 64)])
@pytest.mark.parametrize("op", [LORA, LORA_GELU, LORA_INT8], ids=lambda op: op.label)
@pytest.mark.large
def test_lora_past_32_bit_offsets(gpu_kernel, op, inputs, outputs):
    make = int8_inputs if op is LORA_INT8 else accuracy.lora_inputs
    weights, x = make((1,), inputs, outputs, 16, "bfloat16"), random_on_device(65600, inputs)
    y = op.using(gpu_kernel)(**weights | {"x": x})
    assert_close(y[-64:], op.oracle(**weights | {"x": x[-64:]}), 2e-2)


@pytest.mark.parametrize(("inputs", "outputs"), [(64, 32768), (32768, 64)])
@pytest.mark.large
def test_multi_lora_past_32_bit_offsets(gpu_kernel, inputs, outputs):
    """Both the tokens and the adapters lie that far."""
    x, w = random_on_device(65600, inputs), random_on_device(inputs, outputs, seed=1)
    a, b = random_on_device(1024, inputs, 65, seed=2), random_on_device(1024, 65, outputs, seed=3)
    ids = np.arange(-len(x), 0) % 1024
    y = jax_fused.multi_lora_matmul(x, w, a, b, ids, implementation=gpu_kernel)
    assert_close(y[-2:], oracles.multi_lora(x[-2:], w, a[-2:], b[-2:], np.arange(2)), 2e-2)


@pytest.mark.large
def test_attention_past_32_bit_offsets(gpu_kernel):
    @functools.partial(jax.jit, static_argnums=1)
    def last_sequence(x, implementation):
        attend = functools.partial(jax_fused.dot_product_attention, implementation=implementation)
        out, pull_back = jax.vjp(attend, x, x[:, :, :1], x[:, :, 1:2])
        return [result[-1] for result in (out, *pull_back(x))]

    x = random_on_device(8200, 128, 16, 128)
    assert_close(last_sequence(x, gpu_kernel), last_sequence(x[-1:], "xla"), 3e-2)


@pytest.mark.large
def test_a_bias_past_32_bit_offsets(gpu_kernel):
    @functools.partial(jax.jit, static_argnums=2)
    def last_head(x, bias, implementation):
        attend = functools.partial(jax_fused.dot_product_attention, implementation=implementation)
        out, pull_back = jax.vjp(lambda bias: attend(x, x / 8, x, bias, bias > -2), bias)
        return out[:, :, -1], pull_back(x)[0][:, -1]

    x, bias = random_on_device(1, 2048, 513, 16), random_on_device(1, 513, 2048, 2048, seed=1)
    assert_close(last_head(x, bias, gpu_kernel), last_head(x[:, :, -1:], bias[:, -1:], "xla"), 3e-2)


def _selective(x, B, **options):
    A = -jnp.ones((x.shape[2], B.shape[2]))
    return jax_fused.selective_scan(x, jnp.abs(x), A, B, B, **options)


def _ssd(x, B, **options):
    heads = x.reshape(*x.shape[:2], -1, 64)
    dt, A = jnp.abs(heads[..., 0]), -jnp.ones(heads.shape[2])
    return jax_fused.ssd_scan(heads, dt, A, B, B, **options).reshape(x.shape)


def _delta(x, B, **options):
    heads, keys = x.reshape(*x.shape[:2], -1, 128), jnp.tile(B, 128 // B.shape[-1])[:, :, None]
    g, beta = -jnp.abs(heads[..., 0]) - 0.2, jax.nn.sigmoid(heads[..., 1])
    y = jax_fused.gated_delta_rule(keys, keys, heads, g, beta, normalize_qk=True, **options)
    return y.reshape(x.shape)


def _conv(x, B, **options):
    weight = accuracy.normal(0, (4, x.shape[2]))
    return jax_fused.causal_conv1d(x, weight, activation="silu", **options)


@pytest.mark.parametrize("recurrence", [_selective, _ssd, _delta, _conv])
@pytest.mark.large
def test_a_recurrence_past_32_bit_offsets(recurrence):
    """The state decays fast, so the last steps do not depend on the first."""

    @functools.partial(jax.jit, static_argnums=2)
    def last_steps(x, B, implementation):
        y, pull_back = jax.vjp(lambda x: recurrence(x, B, implementation=implementation), x)
        return y[:, -64:], pull_back(x)[0][:, -64:]

    x, B = random_on_device(1, 131136, 16384), random_on_device(1, 131136, 2, seed=1)
    assert_close(last_steps(x, B, "triton"), last_steps(x[:, -256:], B[:, -256:], "xla"), 2e-2)
