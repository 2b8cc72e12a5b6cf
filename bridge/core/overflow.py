"""Notices the finite values that a cast to a narrower float cannot hold."""

import threading
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any

import numpy as np

from bridge.core import dtypes
from bridge.core.ranks import Ranks
from bridge.core.tensor import LazyTensor
from bridge.core.text import folded_lines, listed


@cache
def _too_large(source: np.dtype, target: np.dtype) -> range:
    """The magnitudes of the finite values of `source` that round to beyond the largest of `target`."""
    if not dtypes.is_float(source) or not dtypes.is_float(target):
        return range(0)
    largest, own_largest = float(dtypes.finfo(target).max), float(dtypes.finfo(source).max)
    half_step = 2.0 ** (np.frexp(largest)[1] - 2 - dtypes.finfo(target).nmant) if largest < own_largest else np.inf
    if (limit := largest + half_step) > own_largest:
        return range(0)
    nearest = np.array([limit, own_largest]).astype(source)
    first, last = dtypes.magnitudes(nearest).tolist()
    return range(first if float(nearest[0]) >= limit else first + 1, last + 1)


class OverflowWatch:
    """Remembers whether any array that it was shown has a value too large for `target`."""

    def __init__(self, source: np.dtype, target: np.dtype) -> None:
        self.target = target
        self.seen = threading.Event()
        self._too_large = _too_large(source, target)

    def look_at(self, array: Any) -> None:
        """Serves NumPy and JAX arrays."""
        if not self._too_large or not array.size:
            return
        magnitudes = dtypes.magnitudes(array)
        first, last = map(magnitudes.dtype.type, (self._too_large[0], self._too_large[-1]))
        if magnitudes.max() >= first and ((magnitudes >= first) & (magnitudes <= last)).any():
            self.seen.set()


def _watches(tensor: LazyTensor) -> Iterator[OverflowWatch]:
    if watch := getattr(tensor, "overflow", None):
        yield watch
    for source in tensor.inputs:
        yield from _watches(source)


def overflow_notes(tensors: Mapping[str, LazyTensor], ranks: Ranks) -> list[str]:
    """Warnings of the tensors whose casts overflowed on any rank, once they have been read. Collective."""
    mine = [(watch.target, name) for name, t in tensors.items() for watch in _watches(t) if watch.seen.is_set()]
    names: dict[np.dtype, list[str]] = {}
    for found in ranks.all_gather(mine):
        for dtype, name in found:
            names.setdefault(dtype, []).append(name)
    return [_note(dtype, folded_lines(some)) for dtype, some in names.items()]


def _note(dtype: np.dtype, names: list[str]) -> str:
    result = float(dtypes.cast(np.array([np.finfo(np.float64).max]), dtype)[0])
    return (
        f"The cast to {dtypes.name_of(dtype)} overflows in {listed(names, 20)}: values beyond "
        f"±{float(dtypes.finfo(dtype).max):g} became {result:g}. Use a wider dtype."
    )
