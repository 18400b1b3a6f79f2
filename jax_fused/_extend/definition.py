"""`define_op`: makes a user's reference, kernel and axes into an op like our own."""

import dataclasses
import functools
import inspect
import uuid
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jax_fused._extend.axes import Axes, match_sizes
from jax_fused._extend.digest import digest
from jax_fused._op import checks
from jax_fused._op.apply import apply, by_op
from jax_fused._op.derivative import pulling_back
from jax_fused._op.dispatch import Implementation, Request, make_request
from jax_fused._op.op import Definition, Op
from jax_fused._op.rule import Arrays, Operand, Result, Rule
from jax_fused._runtime.settings import Backend, override_settings

_PROCESS = uuid.uuid4().hex


def define_op(
    name: str,
    *,
    reference: Callable[..., Any],
    kernel: Callable[..., Any],
    axes: str,
    shardable: str = "",
    summed: str = "",
    weights: Collection[str] = (),
    backward: Callable[..., Any] | None = None,
    residuals: int = 0,
) -> Callable[..., Any]:
    """Makes an op with gradients, `vmap`, sharding, export, and the `implementation` argument.

    Args:
      name: in jaxprs, errors and logs, and for `jax.checkpoint`'s policies.
      reference: the op in plain JAX. Its positional parameters are arrays, and its keyword-only
        ones are hashable options. It returns an array or a tuple of them. It is the XLA path.
      kernel: takes and returns the same for one shard, by calling `triton_call`.
      axes: a letter for each axis of each operand and result, as in einsum: `"...d,d->...d"`.
      shardable: the axes that may be split over devices, such as `"..."`. Each must stand for
        independent work, in which zeros add nothing to any sum.
      summed: the shardable axes that some result lacks. Each such result must be a sum over them.
      weights: the operands that may be gathered where their sharding does not fit, as for FSDP.
      backward: takes the operands, the residuals, the cotangent of each float output, and the
        options. For one shard, it returns the gradient of each float operand. The default is
        JAX's derivative of `reference`.
      residuals: how many of the last results are only for `backward`. Callers do not get them.

    Returns:
      A function with `reference`'s parameters and `implementation`.
    """
    signature, parsed = inspect.signature(reference), Axes.parsed(axes, shardable, summed)
    parameters = signature.parameters.values()
    names = tuple(x.name for x in parameters if x.kind <= x.POSITIONAL_OR_KEYWORD)
    is_variadic = any(x.kind in (x.VAR_POSITIONAL, x.VAR_KEYWORD) for x in parameters)
    if (
        is_variadic
        or len(names) != len(parsed.operands)
        or "implementation" in signature.parameters
    ):
        raise TypeError(
            f"reference{signature} must name {len(parsed.operands)} arrays, as axes={axes!r} does, "
            'and then keyword-only options other than "implementation".'
        )
    if isinstance(weights, str) or not set(weights) <= set(names):
        raise ValueError(f"weights={weights!r} must be a list of names among {names}.")
    if residuals not in range(len(parsed.results)) or (residuals and backward is None):
        raise ValueError(f"residuals={residuals!r} must leave an output, and needs backward.")
    user_op = _UserOp(name, reference, kernel, backward, names, parsed, tuple(weights), residuals)

    @functools.wraps(reference)
    def op(*args: Any, implementation: Implementation | None = None, **kwargs: Any) -> Any:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        arrays = [checks.array(*x) for x in zip(names, bound.args, strict=True)]
        for option, value in bound.kwargs.items():
            if not isinstance(value, Hashable) or isinstance(value, jax.Array):
                raise TypeError(f"{option}={value!r} must be hashable. Under jit, make it static.")
        # An interpreted launch lives in this process, so no other may find it in JAX's cache.
        process = _PROCESS if implementation == "interpret" else None
        code = digest(reference, kernel, backward, bound.kwargs, process)
        options = _Options(code, tuple(bound.kwargs.items()))
        return _run(user_op, options, make_request(name, implementation, None), *arrays)

    op.__name__ = op.__qualname__ = name
    choice = inspect.Parameter("implementation", inspect.Parameter.KEYWORD_ONLY, default=None)
    op.__signature__ = signature.replace(parameters=[*parameters, choice])  # type: ignore[attr-defined]
    return op


@dataclasses.dataclass(frozen=True)
class _Options:
    code: str  # A digest, so that JAX's caches notice an edit.
    values: tuple[tuple[str, Any], ...]


@dataclasses.dataclass(frozen=True, eq=False)
class _UserOp:
    name: str
    reference: Callable[..., Any]
    kernel: Callable[..., Any]
    backward: Callable[..., Any] | None
    parameters: tuple[str, ...]
    axes: Axes
    weights: tuple[str, ...]
    residuals: int

    # In a rule, a name that starts with "d_" is a derivative's. These cannot.
    @property
    def operands(self) -> list[str]:
        return [f"operand {name}" for name in self.parameters]

    @property
    def results(self) -> list[str]:
        return [f"result {i}" for i in range(len(self.axes.results))]

    @property
    def outputs(self) -> list[str]:
        return self.results[: len(self.results) - self.residuals]

    @functools.cached_property
    def definition(self) -> Definition:
        saved, name = self.results[len(self.outputs) :], f"{self.name}_backward"
        derived = pulling_back(self._reference, *saved)
        if self.backward is None:
            backward = Definition.without_kernel(name, derived)
        else:
            backward = Definition(name, derived, self._backward)
        return Definition(self.name, self._reference, self._kernel, by_op(backward))

    def rule(self, options: _Options, arrays: Sequence[jax.Array]) -> Rule:
        axes = self.axes.for_shapes(self.parameters, arrays)
        operands = tuple(
            Operand(name, term, is_weight=own in self.weights)
            for name, own, term in zip(self.operands, self.parameters, axes.operands, strict=True)
        )
        given = dict(zip(self.operands, arrays, strict=True))
        sizes = Rule(operands, (), "").sizes(given)
        known, results = set(sizes), []
        found = self._result_types(options, given)
        for (name, x), term in zip(found.items(), axes.results, strict=True):
            match_sizes(f"The reference of {self.name} is wrong: {name}", term, x.shape, sizes)
            summed = "".join(letter for letter in axes.shardable if letter not in term)
            is_output = name in self.outputs
            results.append(Result(name, term, x.dtype, summed, not is_output, is_output))
        own = tuple(x for x in sizes.items() if x[0] not in known)
        return Rule(operands, tuple(results), axes.shardable, own)

    def _result_types(self, options: _Options, arrays: Arrays) -> dict[str, Any]:
        types = {name: jax.ShapeDtypeStruct(x.shape, x.dtype) for name, x in arrays.items()}
        found = jax.eval_shape(lambda x: self._reference(options, **x), types)
        return {name: found[name] for name in self.results}

    def _reference(self, options: _Options, **arrays: jax.Array) -> Arrays:
        found = self.reference(*map(arrays.get, self.operands), **dict(options.values))
        return self._named("reference", self.results, found)

    def _kernel(self, backend: Backend, options: _Options, _: Any, **arrays: jax.Array) -> Arrays:
        with override_settings(backend=backend):
            found = self.kernel(*map(arrays.get, self.operands), **dict(options.values))
        return self._checked("kernel", self._result_types(options, arrays), found)

    def _backward(self, backend: Backend, options: _Options, _: Any, **arrays: jax.Array) -> Arrays:
        assert self.backward is not None
        names = [*self.operands, *self.results[len(self.outputs) :]]
        names += [f"d_{x}" for x in self.outputs if f"d_{x}" in arrays]
        with override_settings(backend=backend):
            found = self.backward(*map(arrays.get, names), **dict(options.values))
        floats = (x for x in self.operands if jnp.issubdtype(arrays[x].dtype, jnp.floating))
        return self._checked("backward", {f"d_{x}": arrays[x] for x in floats}, found)

    def _named(self, part: str, names: Collection[str], found: Any) -> Arrays:
        found = found if isinstance(found, tuple | list) else [found]
        if len(found) != len(names) or not all(isinstance(x, jax.Array) for x in found):
            kinds = [type(x).__name__ for x in found]
            raise TypeError(
                f"The {part} of {self.name} must give {len(names)} arrays, not {kinds}."
            )
        return dict(zip(names, found, strict=True))

    def _checked(self, part: str, expected: Mapping[str, Any], found: Any) -> Arrays:
        found = self._named(part, expected, found)
        for name, x in found.items():
            if (x.shape, x.dtype) != (expected[name].shape, expected[name].dtype):
                raise TypeError(
                    f"The {part} of {self.name} gives {x.dtype}{list(x.shape)} for {name}, which "
                    f"must be {expected[name].dtype}{list(expected[name].shape)}."
                )
        return found


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _run(op: _UserOp, options: _Options, request: Request, *arrays: jax.Array) -> Any:
    call = Op(op.definition, op.rule(options, arrays), options, request)
    found = apply(call, dict(zip(op.operands, arrays, strict=True)))
    outputs = tuple(found[name] for name in op.outputs)
    return outputs if len(outputs) > 1 else outputs[0]
