"""Outputs are built beside their destination and renamed into place, so that none is ever seen half written."""

import ctypes
import errno
import fcntl
import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

from bridge.core import executor
from bridge.core.errors import BridgeError
from bridge.core.remedies import option
from bridge.formats.detect import check_replaceable

MARK = ".statebridge-"
_NOREPLACE, _EXCHANGE, _AT_FDCWD = 1, 2, -100


def _rename(old: Path, new: Path, flag: int) -> bool:
    """Linux's renameat2. False where the system or the file system lacks it."""
    if (call := getattr(ctypes.CDLL(None, use_errno=True), "renameat2", None)) is None:
        return False
    if call(_AT_FDCWD, os.fsencode(old), _AT_FDCWD, os.fsencode(new), flag) == 0:
        return True
    if (code := ctypes.get_errno()) in (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP):
        return False
    raise OSError(code, os.strerror(code), str(new))


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _prefix(destination: Path) -> str:
    return f".{destination.name[:100]}{MARK}"


def _lock(folder: Path) -> int | None:
    """A descriptor that marks `folder` as in use until it is closed or its process dies. None if it is in use."""
    descriptor = os.open(folder / "lock", os.O_RDWR | os.O_CREAT, 0o666)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        return None
    return descriptor


def _remove(folder: Path, destination: Path) -> None:
    if (folder / "old").exists() and not destination.exists():  # stopped between the two renames of a replacement
        os.rename(folder / "old", destination)
    shutil.rmtree(folder, ignore_errors=True)


def clear_abandoned(destination: Path) -> bool:
    """Remove what killed runs left beside `destination`, and say whether a live run is writing it now."""
    busy = False
    for folder in destination.parent.iterdir() if destination.parent.is_dir() else ():
        if folder.name[:-8] == _prefix(destination):
            with suppress(OSError):
                if (descriptor := _lock(folder)) is None:
                    busy = True
                else:
                    _remove(folder, destination)
                    os.close(descriptor)
    return busy


def check_destination(destination: Path, overwrite: bool) -> None:
    if destination.exists():
        if not overwrite:
            raise BridgeError(f"{destination} exists. Choose another name, or pass {option('overwrite', True)}.")
        check_replaceable(destination)


class Staging:
    """A hidden folder beside `destination`. The output is built at `path`, and `commit` moves it into place."""

    def __init__(self, destination: Path, overwrite: bool, nbytes: int) -> None:
        self._destination, self._overwrite = destination, overwrite
        clear_abandoned(destination)
        check_destination(destination, overwrite)
        self._made = [parent for parent in destination.parents if not parent.exists()]
        free = shutil.disk_usage(destination.parents[len(self._made)])
        if free.total and free.free < nbytes:
            raise BridgeError(
                f"{destination} needs {nbytes:,} bytes, and its disk has {free.free:,} free. No space is left for it: "
                "free some, or choose another disk."
            )
        destination.parent.mkdir(parents=True, exist_ok=True)
        self._held: int | None = None
        while self._held is None:  # another run may take a new folder for an abandoned one, before it is locked
            self.folder = Path(tempfile.mkdtemp(prefix=_prefix(destination), dir=destination.parent))
            try:
                self._held = _lock(self.folder)
            except FileNotFoundError:
                continue
            except OSError:  # a file system with no locks, where nobody can clear this folder either
                break
            if self._held is not None and not self.folder.exists():
                os.close(self._held)
                self._held = None
        self.path = self.folder / "new"

    def commit(self) -> None:
        # Many at once, so that the file system can flush them in one transaction.
        executor.run(_sync, [*self.path.rglob("*"), self.path], executor.Budget(threads=16, block_bytes=0))
        destination = self._destination
        check_destination(destination, self._overwrite)
        if destination.exists():
            if not _rename(self.path, destination, _EXCHANGE):
                if destination.is_dir() or self.path.is_dir():
                    os.rename(destination, self.folder / "old")
                os.replace(self.path, destination)
        elif not _rename(self.path, destination, _NOREPLACE):
            os.rename(self.path, destination)
        _sync(destination.parent)

    def close(self) -> None:
        """Remove all that is left: an output that was not committed, or the one that it replaced."""
        _remove(self.folder, self._destination)
        if self._held is not None:
            os.close(self._held)
            self._held = None
        with suppress(OSError):
            for parent in self._made:
                parent.rmdir()
