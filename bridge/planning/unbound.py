"""A plan that holds none of its source's data, and is bound afterwards to any state of the same structure."""

import copy
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from bridge.core.box import Box
from bridge.core.errors import Problems
from bridge.core.tensor import LazyTensor
from bridge.core.tree import KeyPath, dotted, flatten, is_empty, walk
from bridge.planning.planner import make_plan
from bridge.planning.request import Request
from bridge.planning.result import Planned

_IN_MEMORY = object()  # what a placeholder has in place of a live tensor
_COMPARED_BY_REPR = (bool, int, float, complex, str, bytes)


class UnboundPlan:
    """A plan over placeholders for the tensors of `tree`, of which it keeps none alive.

    Planning also looks at values: plain ones, and scalars such as step counts. The plan notes them all, and `bind`
    plans again if any differs. So what `bind` gives is always what a fresh plan would give, and it is quick where
    only the tensors' contents have changed.

    The plan does keep `request`, and so `like`, whose shardings and kept values are part of the result. An abstract
    `like` holds no data. A `like` that has values is taken to keep them.

    Attributes:
        planned: The plan over the placeholders. Its rows and notes describe the state that it was made from.

    Raises:
        BridgeError: With every problem at once, as from `make_plan`.
    """

    def __init__(self, tree: Any, request: Request) -> None:
        self._request = request
        recorder = _Recorder()
        abstract = walk(recorder.stand_in, tree)
        self._leaves = flatten(abstract)
        try:
            self.planned = make_plan(abstract, request, probe=False)
        finally:
            recorder.release()
        self._reads = recorder.reads

    def bind(self, tree: Any) -> Planned:
        """The plan for `tree`, over its own lazy tensors. This reads the scalars that planning read, and no more.

        It is not collective. Casts that must be exact are checked as the result is read.

        Raises:
            BridgeError: If `tree` differs from the planned state in its entries, shapes, dtypes, roles or ties.
        """
        leaves = flatten(tree)
        self._check_structure(leaves)
        if not self._has_same_values(leaves):
            return make_plan(tree, self._request, probe=False)
        binder = _Binder(leaves)
        planned = self.planned
        origin = planned.origin
        if origin is not None:
            origin = replace(origin, tree=walk(binder.leaf, origin.tree))
        return replace(planned, tree=walk(binder.leaf, planned.tree), origin=origin, notes=list(planned.notes))

    def _check_structure(self, leaves: Mapping[KeyPath, Any]) -> None:
        problems = Problems()
        for path in self._leaves:
            if path not in leaves:
                problems.add(dotted(path), "the plan has it, and this state does not.")
        placeholders: dict[LazyTensor, Placeholder] = {}  # the one that each tensor has been matched with
        for path, leaf in leaves.items():
            if path not in self._leaves:
                problems.add(dotted(path), "this state has it, and the plan does not.")
                continue
            planned = self._leaves[path]
            if _structure_of(leaf) != _structure_of(planned):
                problems.add(dotted(path), f"it is {_describe(leaf)}, and the plan is for {_describe(planned)}.")
            elif isinstance(planned, Placeholder):
                keeps_its_tie = leaves.get(planned.path, leaf) is leaf
                has_new_tie = placeholders.setdefault(leaf, planned) is not planned
                if has_new_tie or not keeps_its_tie:
                    problems.add(dotted(path), "it is not tied to the same entries as in the plan.")
        problems.raise_any("The state's structure has changed, so it needs a new plan.")

    def _has_same_values(self, leaves: Mapping[KeyPath, Any]) -> bool:
        """Whether `leaves` agree with all that planning could see of the values."""
        for path, planned in self._leaves.items():
            if not isinstance(planned, LazyTensor) and not _is_same_value(planned, leaves[path]):
                return False
        return all(leaves[read.path].load(read.box).tobytes() == data for read, data in self._reads.items())


class _Read(NamedTuple):
    """A part of a tensor that planning has read."""

    path: KeyPath
    box: Box


class _Recorder:
    """Gives out the placeholders, and serves and notes their reads until the plan is made."""

    def __init__(self) -> None:
        self.reads: dict[_Read, bytes] = {}
        self._tensors: dict[KeyPath, LazyTensor] = {}
        self._placeholders: dict[LazyTensor, Placeholder] = {}

    def stand_in(self, path: KeyPath, leaf: Any) -> Any:
        """What the planner sees in place of `leaf`. Tied tensors share a placeholder."""
        if not isinstance(leaf, LazyTensor):
            return copy.copy(leaf) if is_empty(leaf) else leaf
        if leaf not in self._placeholders:
            self._tensors[path] = leaf
            self._placeholders[leaf] = Placeholder(path, leaf, self)
        return self._placeholders[leaf]

    def read(self, path: KeyPath, box: Box, out: np.ndarray) -> None:
        """Read from the tensor at `path`, and note what was there."""
        if path not in self._tensors:
            raise RuntimeError(f"{dotted(path)} is a placeholder. Bind the plan to a state before reading it.")
        self._tensors[path].read(box, out)
        self.reads[_Read(path, box)] = out.tobytes()

    def release(self) -> None:
        """Let go of the tensors."""
        self._tensors.clear()
        self._placeholders.clear()


class Placeholder(LazyTensor):
    """Stands for whichever tensor a state has at `path`. Of tied entries, that is the first."""

    def __init__(self, path: KeyPath, tensor: LazyTensor, recorder: _Recorder) -> None:
        super().__init__(tensor.shape, tensor.dtype)
        self.path = path
        self.role = tensor.role
        self.abstract = tensor.abstract
        self.sharding = tensor.sharding
        self.live = None if tensor.live is None else _IN_MEMORY
        self._recorder = recorder

    def read(self, box: Box, out: np.ndarray) -> None:
        """Read the tensor that was planned from. That works only during planning."""
        self._recorder.read(self.path, box, out)


class _Binder:
    """Rebuilds planned tensors over one state's. Each is rebuilt once, so that what was shared stays shared."""

    def __init__(self, leaves: Mapping[KeyPath, Any]) -> None:
        self._leaves = leaves
        self._bound: dict[LazyTensor, LazyTensor] = {}

    def leaf(self, _: KeyPath, leaf: Any) -> Any:
        """A leaf of the planned tree, bound."""
        if isinstance(leaf, LazyTensor):
            return self._tensor(leaf)
        return copy.copy(leaf) if is_empty(leaf) else leaf

    def _tensor(self, tensor: LazyTensor) -> LazyTensor:
        if tensor not in self._bound:
            self._bound[tensor] = self._rebuild(tensor)
        return self._bound[tensor]

    def _rebuild(self, tensor: LazyTensor) -> LazyTensor:
        if isinstance(tensor, Placeholder):
            return self._leaves[tensor.path].in_role(tensor.role)
        inputs = [self._tensor(source) for source in tensor.inputs]
        if inputs == list(tensor.inputs):  # a constant, or a value kept from `like`
            return tensor
        return tensor.with_inputs(inputs)


def _structure_of(leaf: Any) -> tuple[Any, ...] | None:
    """What must not change about a leaf. Any plain value may take the place of another."""
    if isinstance(leaf, LazyTensor):
        return leaf.shape, leaf.dtype, leaf.role, leaf.abstract
    return None


def _describe(leaf: Any) -> str:
    if not isinstance(leaf, LazyTensor):
        return "no tensor"
    role = leaf.role.encode()
    return f"{leaf!r} (abstract {role})" if leaf.abstract else f"{leaf!r} ({role})"


def _is_same_value(planned: Any, given: Any) -> bool:
    """Whether two plain values are surely alike. Their reprs tell 0.0 from -0.0, and find NaN equal to itself."""
    if planned is given:
        return True
    if type(planned) is not type(given):
        return False
    if isinstance(planned, np.generic):
        return planned.dtype == given.dtype and planned.tobytes() == given.tobytes()
    if isinstance(planned, _COMPARED_BY_REPR):
        return repr(planned) == repr(given)
    return is_empty(planned) and is_empty(given)
