"""A digest of users' code as it is now, with all that it refers to.

Triton takes a kernel's key once, so it misses a helper that a notebook defines again. It also
misses a constant that is read from another module.
"""

import dataclasses
import functools
import hashlib
import sys
import types
from collections.abc import Iterator
from typing import Any

# Their code is covered by their version, which every cache's key has.
_LIBRARIES = {"jax", "jax_fused", "jaxlib", "numpy", "triton", *sys.stdlib_module_names}
# Where `triton.jit`, `tl.constexpr`, Triton's decorators and `functools.wraps` keep their object.
_WRAPPED = ("fn", "value", "values", "configs", "__wrapped__")


def digest(*values: Any) -> str:
    hasher, seen, waiting = hashlib.sha256(), {}, list(values)
    while waiting:
        value = waiting.pop()
        is_new = not callable(value) or id(value) not in seen  # Functions may refer to each other.
        seen[id(value)] = value
        for part in _parts(value, waiting) if is_new else [_name(value)]:
            hasher.update(f"{part}\0".encode())
    return hasher.hexdigest()


def _name(value: Any) -> str:
    return f"{getattr(value, '__module__', '')}.{getattr(value, '__qualname__', '')}"


def _is_library(module: str | None) -> bool:
    return (module or "").partition(".")[0] in _LIBRARIES


def _parts(value: Any, waiting: list) -> Iterator[Any]:
    """Describes `value` itself, and adds what it holds to `waiting`."""
    yield _name(type(value))
    if isinstance(value, tuple | list):
        yield len(value), getattr(value, "_fields", None)
        waiting += value
    elif isinstance(value, dict):
        waiting.append(list(value.items()))
    elif isinstance(value, types.CodeType):
        yield value.co_code, value.co_names, value.co_varnames
        waiting.append(value.co_consts)
    elif isinstance(value, functools.partial):
        waiting += [value.func, value.args, value.keywords]
    elif isinstance(value, types.MethodType):
        waiting.append(value.__func__)
    elif isinstance(value, type | types.FunctionType):
        yield _name(value)
        if not _is_library(value.__module__):
            waiting += _referred_to(value)
    elif wrapped := [getattr(value, name) for name in _WRAPPED if hasattr(value, name)]:
        yield getattr(value, "src", None), getattr(value, "noinline", None)
        waiting += wrapped
    elif dataclasses.is_dataclass(value):
        waiting.append([getattr(value, field.name) for field in dataclasses.fields(value)])
    else:
        yield repr(value)


def _referred_to(definition: type | types.FunctionType) -> Iterator[Any]:
    if isinstance(definition, type):
        yield from filter(_is_code, vars(definition).values())
        return
    yield from (definition.__code__, definition.__defaults__, definition.__kwdefaults__)
    names = sorted(_names(definition.__code__))
    found = [definition.__globals__[x] for x in names if x in definition.__globals__]
    found += [x.cell_contents for x in definition.__closure__ or () if x != types.CellType()]
    modules = set()
    for value in found:  # It grows, by the attributes of modules and the entries of tables.
        if isinstance(value, types.ModuleType):
            if value not in modules and not _is_library(value.__name__):
                modules.add(value)
                found += [vars(value)[x] for x in names if x in vars(value)]
        elif isinstance(value, dict | list):  # Their other entries may change with every call.
            yield from filter(callable, value.values() if isinstance(value, dict) else value)
        elif _is_code(value):
            yield value


def _names(code: types.CodeType) -> set[str]:
    inner = (_names(x) for x in code.co_consts if isinstance(x, types.CodeType))
    return set(code.co_names).union(*inner)


def _is_code(value: Any) -> bool:
    """Whether a program may be built from it. Arrays and other state are not."""
    is_triton = type(value).__module__.startswith("triton.")
    return is_triton or callable(value) or isinstance(value, int | float | str | tuple | None)
