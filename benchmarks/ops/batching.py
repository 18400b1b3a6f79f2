"""The calls of a continuous-batching server, beside FlashAttention-3 and our own nearest way."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_fused
from harness.case import Arrays, normal
from harness.measure import checked_error, copy_bytes_per_microsecond
from harness.passes import compiled, compiled_reference, forward, widened
from harness.suite import Row, Suite, compiled_first, table
from harness.torch_peers import TorchResults, flash_attention_3
from jax_fused._tune.timing import device_milliseconds
from ops.serving_cases import ragged_lengths

HEADER = """\
| Case | Queries, keys, N / K x H, page | Ours, µs | Of a copy | Others, µs (our speed-up) |
|---|---|--:|--:|---|"""
_FP8 = "float8_e4m3fn"
_FA3_FP8_ERROR = 0.1  # It rounds the query and p to fp8 too.


@dataclasses.dataclass(frozen=True)
class Batch:
    prefills: int
    queries: int  # Of each prefill.
    decodes: int
    keys: int
    heads: tuple[int, int, int] = (32, 8, 128)
    page_size: int = 16
    dtype: str = "bfloat16"
    value_size: int | None = None
    is_ragged: bool = False

    def make_inputs(self) -> Arrays:
        batch, (heads, *of_key) = self.prefills + self.decodes, self.heads
        pages = batch * self.keys // self.page_size
        names = ["key_pages"] + ["value_pages"] * (not self.value_size)
        lengths = ragged_lengths(batch, self.keys) if self.is_ragged else np.full(batch, self.keys)
        return {
            "query": normal(0, self.prefills * self.queries + self.decodes, heads, of_key[1]),
            "page_table": jax.random.permutation(jax.random.key(3), pages).reshape(batch, -1),
            "lengths": jnp.asarray(lengths, jnp.int32),
            "query_lengths": jnp.array([self.queries] * self.prefills + [1] * self.decodes),
        } | {
            name: normal(seed, pages, self.page_size, *of_key, dtype=self.dtype)
            for seed, name in enumerate(names, 1)
        }

    def ragged(self, value_pages: Any = None, **arrays: jax.Array) -> jax.Array:
        attend = jax_fused.ragged_paged_attention
        return attend(**arrays, value_pages=value_pages, value_size=self.value_size)

    def apart(self, attend: Callable = jax_fused.paged_attention, **arrays: jax.Array) -> list:
        """One call for the prefills, and one for the decodes."""
        pools = {name: arrays.get(name) for name in ("key_pages", "value_pages")}
        queries = jnp.split(arrays["query"], [self.prefills * self.queries])
        tables, lengths = (jnp.split(arrays[x], [self.prefills]) for x in ("page_table", "lengths"))
        return [
            attend(
                query.reshape(len(table), -1, *query.shape[1:]),
                **pools,
                page_table=table,
                lengths=own,
                value_size=self.value_size,
            )
            for query, table, own in zip(queries, tables, lengths, strict=True)
            if len(table)
        ]

    def reference(self, **arrays: jax.Array) -> list:
        def one_by_one(query: Any, page_table: Any, lengths: Any, **others: Any) -> jax.Array:
            attend = functools.partial(jax_fused.paged_attention, **others, implementation="xla")
            rows = {"query": query, "page_table": page_table, "lengths": lengths}
            return jax.lax.map(lambda x: attend(**x)[0], {k: x[:, None] for k, x in rows.items()})

        return self.apart(one_by_one, **arrays)

    def gathered(self, **arrays: jax.Array) -> list:
        def attend(
            query: Any, page_table: Any, lengths: Any, value_size: None, **pools: Any
        ) -> Any:
            cache = (jax.lax.collapse(x[page_table], 1, 3) for x in pools.values())
            options = {"query_offset": self.keys - self.queries, "key_value_seq_lengths": lengths}
            return jax_fused.dot_product_attention(query, *cache, is_causal=True, **options)

        return self.apart(attend, **arrays)

    def ways(self) -> dict[str, Callable]:
        if self.prefills and self.decodes:
            return {"ours": self.ragged, "two calls": self.apart}
        gathers = self.prefills and self.dtype != _FP8
        others = {"gather and dense": self.gathered} if gathers else {}
        return {"ours": self.apart, "as a ragged batch": self.ragged} | others


def _fa3(batch: Batch, arrays: Arrays) -> Callable | None:
    """Its build reads no pages, so it gets a dense cache, and a call for each kind of sequence."""
    if (found := flash_attention_3()) is None:
        return None
    torch, interface = found

    def tensor(x: jax.Array) -> Any:
        if x.dtype != _FP8:
            return torch.from_dlpack(x)
        return torch.from_dlpack(x.view("uint8")).view(torch.float8_e4m3fn)

    def prepared(query: Any, page_table: Any, lengths: Any, value_size: Any, **pools: Any) -> Any:
        keys, values = (
            x if x is None else jax.lax.collapse(x[page_table], 1, 3) for x in pools.values()
        )
        given = {"q": query.astype(batch.dtype), "k_cache": keys, "v_cache": values}
        if value_size:
            given = {"q": query[..., value_size:], "qv": query[..., :value_size]}
            given |= {"k_cache": keys[..., value_size:], "v_cache": keys[..., :value_size]}
        given["cache_seqlens"] = lengths
        return {name: tensor(x) for name, x in jax.block_until_ready(given).items()}

    calls, scale = batch.apart(prepared, **arrays), batch.heads[2] ** -0.5
    attend = functools.partial(interface.flash_attn_with_kvcache, causal=True, softmax_scale=scale)
    return lambda _: TorchResults([attend(**x) for x in calls], torch.cuda.synchronize)


def _rows(outs: Any) -> jax.Array:
    return jnp.concatenate([x.reshape(-1, *x.shape[-2:]) for x in jax.tree.leaves(outs)])


def prepare(job: tuple[str, Batch]) -> Iterator[Row]:
    name, batch = job
    types = jax.eval_shape(batch.make_inputs)
    programs = {way: compiled(forward, function, types) for way, function in batch.ways().items()}
    return _measure(name, batch, programs, compiled_reference(batch, forward, types))


def _measure(name: str, batch: Batch, programs: dict, reference: Callable) -> Iterator[Row]:
    arrays = batch.make_inputs()
    expected = _rows(reference(widened(arrays)))
    for way, program in programs.items():
        checked_error(f"{name}, {way}", _rows(program(arrays)), expected)
    if fa3 := _fa3(batch, arrays):
        out = _rows(list(map(jnp.from_dlpack, jax.block_until_ready(fa3(arrays)).tensors)))
        limit = {"limit": _FA3_FP8_ERROR} if batch.dtype == _FP8 else {}
        checked_error(f"{name}, FA3", out, expected, **limit)
        programs["FA3"] = fa3
    us = {way: 1e3 * ms for way, ms in device_milliseconds(programs, (arrays,), 5).items()}
    of_key = sum(x[0, 0].nbytes for name, x in arrays.items() if name.endswith("_pages"))
    floor = int(arrays["lengths"].sum()) * of_key / copy_bytes_per_microsecond()
    counts = [(batch.prefills, batch.queries), (batch.decodes, 1)]
    queries = " + ".join(f"{count} x {each}" for count, each in counts if count)
    shape = "{}, {}, {} / {} x {}, {}".format(queries, batch.keys, *batch.heads, batch.page_size)
    yield {"case": name, "shape": shape, "us": us, "floor": None if batch.prefills else floor}


def cells(row: Row) -> list[Any]:
    others = dict(row["us"])
    ours = others.pop("ours")
    return [
        row["case"],
        row["shape"],
        f"{ours:.0f}",
        f"{row['floor'] / ours:.0%}" if row["floor"] else "",
        ", ".join(f"{way} {us:.0f} ({us / ours:.2f}x)" for way, us in others.items()),
    ]


def _jobs(small: bool) -> dict[str, tuple[str, Batch]]:
    queries, many, keys = (8, 3, 64) if small else (2048, 64, 8192)
    prefill, decode = Batch(4, queries, 0, keys), Batch(0, 0, many, keys)
    heads = (4 if small else 128, 1, 576)
    mla = dataclasses.replace(decode, heads=heads, page_size=64, value_size=512)
    batches = {
        "prefill": prefill,
        "prefill, fp8": dataclasses.replace(prefill, dtype=_FP8),
        "a prefill among decodes": Batch(1, queries, many - 1, keys),
        "decode": decode,
        "decode, ragged lengths": dataclasses.replace(decode, is_ragged=True),
        "decode, fp8": dataclasses.replace(decode, dtype=_FP8),
        "MLA decode": mla,
        "MLA decode, ragged lengths": dataclasses.replace(mla, is_ragged=True),
    }
    return {name: (name, batch) for name, batch in batches.items()}


SUITE = Suite("batching", _jobs, compiled_first(prepare), table(HEADER, cells))
