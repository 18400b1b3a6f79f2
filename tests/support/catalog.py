"""Every op with small inputs. An entry in EVERY_OP puts an op through the shared tests.

The tests of `_op` itself cross every transformation and mesh with the two TOYS.
"""

import dataclasses
import functools
from collections.abc import Callable

import jax
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import accuracy
import jax_fused
import oracles
import toy_ops
from jax_fused._ops.attention.configs_split_kv import DECODE
from mod_recipes import closing_over


@dataclasses.dataclass(frozen=True, eq=False)
class Layout:
    """A way to run on a mesh with a "data" and a "model" axis."""

    name: str
    split: dict  # The mesh axis of each dimension that the kernel sees a part of.
    # How many arrays each kind of collective moves, without and with the backward pass. The second
    # leaves out the gathers of the first, which XLA may or may not repeat.
    forward: dict
    both: dict
    # Specs that differ from `split`. The counts are then those under Explicit axes.
    stored: dict = dataclasses.field(default_factory=dict)
    mesh: tuple = (2, 2)


@dataclasses.dataclass(frozen=True, eq=False)
class Entry:
    name: str
    public: Callable
    definition: Callable
    options: dict
    inputs: Callable  # dtype -> arrays. The first has the batch, of 4, in front.
    dimensions: dict  # A letter for each dimension of each input. The batch is "b".
    outputs: object  # The same for the outputs.
    layouts: list
    forward_launches: int = 1
    backward_launches: int = 1  # Of the portable kernels.
    folded_launches: int = 0  # Forward, if it takes more for the many rows that a vmap can make.
    widening_launches: int = 0  # Forward, those that only float32 needs.
    merged_launches: int = 0  # Those that repeat another, and that XLA drops.
    training_launches: int = 0  # Forward, those that it takes besides if there are gradients.
    fixed: str = ""  # Dimensions that cannot be symbolic.
    variant: str = ""  # Tells entries of one op apart.

    @property
    def label(self):
        return "-".join(filter(None, [self.name, self.variant]))

    @property
    def function(self):
        return functools.partial(self.public, **self.options)

    @property
    def oracle(self):
        return functools.partial(self.definition, **self.options)

    @property
    def square_layout(self):
        """The first on a 2 x 2 mesh, which uses both axes."""
        return next(layout for layout in self.layouts if layout.mesh == (2, 2))

    def launches(self, on_hopper):
        is_fused = on_hopper and self.name == "attention"
        return (
            self.forward_launches
            + self.training_launches
            + (1 if is_fused else self.backward_launches)
        )

    def using(self, implementation):
        return functools.partial(self.function, implementation=implementation)


def sums(count, gathers=0):
    return {kind: n for kind, n in {"all-reduce": count, "all-gather": gathers}.items() if n}


BATCH = {"b": "data"}
_HEADS = {"n": "model", "k": "model"}
_SHARED_KEYS = {"key": P("data"), "value": P("data")}
_FSDP = {"w": P("data", "model"), "a": P("data"), "b": P(None, ("model", "data"))}

ATTENTION = Entry(
    "attention",
    jax_fused.dot_product_attention,
    oracles.attention,
    {"is_causal": True, "return_residual": True},
    functools.partial(accuracy.attention_inputs, 4, 17, 11, 4, 2, 8),
    {"query": "btnh", "key": "bskh", "value": "bskh"},
    ("btnh", "btn"),
    [
        Layout("batch", BATCH, {}, {}, mesh=(4, 1)),
        Layout("heads", BATCH | _HEADS, {}, {}),
        Layout("few-kv-heads", BATCH | _HEADS, {}, sums(2), _SHARED_KEYS, mesh=(2, 4)),
    ],
    backward_launches=2,
)


def _with_integers(function, **bounds):
    """The shared tests want float arrays, so each is rounded and wrapped into its range."""

    @functools.wraps(function)
    def rounding(**arrays):
        for name, (low, high) in bounds.items():
            arrays[name] = (jax.lax.stop_gradient(arrays[name]).round().astype("int32") - low) % (
                high - low
            ) + low
        return function(**arrays)

    return rounding


def _attention_in_two_splits(**arguments):
    with DECODE.override(kv_splits=2, min_blocks_per_split=1):
        return jax_fused.dot_product_attention(**arguments)


def _decoding_inputs(dtype):
    lengths = np.array([80, 70, 3, 20], jax.numpy.dtype(dtype))
    arrays = accuracy.attention_inputs(4, 2, 80, 4, 2, 8, dtype)
    return arrays | {"key_value_seq_lengths": lengths}


def _paged_inputs(dtype):
    table, lengths = [[3, 0, 1], [3, -1, 4], [2, 5, 5], [1, 4, 2]], [12, 10, 5, 9]
    where = {"page_table": table, "lengths": lengths}
    arrays = accuracy.paged_inputs(4, 2, 6, 4, 4, 2, 8, dtype)
    return arrays | {name: np.array(x, jax.numpy.dtype(dtype)) for name, x in where.items()}


_CACHED, _PAGED = {"key_value_seq_lengths": (1, 81)}, {"page_table": (-1, 6), "lengths": (1, 13)}
DECODING = dataclasses.replace(
    ATTENTION,
    public=_with_integers(_attention_in_two_splits, **_CACHED),
    definition=_with_integers(oracles.attention, **_CACHED),
    options={"return_residual": True},
    inputs=_decoding_inputs,
    dimensions=ATTENTION.dimensions | {"key_value_seq_lengths": "b"},
    layouts=ATTENTION.layouts[:2],
    forward_launches=3,
    variant="decoding",
)
_MODS = {
    "score_mod": lambda table: (
        lambda s, b, h, q, k: jax.numpy.tanh(s) + table[(q - k) % 5].astype(s.dtype)
    ),
    "mask_mod": lambda: lambda b, h, q, k: q // 6 >= k // 4,
}
MODS = dataclasses.replace(
    DECODING,
    public=_with_integers(closing_over(jax_fused.dot_product_attention, **_MODS), **_CACHED),
    definition=_with_integers(closing_over(oracles.attention, **_MODS), **_CACHED),
    inputs=lambda dtype: (
        ATTENTION.inputs(dtype)
        | {"key_value_seq_lengths": np.array([12, 7, 3, 9], jax.numpy.dtype(dtype))}
        | {"table": accuracy.normal(5, 5, dtype)}
    ),
    dimensions=DECODING.dimensions | {"table": "x"},
    layouts=[
        Layout("batch", BATCH, {}, sums(1), mesh=(4, 1)),
        Layout("heads", BATCH | _HEADS, {}, sums(1)),
    ],
    forward_launches=3,
    backward_launches=9,
    merged_launches=5,
    fixed="x",
    variant="mods",
)
PAGED = Entry(
    "paged_attention",
    _with_integers(jax_fused.paged_attention, **_PAGED),
    _with_integers(oracles.paged_attention, **_PAGED),
    {"logits_soft_cap": 5.0},
    _paged_inputs,
    {
        "query": "btnh",
        "key_pages": "czkh",
        "value_pages": "czkh",
        "page_table": "bm",
        "lengths": "b",
    },
    "btnh",
    [
        Layout("batch", BATCH, {}, sums(2), mesh=(4, 1)),
        Layout("heads", BATCH | _HEADS, {}, sums(2)),
    ],
    backward_launches=6,  # Missing pages are a mask, and each of two kernels lists its blocks.
    merged_launches=1,
)


def _as_mla_in_fp8(attend):
    def function(key_pages, **others):
        pool = jax.lax.stop_gradient(key_pages * 16).astype("float8_e4m3fn")
        pool = jax.lax.optimization_barrier(pool)  # On a GPU, XLA would drop the oracle's rounding.
        return attend(key_pages=pool, value_pages=None, value_size=6, **others)

    return function


def _fp8_inputs(dtype):
    arrays = _paged_inputs(dtype) | {"key_scale": np.array([0.0625, 0.05], jax.numpy.dtype(dtype))}
    del arrays["value_pages"]
    return arrays


MLA_IN_FP8 = dataclasses.replace(
    PAGED,
    public=_as_mla_in_fp8(PAGED.public),
    definition=_as_mla_in_fp8(PAGED.definition),
    inputs=_fp8_inputs,
    dimensions={k: x for k, x in PAGED.dimensions.items() if k != "value_pages"}
    | {"key_scale": "k"},
    outputs="btnv",
    layouts=[Layout("heads", BATCH | _HEADS, {}, sums(1, 1), {"key_scale": P()})],
    fixed="h",
    variant="mla-fp8",
)


def _over_merged_rows(op, name):
    """The shared tests want a batch in front."""

    def function(**arrays):
        out = op(**arrays | {name: jax.lax.collapse(arrays[name], 0, 2)})
        return out.reshape(*arrays[name].shape[:2], *out.shape[1:])

    return function


_RAGGED = _PAGED | {"query_lengths": (0, 4)}
RAGGED = dataclasses.replace(
    PAGED,
    public=_with_integers(_over_merged_rows(jax_fused.ragged_paged_attention, "query"), **_RAGGED),
    definition=_with_integers(
        _over_merged_rows(oracles.ragged_paged_attention, "query"), **_RAGGED
    ),
    inputs=lambda dtype: (
        _paged_inputs(dtype) | {"query_lengths": np.array([3, 0, 1, 3], jax.numpy.dtype(dtype))}
    ),
    dimensions=PAGED.dimensions | {"query_lengths": "b"},
    layouts=[Layout("heads", _HEADS, {}, {})],
    forward_launches=2,
    training_launches=-1,
    folded_launches=4,
    variant="ragged",
)
LORA = Entry(
    "lora_matmul",
    jax_fused.lora_matmul,
    oracles.lora,
    {"scale": 0.5},
    functools.partial(accuracy.lora_inputs, (4, 66), 16, 32, 5),  # Many rows in each shard too.
    {"x": "btk", "w": "kn", "a": "kr", "b": "rn", "bias": "n"},
    "btn",
    [
        Layout("batch", BATCH, {}, sums(4), mesh=(4, 1)),
        Layout("columns", {"n": "model"}, {}, sums(2), mesh=(1, 4)),
        Layout("rows", {"k": "model"}, sums(1), sums(2), mesh=(1, 4)),
        Layout("batch-rows", BATCH | {"k": "model"}, sums(1), sums(6)),
        Layout("tokens", BATCH | {"t": "model"}, {}, sums(8)),  # XLA sums axis by axis.
        Layout("fsdp-columns", BATCH | {"n": "model"}, sums(0, 3), sums(6), _FSDP),
    ],
)


def _adapter(public, definition, inputs, dimensions, collectives, stored=None, **others):
    """`collectives` are those of a layout with the batch split, and then n or k as well."""
    splits = {"batch": {}, "batch-columns": {"n": "model"}, "batch-rows": {"k": "model"}}
    layouts = [
        Layout(name, BATCH | split, *counts, stored or {})
        if split
        else Layout(name, BATCH, *counts, mesh=(4, 1))
        for (name, split), counts in zip(splits.items(), collectives, strict=True)
    ]
    own = {"public": public, "definition": definition, "inputs": inputs, "layouts": layouts}
    dimensions = {"x": "btk", "w": "kn"} | dimensions | {"bias": "n"}
    return dataclasses.replace(
        LORA, **{"name": public.__name__} | own | {"dimensions": dimensions} | others
    )


def _on_an_int8_base(matmul):
    """The shared tests want float arrays, so the base is made of two that get no gradient."""

    def function(x, w, scales, **others):
        w, scales = jax.lax.stop_gradient((w, scales))
        return matmul(
            x, jax_fused.QuantizedWeight((w * 128).astype("int8"), scales / 128), **others
        )

    return function


def int8_inputs(leading, inputs, outputs, rank, dtype):
    arrays = accuracy.lora_inputs(leading, inputs, outputs, rank, dtype)
    w = arrays["w"].clip(-0.4, 0.4).astype(arrays["w"].dtype)
    return arrays | {"w": w, "scales": accuracy.normal(6, outputs, dtype)}


_FEW_ROWS = {"forward_launches": 2, "backward_launches": 2}
_PAIR = {"a": "kr", "b": "rn"}
LORA_GELU = _adapter(
    jax_fused.lora_matmul,
    oracles.lora,
    LORA.inputs,
    _PAIR,
    [({}, sums(4)), ({}, sums(6)), (sums(1), sums(6))],
    options={"scale": 0.5, "activation": "gelu"},
    variant="gelu",
)
LORA_INT8 = _adapter(
    _on_an_int8_base(jax_fused.lora_matmul),
    _on_an_int8_base(oracles.dequantizing(oracles.lora)),
    functools.partial(int8_inputs, (4, 6), 16, 32, 5),
    _PAIR | {"scales": "n"},
    [({}, sums(3)), ({}, sums(5)), (sums(1), sums(5))],
    name="lora_matmul",
    variant="int8",
    **_FEW_ROWS,
)


def _on_a_4_bit_base(matmul):
    def function(x, w, scales, zeros, **others):
        w, scales, zeros = jax.lax.stop_gradient((w, scales, zeros))
        w, zeros = ((x * 128 + 128).astype("uint8") for x in (w, zeros))
        return matmul(
            x, jax_fused.QuantizedWeight(w, scales / 32, None, zeros, None, "int4"), **others
        )

    return function


def _int4_inputs(dtype):
    arrays = accuracy.lora_inputs((4, 6), 32, 32, 5, dtype)
    bytes_ = (np.random.default_rng(0).integers(-128, 128, (34, 16)) / 128).astype(
        arrays["w"].dtype
    )
    return arrays | {
        "w": bytes_[2:],
        "zeros": bytes_[:2],
        "scales": accuracy.normal(6, (2, 32), dtype),
    }


LORA_INT4 = _adapter(
    _on_a_4_bit_base(jax_fused.lora_matmul),
    _on_a_4_bit_base(oracles.dequantizing(oracles.lora)),
    _int4_inputs,
    _PAIR | {"scales": "kn", "zeros": "kn"},
    [({}, sums(3)), ({}, sums(5)), (sums(1), sums(5))],
    name="lora_matmul",
    variant="int4",
    forward_launches=3,
    backward_launches=3,
    widening_launches=1,
    fixed="kn",
)
DORA = _adapter(
    jax_fused.dora_matmul,
    oracles.dora,
    functools.partial(accuracy.dora_inputs, (4, 6), 16, 32, 5),
    _PAIR | {"magnitude": "n"},
    [({}, sums(5)), ({}, sums(7)), (sums(2), sums(8))],
    **_FEW_ROWS | {"forward_launches": 3},
)
LOHA = _adapter(
    jax_fused.loha_matmul,
    oracles.loha,
    functools.partial(accuracy.loha_inputs, (4, 6), 16, 32, (5, 2)),
    {"a1": "kr", "b1": "rn", "a2": "ks", "b2": "sn"},
    [({}, sums(4)), ({}, sums(6)), (sums(1), sums(6))],
    **_FEW_ROWS,
)
LOKR = _adapter(
    jax_fused.lokr_matmul,
    oracles.lokr,
    functools.partial(accuracy.lokr_inputs, (4, 6), (4, 8), (4, 4)),
    {"w1": "kn", "w2": "pq"},
    [({}, sums(4)), ({}, sums(6, 1)), (sums(2), sums(6, 1))],  # It gathers w1's gradient.
    fixed="knpq",
    stored={"w1": P()},
    **_FEW_ROWS,
)


def _multi_lora_inputs(dtype):
    ids = accuracy.random_ids((4, 6), 3).astype(jax.numpy.dtype(dtype))
    return accuracy.multi_lora_inputs((4, 6), 16, 32, 3, 5, dtype) | {"adapter_ids": ids}


MULTI_LORA = _adapter(
    _with_integers(jax_fused.multi_lora_matmul, adapter_ids=(-1, 4)),
    _with_integers(oracles.multi_lora, adapter_ids=(-1, 4)),
    _multi_lora_inputs,
    {"a": "ekr", "b": "ern", "scale": "e", "adapter_ids": "bt"},
    [({}, sums(5)), ({}, sums(7)), (sums(1), sums(7))],
    name="multi_lora_matmul",
    options={},
    forward_launches=2,
    backward_launches=5,
    folded_launches=4,
)


def _loss_inputs(dtype):
    labels = accuracy.random_labels((4, 6), 32).clip(-2).astype(jax.numpy.dtype(dtype))
    return accuracy.lora_inputs((4, 6), 16, 32, 5, dtype) | {"labels": labels}


LOSS = Entry(
    "linear_cross_entropy",
    _with_integers(jax_fused.linear_cross_entropy, labels=(-2, 32)),
    _with_integers(oracles.cross_entropy, labels=(-2, 32)),
    {"scale": 0.5, "logits_soft_cap": 5.0},
    _loss_inputs,
    LORA.dimensions | {"labels": "bt"},
    "bt",
    [
        Layout("batch", BATCH, {}, sums(4), mesh=(4, 1)),
        Layout("vocabulary", BATCH | {"n": "model"}, sums(3), sums(10)),
        Layout("tokens", BATCH | {"t": "model"}, {}, sums(4)),
    ],
    backward_launches=2,
)


def _grouped_inputs(dtype):
    arrays = accuracy.grouped_inputs(24, 16, 32, 4, 5, dtype)
    sizes = np.array([7, 0, 11, 4], jax.numpy.dtype(dtype))
    return arrays | {"x": arrays["x"].reshape(4, 6, 16), "group_sizes": sizes}


def _moe_inputs(dtype):
    ids = accuracy.random_ids((4, 2, 2), 4).astype(jax.numpy.dtype(dtype))
    return accuracy.moe_inputs((4, 2), 2, 16, 8, 4, None, dtype) | {"expert_ids": ids}


_SIZES, _IDS = {"group_sizes": (0, 12)}, {"expert_ids": (-1, 5)}
GROUPED = Entry(
    "grouped_matmul",
    _with_integers(_over_merged_rows(jax_fused.grouped_matmul, "x"), **_SIZES),
    _with_integers(_over_merged_rows(oracles.grouped, "x"), **_SIZES),
    {"scale": 0.5},
    _grouped_inputs,
    {"x": "btk", "w": "ekn", "a": "ekr", "b": "ern", "bias": "en", "group_sizes": "e"},
    "btn",
    [
        Layout("batch", BATCH, {}, sums(4), mesh=(4, 1)),
        Layout("batch-columns", BATCH | {"n": "model"}, {}, sums(5)),
        Layout("batch-rows", BATCH | {"k": "model"}, sums(1), sums(6)),
        Layout("batch-experts", BATCH | {"e": "model"}, sums(1), sums(7), {"group_sizes": P()}),
    ],
    forward_launches=4,
    backward_launches=8,
    merged_launches=3,
)
MOE = Entry(
    "moe_mlp",
    _with_integers(jax_fused.moe_mlp, **_IDS),
    _with_integers(oracles.moe, **_IDS),
    {},
    _moe_inputs,
    {"x": "btd", "expert_weights": "btj", "gate_up": "edh", "down": "eid", "expert_ids": "btj"},
    "btd",
    [
        Layout("batch", BATCH, {}, sums(2), mesh=(4, 1)),
        Layout("tokens", BATCH | {"t": "model"}, {}, sums(2)),
    ],
    forward_launches=5,
    backward_launches=8,
    merged_launches=3,
    fixed="hi",
)
SCAN = Entry(
    "selective_scan",
    jax_fused.selective_scan,
    oracles.scan,
    {"dt_softplus": True, "return_final_state": True},
    functools.partial(accuracy.scan_inputs, 4, 5, 8, 2, None),
    dict.fromkeys(["x", "dt", "z"], "btd")
    | {"A": "dn", "B": "btn", "C": "btn", "D": "d", "dt_bias": "d", "initial_state": "bdn"},
    ("btd", "bdn"),
    [
        Layout("batch", BATCH, {}, sums(3), mesh=(4, 1)),
        Layout("channels", BATCH | {"d": "model"}, {}, sums(5)),
        Layout("fsdp", BATCH, sums(0, 1), sums(3), {"A": P("data")}, mesh=(4, 1)),
    ],
)
SSD = Entry(
    "ssd_scan",
    jax_fused.ssd_scan,
    oracles.ssd,
    {"dt_softplus": True, "dt_limit": (0.0, 1.0), "return_final_state": True},
    functools.partial(accuracy.ssd_inputs, 4, 5, 2, 6, 4, None),
    dict.fromkeys(["x", "z"], "bthp")
    | {"dt": "bth", "A": "h", "B": "btn", "C": "btn", "D": "h", "dt_bias": "h"}
    | {"initial_state": "bhpn"},
    ("bthp", "bhpn"),
    [
        Layout("batch", BATCH, {}, sums(3), mesh=(4, 1)),
        Layout("heads", BATCH | {"h": "model"}, {}, sums(5)),
    ],
    forward_launches=2,
    backward_launches=4,
    merged_launches=1,
)
CONV = Entry(
    "causal_conv1d",
    jax_fused.causal_conv1d,
    oracles.conv,
    {"activation": "silu", "return_final_state": True},
    functools.partial(accuracy.conv_inputs, 4, 5, 8, 5),
    {"x": "btd", "weight": "wd", "bias": "d", "initial_state": "bkd"},
    ("btd", "bkd"),
    [
        Layout("batch", BATCH, {}, sums(2), mesh=(4, 1)),
        Layout("channels", BATCH | {"d": "model"}, {}, sums(2)),
    ],
    backward_launches=2,
    fixed="wk",
)

DELTA = Entry(
    "gated_delta_rule",
    jax_fused.gated_delta_rule,
    oracles.delta,
    {"normalize_qk": True, "return_final_state": True},
    functools.partial(accuracy.delta_inputs, 4, 5, 4, 2, 3, 6),
    {"value": "btnv", "query": "btkh", "key": "btkh", "g": "btn", "beta": "btn"}
    | {"initial_state": "bnhv"},
    ("btnv", "bnhv"),
    [Layout("batch", BATCH, {}, {}, mesh=(4, 1)), Layout("heads", BATCH | _HEADS, {}, {})],
    forward_launches=3,
    backward_launches=4,
    merged_launches=1,
    fixed="nk",
)
KDA = dataclasses.replace(
    DELTA,
    inputs=functools.partial(DELTA.inputs, by_channel=True),
    dimensions=DELTA.dimensions | {"g": "btnh"},
    backward_launches=5,
    variant="kda",
)


def _step_of(op, public):
    def inputs(dtype):
        return accuracy.at_first_step(op.inputs(dtype))

    timeless = {name: x.replace("t", "") for name, x in op.dimensions.items()}
    return Entry(
        public.__name__,
        public,
        oracles.one_step_of(op.definition),
        {name: x for name, x in op.options.items() if name != "return_final_state"},
        inputs,
        {"state": timeless.pop("initial_state"), **timeless},
        tuple(x.replace("t", "") for x in op.outputs),
        op.layouts[:2],
        backward_launches=0,
        fixed=op.fixed,
    )


def _in_pool(op, public, definition, state, indices):
    """`indices` have each integer array's dimensions, its values and their bounds."""

    def inputs(dtype):
        arrays = op.inputs(dtype)
        pool = accuracy.normal(9, (5, *arrays[state].shape[1:]), arrays[state].dtype)
        own = {k: np.array(x[1], jax.numpy.dtype(dtype)) for k, x in indices.items()}
        return arrays | {state: pool} | own

    bounds, pool = {name: x[2] for name, x in indices.items()}, "s" + op.dimensions[state][1:]
    split = {name: x for name, x in op.layouts[1].split.items() if name != "b"}
    return dataclasses.replace(
        op,
        public=_with_integers(public, **bounds),
        definition=_with_integers(definition, **bounds),
        inputs=inputs,
        dimensions=op.dimensions | {state: pool} | {name: x[0] for name, x in indices.items()},
        outputs=(op.outputs[0], pool),
        layouts=[Layout("channels", split, {}, sums(2 * ("B" in op.dimensions)))],
        backward_launches=0,
        merged_launches=0,
        variant="pool",
    )


def _step_in_pool(op):
    whole = oracles.ssd if op is SSD_STEP else oracles.conv
    indices = {"state_indices": ("b", [3, -1, 0, 4], (-1, 5))}
    return _in_pool(op, op.public, oracles.steps_in_pool(whole), "state", indices)


def _in_one_row(scan):
    @functools.wraps(scan)
    def function(**arrays):
        timed = {k: x for k, x in arrays.items() if k in (*oracles.PER_STEP, "segment_ids")}
        y, pool = scan(**arrays | {k: jax.lax.collapse(x, 0, 2)[None] for k, x in timed.items()})
        return y[0].reshape(timed.get("x", timed.get("value")).shape), pool

    return function


def _documents_in_pool(op):
    ids = np.repeat([0, -1, 2, 1], [6, 2, 1, 11]).reshape(4, 5)
    indices = {"state_indices": ("j", [3, 1, 4], (-1, 5)), "segment_ids": ("bt", ids, (-1, 3))}
    ways = op.public, oracles.documents_in_pool(op.definition)
    return _in_pool(op, *map(_in_one_row, ways), "initial_state", indices)


SCAN_STEP = _step_of(SCAN, jax_fused.selective_scan_step)
SSD_STEP = _step_of(SSD, jax_fused.ssd_step)
CONV_STEP = _step_of(CONV, jax_fused.causal_conv1d_step)
DELTA_STEP = _step_of(DELTA, jax_fused.gated_delta_step)
OPS = [ATTENTION, LORA, SCAN, SSD, CONV, DELTA, SCAN_STEP, SSD_STEP, CONV_STEP, DELTA_STEP]
# They share LoRA's launches, so the tests of caches, processes and launchers leave them out.
ADAPTERS = [LORA_GELU, LORA_INT8, LORA_INT4, DORA, LOHA, LOKR]
IN_POOLS = [
    *map(_step_in_pool, (SSD_STEP, CONV_STEP)),
    *map(_documents_in_pool, (SCAN, SSD, CONV, DELTA)),
]
SERVING = [DECODING, PAGED, MLA_IN_FP8, RAGGED, MULTI_LORA]
EXPERTS = [GROUPED, MOE]
EVERY_OP = OPS + ADAPTERS + IN_POOLS + SERVING + EXPERTS + [LOSS, MODS, KDA]


def _toy(public, shapes, dimensions, outputs, layouts, **others):
    def inputs(dtype):
        pairs = enumerate(zip(dimensions, shapes, strict=True))
        return {name: accuracy.normal(seed, shape, dtype) for seed, (name, shape) in pairs}

    name, oracle = public.__name__, getattr(oracles, public.__name__)
    return Entry(name, public, oracle, {}, inputs, dimensions, outputs, layouts, **others)


TOY_MATMUL = _toy(
    toy_ops.toy_matmul,
    [(4, 6, 8), (8, 12), (12,)],
    {"x": "btk", "w": "kn", "bias": "n"},
    "btn",
    [
        Layout("batch", BATCH, {}, sums(2), mesh=(4, 1)),
        Layout("batch-columns", BATCH | {"n": "model"}, {}, sums(3)),
        Layout("batch-rows", BATCH | {"k": "model"}, sums(1), sums(3)),
        Layout("tokens", BATCH | {"t": "model"}, {}, sums(2)),
        Layout("fsdp", BATCH | {"n": "model"}, sums(0, 1), sums(3), {"w": P("data", "model")}),
    ],
)
TOY_CUMSUM = _toy(
    toy_ops.toy_cumsum,
    [(4, 8, 6, 2), (6,), (4, 6)],
    {"x": "btdn", "rate": "d", "first": "bd"},
    ("btd", "bd"),
    [
        Layout("batch", BATCH, {}, sums(1), mesh=(4, 1)),
        Layout("channels", BATCH | {"d": "model"}, {}, sums(1)),
    ],
    backward_launches=0,
)
TOYS = [TOY_MATMUL, TOY_CUMSUM]


def for_each(ops):
    return pytest.mark.parametrize("op", ops, ids=lambda op: op.label)


for_each_op, for_each_toy = for_each(EVERY_OP), for_each(TOYS)


def with_gradients(function):
    """arrays -> (outputs, the gradients of half their sum of squares)."""

    def both(arrays):
        out, pull_back = jax.vjp(lambda arrays: function(**arrays), arrays)
        return out, pull_back(out)[0]

    return both


def total(outputs):
    """A loss in which every output takes part."""
    return sum(jax.numpy.square(x.astype("float32")).sum() for x in jax.tree.leaves(outputs)) / 2


@functools.cache
def expected_from(op):
    return jax.jit(with_gradients(op.oracle))(op.inputs("float32"))
