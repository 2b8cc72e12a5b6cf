"""What a rank tells the others of each of its entries, where they do not all have the same keys."""

import pickle
from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from bridge.core import dtypes
from bridge.core.box import Shape
from bridge.core.roles import Role
from bridge.core.sharding import Sharding
from bridge.core.tensor import LazyTensor, NumpyTensor
from bridge.core.tree import PLAIN, KeyPath, flatten, labels, walk
from bridge.core.values import Refused
from bridge.pytorch import internals
from bridge.pytorch.placements import partials
from bridge.pytorch.shards import SHARDED, local_device
from bridge.pytorch.source import TensorSurvey, refusal_of, role_of
from bridge.pytorch.tensors import HOST, as_bytes, plain_copy
from bridge.pytorch.union import Held

_MOST_NUMPY_BYTES = 1 << 20  # enough for a random generator's state, or a data loader's


class Kind(Enum):
    """What sort of tensor a card stands for."""

    PLAIN = auto()
    DTENSOR = auto()
    SHARDED_TENSOR = auto()
    NOT_TORCH = auto()


@dataclass(frozen=True, eq=False)
class Card(Held):
    """All that a rank without a tensor needs to know of it.

    Attributes:
        kind: Its sort.
        shape: The whole tensor's shape.
        dtype: Its dtype, by torch's name.
        role: What it is in its own framework.
        description: What must be the same on the ranks of its mesh.
        device_type: Where its data is.
        sharding: That of a DTensor.
        fact: What its rank's `ShardSurvey` reports of it.
        tied_to: The first name that is the same tensor on its rank.
        is_empty: Whether its rank holds no element of it, and so cannot tell what it is tied to.
        is_whole: Whether its rank has all of it, where that does not follow from its kind.
        refusal: Why its values cannot be read, if they cannot.
    """

    kind: Kind
    shape: Shape
    dtype: str
    role: Role
    description: str = ""
    device_type: str = "cpu"
    sharding: Sharding | None = None
    fact: Any = None
    tied_to: str | None = None
    is_empty: bool = False
    is_whole: bool = True
    refusal: Refused | None = None


class OwnState:
    """One rank's state, as it goes into a union. Making it is not collective.

    Attributes:
        names: The name of each path.
        survey: That of its torch tensors.
        others: The lazy tensor for each array that is not torch's, by name.
        cards: The card of each tensor, by name.
        outline: The state with those cards, which can be sent to other ranks.
    """

    def __init__(self, tree: Any, others: Mapping[KeyPath, LazyTensor | Refused]) -> None:
        entries = flatten(tree)
        self.names = labels(entries)
        self.survey = TensorSurvey({self.names[path]: leaf for path, leaf in entries.items() if torch.is_tensor(leaf)})
        self.others = {self.names[path]: lazy for path, lazy in others.items()}
        self.cards = {name: _torch_card(name, self.survey) for name in self.survey.tensors}
        for name, lazy in self.others.items():
            if isinstance(lazy, LazyTensor):
                self.cards[name] = _other_card(name, lazy)
        self.outline = walk(self._outlined, tree)

    def _outlined(self, path: KeyPath, leaf: Any) -> Any:
        name = self.names[path]
        return self.cards.get(name) or self.others.get(name) or _sendable(leaf)


def _torch_card(name: str, survey: TensorSurvey) -> Card:
    tensor = survey.tensors[name]
    kind = Kind.PLAIN
    if isinstance(tensor, SHARDED):
        kind = Kind.DTENSOR if isinstance(tensor, DTensor) else Kind.SHARDED_TENSOR
    refusal = refusal_of(tensor)
    return Card(
        name=name,
        value=None if refusal else _only_element(tensor),
        kind=kind,
        shape=tuple(tensor.size()),
        dtype=str(tensor.dtype).removeprefix("torch."),
        role=role_of(tensor),
        description=survey.descriptions[name],
        device_type=local_device(tensor).type,
        sharding=survey.shardings.get(name),
        fact=survey.report.facts.get(name),
        tied_to=survey.report.ties.aliases.get(name),
        is_empty=name in survey.report.ties.empty,
        refusal=refusal,
    )


def _only_element(tensor: torch.Tensor) -> bytes | None:
    """The bytes of a number such as `step`, which every rank's planner reads, if this rank has it."""
    if isinstance(tensor, DTensor) and tensor.numel() == 1:
        if partials(tensor):
            return None
        tensor = internals.local_tensor(tensor)
    if isinstance(tensor, SHARDED) or tensor.numel() != 1 or tensor.is_meta:
        return None
    return as_bytes(plain_copy(tensor, HOST)).numpy().tobytes()


def _other_card(name: str, tensor: LazyTensor) -> Card:
    travels = isinstance(tensor, NumpyTensor) and tensor.nbytes <= _MOST_NUMPY_BYTES
    value = tensor.load().tobytes() if travels else None
    dtype = dtypes.name_of(tensor.dtype)
    return Card(name, value, Kind.NOT_TORCH, tensor.shape, dtype, tensor.role, is_whole=not tensor.is_distributed)


def _sendable(leaf: Any) -> Any:
    """A plain value, or else an entry that is an error only if it is selected."""
    if isinstance(leaf, PLAIN):
        return leaf
    try:
        pickle.dumps(leaf)
    except (pickle.PicklingError, TypeError, AttributeError):
        return Refused(f"is a {type(leaf).__name__}, which cannot be sent to the other ranks")
    return leaf
