"""Attention with wide heads, masks and mods, beside FlashAttention-3 and the nearest other way."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

import jax_fused
from harness.case import Arrays, normal
from harness.measure import checked_error
from harness.passes import both, compiled, compiled_reference, forward, widened
from harness.suite import Row, Suite, compiled_first, table
from harness.torch_peers import TorchResults, flash_attention_3
from jax_fused._tune.timing import median_milliseconds

HEADER = """\
| Case | B, T, N / K, H / V | Pass | Ours, ms | Scratch, MiB | Others, ms (our speed-up) |
|---|---|---|--:|--:|---|"""
_CAP = 50.0
_attend = jax_fused.dot_product_attention
_causal = functools.partial(_attend, is_causal=True)


@dataclasses.dataclass(frozen=True)
class Variant:
    sizes: tuple[int, ...]  # Batch, length, heads, kv heads, and the two head sizes.
    ours: Callable[..., jax.Array]
    peers: dict[str, Callable]  # They compute the same.
    in_fa3: dict[str, Any] | None = None  # The options with which FlashAttention-3 does.
    has_baseline: bool = False  # Whether plain causal attention is timed too.
    others: Callable[[int, int], Arrays] = lambda length, heads: {}
    trained: tuple[str, ...] = ("query", "key", "value")
    training_peers: dict[str, Callable] | None = None  # If they differ.

    def make_inputs(self) -> Arrays:
        batch, length, heads, key_heads, head_size, value_size = self.sizes
        return {
            "query": normal(0, batch, length, heads, head_size),
            "key": normal(1, batch, length, key_heads, head_size),
            "value": normal(2, batch, length, key_heads, value_size),
        } | self.others(length, heads)

    def reference(self, query: Any, key: Any, value: Any, **others: Any) -> jax.Array:
        """One sequence's scores at a time."""

        def one(x: Arrays) -> jax.Array:
            return self.ours(**x, **others, implementation="xla")

        return jax.lax.map(jax.checkpoint(one), {"query": query, "key": key, "value": value})


def _prefix_lm(prefix: jax.Array, **arguments: Any) -> jax.Array:
    return _attend(**arguments, mask_mod=lambda b, h, q, k: (k <= q) | (k < prefix))


def _relative_bias(table: jax.Array, **arguments: Any) -> jax.Array:
    def score_mod(score: jax.Array, b: Any, h: Any, q: Any, k: Any) -> jax.Array:
        return score + table[h, jnp.clip(q - k, 0, table.shape[1] - 1)]

    return _causal(**arguments, score_mod=score_mod)


def _padded(attend: Callable, **arrays: jax.Array) -> jax.Array:
    """cuDNN trains only on even lengths."""
    batch, length = arrays["query"].shape[:2]
    longer = {name: jnp.pad(x, [(0, 0), (0, 1), (0, 0), (0, 0)]) for name, x in arrays.items()}
    return attend(**longer, key_value_seq_lengths=jnp.full(batch, length))[:, :length]


def _variants(small: bool) -> dict[str, Variant]:
    def sizes(*full: int) -> tuple[int, ...]:
        return (1, 64, 2, 1, 16, 16) if small else full

    def in_jax(implementation: str, is_causal: bool = True) -> dict[str, Callable]:
        own = "xla" if small else implementation
        peer = functools.partial(jax.nn.dot_product_attention, is_causal=is_causal)
        return {{"cudnn": "cuDNN", "xla": "XLA"}[own]: functools.partial(peer, implementation=own)}

    llama, causal = sizes(4, 4096, 32, 8, 128, 128), {"causal": True}
    full = in_jax("cudnn", is_causal=False)
    padded = {f"{name}, padded": functools.partial(_padded, x) for name, x in full.items()}
    on_llama = functools.partial(Variant, llama, peers={}, has_baseline=True)
    with_table = functools.partial(
        on_llama, _relative_bias, others=lambda _, n: {"table": normal(3, n, 128, dtype="float32")}
    )
    return {
        "head size 128": Variant(llama, _causal, in_jax("cudnn"), causal),
        "head size 128, full": Variant(sizes(2, 8192, 16, 16, 128, 128), _attend, full, {}),
        "head size 256": Variant(sizes(2, 4096, 16, 8, 256, 256), _causal, in_jax("cudnn"), causal),
        "MLA": Variant(sizes(2, 4096, 32, 32, 192, 128), _causal, {}, causal),
        "head size 512": Variant(sizes(2, 4096, 8, 2, 512, 512), _causal, in_jax("xla")),
        "ViT, full": Variant(
            sizes(256, 197, 12, 12, 64, 64), _attend, full, {}, training_peers=padded
        ),
        "causality as a dense mask": on_llama(
            _attend, others=lambda length, _: {"mask": jnp.tri(length, dtype=bool)}
        ),
        "a dense bias": on_llama(
            _causal, others=lambda length, _: {"bias": normal(3, length, length)}
        ),
        "prefix-LM by mask_mod": on_llama(
            _prefix_lm, others=lambda length, _: {"prefix": jnp.int32(length // 4)}
        ),
        "a tanh by score_mod": Variant(
            llama,
            functools.partial(_causal, score_mod=lambda s, *_: _CAP * jnp.tanh(s / _CAP)),
            {"logits_soft_cap": functools.partial(_causal, logits_soft_cap=_CAP)},
            causal | {"softcap": _CAP},
        ),
        "a relative bias by score_mod": with_table(),
        "a relative bias by score_mod, trained": with_table(
            trained=("query", "key", "value", "table")
        ),
    }


def _fa3(variant: Variant, arrays: Arrays) -> Callable | None:
    if variant.in_fa3 is None or (found := flash_attention_3()) is None:
        return None
    torch, attend = found[0], found[1].flash_attn_func
    tensors = [torch.from_dlpack(arrays[name]) for name in ("query", "key", "value")]
    return lambda: TorchResults(attend(*tensors, **variant.in_fa3), torch.cuda.synchronize)


def _baseline(query: jax.Array, key: jax.Array, value: jax.Array, **_: Any) -> jax.Array:
    return _causal(query, key, value)


def prepare(job: tuple[str, Variant]) -> Iterator[Row]:
    name, variant = job
    arrays = variant.make_inputs()
    d_out = normal(99, *arrays["query"].shape[:3], variant.sizes[-1])
    passes = [
        _prepare_pass(name, variant, forward, arrays),
        _prepare_pass(name, variant, functools.partial(both, variant.trained), arrays, d_out),
    ]
    return (measure() for measure in passes)


def _prepare_pass(name: str, variant: Variant, run: Callable, *inputs: Any) -> Callable[[], Row]:
    peers = variant.peers if run is forward else variant.training_peers or variant.peers
    checked = {"ours": variant.ours, **peers}
    ways = checked | ({"is_causal": _baseline} if variant.has_baseline else {})
    programs = {way: compiled(run, function, *inputs) for way, function in ways.items()}
    reference = compiled_reference(variant, run, *inputs)

    def measure() -> Row:
        expected = reference(*widened(inputs))
        calls = {way: functools.partial(program, *inputs) for way, program in programs.items()}
        for way in checked:
            checked_error(f"{name}, {way}", calls[way](), expected)
        if run is forward and (fa3 := _fa3(variant, *inputs)):
            out = jax.block_until_ready(fa3()).tensors
            checked_error(f"{name}, FA3", jnp.from_dlpack(out), expected)
            calls["FA3"] = fa3
        return {
            "case": name,
            "shape": "{}, {}, {} / {}, {} / {}".format(*variant.sizes),
            "pass": "forward" if run is forward else "both",
            "scratch_mib": programs["ours"].memory_analysis().temp_size_in_bytes / 2**20,
            "ms": median_milliseconds(calls),
        }

    return measure


def cells(row: Row) -> list[Any]:
    others = dict(row["ms"])
    ours = others.pop("ours")
    return [
        *(row[column] for column in ("case", "shape", "pass")),
        f"{ours:.3f}",
        f"{row['scratch_mib']:.0f}",
        ", ".join(f"{way} {ms:.3f} ({ms / ours:.2f}x)" for way, ms in others.items()),
    ]


def _jobs(small: bool) -> dict[str, tuple[str, Variant]]:
    return {name: (name, variant) for name, variant in _variants(small).items()}


SUITE = Suite("attention-variants", _jobs, compiled_first(prepare), table(HEADER, cells))
