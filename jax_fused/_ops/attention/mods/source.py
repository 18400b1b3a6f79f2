"""Writes a program of scalars as a Triton function. kernels/mod_math.py has the names it calls."""

import collections
import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

from jax_fused._ops.attention.mods import jaxprs
from jax_fused._ops.attention.mods.jaxprs import Program, UnsupportedError

# The rough tanh is off by about 1e-5. Times this, a 16-bit output still hides it.
MOST_ROUGH_GAIN = 64

_TYPES = {
    "bool": "tl.int1",
    **{name: f"tl.{name}" for name in ("float16", "bfloat16", "float32")},
    **{f"{x}{bits}": f"tl.{x}{bits}" for x in ("int", "uint") for bits in (8, 16, 32, 64)},
}
_OPERATORS = {"add": "+", "add_any": "+", "sub": "-", "mul": "*", "and": "&", "or": "|", "xor": "^"}
_OPERATORS |= {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_OF_ANY = {
    **{name: f"{{0}} {operator} {{1}}" for name, operator in _OPERATORS.items()},
    **{name: f"{name}({{0}})" for name in ("sign", "square")},
    "abs": "tl.abs({0})",
    "clamp": "minimum(maximum({1}, {0}), {2})",
    "integer_pow": "integer_pow({0}, {y})",
    "max": "maximum({0}, {1})",
    "min": "minimum({0}, {1})",
    "neg": "-{0}",
}
_OF_INTEGERS = _OF_ANY | {
    **{x: f"{x}({{0}}, {{1}})" for x in ("div", "rem", "shift_left", "shift_right_logical")},
    "not": "~{0}",
    "shift_right_arithmetic": "shift_right_arithmetic({0}, {1})",
}
_OF_FLOATS = _OF_ANY | {
    **{name: f"tl.{name}({{0}})" for name in ("ceil", "cos", "erf", "exp", "exp2", "floor")},
    **{name: f"tl.{name}({{0}})" for name in ("log", "log2", "rsqrt", "sin")},
    **{name: f"{name}({{0}})" for name in ("expm1", "is_finite", "log1p")},
    "div": "tl.div_rn({0}, {1})",
    "fmuladd": "{0} * {1} + {2}",
    "logistic": "sigmoid({0})",
    "one_minus_square": "tl.fma(-{0}, {0}, 1.0)",
    "polynomial": "",  # It takes any number of operands.
    "pow": "power({0}, {1})",
    "round": "nearest({0}, {rounding_method:d})",
    "sqrt": "tl.sqrt_rn({0})",
    "tanh": "tanh({0}, False)",
}
ELEMENTWISE = {
    *_OF_INTEGERS,
    *_OF_FLOATS,
    "bitcast_convert_type",
    "convert_element_type",
    "select_n",
}
_KEEP_ERRORS = ("abs", "add", "add_any", "clamp", "max", "min", "neg", "select_n", "sub", "tanh")


def triton_source(name: str, parameters: Sequence[str], program: Program) -> str:
    """It takes the packed arrays, the work item and the tanh's kind, and then `parameters`."""
    numbers, lines, gains = itertools.count(), [], error_gains(program)

    def line(eqn: Any, *operands: Any) -> Sequence[Any]:
        if jaxprs.is_identity(eqn):
            return operands
        result = f"v{next(numbers)}"
        lines.append(f"{result} = {_expression(eqn, operands, gains[eqn.outvars[0]])}")
        return [result]

    results = jaxprs.evaluate(program, parameters, line)
    head = f"def {name}(floats, ints, work, is_rough: tl.constexpr, {', '.join(parameters)}):"
    return "\n    ".join([head, *lines, f"return ({', '.join(map(_atom, results))},)"]) + "\n"


def _type(dtype: np.dtype) -> str:
    if dtype.name not in _TYPES:
        raise UnsupportedError(f"the dtype {dtype.name}")
    return _TYPES[dtype.name]


def _atom(value: str | np.ndarray) -> str:
    if isinstance(value, str):
        return value
    number = value.item()
    text = repr(number) if math.isfinite(number) else f'float("{number}")'
    return f"tl.cast({text}, {_type(value.dtype)})"


def _is_float(dtype: np.dtype) -> bool:
    return jnp.issubdtype(dtype, jnp.floating)


def _converted(text: str, before: np.dtype, after: np.dtype) -> str:
    if before == after:
        return text
    if after.name == "bool":
        return f"({text}) != 0"
    if _is_float(before) and not _is_float(after):
        limits = jnp.iinfo(after)
        return f"to_integer({text}, {_type(after)}, {limits.min}, {limits.max})"
    return f"({text}).to({_type(after)})"


def _working(dtype: np.dtype) -> np.dtype:
    """Arithmetic on 16-bit floats is float32's, rounded. That on bools is int32's."""
    _type(dtype)
    return np.dtype("float32" if _is_float(dtype) else "int32" if dtype.name == "bool" else dtype)


def _expression(eqn: Any, operands: Sequence[str | np.ndarray], gain: float) -> str:
    name, texts = eqn.primitive.name, list(map(_atom, operands))
    dtypes, result = [x.aval.dtype for x in eqn.invars], eqn.outvars[0].aval.dtype
    working = list(map(_working, dtypes))
    if name == "fused_read":
        return f"read({eqn.params['array']}, {texts[0]}, work)"
    if name == "select_n":
        return _selection(texts[0], texts[1:])
    if name == "bitcast_convert_type":
        return f"{texts[0]}.to({_type(result)}, bitcast=True)"
    if name in ("and", "or", "xor", "not") and result.name == "bool":
        return f"{texts[0]} == 0" if name == "not" else _OF_ANY[name].format(*texts)
    texts = list(map(_converted, texts, dtypes, working))
    if name == "convert_element_type":
        return _converted(texts[0], working[0], result)
    template = (_OF_FLOATS if _is_float(dtypes[0]) else _OF_INTEGERS).get(name)
    if template is None:
        raise UnsupportedError(f"the primitive {name} on {dtypes[0].name}")
    if name == "polynomial":  # By Horner's rule. The first coefficient is the constant.
        template = functools.reduce(lambda rest, x: f"{x} + {{0}} * ({rest})", texts[:0:-1])
    if name == "tanh" and gain <= MOST_ROUGH_GAIN:
        template = "tanh({0}, is_rough)"
    if name == "div" and _is_float(result) and math.isfinite(gain):
        template = "{0} * tl.div_rn(1.0, {1})" if _is_moderate(operands[1]) else "{0} / {1}"
    text = template.format(*texts, **eqn.params)
    is_test = result.name == "bool" and name not in ("max", "min")
    return text if is_test else _converted(text, working[0], result)


def _is_moderate(divisor: str | np.ndarray) -> bool:
    return isinstance(divisor, np.ndarray) and 2.0**-100 < abs(divisor.item()) < 2.0**100


def _selection(which: str, cases: Sequence[str]) -> str:
    text = cases[0]
    for nth, case in enumerate(cases[1:], 1):
        text = f"tl.where({which}.to(tl.int32) >= {nth}, {case}, {text})"
    return text


def error_gains(program: Program) -> dict[Any, float]:
    """For each value, a bound on how much the first result magnifies its error.

    It is infinite unless the path is linear. So whatever reaches a comparison or becomes an index,
    as a bucket's logarithm does, takes no faster and rougher instruction.
    """
    gains: dict[Any, float] = collections.defaultdict(float)
    gains.update(dict.fromkeys(jaxprs.variables(program.outvars[:1]), 1.0))
    for eqn in reversed(program.eqns):
        gain = gains[eqn.outvars[0]]
        for operand in jaxprs.variables(eqn.invars):
            gains[operand] += gain and gain * _slope_bound(eqn)
    return gains


def _slope_bound(eqn: Any) -> float:
    name = eqn.primitive.name
    literals = [abs(float(x.val)) for x in eqn.invars if isinstance(x, Literal)]
    if name == "mul" and literals:
        return literals[0]
    if name == "div" and isinstance(eqn.invars[1], Literal) and literals[-1]:
        return 1 / literals[-1]
    keeps_float = name == "convert_element_type" and _is_float(eqn.outvars[0].aval.dtype)
    return 1.0 if name in _KEEP_ERRORS or keeps_float or jaxprs.is_identity(eqn) else math.inf
