"""Any pytree as the plain containers that Orbax would store it in, and back."""

import sys
from collections.abc import Mapping
from typing import Any

import jax

from bridge.core.tree import Index, KeyPath, children, flatten, is_instance, walk


def _is_graph(node: Any) -> bool:
    """An NNX module or optimizer. Its state is what counts, since that holds a shared variable once."""
    return is_instance(node, "flax.nnx", "Pytree")


def _key(key: Any) -> Any:
    if isinstance(key, jax.tree_util.SequenceKey | jax.tree_util.FlattenedIndexKey):
        return Index(getattr(key, "idx", getattr(key, "key", 0)))
    return key.name if isinstance(key, jax.tree_util.GetAttrKey) else key.key


def path_of(keys: tuple) -> KeyPath:
    return tuple(map(_key, keys))


def plain(tree: Any) -> Any:
    """Dicts, lists and tuples only. Other nodes, such as a TrainState or a Variable, become dicts of their children."""

    def opened(_: KeyPath, node: Any) -> Any:
        if _is_graph(node):
            return plain(sys.modules["flax.nnx"].state(node))
        if children(node) is not None or node is None or jax.tree_util.all_leaves([node]):
            return {} if isinstance(node, Mapping) and not isinstance(node, dict) else node
        pairs, _ = jax.tree_util.tree_flatten_with_path(node, is_leaf=lambda child: child is not node)
        keys = [_key(key) for (key,), _ in pairs]
        values = [plain(child) for _, child in pairs]
        return (
            values
            if all(isinstance(key, Index) for key in keys) and keys
            else dict(zip(keys, values, strict=True)) or None
        )

    return walk(opened, tree)


def refill(like: Any, values: Mapping[KeyPath, Any], at: KeyPath = ()) -> Any:
    """A new `like`, with `values` at their paths in `plain(like)`. Other leaves are its own."""

    def fill(keys: tuple, leaf: Any) -> Any:
        path = (*at, *path_of(keys))
        if _is_graph(leaf):
            nnx = sys.modules["flax.nnx"]
            graph, state = nnx.split(leaf)
            return nnx.merge(graph, refill(state, values, path))
        return values.get(path, leaf)

    return jax.tree_util.tree_map_with_path(fill, like, is_leaf=_is_graph)


def aliases(like: Any) -> dict[KeyPath, KeyPath]:
    """The paths of `plain(like)` that `refill` passes over, each with the path that fills its variable instead.

    An `nnx.Dict` is opened as any mapping is, so a variable that its items share has a path in each.
    """
    found: dict[KeyPath, KeyPath] = {}
    for keys, node in jax.tree_util.tree_leaves_with_path(like, is_leaf=_is_graph):
        if _is_graph(node) and isinstance(node, Mapping):
            at = path_of(keys)
            found |= {(*at, *alias): (*at, *owner) for alias, owner in _aliases_in(node).items()}
    return found


def _aliases_in(graph: Any) -> dict[KeyPath, KeyPath]:
    nnx = sys.modules["flax.nnx"]
    owners = {id(variable): path for path, variable in nnx.to_flat_state(nnx.state(graph))}
    found: dict[KeyPath, KeyPath] = {}
    for at, item in flatten(graph).items():
        variables = nnx.to_flat_state(nnx.state(item)) if _is_graph(item) else [((), item)]
        for below, variable in variables:
            path = (*at, *below)
            owner = owners.get(id(variable), path)
            if owner != path and isinstance(variable, nnx.Variable):
                found |= {(*path, *leaf): (*owner, *leaf) for leaf in flatten(plain(variable))}
    return found
