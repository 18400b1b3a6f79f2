"""Adds checksums to Triton's own cache, which would serve a truncated cubin as it finds it."""

import hashlib
import pathlib
import tempfile
from collections.abc import Callable, Mapping
from typing import TypeVar

import triton
from triton.runtime.cache import FileCacheManager

from jax_fused._runtime import cache

Compiled = TypeVar("Compiled")
Group = Mapping[str, str]  # The path of each file of one kernel, by name.


class _CheckedCache(FileCacheManager):
    """A group that differs from its checksum is a miss, so Triton compiles and stores it again."""

    def get_group(self, filename: str) -> Group | None:
        try:
            group = super().get_group(filename)
            stored = pathlib.Path(self.cache_dir, f"{filename}.sha256").read_text()
            return group if group and stored == _checksum(group) else None
        except (OSError, ValueError):
            return None

    def put_group(self, filename: str, group: Group) -> str:
        self.put(_checksum(group), f"{filename}.sha256")
        return super().put_group(filename, group)


def _checksum(group: Group) -> str:
    contents = (pathlib.Path(group[name]).read_bytes() for name in sorted(group))
    return hashlib.sha256(b"".join(contents)).hexdigest()


def with_checked_cache(compile_now: Callable[[], Compiled]) -> Compiled:
    """Triton cannot compile without a folder, so one that it cannot write gives way to another."""
    knobs = triton.knobs.cache
    with knobs.scope():
        knobs.manager_class = knobs.manager_class or _CheckedCache
        try:
            return compile_now()
        except OSError as error:
            with knobs.scope(), tempfile.TemporaryDirectory() as knobs.dir:
                compiled = compile_now()
            cache.warn_of_unwritable(error)
            return compiled
