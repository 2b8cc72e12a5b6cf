"""`Transfer`: a conversion in memory that is planned once and made many times."""

from __future__ import annotations

import secrets
import threading
from collections.abc import Sequence
from dataclasses import replace
from enum import IntEnum
from typing import TYPE_CHECKING, Any, NamedTuple

from bridge.core.budget import parse_size
from bridge.core.errors import InvalidType, InvalidValue, Problems, warn
from bridge.core.gc_pause import paused_collector
from bridge.core.tree import flatten, is_instance
from bridge.interop.copies.inputs import Leaves
from bridge.interop.handover import Call, Handover
from bridge.interop.in_memory import Ends, hand_over
from bridge.interop.kept_entries import KeptEntries
from bridge.interop.like_outline import outline_of
from bridge.interop.like_values import LikeValues
from bridge.interop.out_tree import OutTree
from bridge.interop.outputs import outputs_of
from bridge.interop.planned_state import PlannedState
from bridge.interop.shared_keys import Checksums, check_agreement
from bridge.pipeline.participants import plain_leaves
from bridge.pipeline.plan import Options, summarised
from bridge.pipeline.source import Source as OpenSource
from bridge.pipeline.source import open_source
from bridge.planning.sections import Framework
from bridge.planning.selection import globs
from bridge.reports.results import Plan
from bridge.types import ByteSize, Direction, DTypeLike, Globs, LearningRate, Like, ProcessGroup, RulesLike, Tree

if TYPE_CHECKING:
    from bridge.interop.filling import Out


class _Need(IntEnum):
    """What has to be done, by all ranks together, before a call can run. Each includes those before it."""

    NOTHING = 0
    CONNECT = 1
    REOPEN = 2


class _Readiness(NamedTuple):
    """What each rank tells the others before a call sends or changes anything."""

    transfer: str
    has_out: bool
    need: int
    must_report: bool
    checksums: Checksums


class Transfer:
    """Moves live state between torch and JAX again and again, as an RL loop or an evaluation during training does.

    Making it does all the planning. A call then only checks the source's structure and copies its shards, and gives the
    same bits as `to_jax` or `to_torch` would. It holds none of the source's tensors between calls.

    With sharded state, making it and calling it are both collective: every rank of the tensors' meshes must do so.

    Args:
        source: A tree of torch, JAX or NumPy arrays, with the structure and the shardings that later sources have.
        like: A template for the destination's structure, dtypes and shardings: a pytree, an NNX module or a state
            dict. Its arrays may be abstract or meta, and say which framework the results belong to.
        rules: How names and layouts correspond: a `Rule` or another statement, a TOML file's path, or a list of those.
            With none, tensors keep their names and shapes.
        subtree: The dotted name of the one branch to take. Its prefix is dropped.
        include: Globs on dotted names. Only what they match is taken, and a branch covers all below it.
        exclude: Globs on the dotted names to leave out.
        dtype: The dtype to cast the model's floating-point tensors to. Optimizer moments, counters and scales are never
            cast.
        direction: Which way the rules run, "to_jax" or "to_torch". By default they run torch to JAX, unless the source
            is JAX's and `like` is not.
        lr: The learning rate that a torch optimizer goes on with, where an Optax state has moved on under a schedule: a
            number, one for each group, or a function of the step.
        max_memory: A bound on each process's buffers during a call, in bytes or as in "2GiB".
        group: A process group whose ranks hold the state together, as pipeline stages do. All of them must then make
            the calls.

    Attributes:
        plan: What becomes of every entry. It prints as a table.

    Raises:
        BridgeError: If the source is a checkpoint, or does not fit the rules or `like`. It lists all the problems at
            once.

    Examples:
        >>> import bridge, jax.numpy as jnp, torch
        >>> model = torch.nn.Linear(3, 2, bias=False)
        >>> params = {"kernel": jnp.zeros((3, 2))}
        >>> rule = bridge.Rule("weight", "kernel", "o i -> i o")
        >>> transfer = bridge.Transfer(params, like=model.state_dict(), rules=rule)
        >>> for _ in range(3):
        ...     params = {"kernel": params["kernel"] + 1}
        ...     _ = transfer(params, out=model.state_dict())
        >>> model.weight.tolist()
        [[3.0, 3.0, 3.0], [3.0, 3.0, 3.0]]
    """

    plan: Plan

    def __init__(
        self,
        source: Tree,
        *,
        like: Like,
        rules: RulesLike = (),
        subtree: str | None = None,
        include: Globs = (),
        exclude: Globs = (),
        dtype: DTypeLike | None = None,
        direction: Direction | None = None,
        lr: LearningRate | None = None,
        max_memory: ByteSize = "512MiB",
        group: ProcessGroup | None = None,
    ) -> None:
        parse_size(max_memory)
        if like is None:
            raise InvalidType("A Transfer needs like, which says what to make. For one call without, use to_jax.")
        options = Options(rules, direction, lr, subtree, globs(include), globs(exclude), dtype)
        ends = Ends.open(source, like, options, group, keeps_jax_ties=False)
        if ends.source.checkpoints:
            ends.source.release()
            raise InvalidType("A Transfer moves state that is in memory. Load a checkpoint with to_jax or to_torch.")
        template = ends.like
        assert template is not None
        self._side = _side_of_results(ends.source, template)
        self._ends = ends
        self._name = ends.ranks.run_on_root(lambda: secrets.token_hex(8))
        self._lock = threading.Lock()

        handover, self._setting = hand_over(ends, self._side, max_memory=max_memory)
        ends.ranks.run_checked(lambda: self._begin(handover, plain_leaves(source), template))
        handover.connect()

    def _begin(self, handover: Handover, leaves: Leaves, like: OpenSource) -> None:
        """Take the first plan on, and let go of every tensor that later ones do not need."""
        self._like_values = LikeValues({})
        if self._side == Framework.TORCH:
            handover.expect_out(frozenset())
            own = flatten(like.tree) if like.checkpoint else plain_leaves(like.given)
            self._like_values = LikeValues(own)
            if not like.checkpoint:
                handover.examine(own, Problems())  # for its ties, since `out` will have the same
        self._kept = KeptEntries(like.given, handover.planned)
        self._setting.destination.release(self._setting.targets)
        self._adopt(self._ends, handover, leaves, None)

    def _adopt(self, ends: Ends, handover: Handover, leaves: Leaves, out: Leaves | None) -> None:
        """Go by a new plan, which was made for these leaves of the source and of `out`."""
        assert ends.like is not None
        ends.inputs.note_copies()
        self._state = PlannedState(leaves, ends.inputs, handover.planned, ends.options.selection)
        ends.inputs.release()
        self._ends = replace(ends, like=outline_of(ends.like, handover.planned))
        if out is not None:
            self._like_values = self._like_values.of(out)
        self._handover = handover
        self._out_tree = OutTree(handover)
        self.plan = summarised(handover.planned, "memory")

    def __call__(self, source: Tree, *, out: Tree | None = None) -> Any:
        """Transfer the present values of `source`.

        The copies are complete when it returns, so either side may change or donate its tensors at once.

        Args:
            source: A state with the structure, shapes, dtypes and shardings that were planned for. It is never changed.
            out: A torch state with the structure of `like`, such as `model.state_dict()`. Its tensors are written in
                place, and its plain values replaced. What the rules keep from `like` stays as it is.

        Returns:
            `out`, if it is given. Otherwise new arrays, in the structure of `like`.

        Raises:
            BridgeError: On every rank, and before anything is changed, if the structure of `source` or `out` is not
                the planned one, if they share memory, or if the values are refused as `to_torch` would refuse them.
        """
        with self._lock, paused_collector():
            call = self._ready(source, out)
            values, notes = self._handover.run(call)
            if out is None:
                notes += self._kept.stale_notes()
            for note in notes:
                warn(note)
            if out is None:
                return self._setting.destination.tree(self._handover.planned, values)
            assert call.out is not None
            return self._out_tree.completed(out, values, call.out)

    def _ready(self, source: Tree, out: Tree | None) -> Call:
        """Check the call on every rank. Only what the plan could not foresee takes more than one collective."""
        ranks = self._ends.ranks
        calls: list[Call] = []

        def prepare() -> _Readiness:
            leaves = plain_leaves(source)
            need, call = self._prepare(leaves, self._leaves_of(out))
            if call:
                calls.append(call)
            must_report = call is None or not self._handover.only_copies_in_place(call.out)
            checksums = self._ends.shared.checksums(leaves)
            return _Readiness(self._name, out is not None, int(need), must_report, checksums)

        everyone = ranks.run_and_gather(prepare)
        _check_same_call(everyone)
        check_agreement([one.checksums for one in everyone], ranks)
        need = max(one.need for one in everyone)
        if need == _Need.NOTHING:
            calls[0].must_report = any(one.must_report for one in everyone)
            return calls[0]

        calls.clear()
        if need == _Need.REOPEN:
            self._reopen(source, out)
        examined = ranks.run_checked(lambda: self._examine(self._leaves_of(out)))
        self._handover.connect()
        return ranks.run_checked(lambda: self._call_for(plain_leaves(source), examined))

    def _prepare(self, leaves: Leaves, out: Leaves | None) -> tuple[_Need, Call | None]:
        """This rank's own part of `_ready`. There is a call if it needs nothing of the others."""
        self._state.check(leaves)
        if self._state.has_new_scalars(leaves):
            return _Need.REOPEN, None
        has_moved_on = not self._state.has_same_values(leaves) or (out is not None and self._like_values.differ_in(out))
        if has_moved_on:
            if self._ends.has_stages:  # the other stages know these values only as they were
                return _Need.REOPEN, None
            self._plan_again(leaves, out)
        examined = self._examine(out)
        if not self._handover.is_connected:
            return _Need.CONNECT, None
        return _Need.NOTHING, self._call_for(leaves, examined)

    def _call_for(self, leaves: Leaves, out: Out | None) -> Call:
        self._kept.refresh(self._ends.inputs)
        return self._handover.prepare(leaves, out)

    def _plan_again(self, leaves: Leaves, out: Leaves | None) -> None:
        """Work out anew what follows from values such as an optimizer's step. It is not collective."""
        ends = self._with_values_of(out, self._ends)
        ends.source.tree = self._state.with_values(ends.inputs.tree, leaves)
        ends.inputs.bind(leaves)
        try:
            handover = self._next_handover(ends)
            handover.take_over(self._handover)
            self._adopt(ends, handover, leaves, out)
        finally:
            ends.inputs.release()

    def _reopen(self, source: Tree, out: Tree | None) -> None:
        """Open the states again, which unites those of stages, and plan for that. Collective."""
        ends = self._ends.with_source(source)
        leaves_of_out = self._leaves_of(out)
        if out is not None and ends.like and ends.like.own is not None:
            ends.like = open_source(out, ends.ranks, "like")
        else:
            ends = self._with_values_of(leaves_of_out, ends)
        handover = ends.ranks.run_checked(lambda: self._next_handover(ends))
        handover.modelled = self._handover.modelled
        if self._side == Framework.TORCH:
            handover.expect_out(frozenset())
        self._adopt(ends, handover, plain_leaves(source), leaves_of_out)

    def _with_values_of(self, out: Leaves | None, ends: Ends) -> Ends:
        """`ends`, with the plain values of `out` in its `like`."""
        assert ends.like is not None
        return ends if out is None else replace(ends, like=self._like_values.updated(ends.like, out))

    def _next_handover(self, ends: Ends) -> Handover:
        destination = self._setting.destination
        planned = ends.plan(self._side)
        outputs = outputs_of(planned, destination.dtypes, destination.framework)
        problems = Problems()
        for output in outputs:
            if output.path not in self._setting.targets:
                problems.add(output.name, "the source's values call for it now, and did not at first.")
        problems.raise_any("This needs a new Transfer. Nothing was transferred.")
        for note in planned.notes:
            if note not in self.plan.notes:
                warn(note)
        return Handover(planned, outputs, ends.inputs, self._setting)

    def _leaves_of(self, out: Tree | None) -> Leaves | None:
        if out is None:
            return None
        if self._side != Framework.TORCH:
            raise InvalidType(
                "out is for torch tensors, and this Transfer makes JAX arrays, which cannot be changed. Use what it "
                "returns, as in nnx.update(model, nnx.state(result))."
            )
        if is_instance(out, "torch.nn", "Module"):
            raise InvalidType(f"out is a {type(out).__name__}. Pass its state_dict().")
        return flatten(out)

    def _examine(self, out: Leaves | None) -> Out | None:
        return None if out is None else self._out_tree.examine(out)


def _side_of_results(source: OpenSource, like: OpenSource) -> Framework:
    """That of `like`'s arrays. If those are neither framework's, it is JAX, unless the source is."""
    if like.side:
        return Framework(like.side)
    return Framework.TORCH if source.side == Framework.JAX else Framework.JAX


def _check_same_call(everyone: Sequence[_Readiness]) -> None:
    if len({one.transfer for one in everyone}) > 1:
        raise InvalidValue(
            "The ranks are calling different Transfers. Call them in the same order on all. Nothing was transferred."
        )
    if len({one.has_out for one in everyone}) > 1:
        raise InvalidValue("Some ranks have given out, and others have not. Nothing was transferred.")
