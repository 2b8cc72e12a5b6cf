"""Adafactor's row and column statistics. Optax names them by which axis is longer, and torch by position."""

from bridge.core.box import Shape
from bridge.core.errors import BridgeError
from bridge.rules import layouts
from bridge.rules.bound_rules import BoundRule

SLOTS = {"row_var": 1, "col_var": 0}  # the torch axis that each averages over


def field_of(slot: str, move: BoundRule | None, jax_shape: Shape) -> str:
    """The Optax field that holds a torch slot, for a matrix that `move` at most transposes."""
    axes = [layouts.spelled_out(end.axes, 2) for end in (move.source, move.target)] if move else []
    plain = move and not (move.source.own or move.target.own or move.rule.flip or move.changes_values())
    if not plain or len(jax_shape) != 2 or axes[1] not in (axes[0], axes[0][::-1]):
        raise BridgeError(
            "Adafactor's statistics carry over only for vectors, and for matrices that are at most transposed."
        )
    averaged = SLOTS[slot] if axes[0] == axes[1] else 1 - SLOTS[slot]
    return "v_row" if averaged == int(jax_shape[1] >= jax_shape[0]) else "v_col"
