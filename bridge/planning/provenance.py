"""What an output remembers of its source, so that the way back needs no arguments."""

from dataclasses import dataclass
from typing import Any

from bridge.rules.rule_lists import Rules, as_data, from_data, sections_of, usual_data
from bridge.rules.statements import Sections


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

    def was_made_with(self, rules: Rules) -> bool:
        """Whether these are the recorded rules, but for copies that were found and alternatives that were added."""
        recorded_copies = sections_of(from_data(self.rules)).copies
        with_copies = Rules([Sections(copies=recorded_copies), *rules])
        return self._records(rules) or self._records(with_copies)

    def _records(self, rules: Rules) -> bool:
        return self.rules == as_data(rules) or self.rules == usual_data(rules)
