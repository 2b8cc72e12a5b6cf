"""Names on disk. Every format joins keys with dots, so `{"a.b": x}` and `{"a": {"b": y}}` need telling apart."""

from collections.abc import Iterable
from typing import Any

from bridge.core.tensor import LazyTensor
from bridge.core.tree import Index, KeyPath, dotted, flatten


def _text(key: object) -> str:
    return str(key).encode(errors="backslashreplace").decode()


def stored_paths(paths: Iterable[KeyPath], reserved: Iterable[str] = ()) -> dict[KeyPath, KeyPath]:
    """Each path with its keys as text, and a `~` after any key that would make two names alike."""
    paths = list(paths)
    renamed: dict[KeyPath, str] = {(name,): name + "~" for name in reserved}
    while True:
        stored: dict[KeyPath, KeyPath] = {}
        nodes: dict[KeyPath, KeyPath] = {}
        leaves: dict[str, KeyPath] = {}
        clashes: dict[KeyPath, str] = {}
        for path in paths:
            new: KeyPath = ()
            for depth, key in enumerate(path, 1):
                new = (*new, key if isinstance(key, Index) else renamed.get(path[:depth], _text(key)))
                if nodes.setdefault(new, path[:depth]) != path[:depth]:
                    clashes[path[:depth]] = new[-1]
                    break
            else:
                stored[path] = new or ("value",)
                if (other := leaves.setdefault(dotted(new).removesuffix("/"), path)) != path:  # Zarr ignores it
                    fork = next(depth for depth, key in enumerate(path) if key != other[depth])
                    clashes[path[: fork + 1]] = new[fork]
        if not clashes:
            return stored
        renamed |= {path: key + "~" for path, key in clashes.items()}


def stored_names(paths: Iterable[KeyPath], reserved: Iterable[str] = ()) -> dict[KeyPath, str]:
    return {path: dotted(stored) for path, stored in stored_paths(paths, reserved).items()}


def stored_tensors(tree: Any) -> dict[str, LazyTensor]:
    entries = flatten(tree)
    return {
        name: entries[path] for path, name in stored_names(entries).items() if isinstance(entries[path], LazyTensor)
    }
