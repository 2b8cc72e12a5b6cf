"""The step that DeepSpeed saves inside the Trainer's or accelerate's folder. Its entries stand beside their own."""

from collections.abc import Mapping, Sequence
from typing import Any

from bridge.core.errors import Unfinished
from bridge.core.scalars import number
from bridge.formats import torch_file
from bridge.planning.clock import MODEL
from bridge.storage.store import Location
from bridge.trainers.deepspeed import folders
from bridge.trainers.deepspeed.saved import read_saved
from bridge.trainers.hugging_face.saved_state import SavedState
from bridge.trainers.parts import Part


def has_engine(folder: Location) -> bool:
    """Whether DeepSpeed saved a step in this folder, or began to."""
    pointers = (folders.LATEST, folders.LATEST_UNIVERSAL)
    return any(name in pointers or name.startswith("global_step") for name in folder.names())


def engines_steps(tree: Mapping[str, Any]) -> int | None:
    """How many steps DeepSpeed has counted, those that overflowed included. None for a run without it."""
    return number(tree.get("global_steps"))


def add_engine(state: SavedState, param_names: Sequence[str]) -> None:
    """Add the master weights, the optimizer and the engine's counters."""
    if not state.first_of(folders.LATEST, folders.LATEST_UNIVERSAL):
        raise Unfinished(state.location, f"DeepSpeed's file {folders.LATEST} is missing")
    saved = read_saved(state.files, param_names)
    entries = saved.tree

    def layout(tree: Mapping[str, Any]) -> dict[str, Part]:
        return saved.parts({key: tree[key] for key in entries if key in tree})

    state.add(entries, layout, MODEL)
    state.format = torch_file.NAME
    state.notes += saved.notes
    state.output_notes += saved.output_notes
    state.is_alone = saved.is_alone
