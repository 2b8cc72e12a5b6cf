"""Any pytree as the plain containers that Orbax would store it in, and back."""

import sys
from collections.abc import Mapping
from types import ModuleType
from typing import Any

import jax
from jax.tree_util import FlattenedIndexKey, GetAttrKey, SequenceKey

from bridge.core.tree import Index, KeyPath, children, flatten, is_instance, walk


def _nnx() -> ModuleType:
    """Flax NNX, which the user has imported if one of its objects has reached us."""
    return sys.modules["flax.nnx"]


def _is_graph(node: object) -> bool:
    """Whether it is an NNX module or optimizer. Its state is what counts, since that holds a shared variable once."""
    return is_instance(node, "flax.nnx", "Pytree")


def _plain_key(key: Any) -> Any:
    if isinstance(key, SequenceKey):
        return Index(key.idx)
    if isinstance(key, FlattenedIndexKey):
        return Index(key.key)
    if isinstance(key, GetAttrKey):
        return key.name
    return key.key


def path_of(keys: jax.tree_util.KeyPath) -> KeyPath:
    """The path in `plain(tree)` for one of JAX's paths in `tree`."""
    return tuple(map(_plain_key, keys))


def plain(tree: Any) -> Any:
    """Dicts, lists and tuples only. Other nodes, such as a TrainState or a Variable, become dicts of their children."""
    return walk(_plain_leaf, tree)


def _plain_leaf(_: KeyPath, node: Any) -> Any:
    """What `walk` takes for a leaf may be a node to JAX, or an empty container."""
    if _is_graph(node):
        return plain(_nnx().state(node))
    if isinstance(node, Mapping):
        return node if isinstance(node, dict) else {}
    if children(node) is not None or node is None or jax.tree_util.all_leaves([node]):
        return node
    return _plain_node(node)


def _plain_node(node: Any) -> list | dict | None:
    """The children of a registered pytree node, or None if it has none."""
    pairs, _ = jax.tree_util.tree_flatten_with_path(node, is_leaf=lambda child: child is not node)
    if not pairs:
        return None
    keys = [_plain_key(key) for (key,), _ in pairs]
    values = [plain(child) for _, child in pairs]
    if all(isinstance(key, Index) for key in keys):
        return values
    return dict(zip(keys, values, strict=True))


def refill(like: Any, values: Mapping[KeyPath, Any], at: KeyPath = ()) -> Any:
    """A new `like`, with `values` at their paths in `plain(like)`. Other leaves are its own."""

    def fill(keys: jax.tree_util.KeyPath, leaf: Any) -> Any:
        path = (*at, *path_of(keys))
        if _is_graph(leaf):
            graph, state = _nnx().split(leaf)
            return _nnx().merge(graph, refill(state, values, path))
        return values.get(path, leaf)

    return jax.tree_util.tree_map_with_path(fill, like, is_leaf=_is_graph)


def aliases(like: Any) -> dict[KeyPath, KeyPath]:
    """The paths of `plain(like)` that `refill` passes over, each with the path that fills its variable instead.

    An `nnx.Dict` is opened as any mapping is, so a variable that its items share has a path in each.
    """
    owners: dict[KeyPath, KeyPath] = {}
    for keys, node in jax.tree_util.tree_leaves_with_path(like, is_leaf=_is_graph):
        if _is_graph(node) and isinstance(node, Mapping):
            at = path_of(keys)
            for alias, owner in _aliases_in(node).items():
                owners[*at, *alias] = (*at, *owner)
    return owners


def _aliases_in(graph: Any) -> dict[KeyPath, KeyPath]:
    first_paths = {id(variable): path for path, variable in _variables(graph)}
    owners: dict[KeyPath, KeyPath] = {}
    for at, item in flatten(graph).items():
        for below, variable in _variables(item):
            path = (*at, *below)
            owner = first_paths.get(id(variable), path)
            if owner != path and isinstance(variable, _nnx().Variable):
                for leaf in flatten(plain(variable)):
                    owners[*path, *leaf] = (*owner, *leaf)
    return owners


def _variables(node: Any) -> list[tuple[KeyPath, Any]]:
    """The variables of a graph with their paths, or any other node as it is."""
    if not _is_graph(node):
        return [((), node)]
    return list(_nnx().to_flat_state(_nnx().state(node)))
