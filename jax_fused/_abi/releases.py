"""Which releases are supported, and a digest of everything that shapes a kernel."""

import functools
import hashlib
import importlib.util
import os
import pathlib
import re
import warnings

import jax

from jax_fused._abi.targets import KernelsUnavailableError

_OLDEST_TRITON = (3, 6)
_NEWEST_TESTED = {"JAX": (0, 12), "Triton": (3, 9)}
_INSTALL_TRITON = f"Run: pip install 'triton>={'.'.join(map(str, _OLDEST_TRITON))}'"
# The environment variables that Triton's compiler reads, less those that only move its cache.
_COMPILER_VARIABLE = re.compile(
    r"TRITON_(?!HOME$|CACHE_DIR$)|(AMDGCN|LLVM|MLIR|NVPTX|PTXAS)_|DISABLE_(LLVM|MMA|PTXAS)_"
    r"|USE_IR_LOC|ALLOW_LHS_TMEM"
)


def major_minor(version: str) -> tuple[int, int]:
    major, minor = re.findall(r"\d+", version)[:2]
    return int(major), int(minor)


@functools.cache
def require_triton(*, load: bool) -> None:
    """Raises unless a supported Triton is installed, and warns about untested releases.

    With `load`, it must also import, which takes half a second.
    """
    if (installed := _installed_triton()) is None:
        raise KernelsUnavailableError(f"Triton is not installed. {_INSTALL_TRITON}")
    if major_minor(installed[0]) < _OLDEST_TRITON:
        raise KernelsUnavailableError(f"Triton {installed[0]} is too old. {_INSTALL_TRITON}")
    if load:
        try:
            importlib.import_module("triton")
        except ImportError as error:
            reason = f"Triton cannot be imported ({error}). {_INSTALL_TRITON}"
            raise KernelsUnavailableError(reason) from error
    _warn_if_untested("JAX", jax.__version__)
    _warn_if_untested("Triton", installed[0])


def compiler_digest() -> str:
    """Changes with this package's source and with Triton, but not with where they lie."""
    parts = (_IMPORTED_SOURCE, _installed_triton(), compiler_variables())
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def compiler_variables() -> list[tuple[str, str]]:
    return sorted(item for item in os.environ.items() if _COMPILER_VARIABLE.match(item[0]))


def source_is_as_imported() -> bool:
    return _source_digest() == _IMPORTED_SOURCE


@functools.cache
def _warn_if_untested(name: str, version: str) -> None:
    if major_minor(version) > _NEWEST_TESTED[name]:
        newest = ".".join(map(str, _NEWEST_TESTED[name]))
        warnings.warn(
            f"jax_fused is tested up to {name} {newest}, but found {version}.", stacklevel=3
        )


@functools.cache
def _installed_triton() -> tuple[str, int] | None:
    """Its version, and its compiler's size, which tells apart builds of one version.

    Several distributions provide the module, so their metadata is no guide.
    """
    spec = importlib.util.find_spec("triton")
    if spec is None or spec.origin is None:
        return None
    path = pathlib.Path(spec.origin)
    version = re.search(r"""__version__ = ["'](.+)["']""", path.read_text("utf-8"))
    size = sum(library.stat().st_size for library in path.parent.glob("_C/libtriton*.so"))
    return (version[1] if version else importlib.import_module("triton").__version__), size


def _source_digest() -> str:
    digest = hashlib.sha256()
    for path in sorted(pathlib.Path(__file__).parents[1].rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()


_IMPORTED_SOURCE = _source_digest()
