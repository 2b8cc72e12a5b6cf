"""Lazy changes of value: casts, scales, and checks that two tensors agree."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from bridge.core import dtypes
from bridge.core.box import Box, Shape
from bridge.core.copy import copy_into
from bridge.core.errors import BridgeError
from bridge.core.overflow import OverflowWatch
from bridge.core.tensor import LazyTensor


class Computed(LazyTensor):
    """`compute(*arrays)` on each box of equally shaped tensors. It must serve NumPy and JAX arrays alike."""

    fault = ""  # what to say where `holds` is false

    def __init__(self, sources: Sequence[LazyTensor], dtype: np.dtype, compute: Callable[..., Any]) -> None:
        super().__init__(sources[0].shape, dtype)
        self.sources, self.compute = sources, compute
        self.role = sources[0].role

    @property
    def inputs(self) -> Sequence[LazyTensor]:
        return self.sources

    @property
    def order(self) -> Shape:
        return self.sources[0].order

    @property
    def aligned_tile(self) -> Shape:
        return self.sources[0].aligned_tile

    def holds(self, result: Any, *arrays: Any) -> Any:
        return True

    def read(self, box: Box, out: np.ndarray) -> None:
        for piece in self.pieces(box, self._piece_bytes):
            arrays = [source.load(piece) for source in self.sources]
            with np.errstate(all="ignore"):
                result = np.asarray(self.compute(*arrays))
                if not self.holds(result, *arrays):
                    raise BridgeError(self.fault)
            copy_into(out[piece.within(box).slices], result)

    @property
    def _piece_bytes(self) -> int:
        return self.dtype.itemsize * (1 << 19) // len(self.sources)

    def needs(self, box: Box) -> Iterator[tuple[LazyTensor, Box]]:
        for piece in self.pieces(box, self._piece_bytes):
            for source in self.sources:
                yield from source.needs(piece)


class Cast(Computed):
    """Another dtype. Given a `fault`, a value that would change is an error with that message."""

    def __init__(self, source: LazyTensor, dtype: np.dtype, fault: str = "") -> None:
        super().__init__([source], dtype, lambda array: dtypes.cast(array, dtype))
        self.fault = "" if dtypes.holds_all(dtype, source.dtype) else fault
        self.overflow = OverflowWatch(source.dtype, dtype)

    def holds(self, result: Any, *arrays: Any) -> Any:
        self.overflow.look_at(arrays[0])
        return not self.fault or dtypes.survives(arrays[0], result)


class Agreeing(Computed):
    """Tensors that must hold the same bits, such as replicas or tied weights. Reading compares them."""

    def __init__(self, sources: Sequence[LazyTensor], fault: str) -> None:
        super().__init__(sources, sources[0].dtype, lambda first, *others: first)
        self.fault, self.sharding = fault, sources[0].sharding

    def holds(self, result: Any, *arrays: Any) -> Any:
        same = True
        for other in arrays[1:]:
            same &= (result.reshape(-1).view(np.uint8) == other.reshape(-1).view(np.uint8)).all()
        return same


def cast(source: LazyTensor, dtype: np.dtype, fault: str = "") -> LazyTensor:
    return source if source.dtype == dtype else Cast(source, dtype, fault)


def widened(source: LazyTensor) -> LazyTensor:
    """A floating-point tensor in a dtype that is fit for arithmetic."""
    return cast(source, np.dtype(np.float32)) if source.dtype.itemsize < 4 else source
