"""Says what the compiler is doing, once it has kept the user waiting."""

import contextlib
import logging
import threading
import time
from collections.abc import Iterator

_PATIENCE = 10.0  # Seconds of compiling between two messages.

_logger = logging.getLogger("jax_fused")


class Progress:
    """Counts the time of all kernels, since a program's many short ones also add up to a wait."""

    def __init__(self) -> None:
        self._kernels, self._seconds, self._next_message = 0, 0.0, _PATIENCE

    @contextlib.contextmanager
    def compiling(self, kernel: str, architecture: str) -> Iterator[None]:
        """For one kernel at a time."""
        start, is_done = time.monotonic(), threading.Event()
        self._kernels += 1

        def watch() -> None:
            while not is_done.wait(self._next_message - self._seconds - (time.monotonic() - start)):
                _logger.warning(
                    "jax_fused is compiling %s for %s: kernel %d of this process, after %.0f s. "
                    "Later runs read them from the kernel cache.",
                    *(kernel, architecture, self._kernels, self._next_message),
                )
                self._next_message += _PATIENCE

        watcher = threading.Thread(target=watch, daemon=True)
        watcher.start()
        try:
            yield
        finally:
            is_done.set()
            watcher.join()
            self._seconds += time.monotonic() - start
