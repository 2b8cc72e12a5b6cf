"""Fetches short extents of remote objects at once, where a parser would ask for them one by one."""

import itertools
import operator
from collections.abc import Iterable
from functools import partial

from bridge.core.executor import run_requests
from bridge.core.extents import Extent, spans_by_file

_MISSES_BEFORE_PREFETCH = 3
_PREFETCH_BYTES = 16 << 20
_LONGEST_PREFETCHED = 1 << 20
_PREFETCH_GAP = 16 << 10  # what lies between is tensor data, which will be fetched again


def prefetch_extents(extents: Iterable[Extent]) -> None:
    """Fetch many short extents at once, since they are about to be read one by one. There is room for only so many."""
    requests = []
    room = _PREFETCH_BYTES
    short = (extent for extent in extents if extent.length <= _LONGEST_PREFETCHED)
    for file, spans in spans_by_file(short, _PREFETCH_GAP).items():
        for start, stop in spans:
            if 0 < stop - start <= room:
                room -= stop - start
                requests.append(partial(file.keep, start, stop))
    if requests:
        run_requests(operator.call, requests)


def prefetch_on_demand(extents: Iterable[Extent]) -> None:
    """As `prefetch_extents`, but only once reads that nobody planned show that they are being gone through."""
    expected = list(extents)
    misses = itertools.count(1)

    def on_miss() -> None:
        if next(misses) == _MISSES_BEFORE_PREFETCH:
            prefetch_extents(expected)

    for extent in expected:
        extent.file.on_miss = on_miss
