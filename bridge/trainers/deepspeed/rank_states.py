"""What the ranks' model states hold at stage 3, where each rank saves its own."""

from collections.abc import Iterator, Mapping
from typing import Any

from bridge.core.errors import Damaged
from bridge.core.tensor import LazyTensor
from bridge.core.text import folded_lines, listed
from bridge.core.tree import dotted, flatten
from bridge.core.values import entry_or_fault
from bridge.formats.torch_file.archive import checksums
from bridge.storage.strided import stored_checksum
from bridge.trainers.deepspeed.flat import Flat
from bridge.trainers.deepspeed.folders import Tag, rank_model_states
from bridge.trainers.deepspeed.model_states import ModelStates

_FRAGMENTS = "frozen_param_fragments"


def read_frozen(tag: Tag, first: ModelStates, ranks: int) -> tuple[dict[str, Any], list[str]]:
    """The frozen parameters, and a warning of what the other ranks saved differently from the first.

    Raises:
        BridgeError: If a rank's file is missing, or is of another step.
    """
    fragments = [first.entries.get(_FRAGMENTS) or {}]
    replicated = _replicated(first)
    differing: dict[str, None] = {}
    for name in _worth_reading(tag, first, ranks):
        # Each file has a placeholder for every parameter, so only the fragments are held on to.
        other = ModelStates(tag.location / name, tag.files.tree_keeping(tag.path(name), _FRAGMENTS))
        for key in ("global_steps", "skipped_steps"):
            if other.entries.get(key) != first.entries.get(key):
                raise Damaged(tag.location, f"{name} and {first.location.name} differ in {key}")
        fragments.append(other.entries.get(_FRAGMENTS) or {})
        own = _replicated(other)
        differing |= {path: None for path in replicated | own if replicated.get(path) != own.get(path)}

    frozen = {name: entry_or_fault(_joined, tag, name, shape, fragments) for name, shape in first.frozen.items()}
    if not differing:
        return frozen, []
    names = listed(folded_lines(differing), 10)
    return frozen, [f"The ranks of {tag.location} saved different values of {names}. Those of rank 0 are read."]


def _worth_reading(tag: Tag, first: ModelStates, ranks: int) -> Iterator[str]:
    """The other ranks' files, but for those that only repeat the one before. Hundreds of ranks may save the same."""
    previous = None
    for name in map(rank_model_states, range(1, ranks)):
        current = None if first.frozen else checksums((tag.location / name).open())
        if current is None or current != previous:
            yield name
        tag.files.claim(tag.path(name))
        previous = current


def _joined(tag: Tag, name: str, shape: tuple[int, ...], fragments: list[Mapping[str, Any]]) -> Any:
    pieces = [rank.get(name) for rank in fragments]
    return Flat(pieces, tag.location, name).cut_by_parameter({name: shape})[name]


def _replicated(states: ModelStates) -> dict[str, str]:
    """What tells each entry that should be alike on all ranks from another, with no tensor read."""
    buffers = {name: leaf for name, leaf in states.module.items() if name in states.buffers}
    leaves = flatten({"model": buffers, **states.rest()})
    return {dotted(path): _fingerprint(leaf) for path, leaf in leaves.items()}


def _fingerprint(leaf: Any) -> str:
    return f"{leaf!r} {stored_checksum(leaf)}" if isinstance(leaf, LazyTensor) else repr(leaf)
