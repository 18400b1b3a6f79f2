"""Keeps finished custom calls on disk, in a folder of Triton's own cache.

Triton caches the binaries too, but a process needs a second to import it and take its cache key.
"""

import hashlib
import os
import pathlib
import tempfile
from collections.abc import Callable

from jax_fused._runtime import eviction, releases, sources

Attributes = dict[str, bytes]

_CHECKSUM, _LENGTH = 32, 8  # A file has these many bytes of each, then the plan, then the image.


def is_warm() -> bool:
    """Whether this Triton has compiled a kernel of ours before."""
    folder = _folder()
    return folder is not None and os.path.isdir(folder)


def read_or_make(key: str, make: Callable[[], Attributes]) -> Attributes:
    """`key` must cover all but `sources.compiler_digest`. A damaged entry is remade."""
    if (folder := _folder()) is None:
        return make()
    path = folder / hashlib.sha256(key.encode()).hexdigest()
    if (attributes := _read(path)) is None:
        attributes = make()
        # Kernels are imported late, so an upgrade may have replaced them under this process.
        if sources.is_as_imported():
            _write(path, attributes)
    else:
        eviction.mark_used(path)
    return attributes


def own_folder() -> pathlib.Path:
    """All that we cache is in here, so that trimming it deletes nothing of another library's."""
    return pathlib.Path(_root(), "jax_fused")


def warn_of_unwritable(error: OSError) -> None:
    releases.warn_once(
        f"jax_fused cannot write to the kernel cache in {_root()} ({error.strerror}), so each "
        "process compiles its kernels again. Set TRITON_CACHE_DIR to a folder that has room."
    )


def _root() -> str:
    home = os.environ.get("TRITON_HOME") or os.path.expanduser("~")
    return os.environ.get("TRITON_CACHE_DIR") or os.path.join(home, ".triton", "cache")


def _folder() -> pathlib.Path | None:
    if releases.compiler_variables():  # They may ask for a dump or an override: leave it to Triton.
        return None
    return own_folder() / sources.compiler_digest()


def _read(path: pathlib.Path) -> Attributes | None:
    try:
        data = path.read_bytes()
    except OSError:
        return None
    body = data[_CHECKSUM:]
    if hashlib.sha256(body).digest() != data[:_CHECKSUM]:
        return None
    end = _LENGTH + int.from_bytes(body[:_LENGTH], "little")
    return {"plan": body[_LENGTH:end], "image": body[end:]}


def _write(path: pathlib.Path, attributes: Attributes) -> None:
    plan, image = attributes["plan"], attributes["image"]
    body = len(plan).to_bytes(_LENGTH, "little") + plan + image
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            draft = pathlib.Path(folder, path.name)
            draft.write_bytes(hashlib.sha256(body).digest() + body)
            draft.replace(path)
    except OSError as error:
        warn_of_unwritable(error)
