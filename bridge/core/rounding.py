"""Lets a cast start from the values that a computed tensor had before it was rounded, so that it rounds only once."""

from collections.abc import Iterator

import numpy as np

from bridge.core.box import Box
from bridge.core.derived import Derived
from bridge.core.elementwise import Cast, cast
from bridge.core.tensor import Composite, LazyTensor


class Rounded(Cast):
    """A result that has its dtype only for want of another, such as a merged weight in that of its base."""

    def steps(self, box: Box) -> Iterator[Box]:
        """The source's steps, so that none of them is cut in two."""
        (source,) = self.sources
        return source.steps(box) if isinstance(source, Derived) else super().steps(box)


def rounded(source: LazyTensor, dtype: np.dtype) -> LazyTensor:
    """A `Rounded` of `source`, or `source` itself if it has this dtype."""
    return source if source.dtype == dtype else Rounded(source, dtype)


def unrounded(tensor: LazyTensor) -> LazyTensor:
    """`tensor` without any `Rounded` that only views stand on. Its dtype may then be another."""
    if isinstance(tensor, Rounded):
        return tensor.sources[0]
    if not isinstance(tensor, Composite):
        return tensor
    inputs = [unrounded(source) for source in tensor.inputs]
    if inputs == list(tensor.inputs):
        return tensor
    dtype = np.dtype(np.float64 if any(source.dtype == np.float64 for source in inputs) else np.float32)
    wide = tensor.with_inputs([cast(source, dtype) for source in inputs])
    wide.dtype = dtype
    return wide
