"""The primitive behind `triton_call`: its result types, vmap, and lowering for a platform."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jax_fused._extend.call import Call, Vmap
from jax_fused._kernel import barriers
from jax_fused._op import explicit
from jax_fused._op.dispatch import Request, backend_for
from jax_fused._op.primitive import register_lowerings, run_eagerly
from jax_fused._runtime.interpreter import INTERPRETER_TARGET, python_call
from jax_fused._runtime.plan import CALL_TARGET, call_attributes
from jax_fused._runtime.settings import Backend
from jax_fused._runtime.targets import KernelsUnavailableError

_call_p = Primitive("fused_triton_call")
_call_p.multiple_results = True


def bind(call: Call, request: Request, operands: Sequence[jax.Array]) -> list[jax.Array]:
    aligned = explicit.aligned({str(i): x for i, x in enumerate(operands)})
    return _call_p.bind(*aligned.values(), call=call, request=request)


@_call_p.def_abstract_eval
def _result_types(*operands: Any, call: Call, request: Request) -> list[Any]:
    results = call.buffers[len(operands) :]
    mesh = explicit.mesh_of({str(i): x for i, x in enumerate(operands)})
    for x in operands:
        if any(mesh.shape[name] > 1 for names in explicit.axis_names(x) for name in names):
            raise ValueError(
                f"{call.name} got {x.str_short(True)}, but a kernel sees one device's memory. "
                "Call it inside shard_map, or give it a rule with define_op."
            )
    first = operands[0] if operands else jax.core.ShapedArray((), jnp.int32)
    whole = jax.NamedSharding(mesh, jax.P())
    return [
        first.update(shape=x.shape, dtype=x.dtype, sharding=whole, weak_type=False) for x in results
    ]


def _batch(
    operands: Sequence[jax.Array], axes: Sequence[int | None], *, call: Call, request: Request
) -> tuple[Sequence[jax.Array], list[int]]:
    size = next(x.shape[axis] for x, axis in zip(operands, axes, strict=True) if axis is not None)
    pairs = zip(operands, axes, strict=True)
    arrays = [x if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in pairs]
    is_mapped = [axis is not None for axis in axes] + [True] * len(call.results)
    for written, _ in call.aliases:
        if not is_mapped[written]:  # Each element needs its own copy.
            arrays[written], is_mapped[written] = jax.lax.broadcast(arrays[written], [size]), True
    wider = dataclasses.replace(call, vmaps=(Vmap(size, tuple(is_mapped)), *call.vmaps))
    return _call_p.bind(*arrays, call=wider, request=request), [0] * len(call.results)


def _refuse_derivative(*_: Any, call: Call, request: Request) -> NoReturn:
    raise NotImplementedError(
        f"{call.name} is a bare kernel, which has no derivative. Use define_op or jax.custom_vjp."
    )


def _lower(platform: str | None, context: Any, *values: Any, call: Call, request: Request) -> Any:
    backend = _backend(call, request, platform)
    return mlir.lower_fun(functools.partial(_launch, call, backend))(context, *values)


def _backend(call: Call, request: Request, platform: str | None) -> Backend:
    if request.settings.backend is not None and request.implementation is None:
        backend = request.settings.backend
    else:
        try:
            backend = backend_for(request, platform)
        except KernelsUnavailableError as error:
            raise KernelsUnavailableError(f"{call.name} cannot run: {error}") from error
    if backend.launcher == "jax-triton":
        raise KernelsUnavailableError(
            f"{call.name} needs the native launcher, but jax-triton is in use. "
            "Call jax_triton.triton_call itself."
        )
    return backend


def _launch(call: Call, backend: Backend, *arrays: jax.Array) -> Sequence[jax.Array]:
    types, aliases = call.buffers[len(arrays) :], dict(call.aliases)
    if call.elements * math.prod(call.grid) == 0 or not any(x.size for x in types):
        firsts = {result: arrays[operand] for operand, result in call.aliases}
        return [firsts.get(i, jnp.zeros(x.shape, x.dtype)) for i, x in enumerate(types)]
    with jax.named_scope(call.name):
        if backend.interpreted:
            return _interpret(call, backend, arrays)
        from jax_fused._extend.compiler import plan_launch

        plan = plan_launch(call, backend)
        scratch = [
            jax.ShapeDtypeStruct((n,), jnp.uint8) for n in plan.buffer_bytes[len(call.buffers) :]
        ]
        firsts = dict(zip(aliases, barriers.apart(arrays[i] for i in aliases), strict=True))
        inputs = (firsts[i] if i in firsts else barriers.steadied(x) for i, x in enumerate(arrays))
        custom_call = jax.ffi.ffi_call(CALL_TARGET, types + scratch, input_output_aliases=aliases)
        results = custom_call(*inputs, **call_attributes(plan))
        return jax.lax.optimization_barrier(results[: len(types)])


def _interpret(call: Call, backend: Backend, arrays: Sequence[jax.Array]) -> Sequence[jax.Array]:
    from jax_fused._extend.interpreter import interpreter_for

    types, run = call.buffers[len(arrays) :], interpreter_for(call)
    if backend.launcher == "callback":
        return jax.pure_callback(run, types, *arrays)
    name = python_call(run, call.buffers[: len(arrays)], types)
    return jax.ffi.ffi_call(INTERPRETER_TARGET, types)(*arrays, call=name)


batching.primitive_batchers[_call_p] = _batch
ad.primitive_jvps[_call_p] = _refuse_derivative
_call_p.def_impl(functools.partial(run_eagerly, _call_p))
register_lowerings(_call_p, _lower)
