"""Attention's inputs as real models give them: skewed, or with anything in their padding."""

import functools

import jax
import numpy as np

from accuracy import normal, outputs_and_gradients


def with_means(arrays):
    means = {"key": 10, "value": 5}
    return {k: (np.float32(x) + means.get(k, 0)).astype(x.dtype) for k, x in arrays.items()}


def with_one_heavy_key(arrays):
    """It takes about 97% of each row's weight. A lazy maximum need not rise to it."""
    query, key = (np.float32(arrays[name]) for name in ("query", "key"))
    query *= 0.1
    query[..., 0], key[..., 0] = query.shape[-1] ** 0.5, 0
    key[:, 3, :, 0] = np.log(32 * key.shape[1])
    key[:, -1, :, 0] = key[:, 3, :, 0] - 4
    return arrays | {
        "query": query.astype(arrays["key"].dtype),
        "key": key.astype(arrays["key"].dtype),
    }


def with_small_values(arrays):
    """In float16, what rounding takes from their mean is below the smallest number."""
    arrays = with_means(arrays)
    return arrays | {"value": (np.float32(arrays["value"]) * 2e-5).astype(arrays["value"].dtype)}


def with_heavy_sinks(arrays):
    """They leave the keys so little weight that float16 holds few bits of the output, or none."""
    _, queries, heads, _ = arrays["query"].shape
    by_row = normal(4, (heads, queries, 1))  # Its gradient is the sink's, row by row.
    return arrays | {"sinks": np.linspace(18, 26, heads, dtype=np.float32), "bias": by_row}


def filled(array, where, value):
    where = where.reshape(where.shape + (1,) * (array.ndim - where.ndim))
    return np.where(where, value, array).astype(array.dtype)


def results_with(attend, arrays, of_queries, of_keys):
    """value -> all results, where the marked tokens hold it in every operand and cotangent."""
    run = jax.jit(functools.partial(outputs_and_gradients, attend))
    types = jax.eval_shape(attend, **arrays)
    marked = {"query": of_queries, "key": of_keys, "value": of_keys}
    marked["bias"] = of_queries[:, None, :, None] | of_keys[:, None, None]

    def results(value):
        given = {k: filled(x, marked[k], value) if k in marked else x for k, x in arrays.items()}
        cotangents = jax.tree.map(
            lambda x: filled(normal(9, x.shape, x.dtype), of_queries, value), types
        )
        return jax.device_get(run(given, cotangents))

    return results
