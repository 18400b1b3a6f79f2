"""`causal_conv1d` and its step: check their arguments and bring them into the ops' form."""

from typing import Literal, Unpack, overload

import jax
from jax.typing import ArrayLike

from jax_fused._op import checks
from jax_fused._op.dispatch import Implementation, Request, make_request
from jax_fused._op.explicit import time_shards
from jax_fused._op.rule import Arrays
from jax_fused._op.time_shards import AxisName
from jax_fused._ops.scan.common import arguments
from jax_fused._ops.scan.conv import op
from jax_fused._ops.scan.conv.options import MAX_WIDTH, Options

Activation = Literal["silu", "swish"]


class _Keywords(arguments.SequenceKeywords, total=False):
    activation: Activation | None


@overload
def causal_conv1d(
    x: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = ...,
    *,
    return_final_state: Literal[False] = ...,
    **keywords: Unpack[_Keywords],
) -> jax.Array: ...
@overload
def causal_conv1d(
    x: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = ...,
    *,
    return_final_state: Literal[True],
    **keywords: Unpack[_Keywords],
) -> tuple[jax.Array, jax.Array]: ...
def causal_conv1d(
    x: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    activation: Activation | None = None,
    initial_state: ArrayLike | None = None,
    segment_ids: ArrayLike | None = None,
    state_indices: ArrayLike | None = None,
    return_final_state: bool = False,
    sequence_axis: AxisName | None = None,
    implementation: Implementation | None = None,
) -> jax.Array | tuple[jax.Array, jax.Array]:
    """A causal convolution of each channel by itself:

        y[t] = activation(bias + weight[-1] * x[t] + weight[-2] * x[t - 1] + ...)

    b is the batch, t time and d the channels. Products and sums are float32. The batch, time and
    the channels may be sharded.

    Args:
      x: [b, t, d].
      weight: [width, d], the last row for the current step. Kernels take widths from 2 to 8.
      bias: [d], or None.
      activation: "silu", which is also called "swish", or None.
      initial_state: the inputs before the first, oldest first: [b, width - 1, d], in x's dtype.
        None for zeros.
      segment_ids: integers [b, t], for packed documents. No token sees an earlier document. A
        negative id is padding: it outputs 0, and the convolution skips it.
      state_indices: int [documents]. `initial_state` is then a pool with any number of slots, and b
        is 1. The tokens with the id i go on from slot `state_indices[i]`, which gets their last
        state. The final state is the pool, updated in place if it was donated.
      return_final_state: also return the last inputs, as the next call's `initial_state`.
      sequence_axis: inside `shard_map`, the axis or axes that split time.
      implementation: None for the platform's default, "triton", "xla" or "interpret".

    Returns:
      y [b, t, d], and with `return_final_state` the state. Both have x's dtype.
    """
    arrays = arguments.checked(
        {"x": x, "weight": weight},
        {"bias": bias, "initial_state": initial_state},
        segment_ids,
        state_indices,
    )
    _check(arrays, "initial_state")
    options = Options(_has_silu(activation), time_shards(arrays["x"], 1, sequence_axis))
    return_final_state = checks.flag("return_final_state", return_final_state)
    arguments.check_documents(arrays, return_final_state, options.time)
    request = _request("fused_causal_conv1d", implementation, arrays)
    results = op.convolve(options, request, return_final_state, arrays)
    return (results["y"], results["final_state"]) if return_final_state else results["y"]


def causal_conv1d_step(
    state: ArrayLike,
    x: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    activation: Activation | None = None,
    state_indices: ArrayLike | None = None,
    implementation: Implementation | None = None,
) -> tuple[jax.Array, jax.Array]:
    """One step of `causal_conv1d`, whose arguments these are, without their time axis.

    All arithmetic is float32. A donated state is updated in place. The batch and the channels may
    be sharded. The derivative is plain JAX.

    Args:
      state: [b, width - 1, d], in x's dtype, as the convolution or the last step returned it.
      x: [b, d].
      state_indices: int [b]. `state` is then a pool with any number of slots, and row i takes slot
        `state_indices[i]`. A row is idle if there is no such slot, as for -1, or if a later row
        names it too. It gives 0 and writes nothing. The batch may not be sharded.

    Returns:
      y [b, d] and the new state, both in x's dtype.
    """
    arrays = arguments.checked(
        {"state": state, "x": x, "weight": weight}, {"bias": bias}, None, state_indices
    )
    _check(arrays, "state")
    request = _request("fused_causal_conv1d_step", implementation, arrays)
    results = op.step(Options(_has_silu(activation)), request, arrays)
    return results["y"], results["new_state"]


def _check(arrays: Arrays, state: str) -> None:
    legends = {"x": "b t d", "weight": "width d", "bias": "d", "segment_ids": "b t"}
    has_time = state != "state"
    legends["state_indices"] = "documents" if has_time else "b"
    sizes = arguments.check_shapes(arrays, legends, has_time=has_time)
    if jax.export.is_symbolic_dim(sizes["width"]) or sizes["width"] == 0:
        shape = arrays["weight"].shape
        raise ValueError(f"weight has shape {shape}. Its width must be fixed, and at least 1.")
    if state in arrays:
        is_pool = "state_indices" in arrays
        expected = None if is_pool else sizes["b"], sizes["width"] - 1, sizes["d"]
        legend = f"[{'slots' if is_pool else 'b'}, width - 1, d]"
        checks.check_shape(state, arrays[state], legend, *expected)
        checks.check_same_dtype(state, arrays[state], "x", arrays["x"])


def _has_silu(activation: object) -> bool:
    is_silu = isinstance(activation, str) and activation in ("silu", "swish")
    if not is_silu and activation is not None:
        raise ValueError(f'activation={activation!r} is not known. Use "silu" or None.')
    return is_silu


def _request(name: str, implementation: Implementation | None, arrays: Arrays) -> Request:
    limit, width = arguments.dtype_limit(arrays), arrays["weight"].shape[0]
    if width == 1 or width > MAX_WIDTH:
        limit = f"weight has width {width}, but kernels take 2 to {MAX_WIDTH}"
    return make_request(name, implementation, limit)
