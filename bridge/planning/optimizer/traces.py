"""What an Optax `trace` holds: torch's momentum, or that times -lr if the rate is applied before it in the chain.

`scale`, `clip` and their like all have the same empty state, so the state seldom shows where the rate is applied.
"""

from bridge.core.tree import Index, KeyPath, branch, children
from bridge.planning.context import PlanContext
from bridge.planning.optimizer.notes import add_note
from bridge.planning.optimizer.optax_form import PARTITION, OptaxSlot, OptaxState
from bridge.planning.sections import StateSections

FIELD = "trace"
NOTE = "this trace has the learning rate inside it"


class Traces:
    """Reads the traces of one Optax state as Sections says, or else by their places, with a warning if in doubt."""

    def __init__(self, context: PlanContext, side: StateSections, state: OptaxState) -> None:
        self._context, self._side = context, side
        self._second_moments: dict[str, set[KeyPath]] = {}
        for slot in state.slots:
            if slot.field == "nu":
                self._second_moments.setdefault(slot.name, set()).add(_as_text(slot.node))

    def has_rate_inside(self, slot: OptaxSlot) -> bool:
        if slot.field != FIELD:
            return False
        if (stated := self._context.sections.lr_in_trace) is not None:
            return stated
        if self._comes_first(slot):
            return False
        is_inside = self._second_moment_is(slot, 2)  # as in optax.rmsprop
        reading = "-lr × torch's momentum, as in optax.rmsprop" if is_inside else "torch's momentum as it is"
        note = (
            f"{self._side.name((*slot.node, FIELD))} was taken to hold {reading}, but the state does not show "
            "whether the learning rate is applied before that trace. Add Sections(lr_in_trace=True) to the rules "
            "if it is, or Sections(lr_in_trace=False) if it is applied after."
        )
        add_note(self._context, note)
        return is_inside

    def _second_moment_is(self, slot: OptaxSlot, places_before: int) -> bool:
        """Whether the parameter's `nu` stands this far before the trace, in the same chain."""
        *chain, position = _as_text(slot.node)
        if not position.isdecimal():
            return False
        return (*chain, str(int(position) - places_before)) in self._second_moments.get(slot.name, ())

    def _comes_first(self, slot: OptaxSlot) -> bool:
        """Whether the trace opens its chain, or directly follows the `nu` that does, as in all that to_optax builds."""
        node = slot.node
        start = len(self._side.optax or ())
        chains = [at for at in range(start, len(node)) if str(node[at]).isdecimal() and node[at - 1] != PARTITION]
        positions = [int(node[at]) for at in chains]
        if slot.name in self._second_moments:
            if positions[-1:] != [1] or not self._second_moment_is(slot, 1):
                return False
        elif any(positions[-1:]):
            return False
        return not any(positions[:-1]) or self._may_be_followed(node[: chains[-1] + 1])

    def _may_be_followed(self, link: KeyPath) -> bool:
        """Whether a link of a chain has another after it. NNX keeps a chain as a dict without its empty states."""
        if not isinstance(link[-1], Index):
            return True
        return link[-1] + 1 < len(children(branch(self._side.tree, link[:-1])) or ())


def _as_text(path: KeyPath) -> tuple[str, ...]:
    return tuple(map(str, path))
