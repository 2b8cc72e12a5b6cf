"""Sets up glibc's allocator and Python's collector. Only the command does, since the process is its own."""

import atexit
import ctypes
import gc
import platform

# The parameters of mallopt.
_TRIM_THRESHOLD = -1
_MMAP_THRESHOLD = -3
_ARENA_MAX = -8
_NEW_OBJECTS = 200_000  # between two collections, where Python has 700


def reuse_freed_memory() -> None:
    """Have all threads share one heap, which keeps what they free.

    By default each thread has its own, and gives large buffers back to the system. Between two buckets, that takes
    three times the page faults, and a fifth more time and memory.
    """
    if platform.libc_ver()[0] != "glibc":
        return
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(_ARENA_MAX, 1)
    mallopt(_MMAP_THRESHOLD, 32 << 20)
    mallopt(_TRIM_THRESHOLD, 256 << 20)


def collect_seldom() -> None:
    """A plan is millions of small objects with hardly a cycle, which the collector would go through again and again."""
    gc.set_threshold(_NEW_OBJECTS)
    atexit.register(gc.freeze)  # spares the last collection, at exit
