"""Reads what ZeRO 1, 2 and 3 save: flat master weights and slots, of which each rank's file has a partition."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from bridge.core.errors import Damaged
from bridge.core.tensor import LazyTensor
from bridge.core.values import Refused, raise_faults
from bridge.formats.torch_file import archive
from bridge.trainers.deepspeed import one_save
from bridge.trainers.deepspeed.contents import Contents
from bridge.trainers.deepspeed.flat import Flat
from bridge.trainers.deepspeed.folders import Tag, not_read, rank_partition
from bridge.trainers.deepspeed.model_states import ModelStates
from bridge.trainers.deepspeed.optimizer import loss_scaling_in, named_groups, own_copy
from bridge.trainers.deepspeed.rank_states import read_frozen


class _Keys(NamedTuple):
    """Where ZeRO's wrapper has the master weights and torch's optimizer."""

    masters: str
    optimizer: str


_STAGE_1_AND_2 = _Keys("single_partition_of_fp32_groups", "base_optimizer_state")
_STAGE_3 = _Keys("fp32_flat_groups", "optimizer_state_dict")

_ELASTIC = Refused("was saved with elastic_checkpoint, which leaves out the optimizer's groups and their settings")
_MUON = Refused("is DeepSpeed's Muon, whose momentum statebridge does not read from ZeRO's partitions")


def read_partitions(tag: Tag, states: ModelStates) -> Contents:
    """The step in this folder."""
    ranks = _Ranks(tag, states)
    masters = ranks.masters()
    frozen: dict[str, Any] = {}
    if ranks.is_stage_3:
        frozen, notes = read_frozen(tag, states, len(ranks.wrappers))
    else:
        notes = []
        one_save.check_rank_order(tag, states, ranks.wrappers)
    optimizer = ranks.optimizer()
    notes += one_save.check_same_step(states, masters, optimizer)
    return Contents(
        states=states,
        model=states.model(masters | frozen, has_placeholders=ranks.is_stage_3),
        optimizer=optimizer,
        wrapper=ranks.wrappers[0],
        beside=loss_scaling_in(ranks.wrappers[0]),
        notes=notes,
    )


class _Ranks:
    """The ranks' optimizer files.

    Attributes:
        wrappers: What ZeRO's optimizer saved on each rank.
        is_stage_3: Whether each parameter is cut by itself.
    """

    def __init__(self, tag: Tag, states: ModelStates) -> None:
        self._tag = tag
        self._states = states
        self._pattern = rank_partition(tag.location.names(), tag.location)
        archive.prefetch_headers(tag.location, tag.location.names(self._pattern.format(rank="*")))
        first = self._wrapper(0)
        self.is_stage_3 = _STAGE_3.masters in first
        self._keys = _STAGE_3 if self.is_stage_3 else _STAGE_1_AND_2
        if self._keys.masters not in first or not isinstance(states.entries.get("param_shapes"), list):
            raise not_read(tag.location, "a release that records no param_shapes, or with an unknown kind of ZeRO")
        self.wrappers = [first, *map(self._wrapper, range(1, self._count(first)))]
        for rank, wrapper in enumerate(self.wrappers):
            if self._keys.masters not in wrapper or wrapper["partition_count"] != first["partition_count"]:
                raise Damaged(tag.location, f"ranks 0 and {rank} differ in their stage or their number of ranks")
            if len(wrapper[self._keys.masters]) != len(states.flat_groups):
                raise Damaged(tag.location, f"rank {rank} and {states.location.name} differ in their number of groups")

    def masters(self) -> dict[str, LazyTensor]:
        """The master weights, by name."""
        masters: dict[str, LazyTensor] = {}
        for index in range(len(self._states.flat_groups)):
            partitions = [wrapper[self._keys.masters][index] for wrapper in self.wrappers]
            masters |= self._cut(partitions, index, "the master weights")
        return masters

    def optimizer(self) -> dict[str, Any] | Refused:
        """The optimizer's state dict, by name."""
        optimizers = [wrapper[self._keys.optimizer] for wrapper in self.wrappers]
        if isinstance(optimizers[0], list):
            one_save.check_ranks_agree(self._tag, [dict(enumerate(flat_states)) for flat_states in optimizers], [])
            return _ELASTIC
        groups = [optimizer["param_groups"] for optimizer in optimizers]
        one_save.check_ranks_agree(self._tag, [optimizer["state"] for optimizer in optimizers], groups)
        if any(group.get("use_muon") for group in groups[0]):
            return _MUON
        state: dict[str, dict[str, Any]] = {}
        for index, flat_slots in optimizers[0]["state"].items():
            for key, leaf in flat_slots.items():
                if isinstance(leaf, LazyTensor) and len(leaf.shape) > 1:
                    return Refused(f"has a slot called {key} that does not follow the parameters' elements")
                copies = [optimizer["state"][index][key] for optimizer in optimizers]
                for name, slot in self._slots(key, copies, index).items():
                    state.setdefault(name, {})[key] = slot
        return {"state": state, "param_groups": named_groups(groups[0], self._states)}

    def _slots(self, key: str, copies: Sequence[Any], index: int) -> dict[str, Any]:
        """Each parameter's share of one entry in a flat tensor's state."""
        raise_faults(copies)
        if not one_save.is_scalar(key, copies[0]):
            return self._cut(copies, index, key)
        return {name: own_copy(copies[0]) for name in self._states.flat_groups[index]}

    def _cut(self, partitions: Sequence[Any], index: int, what: str) -> dict[str, LazyTensor]:
        flat = Flat(partitions, self._tag.location, f"{what} of group {index}")
        shapes = self._states.flat_groups[index]
        if self.is_stage_3:
            return flat.cut_by_parameter(shapes)
        gaps = self.wrappers[0].get("param_alignment_paddings")
        return flat.cut_as_group(shapes, gaps[index] if gaps else [0] * len(shapes))

    def _wrapper(self, rank: int) -> Mapping[str, Any]:
        return self._tag.files.tree(self._tag.path(self._pattern.format(rank=rank)))["optimizer_state_dict"]

    def _count(self, wrapper: Mapping[str, Any]) -> int:
        counts = wrapper["partition_count"]
        distinct = set(counts) if isinstance(counts, list) else {counts}
        if len(distinct) > 1 or "ds_zero_partition_groups" in wrapper:
            raise not_read(self._tag.location, "a mixture of experts")
        return distinct.pop()
