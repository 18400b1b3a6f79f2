"""Which releases of JAX, Triton and jax-triton are installed, and which are supported."""

import functools
import importlib.metadata
import importlib.util
import os
import pathlib
import re
import warnings

import jax

from jax_fused._runtime.targets import KernelsUnavailableError

Release = tuple[int, int]


def dotted(release: Release) -> str:
    return ".".join(map(str, release))


_OLDEST_TRITON = (3, 6)
_NEWEST_TESTED = {"JAX": (0, 12), "Triton": (3, 9), "jax-triton": (0, 4)}
# jax-triton uses the internals of JAX and Triton. These are the oldest and newest that it fits.
_JAX_TRITON = {
    "0.3.1": {"JAX": ((0, 10), (0, 11)), "Triton": ((3, 6), (3, 9))},
    "0.4.0": {"JAX": ((0, 11), (0, 12)), "Triton": ((3, 8), (3, 9))},
    "0.4.1": {"JAX": ((0, 11), (0, 12)), "Triton": ((3, 8), (3, 9))},
}
_JAX_TRITON_ON_AMD = (3, 6)  # The newest Triton with which any of them compiles for AMD.
_INSTALL_TRITON = f"Run: pip install 'triton>={dotted(_OLDEST_TRITON)}'"
# The environment variables that Triton's compiler reads, less those that only move its cache.
_COMPILER_VARIABLE = re.compile(
    r"TRITON_(?!HOME$|CACHE_DIR$)|(AMDGCN|LLVM|MLIR|NVPTX|PTXAS)_|DISABLE_(LLVM|MMA|PTXAS)_"
    r"|USE_IR_LOC|ALLOW_LHS_TMEM"
)


def major_minor(version: str) -> Release:
    major, minor = re.findall(r"\d+", version)[:2]
    return int(major), int(minor)


@functools.cache
def warn_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=2)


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


def require_jax_triton(platform: str) -> None:
    """Raises unless the installed jax-triton, JAX and Triton work together."""
    if (version := installed_version("jax-triton")) is None:
        raise KernelsUnavailableError("jax-triton is not installed. Run: pip install jax-triton")
    found = {"JAX": jax.__version__, "Triton": triton_version() or "0.0"}
    if major_minor(version) > _NEWEST_TESTED["jax-triton"]:
        _warn_if_untested("jax-triton", version)
        return
    if platform == "rocm" and major_minor(found["Triton"]) > _JAX_TRITON_ON_AMD:
        raise KernelsUnavailableError(
            f"jax-triton {version} cannot compile for AMD GPUs with Triton {found['Triton']}. "
            f"Use the native launcher, or Triton {dotted(_JAX_TRITON_ON_AMD)}."
        )
    fitting = [
        release
        for release, spans in _JAX_TRITON.items()
        if all(low <= major_minor(found[name]) <= high for name, (low, high) in spans.items())
    ]
    if version not in fitting:
        fix = f"Run: pip install jax-triton=={fitting[-1]}" if fitting else "No known release does."
        raise KernelsUnavailableError(
            f"jax-triton {version} does not work with JAX {found['JAX']} and Triton "
            f"{found['Triton']}. {fix}"
        )


def jax_triton_takes_gluon() -> bool:
    return major_minor(installed_version("jax-triton") or "0.0") >= (0, 4)


@functools.cache
def installed_version(distribution: str) -> str | None:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None


def triton_version() -> str | None:
    return installed[0] if (installed := _installed_triton()) else None


def triton_folder() -> pathlib.Path | None:
    return path.parent if (path := _triton_origin()) else None


def toolchain() -> tuple:
    """What shapes a binary besides our own source: the Triton build and its variables."""
    return _installed_triton(), compiler_variables()


def compiler_variables() -> list[tuple[str, str]]:
    return sorted(item for item in os.environ.items() if _COMPILER_VARIABLE.match(item[0]))


@functools.cache
def _warn_if_untested(name: str, version: str) -> None:
    if major_minor(version) > _NEWEST_TESTED[name]:
        newest = dotted(_NEWEST_TESTED[name])
        warnings.warn(
            f"jax_fused is tested up to {name} {newest}, but found {version}.", stacklevel=3
        )


def _triton_origin() -> pathlib.Path | None:
    spec = importlib.util.find_spec("triton")
    return pathlib.Path(spec.origin) if spec and spec.origin else None


@functools.cache
def _installed_triton() -> tuple[str, int] | None:
    """Its version, and its compiler's size, which tells apart builds of one version.

    Several distributions provide the module, so their metadata is no guide.
    """
    if (path := _triton_origin()) is None:
        return None
    version = re.search(r"""__version__ = ["'](.+)["']""", path.read_text("utf-8"))
    size = sum(library.stat().st_size for library in path.parent.glob("_C/libtriton*.so"))
    return (version[1] if version else importlib.import_module("triton").__version__), size
