"""The shapes in which a stacked tensor is best read, when its layers are cut from it.

A *slab* holds whole layers, or whole groups of them. Where no such slab fits in memory, a *band* holds the same rows of
every layer, and the layers' blocks are made to match.
"""

import math
from collections.abc import Sequence

from bridge.core.box import Box, Shape, ceil_div, tile_shape
from bridge.core.budget import Budget
from bridge.core.derived import Derived
from bridge.core.tensor import AbstractTensor, Composite, LazyTensor, is_in_order, roots
from bridge.core.views import Sliced

_LONG_RUN_BYTES = 4096  # a read this long costs little more than its bytes
_MOST_SHRINKAGE = 128  # a block that follows a band may be this many times smaller than one that does not


def slice_under(tensor: LazyTensor) -> Sliced | None:
    """The slice of a larger tensor that `tensor` is made of, if it is made of nothing else."""
    while not isinstance(tensor, Sliced):
        if len(tensor.inputs) != 1:
            return None
        (tensor,) = tensor.inputs
    return tensor


def box_in_stack(tensor: LazyTensor, box: Box) -> Box:
    """For a tensor that has a `slice_under` it, the smallest box of the stack that holds `box`."""
    while not isinstance(tensor, Sliced):
        (source,) = tensor.inputs
        if isinstance(tensor, Composite):
            box = Box.around([part.box for part in tensor.parts(box)])
        elif isinstance(tensor, Derived):
            (box,) = tensor.input_boxes(box)
        else:
            box = source.box
        tensor = source
    return tensor.source_box(box)


def is_stored(stack: LazyTensor) -> bool:
    """Whether it is read from files, and is not in memory."""
    return not any(root.live is not None or root.is_distributed for root in roots(stack))


def order_in_chunk(stack: LazyTensor) -> Shape:
    """The order of the axes within a chunk. The stack's own `order` begins with the axes that it is cut along."""
    return stack.order if stack.shard_shape == stack.shape else tuple(range(len(stack.shape)))


def slab_shape(stack: LazyTensor, window: Shape, budget: Budget) -> Shape:
    """A slab is as small as a block, unless only a larger one spares short reads or a second pass.

    `window` is the shape of one layer's slice. A slab is cut along the stacking axes that come first in the source,
    since then it is one run there. It holds at least one window, even if that exceeds the budget.
    """
    stacking = _stacking_axes(stack, window)
    one_run = _one_run(stack, window, budget)
    fits = _nbytes(stack, one_run) <= budget.slab_bytes
    if not (fits and is_in_order(stack)):
        small = _cut_down(stack, window, stacking, budget.block_bytes)
        if _run_bytes(stack, small) >= _LONG_RUN_BYTES:
            return small
    if fits:
        return one_run
    return _cut_down(stack, window, stacking, budget.slab_bytes)


def band_shape(stack: LazyTensor, window: Shape, budget: Budget) -> Shape | None:
    """The cell of a grid of bands, if slabs would take a second pass or a temporary file.

    A band is several whole chunks, or one run of a chunk. Each layer's share of it is at most a block.
    """
    if not _needs_bands(stack, window, budget):
        return None
    chunk = stack.shard_shape
    order = order_in_chunk(stack)
    leading = _leading_axes(chunk, window, order)
    layers = math.prod(ceil_div(chunk[axis], window[axis]) for axis in order if axis not in leading)
    elements = min(budget.slab_bytes, layers * budget.block_bytes) // stack.dtype.itemsize
    if math.prod(chunk) > elements:
        chunked_axes = [axis for axis in order if chunk[axis] < stack.shape[axis]]
        return tile_shape(chunk, order, elements, exact=chunked_axes)
    grid = tuple(map(ceil_div, stack.shape, chunk))
    counts = tile_shape(grid, stack.order, elements // math.prod(chunk))
    return tuple(count * length for count, length in zip(counts, chunk, strict=True))


def place_in_source(stack: LazyTensor, box: Box) -> Shape:
    """A key that sorts boxes chunk by chunk, and within a chunk as they are stored."""
    chunk = stack.shard_shape
    of_chunk = [box.start[axis] // chunk[axis] for axis in stack.order]
    return (*of_chunk, *(box.start[axis] for axis in order_in_chunk(stack)))


def banded_block(tensor: LazyTensor, budget: Budget) -> Shape | None:
    """A layer's share of each band, if its stack is best read in bands."""
    least_bytes = budget.block_bytes // _MOST_SHRINKAGE
    if tensor.nbytes <= least_bytes:
        return None
    sliced = slice_under(tensor)
    if sliced is None:
        return None
    band = band_shape(sliced.source, sliced.shape, budget)
    if band is None:
        return None
    block = _on_stack(tensor, band).aligned_tile
    return block if least_bytes <= _nbytes(tensor, block) <= budget.block_bytes else None


class _Banded(AbstractTensor):
    """Stands in for a stack, as if it were sharded in bands. Views know how to follow shards."""

    def __init__(self, stack: LazyTensor, band: Shape) -> None:
        super().__init__(stack.shape, stack.dtype)
        self._band = band

    @property
    def aligned_tile(self) -> Shape:
        """The band."""
        return self._band


def _on_stack(tensor: LazyTensor, band: Shape) -> LazyTensor:
    """`tensor`, made of a stand-in for its stack."""
    (source,) = tensor.inputs
    stand_in = _Banded(source, band) if isinstance(tensor, Sliced) else _on_stack(source, band)
    return tensor.with_inputs([stand_in])


def _needs_bands(stack: LazyTensor, window: Shape, budget: Budget) -> bool:
    if stack.nbytes <= budget.slab_bytes or not budget.slab_bytes:
        return False
    if budget.for_upload or stack.is_remote or not is_stored(stack):
        return False
    if _nbytes(stack, _one_run(stack, window, budget)) <= budget.slab_bytes:
        return False
    small = _cut_down(stack, window, _stacking_axes(stack, window), budget.block_bytes)
    return is_in_order(stack) or _run_bytes(stack, small) < _LONG_RUN_BYTES


def _stacking_axes(stack: LazyTensor, window: Shape) -> list[int]:
    return [axis for axis in stack.order if window[axis] < stack.shape[axis]]


def _leading_axes(shape: Shape, window: Shape, order: Sequence[int]) -> list[int]:
    """The stacking axes that come before all the others."""
    long_axes = [axis for axis in order if shape[axis] > 1]
    stacking = [axis for axis in long_axes if window[axis] < shape[axis]]
    return [axis for place, axis in enumerate(stacking) if long_axes[place] == axis]


def _one_run(stack: LazyTensor, window: Shape, budget: Budget) -> Shape:
    """The shape, as near to a block's size as can be, of a slab that is one run in each chunk."""
    chunk = stack.shard_shape
    leading = _leading_axes(chunk, window, order_in_chunk(stack))
    least = list(window)
    for axis in _stacking_axes(stack, window):
        if axis not in leading:  # the layers of one chunk are interleaved there
            least[axis] = max(chunk[axis], window[axis])
    axes = _leading_axes(stack.shape, tuple(least), stack.order)
    return _cut_down(stack, tuple(least), axes, budget.block_bytes)


def _cut_down(stack: LazyTensor, window: Shape, axes: Sequence[int], nbytes: int) -> Shape:
    """The shape of `stack`, cut along `axes` in turn until it has at most `nbytes`, but never through a window."""
    shape = list(stack.shape)
    for axis in axes:
        of_one_window = _nbytes(stack, shape) // shape[axis] * window[axis]
        shape[axis] = min(max(nbytes // of_one_window, 1) * window[axis], shape[axis])
    return tuple(shape)


def _nbytes(tensor: LazyTensor, shape: Sequence[int]) -> int:
    return math.prod(shape) * tensor.dtype.itemsize


def _run_bytes(stack: LazyTensor, shape: Shape) -> int:
    """How long the runs are that a box of this shape has in the source."""
    length = stack.dtype.itemsize
    for axis in reversed(stack.order):
        length *= shape[axis]
        if shape[axis] < stack.shape[axis]:
            break
    return length
