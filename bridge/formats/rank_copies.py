"""What several ranks each saved under one key. It has to be the same, or the choice would be a guess."""

from collections.abc import Sequence
from typing import Any

from bridge.core.elementwise import Agreeing
from bridge.core.remedies import excluding
from bridge.core.tensor import LazyTensor
from bridge.core.values import Refused, entry_or_fault, refusal_in
from bridge.formats.codec import same_value

_SMALL_BYTES = 16 << 10


def agreed(name: str, copies: Sequence[Any]) -> Any:
    """The entry that the ranks' copies stand for, or a refusal. Tensors are compared when they are read."""
    first, *others = copies
    if not others:
        return first
    refused = refusal_in(list(copies))
    if refused:
        return refused
    if not isinstance(first, LazyTensor):
        if all(same_value(first, other) for other in others):
            return first
        return Refused("differs between the ranks")
    if any(repr(other) != repr(first) for other in others):
        return Refused("has different shapes on different ranks, and nothing says how they fit together")
    return Agreeing(copies, f"{name} differs between the ranks. Leave it out with {excluding(name)}.")


def agreed_now(name: str, copies: Sequence[Any]) -> Any:
    """As `agreed`, but a small tensor, such as a random state, is compared at once, so that planning can refuse it."""
    entry = agreed(name, copies)
    if not isinstance(entry, Agreeing) or entry.nbytes > _SMALL_BYTES:
        return entry
    arrays = [entry_or_fault(copy.load) for copy in copies]
    if refusal_in(arrays):
        return entry
    if len({array.tobytes() for array in arrays}) > 1:
        return Refused("differs between the ranks")
    return entry
