"""TensorStore's OCDBT database, in which Orbax keeps Zarr's values unless they are plain files."""

import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from bridge.core.errors import parsing
from bridge.formats.folder import CheckpointFolder
from bridge.storage.byte_sources import ByteSource, Memory, Window
from bridge.storage.store import Location

if TYPE_CHECKING:
    import tensorstore

MANIFEST = "manifest.ocdbt"
# A database also keeps the nodes of its earlier versions, and each process writes a database of its own.
_DATA_FILE = re.compile(r"[0-9a-f]{32}")
_PROCESS_FILE = re.compile(r"([\w.]+/)*(manifest\.ocdbt|d/[0-9a-f]{32})")

_Entry = dict[str, Any]  # as `tensorstore.ocdbt.dump` gives it


class DatabaseReader:
    """Finds the values of a database. TensorStore decodes the index; the values are then runs of plain files."""

    def __init__(self, folder: CheckpointFolder) -> None:
        self._folder = folder
        self._entries: dict[str, _Entry] | None = None
        if MANIFEST not in folder:  # a tree with no arrays has none, so only asking for an array is an error
            return
        folder.claim_under("d", _DATA_FILE)
        for process in folder.location.names("ocdbt.*"):
            folder.claim_under(process, _PROCESS_FILE)
        self._entries = _read_index(folder)

    def get(self, key: str) -> ByteSource | None:
        """The value of `key`, if it has one."""
        if self._entries is None:
            return self._folder[MANIFEST]  # raises that it is missing
        entry = self._entries.get(key)
        if entry is None:
            return None
        if "inline_value" in entry:
            return Memory(f"{key} in {self._folder.location}", entry["inline_value"])
        _, directory, file, offset, length = entry["indirect_value"].split(":")
        return Window(self._folder[directory + file], int(offset), int(length))


class DatabaseWriter:
    """Stores values in a database. Threads and ranks may do so at once: commits are conditional."""

    def __init__(self, folder: Location) -> None:
        import tensorstore

        base = folder.tensorstore_spec()
        spec = {"driver": "ocdbt", "base": base.json}
        self._database = tensorstore.KvStore.open(spec, context=base.context).result()

    def put(self, key: str, data: bytes) -> None:
        """Store one value. Raises OSError if the store fails."""
        try:
            self._database.write(key, data).result()
        except ValueError as error:
            cause, _, _ = str(error).partition(" [")  # the rest is TensorStore's source locations
            raise OSError(cause) from error


def _read_index(folder: CheckpointFolder) -> dict[str, _Entry]:
    """The entry of each key in the newest version."""
    import tensorstore

    with parsing(folder[MANIFEST].name):
        spec = folder.location.tensorstore_spec()
        base = tensorstore.KvStore.open(spec.json, context=spec.context).result()
        root = tensorstore.ocdbt.dump(base).result()["versions"][-1]["root"]
        if not root["statistics"]["num_keys"]:
            return {}
        return {key.decode(): entry for key, entry in _leaves(base, root["location"], b"")}


def _leaves(base: "tensorstore.KvStore", node: str, prefix: bytes) -> Iterator[tuple[bytes, _Entry]]:
    import tensorstore

    for entry in tensorstore.ocdbt.dump(base, node).result()["entries"]:
        if "location" in entry:
            yield from _leaves(base, entry["location"], prefix + entry["subtree_common_prefix"])
        else:
            yield prefix + entry["key"], entry
