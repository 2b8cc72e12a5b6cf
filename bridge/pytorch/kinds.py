"""Tells every rank which entries each rank has, sorted into kinds.

A model has thousands of tensors, and only a few dozen combinations of shape, dtype and sharding. Whatever follows from
those is checked and worked out for one tensor of each kind.
"""

import pickle
from collections.abc import Callable, Hashable, Mapping, Sequence
from enum import Enum, auto
from hashlib import sha256
from typing import Generic, NamedTuple, TypeVar

import torch
from torch.distributed.tensor import DTensor

from bridge.core.ranks import Ranks
from bridge.core.tree import KeyPath
from bridge.optimizers.stage_groups import GROUPS, listed_parameter
from bridge.pytorch.internals import ShardedTensor, local_tensor
from bridge.pytorch.placements import mesh_spec, partials
from bridge.pytorch.process_groups import own_rank
from bridge.pytorch.shards import SHARDED
from bridge.pytorch.source import identity
from bridge.pytorch.tensors import is_wrapper

T = TypeVar("T")


class Form(Enum):
    """What a rank has under a name."""

    SHARDS = auto()  # its part of a sharded tensor
    OUTSIDE = auto()  # a DTensor whose mesh it is not in
    TENSOR = auto()  # a plain tensor
    VALUE = auto()  # a plain value, or a setting of an optimizer
    PARAMETER = auto()  # a parameter's place in an optimizer
    NONE = auto()  # None, which a stage may have where another has a tensor

    @property
    def is_sharded(self) -> bool:
        """Whether it is a DTensor or a ShardedTensor."""
        return self in (Form.SHARDS, Form.OUTSIDE)


class Kind(NamedTuple):
    """Entries that the same ranks have, in the same form. If they are sharded, they differ only in their values."""

    names: list[str]
    forms: dict[int, Form]  # by rank, for those that have them

    @property
    def sharded_on(self) -> int:
        """The number of ranks that have them as sharded tensors."""
        return sum(form.is_sharded for form in self.forms.values())

    @property
    def is_plain_tensor(self) -> bool:
        """Whether they are plain tensors on some rank, and sharded on none."""
        return Form.TENSOR in self.forms.values() and not self.sharded_on

    def is_lacked_by(self, rank: int) -> bool:
        """Whether a rank does not have these entries, or has None in the place of tensors."""
        if self.forms.get(rank) is Form.NONE:
            return self.is_plain_tensor or self.sharded_on > 0
        return rank not in self.forms


class Census(NamedTuple, Generic[T]):
    """What the ranks hold. It is the same on all of them, in the same order.

    Attributes:
        kinds: The kinds, which have every entry of every rank once.
        maybe_tied: The sharded tensors that share memory with another on some rank.
        answers: What each rank has answered to the caller's own question.
    """

    kinds: list[Kind]
    maybe_tied: set[str]
    answers: dict[int, T]


class _Inventory(NamedTuple):
    """Some of one rank's entries, sorted by what that rank can see."""

    kinds: list[tuple[Form, list[str]]]
    maybe_tied: list[str]


def take_census(
    leaves: Mapping[KeyPath, object], names: Mapping[KeyPath, str], ranks: Ranks, question: Callable[[], T]
) -> Census[T]:
    """Compare the ranks' entries. Collective: one digest goes round, and the names too only if the ranks differ.

    Args:
        leaves: This rank's entries.
        names: The name of each.
        ranks: The ranks to compare.
        question: Something else that every rank is to hear of every other, which saves the caller a collective.
    """
    own: dict[bytes, _Inventory] = {}

    def report() -> tuple[list[bytes], T]:
        answer = question()
        sharded = {names[path]: leaf for path, leaf in leaves.items() if isinstance(leaf, SHARDED)}
        others = {path: leaf for path, leaf in leaves.items() if names[path] not in sharded}
        # These go apart, so that a plain key of each rank's own does not make every rank send every name.
        for inventory in (_sharded_inventory(sharded), _plain_inventory(others, names)):
            own[sha256(pickle.dumps(inventory)).digest()] = inventory
        return list(own), answer

    members_with: dict[bytes, list[int]] = {}
    answers = {}
    for member, (digests, answer) in zip(ranks.members, ranks.run_and_gather(report), strict=True):
        answers[member] = answer
        for digest in digests:
            members_with.setdefault(digest, []).append(member)

    inventories = _every_inventory(own, members_with, ranks)
    maybe_tied = {name for inventory in inventories for name in inventory.maybe_tied}
    return Census(_common_kinds(inventories, list(members_with.values())), maybe_tied, answers)


def is_setting(path: KeyPath, leaf: torch.Tensor) -> bool:
    """Whether a plain tensor is a number in an optimizer's group, as a learning rate may be."""
    return GROUPS in path and leaf.numel() == 1


def _sharded_inventory(tensors: Mapping[str, torch.Tensor]) -> _Inventory:
    alike: dict[Hashable, list[str]] = {}
    first_at: dict[Hashable, str] = {}
    maybe_tied = []
    for name, tensor in tensors.items():
        traits, address = _traits_and_address(tensor)
        alike.setdefault(traits, []).append(name)
        first = first_at.setdefault(address, name)
        if first != name:
            maybe_tied += [first, name]

    kinds = []
    for names in alike.values():
        example = tensors[names[0]]
        form = Form.OUTSIDE if _is_outside(example) else Form.SHARDS
        if isinstance(example, DTensor) and partials(example):  # each is reduced by itself
            kinds += [(form, [name]) for name in names]
        else:
            kinds.append((form, names))
    return _Inventory(kinds, maybe_tied)


def _traits_and_address(tensor: torch.Tensor) -> tuple[Hashable, Hashable]:
    """A value that is equal for tensors of one kind, and a cheap one that is equal at least for those that are tied."""
    if isinstance(tensor, ShardedTensor):
        return id(tensor), id(tensor)
    local = local_tensor(tensor)
    traits = id(tensor.device_mesh), tensor.placements, tensor.shape, local.shape, local.dtype, local.device
    if is_wrapper(local):
        return traits, identity(tensor)
    return traits, local.data_ptr() or id(tensor)


def _is_outside(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, DTensor) and own_rank() not in mesh_spec(tensor.device_mesh).coordinates()


def _plain_inventory(leaves: Mapping[KeyPath, object], names: Mapping[KeyPath, str]) -> _Inventory:
    by_form: dict[Form, list[str]] = {Form.TENSOR: [], Form.VALUE: [], Form.PARAMETER: [], Form.NONE: []}
    for path, leaf in leaves.items():
        if isinstance(leaf, torch.Tensor) and not is_setting(path, leaf):
            by_form[Form.TENSOR].append(names[path])
        elif parameter := listed_parameter(path, leaf):  # two stages' groups may differ in nothing else
            by_form[Form.PARAMETER].append(f"{names[path]} ({parameter})")
        else:
            by_form[Form.NONE if leaf is None else Form.VALUE].append(names[path])
    return _Inventory(list(by_form.items()), [])


def _every_inventory(
    own: Mapping[bytes, _Inventory], members_with: Mapping[bytes, Sequence[int]], ranks: Ranks
) -> list[_Inventory]:
    """The inventory for each digest. Unless all ranks have it, the first that does sends it. Collective."""
    known = dict(own)
    rare = [digest for digest, members in members_with.items() if len(members) < ranks.size]
    if rare:
        rank = ranks.members[ranks.rank]
        for sent in ranks.all_gather({digest: own[digest] for digest in rare if members_with[digest][0] == rank}):
            known |= sent
    return [known[digest] for digest in members_with]


def _common_kinds(inventories: Sequence[_Inventory], members: Sequence[Sequence[int]]) -> list[Kind]:
    """The largest kinds whose entries are alike on every rank."""
    forms_of: list[dict[int, Form]] = []  # of each kind of each inventory
    found_in: dict[str, tuple[int, ...]] = {}  # for each name, its positions in that list
    for inventory, holders in zip(inventories, members, strict=True):
        for form, names in inventory.kinds:
            position = (len(forms_of),)
            forms_of.append(dict.fromkeys(holders, form))
            for name in names:
                found_in[name] = found_in.get(name, ()) + position

    alike: dict[tuple[int, ...], list[str]] = {}
    for name, positions in found_in.items():
        alike.setdefault(positions, []).append(name)
    return [
        Kind(names, {rank: form for position in positions for rank, form in forms_of[position].items()})
        for positions, names in alike.items()
    ]
