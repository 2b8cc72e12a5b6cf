"""Warns of the finite values that a cast to a narrower float could not hold."""

from collections.abc import Iterator, Mapping

import numpy as np

from bridge.core import dtypes
from bridge.core.elementwise import Cast
from bridge.core.ranks import Ranks
from bridge.core.tensor import LazyTensor
from bridge.core.text import folded_lines, listed


def overflow_notes(tensors: Mapping[str, LazyTensor], ranks: Ranks) -> list[str]:
    """Warnings of the tensors whose casts overflowed on any rank, once they have been read. Collective."""
    on_this_rank = []
    for name, tensor in tensors.items():
        on_this_rank += [(dtype, name) for dtype in _overflowed_dtypes(tensor)]

    names_by_dtype: dict[np.dtype, list[str]] = {}
    for overflows in ranks.all_gather(on_this_rank):
        for dtype, name in overflows:
            names_by_dtype.setdefault(dtype, []).append(name)
    return [_note(dtype, folded_lines(names)) for dtype, names in names_by_dtype.items()]


def _overflowed_dtypes(tensor: LazyTensor) -> Iterator[np.dtype]:
    if isinstance(tensor, Cast) and tensor.overflowed.is_set():
        yield tensor.dtype
    for source in tensor.inputs:
        yield from _overflowed_dtypes(source)


def _note(dtype: np.dtype, names: list[str]) -> str:
    largest = float(dtypes.finfo(dtype).max)
    huge = np.array([np.finfo(np.float64).max])
    result = float(dtypes.cast(huge, dtype)[0])
    return (
        f"The cast to {dtypes.name_of(dtype)} overflows in {listed(names, 20)}: values beyond "
        f"±{largest:g} became {result:g}. Use a wider dtype."
    )
