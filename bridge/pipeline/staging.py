"""Local outputs are built beside their destination and renamed into place, so that none is ever seen half written."""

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
from bridge.formats.writer import Footprint
from bridge.pipeline.kept_files import inherit, link_kept
from bridge.pipeline.overwrite import Replacement, plan_replacement
from bridge.storage.local import on_disk

MARK = ".statebridge-"
_NAME_LENGTH = 100  # how much of the destination's name a staging folder's has
_STAGING_FOLDER = re.compile(rf"\.(.+){re.escape(MARK)}\w{{8}}", re.DOTALL)
# What a staging folder holds.
_NEW = "new"
_OLD = "old"
_LOCK = "lock"
# The arguments of renameat2.
_NOREPLACE = 1
_EXCHANGE = 2
_AT_FDCWD = -100


class Staging:
    """The `PendingOutput` of a local destination: a hidden folder beside it, which is locked while it is in use."""

    def __init__(self, destination: Path, overwrite: bool, nbytes: int, footprint: Footprint) -> None:
        self._destination = destination
        self._overwrite = overwrite
        self._footprint = footprint
        self._lock: int | None = None
        clear_abandoned(destination)
        plan_replacement(destination, overwrite, footprint)
        self._made_parents = [parent for parent in destination.parents if not parent.exists()]
        _check_space(destination, destination.parents[len(self._made_parents)], nbytes)
        destination.parent.mkdir(parents=True, exist_ok=True)
        while True:
            self.scratch = Path(tempfile.mkdtemp(prefix=_prefix(destination), dir=destination.parent))
            if self._take_lock():
                break
        self._new = self.scratch / _NEW
        self.location = on_disk(self._new)

    def commit(self) -> None:
        """Flush the output, and move it into place."""
        destination = self._destination
        self._check_lock()
        # Many at once, so that the file system can flush them in one transaction.
        executor.run(_flush, [*self._new.rglob("*"), self._new], Budget(threads=16, block_bytes=0))
        replacement = plan_replacement(destination, self._overwrite, self._footprint)
        if destination.exists():
            self._replace(replacement)
        else:
            self._check_lock()
            if not _rename(self._new, destination, _NOREPLACE):
                os.rename(self._new, destination)
        _flush(destination.parent)

    def close(self) -> None:
        """Remove all that is left: an output that was not committed, or the one that it replaced."""
        _remove(self.scratch, self._destination)
        self._release_lock()
        with suppress(OSError):
            for parent in self._made_parents:
                parent.rmdir()

    def _replace(self, replacement: Replacement) -> None:
        destination = self._destination
        inherit(self._new, replacement, self._footprint)
        for folder, _, _ in os.walk(self._new):
            _flush(Path(folder))
        self._check_lock()
        if _rename(self._new, destination, _EXCHANGE):
            old = self._new
        else:
            old = self.scratch / _OLD
            if destination.is_dir() or self._new.is_dir():
                os.rename(destination, old)
            os.replace(self._new, destination)
        if destination.is_dir():
            link_kept(old, destination, replacement)  # whatever was put there in the meantime

    def _take_lock(self) -> bool:
        """False if another run took the new folder for an abandoned one before it was locked."""
        try:
            self._lock = _try_lock(self.scratch)
        except FileNotFoundError:
            return False
        except OSError:  # a file system with no locks, where nobody can clear this folder either
            return True
        if not self._lock_is_intact():
            self._release_lock()
        return self._lock is not None

    def _release_lock(self) -> None:
        if self._lock is not None:
            os.close(self._lock)
            self._lock = None

    def _lock_is_intact(self) -> bool:
        """False once another run has taken this folder for an abandoned one."""
        if self._lock is None:
            return True
        try:
            return os.path.samestat(os.fstat(self._lock), os.stat(self.scratch / _LOCK))
        except OSError:
            return False

    def _check_lock(self) -> None:
        if not self._lock_is_intact():
            raise BridgeError(
                f"Another run has removed the unfinished copy of {self._destination}, since it could not see this "
                "run's lock. Nothing was written. Let only one run at a time write that destination."
            )


def clear_abandoned(destination: Path) -> bool:
    """Remove what killed runs left beside `destination`, and say whether a live run is writing it now."""
    is_being_written = False
    for folder, name in _staging_folders(destination.parent):
        if name == destination.name[:_NAME_LENGTH] and _clear_unless_in_use(folder, destination):
            is_being_written = True
    return is_being_written


def clear_all_abandoned(parent: Path) -> None:
    """Remove what killed runs left in `parent`, whatever they were writing."""
    for folder, name in _staging_folders(parent):
        is_whole_name = len(name) < _NAME_LENGTH
        if is_whole_name or not (folder / _OLD).exists():  # only the whole name tells where an old output belongs
            _clear_unless_in_use(folder, parent / name)


def _prefix(destination: Path) -> str:
    return f".{destination.name[:_NAME_LENGTH]}{MARK}"


def _staging_folders(parent: Path) -> Iterator[tuple[Path, str]]:
    """Each staging folder in `parent`, with the start of its destination's name."""
    if not parent.is_dir():
        return
    for name in os.listdir(parent):
        match = _STAGING_FOLDER.fullmatch(name)
        if match and not (parent / name).is_symlink():
            yield parent / name, match[1]


def _check_space(destination: Path, existing_parent: Path, nbytes: int) -> None:
    disk = shutil.disk_usage(existing_parent)
    if disk.total and disk.free < nbytes:
        raise BridgeError(
            f"{destination} needs {nbytes:,} bytes, and its disk has {disk.free:,} free. No space is left for it: "
            "free some, or choose another disk."
        )


def _try_lock(folder: Path) -> int | None:
    """A descriptor that marks `folder` as in use until it is closed or its process dies. None if it is in use."""
    descriptor = os.open(folder / _LOCK, os.O_RDWR | os.O_CREAT, 0o666)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        return None
    return descriptor


def _clear_unless_in_use(folder: Path, destination: Path) -> bool:
    """Remove a staging folder unless it is in use, and say whether it is."""
    with suppress(OSError):
        descriptor = _try_lock(folder)
        if descriptor is None:
            return True
        try:
            # Where locks do not reach other hosts, its run may be alive. That run must fail, and not commit a part.
            (folder / _LOCK).unlink()
            doomed = folder.with_name(_prefix(destination) + secrets.token_hex(4))
            os.rename(folder, doomed)
            _remove(doomed, destination)
        finally:
            os.close(descriptor)
    return False


def _remove(folder: Path, destination: Path) -> None:
    if (folder / _OLD).exists() and not destination.exists():  # stopped between the two renames of a replacement
        os.rename(folder / _OLD, destination)
    for parent, subfolders, _ in os.walk(folder):
        for name in subfolders:
            _make_writable(os.path.join(parent, name))
    shutil.rmtree(folder, ignore_errors=True)


def _make_writable(folder: str) -> None:
    """A folder that is read-only cannot be emptied."""
    if not os.path.islink(folder) and not os.access(folder, os.W_OK):
        with suppress(OSError):
            os.chmod(folder, 0o700)


def _rename(old: Path, new: Path, flag: int) -> bool:
    """Linux's renameat2. False where the system or the file system lacks it."""
    try:
        renameat2 = ctypes.CDLL(None, use_errno=True).renameat2
    except AttributeError:
        return False
    if renameat2(_AT_FDCWD, os.fsencode(old), _AT_FDCWD, os.fsencode(new), flag) == 0:
        return True
    code = ctypes.get_errno()
    if code in (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP):
        return False
    raise OSError(code, os.strerror(code), str(new))


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
