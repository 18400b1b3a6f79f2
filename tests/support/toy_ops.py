"""Two tiny ops that between them use every feature of a rule. `_op` is tested on these.

`toy_matmul` has weights, an addend, a sum across shards, a residual that is no output, and a
backward kernel. `toy_cumsum` has sharded time, two outputs, a saved output, a factor that no
operand has, one that cannot be split, an integer operand, an in-place result and an XLA backward.
"""

import functools

import jax
import jax.numpy as jnp

from jax_fused._kernel.kernel import Config, Kernel
from jax_fused._kernel.launch import launch, like
from jax_fused._op.apply import apply, by_op
from jax_fused._op.derivative import pulling_back
from jax_fused._op.dispatch import make_request
from jax_fused._op.explicit import axis_names, sharding_like, time_shards
from jax_fused._op.op import Definition, Op
from jax_fused._op.rule import Operand, Result, Rule

_MATMUL, _MATMUL_BACKWARD = (
    Kernel(f"toy_kernels:{name}", lambda _: Config(num_warps=1))
    for name in ("toy_matmul_forward", "toy_matmul_backward")
)
_CUMSUM = Kernel(
    "toy_kernels:toy_cumsum_forward", lambda _: Config(num_warps=1), in_place={"last": "first"}
)


def _launch(kernel, backend, inputs, outputs):
    """One program for each sequence."""
    return launch(kernel, backend, kernel.config(backend), (len(inputs["x"]),), inputs, outputs)


def _matmul_reference(_, x, w, bias=None):
    y = jnp.einsum("btk,kn->btn", x * x, w, precision="highest")
    return {"y": y if bias is None else y + bias, "squares": x * x}


def _matmul_forward(backend, _, wanted, **arrays):
    x, w = arrays["x"], arrays["w"]
    y = jax.ShapeDtypeStruct((*x.shape[:2], w.shape[1]), x.dtype)
    outputs = {"y": y, "squares": like(x) if "squares" in wanted else None}
    return _launch(_MATMUL, backend, arrays, outputs)


def _matmul_backward(backend, _, wanted, *, x, w, squares, d_y, bias=None):
    inputs = {"x": x, "w": w, "d_y": d_y}
    return _launch(_MATMUL_BACKWARD, backend, inputs, {"d_x": like(x)}) | {
        "d_w": jnp.einsum("btk,btn->kn", squares, d_y, precision="highest"),
        "d_bias": d_y.sum((0, 1)),
    }


_MATMUL_OP = Definition(
    "fused_toy_matmul",
    _matmul_reference,
    _matmul_forward,
    by_op(
        Definition(
            "fused_toy_matmul_backward",
            pulling_back(_matmul_reference, "squares"),
            _matmul_backward,
        )
    ),
)


def toy_matmul(x, w, bias=None, *, implementation=None):
    """`(x * x) @ w + bias`."""
    request = make_request(_MATMUL_OP.name, implementation, None)
    return _matmul(request, {"x": x, "w": w} | ({} if bias is None else {"bias": bias}))


@functools.partial(jax.jit, static_argnums=0)
def _matmul(request, arrays):
    dtype = arrays["x"].dtype
    operands = (
        Operand("x", "btk"),
        Operand("w", "kn", is_weight=True),
        Operand("bias", "n", is_weight=True, is_addend=True),
    )
    results = (
        Result("y", "btn", dtype, summed="k"),
        Result("squares", "btk", dtype, is_saved=True, is_output=False),
    )
    return apply(Op(_MATMUL_OP, Rule(operands, results, "btkn"), None, request), arrays)["y"]


def _terms(x, rate, factors):
    return x.sum(-1) * rate * factors[..., None].astype(x.dtype)


def _ends(y):
    return jnp.stack([y[:, 0], y[:, -1]], 1)


def _entering(time, first, terms):
    return first if time.count == 1 else time.preceding(jnp.add, first, terms.sum(1))


def _cumsum_reference(time, x, rate, first, factors):
    terms = _terms(x, rate, factors)
    y = _entering(time, first, terms)[:, None] + terms.cumsum(1)
    return {"y": y, "last": time.only_on(-1, y[:, -1]), "ends": _ends(y)}


def _cumsum_forward(backend, time, wanted, *, x, rate, first, factors):
    first = _entering(time, first, _terms(x, rate, factors))
    inputs = {"x": x, "rate": rate, "factors": factors, "first": first}
    outputs = {"y": jax.ShapeDtypeStruct(x.shape[:3], x.dtype), "last": like(first)}
    y, last = _launch(_CUMSUM, backend, inputs, outputs).values()
    return {"y": y, "last": time.only_on(-1, last), "ends": _ends(y)}


_CUMSUM_OP = Definition(
    "fused_toy_cumsum",
    _cumsum_reference,
    _cumsum_forward,
    by_op(
        Definition.without_kernel(
            "fused_toy_cumsum_backward", pulling_back(_cumsum_reference, "y", "ends")
        )
    ),
)


def toy_cumsum(x, rate, first, *, sequence_axis=None, implementation=None):
    """`first` plus the running sum over t of `2 * x.sum(-1) * rate`, and its last value."""
    request = make_request(_CUMSUM_OP.name, implementation, None)
    arrays = {"x": x, "rate": rate, "first": first}
    return _cumsum(time_shards(x, 1, sequence_axis), request, arrays)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _cumsum(time, request, arrays):
    x = arrays["x"]
    operands = (
        Operand("x", "btdn"),
        Operand("rate", "d", is_weight=True),
        Operand("first", "bd"),
        Operand("factors", "bt"),
    )
    results = (
        Result("y", "btd", x.dtype, is_saved=True),
        Result("last", "bd", x.dtype, summed="t"),
        Result("ends", "bcd", x.dtype, is_saved=True, is_output=False),
    )
    rule = Rule(operands, results, "bd", (("c", 2 * time.in_sight),), "tc", time)
    sharding = sharding_like(x, axis_names(jax.typeof(x))[:2])
    factors = jnp.broadcast_to(jnp.int32(2), x.shape[:2], out_sharding=sharding)
    found = apply(Op(_CUMSUM_OP, rule, time, request), arrays | {"factors": factors})
    return found["y"], time.summed(found["last"])
