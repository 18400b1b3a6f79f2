"""Decoding, pages and a LoRA per token, compiled for GPUs."""

import dataclasses
import functools
import re

import jax
import numpy as np

import jax_fused
from jax_fused._runtime.settings import override_settings
from miscompiles import assert_no_known_fault
from planned import (
    assert_plan_fits_binary,
    for_each_target_and_case,
    has_float_atomics,
    machine_code,
)
from programs import lowered_for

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
    kernels = ("attention_decode", "attention_combine")

    def lower(self, target):
        query = shaped((2, self.queries, 32, self.head), self.dtype)
        cache = shaped((2, self.page_size or 4096, self.key_heads, self.head), self.dtype)
        options = self.options | {"implementation": "triton"}

        def attend(query, key, value, lengths):
            if self.page_size is None:
                return jax_fused.dot_product_attention(
                    query, key, value, key_value_seq_lengths=lengths, **options
                )
            table = np.zeros((2, 4096 // self.page_size), np.int32)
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

    @property
    def kernels(self):
        each_pass = ("split_k", "reduce") if self.tokens <= 64 else ("route", "shrink", "expand")
        steps = [*each_pass, *each_pass[-2:], "route", "gradient", "gradient"]  # Both route alike.
        return tuple("route_tokens" if x == "route" else f"multi_lora_{x}" for x in steps)

    def lower(self, target):
        def both(w, ids, x, a, b, scale):
            """By default, the base of many tokens is XLA's."""
            run = functools.partial(jax_fused.multi_lora_matmul, w=w, adapter_ids=ids)
            y, pull_back = jax.vjp(lambda x, a, b: run(x, a=a, b=b, scale=scale), x, a, b)
            return y, pull_back(y)

        (inputs, outputs), count = self.widths, self.adapters
        weights = [(count, inputs, self.rank), (count, self.rank, outputs), (count,)]
        ids, x = shaped((self.tokens,), "int32"), shaped((self.tokens, inputs), self.dtype)
        w = shaped(self.widths, self.dtype)
        lowered_for(target, both, w, ids, x, *(shaped(x, "float32") for x in weights))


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
    "multi": Adapters(),
    "multi-rank-256": Adapters(8192, rank=256),
    "multi-float32": Adapters(8192, rank=32, dtype="float32"),
    "multi-ragged": Adapters(67, 1024, 1, (100, 130), "float16"),
    "multi-checks_bounds": Adapters(checks_bounds=True),
    "few": Adapters(64, widths=(2048, 2048)),
    "few-rank-256": Adapters(16, rank=256, widths=(4096, 1024)),
    "few-float32": Adapters(4, rank=32, dtype="float32"),
    "few-ragged": Adapters(3, 1024, 1, (100, 130), "float16"),
    "few-checks_bounds": Adapters(16, checks_bounds=True),
}


@for_each_target_and_case(CASES, ["decode", "paged", "paged-prefill", "multi", "few"])
def test_each_option_compiles_and_fits(target, case, kernels_planned):
    with override_settings(checks_bounds=case.checks_bounds):
        case.lower(target)
    assert tuple(launch.call.name for launch in kernels_planned) == case.kernels
    for launch in kernels_planned:
        assert_plan_fits_binary(launch.call, launch.plan)
        assert not has_float_atomics(launch)
        code = machine_code(launch)
        if case.dtype != "float32" and not launch.call.name.endswith(
            ("combine", "tokens", "reduce")
        ):
            assert re.search("mma|mfma", code)
        assert_no_known_fault(launch)
