"""Plans and launches the gated delta rule's kernels for one shard. op.py has the shapes.

Forward, `delta_prepare` solves every chunk on its own, and `delta_scan` carries the state through
them. Backward, both run again, the scan in reverse, and `delta_gradients` then takes every chunk.
"""

from collections.abc import Collection

import jax
import jax.numpy as jnp

from jax_fused._kernel.arguments import cdiv
from jax_fused._kernel.launch import like
from jax_fused._op.rule import Arrays
from jax_fused._ops.scan.common.decays import by_step
from jax_fused._ops.scan.common.documents import CONTINUES, marks_by_kernel, without_padding
from jax_fused._ops.scan.common.slots import Documents, launch_in_pool
from jax_fused._ops.scan.delta import configs, configs_sm90
from jax_fused._ops.scan.delta.call import Call
from jax_fused._ops.scan.delta.launch_scan import prepare, scan_inputs, through_time
from jax_fused._ops.scan.delta.options import Options
from jax_fused._ops.scan.delta.reference import inverse_norm
from jax_fused._runtime.settings import Backend


def forward(
    backend: Backend, options: Options, wanted: Collection[str], **arrays: jax.Array
) -> Arrays:
    marks = marks_by_kernel(backend, arrays.get("segment_ids"), options.time)
    call = Call.of(backend, options, arrays, marks, reverse=False)
    return through_time(call, saves="checkpoints" in wanted)


def in_pool(
    backend: Backend, options: Options, wanted: Collection[str], **arrays: jax.Array
) -> Arrays:
    """The scan reads the values and writes y where they lie. The rest is cut into pieces."""
    config, value = configs.SCAN.config(backend, arrays), arrays["value"]
    documents = Documents.of(arrays, config.chunk)
    layout = documents.for_kernel(config.chunk)
    cut = {name: documents.in_one_row(arrays[name]) for name in ("query", "key", "g", "beta")}
    marks = jnp.minimum(layout["marks"], CONTINUES)
    call = Call.of(backend, options, arrays | cut, marks, reverse=False)
    inputs = scan_inputs(call, prepare(call)) | layout
    return launch_in_pool(
        configs.SCAN,
        backend,
        config,
        (*value.shape[2:4], cdiv(value.shape[4], config.block_v)),
        inputs | {"initial_state": arrays["initial_state"]},
        like(value),
        reverse=False,
        tf32=call.tf32,
    )


def backward(
    backend: Backend, options: Options, wanted: Collection[str], **arrays: jax.Array
) -> Arrays:
    marks = marks_by_kernel(backend, arrays.get("segment_ids"), options.time)
    call = Call.of(backend, options, arrays, marks, reverse=True)
    scanned = through_time(call, saves=True)
    found = _gradients(call, scanned)
    for name, part in ("beta", "d_beta"), ("g", "d_exponent"):
        if part in found:
            found[f"d_{name}"] = by_step(found[part], arrays[name].shape[1]).astype(
                arrays[name].dtype
            )
    for name in ("query", "key"):
        found[f"d_{name}"] = _through_norm(options, found[f"d_{name}"], arrays[name], marks)
    return found | {"d_initial_state": scanned["final_state"]}


def _gradients(call: Call, scanned: Arrays) -> Arrays:
    value, size, solved = call.arrays["value"], call.state[2], scanned["solved"]
    terms, chunk = solved.shape[4:6]
    inputs = call.pick("decays", "marks", "checkpoints", "errors", "d_y") | {
        "norms": scanned["norms"],
        "solved": solved,
        "d_errors": scanned["y"],
        "d_checkpoints": scanned["checkpoints"],
    }
    kernel = call.first_of(configs_sm90.GRADIENTS, configs.GRADIENTS)
    like_keys = jax.ShapeDtypeStruct((*value.shape[:4], size), value.dtype)
    outputs = {"d_value": like(value), "d_beta": call.by_chunk(chunk)}
    last = {"d_query": like_keys, "d_key": like_keys}
    if call.channel_g is None:
        outputs |= last | {"d_exponent": call.by_chunk(chunk)}
        return call.launch(kernel, call.grid, inputs | call.pick("query", "key"), outputs)
    between = {
        **dict.fromkeys(["d_reading_query", "d_reading_key", "d_writing_key"], like_keys),
        "d_pairs": call.by_chunk(terms + 1, chunk, chunk, dtype=value.dtype),
        "d_kept": call.by_chunk(size),
    }
    found = call.launch(kernel, call.grid, inputs, outputs | between)
    inputs = call.pick("query", "key", "g", "marks") | {name: found[name] for name in between}
    inputs["kept"] = scanned["kept"]
    kernel = call.first_of(configs_sm90.CHANNEL_GRADIENTS, configs.CHANNEL_GRADIENTS)
    grid = (*call.grid, cdiv(size, kernel.config(call.backend, call.arrays).block_k))
    return found | call.launch(kernel, grid, inputs, last | {"d_g": like(call.channel_g)})


def _through_norm(
    options: Options, by_head: jax.Array, x: jax.Array, marks: jax.Array | None
) -> jax.Array:
    """The kernel gives a gradient for each value head, in which the norm is a constant."""
    gradient = by_head.sum(3, dtype=jnp.float32)
    if options.normalize_qk:
        unit = without_padding(x, marks).astype(jnp.float32)
        unit *= inverse_norm(unit)
        gradient -= unit * (unit * gradient).sum(-1, keepdims=True)
    return gradient.astype(x.dtype)
