"""The files in which each process saves its random states."""

import re
from collections.abc import Mapping
from functools import partial
from typing import Any

from bridge.core.errors import BridgeError
from bridge.core.text import folded_lines, listed
from bridge.trainers.hugging_face.saved_state import SavedState
from bridge.trainers.parts import Part, torch_part

RANDOM_STATES = "random_states"


def add_random_states(state: SavedState, pattern: str, processes: int = 0) -> None:
    """Add a list with each rank's states, if the folder has any.

    Args:
        state: What is being read.
        pattern: The files' name, with {} for the rank.
        processes: How many ranks there were at least.
    """
    any_rank = re.escape(pattern).replace(r"\{\}", r"\d+")
    count = sum(1 for name in state.names if re.fullmatch(any_rank, name))
    if not count:
        return
    names = [pattern.format(rank) for rank in range(max(count, processes))]
    missing = [name for name in names if name not in state.names]
    if missing:
        raise BridgeError(
            f"{state.location} lacks {listed(folded_lines(missing))}, and has other ranks' random states. If each "
            "node saved to its own disk, gather their files. Otherwise copy or save the checkpoint again."
        )
    state.add({RANDOM_STATES: [state.files.tree(name) for name in names]}, partial(_layout, names=names))


def _layout(tree: Mapping[str, Any], names: list[str]) -> dict[str, Part]:
    states = tree.get(RANDOM_STATES)
    if not states:
        return {}
    if len(states) != len(names) or not all(states):
        raise BridgeError(f"{RANDOM_STATES} must have an entry for each of the {len(names)} ranks, or be left out.")
    return {name: torch_part(own) for name, own in zip(names, states, strict=True)}
