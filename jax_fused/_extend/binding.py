"""`triton_call`: matches its arguments to a kernel's parameters, as jax-triton does."""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from jax_fused._extend import primitive
from jax_fused._extend.call import (
    TRITON_TYPES,
    Argument,
    Call,
    Constant,
    Pointer,
    Scalar,
    leaves,
    map_leaves,
)
from jax_fused._extend.digest import digest
from jax_fused._op.dispatch import make_request
from jax_fused._runtime.releases import require_triton

Grid = int | Sequence[int]

# Arguments of jax-triton that mean nothing here, each with the value that asks for nothing.
_REFUSED = {
    "cost_estimate": (None, "the call carries no data for a profiler"),
    "serialized_metadata": (b"", "the call carries no data for a profiler"),
    "custom_call_target_name": ("triton_kernel_call", "our own handler launches the kernel"),
    "has_side_effect": (False, "a call whose results are unused is dropped. Write to a Ref"),
    "compute_capability": (None, "the target comes from the GPU, or from jax_fused.compile_for"),
}
_DTYPES = {triton_type: np.dtype(name) for name, triton_type in TRITON_TYPES.items()}


def triton_call(
    *args: Any,
    kernel: Any,
    out_shape: Any = None,
    grid: Grid | Callable[[dict[str, Any]], Grid],
    out_type: Any = None,
    name: str = "",
    input_output_aliases: Mapping[int, int] | None = None,
    zeroed_outputs: Sequence[int] | Callable[[dict[str, Any]], Sequence[int]] = (),
    backend_options: Mapping[str, Any] | None = None,
    implementation: Literal["triton", "interpret"] | None = None,
    **kwargs: Any,
) -> Any:
    """Launches a Triton or Gluon kernel, with the arguments of `jax_triton.triton_call`.

    It works under `jit`, `vmap`, `shard_map` and `jax_fused.export`. It has no derivative, and is
    not partitioned: `define_op` adds both.

    Args:
      *args: the kernel's arguments. An array becomes a pointer to its entries in row-major order,
        and must not be written. A `jax.Ref` may be. A number is passed at run time, unless its
        parameter is a `tl.constexpr`. Tuples may hold any of these.
      kernel: a `triton.jit` or `gluon.jit` function. It may be wrapped in `triton.heuristics`, and
        in `triton.autotune` if the arguments leave one of its configs.
      out_shape: a pytree of objects with a shape and a dtype. Their pointers go, in order, to the
        parameters that have neither an argument nor a default.
      grid: up to three sizes, or a function from the arguments, by name, to those.
      out_type: another name for `out_shape`.
      name: of the call in profiles. The default is the kernel's.
      input_output_aliases: maps inputs to the outputs that start as them. If such outputs have no
        parameter of their own, inputs are counted over all arguments but constexprs, as in
        jax-triton 0.4. Otherwise only arrays are counted, as in 0.3.
      zeroed_outputs: the positions of outputs that start as 0, or a function like `grid`.
      backend_options: options of Triton's compiler, by name.
      implementation: None or "triton" for the GPU, or "interpret" for Triton's interpreter.
      **kwargs: more arguments of the kernel, or options of the compiler, such as `num_warps`.

    Returns:
      The outputs, in the structure of `out_shape`.
    """
    require_triton(load=True)
    from jax_fused._kernel import compat

    if implementation == "xla":
        raise ValueError('A bare kernel has no implementation="xla". define_op gives it one.')
    if (out_shape is None) == (out_type is None):
        raise TypeError("Pass one of out_shape and out_type. It may be ().")
    function, decorators = compat.undecorated(kernel)
    name, parameters = name or function.__name__, {x.name: x for x in function.params}
    given = function.signature.bind_partial(*args, **_taken(kwargs, parameters)).arguments
    options = _options(kwargs, backend_options or {}, compat.OPTION_NAMES)
    if kwargs and not callable(grid) and not callable(zeroed_outputs):
        raise TypeError(f"{', '.join(kwargs)}: neither a parameter of {name} nor a Triton option.")
    outputs, structure = jax.tree.flatten(out_type if out_shape is None else out_shape)
    results = [_type_of(f"output {i}", x) for i, x in enumerate(outputs)]

    buffers = _Buffers(results)
    given = {x: buffers.placed(parameters[x], given[x]) for x in parameters if x in given}
    supplied = {x for decorator in decorators for x in compat.names_set_by(decorator)}
    missing = [k for k, x in parameters.items() if not (k in given or x.has_default)]
    if constants := [k for k in missing if parameters[k].is_constexpr and k not in supplied]:
        raise TypeError(f"{name} needs a value for {', '.join(constants)}.")
    inputs = [x for k in given if not parameters[k].is_constexpr for x in leaves(given[k])]
    open_names = [k for k in missing if k not in supplied]
    given |= buffers.outputs_for(name, open_names, inputs, input_output_aliases or {})

    defaults = {k: x.default for k, x in parameters.items() if x.has_default}
    for decorator in decorators:
        added = compat.values_set_by(decorator, defaults, buffers.as_types(given) | options)
        given |= _taken(added, parameters)
        options |= added
    given = defaults | given
    named = kwargs | options | buffers.as_types(given)
    buffers.zero(zeroed_outputs(named) if callable(zeroed_outputs) else zeroed_outputs)

    arguments = {k: _argument(x, given[k], buffers.pointer) for k, x in parameters.items()}
    call = Call(
        function,
        digest(function, map_leaves(_constant_value, tuple(arguments.values()))),
        name,
        tuple(arguments.items()),
        tuple(_type_of("an input", x) for x in buffers.operands),
        tuple(buffers.results),
        tuple(buffers.aliases.items()),
        _sizes(grid(named) if callable(grid) else grid),
        tuple(sorted(options.items())),
    )
    found = primitive.bind(call, make_request(name, implementation, None), buffers.operands)
    for ref, result in buffers.refs:
        ref[...] = found[result]
    return jax.tree.unflatten(structure, found[: len(outputs)])


def _taken(values: dict[str, Any], names: Any) -> dict[str, Any]:
    """Moves some entries out of `values`."""
    return {name: values.pop(name) for name in list(values) if name in names}


def _options(kwargs: dict[str, Any], named: Mapping[str, Any], known: Mapping) -> dict[str, Any]:
    for name, value in _taken(kwargs, _REFUSED).items():
        if value != _REFUSED[name][0]:
            raise NotImplementedError(f"{name} is not supported: {_REFUSED[name][1]}.")
    names = set().union(*known.values())
    options = {name: x for name, x in _taken(kwargs, names).items() if x is not None}
    if unknown := named.keys() - names:
        raise TypeError(f"backend_options has {', '.join(sorted(unknown))}, which Triton lacks.")
    if twice := named.keys() & options.keys():
        raise TypeError(f"{', '.join(sorted(twice))} is both an argument and in backend_options.")
    pairs = (options | dict(named)).items()
    return {name: tuple(x.items()) if isinstance(x, dict) else x for name, x in pairs}


def _type_of(name: str, value: Any) -> jax.ShapeDtypeStruct:
    if not hasattr(value, "shape") or not hasattr(value, "dtype"):
        raise TypeError(f"{name} is {value!r}. It needs a shape and a dtype.")
    if str(value.dtype) not in TRITON_TYPES:
        raise TypeError(f"{name} has dtype {value.dtype}, which Triton lacks.")
    if any(map(jax.export.is_symbolic_dim, value.shape)):
        raise ValueError(f"{name} has the symbolic shape {value.shape}. Export each shape.")
    if jax.dtypes.canonicalize_dtype(value.dtype) != value.dtype:
        raise TypeError(f"{name} has dtype {value.dtype}, which needs jax_enable_x64.")
    return jax.ShapeDtypeStruct(value.shape, value.dtype)


def _sizes(grid: Grid) -> tuple[int, ...]:
    try:
        sizes = tuple(map(operator.index, grid if isinstance(grid, Sequence) else [grid]))
    except TypeError:
        sizes = (-1,)
    if len(sizes) > 3 or min(sizes, default=0) < 0:
        raise ValueError(f"grid={grid!r} must be up to three static sizes.")
    return sizes + (1,) * (3 - len(sizes))


class _Slot:
    """An operand or a result, before it is known how many operands there are."""

    def __init__(self, index: int, is_result: bool) -> None:
        self.index, self.is_result = index, is_result


class _Buffers:
    """Collects a call's arrays. All that the kernel may write are results."""

    def __init__(self, results: list[jax.ShapeDtypeStruct]) -> None:
        self.operands: list[jax.Array] = []
        self.results, self.outputs = results, len(results)
        self.aliases: dict[int, int] = {}
        self.refs: list[tuple[Any, int]] = []

    def placed(self, parameter: Any, argument: Any) -> Any:
        """With a slot in place of each array."""

        def place(value: Any) -> Any:
            if not isinstance(value, jax.Ref | jax.Array | np.ndarray):
                return value
            if parameter.is_constexpr:
                raise TypeError(f"{parameter.name} is a constexpr, but got an array or a tracer.")
            slot = _Slot(len(self.operands), is_result=False)
            if any(value is ref for ref, _ in self.refs):
                raise ValueError(f"{parameter.name} is a Ref that the call has already.")
            self.operands.append(value[...] if isinstance(value, jax.Ref) else jnp.asarray(value))
            array_type = _type_of(parameter.name, self.operands[-1])
            if isinstance(value, jax.Ref):
                self.aliases[slot.index] = len(self.results)
                self.refs.append((value, len(self.results)))
                self.results.append(array_type)
            return slot

        return map_leaves(place, argument)

    def outputs_for(
        self, kernel: str, names: list[str], inputs: list[Any], aliases: Mapping[int, int]
    ) -> dict[str, _Slot]:
        """Gives the outputs to the parameters that have no argument."""
        own = list(range(self.outputs))
        if len(names) == self.outputs:
            inputs = [x for x in inputs if isinstance(x, _Slot)]
        else:
            own = [i for i in own if i not in aliases.values()]
        if len(names) != len(own):
            raise TypeError(
                f"{kernel} has no argument for {names}, but there are {len(own)} outputs for them."
            )
        for source, result in aliases.items():
            slot = inputs[source] if source in range(len(inputs)) else None
            is_free = result in range(self.outputs) and result not in self.aliases.values()
            if not is_free or not isinstance(slot, _Slot) or slot.index in self.aliases:
                raise ValueError(f"input_output_aliases={aliases} must pair arrays with outputs.")
            if self._type(slot) != self.results[result]:
                raise ValueError(
                    f"Input {source} is {self._type(slot)}, so it cannot be aliased to output "
                    f"{result}, which is {self.results[result]}."
                )
            self.aliases[slot.index] = result
        return {name: _Slot(i, is_result=True) for name, i in zip(names, own, strict=True)}

    def zero(self, outputs: Sequence[int]) -> None:
        if not all(i in range(self.outputs) for i in outputs):
            raise ValueError(f"zeroed_outputs={outputs}, but there are {self.outputs} outputs.")
        sources = {result: operand for operand, result in self.aliases.items()}
        for result in set(outputs):
            operand = sources.get(result, len(self.operands))
            zeros = jnp.zeros(self.results[result].shape, self.results[result].dtype)
            self.operands[operand : operand + 1], self.aliases[operand] = [zeros], result

    def as_types(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """What a grid's function or a heuristic sees."""
        return {
            name: map_leaves(lambda x: self._type(x) if isinstance(x, _Slot) else x, argument)
            for name, argument in arguments.items()
        }

    def pointer(self, slot: _Slot) -> Pointer:
        result = slot.index if slot.is_result else self.aliases.get(slot.index)
        return Pointer(slot.index if result is None else len(self.operands) + result)

    def _type(self, slot: _Slot) -> jax.ShapeDtypeStruct:
        return _type_of("an array", (self.results if slot.is_result else self.operands)[slot.index])


def _argument(parameter: Any, argument: Any, pointer: Callable[[_Slot], Pointer]) -> Argument:
    """Integers are specialised as in Triton: 1 is a constant, and multiples of 16 are promised."""
    if parameter.is_constexpr:
        return Constant(argument)

    def converted(value: Any) -> Argument:
        if isinstance(value, _Slot):
            return pointer(value)
        if not isinstance(value, int | float | np.generic):
            return Constant(_checked_constant(parameter.name, value))
        annotated = _DTYPES.get(parameter.annotation_type)
        dtype, specialises = annotated or _dtype_of(value), not parameter.do_not_specialize
        if dtype.kind in "iu" and not (float(value).is_integer() and _holds(dtype, value)):
            raise ValueError(f"{parameter.name}={value!r} does not fit in {dtype}.")
        if specialises and dtype.kind in "iu" and value == 1 and annotated is None:
            return Constant(1)
        return Scalar.of(value, dtype, specialises and not parameter.do_not_specialize_on_alignment)

    return map_leaves(converted, argument)


def _checked_constant(name: str, value: Any) -> Any:
    if "TensorDescriptor" in type(value).__name__:
        raise NotImplementedError(
            f"{name} is a host TensorDescriptor, which is not supported. Pass the array, and call "
            "make_tensor_descriptor in the kernel."
        )
    if not isinstance(value, str | None) and not type(value).__module__.startswith("triton."):
        raise TypeError(f"{name} is a {type(value).__name__}. Pass an array, a number or a tuple.")
    return value


def _dtype_of(value: Any) -> np.dtype:
    if isinstance(value, float):  # As in jax-triton, float64 is for what float32 cannot hold.
        limits = np.finfo(np.float32)
        is_wide = (
            math.isfinite(value)
            and value
            and not float(limits.tiny) <= abs(value) <= float(limits.max)
        )
        return np.dtype(np.float64 if is_wide else np.float32)
    if isinstance(value, np.generic | bool):
        return np.dtype(type(value))
    return np.dtype(next((x for x in (np.int32, np.int64) if _holds(x, value)), np.uint64))


def _holds(dtype: Any, value: Any) -> bool:
    return np.iinfo(dtype).min <= value <= np.iinfo(dtype).max


def _constant_value(argument: Argument) -> Any:
    return [argument.value] if isinstance(argument, Constant) else None
