"""Each error names the argument, its value and the fix."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import accuracy
import jax_fused
from catalog import (
    ATTENTION,
    CONV,
    CONV_STEP,
    DELTA,
    DELTA_STEP,
    DORA,
    LOHA,
    LOKR,
    LORA,
    OPS,
    SCAN,
    SCAN_STEP,
    SSD,
    SSD_STEP,
    for_each,
    for_each_op,
)


def zeros(*shape, dtype="float32"):
    return np.zeros(shape, jnp.dtype(dtype))


IDS = zeros(4, 17, dtype="int64")


@pytest.mark.parametrize(
    ("op", "changes", "message"),
    [
        (ATTENTION, {"query": zeros(9, 8)}, "query has shape (9, 8). It must be [B, T, N, H]"),
        (ATTENTION, {"key": zeros(3, 11, 2, 8)}, "It must be [B, S, K, H] = [4, any, any, 8]"),
        (ATTENTION, {"value": zeros(4, 12, 2, 8)}, "value has shape (4, 12, 2, 8)"),
        (ATTENTION, {"query": zeros(4, 17, 3, 8)}, "query has 3 heads and key has 2"),
        (ATTENTION, {"key": zeros(4, 11, 2, 8, dtype="float16")}, "float16, but query has float32"),
        (ATTENTION, {"scale": np.nan}, "scale=nan must be one finite real number"),
        (ATTENTION, {"is_causal": "yes"}, "is_causal='yes' must be True or False"),
        (ATTENTION, {"precision": "exact"}, "precision='exact' is not supported"),
        (ATTENTION, {"bias": zeros(17, 9)}, "It must broadcast to [B, N, T, S] = [4, 4, 17, 11]"),
        (ATTENTION, {"bias": zeros(2, 17, 11)}, "bias has shape (2, 17, 11)"),
        (ATTENTION, {"bias": zeros(11, dtype="complex64")}, "complex64. It must be real"),
        (ATTENTION, {"bias": "none"}, "bias is not an array of numbers"),
        (ATTENTION, {"mask": zeros(17, 11)}, "mask has dtype float32. It must be bool"),
        (ATTENTION, {"mask": zeros(1, 1, 1, 1, 11, dtype=bool)}, "mask has shape (1, 1, 1, 1, 11)"),
        (ATTENTION, {"query_seq_lengths": zeros(4)}, "float32. It must hold integers"),
        (ATTENTION, {"key_value_seq_lengths": [3, 4]}, "has shape (2,). It must be [B] = [4]"),
        (ATTENTION, {"local_window_size": (1, 2, 3)}, "must be an int, or (left, right)"),
        (ATTENTION, {"local_window_size": (1.5, 2)}, "local_window_size has dtype float32"),
        (ATTENTION, {"local_window_size": (None, 2)}, "local_window_size is not an array"),
        (ATTENTION, {"local_window_size": (-1, -1)}, "(-1, -1) holds no position"),
        (ATTENTION, {"local_window_size": (-2, 5)}, "holds no position that is_causal allows"),
        (ATTENTION, {"query_offset": 2**30}, "query_offset=1073741824 must be within"),
        (ATTENTION, {"query_offset": [1, 2]}, "query_offset has shape (2,). It must be [B] = [4]"),
        (ATTENTION, {"segment_ids": IDS}, "17 queries and 11 keys. Pass a pair"),
        (ATTENTION, {"segment_ids": (IDS, IDS)}, "(4, 17). It must be [B, S] = [4, 11]"),
        (ATTENTION, {"segment_ids": (IDS,) * 3}, "segment_ids has 3 arrays"),
        (ATTENTION, {"segment_ids": (IDS + 2**32, IDS)}, "values that do not fit in int32"),
        (ATTENTION, {"logits_soft_cap": 0}, "logits_soft_cap=0 must be above 0. None turns it off"),
        (ATTENTION, {"sinks": zeros(2)}, "sinks has shape (2,). It must be [N] = [4]"),
        (ATTENTION, {"alibi_slopes": zeros(4, 1)}, "alibi_slopes has shape (4, 1)"),
        (ATTENTION, {"dropout_rate": 1}, "dropout_rate=1 must be at least 0 and below 1"),
        (ATTENTION, {"dropout_rate": 0.1}, "dropout_rate=0.1 needs a dropout_key"),
        (ATTENTION, {"dropout_rate": 0.1, "dropout_key": 3}, "dropout_key=3 must be one key"),
        (ATTENTION, {"deterministic_backward": 1}, "deterministic_backward=1 must be True or"),
        (LORA, {"x": zeros()}, "x has shape ()"),
        (LORA, {"w": zeros(24, 16)}, "w has shape (24, 16). It must be [K, N] = [16, any]"),
        (LORA, {"a": zeros(4, 16)}, "a has shape (4, 16). It must be [K, r] = [16, any]"),
        (LORA, {"b": zeros(4, 32)}, "b has shape (4, 32). It must be [r, N] = [5, 32]"),
        (LORA, {"bias": zeros(1, 32)}, "bias has shape (1, 32). It must be [N] = [32]"),
        (LORA, {"w": zeros(16, 32, dtype="bfloat16")}, "w has dtype bfloat16, but x has float32"),
        (LORA, {"scale": zeros(2)}, "must be one finite real number"),
        (SCAN, {"dt": zeros(4, 8, 5)}, "dt has shape (4, 8, 5). It must be [b, t, d] = [4, 5, 8]"),
        (SCAN, {"A": zeros(2, 8)}, "A has shape (2, 8). It must be [d, n] = [8, any]"),
        (SCAN, {"C": zeros(4, 5, 1, 2)}, "C has shape (4, 5, 1, 2). It must be [b, t, n]"),
        (SCAN, dict.fromkeys("BC", zeros(4, 5, 3, 2)), "B has 3 groups and x has 8 channels"),
        (SCAN, {"initial_state": zeros(4, 2, 8)}, "It must be [b, d, n] = [4, 8, 2]"),
        (LORA, {"b": None}, "b is NoneType. Pass a JAX or NumPy array"),
        (LORA, {"activation": "tanh"}, "activation='tanh' is not known"),
        (LORA, {"dropout_rate": 0.1}, "dropout_rate=0.1 needs a dropout_key"),
        (
            LORA,
            {"a": None, "b": None, "dropout_rate": 0.1, "dropout_key": zeros(2, dtype="uint32")},
            "dropout_rate=0.1 needs an adapter",
        ),
        (DORA, {"magnitude": zeros(16)}, "magnitude has shape (16,). It must be [N] = [32]"),
        (DORA, {"norm": zeros(1, 32)}, "norm has shape (1, 32). It must be [N] = [32]"),
        (LOHA, {"b2": zeros(5, 32)}, "b2 has shape (5, 32). It must be [r, N] = [2, 32]"),
        (LOKR, {"w1": zeros(8, 4)}, "Kronecker product of shape (32, 16). It must be [K, N]"),
        (LOKR, {"w2": zeros(16)}, "w2 has shape (16,). It must be [inputs, outputs]"),
        (SCAN, {"dt_softplus": 1}, "dt_softplus=1 must be True or False"),
        (SCAN, {"segment_ids": IDS}, "segment_ids has shape (4, 17). It must be [b, t] = [4, 5]"),
        (SCAN, {"segment_ids": zeros(4, 5)}, "segment_ids has dtype float32. It must hold int"),
        (SSD, {"x": zeros(4, 5, 12)}, "x has shape (4, 5, 12). It must be [b, t, h, p]"),
        (SSD, {"dt": zeros(4, 5, 2, 6)}, "It must be [b, t, h] = [4, 5, 2]"),
        (SSD, {"A": zeros(2, 2)}, "A has shape (2, 2). It must be [h] = [2]"),
        (SSD, {"D": zeros(2, 1)}, "D has shape (2, 1). It must be [h, p] = [2, 6]"),
        (SSD, dict.fromkeys("BC", zeros(4, 5, 4, 4)), "B has 4 groups and x has 2 heads"),
        (SSD, {"initial_state": zeros(4, 2, 4, 6)}, "It must be [b, h, p, n] = [4, 2, 6, 4]"),
        (SSD, {"dt_limit": 0.1}, "dt_limit=0.1 must be (lowest, highest)"),
        (SSD, {"dt_limit": (1, 0)}, "dt_limit=(1, 0) leaves no step"),
        (SSD, {"dt_limit": (np.inf, np.inf)}, "dt_limit=(inf, inf) leaves no step"),
        (SSD, {"dt_limit": (0, np.nan)}, "dt_limit=nan must be one finite real number"),
        (DELTA, {"key": zeros(4, 5, 2, 4)}, "It must be [b, t, h, k] = [4, 5, 2, 3]"),
        (DELTA, {"g": zeros(4, 5, 4, 6)}, "It must be [b, t, hv, k] = [4, 5, 4, 3]"),
        (DELTA, {"beta": zeros(4, 5, 2)}, "It must be [b, t, hv] = [4, 5, 4]"),
        (DELTA, dict.fromkeys(["query", "key"], zeros(4, 5, 3, 3)), "key has 3 heads and value"),
        (DELTA, {"initial_state": zeros(4, 4, 6, 3)}, "It must be [b, hv, k, v] = [4, 4, 3, 6]"),
        (DELTA, {"scale": np.inf}, "scale=inf must be one finite real number"),
        (DELTA, {"normalize_qk": 1}, "normalize_qk=1 must be True or False"),
        (DELTA_STEP, {"query": zeros(4, 1, 2, 3)}, "It must be [b, h, k]"),
        (SSD, {"precision": "exact"}, "precision='exact' is not supported"),
        (SCAN_STEP, {"x": zeros(4, 1, 8)}, "x has shape (4, 1, 8). It must be [b, d]"),
        (SCAN_STEP, {"state": zeros(4, 2, 8)}, "state has shape (4, 2, 8). It must be [b, d, n]"),
        (SSD_STEP, {"B": zeros(4, 1, 4)}, "C has shape (4, 4). It must be [b, groups, n]"),
        (
            CONV,
            {"weight": zeros(8, 5)},
            "weight has shape (8, 5). It must be [width, d] = [any, 8]",
        ),
        (CONV, {"weight": zeros(0, 8)}, "weight has shape (0, 8). Its width must be"),
        (CONV, {"initial_state": zeros(4, 5, 8)}, "It must be [b, width - 1, d] = [4, 4, 8]"),
        (CONV, {"activation": "gelu"}, "activation='gelu' is not known"),
        (CONV_STEP, {"state": zeros(4, 4, 8, dtype="float16")}, "float16, but x has float32"),
    ],
)
def test_bad_arguments(op, changes, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        op.function(**op.inputs("float32") | changes)


@for_each([*OPS, DORA, LOHA, LOKR])
def test_every_array_must_be_a_float_array(op):
    arrays = op.inputs("float32")
    for name, array in arrays.items():
        with pytest.raises(ValueError, match=f"^{name} has dtype int32. Cast it"):
            op.function(**arrays | {name: array.astype(np.int32)})
        with pytest.raises(ValueError, match=f"^{name} is list. Pass"):
            op.function(**arrays | {name: array.tolist()})


@for_each_op
def test_unknown_options_are_refused(op):
    with pytest.raises(ValueError, match="implementation='cudnn' is not known"):
        op.using("cudnn")(**op.inputs("float32"))
    with pytest.raises(TypeError, match="chunk_size"):
        op.function(**op.inputs("float32"), chunk_size=4)


@pytest.mark.parametrize(
    ("op", "arrays", "limit"),
    [
        (ATTENTION, accuracy.attention_inputs(1, 2, 2, 1, 1, 513), "head size 513, but kernels"),
        (ATTENTION, accuracy.attention_inputs(1, 2, 2, 1, 1, 8, value_size=513), "value has head"),
        (SCAN, accuracy.scan_inputs(1, 2, 2, 257), "state size 257, but kernels take up to 256"),
        (SSD, accuracy.ssd_inputs(1, 2, 1, 2, 257), "state size 257, but kernels take up to 256"),
        (DELTA, accuracy.delta_inputs(1, 2, 1, 1, 257, 2), "key has head size 257, but kernels"),
        (DELTA, accuracy.delta_inputs(1, 2, 1, 1, 2, 257), "value has head size 257, but kernels"),
        (CONV, accuracy.conv_inputs(1, 2, 2, 1), "weight has width 1, but kernels take 2 to 8"),
        (CONV, accuracy.conv_inputs(1, 2, 2, 9), "weight has width 9, but kernels take 2 to 8"),
        (LORA, LORA.inputs("float64"), "x has dtype float64, but kernels take"),
    ],
)
def test_past_a_limit_only_xla_runs(op, arrays, limit):
    with jax.enable_x64():
        with pytest.raises(ValueError, match=limit):
            op.using("triton")(**arrays)
        default, plain = (op.using(x)(**arrays) for x in (None, "xla"))
    accuracy.assert_same_bits(default, plain)


@pytest.mark.parametrize("name", ["logits_soft_cap", "dropout_rate"])
def test_an_option_that_kernels_are_compiled_for_cannot_be_traced(name):
    with pytest.raises(ValueError, match=f"^{name} is traced. Under jit, make it static"):
        jax.jit(ATTENTION.function)(**ATTENTION.inputs("float32"), **{name: 0.5})


def test_an_unknown_target():
    with pytest.raises(ValueError, match=r"target='h100' is not known. Use one of sm_80"):
        jax_fused.compile_for("h100")


@pytest.mark.parametrize(
    "ids", [np.int64(2**32 + 1), np.uint64(2**32), [np.int64(2**32 + 1)], 2**32 + 1], ids=repr
)
def test_an_adapter_id_does_not_wrap_round(ids):
    arrays = accuracy.multi_lora_inputs((1,), 8, 8, 3, 2, "float32")
    with pytest.raises(ValueError, match="adapter_ids"):
        jax_fused.multi_lora_matmul(**arrays, adapter_ids=ids)


@pytest.mark.parametrize("large", [np.int64(2**32 + 1), np.uint64(2**32)], ids=repr)
def test_neither_does_a_groups_size_or_an_experts_id(large):
    with pytest.raises(ValueError, match="group_sizes"):
        jax_fused.grouped_matmul(**accuracy.grouped_inputs(4, 8, 8, 1, None), group_sizes=[large])
    with pytest.raises(ValueError, match="expert_ids"):
        jax_fused.moe_mlp(**accuracy.moe_inputs((), 1, 8, 8, 3, None), expert_ids=[large])
