"""Times a training step of whole models beside plain JAX, with its memory and its kernels."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax

from harness.measure import bytes_on_a_device, kernel_milliseconds
from harness.passes import UNTIMED, widened
from harness.suite import Row, Suite, compiled_first, markdown, table
from harness.workers import in_threads
from jax_fused._tune.timing import median_milliseconds
from models import cases

HEADER = """\
| Model | Shape | Way | Step, ms | Ours is faster by | Peak memory, MiB | Error of the gradient |
|---|---|---|--:|--:|--:|--:|"""
_KERNELS_SHOWN = 5
_OPTIMIZER = optax.adam(1e-4)
_MOST_ERROR = 0.25  # Rounding grows with depth, so the closer bound is the peers' own error.


def _step(loss: Callable, trained: Any, rest: Any, state: Any) -> tuple:
    updates, state = _OPTIMIZER.update(jax.grad(loss)(trained, rest), state)
    return optax.apply_updates(trained, updates), state


@jax.jit
def _error(state: Any, exact: Any) -> jax.Array:
    """In the L2 norm. After one step, Adam's first moment is a multiple of the gradient."""
    actual, exact = (widened(optax.tree.get(x, "mu")) for x in (state, exact))
    return optax.tree.norm(jax.tree.map(jnp.subtract, actual, exact)) / optax.tree.norm(exact)


def check_errors(name: str, errors: dict[str, float]) -> None:
    most = 2 * max(error for way, error in errors.items() if way != "ours")
    if not all(error <= min(most, _MOST_ERROR) for error in errors.values()):
        raise RuntimeError(f"{name} is wrong: its gradients' relative errors are {errors}.")


def prepare(model: cases.Model) -> Iterator[Row]:
    trained, rest = model.make_inputs()
    inputs = trained, rest, _OPTIMIZER.init(trained)
    with jax.default_matmul_precision("highest"):
        reference = jax.jit(functools.partial(_step, model.reference), compiler_options=UNTIMED)
        lowered = [reference.lower(*jax.eval_shape(widened, inputs))]
    ways = {"ours": model.ours} | model.peers
    lowered += [jax.jit(functools.partial(_step, loss)).lower(*inputs) for loss in ways.values()]
    exact_step, *steps = in_threads(jax.stages.Lowered.compile, lowered)
    return _measure(model, dict(zip(ways, steps, strict=True)), exact_step, inputs)


def _measure(model: cases.Model, steps: dict, reference: Callable, inputs: tuple) -> Iterator[Row]:
    _, exact = reference(*widened(inputs))
    errors = {way: float(_error(step(*inputs)[1], exact)) for way, step in steps.items()}
    check_errors(model.name, errors)
    calls = {way: functools.partial(step, *inputs) for way, step in steps.items()}
    times = median_milliseconds(calls, rounds=3, calls_per_round=2)
    for way, step in steps.items():
        yield {
            "case": model.name,
            "shape": model.shape,
            "way": way,
            "ms": times[way],
            "speed_up": times[way] / times["ours"],
            "peak_mib": bytes_on_a_device(step) / 2**20,
            "error": errors[way],
            "kernels_ms": kernel_milliseconds(step, inputs) if way == "ours" else {},
        }


def cells(row: Row) -> list[Any]:
    figures = f"{row['ms']:.1f}", f"{row['speed_up']:.2f}x", f"{row['peak_mib']:.0f}"
    return [row["case"], row["shape"], row["way"], *figures, f"{row['error']:.1%}"]


def _longest_kernels(rows: Sequence[Row]) -> str:
    def line(row: Row) -> list[str]:
        times = row["kernels_ms"]
        longest = itertools.islice(times.items(), _KERNELS_SHOWN)
        shares = (f"`{name}` {ms / sum(times.values()):.0%}" for name, ms in longest)
        return [row["case"], ", ".join(shares)]

    header = "| Model | Our step's longest kernels, by their share of its kernel time |\n|---|---|"
    return markdown(header, (line(row) for row in rows if row["way"] == "ours"))


def _jobs(small: bool) -> dict[str, cases.Model]:
    return {model.name: model for model in (cases.llama_layers(small), cases.mamba(small))}


_TABLE = table(HEADER, cells)
SUITE = Suite("models", _jobs, compiled_first(prepare), _TABLE, (_TABLE, _longest_kernels))
