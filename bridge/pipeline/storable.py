"""Turns a planned tree into what a file can hold, or names every entry that it cannot."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from bridge.core import dtypes, limits
from bridge.core.errors import Problems
from bridge.core.remedies import excluding
from bridge.core.tensor import LazyTensor, roots
from bridge.core.tree import KeyPath, children, dotted, flatten, is_namedtuple, rebuild, walk
from bridge.core.values import Opaque, Refused
from bridge.formats import registry
from bridge.formats.pickles.objects import recipe
from bridge.planning.provenance import Provenance
from bridge.planning.result import Planned

Remedy = Callable[[KeyPath], str]  # the sentence that says how to leave an entry out

_PLAIN_KEYS = (str, float, bytes, tuple, type(None))


def storable_plan(planned: Planned, format: str, abstract: bool = False) -> tuple[Any, Provenance | None]:
    """A plan's tree and origin as a file holds them. With `abstract`, tensors need no values."""
    tree = storable(planned.tree, format, planned.remedy, abstract)
    if planned.origin is None:
        return tree, None
    return tree, replace(planned.origin, tree=storable(planned.origin.tree, None))


def check_unopened_fit(planned: Planned) -> None:
    """Refuse unopened objects whose tensors are too large. bridge.json holds those itself, so they do not stream."""
    trees = [(planned.tree, planned.remedy)]
    if planned.origin:
        trees.append((planned.origin.tree, _exclude))
    for tree, remedy in trees:
        sizes = {path: leaf.tensor_bytes for path, leaf in flatten(tree).items() if isinstance(leaf, Opaque)}
        problems = Problems()
        for path in _too_many(sizes):
            problems.add(
                dotted(path),
                f"it is an unopened object whose tensors are too large for bridge.json. {remedy(path)} On the way "
                "back, a whole like has its own.",
            )
        problems.raise_any()


def _too_many(sizes: Mapping[KeyPath, int]) -> Iterator[KeyPath]:
    """The largest entries, until the rest fit in bridge.json."""
    total = sum(sizes.values())
    for path in sorted(sizes, key=sizes.__getitem__, reverse=True):
        if total > limits.INLINE_BYTES:
            yield path
        total -= sizes[path]


def _exclude(path: KeyPath) -> str:
    return f"Leave it out with {excluding(dotted(path))}."


def storable(tree: Any, format: str | None, remedy: Remedy = _exclude, abstract: bool = False) -> Any:
    """`tree` with only what a file can hold, or an error that names all else. With no format, it is for bridge.json."""
    flatten(tree)  # checks the depth before `_without_namedtuples` recurses
    checker = _Checker(format, remedy, abstract)
    keeps_empty_states = format is not None and registry.named(format).keeps_empty_states
    result = walk(checker.leaf, _without_namedtuples(tree, keeps_empty_states))
    checker.finish()
    return result


class _Checker:
    """Collects the problems of one tree's leaves."""

    def __init__(self, format: str | None, remedy: Remedy, allows_abstract: bool) -> None:
        self._format = None if format is None else registry.named(format)
        self._remedy = remedy
        self._allows_abstract = allows_abstract
        self._problems = Problems()
        self._inline_bytes: dict[KeyPath, int] = {}  # of each tensor that goes in bridge.json

    def leaf(self, path: KeyPath, leaf: Any) -> Any:
        """The leaf as it is stored."""
        if not all(map(_is_plain_key, path)):
            self._refuse(path, "its key is no plain value.")
        if isinstance(leaf, LazyTensor):
            self._check_tensor(path, leaf)
            return leaf
        value = _as_value(leaf)
        if isinstance(value, Refused):
            self._refuse(path, f"it {value.reason}.")
        return value

    def finish(self) -> None:
        """Raise for every problem. Of the tensors for bridge.json, the largest are refused until the rest fit."""
        for path in _too_many(self._inline_bytes):
            self._refuse(path, "like has no place for it, and it is too large for bridge.json.")
        self._problems.raise_any()

    def _check_tensor(self, path: KeyPath, tensor: LazyTensor) -> None:
        dtype = dtypes.name_of(tensor.dtype)
        if self._format is None:
            self._inline_bytes[path] = 0 if tensor.abstract else tensor.nbytes
        elif not self._allows_abstract and any(root.abstract for root in roots(tensor)):
            self._refuse(path, "it is abstract or on the meta device, so it has no values.")
        elif dtype not in self._format.dtypes:
            self._refuse(path, f"{self._format.name} has no {dtype}. Choose another format. Or:")

    def _refuse(self, path: KeyPath, fault: str) -> None:
        self._problems.add(dotted(path), f"{fault} {self._remedy(path)}")


def _without_namedtuples(node: Any, keeps_empty: bool) -> Any:
    """A namedtuple's class cannot be stored, so it becomes a dict. An empty one may become None, as in Orbax."""
    pairs = children(node)
    if pairs is None:
        return node
    pairs = [(key, _without_namedtuples(child, keeps_empty)) for key, child in pairs]
    if is_namedtuple(node):
        return dict(pairs) if pairs or keeps_empty else None
    return rebuild(node, pairs) if pairs else node


def _is_plain_key(key: Any) -> bool:
    return type(key) in _PLAIN_KEYS or isinstance(key, int)


def _as_value(leaf: Any) -> Any:
    """A NumPy number or an empty container as it is, and any other object as the recipe that rebuilds it."""
    is_number = isinstance(leaf, np.generic) and dtypes.name_of(leaf.dtype) in dtypes.IN_JAX
    if is_number or children(leaf) is not None:
        return leaf
    return recipe(leaf)
