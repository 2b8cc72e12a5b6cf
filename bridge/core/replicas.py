"""Finds the entries that every rank should hold alike, and does not."""

import pickle
from collections.abc import Mapping
from typing import Any

from zlib_ng import zlib_ng

from bridge.core.box import tile_shape
from bridge.core.dtypes import raw
from bridge.core.errors import warn
from bridge.core.ranks import Ranks
from bridge.core.tensor import SCRATCH_BYTES, LazyTensor


def _fingerprint(value: Any) -> Any:
    if not isinstance(value, LazyTensor):
        return repr(value) if isinstance(value, str | int | float | None) else zlib_ng.crc32(pickle.dumps(value))
    crc = 0
    for box in (
        () if value.abstract else value.box.tiles(tile_shape(value.shape, range(len(value.shape)), SCRATCH_BYTES))
    ):
        crc = zlib_ng.crc32(raw(value.load(box)), crc)
    return repr(value), crc


def differing(entries: Mapping[str, Any], ranks: Ranks) -> list[str]:
    """The names whose values are not the same on all the ranks that have them. Collective."""
    if ranks.size == 1:
        return []
    seen: dict[str, set] = {}
    for found in ranks.run_and_gather(lambda: {name: _fingerprint(value) for name, value in entries.items()}):
        for name, fingerprint in found.items():
            seen.setdefault(name, set()).add(fingerprint)
    return [name for name, fingerprints in seen.items() if len(fingerprints) > 1]


def warn_differing(names: list[str], consequence: str) -> None:
    if names:
        more = f" and {len(names) - 5} more" * (len(names) > 5)
        message = f"These are not sharded, and differ between the ranks: {', '.join(names[:5])}{more}. {consequence}"
        warn(message)
