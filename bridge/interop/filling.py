"""Checks the torch tensors that a call is to fill in place, and gives out their memory."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from bridge.core.box import Box
from bridge.core.errors import Problems
from bridge.core.tree import KeyPath, dotted
from bridge.interop.copies.buffers import Array
from bridge.interop.copies.layout import Span
from bridge.interop.copies.torch_buffers import as_buffer
from bridge.interop.copies.torch_layout import span_of
from bridge.interop.outputs import Result
from bridge.interop.torch_target import TorchTarget
from bridge.pytorch.source import identity
from bridge.pytorch.tensors import HOST, as_bits, is_wrapper, resolved

Tie = tuple[KeyPath, KeyPath]  # two paths that have one tensor


class Filled(NamedTuple):
    """The tensors of `out` that take one result.

    Attributes:
        tensors: Those at the result's paths.
        memory: For each of them that is no tie, the plain tensors that hold the target's boxes. There are none
            for a result that is kept from `like`, and so is left alone.
    """

    tensors: dict[KeyPath, torch.Tensor]
    memory: list[list[torch.Tensor]]

    def open(self, position: int, box: Box, on_host: bool) -> tuple[torch.Tensor | None, Array]:
        """As `Target.open`. It is the first tensor's own memory, wherever that can be written to directly."""
        if not self.memory:
            return None, None
        own = self.memory[0][position]
        if _is_plain(own) and (own.is_cpu or not on_host):
            return own, as_buffer(own.detach() if own.requires_grad else own)
        staged = torch.empty(box.shape, dtype=own.dtype, device=HOST if on_host else own.device)
        return staged, as_buffer(staged)

    def close(self, position: int, memory: torch.Tensor) -> None:
        """Copy what `open` gave into every tensor whose own memory it is not."""
        for shards in self.memory:
            own = shards[position]
            if own is memory:
                continue
            if _is_plain(own):
                as_bits(own.detach()).copy_(as_bits(resolved(memory)))
            else:
                own.detach().copy_(memory.detach())


def _is_plain(tensor: torch.Tensor) -> bool:
    """Whether its memory holds its values as they are."""
    return not (is_wrapper(tensor) or tensor.is_conj() or tensor.is_neg())


class Out(NamedTuple):
    """The tensors that one call fills.

    Attributes:
        filled: What takes each result, by the result's name. Any other result is made anew.
        ties: The paths that have one tensor, though they are to get different results.
        spans: Where the memory is that will be written.
    """

    filled: dict[str, Filled]
    ties: frozenset[Tie]
    spans: list[Span]

    def mark_changed(self) -> None:
        """Tell autograd of the writes, which it cannot see where NumPy has made them."""
        tensors = [tensor for filled in self.filled.values() if filled.memory for tensor in filled.tensors.values()]
        torch.autograd.graph.increment_version(tensors)


def examine(leaves: Mapping[KeyPath, Any], results: Sequence[Result], kept: set[KeyPath], problems: Problems) -> Out:
    """Find the memory of each result among the `leaves` of `out`, and add a problem for each leaf that does not fit."""
    filled: dict[str, Filled] = {}
    for name, _, target, paths in results:
        tensors = {path: leaves[path] for path in paths if path in leaves}
        if not tensors or not isinstance(target, TorchTarget):
            continue
        is_kept = kept.issuperset(paths)
        filled[name] = Filled(tensors, [] if is_kept else _memory(tensors, target, problems))

    spans = [span_of(shard) for one in filled.values() for memory in one.memory for shard in memory]
    may_have_ties = len(set(spans)) < len(spans) and not problems
    return Out(filled, _ties(filled.values()) if may_have_ties else frozenset(), spans)


def _memory(tensors: dict[KeyPath, Any], target: TorchTarget, problems: Problems) -> list[list[torch.Tensor]]:
    memory = []
    for path, tensor in _untied(tensors).items():
        misfit = target.layout.misfit(tensor)
        shards = [] if misfit else target.layout.memory(tensor)
        if any(map(_repeats_elements, shards)):
            misfit = "it is an expanded view, whose elements share their memory. Make it contiguous."
        if misfit:
            problems.add(f"out's {dotted(path)}", misfit)
        memory.append(shards)
    return memory


def _untied(tensors: dict[KeyPath, Any]) -> dict[KeyPath, Any]:
    """One path for each distinct tensor."""
    if len(tensors) == 1:
        return tensors
    paths = {identity(tensor) if torch.is_tensor(tensor) else path: path for path, tensor in tensors.items()}
    return {path: tensors[path] for path in paths.values()}


def _repeats_elements(tensor: torch.Tensor) -> bool:
    if tensor.is_contiguous():
        return False
    reach = 0  # of the axes with shorter strides
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride <= reach:
            return True
        reach += (size - 1) * stride
    return False


def _ties(all_filled: Iterable[Filled]) -> frozenset[Tie]:
    first_with: dict[Hashable, tuple[KeyPath, Filled]] = {}
    ties = set()
    for filled in all_filled:
        if not filled.memory:
            continue
        for path, tensor in filled.tensors.items():
            first, owner = first_with.setdefault(identity(tensor), (path, filled))
            if owner is not filled:
                ties.add((first, path))
    return frozenset(ties)
