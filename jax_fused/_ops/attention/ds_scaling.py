"""Keeps d_logits from underflowing where the kernels round them to float16.

dq and dk sum many d_logits, each far smaller than the sum. So the kernels multiply them by a power
of two, and divide their float32 sums by it. It is as large as a bound on the d_logits allows. Each
document of each kv head has its own, so it is the same along every sum, and documents stay apart.
"""

import jax
import jax.numpy as jnp

from jax_fused._op.rule import Arrays
from jax_fused._ops.attention import reference, segments, visibility
from jax_fused._ops.attention.options import Options

_LIMIT = 15  # The log2 of what no scaled d_logit exceeds.
_MOST = 14  # Hopper's kernel scales p too. This is enough for sums of 2^28 terms.
_WEIGHT_SLACK = 2**-10  # For the cancellation in the weight that a sink leaves to the keys.


def log2_scales(options: Options, unit: float, arrays: Arrays, row_delta: jax.Array) -> Arrays:
    """float32 [B, K, T] for the "query" side, and [B, K, S] for the "key" side."""
    seen = visibility.zeroed_where_unseen(options, arrays)
    longest_value = segments.document_maxima(arrays, "key", _norms(seen["value"]))["query"]
    most_dp = _norms(seen["d_out"]) * longest_value[:, :, None] / (1 - options.dropout_rate)
    bounds = most_dp + jnp.abs(row_delta)
    if "sinks" in arrays:
        bounds *= 1 + _WEIGHT_SLACK - reference.sink_weights(unit, arrays)
    bounds = jnp.where(reference.is_counted(arrays), bounds, 0).max(2)
    return {
        side: jnp.where(x < 2**_LIMIT, jnp.floor(_LIMIT - jnp.log2(x)).clip(0, _MOST), 0)
        for side, x in segments.document_maxima(arrays, "query", bounds).items()
    }


def _norms(tokens: jax.Array) -> jax.Array:
    """With time last."""
    # As in `reference.row_delta`, the sum must not be fused with the transpose.
    norms = jax.lax.optimization_barrier(jnp.linalg.norm(tokens.astype(jnp.float32), axis=-1))
    return jnp.moveaxis(norms, 1, -1)
