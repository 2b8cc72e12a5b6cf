"""FSDP1's optimizer slots, between the flat form that its optimizer has and the shapes of the model's parameters.

A rank holds a run of each parameter's elements, which may begin and end inside a row. A state has whole rows.
"""

import copy
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from bridge.core.box import Box, ceil_div
from bridge.core.errors import InvalidValue
from bridge.pytorch.exchange import Pieces
from bridge.pytorch.fsdp1 import FlatPart, row_target
from bridge.pytorch.reshard import BoxRequest, TensorTarget, fetch
from bridge.pytorch.shards import LiveShards
from bridge.pytorch.tensors import as_bits
from bridge.pytorch.training_state import Slots, TrainingState, has_axes


class _HeldPart(NamedTuple):
    """A part, with the tensor that the optimizer holds it in and this rank's slots for that tensor."""

    part: FlatPart
    parameter: nn.Parameter
    slots: Slots


class _RowSlot(NamedTuple):
    """A slot of one part that is to be sharded by rows, and the rows that this rank gets."""

    part: FlatPart
    slot: str
    dtype: torch.dtype
    target: TensorTarget
    rows: list[Box]


def unflatten_slots(training: TrainingState, slots: Mapping[nn.Parameter, Slots]) -> dict[str, Slots]:
    """The slots of FSDP1's parameters by clean name, in the parameters' shapes and sharded by rows. Collective."""
    held_parts = []
    for parameter, own_slots in slots.items():
        for part in training.flat_parts.get(parameter, ()):
            held_parts.append(_HeldPart(part, parameter, own_slots))

    # A rank with no element of a parameter may have no state for it, so the first that has tells the others.
    outlines: dict[str, Slots] = {}
    for report in reversed(training.ranks.run_and_gather(lambda: _outlines(held_parts))):
        outlines |= report
    if not outlines:
        return {}

    state = {}
    row_slots = []
    requests = []
    for held in held_parts:
        part = held.part
        if part.name not in outlines:
            continue
        state[part.name] = copy.deepcopy(outlines[part.name])
        for slot, dtype in state[part.name].items():
            if isinstance(dtype, torch.dtype):
                target = row_target(part.shape, part.mesh, held.parameter.device)
                row_slots.append(_RowSlot(part, slot, dtype, target, target.boxes(part.shape)))
                requests.append(_request(held, row_slots[-1]))

    for wanted, runs in zip(row_slots, fetch(requests, training.ranks), strict=True):
        pieces = {box: run.view(box.shape) for box, run in zip(wanted.rows, runs.values(), strict=True)}
        state[wanted.part.name][wanted.slot] = wanted.target.assemble(pieces, wanted.dtype)
    return state


def _outlines(held_parts: Sequence[_HeldPart]) -> dict[str, Slots]:
    """The slots of the parts that this rank has state for, with a dtype in place of each tensor that has axes."""
    outlines = {}
    for part, parameter, slots in held_parts:
        for slot, value in slots.items():
            if has_axes(value) and value.shape != parameter.shape:
                raise InvalidValue(
                    f"{part.name}: its {slot} is not shaped as its flat parameter is, so it cannot be unflattened."
                )
        if slots and (part.run or not part.holders):  # nobody holds a parameter of no elements
            outlines[part.name] = {slot: _outline(value) for slot, value in slots.items()}
    return outlines


def _outline(value: Any) -> Any:
    if has_axes(value):
        return value.dtype
    if isinstance(value, torch.Tensor):
        return value.cpu()
    return value


def _request(held: _HeldPart, wanted: _RowSlot) -> BoxRequest:
    """Ask for this rank's rows of a slot, as runs of a tensor of one axis."""
    part = held.part
    device = held.parameter.device
    local = {}
    if run := part.run:
        flat = held.slots[wanted.slot].reshape(-1)
        local[run] = flat[part.start : part.start + run.size]
    shards = LiveShards((math.prod(part.shape),), wanted.dtype, device, part.holders, local, replica=part.replica)
    row = _row_length(part)
    runs = [Box((box.start[0] * row,), (box.stop[0] * row,)) for box in wanted.rows]
    return BoxRequest(f"{part.name}.{wanted.slot}", shards, runs, device)


def _row_length(part: FlatPart) -> int:
    return math.prod(part.shape[1:])


def rows_needed(part: FlatPart) -> list[Box]:
    """The whole rows that hold this rank's run: one box, or none if it has no run."""
    run = part.run
    if run is None:
        return []
    row = _row_length(part)
    first = run.start[0] // row
    stop = ceil_div(run.stop[0], row)
    other_axes = [(0, size) for size in part.shape[1:]]
    return [Box.of([(first, stop), *other_axes])]


def flatten_slot(
    parameter: nn.Parameter, parts: Sequence[FlatPart], dtype: torch.dtype, fetched: Sequence[Pieces]
) -> torch.Tensor:
    """A slot for the optimizer's `parameter`, from each part's `rows_needed`. Those are let go as they are used."""
    slot = torch.zeros(parameter.shape, dtype=dtype, device=parameter.device)
    for part, pieces in zip(parts, fetched, strict=True):
        run = part.run
        if run is None:
            continue
        _, rows = pieces.popitem()
        skipped = run.start[0] % _row_length(part)
        elements = as_bits(rows).reshape(-1)[skipped : skipped + run.size]
        as_bits(slot).view(-1)[part.start : part.start + run.size] = elements
    return slot
