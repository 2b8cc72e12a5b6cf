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
    first = copies[0]
    if len(copies) == 1:
        return first
    if refused := refusal_in(list(copies)):
        return refused
    if not isinstance(first, LazyTensor):
        same = all(same_value(first, other) for other in copies[1:])
        return first if same else Refused("differs between the ranks")
    if any(repr(other) != repr(first) for other in copies):
        return Refused("has different shapes on different ranks, and nothing says how they fit together")
    return Agreeing(copies, f"{name} differs between the ranks. Leave it out with {excluding(name)}.")


def agreed_now(name: str, copies: Sequence[Any]) -> Any:
    """As `agreed`, but a small tensor, such as a random state, is compared at once, so that planning can refuse it."""
    result = agreed(name, copies)
    if isinstance(result, Agreeing) and result.nbytes <= _SMALL_BYTES:
        loaded = [entry_or_fault(copy.load) for copy in copies]
        if not refusal_in(loaded) and len({array.tobytes() for array in loaded}) > 1:
            return Refused("differs between the ranks")
    return result
