"""What statebridge raises."""

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class BridgeError(Exception):
    """Base of every error that statebridge raises. The message names the key or file, and the remedy."""


class InvalidValue(BridgeError, ValueError):
    """Raised where torch raises a ValueError."""


class InvalidType(BridgeError, TypeError):
    """Raised where torch raises a TypeError."""


class Damaged(BridgeError):
    """A file does not hold what its format promises."""

    def __init__(self, file: object, fault: str) -> None:
        super().__init__(file, fault)

    def __str__(self) -> str:
        return "{} is damaged or incomplete: {}. Copy or save the checkpoint again.".format(*self.args)


class Unfinished(Damaged):
    """What a save writes last is missing, so it may still be going on."""


@contextmanager
def parsing(file: object) -> Iterator[None]:
    """Blame `file` for whatever goes wrong while its content is taken apart."""
    try:
        yield
    except BridgeError:
        raise
    except PermissionError as error:
        raise BridgeError(f"{error.filename or file} cannot be read: permission denied.") from error
    except Exception as error:
        raise Damaged(file, f"{type(error).__name__}: {str(error)[:300]}") from error


class Problems:
    """Collects faults, so that the user hears of all of them at once."""

    def __init__(self) -> None:
        self._found: dict[tuple[str, str], None] = {}

    def __len__(self) -> int:
        return len(self._found)

    def add(self, name: str, fault: str) -> None:
        self._found[name, fault] = None

    @contextmanager
    def about(self, name: str) -> Iterator[None]:
        """Record an error of the block under `name`, and go on."""
        try:
            yield
        except BridgeError as error:
            self.add(name, str(error))

    def raise_any(self, outcome: str = "Nothing was written.") -> None:
        if self._found:
            count = len(self._found)
            lines = (f"  {name}: {fault}" for name, fault in self._found)
            raise InvalidValue("\n".join([f"{count} problem{'s' * (count > 1)}. {outcome}", *lines]))


def nearest(name: str, names: Iterable[str]) -> str:
    """A sentence that offers the closest of `names`, with a leading space, or nothing."""
    return f" The nearest is {close}." if (close := closest(name, names)) else ""


def closest(name: str, names: Iterable[str]) -> str | None:
    pool = list(names)
    if len(pool) > 50:  # difflib is slow, and a failing plan may ask thousands of times
        tail = name[-8:]
        pool = sorted(pool[:5000], key=lambda other: (not other.endswith(tail), abs(len(other) - len(name))))[:50]
    return next(iter(difflib.get_close_matches(name, pool, n=1, cutoff=0.5)), None)
