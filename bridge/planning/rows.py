"""The rows of a plan: what becomes of each entry."""

from enum import StrEnum
from typing import Any, NamedTuple

from bridge.core import dtypes
from bridge.core.tensor import LazyTensor
from bridge.core.tree import KeyPath
from bridge.reports.results import Entry
from bridge.rules.statements import Keep, Skip


class Status(StrEnum):
    """What becomes of an entry. The public results have these as plain strings."""

    EXACT = "exact"  # it has the same bits, perhaps rearranged
    CAST = "cast"  # it has another dtype
    SCALED = "scaled"  # it is multiplied or offset
    APPROXIMATE = "approximate"  # Optax computes its optimizer only approximately
    TIED = "tied"  # it is the same tensor as another
    DERIVED = "derived"  # it is worked out from others
    KEPT = "kept"  # it comes from `like`
    STORED = "stored"  # it has no place in the destination, and goes to bridge.json
    SKIPPED = "skipped"  # it is left behind


class Row(NamedTuple):
    """One row of a plan. `entry` is what the user sees, and the other fields are what code may go by."""

    entry: Entry
    source: KeyPath | None = None  # None also where the value is made from several entries
    destination: KeyPath | None = None
    statement: Skip | Keep | None = None  # the one that settled an entry of `like`


def describe(
    source: str | None,
    destination: str | None,
    status: Status,
    value: Any,
    *,
    layout: str = "",
    sharding: str = "",
    note: str = "",
) -> Entry:
    """The public account of one entry, with its shape, dtype and size if it is a tensor."""
    if not isinstance(value, LazyTensor):
        return Entry(source, destination, str(status), layout=layout, note=note)
    dtype = dtypes.name_of(value.dtype)
    return Entry(source, destination, str(status), value.shape, dtype, value.nbytes, layout, sharding, note)
