"""What the self-check runs: each op on ragged shapes, in each way that takes other kernels."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_fused

# The relative error, in the L2 norm, that each output and gradient may have.
LIMITS = {"bfloat16": 2e-2, "float16": 3e-3, "float32": 2e-5}
_GROUPED = 96  # The inputs of a 4-bit base: whole groups, in several steps.
_Variant = tuple[str | None, Callable, dict, dict]  # Its name, op, options and arrays.


@dataclasses.dataclass
class Case:
    op: str
    variant: str | None
    dtype: str
    implementation: str
    function: Callable
    arrays: dict[str, np.ndarray]
    kernels: list[str] = dataclasses.field(default_factory=list)  # Known once it is lowered.

    @property
    def has_inference_kernels(self) -> bool:
        """Whether a call without gradients runs others altogether."""
        return self.op.endswith("paged_attention")


def cases(implementation: str, is_all: bool) -> Iterator[Case]:
    """Each op once, or every variant. The interpreter is too slow for many tiles or dtypes."""
    is_full = implementation == "triton"
    length, width = (200, 136) if is_full else (19, 8)
    generator = np.random.default_rng(0)

    def normal(*shape: int, scale: float = 1) -> np.ndarray:
        return generator.standard_normal(shape) * scale

    attention = {"query": normal(2, length, 4, 64), "key": normal(2, length, 2, 64)}
    attention["value"] = normal(2, length, 2, 64)
    lora = {"x": normal(length, width), "w": normal(width, 264, scale=0.1), "bias": normal(264)}
    lora |= {"a": normal(width, 16, scale=0.1), "b": normal(16, 264, scale=0.2)}
    steps = 801 if is_full else length  # Enough for the scans to split time.
    scan = {name: normal(2, steps, width) for name in ("x", "dt", "z")}
    scan |= {"A": -np.exp(normal(width, 16)), "D": normal(width), "dt_bias": normal(width) - 3}
    scan |= {name: normal(2, steps, 16) for name in ("B", "C")}
    ssd = scan | {name: normal(2, steps, 2, width) for name in ("x", "z")}
    ssd |= {"dt": normal(2, steps, 2), "A": -np.exp(normal(2))}
    ssd |= {"D": normal(2), "dt_bias": normal(2) - 3}
    conv = {"x": scan["x"], "weight": normal(4, width), "bias": normal(width)}
    size = 128 if is_full else 4
    delta = {name: normal(2, steps, 1, size) for name in ("query", "key")}
    delta |= {"value": normal(2, steps, 2, size), "beta": np.full((2, steps, 2), 0.5)}
    kda = delta | {"g": -np.exp(normal(2, steps, 2, size) - 3)}
    delta["g"] = kda["g"][..., 0]

    def first_step(arrays: dict[str, np.ndarray], *state: int) -> dict[str, np.ndarray]:
        timeless = {name: x[:, 0] if x.ndim > 2 else x for name, x in arrays.items()}
        return timeless | {"state": normal(2, *state)}

    softplus, silu = {"dt_softplus": True}, {"activation": "silu"}
    normalized = {"normalize_qk": True}
    ids = np.zeros((2, steps), np.int32)
    ids[1, steps // 2 :], ids[1, -3:] = 1, -1
    packed = {"segment_ids": ids, "return_final_state": True}
    ops: list[tuple[Callable, dict, dict]] = [
        (jax_fused.dot_product_attention, {"is_causal": True}, attention),
        (jax_fused.lora_matmul, {"scale": 0.5}, lora),
        (jax_fused.selective_scan, softplus | packed, scan),
        (jax_fused.ssd_scan, softplus | packed, ssd),
        (jax_fused.causal_conv1d, silu | packed, conv),
        (jax_fused.gated_delta_rule, normalized | packed, delta),
        (jax_fused.selective_scan_step, softplus, first_step(scan, width, 16)),
        (jax_fused.ssd_step, softplus, first_step(ssd, 2, width, 16)),
        (jax_fused.causal_conv1d_step, silu, first_step(conv, 3, width)),
        (jax_fused.gated_delta_step, normalized, first_step(delta, 2, size, size)),
    ]
    variants = [(None, *op) for op in ops] + _adapter_variants(lora, normal(264))
    variants += [("KDA", jax_fused.gated_delta_rule, normalized | packed, kda)]
    variants += _attention_variants(attention, normal)
    variants += _serving_variants(lora, normal) + _expert_variants(lora["x"], normal)
    dtypes = list(LIMITS) if is_full else ["float32"]
    for dtype in dtypes if is_all else dtypes[:1]:
        for variant, op, options, arrays in (x for x in variants if is_all or x[0] is None):
            rounded = {name: x.astype(jnp.dtype(dtype)) for name, x in arrays.items()}
            function = functools.partial(op, **options)
            yield Case(op.__name__, variant, dtype, implementation, function, rounded)


def _attention_variants(attention: dict[str, np.ndarray], normal: Callable) -> list[_Variant]:
    def with_mods(table: jax.Array, **arguments: Any) -> jax.Array:
        return attend(
            **arguments,
            score_mod=lambda score, b, h, q, k: score + table[h, (q - k) % 9],
            mask_mod=lambda b, h, q, k: k // 70 <= q // 70,
        )

    def with_head_sizes(*sizes: int) -> dict[str, np.ndarray]:
        pairs = zip(attention.items(), (sizes[0], *sizes), strict=True)
        return {name: normal(*x.shape[:3], size) for (name, x), size in pairs}

    attend, length = jax_fused.dot_product_attention, attention["key"].shape[1]
    with_mods.__name__, causal = attend.__name__, {"is_causal": True}
    return [
        ("head sizes 192 and 128", attend, causal, with_head_sizes(192, 128)),
        ("head size 512", attend, causal, with_head_sizes(512, 512)),
        ("a dense mask", attend, {"mask": np.tri(length, dtype=bool)}, attention),
        ("score_mod and mask_mod", with_mods, {}, attention | {"table": normal(4, 9)}),
    ]


def _adapter_variants(lora: dict[str, np.ndarray], magnitude: np.ndarray) -> list[_Variant]:
    trained = {name: x for name, x in lora.items() if name != "w"}
    many, few = (trained | {"x": np.resize(lora["x"], (n, len(lora["w"])))} for n in (200, 5))
    with jax.default_device(jax.local_devices(backend="cpu")[0]):  # The GPU is under test.
        key, w = jax.random.key(0), lora["w"].astype(np.float32)
        int8, fp8 = (jax_fused.quantize(w, dtype=x) for x in ("int8", "float8_e4m3fn"))
        nf4, int4 = (
            jax_fused.quantize(np.resize(w, (_GROUPED, 264)), x, 16) for x in ("nf4", "int4")
        )
    grouped = few | {
        name: np.resize(few[name], x) for name, x in [("x", (5, _GROUPED)), ("a", (_GROUPED, 16))]
    }
    labels = {"labels": np.arange(len(lora["x"])) * 37 % 300 - 36}
    dropping = {"activation": "gelu", "dropout_rate": 0.25, "dropout_key": key}
    return [
        (None, jax_fused.dora_matmul, {}, lora | {"magnitude": magnitude}),
        ("GELU and dropout", jax_fused.lora_matmul, dropping, lora),
        ("an fp8 base", jax_fused.lora_matmul, {"w": fp8}, many),
        ("an int8 base and few tokens", jax_fused.lora_matmul, {"w": int8}, few),
        ("an NF4 base and few tokens", jax_fused.lora_matmul, {"w": nf4}, grouped),
        ("an int4 base and few tokens", jax_fused.lora_matmul, {"w": int4}, grouped),
        (None, jax_fused.linear_cross_entropy, labels, lora),
    ]


def _serving_variants(lora: dict[str, np.ndarray], normal: Callable) -> list[_Variant]:
    query, lengths = normal(2, 3, 4, 64), [520, 21]  # The longer one takes two KV splits.
    cache = {name: normal(2, 528, 2, 64) for name in ("key", "value")}
    pools = {f"{name}_pages": x.reshape(66, 16, 2, 64) for name, x in cache.items()}
    cached = {"key_value_seq_lengths": lengths}
    paged = {"page_table": np.arange(66)[::-1].reshape(33, 2).T, "lengths": lengths}
    ragged = paged | {"lengths": [520, 45], "query_lengths": [1, 37]}
    rows, latent = {"query": normal(40, 4, 64)}, {"value_pages": None, "value_size": 128}
    in_fp8 = {name: x.astype(jnp.float8_e4m3fn) for name, x in pools.items()}
    mla = {"query": normal(40, 4, 160), "key_pages": normal(66, 16, 1, 160)}
    stacked = {name: normal(3, *lora[name].shape, scale=0.1) for name in "ab"}
    many, few = ({"x": np.resize(lora["x"], (n, len(lora["w"])))} | stacked for n in (70, 3))
    mixed = {"adapter_ids": np.arange(70) % 4, "scale": [0.5, 1, 2]}
    return [
        ("few queries", jax_fused.dot_product_attention, cached, {"query": query} | cache),
        (None, jax_fused.paged_attention, paged, {"query": query} | pools),
        (None, jax_fused.ragged_paged_attention, ragged, rows | pools),
        ("an fp8 cache", jax_fused.ragged_paged_attention, ragged | in_fp8, rows),
        ("MLA", jax_fused.ragged_paged_attention, ragged | latent, mla),
        (None, jax_fused.multi_lora_matmul, mixed, lora | many),
        ("few tokens", jax_fused.multi_lora_matmul, {"adapter_ids": [2, 3, 0]}, lora | few),
    ]


def _expert_variants(x: np.ndarray, normal: Callable) -> list[_Variant]:
    tokens, width = x.shape
    weights = {"w": (width, 264), "a": (width, 16), "b": (16, 264), "bias": (264,)}
    stacked = {name: normal(3, *shape, scale=0.1) for name, shape in weights.items()}
    layer = {
        "gate_up": normal(3, width, 2 * width, scale=0.1),
        "down": normal(3, width, width, scale=0.1),
    }

    def routed(count: int) -> tuple[dict, dict]:
        ids = np.arange(2 * count).reshape(count, 2) % 5 - 1
        return {"expert_ids": ids}, layer | {"x": x[:count], "expert_weights": normal(count, 2)}

    sizes = {"group_sizes": [tokens * 3 // 4, 0, tokens // 5]}
    return [
        (None, jax_fused.grouped_matmul, sizes, {"x": x} | stacked),
        (None, jax_fused.moe_mlp, *routed(tokens)),
        ("few tokens", jax_fused.moe_mlp, *routed(3)),
    ]
