"""What an output remembers of its source, so that the way back needs no arguments."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Provenance:
    """The way back is a plan like any other, with these `rules` and with `tree` as its `like`.

    `tree` is the source with abstract tensors, but for those whose values are nowhere else. `direction` is the one in
    which the source was converted, or None if it stayed on its own side. `trainer` names the trainer whose whole state
    the source was, so that its counters move on the way back.
    """

    direction: str | None
    rules: dict[str, Any]
    sizes: dict[str, int]  # those that the rules ask for by name
    had_like: bool
    tree: Any
    trainer: str | None = None
