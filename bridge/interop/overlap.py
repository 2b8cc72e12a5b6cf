"""Refuses to fill tensors in place whose memory is written twice, or is still to be read."""

import bisect
import operator
from collections.abc import Iterable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from bridge.core.box import Box
from bridge.core.errors import Problems
from bridge.core.tensor import LazyTensor
from bridge.interop.copies.inputs import Inputs, is_live
from bridge.interop.copies.layout import Span
from bridge.interop.copies.torch_layout import span_of
from bridge.interop.filling import Out
from bridge.interop.outputs import Result

_Shards = Mapping[str, Sequence[Any]]  # this rank's shards of each input that is read


def check_apart(out: Out, results: Sequence[Result], inputs: Inputs, shards: _Shards) -> None:
    """Raise if `out` shares memory with the source. A shard that is only copied onto itself does no harm."""
    if _are_disjoint([*_spans(inputs, shards), *out.spans]):
        return
    kept = {name: own for name, own in shards.items() if inputs.by_name[name].path is None}
    source = {name: own for name, own in shards.items() if name not in kept}
    faults = [
        (source, "it shares memory with the source. Make the source with copy=True."),
        (kept, "it shares memory with an entry that the rules keep. Give that a Tie in place of its Keep."),
    ]
    problems = Problems()
    for read, fault in faults:
        edges = _edges(_spans(inputs, read))
        for name, tensor, target, _ in results:
            if name not in out.filled:
                continue
            for memory in out.filled[name].memory:
                for box, shard in zip(target.boxes, memory, strict=True):
                    if _touches(span_of(shard), edges) and not _is_own_source(tensor, box, shard, inputs, shards):
                        problems.add(f"out's {name}", fault)
    problems.raise_any("Nothing was changed.")


def _spans(inputs: Inputs, shards: _Shards) -> list[Span]:
    return [span for name, own in shards.items() for span in inputs.by_name[name].layout.spans(own)]


def check_distinct(out: Out) -> None:
    """Raise if two tensors of `out` have some of their memory in common, without being tied."""
    if _are_disjoint(out.spans):
        return
    named = [(name, shard) for name, filled in out.filled.items() for memory in filled.memory for shard in memory]
    views = {(span_of(shard), shard.shape, shard.stride()): (name, shard) for name, shard in named}
    problems = Problems()
    unfinished: list[tuple[int, str, torch.Tensor]] = []
    for ((start, stop), _, _), (name, shard) in sorted(views.items(), key=lambda pair: pair[0][0]):
        unfinished = [earlier for earlier in unfinished if earlier[0] > start]
        for _, other_name, other in unfinished:
            if start < stop and np.shares_memory(_addresses(shard), _addresses(other)):
                problems.add(f"out's {name}", f"it is another view of {other_name}'s memory. Give one of them a Keep.")
        unfinished.append((stop, name, shard))
    problems.raise_any("Nothing was changed.")


def _addresses(tensor: torch.Tensor) -> np.ndarray:
    """An array with a tensor's addresses, which may be a GPU's. It must never be read."""
    itemsize = tensor.element_size()
    interface = {
        "version": 3,
        "data": (tensor.data_ptr(), True),
        "typestr": f"|V{itemsize}",
        "shape": tuple(tensor.shape),
        "strides": tuple(stride * itemsize for stride in tensor.stride()),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def _are_disjoint(spans: Sequence[Span]) -> bool:
    """Whether no two spans meet. It is the usual case, and is much quicker to tell than which ones do."""
    starts = sorted([start for start, _ in spans])
    stops = sorted([stop for _, stop in spans])
    return all(map(operator.le, stops, starts[1:]))


def _edges(spans: Iterable[Span]) -> list[int]:
    """The starts and stops of the union of `spans`, in order. An address is inside if an odd number are not above."""
    edges: list[int] = []
    for start, stop in sorted(spans):
        if edges and start <= edges[-1]:
            edges[-1] = max(edges[-1], stop)
        elif start < stop:
            edges += (start, stop)
    return edges


def _touches(span: Span, edges: Sequence[int]) -> bool:
    start, stop = span
    after = bisect.bisect_right(edges, start)
    begins_inside = after % 2 == 1
    return start < stop and (begins_inside or (after < len(edges) and edges[after] < stop))


def _is_own_source(tensor: LazyTensor, box: Box, shard: torch.Tensor, inputs: Inputs, shards: _Shards) -> bool:
    """Whether each element of `shard` is at the very address that it is read from."""
    if tensor.inputs or not is_live(tensor):
        return False
    live = inputs.of(tensor)
    if box not in live.layout.boxes:
        return False
    source = shards[live.name][live.layout.boxes.index(box)]
    (span,) = live.layout.spans([source])
    return span == span_of(shard) and shard.is_contiguous() and _is_contiguous(live.layout.buffer(source))


def _is_contiguous(buffer: Any) -> bool:
    return buffer.is_contiguous() if isinstance(buffer, torch.Tensor) else buffer.flags.c_contiguous
