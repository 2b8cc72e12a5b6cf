"""The one traversal of nested state, and the names of its entries."""

from __future__ import annotations

import sys
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache
from io import BytesIO
from typing import Any

from bridge.core import limits
from bridge.core.errors import BridgeError, InvalidValue
from bridge.types import Tree

KeyPath = tuple[Any, ...]  # the keys that lead from the root of a tree to one of its nodes
DROP: Any = object()  # what the function of a `walk` returns to leave a leaf out
PLAIN = (bool, int, float, str, bytes, BytesIO, type(None))

_ARRAY_TYPES = [("torch", "Tensor"), ("torch", "Size"), ("jax", "Array"), ("numpy", "ndarray"), ("numpy", "generic")]


class Index(int):
    """A position in a list or tuple, as opposed to an int key of a dict."""

    __slots__ = ()


def is_namedtuple(node: Any) -> bool:
    """Whether `node` is a namedtuple, as Optax's states are."""
    return isinstance(node, tuple) and hasattr(node, "_fields")


@lru_cache(maxsize=1024)
def _may_have_children(kind: type) -> bool:
    """It is asked for every leaf, and the abstract class is slow to answer."""
    return issubclass(kind, Mapping | list | tuple)


def children(node: Any) -> list[tuple[Any, Any]] | None:
    """The keys and children of a container, or None for a leaf. Tuple subclasses such as `torch.Size` are leaves."""
    kind: type = type(node)
    if not _may_have_children(kind):
        return None
    if isinstance(node, Mapping):
        return list(node.items())
    if is_namedtuple(node):
        return list(zip(node._fields, node, strict=True))
    if isinstance(node, list) or type(node) is tuple:
        return [(Index(position), child) for position, child in enumerate(node)]
    return None


def rebuild(node: Any, pairs: list[tuple[Any, Any]]) -> Any:
    """A container of the same kind as `node`, with these keys and children, but for those that are DROP."""
    if isinstance(node, Mapping):
        return _rebuild_mapping(node, pairs)

    has_fields = is_namedtuple(node)
    while not has_fields and pairs[-1][1] is DROP:
        pairs.pop()
    items = [None if child is DROP else child for _, child in pairs]  # a hole keeps later positions
    if has_fields:
        return node._make(items)
    return tuple(items) if isinstance(node, tuple) else items


def _rebuild_mapping(node: Mapping, pairs: list[tuple[Any, Any]]) -> dict:
    kept = {key: child for key, child in pairs if child is not DROP}
    if isinstance(node, OrderedDict):
        ordered = OrderedDict(kept)
        if hasattr(node, "_metadata"):  # the module versions that load_state_dict consults
            vars(ordered)["_metadata"] = node._metadata
        return ordered
    if isinstance(node, defaultdict):
        return defaultdict(node.default_factory, kept)
    if isinstance(node, Counter):
        return Counter(kept)
    return kept


def walk(fn: Callable[[KeyPath, Any], Any], tree: Any) -> Any:
    """Rebuild `tree` with `fn(path, leaf)` for each leaf. Empty containers count as leaves.

    A leaf for which `fn` returns DROP is left out, and so is a container that loses all its leaves.
    """
    seen = 0

    def visit(path: KeyPath, node: Any) -> Any:
        nonlocal seen
        pairs = children(node)
        if not pairs:
            return fn(path, node)
        seen += len(pairs)
        _check_limits(path, seen)
        pairs = [(key, visit((*path, key), child)) for key, child in pairs]
        if all(child is DROP for _, child in pairs):
            return DROP
        return rebuild(node, pairs)

    result = visit((), tree)
    return {} if result is DROP else result


def flatten(tree: Any) -> dict[KeyPath, Any]:
    """Every leaf by its path, in order."""
    entries: dict[KeyPath, Any] = {}
    pending: list[tuple[KeyPath, Any]] = [((), tree)]
    seen = 0
    while pending:
        path, node = pending.pop()
        pairs = children(node)
        if pairs:
            seen += len(pairs)
            _check_limits(path, seen)
            pending += [((*path, key), child) for key, child in reversed(pairs)]
        else:
            entries[path] = node
    return entries


def _check_limits(path: KeyPath, seen: int) -> None:
    """Raise if the container at `path` is too deep, or the nodes seen so far are too many."""
    if len(path) >= limits.DEPTH:
        raise BridgeError(f"{dotted(path[:5])}... is nested over {limits.DEPTH} deep, or contains itself.")
    if seen > limits.ENTRIES:
        raise BridgeError(f"The state has more than {limits.ENTRIES:,} entries, which is the limit.")


class _Branch(dict):
    """A container that `nest` is filling, as opposed to a leaf that is a dict."""


def nest(entries: Mapping[KeyPath, Any]) -> Any:
    """The inverse of `flatten`, in plain dicts and lists. Gaps in a list hold None."""
    if () in entries:
        return entries[()]
    root = _Branch()
    for path, leaf in entries.items():
        if len(path) > limits.DEPTH:
            raise BridgeError(f"{dotted(path[:5])}... is nested over {limits.DEPTH} deep, which is the limit.")
        node: Any = root
        for key in path[:-1]:
            node = node.setdefault(key, _Branch())
            if not isinstance(node, _Branch):
                break
        if not isinstance(node, _Branch) or path[-1] in node:
            raise BridgeError(f"{slashed(path)} is both an entry and the parent of another. Rename one of them.")
        node[path[-1]] = leaf
    return _as_containers(root, ())


def _as_containers(node: Any, path: KeyPath) -> Any:
    """`node`, which is at `path`, with each branch made a dict, or a list if all its keys are positions."""
    if not isinstance(node, _Branch):
        return node
    if not node or not all(isinstance(key, Index) for key in node):
        return {_as_dict_key(key): _as_containers(child, (*path, key)) for key, child in node.items()}
    for position in node:
        if not 0 <= position < limits.ENTRIES:
            raise BridgeError(f"{dotted((*path, position))}: a list's positions go from 0 to {limits.ENTRIES:,}.")
    return [_as_containers(node.get(position), (*path, position)) for position in range(max(node) + 1)]


def _as_dict_key(key: Any) -> Any:
    """Beside names, a position is a plain int."""
    return int(key) if isinstance(key, Index) else key


def branch(tree: Any, path: KeyPath) -> Any:
    """The node of `tree` at `path`."""
    for key in path:
        tree = getattr(tree, key) if is_namedtuple(tree) else tree[key]
    return tree


def is_empty(leaf: Any) -> bool:
    """Whether a leaf holds nothing: None or an empty container."""
    return leaf is None or children(leaf) == []


def dotted(path: KeyPath) -> str:
    """A path as torch spells its keys: "layers.0.weight"."""
    return ".".join(map(str, path))


def slashed(path: KeyPath) -> str:
    """A path as JAX's libraries spell it: "layers/0/kernel"."""
    return "/".join(map(str, path))


def labels(paths: Iterable[KeyPath]) -> dict[KeyPath, str]:
    """A name for each path that no other has: the dotted one, unless two of those are alike."""
    names = {path: dotted(path) for path in paths}
    uses = Counter(names.values())
    return {path: name if uses[name] == 1 else repr(path) for path, name in names.items()}


def is_instance(value: Any, module: str, name: str) -> bool:
    """isinstance, without importing `module`: if it was never imported, nothing is an instance."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def is_array(leaf: Any) -> bool:
    """Whether a leaf is an array, a scalar or a shape of torch, JAX or NumPy."""
    return any(is_instance(leaf, module, name) for module, name in _ARRAY_TYPES)


def map_state(fn: Callable[[Any], Any], state: Tree) -> Any:
    """Apply a function to every leaf of a state, and return the results in the same containers.

    Dicts, lists and tuples are entered. Namedtuples, `OrderedDict` (with a state dict's module versions),
    `defaultdict` and `Counter` keep their types, and other mappings become dicts. The leaves are Tensor, DTensor,
    ShardedTensor, `torch.Size`, `jax.Array`, NumPy arrays and scalars, and plain values: numbers, strings, bytes,
    `BytesIO` and None. The call copies no tensor, and is not collective unless `fn` is.

    Args:
        fn: Called once for each leaf, in order. A tensor that is under two keys is passed twice.
        state: A state dict or a pytree of those containers. It is not changed.

    Returns:
        New containers, with what `fn` returned in the place of each leaf.

    Raises:
        BridgeError: If a leaf is of any other type, since it could hide a tensor. The message names its path, and the
            error is a ValueError too. Also if `state` contains itself.

    Examples:
        >>> import torch, bridge
        >>> state = {"model": {"weight": torch.ones(2)}, "betas": (0.9, 0.999)}
        >>> bridge.map_state(lambda leaf: leaf.half() if torch.is_tensor(leaf) else leaf, state)
        {'model': {'weight': tensor([1., 1.], dtype=torch.float16)}, 'betas': (0.9, 0.999)}
        >>> bridge.map_state(lambda leaf: leaf * 2, {"a": [1, (2, 3)], "b": {}})
        {'a': [2, (4, 6)], 'b': {}}
    """

    def apply(path: KeyPath, leaf: Any) -> Any:
        if children(leaf) is not None:
            return _empty_like(leaf)
        if isinstance(leaf, PLAIN) or is_array(leaf):
            return fn(leaf)
        raise unknown_leaf(path, leaf)

    return walk(apply, state)


def _empty_like(container: Any) -> Any:
    """An empty container that shares nothing mutable with this empty one."""
    if isinstance(container, tuple):
        return container
    if isinstance(container, list):
        return []
    return _rebuild_mapping(container, [])


def unknown_leaf(path: KeyPath, leaf: object) -> InvalidValue:
    """The error for a leaf that could hide a tensor."""
    return InvalidValue(
        f"{dotted(path) or 'The state'} is a {type(leaf).__qualname__}, which is neither a tensor nor a plain value. "
        "Turn it into dicts, lists and tuples, or take it out of the state."
    )
