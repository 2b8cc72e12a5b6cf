"""Finds the entries that every rank should hold alike, and does not."""

import pickle
from collections.abc import Hashable, Mapping

from zlib_ng import zlib_ng

from bridge.core.box import tile_shape
from bridge.core.dtypes import raw
from bridge.core.errors import warn
from bridge.core.ranks import Ranks
from bridge.core.tensor import SCRATCH_BYTES, LazyTensor

_LISTED_NAMES = 5


def differing(entries: Mapping[str, object], ranks: Ranks) -> list[str]:
    """The names whose values are not the same on all the ranks that have them. Collective."""
    if ranks.size == 1:
        return []
    reports = ranks.run_and_gather(lambda: {name: _fingerprint(value) for name, value in entries.items()})
    seen: dict[str, set[Hashable]] = {}
    for report in reports:
        for name, fingerprint in report.items():
            seen.setdefault(name, set()).add(fingerprint)
    return [name for name, fingerprints in seen.items() if len(fingerprints) > 1]


def warn_differing(names: list[str], consequence: str) -> None:
    """Warn of the entries that `differing` has named, if there are any."""
    if not names:
        return
    listing = ", ".join(names[:_LISTED_NAMES])
    if len(names) > _LISTED_NAMES:
        listing += f" and {len(names) - _LISTED_NAMES} more"
    warn(f"These are not sharded, and differ between the ranks: {listing}. {consequence}")


def _fingerprint(value: object) -> Hashable:
    if isinstance(value, LazyTensor):
        return repr(value), _checksum(value)
    if isinstance(value, str | int | float | None):
        return repr(value)
    return zlib_ng.crc32(pickle.dumps(value))


def _checksum(tensor: LazyTensor) -> int:
    """The CRC-32 of the elements in C order, whatever order the tensor is best read in."""
    if tensor.abstract:
        return 0
    tile = tile_shape(tensor.shape, range(len(tensor.shape)), SCRATCH_BYTES)
    crc = 0
    for box in tensor.box.tiles(tile):
        crc = zlib_ng.crc32(raw(tensor.load(box)), crc)
    return crc
