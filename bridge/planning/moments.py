"""Tells an optimizer's tensors by their own structure, wherever they lie and whether their names are nested or flat."""

from collections.abc import Collection, Mapping
from typing import Any

from bridge.core.box import Shape
from bridge.core.tensor import LazyTensor
from bridge.optimizers.algorithms import FIELDS, SLOT_KEYS

Steps = tuple[str, ...]

_ALSO_IN_MODELS = {"sum", "prev", "variance", "step_size"}
_ONLY_IN_OPTIMIZERS = (SLOT_KEYS - _ALSO_IN_MODELS) | {"opt_state", "inner_opt_state", "acc_grads", "param_groups"}
_BESIDE_A_COUNT = FIELDS | {"count", "ema"}


def moments_among(entries: Mapping[str, Any]) -> set[str]:
    """The dotted names of those `entries` that belong to a torch or an Optax optimizer."""
    tree = _Tree(entries)
    branches: set[Steps] = set()
    for node in tree.keys:
        branches.update((*node, key) for key in tree.optimizer_keys(node))
    return {".".join(steps) for steps in tree.shapes if _is_below_any(steps, branches)}


def _is_below_any(steps: Steps, branches: set[Steps]) -> bool:
    return any(steps[: depth + 1] in branches for depth in range(len(steps)))


class _Tree:
    """Dotted names as a tree: the keys of each branch, and the shape of each tensor."""

    def __init__(self, entries: Mapping[str, Any]) -> None:
        self.keys: dict[Steps, set[str]] = {}
        self.shapes: dict[Steps, Shape] = {}
        for name, leaf in entries.items():
            steps = tuple(name.split("."))
            for depth, key in enumerate(steps):
                self.keys.setdefault(steps[:depth], set()).add(key)
            if isinstance(leaf, LazyTensor):
                self.shapes[steps] = leaf.shape

    def optimizer_keys(self, node: Steps) -> Collection[str]:
        """The keys of `node` below which all is an optimizer's. A model may have a "mu" too, so that is not enough."""
        keys = self.keys[node]
        leaves = {key for key in keys if (*node, key) not in self.keys}
        scalars = {key for key in leaves if not self.shapes.get((*node, key))}
        if "param_groups" in keys:
            return keys & {"state", "param_groups"}
        has_slots = bool(leaves & _ONLY_IN_OPTIMIZERS) or leaves - {"step"} <= SLOT_KEYS
        if "step" in scalars and (has_slots or "state" in node[:-1]):
            return leaves
        if self._is_optax_state(node, scalars):
            return keys
        return keys & _ONLY_IN_OPTIMIZERS

    def _is_optax_state(self, node: Steps, scalars: set[str]) -> bool:
        keys = self.keys[node]
        if "count" in scalars and ("hyperparams" in keys or keys <= _BESIDE_A_COUNT):
            return True
        fields = keys - scalars
        is_known = keys <= FIELDS - {"v"}
        is_link_of_chain = bool(node) and node[-1].isdecimal()
        is_counted_link = is_link_of_chain and bool(scalars) and len(fields) > 1
        if not fields or not (is_known or is_counted_link):
            return False
        return all(self._mirrors_parameters(node, field) for field in fields)

    def _mirrors_parameters(self, node: Steps, field: str) -> bool:
        """Whether something outside `node` has the names and shapes that `field` has, as the parameters do."""
        own = (*node, field)
        if own in self.shapes:  # the parameters are one array
            at_the_top = [self.shapes.get((key,)) for key in self.keys[()]]
            return len(node) > 1 and self.shapes[own] in at_the_top
        below = self._shapes_below(own)
        for other, keys in self.keys.items():
            is_candidate = len(other) < len(own) and self.keys[own] <= keys and other[: len(node)] != node
            if is_candidate and self._has_shapes(other, below):
                return True
        return False

    def _has_shapes(self, node: Steps, shapes: Mapping[Steps, Shape]) -> bool:
        return all(self.shapes.get((*node, *steps)) == shape for steps, shape in shapes.items())

    def _shapes_below(self, node: Steps) -> dict[Steps, Shape]:
        if node in self.shapes:
            return {(): self.shapes[node]}
        shapes = {}
        for key in self.keys.get(node, ()):
            for steps, shape in self._shapes_below((*node, key)).items():
                shapes[(key, *steps)] = shape
        return shapes
