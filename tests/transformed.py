"""Compares a transformation of an op's kernels with the same one of its oracle."""

import jax
import numpy as np

from accuracy import assert_close

COPIES = 3  # No input has a dimension of this size in front.


def stacked(arrays, axes, copies=COPIES):
    """Different values in each element. `axes` maps names to axes, or lists names for axis 0."""
    axes = dict.fromkeys(axes, 0) if isinstance(axes, list) else axes
    return {
        name: np.stack([np.roll(arrays[name], i) for i in range(copies)], axis)
        for name, axis in axes.items()
    }


def assert_transforms_alike(transformation, op, kernel):
    # The Hopper kernels take 16-bit dtypes only.
    dtype, tolerance = ("float32", 2e-5) if kernel == "interpret" else ("float16", 1e-2)
    arrays = {  # Half the batch, since the interpreter is slow.
        name: x[:2] if op.dimensions[name][0] == "b" else x for name, x in op.inputs(dtype).items()
    }
    with jax.default_matmul_precision("highest"):
        actual = transformation(op.using(kernel), arrays)
        expected = transformation(op.oracle, {k: x.astype("float32") for k, x in arrays.items()})
    assert_close(actual, expected, tolerance)
