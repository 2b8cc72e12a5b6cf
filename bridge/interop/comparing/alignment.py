"""Lays one of Flax's activations out as torch has it, and measures how far the two are apart."""

import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from bridge.core.box import Shape

_MASKED = -1e4  # logits at or below it are masked out, and say nothing of the others' size


class Error(NamedTuple):
    """How far apart two arrays are.

    Attributes:
        excess: The largest difference, in units of what is tolerated there.
        absolute: The largest difference.
        relative: That, over the largest of torch's values that differ and are no mask.
    """

    excess: float
    absolute: float
    relative: float

    @property
    def is_tolerated(self) -> bool:
        """Whether the arrays count as the same."""
        return self.excess <= 1


class Tolerance(NamedTuple):
    """As `allclose`, but a value near zero may be off by as much as a typical one: it is a sum of such values."""

    atol: float
    rtol: float

    def error(self, expected: np.ndarray, actual: np.ndarray) -> Error:
        """Equal infinities agree, a NaN agrees with nothing, and integers must be equal."""
        differs = expected != actual
        if not differs.any():
            return Error(0.0, 0.0, 0.0)
        wide = np.result_type(expected.dtype, actual.dtype, np.float32)
        ours, theirs = expected[differs].astype(wide), actual[differs].astype(wide)
        with np.errstate(all="ignore"):
            difference = np.nan_to_num(np.abs(ours - theirs), nan=np.inf, posinf=np.inf)
            sizes = np.nan_to_num(np.abs(ours), nan=0, posinf=0)
            ordinary = sizes[(sizes > 0) & (ours.real > _MASKED)]
            typical = np.median(ordinary) if ordinary.size else 0
            excess = difference / (self.atol + self.rtol * np.maximum(sizes, typical))
        absolute = float(difference.max())
        largest = float(ordinary.max(initial=0)) or 1
        return Error(float(excess.max()) if expected.dtype.kind in "fc" else math.inf, absolute, absolute / largest)


class Freedom(IntEnum):
    """How Flax may lay an activation out, besides with its heads apart. Each allows what those before it do."""

    NONE = 0
    CHANNELS_LAST = 1
    AXES_SWAPPED = 2  # the batch's with the sequence's, or that with the heads'


class Features(NamedTuple):
    """What a rule has done to the last axis of a module's inputs or outputs.

    Attributes:
        order: For each of Flax's features, the position of torch's. None, if they are in the same order.
        scale: The factor by which Flax's may be larger.
    """

    order: np.ndarray | None = None
    scale: float = 1.0


class Aligned(NamedTuple):
    """One of Flax's arrays in torch's layout, and its error."""

    error: Error
    array: np.ndarray


def closest(
    expected: np.ndarray,
    candidates: Sequence[np.ndarray],
    tolerance: Tolerance,
    features: Features,
    freedom: Freedom = Freedom.AXES_SWAPPED,
) -> Aligned | None:
    """The one of Flax's arrays, in the layout, that comes closest. None, if no shape fits."""
    best = None
    for candidate in candidates:
        for array in _layouts(candidate, expected.shape, features, freedom):
            aligned = Aligned(tolerance.error(expected, array), array)
            if aligned.error.is_tolerated:
                return aligned
            if best is None or _distance(expected, array) < _distance(expected, best.array):
                best = aligned
    return best


def fits(shape: Shape, array: np.ndarray, freedom: Freedom = Freedom.AXES_SWAPPED) -> bool:
    """Whether `closest` could compare `array` with one of this shape."""
    return any(_regroups(view.shape, shape) for view in _views(array, freedom))


def _distance(expected: np.ndarray, actual: np.ndarray) -> float:
    """Where all is wrong, the mean tells the right layout better than the largest difference does."""
    with np.errstate(all="ignore"):
        return float(np.nan_to_num(np.abs(np.subtract(expected, actual, dtype=np.complex128))).mean())


def _layouts(array: np.ndarray, shape: Shape, features: Features, freedom: Freedom) -> Iterator[np.ndarray]:
    for view in _views(array, freedom):
        if not _regroups(view.shape, shape):
            continue
        laid_out = view.reshape(shape)
        if features.order is not None and shape[-1:] == features.order.shape:
            laid_out = laid_out[..., np.argsort(features.order)]
        yield laid_out
        if features.scale != 1:
            yield laid_out / features.scale


def _views(array: np.ndarray, freedom: Freedom) -> Iterator[np.ndarray]:
    yield array
    if array.ndim >= 3 and freedom >= Freedom.CHANNELS_LAST:
        yield np.moveaxis(array, -1, 1)
    if array.ndim >= 3 and freedom >= Freedom.AXES_SWAPPED:
        yield array.swapaxes(0, 1)
    if array.ndim >= 4 and freedom >= Freedom.AXES_SWAPPED:
        yield array.swapaxes(1, 2)


def _regroups(first: Shape, second: Shape) -> bool:
    """Whether the one shape comes from the other by merging neighbouring axes."""
    if math.prod(first) != math.prod(second):
        return False
    ours = set(itertools.accumulate(first, operator.mul, initial=1))
    theirs = set(itertools.accumulate(second, operator.mul, initial=1))
    return ours <= theirs or theirs <= ours
