"""What statebridge raises, and how it warns."""

import difflib
import json
import pickle
import struct
import sys
import warnings
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import FrameType, TracebackType

from bridge.core.text import counted, folded_lines, printable

_MOST_LINES = 50
_MOST_COMPARED = 50  # difflib is slow, and a failing plan may ask for the closest name thousands of times
_MOST_CONSIDERED = 5000
_PACKAGE = f"{Path(__file__).parents[1]}/"
# What a decoder raises for bytes that are not in its format. Nothing else shows that a file is damaged.
_UNDECODABLE: tuple[type[Exception], ...] = (
    EOFError,
    UnicodeDecodeError,
    json.JSONDecodeError,
    pickle.UnpicklingError,
    struct.error,
    zipfile.BadZipFile,
    zlib.error,
)


class BridgeError(Exception):
    """The base of every error that statebridge raises. The message names the key or the file, and the remedy.

    A call checks all that it can before it writes or changes anything, so one error may list many problems, each on a
    line of its own. In a collective call, every rank raises with the same cause. Where torch would raise a ValueError
    or a TypeError, the error is one of those too.

    Args:
        *args: The lines of the message. Control characters in them are shown spelled out.

    Examples:
        >>> import torch, bridge
        >>> try:
        ...     bridge.to_torch({"weight": torch.ones(2, 3)}, like={"weight": torch.empty(3, 2)})
        ... except bridge.BridgeError as error:
        ...     print(error)
        1 problem. Nothing was written.
          weight: the source (weight) is (2, 3), the template (3, 2). Add the layout "o i -> i o".
    """

    def __str__(self) -> str:
        return "\n".join(printable(str(line)) for line in self.args)


class InvalidValue(BridgeError, ValueError):
    """Raised where torch raises a ValueError."""


class InvalidType(BridgeError, TypeError):
    """Raised where torch raises a TypeError."""


class Damaged(BridgeError):
    """A file does not hold what its format promises."""

    def __init__(self, file: object, fault: str) -> None:
        super().__init__(file, fault)

    def __str__(self) -> str:
        file, fault = self.args
        return printable(f"{file} is damaged or incomplete: {fault}. Copy or save the checkpoint again.")


class Unfinished(Damaged):
    """What a save writes last is missing, so it may still be going on."""


class StoreFailure(BridgeError):
    """A bucket cannot be reached, or refuses a request. That says nothing of the checkpoint in it."""


class AccessDenied(StoreFailure):
    """The credentials do not allow a request. Others may be allowed: reading an object, say, and not listing."""


class SourceChanged(StoreFailure):
    """An object was written again or removed after it was listed, so what was read may be of two saves."""

    def __str__(self) -> str:
        return printable(f"{self.args[0]} changed while it was being read. Wait for its writer, then try again.")


class NotACheckpoint(BridgeError):
    """A file or folder in which no checkpoint is to be found."""


@contextmanager
def parsing(file: object, undecodable: tuple[type[Exception], ...] = ()) -> Iterator[None]:
    """Name `file` in whatever goes wrong while its content is taken apart.

    Only a decoder's own errors, and those in `undecodable`, count as damage. Any other may as well come from a newer
    writer or from our own mistake, and the message says so.
    """
    damage = _UNDECODABLE + undecodable
    try:
        yield
    except (BridgeError, MemoryError):
        raise
    except damage as error:
        raise Damaged(file, described(error)) from error
    except Exception as error:
        if isinstance(error, OSError) and error.strerror:
            raise BridgeError(f"{error.filename or file} cannot be read: {error.strerror.lower()}.") from error
        raise BridgeError(
            f"{file} is not laid out as statebridge expects ({described(error)}). If the library that wrote it can "
            "load it, the fault is in statebridge: please report it. If not, copy or save the checkpoint again."
        ) from error


class if_readable(suppress):
    """Suppress a `BridgeError`, or one of `others`, unless it is the store that failed.

    A file that is damaged may be done without. One that cannot be reached just now may not: the result would differ
    from one call to the next.
    """

    def __init__(self, *others: type[Exception]) -> None:
        super().__init__(BridgeError, *others)

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> bool:
        return not isinstance(error, StoreFailure) and super().__exit__(kind, error, traceback)


def described(error: Exception) -> str:
    """Another library's error, by its type and the start of its message."""
    return f"{type(error).__name__}: {str(error)[:300]}"


def warn(message: str) -> None:
    """Warn at the line of the user's program that called us."""
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame and frame.f_code.co_filename.startswith(_PACKAGE):
        frame = frame.f_back
        level += 1
    warnings.warn(printable(message), stacklevel=level)


class Problems:
    """Collects faults, so that the user hears of all of them at once."""

    def __init__(self) -> None:
        self._faults: dict[tuple[str, str], None] = {}

    def __len__(self) -> int:
        return len(self._faults)

    def add(self, name: str, fault: str) -> None:
        """Record what is wrong with the entry `name`. The same fault twice counts once."""
        self._faults[name, fault] = None

    @contextmanager
    def about(self, name: str) -> Iterator[None]:
        """Record an error of the block under `name`, and go on."""
        try:
            yield
        except BridgeError as error:
            headline, *details = str(error).split("\n")
            for fault in details or [headline]:
                self.add(name, fault.strip())

    def raise_any(self, outcome: str = "Nothing was written.") -> None:
        """Raise one error for all the faults, with those that repeat in every layer on one line."""
        if not self._faults:
            return
        lines = folded_lines(f"  {name}: {fault}" for name, fault in self._faults)
        if len(lines) > _MOST_LINES:
            rest = counted(len(lines) - _MOST_LINES, "more line")
            lines[_MOST_LINES:] = [f"  ... and {rest} like these."]
        problems = counted(len(self._faults), "problem")
        raise InvalidValue(f"{problems}. {outcome}", *lines)


def nearest(name: str, names: Iterable[str]) -> str:
    """A sentence that offers the closest of `names`, with a leading space, or nothing."""
    close = closest(name, names)
    return f" The nearest is {close}." if close else ""


def closest(name: str, names: Iterable[str]) -> str | None:
    """The one of `names` that is most like `name`, or None if none is much like it."""
    candidates = list(names)
    if len(candidates) > _MOST_COMPARED:
        ending = name[-8:]

        def rough_distance(other: str) -> tuple[bool, int]:
            return not other.endswith(ending), abs(len(other) - len(name))

        candidates = sorted(candidates[:_MOST_CONSIDERED], key=rough_distance)[:_MOST_COMPARED]
    matches = difflib.get_close_matches(name, candidates, n=1, cutoff=0.5)
    return matches[0] if matches else None
