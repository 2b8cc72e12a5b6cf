"""Checks that the files in a folder are of one save. Saving again under one tag replaces them one at a time."""

from collections.abc import Mapping, Sequence
from typing import Any

from bridge.core import dtypes
from bridge.core.box import Box
from bridge.core.errors import Damaged
from bridge.core.scalars import number
from bridge.core.tensor import LazyTensor
from bridge.formats.pickles.opaque import Unopened
from bridge.optimizers import schedulers
from bridge.trainers.deepspeed.folders import Tag
from bridge.trainers.deepspeed.model_states import ModelStates
from bridge.trainers.deepspeed.optimizer import STEP

_SAMPLE = 8  # elements along each axis


def is_scalar(key: str, leaf: Any) -> bool:
    """Whether an entry of a flat tensor's state is one value for all its elements."""
    return key == STEP or not isinstance(leaf, LazyTensor) or not leaf.shape


def check_ranks_agree(tag: Tag, states: Sequence[Mapping[int, Any]], groups: Sequence[Sequence[Mapping]]) -> None:
    """Raise unless the ranks' optimizers, whose `state` and `param_groups` these are, have one step and one rate."""
    by_rank: dict[str, list[Any]] = {
        "step": [_outline(state) for state in states],
        "learning rate": [_rates(own) for own in groups],
    }
    for what, values in by_rank.items():
        for rank, value in enumerate(values):
            if value != values[0]:
                raise Damaged(tag.location, f"the optimizers of ranks 0 and {rank} differ in their {what}")


def check_rank_order(tag: Tag, states: ModelStates, wrappers: Sequence[Mapping[str, Any]]) -> None:
    """Raise unless the parts of parameters that the ranks list, at stage 1 or 2, follow each other and are all."""
    has_lists = all(wrapper.get("param_slice_mappings") for wrapper in wrappers)
    if not has_lists or states.is_shuffled:
        return
    for index, shapes in enumerate(states.flat_groups):
        held: dict[str, int] = {}
        for wrapper in wrappers:
            for name, address in wrapper["param_slice_mappings"][index].items():
                count = address.node.fields["numel"] if isinstance(address, Unopened) else address["numel"]
                held[name] = held.pop(name, 0) + count  # the pop moves it to the end, so a rank out of order shows
        expected = [(name, Box.whole(shape).size) for name, shape in shapes.items() if all(shape)]
        found = [(name, count) for name, count in held.items() if count]
        if found != expected:
            raise Damaged(tag.location, f"the ranks' parts of group {index} are not the parameters that it lists")


def check_same_step(states: ModelStates, masters: Mapping[str, LazyTensor], optimizer: Any) -> list[str]:
    """Raise if the model states are of another step than the partitions. Warn if nothing tells.

    The two counts also differ, rightly, in a run whose optimizer was started afresh. So it takes more to refuse.
    """
    is_read = isinstance(optimizer, Mapping)
    state = optimizer["state"] if is_read else {}
    steps = {number(slots.get(STEP)) for slots in state.values()} - {None}
    if steps == {states.steps_taken}:
        return []
    copies = _copies(states, masters)
    if not module_is_rounded(states, masters):
        raise Damaged(
            states.location,
            "its weights are not those of the partitions, so they are of two saves, or a partition is damaged",
        )
    if not copies and is_read and _has_other_rates(states, optimizer):
        raise Damaged(states.location, "its learning rates are not those of the partitions, so they are of two saves")
    if copies or not steps or states.steps_taken is None:
        return []
    return [
        f"{states.location} counts {states.steps_taken} steps, and the optimizer beside it {max(steps):g}. Unless the "
        "optimizer was started afresh in that run, they are of two saves, and the counters and buffers are wrong."
    ]


def module_is_rounded(states: ModelStates, masters: Mapping[str, LazyTensor]) -> bool:
    """Whether a sample of each weight in the model states is its master, rounded."""
    return all(_is_rounded(states.module[name], masters[name]) for name in _copies(states, masters))


def _has_other_rates(states: ModelStates, optimizer: Mapping[str, Any]) -> bool:
    """Whether the scheduler in the model states last gave other rates than the optimizer has."""
    scheduler = states.entries.get("lr_scheduler")
    if not isinstance(scheduler, Mapping):
        return False
    last_rates = schedulers.last_rates(scheduler)
    return bool(last_rates) and last_rates != _rates(optimizer["param_groups"])


def _copies(states: ModelStates, masters: Mapping[str, LazyTensor]) -> list[str]:
    """The names of the masters that the model states have a copy of."""
    return [name for name in masters if name in states.module and not states.is_placeholder(name)]


def _outline(state: Mapping[int, Mapping[str, Any]]) -> dict[int, Any]:
    """The keys of each flat tensor's state, and the values of its scalars."""
    return {
        index: {key: number(leaf) if is_scalar(key, leaf) else None for key, leaf in slots.items()}
        for index, slots in state.items()
    }


def _rates(groups: Sequence[Mapping[str, Any]]) -> list[Any]:
    return [number(group.get("lr")) for group in groups]


def _is_rounded(copy: LazyTensor, master: LazyTensor) -> bool:
    """Whether a weight in the training dtype ends as its master does."""
    if copy.shape != master.shape:
        return False
    corner = Box.of([(max(size - _SAMPLE, 0), size) for size in master.shape])
    return dtypes.cast(master.load(corner), copy.dtype).tobytes() == copy.load(corner).tobytes()
