"""Opens one `.npz` file."""

import zipfile
from collections.abc import Mapping
from operator import attrgetter
from typing import Any

from bridge.core.errors import BridgeError, Damaged, parsing
from bridge.core.tensor import LazyTensor
from bridge.core.tree import flatten, nest
from bridge.core.values import Faulty, Refused, entry_or_fault
from bridge.formats.checkpoint import Checkpoint
from bridge.formats.manifest import Manifest
from bridge.formats.names import paths_of_slashed, stored_names
from bridge.formats.npz import MANIFEST_MARK, NAME, RECORD_SUFFIX
from bridge.formats.npz.entries import check_is_as_written, read_entry
from bridge.formats.recorded_tree import as_fault, restore
from bridge.formats.zips.directory import Directory
from bridge.storage.byte_sources import ByteSource, Window, prefetch
from bridge.storage.decompress import Workspaces
from bridge.storage.store import Location

_HEADER_BYTES = 4608  # holds a record's two headers, and the first read of one that is compressed
_SIGN_BYTES = 32


def read(location: Location) -> Checkpoint:
    """The checkpoint that is this one file."""
    file = location.open()
    workspaces = Workspaces()
    with parsing(file.name, undecodable=(NotImplementedError,)):  # for a zip version that does not exist
        directory = Directory(file)
        prefetch(_start_of(directory.around(info)) for info in directory.records)
        manifest = _manifest(file, directory)
    records: dict[str, zipfile.ZipInfo] = {}
    entries: dict[str, Any] = {}
    for info in directory.records:
        if info.filename.endswith("/") and not info.file_size:
            continue
        key = info.filename.removesuffix(RECORD_SUFFIX)
        if key in entries:
            entries[key] = Faulty.of(BridgeError(f"{location} has {key} twice. Save it again with one."))
        elif manifest.tree:
            entries[key] = entry_or_fault(_own_entry, directory, info, workspaces, manifest)
        else:
            entries[key] = entry_or_fault(read_entry, directory, info, workspaces)
        records[key] = info

    paths = paths_of_slashed(entries)
    names = stored_names(paths.values())
    if manifest.tree:
        _check_records({names[paths[key]]: [info.CRC] for key, info in records.items()}, manifest)
    tree = nest({paths[key]: leaf for key, leaf in entries.items()})
    stored = {names[paths[key]]: leaf for key, leaf in entries.items() if isinstance(leaf, LazyTensor)}
    files = frozenset([location.name])
    restored = restore(manifest, tree, stored)
    _raise_hidden_faults(entries, restored)
    return Checkpoint(location, NAME, restored, stored, manifest, files, workspaces=workspaces)


def _own_entry(directory: Directory, info: zipfile.ZipInfo, workspaces: Workspaces, manifest: Manifest) -> Any:
    """The entry for a record that we wrote."""
    check_is_as_written(directory, info)
    entry = read_entry(directory, info, workspaces)
    return as_fault(entry, info.filename, manifest) if isinstance(entry, Refused) else entry


def _raise_hidden_faults(entries: Mapping[str, Any], restored: Any) -> None:
    """A plain value comes from bridge.json, and its damaged record may go by another name than it does."""
    faults = [entry for entry in entries.values() if isinstance(entry, Faulty)]
    if not faults:
        return
    shown = {leaf for leaf in flatten(restored).values() if isinstance(leaf, Faulty)}
    for fault in faults:
        if fault not in shown:
            raise fault.error


def _start_of(record: ByteSource) -> ByteSource:
    return Window(record, 0, min(record.size, _HEADER_BYTES))


def _manifest(file: ByteSource, directory: Directory) -> Manifest:
    """The bridge.json after the last record. Either of its ends shows that it is there."""
    if not directory.records:
        if directory.start:
            raise Damaged(file.name, "its directory lists none of its records")
        return Manifest()
    last = max(directory.records, key=attrgetter("header_offset"))
    start = directory.data_start(last) + last.compress_size
    stop = directory.start - len(MANIFEST_MARK)
    if start == directory.start:
        return Manifest()
    text = Window(file, min(start, stop), max(stop - start, 0))
    has_sign = Manifest.SIGN.match(text.head(_SIGN_BYTES).decode("latin-1"))
    if has_sign or file.take(stop, len(MANIFEST_MARK)) == MANIFEST_MARK:
        return Manifest.parse_inside(text.take(), file.name)
    return Manifest()


def _check_records(crcs: Mapping[str, list[int]], manifest: Manifest) -> None:
    """NumPy reads the records, so they must be those that bridge.json was written with."""
    for name in sorted(crcs.keys() | manifest.checksums.keys()):
        if crcs.get(name) != manifest.checksums.get(name):
            raise manifest.mismatch(f"{name} is new, missing or changed")
