"""Counts finished bytes for a progress callback."""

import threading

from bridge.types import ProgressCallback


class Meter:
    """Adds up the bytes that threads finish, and tells the callback, if there is one."""

    def __init__(self, progress: ProgressCallback | None, total: int) -> None:
        self._progress = progress
        self._total = total
        self._done = 0
        self._lock = threading.Lock()

    def add(self, nbytes: int) -> None:
        """Count `nbytes` more as done. Safe to call from several threads."""
        if self._progress:
            with self._lock:
                self._done += nbytes
                self._progress(self._done, self._total)
