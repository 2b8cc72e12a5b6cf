"""Whole tensors from sharded ones."""

from __future__ import annotations

import copy
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from bridge.core.box import Box
from bridge.core.errors import InvalidValue, warn
from bridge.core.gc_pause import paused_collector
from bridge.core.ranks import Ranks, Reach
from bridge.core.text import listed
from bridge.core.tree import PLAIN, KeyPath, children, flatten, is_instance, labels, unknown_leaf, walk
from bridge.pytorch.exchange import Delivery
from bridge.pytorch.gather_kinds import fetch_kinds
from bridge.pytorch.gather_scattered import fetch_scattered
from bridge.pytorch.gather_shared import shared_by_stages, warn_of_differences
from bridge.pytorch.gather_union import filled, united_state
from bridge.pytorch.kinds import Census, Form, Kind, take_census
from bridge.pytorch.process_groups import GroupRanks, members_holding, own_rank, ranks_among, ranks_holding
from bridge.pytorch.shards import SHARDED, LiveShards, collect_shards, local_tensors
from bridge.pytorch.tensors import HOST
from bridge.types import ProcessGroup, Tree


@paused_collector()
def gather(
    state: Tree, *, cpu_offload: bool = False, ranks_only: Iterable[int] = (), group: ProcessGroup | None = None
) -> Any:
    """Make every DTensor and ShardedTensor in `state` whole, and with `group`, join the states of pipeline stages.

    This is collective: every rank that holds a shard must call it, even if it is to get nothing, and so must every
    rank of `group`. Under HSDP, each replica's ranks gather among themselves. A state with no sharded tensor needs no
    process group.

    With `group`, the ranks may have different keys. A receiver gets the entries of all, in the order of the stages,
    with their `param_groups` merged. So it does with no group, if some sharded tensors are on some of the ranks only.
    If only plain tensors are, it gets its own keys, and a warning. Of a tensor that several stages have, a receiver
    gets its own stage's, and every rank is warned if those differ. Ranks with the very same keys are not compared.

    Gathered tensors are new, each with its own storage, and Partial ones are reduced. A plain entry that the receiver
    has stays its own: it is the same object, unless `cpu_offload` moves it. Tied tensors stay tied, and `state` is not
    changed.

    Args:
        state: A state dict, or any nesting of dicts, lists and tuples with tensors and plain values in it.
        cpu_offload: Put every tensor of the result on the CPU, in memory that is not pinned. The data passes through
            the GPU in rounds of 256 MiB.
        ranks_only: The ranks that get the result. Nothing is sent to the others. By default, all get it.
        group: A process group whose ranks take part, beside those of the tensors' own meshes. `ranks_only` counts in
            it. Pass `torch.distributed.group.WORLD` to get a whole pipeline.

    Returns:
        A tree of the same structure, with whole, plain tensors. A rank that is not in `ranks_only` gets `{}`, or None
        if `state` is not a mapping.

    Raises:
        BridgeError: On every rank, if the ranks disagree on a sharded tensor or a rank of its mesh lacks it, if a
            receiver lacks an entry that differs between the ranks that have it, if a tensor that has to move is on the
            meta device, or if a leaf is of an unknown type. Also if `ranks_only` is given with no process group.

    Examples:
        In a distributed job, `gather(state, cpu_offload=True, ranks_only=(0,))` gives rank 0 a state for `torch.save`.
        The same code runs in one process, where there is nothing to gather:

        >>> import torch
        >>> import bridge
        >>> state = bridge.get_state(torch.nn.Linear(3, 2))
        >>> whole = bridge.gather(state, cpu_offload=True)
        >>> whole["model"]["weight"].shape
        torch.Size([2, 3])
    """
    leaves = flatten(state)
    names = labels(leaves)
    entries = {names[path]: leaf for path, leaf in leaves.items()}
    ranks = _participants(leaves.values(), group)

    def interest() -> _Interest:
        _check_types(leaves)
        return _Interest(_is_receiver(tuple(ranks_only), group), group is not None)

    census = take_census(leaves, names, ranks, interest)
    work = _work(census, ranks)
    examples = {kind.names[0]: entries[kind.names[0]] for kind in work.common}
    shards = collect_shards(examples, ranks, partial(_check_values, entries, work, cpu_offload))
    deliveries = [_delivery(kind, shards[kind.names[0]], work.receivers, cpu_offload) for kind in work.common]
    wholes = fetch_kinds(work.common, deliveries, entries, census.maybe_tied, ranks)
    if work.scattered:
        wholes |= fetch_scattered(work.scattered, entries, work.receivers, ranks, cpu_offload)
    union = united_state(state, names, work.receivers, ranks, work.has_stages) if work.unites else None
    warn_of_differences(work.shared, entries, shards, ranks)

    if own_rank() not in work.receivers:
        return {} if isinstance(state, Mapping) else None
    results = _results(entries, wholes, cpu_offload)
    if union is not None:
        return filled(union, results)
    _warn_of_missing(census.kinds)
    return walk(lambda path, _: results[names[path]], state)


def _participants(leaves: Collection[object], group: ProcessGroup | None) -> Ranks:
    """The ranks that hold one copy of the leaves, widened by the groups that any of them has given. Collective."""
    reached: set[int] = set()
    if group is not None and dist.get_rank(group) >= 0:
        given = GroupRanks(group)
        reached = set(given.members).union(*given.all_gather(members_holding(leaves, Reach.SHARDS)))
        if len(reached) == given.size:
            return given
    # A mesh may lie across several groups, such as the pipelines of its ranks. Then all those take part.
    holding = ranks_holding(leaves, reach=Reach.SHARDS)
    members = set(holding.members).union(*holding.all_gather(reached))
    return holding if len(members) == holding.size else ranks_among(members)


class _Interest(NamedTuple):
    """What a rank tells the others of its arguments."""

    is_receiver: bool
    has_group: bool


def _is_receiver(ranks_only: tuple[int, ...], group: ProcessGroup | None) -> bool:
    if not ranks_only:
        return True
    if not dist.is_initialized():
        raise InvalidValue("ranks_only needs a process group. Call init_process_group, or leave ranks_only out.")
    size = dist.get_world_size(group)
    unknown = [rank for rank in ranks_only if not 0 <= rank < size]
    if unknown:
        warn(f"ranks_only has {unknown}, which no rank of the group is.")
    return dist.get_rank(group) in ranks_only


def _check_types(leaves: Mapping[KeyPath, object]) -> None:
    for path, leaf in leaves.items():
        if not isinstance(leaf, torch.Tensor) and not _passes_through(leaf):
            raise unknown_leaf(path, leaf)


def _passes_through(leaf: object) -> bool:
    """Whether a leaf is known to hide no sharded tensor."""
    return isinstance(leaf, (*PLAIN, torch.Size)) or children(leaf) == [] or is_instance(leaf, "jax", "Array")


class _Work(NamedTuple):
    """What a call has to do, which is the same on every rank.

    Attributes:
        receivers: The ranks that get the result.
        common: The tensors that every rank has sharded.
        scattered: The other tensors that have to be sent.
        shared: The tensors that several stages have, and of which each receiver keeps its own stage's.
        unites: Whether a receiver gets keys that it does not have.
        has_stages: Whether those are of tensors or of an optimizer's parameters, and not only of plain values.
    """

    receivers: list[int]
    common: list[Kind]
    scattered: list[Kind]
    shared: list[Kind]
    unites: bool
    has_stages: bool


def _work(census: Census[_Interest], ranks: Ranks) -> _Work:
    receivers = [rank for rank, interest in census.answers.items() if interest.is_receiver]
    common = [kind for kind in census.kinds if kind.sharded_on == ranks.size]
    scattered = [kind for kind in census.kinds if 0 < kind.sharded_on < ranks.size]
    lacked = [kind for kind in census.kinds if any(map(kind.is_lacked_by, receivers))]
    lacked_tensors = [kind for kind in lacked if kind.is_plain_tensor]
    has_stages = any(set(kind.forms.values()) - {Form.VALUE, Form.NONE} for kind in lacked)

    if scattered or any(interest.has_group for interest in census.answers.values()):
        sent = scattered + lacked_tensors
        sent_names = {kind.names[0] for kind in sent}
        shared = [kind for kind in shared_by_stages(census.kinds) if kind.names[0] not in sent_names]
        return _Work(receivers, common, sent, shared, bool(lacked), has_stages)
    # Plain entries may be each rank's own, such as the state of its generator, so they are not added unasked.
    return _Work(receivers, common, scattered=[], shared=[], unites=False, has_stages=False)


def _warn_of_missing(kinds: Sequence[Kind]) -> None:
    names = [name for kind in kinds if kind.is_plain_tensor and kind.is_lacked_by(own_rank()) for name in kind.names]
    if names:
        warn(
            f"Other ranks have plain tensors that this rank's result lacks: {listed(names, 1)}. To get the entries of "
            "all ranks, pass group=."
        )


def _check_values(entries: Mapping[str, Any], work: _Work, cpu_offload: bool) -> None:
    """Raise if a tensor that has to move has no values."""
    moving = [kind.names[0] for kind in work.common]
    moving += [name for kind in work.scattered for name in kind.names if name in entries]
    if cpu_offload:
        moving += [name for name, leaf in entries.items() if not isinstance(leaf, SHARDED)]
    for name in moving:
        leaf = entries[name]
        if isinstance(leaf, torch.Tensor) and any(local.is_meta for local in local_tensors(leaf)):
            raise InvalidValue(f"{name} is on the meta device, so it has no values to gather.")


def _delivery(kind: Kind, shards: LiveShards, receivers: Sequence[int], cpu_offload: bool) -> Delivery:
    """Send a kind to the receivers in its mesh, and to those that no other slice of the mesh gives it to."""
    in_mesh: Collection[int] = shards.sharding.mesh.coordinates() if shards.sharding else receivers
    if len(kind.forms) == 1 and receivers and receivers[0] not in in_mesh:
        raise InvalidValue(
            f"{kind.names[0]} is on a mesh without rank {receivers[0]}. Leave this rank out with ranks_only, or pass "
            "a group that has the mesh's ranks too."
        )
    box = Box.whole(shards.shape)
    wanted = tuple((peer, box) for peer in receivers if peer in in_mesh or kind.forms[peer] is Form.OUTSIDE)
    return Delivery(shards, wanted, HOST if cpu_offload else shards.device)


def _results(entries: Mapping[str, Any], wholes: Mapping[str, torch.Tensor], cpu_offload: bool) -> dict[str, Any]:
    """What a receiver gets under each name."""
    results: dict[str, Any] = dict(wholes)
    moved: dict[int, torch.Tensor] = {}  # by the id of the original, so that ties last
    for name, leaf in entries.items():
        if name in wholes:
            continue
        if cpu_offload and isinstance(leaf, torch.Tensor):
            if id(leaf) not in moved:
                moved[id(leaf)] = leaf.cpu()
            results[name] = moved[id(leaf)]
        else:
            results[name] = copy.copy(leaf) if children(leaf) == [] else leaf
    return results
