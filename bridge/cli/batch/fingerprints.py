"""Tells whether an output was made from the same source and options."""

import hashlib
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from bridge.core.errors import BridgeError
from bridge.core.values import raise_faults
from bridge.formats import shard_index
from bridge.formats.checkpoint import Checkpoint
from bridge.formats.folder import CheckpointFolder
from bridge.formats.hub import is_on_hub
from bridge.formats.manifest import Manifest
from bridge.formats.safetensors import COPIED
from bridge.pipeline.checkpoints import open_checkpoint, read_checkpoint, read_run
from bridge.pipeline.convert import Conversion
from bridge.pipeline.reading import AS_STORED, Reading
from bridge.rules.rule_lists import as_data
from bridge.storage.local import disk_path, on_disk

NOTE = "batch"  # in bridge.json's notes: a hash of the options, and of the files' names, sizes and times
DETAIL = "batch_detail"  # a hash that also shows a change which kept a file's size and time
SOURCES = "batch_sources"  # the files and folders in the source that were read


def files(path: Any) -> list[tuple[str, int, int]]:
    """The name, size and time of every file of a checkpoint. The stamp hashes the repr of this list."""
    if path is None:
        return []
    if is_on_hub(path):
        return files(open_checkpoint(path).path)

    root = Path(path)
    listing = []
    for file in sorted([root, *root.rglob("*")]):
        with suppress(FileNotFoundError):
            if not file.is_dir():
                status = file.stat()
                listing.append((os.path.relpath(file, path), status.st_size, status.st_mtime_ns))
    return listing


def stamp_of(job: Conversion) -> str:
    """The hash that is stored as NOTE. Its text is part of format 1: any change would redo every finished export."""
    options = job.options
    spelled = (
        f"Options(rules={as_data(options.rules)!r}, direction={options.direction!r}, lr={options.lr!r}, "
        f"subtree={options.subtree!r}, include={options.include!r}, exclude={options.exclude!r}, "
        f"dtype={options.dtype!r}, partial=False, lenient=False)"
    )
    text = f"({files(job.source)!r}, {files(job.like)!r}, {spelled}, {job.to!r}, {job.step!r}, {job.item!r})"
    reading = options.reading
    if reading != AS_STORED:
        text += f" whole={reading.whole} dequantize={reading.dequantize} adapter={files(reading.adapter)!r}"
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()


def _inputs(job: Conversion) -> Iterator[Path]:
    """Every local file that the job may read, through links and indexes too."""
    for given in (job.source, job.like, job.options.reading.adapter):
        if given is None or is_on_hub(given):
            continue
        path = Path(given)
        if path.is_dir():
            yield from _files_through_links(path, set())
            continue
        yield path
        if job.options.rules:
            yield path.with_name("config.json")
        if shard_index.is_index(path.name):
            with suppress(BridgeError):
                folder = CheckpointFolder(on_disk(path.parent))
                for name in shard_index.shard_names(on_disk(path)):
                    yield disk_path(folder.locate(name))


def _files_through_links(folder: Path, seen: set[Path]) -> Iterator[Path]:
    seen.add(folder.resolve())
    with suppress(OSError):
        for entry in sorted(folder.iterdir()):
            if not entry.is_dir():
                yield entry
            elif entry.resolve() not in seen:
                yield from _files_through_links(entry, seen)


def _statuses(job: Conversion) -> Iterator[tuple[str, os.stat_result]]:
    for file in _inputs(job):
        with suppress(OSError):
            yield file.name, file.stat()


def notes_for(job: Conversion) -> dict[str, Any]:
    """What an output of this job, made now, has in its bridge.json."""
    # A copy that keeps times, or a second save within one tick, still moves a file's ctime.
    details = []
    for name, status in _statuses(job):
        details.append((name, status.st_size, status.st_mtime_ns, status.st_ctime_ns))
    detail_hash = hashlib.sha256(ascii(details).encode()).hexdigest()
    return {NOTE: stamp_of(job), DETAIL: detail_hash}


def _item_folder(destination: Path, item: str | Sequence[str]) -> Path:
    """The folder of a step's one item, if `destination` is such a step, or else `destination` itself."""
    if isinstance(item, str) and (destination / item).is_dir():
        return destination / item
    return destination


def export_at(destination: Path, item: str | Sequence[str] = ()) -> Checkpoint | None:
    """The whole output that a batch made at `destination`, if there is one. `item` is its name within a step."""
    with suppress(BridgeError):
        location = on_disk(_item_folder(destination, item))
        export = read_run(location, Reading(whole=True)) or read_checkpoint(location)
        raise_faults(export.tree)
        if NOTE in export.manifest.notes:
            return export
    return None


def is_up_to_date(export: Checkpoint | None, job: Conversion) -> bool:
    """Whether `export` was made from what `job` has in its notes."""
    if export is None:
        return False
    notes = export.manifest.notes
    if notes[NOTE] != job.notes[NOTE]:
        return False
    if not all((export.path / name).exists() for name in notes.get(COPIED, ())):
        return False
    if DETAIL in notes:
        return notes[DETAIL] == job.notes[DETAIL]
    return not _has_newer_unstamped_input(export, job)


def _has_newer_unstamped_input(export: Checkpoint, job: Conversion) -> bool:
    """For an export that has no DETAIL: whether a file that its stamp does not cover has changed since."""
    stamped = set()
    for path in (job.source, job.like):
        stamped.add(Path(str(path)).name)
        stamped.update(Path(name).name for name, _, _ in files(path))
    made = _modified(export)
    return any(name not in stamped and status.st_mtime_ns > made for name, status in _statuses(job))


def _modified(checkpoint: Checkpoint) -> int:
    return checkpoint.path.stat().st_mtime_ns


def is_ours(destination: Path, item: str | Sequence[str] = ()) -> bool:
    """Whether a batch made the output at `destination`, be it whole or damaged."""
    destination = _item_folder(destination, item)
    if destination.is_file():
        with suppress(BridgeError):
            return NOTE in read_checkpoint(on_disk(destination)).manifest.notes

    with suppress(BridgeError):
        run = read_run(on_disk(destination), Reading(whole=True))
        if run and NOTE in run.manifest.notes:
            return True

    folders = [destination]
    if destination.name.isdecimal():  # a step, whose items each have a manifest
        folders += destination.glob("*/")
    return any(map(_has_stamp, folders))


def _has_stamp(folder: Path) -> bool:
    try:
        text = CheckpointFolder(on_disk(folder))[Manifest.FILE].take()
        return NOTE in Manifest.parse(text, folder).notes
    except BridgeError:
        return False


def sources_of(checkpoint: Checkpoint) -> list[str]:
    """The files and folders at the top of a checkpoint that were read."""
    return sorted({name.partition("/")[0] for name in checkpoint.files})


def has_lost_files(export: Checkpoint, source: Checkpoint) -> bool:
    """Whether something that `export` was made from is gone from its source."""
    if not source.path.is_dir():
        return False
    notes = export.manifest.notes
    if SOURCES in notes:
        return not set(notes[SOURCES]).issubset(sources_of(source))
    return _modified(source) > _modified(export)


def is_stand_in(export: Checkpoint, source: Checkpoint) -> bool:
    """Whether the source now opens as other files that were there all along, and not as a new save."""
    if SOURCES not in export.manifest.notes or not has_lost_files(export, source):
        return False
    made = _modified(export)
    return all(disk_path(source.folder / name).stat().st_ctime_ns <= made for name in source.files)
