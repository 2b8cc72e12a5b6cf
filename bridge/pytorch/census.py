"""Which ranks have which entries, where each may have its own, as pipeline stages and experts do."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from torch.nn.parameter import is_lazy

from bridge.core.errors import InvalidValue, Problems
from bridge.core.ranks import Ranks, digest_of
from bridge.pytorch import internals
from bridge.pytorch.placements import describe, dtensor_sharding, mesh_spec, partials
from bridge.pytorch.shards import SHARDED, Facts, LiveShards, ShardSurvey


class _Entry(NamedTuple):
    """What a rank has under a name."""

    form: str  # the dtype and the whole shape, if it is a tensor
    layout: str = ""  # how it is sharded, if it is
    peers: Sequence[int] = ()  # the ranks that it is sharded over

    def __str__(self) -> str:
        return f"{self.form} {self.layout}".strip() or "no tensor"


_Holders = dict[_Entry, set[int]]  # the ranks that have each kind of entry under one name


class Census:
    """The entries of all ranks. Making it is collective, and raises on every rank if they disagree.

    Args:
        entries: This rank's values, by name.
        ranks: The ranks that take part.
        is_whole_model: Whether the user has chosen those ranks, as holding one model together. Then no tensor may be
            sharded beyond them, and a plain tensor too must have one shape wherever it is.
    """

    def __init__(self, entries: Mapping[str, object], ranks: Ranks, is_whole_model: bool) -> None:
        self._entries = entries
        self._ranks = ranks
        self._is_whole_model = is_whole_model
        self._members = set(ranks.members)
        self._own: dict[str, _Entry] = {}
        self._holders: dict[str, _Holders] = {}  # empty if all ranks have the same

        if len(set(ranks.run_and_gather(self._digest))) == 1:
            return
        for members, report in ranks.run_and_group(lambda: self._own).items():
            for name, entry in report.items():
                self._holders.setdefault(name, {}).setdefault(entry, set()).update(members)
        problems = Problems()
        for name, holders in self._holders.items():
            if fault := next(self._faults(holders), None):
                problems.add(name, fault)
        problems.raise_any("The ranks disagree.")

    def names(self) -> set[str]:
        """Those that any rank has."""
        return {*self._own, *self._holders}

    def has_stages(self) -> bool:
        """Whether some rank lacks an entry that another has."""
        return any(self.holders(name) != self._members for name in self._holders)

    def holders(self, name: str) -> set[int]:
        """The ranks that have an entry which this one has."""
        if not self._holders:
            return self._members
        return set().union(*self._holders[name].values())

    def shards(self) -> dict[str, LiveShards]:
        """This rank's sharded tensors, taken apart. Collective."""
        survey = ShardSurvey({name: value for name, value in self._entries.items() if isinstance(value, SHARDED)})
        reports = zip(self._ranks.members, self._ranks.run_and_gather(survey.report), strict=True)
        relevant = {rank: self._of_own_copies(rank, facts) for rank, facts in reports}
        return self._ranks.run_checked(lambda: survey.shards(relevant))

    def _of_own_copies(self, rank: int, facts: Facts) -> Facts:
        """Without a rank's facts about tensors that this one lacks, or has sharded in another way."""
        if not self._holders:
            return facts
        relevant = {}
        for name, fact in facts.items():
            theirs = next(entry for entry, ranks in self._holders[name].items() if rank in ranks)
            if name in self._own and theirs.layout == self._own[name].layout:
                relevant[name] = fact
        return relevant

    def _digest(self) -> bytes:
        self._own = {name: _entry(value) for name, value in self._entries.items()}
        if self._is_whole_model:
            self._check_reach()
        return digest_of((name, entry.form, entry.layout) for name, entry in self._own.items())

    def _check_reach(self) -> None:
        first_over = {entry.peers: name for name, entry in reversed(self._own.items())}
        for peers, name in first_over.items():
            if outside := sorted(set(peers) - self._members):
                raise InvalidValue(
                    f"{name} is also on rank {outside[0]}, which is not in the group. Pass a group of all the ranks "
                    "that hold the model, such as dist.group.WORLD."
                )

    def _faults(self, holders: _Holders) -> Iterator[str]:
        first, *others = holders
        if self._is_whole_model or any(entry.layout for entry in holders):
            for other in others:
                if other.form != first.form:
                    yield (
                        f"it is {first} on rank {min(holders[first])}, and {other} on rank {min(holders[other])}. If "
                        "those are different tensors, give each its name in the whole model."
                    )
        for entry, ranks in holders.items():
            for peer in sorted(self._members.intersection(entry.peers) - ranks):
                there = next((other for other in holders if peer in holders[other]), "absent")
                yield (
                    f"it is {entry} on rank {min(ranks)}, and {there} on rank {peer}, which is in its mesh. Give every "
                    "rank of the mesh the same sharded tensor."
                )


def _entry(value: object) -> _Entry:
    if not isinstance(value, torch.Tensor) or is_lazy(value) or (not isinstance(value, SHARDED) and value.is_nested):
        return _Entry("")
    form = f"{value.dtype} {tuple(value.size())}"
    if isinstance(value, DTensor):
        words = [describe(dtensor_sharding(value)), *map(repr, partials(value))]
        return _Entry(form, f"as {', '.join(words)}", mesh_spec(value.device_mesh).ranks)
    if isinstance(value, internals.ShardedTensor):
        group = internals.group_of(value) or dist.group.WORLD
        return _Entry(form, "as a ShardedTensor", tuple(dist.get_process_group_ranks(group)))
    return _Entry(form)
