"""The accuracy contract, for one array. Every limit is relative to the array's own head."""

import jax.numpy as jnp
import numpy as np


def rounding(dtype):
    """A few units. Float32 gets more, since its sums have no wider accumulator."""
    return float(jnp.finfo(dtype).eps) * (8 if dtype == jnp.float32 else 2)


def _rms(x, axis=None):
    return np.sqrt(np.mean(np.square(x, dtype=np.float64), axis, keepdims=axis is not None))


def cancellation_floors(inputs, gradients, unit):
    """The error that each gradient may have even where it is 0, as dq is with a single key.

    Its terms cancel to twice the digits of a 16-bit dtype, or to those of float32. A gradient
    times its input has the loss's unit, so the largest such product gives the size of the terms.
    """
    sizes = {name: _rms(x[np.isfinite(x)]) for name, x in inputs.items() if np.isfinite(x).any()}
    terms = max(
        (np.linalg.norm(gradients[name].ravel()) * x for name, x in sizes.items()), default=0
    )
    noise = max(unit**2, rounding(jnp.float32))
    return {
        name: noise * terms / (sizes[name] * x.size**0.5) if sizes.get(name) else 0
        for name, x in inputs.items()
    }


def head_axis(name, array):
    """Of an op's argument or output, without the axes that a vmap added."""
    if array.ndim == 4:
        return 1 if name in ("bias", "state", "initial_state", "output 1") else 2
    return None


def violation(actual, exact, plain_error, unit, *, heads=None, floor=0):
    """Says how `actual` breaks the contract, or gives None.

    `plain_error` is that of plain JAX in each entry, and `heads` is the axis of the heads.
    """
    smallest = float(jnp.finfo(actual.dtype).smallest_subnormal)
    floor += max(smallest, float(np.finfo(np.float32).tiny))  # GPUs may flush what is below.
    actual, is_empty = actual.astype(np.float64), np.isneginf(exact)  # A log-sum-exp of nothing.
    if (wrong := np.where(is_empty, ~np.isneginf(actual), ~np.isfinite(actual))).any():
        at = tuple(np.argwhere(wrong)[0].tolist())
        return f"is {actual[at]} at {at}, for {exact[at]:.3g}"
    if not actual.size:
        return None

    def by_head_and_row(x):
        x = np.atleast_1d(np.where(is_empty, 0, x))
        x = x[None] if heads is None else np.moveaxis(x, heads, 0)
        return np.abs(x.reshape(len(x), -1, x.shape[-1]))

    with np.errstate(invalid="ignore"):
        error, plain, size = map(by_head_and_row, (actual - exact, plain_error, exact))
    if not np.isfinite(plain).all():
        return "cannot be judged: plain JAX's is not finite"
    head = (1, 2)
    allowed = 2 * plain + unit * size + floor
    of_head = 2 * _rms(plain, head) + unit * _rms(size, head) + floor
    measures = {
        "largest error in head": (
            error.max(head, keepdims=True),
            2 * plain.max(head, keepdims=True) + unit * size.max(head, keepdims=True) + floor,
        ),
        "RMS error in head": (_rms(error, head), of_head),
    }
    if error.shape[2] >= 8:  # One row's error is a small sample, and so is plain JAX's.
        measures["RMS error in head and row"] = _rms(error, 2), 2 * (_rms(allowed, 2) + of_head)
    for measure, (found, limit) in measures.items():
        if (found > limit).any():
            at = np.unravel_index((found / limit).argmax(), found.shape)
            where = ", ".join(map(str, at[: 1 + measure.endswith("row")]))
            return f"is off: the {measure} {where} is {found[at]:.3g}, and may be {limit[at]:.3g}"
    return None
