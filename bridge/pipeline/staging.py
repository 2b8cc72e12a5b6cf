"""Local outputs are built beside their destination and renamed into place, so that none is ever seen half written."""

import os
import shutil
import stat
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path, PurePosixPath

from bridge.core import executor
from bridge.core.errors import BridgeError
from bridge.formats.writer import Content, Edition
from bridge.pipeline.authors import OtherStage
from bridge.pipeline.file_sink import still_stored
from bridge.pipeline.journal import Entries
from bridge.pipeline.kept_files import inherit, link_kept
from bridge.pipeline.layout import Layout
from bridge.pipeline.overwrite import Replacement, plan_replacement
from bridge.pipeline.pending import Order, Terms, Tickets
from bridge.pipeline.staging_folders import (
    NEW,
    OLD,
    StagingFolder,
    clear_abandoned,
    resumable_folders,
    stranded_checkpoints,
)
from bridge.storage.local import disk_path
from bridge.storage.local_writes import create, flush, rename_at_once, write_at
from bridge.storage.store import Location


class Staging:
    """The `PendingOutput` of a local destination: a hidden folder beside it, which is locked while it is in use."""

    def __init__(self, order: Order) -> None:
        self._order = order
        self._destination = destination = disk_path(order.destination)
        clear_abandoned(destination)
        self._plan()
        self._was_free = not destination.exists()
        self._made_parents = [parent for parent in destination.parents if not parent.exists()]
        earlier = resumable_folders(destination)
        folder = None
        if order.fingerprint in earlier:
            folder = StagingFolder.resumed(destination, earlier[order.fingerprint])
        self.has_dropped_work = bool(earlier) and folder is None
        clear_abandoned(destination, keep_resumable=False)
        if folder is None:
            _check_space(destination, destination.parents[len(self._made_parents)], order.nbytes)
            folder = StagingFolder.made(destination, order.fingerprint, order.ranks, order.source)
        self._folder = folder
        self._new = folder.path / NEW
        self._is_resumed = self._new.exists()
        scratch = PurePosixPath(folder.path)
        self.terms = Terms(scratch / NEW, scratch, scratch, Edition(), folder.ranks)

    def trusted(self, layout: Layout, entries: Entries) -> Entries:
        """The blocks that are still in their files."""
        return still_stored(self._new, layout, entries)

    def open(self, layout: Layout) -> Tickets:
        """Create the files that have blocks in them."""
        if self._is_resumed:
            self._undo_commit(layout)
        if self._order.footprint.is_folder:
            self._new.mkdir(exist_ok=True)
        self._create(layout.by_file)
        return {}

    def commit(self, layout: Layout, entries: Entries, contents: Iterable[Content]) -> list[str]:
        """Write the contents, flush the output, and move it into place."""
        destination = self._destination
        contents = list(contents)
        self._folder.check_lock()
        self._create({content.file for content in contents} - layout.by_file.keys())
        for file, data, offset in contents:
            is_shared = self._order.ranks > 1 and file in layout.by_file
            write_at(self._new / file, [offset or 0], memoryview(data), is_shared)
        # Many at once, so that the file system can flush them in one transaction.
        executor.run_requests(flush, [*self._new.rglob("*"), self._new])
        replacement = self._plan()
        if destination.exists():
            self._replace(replacement)
        else:
            self._folder.end_attempts()
            if not rename_at_once(self._new, destination, exchange=False):
                os.rename(self._new, destination)
        flush(destination.parent)
        return [
            f"A killed run left what was once {destination} in {old}. Take what you need, and remove {old.parent}."
            for old in stranded_checkpoints(destination)
        ]

    def close(self, keep: bool) -> None:
        """Remove all that is left: an output that was not committed, or the one that it replaced."""
        was_beaten = self._was_free and self._destination.exists()  # by another run, so this work is of no use
        self._folder.close(keep and not was_beaten)
        with suppress(OSError):
            for parent in self._made_parents:
                parent.rmdir()

    def _plan(self) -> Replacement:
        replacement = plan_replacement(self._order.destination, self._order.overwrite, self._order.footprint)
        if self._order.author:
            self._order.author.check(replacement)
        return replacement

    def _create(self, names: Iterable[str]) -> None:
        files = [self._new / name for name in names]
        folders = {folder for file in files for folder in file.parents if self._new in folder.parents}
        for folder in sorted(folders):
            folder.mkdir(exist_ok=True)
        for file in files:
            create(file)

    def _undo_commit(self, layout: Layout) -> None:
        """A commit that was cut short has added metadata, links to the destination's files, and their permissions."""
        ours = {self._new / name for name in layout.by_file}
        for path in [self._new, *self._new.rglob("*")]:
            if path in ours or (path.is_dir() and not path.is_symlink()):
                path.chmod(path.stat().st_mode | stat.S_IWUSR)
        for path in sorted(self._new.rglob("*"), reverse=True):
            if path.is_dir() and not path.is_symlink():
                with suppress(OSError):  # it has files with blocks in it
                    path.rmdir()
            elif path not in ours:
                path.unlink()

    def _replace(self, replacement: Replacement) -> None:
        destination = self._destination
        inherit(self._new, replacement, self._order.footprint)
        for folder, _, _ in os.walk(self._new):
            flush(folder)
        self._folder.end_attempts()
        if rename_at_once(self._new, destination, exchange=True):
            old = self._new
            self._check_replaced(replacement, old, undo=lambda: rename_at_once(old, destination, exchange=True))
        else:
            old = self._folder.path / OLD
            if destination.is_dir() or self._new.is_dir():
                os.rename(destination, old)
                self._check_replaced(replacement, old, undo=lambda: os.rename(old, destination))
            os.replace(self._new, destination)
        if destination.is_dir():
            link_kept(old, destination, replacement)  # whatever was put there in the meantime

    def _check_replaced(self, replacement: Replacement, old: Path, undo: Callable[[], object]) -> None:
        """Put back what another stage has committed since the last look. Only now can it no longer change."""
        if self._order.author is None:
            return
        try:
            self._order.author.check(replacement, Location(self._order.destination.store, PurePosixPath(old)))
        except OtherStage:
            undo()
            raise


def _check_space(destination: Path, existing_parent: Path, nbytes: int) -> None:
    disk = shutil.disk_usage(existing_parent)
    if disk.total and disk.free < nbytes:
        raise BridgeError(
            f"{destination} needs {nbytes:,} bytes, and its disk has {disk.free:,} free. No space is left for it: "
            "free some, or choose another disk."
        )
