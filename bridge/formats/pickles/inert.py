"""Unpickling that builds nothing: every class and function that a pickle names becomes an inert record."""

import io
import pickle
import pickletools
import re
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

from bridge.formats.pickles.pruning import prune

StandIns = Mapping[str, Callable[..., Any]]  # what to use for some globals, by their names

_LARGE_BYTES = 1 << 20  # from this size on, pruning is quicker than checking the opcodes one after another
_RENAMED = {"__builtin__": "builtins", "pathlib._local": "pathlib", "numpy.core": "numpy._core", "copy_reg": "copyreg"}


class Record:
    """A call that the pickle asked for, with what it then did to the result. Its class stands for the global.

    Attributes:
        name: The global's module and name, as today's libraries spell them.
        spelling: How the pickle named it: its module and its name, or the object that it is an attribute of, and that
            attribute. An object that is called itself has "" for the attribute.
        args: The arguments of the call.
        keywords: The keyword arguments of its `__new__`.
        items: What was appended to the result.
        pairs: The keys and values that were set in it.
        state: What its `__setstate__` was given.
        called: Whether the class was called, and not only its `__new__`.
    """

    name: ClassVar[str]
    spelling: ClassVar[tuple[Any, str]]
    args: tuple
    keywords: dict[str, Any] = {}
    items: list
    pairs: list
    state: Any = None
    called = False

    def __new__(cls, *args: Any, **keywords: Any) -> Any:
        if cls.name == "builtins.getattr":  # how protocol 2 names a nested class
            return _global(f"{args[0].name}.{args[1]}", (args[0], args[1]))
        if cls.name == "copyreg._reconstructor":  # how protocol 1 makes an instance without calling its class
            return _reconstructed(*args)
        record = super().__new__(cls)
        record.args = args
        if keywords:
            record.keywords = keywords
        record.items = []
        record.pairs = []
        return record

    def __init__(self, *args: Any) -> None:
        self.called = True

    def __call__(self, *args: Any) -> Any:
        """Protocol 2 makes an object whose `__new__` takes keywords by calling a `functools.partial`."""
        return _global(f"{self.name}()", (self, ""))(*args)

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.pairs.append((key, value))

    def extend(self, items: list) -> None:
        """Record what the pickle appends."""
        self.items += items

    @property
    def fields(self) -> dict[str, Any]:
        """The object's attributes, whether it keeps them in a dict or in slots."""
        return attributes_in(self.state)


def attributes_in(state: Any) -> dict[str, Any]:
    """The attributes in an object's pickled state, which is a dict, or a pair of its dict and its slots."""
    parts = state if isinstance(state, tuple) else (state,)
    attributes: dict[str, Any] = {}
    for part in parts:
        if part:
            attributes.update(part.items())
    return attributes


def _reconstructed(kind: Any, base: type[Record], value: Any) -> Any:
    if base.name == "builtins.object":
        return kind.__new__(kind)
    record = kind.__new__(kind, value)
    if isinstance(value, dict):
        record.args = ()
        record.pairs = list(value.items())
    return record


def _global(name: str, spelling: tuple[Any, str]) -> type[Record]:
    return type("Record", (Record,), {"name": name, "spelling": spelling})


def _plain_opcodes() -> re.Pattern[bytes]:
    """Matches a run of opcodes that cannot ask for memory out of proportion to the pickle."""
    excluded = ("STOP", "FRAME", "LONG_BINPUT", "EXT1", "EXT2", "EXT4")
    by_size: dict[int, bytes] = {}
    for opcode in pickletools.opcodes:
        size = opcode.arg.n if opcode.arg else 0  # negative where it varies
        if size >= 0 and opcode.name not in excluded:
            code = re.escape(opcode.code.encode("latin-1"))
            by_size[size] = by_size.get(size, b"") + code

    alternatives = [b"[%s].{%d}" % (codes, size) for size, codes in sorted(by_size.items())]
    alternatives += [
        b"r..\0\0",  # LONG_BINPUT with a small index
        b"c[^\n]*\n[^\n]*\n",  # GLOBAL
        b"[IL]-?\\d+L?\n",  # INT and LONG
    ]
    return re.compile(b"(?:%s){0,4096}" % b"|".join(alternatives), re.DOTALL)


def _counted_opcodes() -> dict[int, int]:
    """For each opcode whose argument begins with its own length, how many bytes that length takes."""
    widths = {
        pickletools.TAKEN_FROM_ARGUMENT1: 1,
        pickletools.TAKEN_FROM_ARGUMENT4: 4,
        pickletools.TAKEN_FROM_ARGUMENT4U: 4,
        pickletools.TAKEN_FROM_ARGUMENT8U: 8,
    }
    counted = {}
    for opcode in pickletools.opcodes:
        if opcode.arg and opcode.arg.n in widths:
            counted[ord(opcode.code)] = widths[opcode.arg.n]
    return counted


_PLAIN = _plain_opcodes()
_COUNTED = _counted_opcodes()
_STOP = pickle.STOP[0]
_FRAME = pickle.FRAME[0]
_LONG_BINPUT = pickle.LONG_BINPUT[0]
_LONGEST_OPCODE = 1024  # what is not understood this close to the end may just be cut short


def length(data: bytes | bytearray) -> int:
    """The length of the pickle at the start of `data`. EOFError if it goes on beyond.

    The unpickler allocates what a length or a memo index asks for, so one flipped bit could exhaust the memory. It
    also loses its place if an opcode crosses the end of a frame.
    """
    at = 0
    frame_end = 0
    size = len(data)
    while at < size:
        code = data[at]
        end = frame_end if at < frame_end else size
        argument = at + 1
        if code == _STOP:
            return argument
        if code in _COUNTED:
            content = argument + _COUNTED[code]
            at = content + int.from_bytes(data[argument:content], "little")
        elif (run := _PLAIN.match(data, at, end)) and run.end() > at:
            at = run.end()
        elif code == _FRAME and at >= frame_end:
            at = argument + 8
            frame_end = at + int.from_bytes(data[argument:at], "little")
        elif code == _LONG_BINPUT and int.from_bytes(data[argument : argument + 4], "little") <= at:
            at = argument + 4
        elif size - at > _LONGEST_OPCODE:
            raise pickle.UnpicklingError(f"byte {at} is not part of a pickle of protocol 1 to 5")
        else:
            break
        if at > end or frame_end > size:
            break
    raise EOFError("the pickle ends too early")


class _Draining(io.RawIOBase):
    """Frees its bytes as they are read. The unpickler's own memory peaks at the end of a large pickle."""

    def __init__(self, data: bytearray) -> None:
        self._rest = data

    def readable(self) -> bool:
        """Always true."""
        return True

    def readinto(self, buffer: Any) -> int:
        """Move the next bytes into `buffer`, and return how many."""
        count = min(len(buffer), len(self._rest))
        buffer[:count] = self._rest[:count]
        del self._rest[:count]
        return count


class _InertUnpickler(pickle.Unpickler):
    """Gives a record's class for each global that has no stand-in, and imports nothing."""

    def __init__(self, data: bytearray, classes: StandIns, storage: Callable[[Any], Any] | None) -> None:
        super().__init__(io.BufferedReader(_Draining(data)), encoding="latin-1")
        self._classes = dict(classes)
        self._storage = storage

    def find_class(self, module: str, name: str) -> Any:
        """The class that stands for a global, under the name that today's libraries give it."""
        spelling = (module, name)
        for old, new in _RENAMED.items():
            if module.startswith(old):
                module = new + module.removeprefix(old)
        full_name = f"{module}.{name}".replace("builtins.xrange", "builtins.range")
        if full_name not in self._classes:
            self._classes[full_name] = _global(full_name, spelling)
        return self._classes[full_name]

    def persistent_load(self, identity: Any) -> Any:
        """The storage that a tensor refers to."""
        if self._storage is None:
            raise pickle.UnpicklingError("it refers to a storage, where there are none")
        return self._storage(identity)


def load(data: bytes | bytearray, classes: StandIns | None = None, storage: Callable[[Any], Any] | None = None) -> Any:
    """Plain values and records. `classes` stand in for some globals, and `storage` resolves persistent ids.

    A bytearray is used up, which spares a copy of a large pickle.
    """
    rest = data if isinstance(data, bytearray) else bytearray(data)
    is_pruned = len(rest) >= _LARGE_BYTES and prune(rest)
    if not is_pruned:
        length(rest)  # raises for a pickle that could exhaust the memory
    return _InertUnpickler(rest, classes or {}, storage).load()
