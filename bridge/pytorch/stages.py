"""One tree of lazy tensors for ranks that hold different keys, as pipeline stages and experts do."""

from collections.abc import Callable, Mapping
from functools import partial
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
import torch

from bridge.core import dtypes
from bridge.core.box import Box
from bridge.core.ranks import Ranks
from bridge.core.replicas import differing_note
from bridge.core.tensor import AbstractTensor, LazyTensor, NumpyTensor
from bridge.core.tree import KeyPath, flatten, labels, walk
from bridge.core.values import Refused
from bridge.pytorch.shards import Facts, LiveShards, layout_of
from bridge.pytorch.source import TorchDistributed
from bridge.pytorch.stage_cards import Card, Kind, OwnState
from bridge.pytorch.stage_checks import Cards, check_cards, check_values, facts_of
from bridge.pytorch.tensors import HOST, TorchTensor, resolved
from bridge.pytorch.union import Holdings, Members, united


class United(NamedTuple):
    """The state of several stages.

    Attributes:
        tree: The union, which is alike on every rank.
        own: This rank's own state, with lazy tensors.
        notes: Warnings.
        compared: The boxes of this rank's tensors that other stages have too, and must have the same values in.
    """

    tree: Any
    own: Any
    notes: tuple[str, ...]
    compared: Mapping[KeyPath, list[Box]]


def unite(
    tree: Any,
    ranks: Ranks,
    others: Mapping[KeyPath, LazyTensor | Refused] = MappingProxyType({}),
    is_wanted: Callable[[str], bool] = lambda name: True,
    is_template: bool = False,
) -> United:
    """The union of the ranks' states. Collective.

    Args:
        tree: This rank's state, in plain containers.
        ranks: The ranks that hold the state together.
        others: A lazy tensor for each of its arrays that is not torch's.
        is_wanted: Tells by its dotted name whether an entry will be used. The others' values are not compared.
        is_template: Whether only its structure counts, and not its values.

    Raises:
        BridgeError: On every rank, if they disagree.
    """
    states: list[OwnState] = []

    def outline() -> Any:
        states.append(OwnState(tree, others))
        return states[0].outline

    outlines = ranks.run_and_group(outline)
    (state,) = states
    union = united(outlines, is_wanted)
    leaves = flatten(union.tree)
    names = labels(leaves)
    entries = {names[path]: leaf.by_rank for path, leaf in leaves.items() if isinstance(leaf, Holdings)}
    check_cards(entries, ranks)

    aliases = _aliases(entries)
    own = _own_tensors(state, entries, aliases, ranks)
    compared: dict[str, list[Box]] = {}
    if not is_template:
        wanted = {name: cards for name, cards in entries.items() if is_wanted(name)}
        compared = check_values(wanted, _stages(outlines), own, ranks)

    first_names = {name: name for name in entries}
    first_names |= {name: first for name, first in aliases.items() if entries[name].keys() == entries[first].keys()}
    make = partial(_united_tensor, own=own, ranks=ranks, is_template=is_template)
    lazy = {first: make(first, entries[first]) for first in dict.fromkeys(first_names.values())}
    notes = [differing_note(union.differing, "The first rank's are used.")] if union.differing else []
    by_name = {name: lazy[first] for name, first in first_names.items()}
    return United(
        tree=walk(lambda path, leaf: by_name.get(names[path], leaf), union.tree),
        own=walk(lambda path, leaf: own.get(state.names[path], leaf), tree),
        notes=tuple(notes),
        compared={path: compared[name] for path, name in state.names.items() if name in compared},
    )


def _stages(outlines: Mapping[Members, Any]) -> dict[int, int]:
    """For each rank, a number that it shares with the ranks that have the same tensors."""
    numbers: dict[frozenset[str], int] = {}
    stages: dict[int, int] = {}
    for members, outline in outlines.items():
        keys = frozenset(leaf.name for leaf in flatten(outline).values() if isinstance(leaf, Card))
        stages |= dict.fromkeys(members, numbers.setdefault(keys, len(numbers)))
    return stages


def _aliases(entries: Mapping[str, Cards]) -> dict[str, str]:
    """Each later name of a tensor with its first, where all the ranks that have it and can tell say the same."""
    aliases = {}
    for name, cards in entries.items():
        claims = {card.tied_to for card in cards.values() if card.tied_to or not card.is_empty}
        first = claims.pop() if len(claims) == 1 else None
        if first is not None and first in entries and cards.keys() <= entries[first].keys():
            aliases[name] = first
    return aliases


def _own_tensors(
    state: OwnState, entries: Mapping[str, Cards], aliases: Mapping[str, str], ranks: Ranks
) -> dict[str, LazyTensor | Refused]:
    """This rank's tensors, as they would be if its stage were alone. Collective over the mesh of a Partial tensor."""
    rank = ranks.members[ranks.rank]
    facts: dict[int, Facts] = {member: {} for member in ranks.members}
    own_first_names = {name: name for name in state.survey.tensors}
    for name, cards in entries.items():
        if rank not in cards or cards[rank].kind is Kind.NOT_TORCH:
            continue
        card = cards[rank]
        own_first_names[card.name] = entries[aliases.get(name, name)][rank].name
        for member, fact in facts_of(card, cards).items():
            facts[member][card.name] = fact
    return state.survey.tied_as(facts, own_first_names) | state.others


def _united_tensor(
    name: str, cards: Cards, own: Mapping[str, LazyTensor | Refused], ranks: Ranks, is_template: bool
) -> LazyTensor | Refused:
    """What a key is in the union. Of several copies that are sharded, or of different kinds, the first counts."""
    if refusal := next(filter(None, (card.refusal for card in cards.values())), None):
        return refusal
    first = next(iter(cards.values()))
    alike = {rank: card for rank, card in cards.items() if (card.kind, card.sharding) == (first.kind, first.sharding)}
    own_card = alike.get(ranks.members[ranks.rank])
    held = own[own_card.name] if own_card else None
    assert not isinstance(held, Refused)

    if first.kind in (Kind.DTENSOR, Kind.SHARDED_TENSOR):
        return _sharded(name, alike, held)
    if held is not None and (len(alike) == ranks.size or first.value is not None):
        return held
    if first.value is not None:
        return _from_value(first, first.value).in_role(first.role)
    if first.kind is Kind.PLAIN:
        return _on_some_ranks(first, tuple(alike), held)
    if is_template:
        return held or AbstractTensor(first.shape, dtypes.by_name(first.dtype)).in_role(first.role)
    return Refused("is on some ranks only, which it may be only as a torch tensor or a small NumPy array")


def _sharded(name: str, cards: Cards, held: LazyTensor | None) -> LazyTensor:
    first = next(iter(cards.values()))
    tensor = held
    if tensor is None:
        holders, sharding = layout_of(name, first.shape, first.sharding, facts_of(first, cards))
        replica = first.sharding.mesh.ranks[0] if first.sharding else 0
        shards = LiveShards(first.shape, _dtype(first), _device(first), holders, {}, sharding, replica)
        tensor = TorchDistributed(shards)
        tensor.role = first.role
    value = next((card.value for card in cards.values() if card.value is not None), None)
    if value is not None and isinstance(tensor, TorchDistributed):
        tensor.spills.parts[tensor.box] = partial(bytes, value)
    return tensor


def _on_some_ranks(card: Card, holding: tuple[int, ...], held: LazyTensor | None) -> TorchDistributed:
    """A plain tensor, as one shard that these ranks hold."""
    box = Box.whole(card.shape)
    holders = ((box, holding),) if box.size else ()
    live = None if held is None else held.live
    local = {box: resolved(live)} if live is not None and box.size else {}
    device = _device(card) if live is None else live.device
    tensor = TorchDistributed(LiveShards(card.shape, _dtype(card), device, holders, local), live)
    tensor.role = card.role
    tensor.is_unsharded = True
    return tensor


def _from_value(card: Card, value: bytes) -> LazyTensor:
    """This rank's own copy of a tensor that came with the keys."""
    dtype = dtypes.by_name(card.dtype)
    if card.kind is Kind.NOT_TORCH:
        tensor = NumpyTensor(np.frombuffer(bytearray(value), dtype).reshape(card.shape))
        tensor.live = tensor.array
        return tensor
    data = torch.frombuffer(bytearray(value), dtype=torch.uint8).to(_device(card))
    return TorchTensor(data.view(_dtype(card)).reshape(card.shape), dtype)


def _dtype(card: Card) -> torch.dtype:
    return getattr(torch, card.dtype)


def _device(card: Card) -> torch.device:
    """This rank's device of the type that a tensor is on, or the host if it has none."""
    if card.device_type in ("cpu", "meta"):
        return torch.device(card.device_type)
    module = torch.get_device_module(card.device_type)
    return torch.device(card.device_type, module.current_device()) if module.is_available() else HOST
