"""Where Zarr keeps its values: plain files, or TensorStore's OCDBT database."""

import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from bridge.core.errors import parsing
from bridge.formats.checkpoint import Folder
from bridge.storage.byte_sources import ByteSource, File, Memory, Window

Store = Callable[[str], ByteSource | None]
MANIFEST = "manifest.ocdbt"
# A database also keeps the nodes of its earlier versions, and each process writes a database of its own.
_DATA_FILE = re.compile(r"[0-9a-f]{32}")
_PROCESS_FILE = re.compile(r"([\w.]+/)*(manifest\.ocdbt|d/[0-9a-f]{32})")


def _base(path: Path) -> dict[str, str]:
    return {"driver": "file", "path": f"{path.absolute()}/"}


def read_files(folder: Folder) -> Store:
    return lambda key: File(folder.locate(key)) if key in folder else None


def read_database(folder: Folder) -> Store:
    """TensorStore decodes the index. The values are then runs of plain files, and are read like any others."""
    if MANIFEST not in folder:  # a tree with no arrays has none, so only asking for an array is an error
        return lambda key: folder[MANIFEST]
    import tensorstore as ts

    def leaves(location: str, prefix: bytes) -> Iterator[tuple[bytes, dict[str, Any]]]:
        for entry in ts.ocdbt.dump(base, location).result()["entries"]:
            if "location" in entry:
                yield from leaves(entry["location"], prefix + entry["subtree_common_prefix"])
            else:
                yield prefix + entry["key"], entry

    def extent(key: str, entry: dict[str, Any]) -> ByteSource:
        if "inline_value" in entry:
            return Memory(f"{key} in {folder.path}", entry["inline_value"])
        _, directory, file, offset, length = entry["indirect_value"].split(":")
        return Window(folder[directory + file], int(offset), int(length))

    def get(key: str) -> ByteSource | None:
        return extent(key, entries[key]) if key in entries else None

    folder.claim_under("d", _DATA_FILE)
    for process in folder.path.glob("ocdbt.*"):
        folder.claim_under(process.name, _PROCESS_FILE)
    with parsing(folder[MANIFEST].name):
        base = ts.KvStore.open(_base(folder.path)).result()
        root = ts.ocdbt.dump(base).result()["versions"][-1]["root"]
        found = leaves(root["location"], b"") if root["statistics"]["num_keys"] else ()
        entries = {key.decode(): entry for key, entry in found}
    return get


def write_database(path: Path) -> Callable[[str, bytes], None]:
    """A function that stores a value. Threads and ranks may call it at once: commits are conditional."""
    import tensorstore as ts

    database = ts.KvStore.open({"driver": "ocdbt", "base": _base(path)}).result()

    def put(key: str, data: bytes) -> None:
        try:
            database.write(key, data).result()
        except ValueError as error:
            raise OSError(str(error).partition(" [")[0]) from error

    return put
