"""For compute-sanitizer: one overrun that it must find, or a family's kernels on ragged shapes."""

import functools
import sys

import jax
import numpy as np
import triton
import triton.language as tl

import accuracy
import jax_fused
import oracles
from catalog import (
    CONV,
    CONV_STEP,
    DELTA,
    DELTA_STEP,
    LORA_INT8,
    SCAN,
    SCAN_STEP,
    SSD,
    SSD_STEP,
    int8_inputs,
    with_gradients,
)
from jax_fused._device.view import View
from jax_fused._kernel.kernel import Config, Kernel
from jax_fused._kernel.launch import launch, like
from jax_fused._runtime.settings import Backend, Settings, override_settings
from jax_fused._runtime.targets import local_target
from mod_recipes import closing_over, recipes

attend = functools.partial(jax_fused.dot_product_attention, is_causal=True)


@triton.jit
def write_past_the_end(grid: tl.constexpr, x: View, y: View, config: tl.constexpr):
    tl.store(y.data + y.layout.size, tl.load(x.data))


def launch_stray_kernel():
    jax_fused.register()
    x, backend = jax.numpy.ones(200), Backend(local_target("cuda"), Settings())
    kernel = Kernel(f"{__name__}:write_past_the_end", lambda _: Config(num_warps=1))
    config = kernel.config(backend)
    run = jax.jit(lambda x: launch(kernel, backend, config, (1,), {"x": x}, {"y": like(x)}))
    jax.block_until_ready(run(x))


def dropout():
    return {"dropout_rate": 0.1, "dropout_key": jax.random.key(0)}


def attention_cases():
    ids = accuracy.document_ids(70, -3, 58).repeat(2, 0)
    packed = functools.partial(attend, segment_ids=ids, key_value_seq_lengths=[131, 9])
    masked = functools.partial(packed, mask=accuracy.normal(0, (131, 131)) > 0, **dropout())
    long_rows = functools.partial(attend, query_offset=1934)
    square = accuracy.attention_inputs(2, 131, 131, 3, 1, 72, "float16")
    terms = {"bias": accuracy.normal(1, (3, 131, 131)), "alibi_slopes": accuracy.normal(2, 3)}
    modified = closing_over(
        packed,
        score_mod=lambda table: recipes.t5_bias(table),
        mask_mod=lambda: recipes.chunks(50),
    )
    return [
        (packed, square | {"sinks": accuracy.normal(3, 3)}, False),
        # More tiles than SMs, so they come from the scheduler, and sorted in the backward pass.
        (packed, accuracy.attention_inputs(2, 131, 131, 37, 37, 24, "float16"), False),
        (masked, square | terms, False),
        (modified, square | {"table": accuracy.normal(4, (32, 3))}, False),
        (packed, accuracy.attention_inputs(2, 131, 131, 2, 1, 184, "bfloat16", 120), False),
        (attend, accuracy.attention_inputs(1, 67, 131, 2, 1, 328, "bfloat16"), False),
        (attend, accuracy.attention_inputs(2, 131, 67, 3, 1, 40, "bfloat16"), False),
        (attend, accuracy.attention_inputs(1, 67, 131, 2, 2, 200, "bfloat16"), False),
        (long_rows, accuracy.attention_inputs(1, 67, 2001, 2, 2, 200, "float16"), False),
        (attend, accuracy.attention_inputs(2, 131, 197, 3, 1, 100, "float16"), True),
    ]


def serving_cases():
    cached = functools.partial(attend, query_offset=[697, 6], key_value_seq_lengths=[701, 9])
    table = accuracy.shuffled_table(2, 15) - 1  # The pool lacks the first id and the last.
    paged = functools.partial(jax_fused.paged_attention, page_table=table, lengths=[800, 9])
    mixed, few_mixed, many_mixed = (
        functools.partial(jax_fused.multi_lora_matmul, adapter_ids=accuracy.random_ids(rows, 3))
        for rows in (131, 19, 4099)
    )
    return [
        (cached, accuracy.attention_inputs(2, 3, 701, 3, 1, 40, "bfloat16"), False),
        (paged, accuracy.paged_inputs(2, 3, 28, 48, 3, 1, 40, "bfloat16"), False),
        (mixed, accuracy.multi_lora_inputs((131,), 601, 67, 3, 19, "bfloat16"), False),
        (mixed, accuracy.multi_lora_inputs((131,), 72, 136, 3, 19, "bfloat16"), False),
        (few_mixed, accuracy.multi_lora_inputs((19,), 601, 67, 3, 19, "bfloat16"), False),
        (many_mixed, accuracy.multi_lora_inputs((4099,), 601, 67, 3, 19, "bfloat16"), False),
    ]


def cache_cases():
    """Only inference reads pages in place."""

    def case(heads, key_heads, size, pool, is_portable=False, **options):
        arrays = accuracy.paged_inputs(1, 75, 58, 48, heads, key_heads, size, "bfloat16")
        given = {name: arrays[name].astype(pool) for name in ("key_pages", "value_pages")}
        table = accuracy.shuffled_table(2, 30) - 1
        given |= {"page_table": table, "lengths": [1500, 90], "query_lengths": [1, 71]} | options
        attend = functools.partial(jax_fused.ragged_paged_attention, **given)
        return attend, {"query": arrays["query"][0]}, is_portable

    latent = {"value_pages": None, "value_size": 128}
    return [
        case(6, 2, 40, "bfloat16"),
        case(6, 2, 48, "float8_e4m3fn"),
        case(3, 1, 152, "bfloat16", **latent),
        case(3, 1, 152, "float8_e4m3fn", True, **latent),
    ]


def pool_cases():
    ids = np.int32([1, -1, 0, 2]).repeat([70, 3, 9, 2])[None]
    cases = []
    for op, step, x in _recurrences(3, 84):
        one_row = x | {name: x[name][:1] for name in x if name in oracles.PER_STEP}
        documents = functools.partial(op.function, segment_ids=ids, state_indices=[2, 0, 3])
        rows = functools.partial(step.function, state_indices=[2, -1, 3])
        cases += [(documents, one_row, True), (rows, accuracy.at_first_step(x), True)]
    return cases


def adapter_cases():
    with_options = functools.partial(jax_fused.lora_matmul, activation="gelu", **dropout())
    return [
        (jax_fused.lora_matmul, accuracy.lora_inputs((131,), 72, 136, 5, "bfloat16"), False),
        (jax_fused.lora_matmul, accuracy.lora_inputs((131,), 101, 67, 19, "float16"), True),
        (with_options, accuracy.lora_inputs((131,), 72, 136, 5, "bfloat16"), False),
        (with_options, accuracy.lora_inputs((131,), 101, 67, 19, "float16"), True),
        (LORA_INT8.function, int8_inputs((131,), 101, 67, 19, "float16"), True),
        (LORA_INT8.function, int8_inputs((3,), 601, 70, 19, "bfloat16"), True),
        (with_options, accuracy.lora_inputs((37,), 601, 67, 19, "bfloat16"), True),
        (jax_fused.dora_matmul, accuracy.dora_inputs((131,), 601, 67, 19, "bfloat16"), True),
    ]


def block_scaled_cases():
    def case(rows, inputs, outputs, stored):
        arrays = accuracy.lora_inputs((rows,), inputs, outputs, 5, "bfloat16")
        w = jax_fused.quantize(arrays.pop("w"), stored, 16)
        return functools.partial(jax_fused.lora_matmul, w=w), arrays, False

    return [case(3, 336, 68, "nf4"), case(19, 336, 140, "int4"), case(3, 48, 67, "mxfp4")]


def loss_cases():
    labels = accuracy.random_labels(131, 264)
    loss = functools.partial(jax_fused.linear_cross_entropy, labels=labels, logits_soft_cap=9.0)
    return [
        (loss, accuracy.loss_inputs((131,), 72, 264, 5, "bfloat16"), False),
        (loss, accuracy.loss_inputs((131,), 67, 267, 5, "float16"), True),
    ]


def expert_cases():
    def grouped(rows):
        sizes = np.int32([5, 0, rows // 2, rows // 3])
        function = functools.partial(jax_fused.grouped_matmul, group_sizes=sizes)
        return function, accuracy.grouped_inputs(rows, 72, 192, 4, 5, "bfloat16")

    def layer(tokens):
        function = accuracy.with_flat_adapters(jax_fused.moe_mlp)
        function = functools.partial(function, expert_ids=accuracy.random_ids((tokens, 3), 4))
        return function, accuracy.moe_inputs((tokens,), 3, 72, 136, 4, 5, "bfloat16")

    return [
        (*grouped(331), False),
        (*grouped(19), False),
        (*layer(131), False),
        (*layer(131), True),
    ]


def _recurrences(batch, length):
    return [
        (SCAN, SCAN_STEP, accuracy.scan_inputs(batch, length, 42, 5, 2, "bfloat16")),
        (SSD, SSD_STEP, accuracy.ssd_inputs(batch, length, 6, 20, 5, 2, "bfloat16")),
        (CONV, CONV_STEP, accuracy.conv_inputs(batch, length, 42, 4, "bfloat16")),
        (DELTA, DELTA_STEP, accuracy.delta_inputs(batch, length, 4, 2, 20, 5, "bfloat16", True)),
    ]


def scan_cases():
    documents = {"segment_ids": accuracy.document_ids(1000, -3, 298)}
    recurrences = _recurrences(1, 1301)  # Long enough to be cut into time slices.
    return [
        *((op.function, accuracy.during(x, slice(37)), True) for op, _, x in recurrences),
        *((functools.partial(op.function, **documents), x, True) for op, _, x in recurrences),
        *((step.function, accuracy.at_first_step(x), True) for _, step, x in recurrences),
        (DELTA.function, accuracy.delta_inputs(1, 5001, 1, 1, 20, 5, "bfloat16"), True),  # Slices.
    ]


def hopper_scan_cases():
    """With 67 heads, each gets one CTA and the fused kernel."""
    documents = {"segment_ids": accuracy.document_ids(100, -3, 1198)}
    ssd, delta = (functools.partial(op.function, **documents) for op in (SSD, DELTA))
    return [
        (ssd, accuracy.ssd_inputs(1, 1301, 2, 72, 40, None, "bfloat16"), False),
        (delta, accuracy.delta_inputs(1, 1301, 2, 1, 72, 40, "bfloat16"), False),
        (delta, accuracy.delta_inputs(1, 1301, 2, 1, 40, 72, "bfloat16", True), False),
        (DELTA.function, accuracy.delta_inputs(1, 131, 67, 1, 72, 88, "bfloat16"), False),
    ]


# A case is a function, its arrays, and whether to force the portable kernels.
FAMILIES = {
    "attention": attention_cases,
    "serving": serving_cases,
    "caches": cache_cases,
    "pools": pool_cases,
    "adapters": adapter_cases,
    "block-scaled": block_scaled_cases,
    "loss": loss_cases,
    "experts": expert_cases,
    "scans": scan_cases,
    "hopper-scans": hopper_scan_cases,
}


def call_family(family, call):
    """Gives `call` each case, with its backward pass if that has kernels, and its arrays."""
    for number, (function, arrays, portable_only) in enumerate(FAMILIES[family]()):
        print(f"{family}, case {number}", flush=True)  # To place a crash of the sanitizer.
        with override_settings(portable_only=portable_only):
            run = functools.partial(function, implementation="triton")
            infers = family in ("caches", "pools")
            call((lambda x, run=run: run(**x)) if infers else with_gradients(run), arrays)


if __name__ == "__main__":
    if sys.argv[1] == "stray":
        launch_stray_kernel()
    else:  # Outside jit, arguments and results have allocations of their own, with visible ends.
        call_family(sys.argv[1], lambda run, arrays: jax.block_until_ready(run(arrays)))
