"""Keeps the kernel cache within its size, by deleting the entries that were used longest ago."""

import contextlib
import os
import pathlib
import shutil

from jax_fused._runtime.settings import whole_number

LIMIT = whole_number("JAX_FUSED_CACHE_MIB", 2048) * 2**20


def mark_used(entry: str | pathlib.Path) -> None:
    with contextlib.suppress(OSError):  # The cache may be read-only.
        os.utime(entry)


def trim(folder: pathlib.Path) -> None:
    """An entry is a file, or a folder of files, two levels down. Other processes may trim too."""
    entries = []
    for entry in folder.glob("*/*"):
        with contextlib.suppress(OSError):
            files = entry.iterdir() if entry.is_dir() else [entry]
            entries.append((entry.stat().st_mtime, sum(x.stat().st_size for x in files), entry))
    room = LIMIT
    for _, size, entry in sorted(entries, reverse=True):
        room -= size
        if room < 0 < size:  # An empty one is about to be written.
            with contextlib.suppress(OSError):
                (shutil.rmtree if entry.is_dir() else os.remove)(entry)
