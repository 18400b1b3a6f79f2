"""`triton_call`: matches its arguments to a kernel's parameters, as jax-triton does."""

import collections
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import jax

from jax_fused._extend import primitive
from jax_fused._extend.arguments import as_argument
from jax_fused._extend.buffers import Buffers, type_of
from jax_fused._extend.call import (
    Argument,
    Call,
    Constant,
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


def triton_call(
    *args: Any,
    kernel: Any,
    out_shape: Any = None,
    grid: Grid | Callable[[Mapping[str, Any]], Grid],
    out_type: Any = None,
    name: str = "",
    input_output_aliases: Mapping[int, int] | None = None,
    zeroed_outputs: Sequence[int] | Callable[[Mapping[str, Any]], Sequence[int]] = (),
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
    outputs, structure = jax.tree.flatten(out_type if out_shape is None else out_shape)
    results = [type_of(f"output {i}", x) for i, x in enumerate(outputs)]

    buffers = Buffers(results)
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
    named = _Watched(kwargs | options | buffers.as_types(given))
    sizes = _sizes(grid(named) if callable(grid) else grid)
    buffers.zero(zeroed_outputs(named) if callable(zeroed_outputs) else zeroed_outputs)
    if unused := ", ".join(x for x in kwargs if x not in named.read):
        raise TypeError(f"{unused}: no parameter of {name}, no Triton option, and unread by grid.")

    arguments = {k: as_argument(x, given[k], buffers.pointer) for k, x in parameters.items()}
    call = Call(
        function,
        digest(function, map_leaves(_constant_value, tuple(arguments.values()))),
        name,
        tuple(arguments.items()),
        tuple(type_of("an input", x) for x in buffers.operands),
        tuple(buffers.results),
        tuple(buffers.aliases.items()),
        sizes,
        tuple(sorted(options.items())),
    )
    found = primitive.bind(call, make_request(name, implementation, None), buffers.operands)
    for ref, result in buffers.refs:
        ref[...] = found[result]
    return jax.tree.unflatten(structure, found[: len(outputs)])


class _Watched(collections.UserDict):
    """Notes what is read, so that a keyword for the grid alone can be told from a misspelt one."""

    def __init__(self, entries: dict[str, Any]) -> None:
        super().__init__(entries)
        self.read: set[str] = set()

    def __getitem__(self, name: str) -> Any:
        self.read.add(name)
        return super().__getitem__(name)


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


def _sizes(grid: Grid) -> tuple[int, ...]:
    try:
        sizes = tuple(map(operator.index, grid if isinstance(grid, Sequence) else [grid]))
    except TypeError:
        sizes = (-1,)
    if len(sizes) > 3 or min(sizes, default=0) < 0:
        raise ValueError(f"grid={grid!r} must be up to three static sizes.")
    return sizes + (1,) * (3 - len(sizes))


def _constant_value(argument: Argument) -> Any:
    return [argument.value] if isinstance(argument, Constant) else None
