"""Keeps binaries on disk, in a folder of Triton's own cache. Of several processes, one makes each.

Triton caches the binaries too, but a process needs a second to import it and take its cache key.
"""

import contextlib
import hashlib
import os
import pathlib
import tempfile
import time
from collections.abc import Callable, Iterator

from jax_fused._runtime import eviction, releases, sources

_CHECKSUM = 32  # A file starts with so many bytes.
_PATIENCE = 60.0  # Seconds to wait for another process, which may have been stopped.


def is_warm() -> bool:
    """Whether this Triton has compiled a kernel of ours before."""
    folder = _folder()
    return folder is not None and os.path.isdir(folder)


def read_or_make(key: str, make: Callable[[], bytes]) -> bytes:
    """`key` must cover all but `sources.compiler_digest`. A damaged entry is remade."""
    if (path := _path(key)) is None:
        return make()
    if (data := _read(path)) is not None:
        eviction.mark_used(path)
        return data
    with _turn(path, _PATIENCE):
        return _read(path) or _store(path, make())


def make_unless_taken(key: str, make: Callable[[], bytes]) -> None:
    if path := _path(key):
        with _turn(path, 0) as is_ours:
            if is_ours and _read(path) is None:
                _store(path, make())


def lacks(key: str) -> bool:
    """Whether it could hold this entry, and does not."""
    return (path := _path(key)) is not None and _read(path) is None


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


def _path(key: str) -> pathlib.Path | None:
    return (folder := _folder()) and folder / hashlib.sha256(key.encode()).hexdigest()


@contextlib.contextmanager
def _turn(path: pathlib.Path, patience: float) -> Iterator[bool]:
    """Locks an entry, which stays empty until it is replaced. Yields whether it got the lock."""
    import fcntl  # Only where kernels run.

    deadline, is_ours = time.monotonic() + patience, False
    with contextlib.ExitStack() as files:
        with contextlib.suppress(OSError):  # A lock only saves work.
            path.parent.mkdir(parents=True, exist_ok=True)
            file = files.enter_context(path.open("ab"))
            while not is_ours:
                try:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    is_ours = True
                except BlockingIOError:
                    if time.monotonic() > deadline:
                        raise
                    time.sleep(0.02)
        yield is_ours


def _store(path: pathlib.Path, data: bytes) -> bytes:
    # Kernels are imported late, so an upgrade may have replaced them under this process.
    if sources.is_as_imported():
        _write(path, data)
    return data


def _read(path: pathlib.Path) -> bytes | None:
    try:
        data = path.read_bytes()
    except OSError:
        return None
    body = data[_CHECKSUM:]
    return body if hashlib.sha256(body).digest() == data[:_CHECKSUM] else None


def _write(path: pathlib.Path, body: bytes) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            draft = pathlib.Path(folder, path.name)
            draft.write_bytes(hashlib.sha256(body).digest() + body)
            draft.replace(path)
    except OSError as error:
        warn_of_unwritable(error)
