"""Unpickling that builds nothing: every class and function that a pickle names becomes an inert record."""

import io
import pickle
import pickletools
import re
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

_RENAMED = {"__builtin__": "builtins", "pathlib._local": "pathlib", "numpy.core": "numpy._core", "copy_reg": "copyreg"}


class Record:
    """A call that the pickle asked for, with what it then did to the result. Its class stands for the global."""

    name: ClassVar[str]
    args: tuple
    items: list
    pairs: list
    state: Any = None
    called = False

    def __new__(cls, *args: Any, **keywords: Any) -> Any:
        if cls.name == "builtins.getattr":  # how protocol 2 names a nested class
            return _global(f"{args[0].name}.{args[1]}")
        if cls.name == "copyreg._reconstructor":  # how protocol 1 makes an instance without calling its class
            return _reconstructed(*args)
        record = super().__new__(cls)
        record.args, record.items, record.pairs = args, [], []
        return record

    def __init__(self, *args: Any) -> None:
        self.called = True

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.pairs.append((key, value))

    def extend(self, items: list) -> None:
        self.items += items

    @property
    def fields(self) -> dict[str, Any]:
        """The object's attributes, whether it keeps them in a dict or in slots."""
        parts = self.state if isinstance(self.state, tuple) else [self.state]
        return {key: value for part in parts for key, value in (part or {}).items()}


def _reconstructed(kind: Any, base: type[Record], value: Any) -> Any:
    if base.name == "builtins.object":
        return kind.__new__(kind)
    record = kind.__new__(kind, value)
    if isinstance(value, dict):
        record.args, record.pairs = (), list(value.items())
    return record


def _global(name: str) -> type[Record]:
    return type("Record", (Record,), {"name": name})


def _plain_opcodes() -> re.Pattern[bytes]:
    """Matches a run of opcodes that cannot ask for memory out of proportion to the pickle."""
    by_size: dict[int, bytes] = {}
    for op in pickletools.opcodes:
        size = op.arg.n if op.arg else 0
        if size >= 0 and op.name not in ("STOP", "FRAME", "LONG_BINPUT", "EXT1", "EXT2", "EXT4"):
            by_size[size] = by_size.get(size, b"") + re.escape(op.code.encode("latin-1"))
    fixed = [b"[%s].{%d}" % (codes, size) for size, codes in sorted(by_size.items())]
    return re.compile(b"(?:%s|r..\0\0|c[^\n]*\n[^\n]*\n|[IL]-?\\d+L?\n){0,4096}" % b"|".join(fixed), re.DOTALL)


_PLAIN = _plain_opcodes()
_PREFIXES = {pickletools.TAKEN_FROM_ARGUMENT1: 1, pickletools.TAKEN_FROM_ARGUMENT8U: 8}
_COUNTED = {ord(op.code): _PREFIXES.get(op.arg.n, 4) for op in pickletools.opcodes if op.arg and op.arg.n < -1}


def length(data: bytes) -> int:
    """The length of the pickle at the start of `data`. EOFError if it goes on beyond.

    The unpickler allocates what a length or a memo index asks for, so one flipped bit could exhaust the memory. It
    also loses its place if an opcode crosses the end of a frame.
    """
    at = frame_end = 0
    while at < len(data):
        code, end = data[at], frame_end if at < frame_end else len(data)
        if code == pickle.STOP[0]:
            return at + 1
        if code in _COUNTED:
            width = _COUNTED[code]
            at += 1 + width + int.from_bytes(data[at + 1 : at + 1 + width], "little")
        elif (run := _PLAIN.match(data, at, end)) and run.end() > at:
            at = run.end()
        elif code == pickle.FRAME[0] and at >= frame_end:
            frame_end = at + 9 + int.from_bytes(data[at + 1 : at + 9], "little")
            at += 9
        elif code == pickle.LONG_BINPUT[0] and int.from_bytes(data[at + 1 : at + 5], "little") <= at:
            at += 5
        elif len(data) - at > 1024:
            raise pickle.UnpicklingError(f"byte {at} is not part of a pickle of protocol 1 to 5")
        else:
            break
        if at > end or frame_end > len(data):
            break
    raise EOFError("the pickle ends too early")


class _Draining(io.RawIOBase):
    """Frees its bytes as they are read. The unpickler's own memory peaks at the end of a large pickle."""

    def __init__(self, data: bytes) -> None:
        self._rest = bytearray(data)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        count = min(len(buffer), len(self._rest))
        buffer[:count] = self._rest[:count]
        del self._rest[:count]
        return count


def load(data: bytes, classes: Mapping[str, type] = {}, storage: Callable[[Any], Any] | None = None) -> Any:
    """Plain values and records. `classes` stand in for some globals, and `storage` resolves persistent ids."""
    length(data)
    stream, known = io.BufferedReader(_Draining(data)), dict(classes)
    del data

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> type:
            for old, new in _RENAMED.items():
                module = new + module.removeprefix(old) if module.startswith(old) else module
            if (full := f"{module}.{name}".replace("builtins.xrange", "builtins.range")) not in known:
                known[full] = _global(full)
            return known[full]

        def persistent_load(self, identity: Any) -> Any:
            if storage is None:
                raise pickle.UnpicklingError("it refers to a storage, where there are none")
            return storage(identity)

    return Unpickler(stream, encoding="latin-1").load()
