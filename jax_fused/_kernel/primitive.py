"""A launch as a JAX primitive. Tracing it compiles nothing, so a function's calls can be listed."""

import functools
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jax_fused._kernel import barriers, planning
from jax_fused._kernel.arguments import KernelCall
from jax_fused._runtime.interpreter import INTERPRETER_TARGET
from jax_fused._runtime.plan import CALL_TARGET, call_attributes
from jax_fused._runtime.settings import Backend

_logger = logging.getLogger("jax_fused")

launch_p = Primitive("fused_launch")
launch_p.multiple_results = True


def calls_of(function: Callable, *types: Any) -> list[KernelCall]:
    return list(_calls_in(jax.make_jaxpr(function)(*types)))


def _calls_in(value: Any) -> Iterator[KernelCall]:
    for item in value if isinstance(value, tuple) else ():
        yield from _calls_in(item)
    for equation in getattr(value, "eqns", ()):
        if equation.primitive is launch_p:
            yield equation.params["call"]
        else:
            yield from _calls_in(tuple(equation.params.values()))


@launch_p.def_abstract_eval
def _result_types(*operands: Any, call: KernelCall, backend: Backend) -> list[Any]:
    return [jax.core.ShapedArray(x.array_type.shape, x.dtype) for x in call.results]


def _lower(context: Any, *values: Any, call: KernelCall, backend: Backend) -> Any:
    facts = {"kernel": call.name, "items": call.grid.total, "launcher": backend.launcher}
    _logger.debug("%(kernel)s: %(items)s work items (%(launcher)s)", facts, extra=facts)
    if backend.launcher == "jax-triton":
        from jax_fused._kernel import through_jax_triton

        return through_jax_triton.lower(context, values, call, backend)
    launcher = _interpret if backend.interpreted else _custom_call
    return mlir.lower_fun(functools.partial(launcher, call, backend))(context, *values)


def _interpret(call: KernelCall, backend: Backend, *arrays: jax.Array) -> Sequence[jax.Array]:
    from jax_fused._kernel.interpreter import interpret

    types = [buffer.array_type for buffer in call.results]
    if backend.launcher == "callback":
        plain = KernelCall.from_json(call.to_json())
        return jax.pure_callback(functools.partial(interpret, plain), types, *arrays)
    custom_call = jax.ffi.ffi_call(INTERPRETER_TARGET, types, input_output_aliases=call.aliases)
    return custom_call(*arrays, call=call.to_json())


def _custom_call(call: KernelCall, backend: Backend, *arrays: jax.Array) -> Sequence[jax.Array]:
    types = [buffer.array_type for buffer in call.results]
    fills = barriers.first_contents(call, arrays, backend.settings.poison_outputs)
    plan = planning.plan_launch(call, backend.target, prefilled=tuple(fills))
    aliases = {len(arrays) + i: call.outputs.index(x) for i, x in enumerate(fills)}
    # ffi_call declares row-major layouts for every operand and result.
    custom_call = jax.ffi.ffi_call(CALL_TARGET, types, input_output_aliases=call.aliases | aliases)
    pairs = zip(call.inputs, arrays, strict=True)
    inputs = [x if own.name in backend.weights else barriers.steadied(x) for own, x in pairs]
    return custom_call(*inputs, *barriers.apart(fills.values()), **call_attributes(plan))


mlir.register_lowering(launch_p, _lower)
