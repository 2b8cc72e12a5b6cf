"""The tree that bridge.json records, once the checkpoint beside it is found to hold the same."""

from collections.abc import Mapping
from typing import Any

from bridge.core.errors import parsing
from bridge.core.tensor import LazyTensor
from bridge.core.tree import dotted, flatten, walk
from bridge.core.values import Faulty, Refused, entry_or_fault
from bridge.formats import codec
from bridge.formats.manifest import Manifest

_PLAIN = (bool, int, float, str, bytes)


def restore(manifest: Manifest, tree: Any, stored: Mapping[str, LazyTensor]) -> Any:
    """The tree as it was given to the writer.

    Other programs read the format's own copy of each value, so an entry whose two copies differ is faulty.

    Args:
        manifest: The checkpoint's bridge.json.
        tree: The format's own reading of the checkpoint.
        stored: The arrays in its files, by name.
    """
    if manifest.tree is None:
        return tree
    own = _unambiguous(tree)
    unused = dict(stored)

    def fetch(name: str, spec: LazyTensor) -> LazyTensor | Refused:
        unused.pop(name, None)
        if isinstance(own.get(name), Refused):
            return own[name]
        if name not in stored or repr(stored[name]) != repr(spec):
            return Faulty.of(manifest.mismatch(f"{name} should be {spec!r}, and is {stored.get(name, 'missing')}"))
        return stored[name]

    with parsing(manifest.where):
        recorded = codec.decode(manifest.tree[0], fetch)
    names = _unambiguous(recorded).keys()

    def checked(path: tuple, leaf: Any) -> Any:
        if isinstance(leaf, LazyTensor | Refused) or (name := dotted(path)) not in names:
            return leaf
        found = own.get(name)
        if name in unused:  # Orbax stores a number as an array, whose checksum shows an edit
            found = entry_or_fault(_audited, manifest, name, unused[name])
        if isinstance(found, Refused):
            return found
        if isinstance(found, _PLAIN) and not codec.same_value(found, leaf):
            return Faulty.of(manifest.mismatch(f"{name} should be {leaf!r:.40}, and is {found!r:.40}"))
        return leaf

    return walk(checked, recorded)


def _audited(manifest: Manifest, name: str, scalar: LazyTensor) -> None:
    if scalar.box.size == 1 and isinstance(entry_or_fault(scalar.load), Faulty):
        raise manifest.mismatch(f"{name} has changed")


def _unambiguous(tree: Any) -> dict[str, Any]:
    """Each leaf by its dotted name, but for the names that two paths share."""
    leaves: dict[str, Any] = {}
    shared = set()
    for path, leaf in flatten(tree).items():
        if (name := dotted(path)) in leaves:
            shared.add(name)
        leaves[name] = leaf
    return {name: leaf for name, leaf in leaves.items() if name not in shared}
