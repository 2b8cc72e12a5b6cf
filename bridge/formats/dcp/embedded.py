"""The chunks of a DCP folder that was saved with `serialization_format=SAFETENSORS`.

Each data file ends in a whole safetensors file, which has one chunk for each key. The metadata gives every such chunk
that file's offset, and the length of its own data.
"""

from typing import Any

from bridge.core.box import Shape
from bridge.core.errors import Damaged
from bridge.core.values import Refused, raise_faults
from bridge.formats.folder import CheckpointFolder
from bridge.formats.manifest import Manifest
from bridge.formats.safetensors.ranks import chunk_starts
from bridge.formats.safetensors.reader import contents, is_safetensors
from bridge.storage.byte_sources import ByteSource, Window

_OVERWRITTEN = Refused(
    "had several chunks on one rank, and with serialization_format=SAFETENSORS torch stores only the last. Save it "
    "with the default format"
)


class EmbeddedFiles:
    """The safetensors files inside one folder's data files. Each header is read once."""

    def __init__(self, folder: CheckpointFolder) -> None:
        self._folder = folder
        self._opened: dict[tuple[str, int], tuple[dict[str, Any], dict[str, Shape]]] = {}

    def begins_at(self, file: str, offset: int) -> bool:
        """Whether there is one at this place."""
        return (file, offset) in self._opened or is_safetensors(self._rest(file, offset))

    def chunk(self, file: str, offset: int, key: str, start: Shape) -> Any:
        """The chunk of `key` that begins at `start`, or why it cannot be read."""
        if (file, offset) not in self._opened:
            held = contents(self._rest(file, offset), Manifest())
            self._opened[file, offset] = held.tensors, chunk_starts(held.metadata, held.name)
        tensors, starts = self._opened[file, offset]
        if key not in tensors:
            raise Damaged(self._folder.location / file, f"it lacks {key}")
        raise_faults(tensors[key])
        return tensors[key] if starts.get(key) == start else _OVERWRITTEN

    def _rest(self, file: str, offset: int) -> ByteSource:
        data = self._folder[file]
        return Window(data, offset, data.size - offset)
