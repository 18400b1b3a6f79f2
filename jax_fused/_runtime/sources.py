"""Digests of this package's source, for cache keys. They import no kernel and no Triton.

Kernels are imported late, so the source is read once, when the package is imported. An upgrade
under a running process then cannot give new code an old key.
"""

import ast
import functools
import hashlib
import pathlib
from collections.abc import Iterable, Iterator

from jax_fused._runtime.releases import toolchain

_PACKAGE = pathlib.Path(__file__).parents[1]
_COMPILER_LAYERS = ("jax_fused._kernel.", "jax_fused._runtime.", "jax_fused._device.compat")

_Definition = tuple[str, str]  # A module, and a name at its top level.


def _read_modules() -> dict[str, bytes]:
    return {
        ".".join(
            ("jax_fused", *path.relative_to(_PACKAGE).with_suffix("").parts)
        ): path.read_bytes()
        for path in sorted(_PACKAGE.rglob("*.py"))
    }


_IMPORTED = _read_modules()


def is_as_imported() -> bool:
    return _read_modules() == _IMPORTED


def package_digest() -> str:
    """Covers all of the package, heuristics included, and the toolchain."""
    return _digest([toolchain(), source_digest()])


def source_digest() -> str:
    return _modules_digest(("jax_fused.",))


def compiler_digest() -> str:
    """Covers what turns any kernel into a custom call, and no kernel."""
    return _digest([toolchain(), _modules_digest(_COMPILER_LAYERS)])


@functools.cache
def function_digest(source: str) -> str | None:
    """Covers the function "module:name" and each definition that it reaches, but no comment.

    In the place of the name may be new source, which is then part of the key itself. None for a
    function outside this package, whose edits would go unseen.
    """
    module, _, text = source.partition(":")
    if module not in _IMPORTED:
        return None
    names = {node.id for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Name)}
    definitions = sorted(set().union(*(reached(module, name) for name in names)))
    return _digest((x, list(map(ast.dump, _statements(x)))) for x in definitions)


def reached(module: str, name: str) -> set[_Definition]:
    """A definition, and all that it refers to in this package, directly or not."""
    found, waiting = set(), [(module, name)]
    while waiting:
        if (definition := waiting.pop()) not in found and _statements(definition):
            found.add(definition)
            waiting += _references(definition)
    return found


def _references(definition: _Definition) -> Iterator[_Definition]:
    module = definition[0]
    for node in (node for x in _statements(definition) for node in ast.walk(x)):
        match node:
            case ast.ImportFrom(str(origin), [alias]):
                yield origin, alias.name
            case ast.Name(name):
                yield module, name
            case ast.Attribute(ast.Name(name), attribute):  # Perhaps of an imported module.
                for statement in _statements((module, name)):
                    if isinstance(statement, ast.ImportFrom):
                        yield f"{statement.module}.{statement.names[0].name}", attribute


def _statements(definition: _Definition) -> list[ast.stmt]:
    module, name = definition
    return _top_level(module).get(name, []) if module in _IMPORTED else []


@functools.cache
def _top_level(module: str) -> dict[str, list[ast.stmt]]:
    """The statements that bind each name. An import of several names becomes one for each."""
    bindings: dict[str, list[ast.stmt]] = {}
    for statement in ast.parse(_IMPORTED[module]).body:
        for name, binding in _bound_by(statement):
            bindings.setdefault(name, []).append(binding)
    return bindings


def _bound_by(statement: ast.stmt) -> Iterator[tuple[str, ast.stmt]]:
    match statement:
        case ast.FunctionDef() | ast.ClassDef():
            if ast.get_docstring(statement):
                del statement.body[0]
            yield statement.name, statement
        case ast.ImportFrom(origin, aliases):
            yield from ((x.asname or x.name, ast.ImportFrom(origin, [x], 0)) for x in aliases)
        case ast.Import(aliases):
            yield from ((x.asname or x.name.partition(".")[0], ast.Import([x])) for x in aliases)
        case _:
            for node in ast.walk(statement):
                if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                    yield node.id, statement


@functools.cache
def _modules_digest(prefixes: tuple[str, ...]) -> str:
    return _digest(item for item in _IMPORTED.items() if item[0].startswith(prefixes))


def _digest(parts: Iterable[object]) -> str:
    return hashlib.sha256(repr(list(parts)).encode()).hexdigest()
