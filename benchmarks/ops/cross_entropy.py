"""The loss of an output layer beside XLA's and the bare matmuls: its time and its scratch."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

import jax_fused
from harness.case import normal
from harness.measure import checked_error
from harness.passes import UNTIMED, widened
from harness.suite import Row, Suite, compiled_first, table
from jax_fused._tune.timing import device_milliseconds

HEADER = """\
| Pass | Ours, ms | XLA, ms | Speed-up | Bare, ms | Scratch, MiB | XLA's | Ours at 10x the tokens |
|---|--:|--:|--:|--:|--:|--:|--:|"""


class Pass(NamedTuple):
    name: str
    trained: tuple[int, ...]  # Of x and w.
    reduction: str
    sizes: tuple[int, int, int] = (8192, 4096, 128256)  # Tokens, inputs and words.


_PASSES = (
    Pass("forward", (), "mean"),
    Pass("both, frozen head", (0,), "mean"),
    Pass("both, trained head", (0, 1), "mean"),
    Pass("both, frozen head, a cotangent for each token", (0,), "none"),
    Pass("both, trained head, a cotangent for each token", (0, 1), "none"),
)


def plain_loss(x: jax.Array, w: jax.Array, labels: jax.Array, reduction: str = "mean") -> jax.Array:
    """It rounds the logits to x's dtype, which is XLA's fastest way."""
    logits = (x @ w).astype(jnp.float32)
    picked = jnp.take_along_axis(logits, labels[..., None], -1)[..., 0]
    losses = jax.nn.logsumexp(logits, -1) - picked
    return losses.mean() if reduction == "mean" else losses


def _run(own: Pass, loss: Callable, *inputs: jax.Array) -> Any:
    def total(*inputs: jax.Array) -> jax.Array:
        losses = loss(*inputs, reduction=own.reduction)
        return losses if own.reduction == "mean" else jnp.square(losses).mean()

    return (jax.value_and_grad(total, own.trained) if own.trained else total)(*inputs)


def _bare(own: Pass, x: jax.Array, w: jax.Array, _: jax.Array) -> Any:
    logits, pull_back = jax.vjp(jnp.matmul, x, w)
    return [pull_back(logits)[i] for i in own.trained] or logits


def prepare(own: Pass) -> Iterator[Row]:
    tokens, width, words = own.sizes
    labels = jax.random.randint(jax.random.key(0), (tokens,), 0, words)
    inputs = normal(0, tokens, width), normal(1, width, words, scale=width**-0.5), labels
    ours, plain = (
        jax.jit(functools.partial(_run, own, loss))
        for loss in (jax_fused.linear_cross_entropy, plain_loss)
    )
    ways = {"ours": ours, "XLA": plain, "bare": jax.jit(functools.partial(_bare, own))}
    programs = {way: f.lower(*inputs).compile() for way, f in ways.items()}
    longer = jax.eval_shape(lambda x, w, y: (x.repeat(10, 0), w, y.repeat(10)), *inputs)
    sized = programs | {"ours, 10x": ours.lower(*longer).compile()}
    scratch = {way: x.memory_analysis().temp_size_in_bytes / 2**20 for way, x in sized.items()}
    with jax.default_matmul_precision("highest"):
        reference = plain.lower(*jax.eval_shape(widened, inputs)).compile(UNTIMED)

    def measure() -> Iterator[Row]:
        checked_error(own.name, programs["ours"](*inputs), reference(*widened(inputs)))
        ms = device_milliseconds(programs, inputs, rounds=5)
        yield {"pass": own.name, "ms": ms, "scratch_mib": scratch}

    return measure()


def cells(row: Row) -> list[Any]:
    ms, scratch = row["ms"], row["scratch_mib"]
    times = f"{ms['ours']:.1f}", f"{ms['XLA']:.1f}", f"{ms['XLA'] / ms['ours']:.2f}x"
    sizes = (f"{scratch[way]:.0f}" for way in ("ours", "XLA", "ours, 10x"))
    return [row["pass"], *times, f"{ms['bare']:.1f}", *sizes]


def _jobs(small: bool) -> dict[str, Pass]:
    passes = [_PASSES[2]._replace(sizes=(16, 32, 48))] if small else _PASSES
    return {own.name: own for own in passes}


SUITE = Suite("cross-entropy", _jobs, compiled_first(prepare), table(HEADER, cells))
