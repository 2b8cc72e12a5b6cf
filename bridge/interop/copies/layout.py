"""What is known of a live tensor apart from its values, and how to find its memory."""

from collections.abc import Hashable, Sequence
from typing import Any, Protocol

import numpy as np

from bridge.core.box import Box
from bridge.types import Array

Span = tuple[int, int]  # the addresses at which some memory begins and ends
UNSEEN: Span = (0, 0)  # memory that no torch tensor can share


class Layout(Protocol):
    """How one framework's tensor is cut into shards, apart from its values.

    Attributes:
        boxes: What this rank holds, in the order of `shards`.
        is_on_gpu: Whether its shards are on a GPU that torch can use.
        is_partial: Whether the ranks' shards have to be reduced before they are read.
    """

    boxes: Sequence[Box]
    is_on_gpu: bool
    is_partial: bool

    def misfit(self, leaf: Any) -> str | None:
        """Why `leaf` cannot take the place of the tensor that this describes, if it cannot."""

    def shards(self, leaf: Any) -> list[Any]:
        """The framework's own arrays for `boxes`."""

    def buffer(self, shard: Any) -> Any:
        """The memory of one of the `shards`."""

    def spans(self, shards: Sequence[Any]) -> list[Span]:
        """Where the memory of each of the `shards` is."""

    def identity(self, leaf: Any) -> Hashable:
        """A value that is equal for tied tensors."""


class NumpyLayout:
    """The layout of a NumPy array."""

    is_on_gpu = False
    is_partial = False

    def __init__(self, array: np.ndarray) -> None:
        self._shape = array.shape
        self._dtype = array.dtype
        self.boxes: Sequence[Box] = [Box.whole(array.shape)]

    def misfit(self, leaf: Any) -> str | None:
        """Why `leaf` does not fit, unless it is an array of the same shape and dtype."""
        is_plain = isinstance(leaf, np.ndarray) and not np.ma.is_masked(leaf)
        if is_plain and (leaf.shape, leaf.dtype) == (self._shape, self._dtype):
            return None
        return misfit(leaf, f"a NumPy array of {self._dtype}{list(self._shape)}")

    def shards(self, leaf: np.ndarray) -> list[np.ndarray]:
        """The array."""
        return [leaf]

    def buffer(self, shard: np.ndarray) -> np.ndarray:
        """The array, in this machine's byte order."""
        return np.asarray(shard, shard.dtype.newbyteorder("=") if not shard.dtype.isnative else None)

    def spans(self, shards: Sequence[np.ndarray]) -> list[Span]:
        """Where its memory is."""
        return [np.lib.array_utils.byte_bounds(shard) for shard in shards]

    def identity(self, leaf: np.ndarray) -> Hashable:
        """Only one array is tied to itself."""
        return id(leaf)


def misfit(leaf: Any, expected: str, found: str = "") -> str:
    """The sentence for a leaf that is not what was `expected`. `found` describes it, if it is of the right kind."""
    if not found:
        found = f"a {type(leaf).__name__}"
        if isinstance(leaf, Array):
            found += f" of {str(leaf.dtype).removeprefix('torch.')}{list(leaf.shape)}"
    return f"it is {found}, and the plan is for {expected}."
