"""Tells whether an output was made from the same source and options."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import PurePosixPath
from typing import Any

from bridge.cli.batch import job_paths
from bridge.cli.batch.inputs import Input, Inputs
from bridge.core.errors import if_readable
from bridge.core.values import raise_faults
from bridge.formats import orbax
from bridge.formats.checkpoint import Checkpoint
from bridge.formats.claim import check_is_finished
from bridge.formats.folder import CheckpointFolder
from bridge.formats.hub import is_on_hub
from bridge.formats.manifest import Manifest
from bridge.formats.safetensors import COPIED
from bridge.pipeline.checkpoints import read_checkpoint, read_run
from bridge.pipeline.convert import Conversion
from bridge.pipeline.reading import AS_STORED, Reading
from bridge.rules.rule_lists import as_data, usual_data
from bridge.storage.local import disk_path
from bridge.storage.store import Location

# The keys of what a batch notes in an export's bridge.json. The first release wrote only NOTE.
NOTE = "batch"  # a hash of the options, and of the files' names, sizes and times
DETAIL = "batch_detail"  # a hash of what NOTE misses: the files' ctimes, linked files, and the rules' alternatives
SOURCES = "batch_sources"  # the files and folders in the source that were read
PRESENT = "batch_present"  # where a bucket is involved: a hash of each file and folder that the source had


def _hash(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()


def stamp_of(job: Conversion, inputs: Inputs) -> str:
    """The hash that is stored as NOTE. Its text is part of format 1: any change would redo every finished export."""
    options = job.options
    spelled = (
        f"Options(rules={usual_data(options.rules)!r}, direction={options.direction!r}, lr={options.lr!r}, "
        f"subtree={options.subtree!r}, include={options.include!r}, exclude={options.exclude!r}, "
        f"dtype={options.dtype!r}, partial=False, lenient=False)"
    )
    text = f"({inputs.source.files!r}, {inputs.like.files!r}, {spelled}, {job.to!r}, {job.step!r}, {job.item!r})"
    reading = options.reading
    if reading != AS_STORED:
        text += f" whole={reading.whole} dequantize={reading.dequantize} adapter={inputs.adapter.files!r}"
    if job.orbax.given:
        text += f" {job.orbax.given!r}"
    return _hash(text)


def _all_it_may_read(job: Conversion, inputs: Inputs) -> Iterator[Location]:
    for one in inputs:
        yield from one.all_it_may_read(has_rules=bool(job.options.rules))


def _details(job: Conversion, inputs: Inputs) -> Iterator[tuple]:
    """A copy that keeps times, or a second save within one tick, still moves a file's ctime."""
    for file in _all_it_may_read(job, inputs):
        if file.store.is_remote:
            yield file.name, file.version()
            continue
        with suppress(OSError):
            status = disk_path(file).stat()
            yield file.name, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def notes_for(job: Conversion, inputs: Inputs) -> dict[str, Any]:
    """What an output of this job, made now, has in its bridge.json."""
    details = [*_details(job, inputs), as_data(job.options.rules)]
    return {NOTE: stamp_of(job, inputs), DETAIL: _hash(ascii(details))}


def notes_on_source(source: Checkpoint, listed: Input, destination: Location) -> dict[str, Any]:
    """What later runs need, to tell a source that is being deleted from one that was saved again."""
    notes: dict[str, Any] = {SOURCES: sources_of(source)}
    if source.location.store.is_remote or destination.store.is_remote:  # whose clocks cannot be compared
        notes[PRESENT] = _hashes_at_top(listed)
    return notes


def _hashes_at_top(listed: Input) -> dict[str, str]:
    groups: dict[str, list[tuple]] = {}
    for name, size, modified in listed.files:
        top = name.partition("/")[0]
        groups.setdefault(top, []).append((name, size, modified))
    return {name: _hash(repr(files))[:16] for name, files in groups.items()}


def _item_folder(destination: Location, item: str | Sequence[str]) -> Location:
    """The folder of a step's one item, if `destination` is such a step, or else `destination` itself."""
    if isinstance(item, str) and (destination / item).is_folder():
        return destination / item
    return destination


def export_at(destination: Location, item: str | Sequence[str] = ()) -> Checkpoint | None:
    """The whole output that a batch made at `destination`, if there is one. `item` is its name within a step."""
    if not destination.exists():
        return None
    if destination.is_folder():
        destination.survey()
    with if_readable():
        check_is_finished(destination)
        location = _item_folder(destination, item)
        export = read_run(location, Reading(whole=True)) or read_checkpoint(location)
        raise_faults(export.tree)
        if NOTE in export.manifest.notes:
            return export
    return None


def is_up_to_date(export: Checkpoint | None, job: Conversion) -> bool:
    """Whether `export` was made from what `job` has in its notes."""
    if export is None:
        return False
    if not all((export.location / name).exists() for name in export.manifest.notes.get(COPIED, ())):
        return False
    inputs = Inputs.of(job)
    if _has_notes(export, job, inputs):
        return True
    if not any(is_on_hub(one.given) for one in inputs):
        return False
    # The first batches downloaded a model, and stamped its export with the files in the cache.
    downloaded = Inputs(*(one.as_downloaded() for one in inputs))
    return _has_notes(export, replace(job, notes=notes_for(job, downloaded)), downloaded)


def _has_notes(export: Checkpoint, job: Conversion, inputs: Inputs) -> bool:
    notes = export.manifest.notes
    if notes[NOTE] != job.notes[NOTE]:
        return False
    if DETAIL in notes:
        return notes[DETAIL] == job.notes[DETAIL]
    return _are_on_disk(export) and not _has_newer_unstamped_input(export, job, inputs)


def _has_newer_unstamped_input(export: Checkpoint, job: Conversion, inputs: Inputs) -> bool:
    """For an export that has no DETAIL: whether a file that its stamp does not cover has changed since."""
    stamped = set()
    for one in (inputs.source, inputs.like):
        stamped.add(job_paths.name_of(str(one.given)).name)
        stamped.update(PurePosixPath(name).name for name, _, _ in one.files)
    made = _modified(export)
    for file in _all_it_may_read(job, inputs):
        with suppress(OSError):
            if file.name not in stamped and disk_path(file).stat().st_mtime_ns > made:
                return True
    return False


def _are_on_disk(*checkpoints: Checkpoint) -> bool:
    return not any(checkpoint.location.store.is_remote for checkpoint in checkpoints)


def _modified(checkpoint: Checkpoint) -> int:
    return checkpoint.path.stat().st_mtime_ns


def is_ours(destination: Location, item: str | Sequence[str] = ()) -> bool:
    """Whether a batch made the output at `destination`, be it whole or damaged."""
    if not destination.exists():
        return False
    destination = _item_folder(destination, item)
    if destination.is_file():
        with if_readable():
            return NOTE in read_checkpoint(destination).manifest.notes

    with if_readable():
        run = read_run(destination, Reading(whole=True))
        if run and NOTE in run.manifest.notes:
            return True

    folders = [destination]
    is_numbered = destination.name.isdecimal() and destination.is_folder()
    if is_numbered or (destination / orbax.STEP).is_file():  # a step, whose items each have a manifest
        folders += [destination / name for name in destination.folders()]
    return any(map(_has_stamp, folders))


def _has_stamp(folder: Location) -> bool:
    with if_readable():
        text = CheckpointFolder(folder)[Manifest.FILE].take()
        return NOTE in Manifest.parse(text, folder).notes
    return False


def sources_of(checkpoint: Checkpoint) -> list[str]:
    """The files and folders at the top of a checkpoint that were read."""
    return sorted({name.partition("/")[0] for name in checkpoint.files})


def has_lost_files(export: Checkpoint, source: Checkpoint) -> bool:
    """Whether something that `export` was made from is gone from its source."""
    if not source.location.is_folder():
        return False
    notes = export.manifest.notes
    if SOURCES in notes:
        return not set(notes[SOURCES]).issubset(sources_of(source))
    return not _are_on_disk(export, source) or _modified(source) > _modified(export)


def is_stand_in(export: Checkpoint, source: Checkpoint) -> bool:
    """Whether the source now opens as other files that were there all along, and not as a new save."""
    notes = export.manifest.notes
    if SOURCES not in notes or not has_lost_files(export, source):
        return False
    if _are_on_disk(export, source):
        made = _modified(export)
        return all(disk_path(source.folder / name).stat().st_ctime_ns <= made for name in source.files)
    before = notes.get(PRESENT, {})
    now = _hashes_at_top(Input(source.location))
    return all(name in before and before[name] == now.get(name) for name in sources_of(source))
