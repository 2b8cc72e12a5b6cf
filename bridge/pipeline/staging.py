"""Outputs are built beside their destination and renamed into place, so that none is ever seen half written."""

import ctypes
import errno
import fcntl
import os
import re
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from bridge.core import executor
from bridge.core.budget import Budget
from bridge.core.errors import BridgeError
from bridge.formats.checkpoint import Outline
from bridge.pipeline.kept_files import inherit, link_kept
from bridge.pipeline.overwrite import Replacement, plan_replacement

MARK = ".statebridge-"
_NAME = 100  # how much of the destination's name a staging folder's has
_FOLDER = re.compile(rf"\.(.+){re.escape(MARK)}\w{{8}}", re.DOTALL)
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
    return f".{destination.name[:_NAME]}{MARK}"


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
    for parent, folders, _ in os.walk(folder):  # a folder that was read-only cannot be emptied
        for name in folders:
            if not os.path.islink(path := os.path.join(parent, name)) and not os.access(path, os.W_OK):
                with suppress(OSError):
                    os.chmod(path, 0o700)
    shutil.rmtree(folder, ignore_errors=True)


def _clear(folder: Path, destination: Path) -> bool:
    """Remove a staging folder unless it is in use, and say whether it is."""
    with suppress(OSError):
        if (descriptor := _lock(folder)) is None:
            return True
        try:
            # Where locks do not reach other hosts, its run may be alive. That run must fail, and not commit a part.
            (folder / "lock").unlink()
            doomed = folder.with_name(_prefix(destination) + secrets.token_hex(4))
            os.rename(folder, doomed)
            _remove(doomed, destination)
        finally:
            os.close(descriptor)
    return False


def _staging_folders(parent: Path) -> Iterator[tuple[Path, str]]:
    """Each staging folder in `parent`, with the start of its destination's name."""
    for name in os.listdir(parent) if parent.is_dir() else ():
        if (match := _FOLDER.fullmatch(name)) and not (parent / name).is_symlink():
            yield parent / name, match[1]


def clear_abandoned(destination: Path) -> bool:
    """Remove what killed runs left beside `destination`, and say whether a live run is writing it now."""
    folders = [folder for folder, name in _staging_folders(destination.parent) if name == destination.name[:_NAME]]
    in_use = [_clear(folder, destination) for folder in folders]
    return any(in_use)


def clear_all_abandoned(parent: Path) -> None:
    """Remove what killed runs left in `parent`, whatever they were writing."""
    for folder, name in _staging_folders(parent):
        if len(name) < _NAME or not (folder / "old").exists():  # only the whole name tells where that belongs
            _clear(folder, parent / name)


class Staging:
    """A hidden folder beside `destination`. The output is built at `path`, and `commit` moves it into place."""

    def __init__(self, destination: Path, overwrite: bool, nbytes: int, outline: Outline) -> None:
        self._destination, self._overwrite, self._outline = destination, overwrite, outline
        clear_abandoned(destination)
        plan_replacement(destination, overwrite, outline)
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
            if self._held is not None and not self._has_lock():
                os.close(self._held)
                self._held = None
        self.path = self.folder / "new"

    def _has_lock(self) -> bool:
        """False once another run has taken this folder for an abandoned one."""
        try:
            return self._held is None or os.path.samestat(os.fstat(self._held), os.stat(self.folder / "lock"))
        except OSError:
            return False

    def check(self) -> None:
        if not self._has_lock():
            raise BridgeError(
                f"Another run has removed the unfinished copy of {self._destination}, since it could not see this "
                "run's lock. Nothing was written. Let only one run at a time write that destination."
            )

    def commit(self) -> None:
        destination = self._destination
        self.check()
        # Many at once, so that the file system can flush them in one transaction.
        executor.run(_sync, [*self.path.rglob("*"), self.path], Budget(threads=16, block_bytes=0))
        replacement = plan_replacement(destination, self._overwrite, self._outline)
        if destination.exists():
            self._replace(replacement)
        else:
            self.check()
            if not _rename(self.path, destination, _NOREPLACE):
                os.rename(self.path, destination)
        _sync(destination.parent)

    def _replace(self, replacement: Replacement) -> None:
        destination, old = self._destination, self.path
        inherit(self.path, replacement, self._outline)
        for folder, _, _ in os.walk(self.path):
            _sync(Path(folder))
        self.check()
        if not _rename(self.path, destination, _EXCHANGE):
            old = self.folder / "old"
            if destination.is_dir() or self.path.is_dir():
                os.rename(destination, old)
            os.replace(self.path, destination)
        if destination.is_dir():
            link_kept(old, destination, replacement)  # whatever was put there in the meantime

    def close(self) -> None:
        """Remove all that is left: an output that was not committed, or the one that it replaced."""
        _remove(self.folder, self._destination)
        if self._held is not None:
            os.close(self._held)
            self._held = None
        with suppress(OSError):
            for parent in self._made:
                parent.rmdir()
