"""Names on disk. Every format joins keys with dots, so `{"a.b": x}` and `{"a": {"b": y}}` need telling apart."""

from collections.abc import Collection, Iterable, Mapping, Sequence, Set
from typing import Any

from bridge.core import limits
from bridge.core.tensor import LazyTensor
from bridge.core.tree import Index, KeyPath, dotted, flatten


def _text(key: object) -> str:
    return str(key).encode(errors="backslashreplace").decode()


def stored_paths(paths: Iterable[KeyPath], reserved: Iterable[str] = ()) -> dict[KeyPath, KeyPath]:
    """Each path with its keys as text, and a `~` after any key that would make two names alike."""
    paths = list(paths)
    reserved = set(reserved)
    if _are_names_already(paths, reserved):
        return {path: path for path in paths}
    renamed: dict[KeyPath, str] = {(name,): name + "~" for name in reserved}
    while True:
        stored, clashes = _try_names(paths, renamed)
        if not clashes:
            return stored
        for path, key in clashes.items():
            renamed[path] = key + "~"


def _are_names_already(paths: Sequence[KeyPath], reserved: Set[str]) -> bool:
    """Whether all keys are ASCII text that needs no `~`. That is the usual case, and is quick to see."""
    keys = [key for path in paths for key in path]
    if not all(paths) or set(map(type, keys)) != {str} or not reserved.isdisjoint(keys):
        return False
    names = {".".join(path).removesuffix("/") for path in paths}
    return len(names) == len(paths) and all(map(str.isascii, names))


def _try_names(
    paths: Iterable[KeyPath], renamed: Mapping[KeyPath, str]
) -> tuple[dict[KeyPath, KeyPath], dict[KeyPath, str]]:
    """The stored paths under the `renamed` keys, and the nodes whose stored key is still taken by another."""
    stored: dict[KeyPath, KeyPath] = {}
    clashes: dict[KeyPath, str] = {}
    node_owners: dict[KeyPath, KeyPath] = {}
    name_owners: dict[str, KeyPath] = {}
    for path in paths:
        new: KeyPath = ()
        for depth, key in enumerate(path, 1):
            node = path[:depth]
            if not isinstance(key, Index):
                key = renamed.get(node, _text(key))
            new = (*new, key)
            if node_owners.setdefault(new, node) != node:  # as with the keys 1 and "1"
                clashes[node] = key
                break
        else:
            stored[path] = new or ("value",)
            name = dotted(new).removesuffix("/")  # Zarr ignores a last slash
            owner = name_owners.setdefault(name, path)
            if owner != path:
                fork = next(depth for depth, key in enumerate(path) if key != owner[depth])
                clashes[path[: fork + 1]] = new[fork]
    return stored, clashes


def stored_names(paths: Iterable[KeyPath], reserved: Iterable[str] = ()) -> dict[KeyPath, str]:
    """A distinct dotted name for each path, none of which is `reserved`."""
    return {path: dotted(stored) for path, stored in stored_paths(paths, reserved).items()}


def stored_tensors(tree: Any) -> dict[str, LazyTensor]:
    """The tensors of `tree`, by their stored names."""
    entries = flatten(tree)
    tensors = {}
    for path, name in stored_names(entries).items():
        leaf = entries[path]
        if isinstance(leaf, LazyTensor):
            tensors[name] = leaf
    return tensors


def paths_of_slashed(names: Collection[str]) -> dict[str, KeyPath]:
    """The path that each name like "params/fc/kernel" stands for. If one is another's parent, none is split."""
    paths: dict[str, KeyPath] = {name: tuple(name.split("/")) for name in names}
    parents = {path[:depth] for path in paths.values() for depth in range(1, min(len(path), limits.DEPTH))}
    if parents.isdisjoint(paths.values()):
        return paths
    return {name: (name,) for name in names}


def is_unicode(text: str) -> bool:
    """Whether it can be encoded, which a lone surrogate cannot."""
    return _text(text) == text
