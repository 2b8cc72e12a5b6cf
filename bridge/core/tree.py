"""The one traversal of nested state, and the names of its entries."""

import sys
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Mapping
from io import BytesIO
from typing import Any

from bridge.core import limits
from bridge.core.errors import BridgeError, InvalidValue

KeyPath = tuple[Any, ...]
DROP: Any = object()
PLAIN = (bool, int, float, str, bytes, BytesIO, type(None))


class Index(int):
    """A position in a list or tuple, as opposed to an int key of a dict."""

    __slots__ = ()


def is_namedtuple(node: Any) -> bool:
    return isinstance(node, tuple) and hasattr(node, "_fields")


def children(node: Any) -> list[tuple[Any, Any]] | None:
    """The keys and children of a container, or None for a leaf."""
    if isinstance(node, Mapping):
        return list(node.items())
    if not issubclass(type(node), list | tuple):
        return None
    if is_namedtuple(node):
        return list(zip(node._fields, node, strict=True))
    if isinstance(node, list) or type(node) is tuple:
        return [(Index(position), child) for position, child in enumerate(node)]
    return None


def rebuild(node: Any, pairs: list[tuple[Any, Any]]) -> Any:
    """A container of the same kind as `node`, with these keys and children."""
    if not isinstance(node, Mapping):
        while pairs[-1][1] is DROP and not is_namedtuple(node):
            pairs.pop()
        items = [None if child is DROP else child for _, child in pairs]  # a hole keeps later positions
        return node._make(items) if is_namedtuple(node) else tuple(items) if isinstance(node, tuple) else items
    kept = {key: child for key, child in pairs if child is not DROP}
    if isinstance(node, OrderedDict):
        ordered = OrderedDict(kept)
        if hasattr(node, "_metadata"):  # the module versions that load_state_dict consults
            vars(ordered)["_metadata"] = node._metadata
        return ordered
    if isinstance(node, defaultdict):
        return defaultdict(node.default_factory, kept)
    return Counter(kept) if isinstance(node, Counter) else kept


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
        if len(path) >= limits.DEPTH:
            raise BridgeError(f"{dotted(path[:5])}... is nested over {limits.DEPTH} deep, or contains itself.")
        if seen > limits.ENTRIES:
            raise BridgeError(f"The state has more than {limits.ENTRIES:,} entries, which is the limit.")
        pairs = [(key, visit((*path, key), child)) for key, child in pairs]
        return DROP if all(child is DROP for _, child in pairs) else rebuild(node, pairs)

    result = visit((), tree)
    return {} if result is DROP else result


def flatten(tree: Any) -> dict[KeyPath, Any]:
    """Every leaf by its path, in order."""
    entries: dict[KeyPath, Any] = {}

    def note(path: KeyPath, leaf: Any) -> Any:
        entries[path] = leaf
        return DROP

    walk(note, tree)
    return entries


def nest(entries: Mapping[KeyPath, Any]) -> Any:
    """The inverse of `flatten`, in plain dicts and lists. Gaps in a list hold None."""

    class Node(dict):
        pass

    def finish(node: Any) -> Any:
        if not isinstance(node, Node):
            return node
        if node and all(isinstance(key, Index) for key in node):
            if not 0 <= min(node) <= max(node) < limits.ENTRIES:
                raise BridgeError(f"A list position is outside 0 to {limits.ENTRIES:,}, which is the limit.")
            return [finish(node.get(position)) for position in range(max(node) + 1)]
        return {key: finish(child) for key, child in node.items()}

    if () in entries:
        return entries[()]
    root = Node()
    for path, leaf in entries.items():
        if len(path) > limits.DEPTH:
            raise BridgeError(f"{dotted(path[:5])}... is nested over {limits.DEPTH} deep, which is the limit.")
        node: Any = root
        for key in path[:-1]:
            node = node.setdefault(key, Node())
            if not isinstance(node, Node):
                break
        if not isinstance(node, Node) or path[-1] in node:
            raise BridgeError(f"{slashed(path)} is both an entry and the parent of another. Rename one of them.")
        node[path[-1]] = leaf
    return finish(root)


def branch(tree: Any, path: KeyPath) -> Any:
    for key in path:
        tree = getattr(tree, key) if is_namedtuple(tree) else tree[key]
    return tree


def is_empty(leaf: Any) -> bool:
    """Whether a leaf holds nothing: None or an empty container."""
    return leaf is None or children(leaf) == []


def dotted(path: KeyPath) -> str:
    return ".".join(map(str, path))


def slashed(path: KeyPath) -> str:
    return "/".join(map(str, path))


def labels(paths: Iterable[KeyPath]) -> dict[KeyPath, str]:
    """A name for each path that no other has: the dotted one, unless two of those are alike."""
    names = {path: dotted(path) for path in paths}
    uses = Counter(names.values())
    return {path: name if uses[name] == 1 else repr(path) for path, name in names.items()}


def is_instance(value: Any, module: str, name: str) -> bool:
    """isinstance, without importing `module`: if it was never imported, nothing is an instance."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def map_state(fn: Callable[[Any], Any], state: Any) -> Any:
    """Apply `fn` to every leaf of `state`, and return the results in the same containers.

    Dicts, lists and tuples are entered. The leaves are Tensor, DTensor, ShardedTensor, jax.Array, NumPy arrays and
    plain values. Anything else could hide a tensor, so it is an error that names its path. `state` is not changed.

    >>> map_state(lambda x: x * 2, {"a": [1, (2, 3)], "b": {}})
    {'a': [2, (4, 6)], 'b': {}}
    """
    arrays = [("torch", "Tensor"), ("torch", "Size"), ("jax", "Array"), ("numpy", "ndarray"), ("numpy", "generic")]

    def apply(path: KeyPath, leaf: Any) -> Any:
        if children(leaf) is not None:
            return leaf if isinstance(leaf, tuple) else [] if isinstance(leaf, list) else rebuild(leaf, [])
        if not (isinstance(leaf, PLAIN) or any(is_instance(leaf, *array) for array in arrays)):
            raise unknown_leaf(path, leaf)
        return fn(leaf)

    return walk(apply, state)


def unknown_leaf(path: KeyPath, leaf: Any) -> InvalidValue:
    return InvalidValue(
        f"{dotted(path) or 'The state'} is a {type(leaf).__qualname__}, which is neither a tensor nor a plain value. "
        "Turn it into dicts, lists and tuples, or take it out of the state."
    )
