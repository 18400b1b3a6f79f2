"""Decoding, pages, pools of states and a LoRA per token, compiled for GPUs."""

import dataclasses
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np

import jax_fused
from accuracy import at_first_step
from jax_fused._runtime.settings import override_settings
from miscompiles import assert_no_known_fault
from planned import (
    assert_plan_fits_binary,
    for_each_target_and_case,
    has_float_atomics,
    machine_code,
)
from programs import lowered_for
from recurrences import CONV, SELECTIVE, SSD, Recurrence

SCORES = {
    "local_window_size": 1000,
    "logits_soft_cap": 30.0,
    "sinks": np.zeros(32, np.float32),
    "alibi_slopes": np.zeros(32, np.float32),
}
DENSE_ONLY = {
    "mask": np.ones(4096, bool),
    "bias": np.zeros(4096, np.float32),
    "dropout_rate": 0.1,
    "dropout_key": np.zeros(2, np.uint32),
}
TREE = {"mask_mod": lambda b, h, q, k: jnp.tri(8, dtype=bool)[q % 8, k % 8]}
LATENT, FP8 = {"value_size": 512}, "float8_e4m3fn"
shaped = jax.ShapeDtypeStruct


@dataclasses.dataclass(frozen=True)
class Attention:
    """The backward kernels are those of any attention, so only the forward pass is compiled."""

    page_size: int | None = None
    queries: int = 1
    head: int = 128
    key_heads: int = 8
    dtype: str = "bfloat16"
    options: dict = dataclasses.field(default_factory=dict)
    checks_bounds: bool = False
    pool: str | None = None  # Its dtype, if that is not the query's.
    is_ragged: bool = False

    def kernels(self, target):
        main = "attention_mla_sm90" if "value_size" in self.options else "attention_paged_sm90"
        has_boxes = target == "sm_90" and self.page_size and self.page_size % 8 == 0
        fits = self.dtype != "float32" and self.head % 8 == 0
        is_fp8_decode = self.pool and (self.queries == 1 or "value_size" in self.options)
        on_hopper = has_boxes and fits and not is_fp8_decode
        passes = [main if on_hopper else "attention_decode"]
        passes = ["attention_decode"] * (
            self.is_ragged and bool(self.pool or not on_hopper)
        ) + passes
        return tuple(x for name in passes for x in ("attention_plan", name, "attention_combine"))

    def lower(self, target):
        query = shaped((2, self.queries, 32, self.head), self.dtype)
        cache = shaped(
            (2, self.page_size or 4096, self.key_heads, self.head), self.pool or self.dtype
        )
        options = self.options | {"implementation": "triton"}

        def attend(query, key, value, lengths):
            if self.page_size is None:
                return jax_fused.dot_product_attention(
                    query, key, value, key_value_seq_lengths=lengths, **options
                )
            table = np.zeros((2, 4096 // self.page_size), np.int32)
            value = None if "value_size" in options else value
            if self.is_ragged:
                where = table, lengths, lengths
                return jax_fused.ragged_paged_attention(query[0], key, value, *where, **options)
            return jax_fused.paged_attention(query, key, value, table, lengths, **options)

        lowered_for(target, attend, query, cache, cache, shaped((2,), "int32"))


@dataclasses.dataclass(frozen=True)
class Adapters:
    tokens: int = 300
    adapters: int = 32
    rank: int = 16
    widths: tuple = (4096, 4096)
    dtype: str = "bfloat16"
    checks_bounds: bool = False
    adds_base: bool = False  # On Hopper.

    def kernels(self, target):
        each_pass = ["split_k", "reduce"] if self.tokens <= 64 else ["shrink", "expand"]
        each_pass = [f"multi_lora_{x}" for x in each_pass]
        each_pass += ["gemm_sm90"] * (target == "sm_90" and self.adds_base)
        first = ["route_tokens"] * (self.tokens > 64)  # Both passes route alike.
        return (*first, *each_pass * 2, "route_tokens", *["multi_lora_gradient"] * 2)

    def lower(self, target):
        def both(w, ids, x, a, b, scale):
            """By default, the base of many tokens may be XLA's."""
            run = functools.partial(jax_fused.multi_lora_matmul, w=w, adapter_ids=ids)
            y, pull_back = jax.vjp(lambda x, a, b: run(x, a=a, b=b, scale=scale), x, a, b)
            return y, pull_back(y)

        (inputs, outputs), count = self.widths, self.adapters
        weights = [(count, inputs, self.rank), (count, self.rank, outputs), (count,)]
        ids, x = shaped((self.tokens,), "int32"), shaped((self.tokens, inputs), self.dtype)
        w = shaped(self.widths, self.dtype)
        lowered_for(target, both, w, ids, x, *(shaped(x, "float32") for x in weights))


@dataclasses.dataclass(frozen=True)
class InPool:
    """A packed prefill, and then a step."""

    op: Recurrence
    sizes: dict
    names: tuple
    checks_bounds: bool = False
    dtype = "bfloat16"

    def kernels(self, target):
        return self.names

    def lower(self, target):
        def both(arrays, ids, slots):
            y, pool = self.op.using("triton")(**arrays, segment_ids=ids, state_indices=slots)
            now = at_first_step(arrays | {"initial_state": pool})
            return y, self.op.step_using("triton")(**now, state_indices=slots[:1])

        arrays = self.op.inputs(1, 300, **self.sizes, dtype=self.dtype)
        lowered_for(target, both, arrays, shaped((1, 300), "int32"), shaped((5,), "int32"))


_MAMBA_2 = (
    SSD,
    {"heads": 8, "head_size": 64, "state": 128},
    ("scan_running_sums", "ssd_scan_chunks", "scan_step"),
)
CASES = {
    "decode": Attention(),
    "decode-options": Attention(queries=16, options=SCORES | DENSE_ONLY),
    "decode-256-float32": Attention(queries=16, head=256, dtype="float32"),
    "paged": Attention(16),
    "paged-options": Attention(256, queries=4, head=64, options=SCORES),
    "paged-prefill": Attention(64, queries=32),
    "paged-256": Attention(64, queries=32, head=256),
    "paged-256-float32": Attention(16, queries=32, head=256, dtype="float32"),
    "paged-ragged": Attention(48, queries=3, head=20, key_heads=32, dtype="float16"),
    "paged-checks_bounds": Attention(16, checks_bounds=True),
    "ragged": Attention(16, queries=40, is_ragged=True),
    "ragged-options": Attention(48, 40, 64, options=SCORES | TREE, is_ragged=True),
    "ragged-512": Attention(8, 40, 512, is_ragged=True),
    "ragged-checks_bounds": Attention(16, 40, is_ragged=True, checks_bounds=True),
    "fp8": Attention(16, queries=40, pool=FP8, is_ragged=True),
    "fp8-256": Attention(64, 40, 256, dtype="float16", pool=FP8, is_ragged=True),
    "fp8-float32": Attention(16, dtype="float32", pool=FP8),
    "mla": Attention(64, head=576, key_heads=1, options=LATENT),
    "mla-options": Attention(16, 4, 576, 1, options=LATENT | SCORES | TREE),
    "mla-fp8": Attention(64, head=576, key_heads=1, options=LATENT, pool=FP8),
    "mla-float32": Attention(64, head=576, key_heads=1, dtype="float32", options=LATENT),
    "multi": Adapters(),
    "multi-rank-256": Adapters(8192, rank=256, adds_base=True),
    "multi-float32": Adapters(8192, rank=32, dtype="float32"),
    "multi-ragged": Adapters(67, 1024, 1, (100, 130), "float16"),
    "multi-checks_bounds": Adapters(checks_bounds=True),
    "few": Adapters(64, widths=(2048, 2048)),
    "few-rank-256": Adapters(16, rank=256, widths=(4096, 1024)),
    "few-float32": Adapters(4, rank=32, dtype="float32"),
    "few-ragged": Adapters(3, 1024, 1, (100, 130), "float16"),
    "few-checks_bounds": Adapters(16, checks_bounds=True),
    "pool-ssd": InPool(*_MAMBA_2),
    "pool-ssd-checks_bounds": InPool(*_MAMBA_2, checks_bounds=True),
    "pool-scan": InPool(
        SELECTIVE, {"channels": 512, "state": 16}, ("selective_scan_forward", "scan_step")
    ),
    "pool-conv": InPool(CONV, {"channels": 512}, ("causal_conv1d_forward", "causal_conv1d_step")),
}


@for_each_target_and_case(
    CASES, ["decode", "paged", "ragged", "fp8", "mla", "multi", "few", "pool-ssd"]
)
def test_each_option_compiles_and_fits(target, case, kernels_planned):
    with override_settings(checks_bounds=case.checks_bounds):
        case.lower(target)
    assert tuple(launch.call.name for launch in kernels_planned) == case.kernels(target)
    for launch in kernels_planned:
        assert_plan_fits_binary(launch.call, launch.plan)
        assert not has_float_atomics(launch) or launch.call.name == "gemm_sm90"  # It adds once.
        code = machine_code(launch)
        if case.dtype != "float32" and not launch.call.name.endswith(
            ("plan", "combine", "tokens", "reduce", "forward", "step", "sums")
        ):
            assert re.search("mma|mfma", code)
        assert_no_known_fault(launch)
