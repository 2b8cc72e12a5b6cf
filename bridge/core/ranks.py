"""The processes that do one conversion together."""

from collections.abc import Callable, Mapping, Sequence
from hashlib import sha256
from typing import Any, TypeVar

from bridge.core.errors import BridgeError, InvalidType, InvalidValue
from bridge.core.text import folded_lines

T = TypeVar("T")


class Ranks:
    """One process. A subclass for several overrides the attributes and `all_gather`."""

    rank = 0
    size = 1
    members: Sequence[int] = (0,)  # the ranks' numbers in the whole job

    def all_gather(self, value: Any) -> list[Any]:
        """Every rank's value, on every rank."""
        return [value]

    def run_and_gather(self, work: Callable[[], T]) -> list[T]:
        """Run `work` on every rank and share the results. If it raises anywhere, every rank raises with the cause."""
        if self.size == 1:
            return [work()]
        failure = result = fault = None
        try:
            result = work()
        except Exception as error:
            failure = error
            kind = InvalidValue if isinstance(error, ValueError) else BridgeError
            cause = str(error) if isinstance(error, BridgeError) else f"{type(error).__name__}: {error}"
            fault = (InvalidType if isinstance(error, TypeError) else kind), cause
        outcomes = self.all_gather((result, fault))
        faults = {rank: fault for rank, (_, fault) in enumerate(outcomes) if fault}
        if faults:
            rank, (kind, cause) = next(iter(faults.items()))
            everywhere = list(faults.values()) == [(kind, cause)] * self.size
            message = cause if everywhere else f"Rank {self.members[rank]} failed. {cause}"
            raise kind(*message.split("\n")) from failure
        return [result for result, _ in outcomes]

    def run_checked(self, work: Callable[[], T]) -> T:
        """As `run_and_gather`, but the result stays on its rank."""
        kept: list[T] = []
        self.run_and_gather(lambda: kept.append(work()))
        return kept[0]

    def run_on_root(self, work: Callable[[], T]) -> T:
        """Run `work` on rank 0 alone, and share its result or its error."""
        first: Any = self.run_and_gather(lambda: work() if self.rank == 0 else None)[0]
        return first

    def agree(self, view: Mapping[str, str]) -> None:
        """Raise on every rank, unless all describe the same entries in the same words."""
        if self.size == 1 or len(set(self.all_gather(sha256(repr(sorted(view.items())).encode()).digest()))) == 1:
            return
        first, *others = self.all_gather(dict(view))
        rank, other = next(
            (rank, other) for rank, other in zip(self.members[1:], others, strict=True) if other != first
        )
        lines = [
            f"  {name}: {first.get(name, 'absent')} on rank {self.members[0]}, "
            f"{other.get(name, 'absent')} on rank {rank}"
            for name in first | other
            if first.get(name) != other.get(name)
        ]
        raise InvalidValue(
            "The ranks disagree. Give each the same keys, shapes and arguments.", *folded_lines(lines)[:20]
        )
