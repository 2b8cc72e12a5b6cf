"""Finds the model and the optimizer in a tree, by the conventions that docs/rules.md lists."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from bridge.core.errors import BridgeError
from bridge.core.remedies import excluding, option
from bridge.core.tensor import LazyTensor
from bridge.core.tree import Path, branch, children, dotted, flatten, slashed
from bridge.core.values import Refused
from bridge.mapping.rules import Sections

_MODEL_KEYS = ("model", "state_dict", "model_state_dict", "model_state", "module")
_OPTIMIZER_KEYS = ("optim", "optimizer", "optimizers", "optimizer_state_dict", "optimizer_states")
_BESIDE_THE_MODEL = ("train_state", "lr_scheduler", "dataloader")  # torchtitan keeps its weights at the top


@dataclass
class Side:
    """One reading of a tree. `model` has the paths of the model's tensors, by the names that rules use."""

    tree: Any
    separator: str
    leaves: dict[Path, Any]
    root: Path = ()
    collections: bool = False
    model: dict[str, Path] = field(default_factory=dict)
    torch_optimizers: list[Path] = field(default_factory=list)
    optax: Path | None = None
    boxed: set[Path] = field(default_factory=set)  # the leaves under NNX's or Linen's `value`

    def bare(self, path: Path) -> Path:
        return path[:-1] if path in self.boxed else path

    def name(self, path: Path) -> str:
        return self.separator.join(map(str, self.bare(path)))

    def in_optimizer(self, path: Path) -> bool:
        roots = [*self.torch_optimizers, *([] if self.optax is None else [self.optax])]
        return any(path[: len(root)] == root for root in roots)


def _nodes(tree: Any, depth: int, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    if isinstance(tree, Mapping) or children(tree):
        yield path, tree
        for key, child in (children(tree) or ()) if depth else ():
            yield from _nodes(child, depth - 1, (*path, key))


def _is_torch_optimizer(path: Path, node: Any) -> bool:
    if not isinstance(node, Mapping):
        return False
    named = any(key in _OPTIMIZER_KEYS for key in path[-2:]) and "opt_state" not in node
    heads = {str(key).partition(".")[0] for key in node}
    return "param_groups" in heads or (named and heads == {"state"})


def segments(text: str) -> Path:
    return tuple(filter(None, text.split("/")))


def _locate(tree: Any, text: str, field: str) -> Path:
    path: Path = ()
    for step in segments(text):
        keys = {str(key): key for key, _ in children(branch(tree, path)) or ()}
        if step not in keys:
            raise BridgeError(f"Sections: the {field} is not at {text!r}. There is: {', '.join(list(keys)[:12])}.")
        path = (*path, keys[step])
    return path


def _has(tree: Any, path: Path, key: str) -> bool:
    return any(name == key and children(child) for name, child in children(branch(tree, path)) or ())


def readings(
    tree: Any,
    in_jax: bool,
    sections: Sections,
    collections: Sequence[str] = (),
    takes: Callable[[str], bool] = lambda _: False,
) -> list[Side]:
    """The ways to read `tree`, likeliest first. There are several only where a key such as "model" could be either a
    section or the model's own first level. `takes` tells the names that rules spell out."""
    leaves = flatten(tree)
    nodes = list(_nodes(tree, 3))
    optimizers = [path for path, node in nodes if _is_torch_optimizer(path, node)]
    optax = [
        (*path, "opt_state") for path, node in nodes if len(path) < 3 and "opt_state" in dict(children(node) or ())
    ]
    if sections.optimizer and (optimizers or optax or _exists(tree, sections.optimizer[in_jax])):
        root = _locate(tree, sections.optimizer[in_jax], "optimizer")
        optimizers = [path for path in optimizers if path[: len(root)] == root]
        optax = [] if optimizers or not in_jax else [(*root, "opt_state") if _has(tree, root, "opt_state") else root]
    if len(optax) > 1:
        raise BridgeError(f"Both {slashed(optax[0])} and {slashed(optax[1])} could be the optimizer. Give Sections.")

    boxed = {path for path in leaves if in_jax and len(path) > 1 and path[-1] == "value"}
    boxed = {path for path in boxed if len(children(branch(tree, path[:-1])) or ()) == 1}
    roots = (
        [_locate(tree, sections.model[in_jax], "model")] if sections.model else _roots(tree, leaves, optimizers, optax)
    )
    sides = []
    for root in roots:
        for base, linen in (
            _collection_readings(tree, root, bool(optax), bool(sections.model)) if in_jax else [(root, False)]
        ):
            side = Side(tree, "./"[in_jax], leaves, base, linen, {}, optimizers, next(iter(optax), None), set(boxed))
            _name_model(side, {"params", "batch_stats", *collections}, takes)
            sides.append(side)
    return sides


def _exists(tree: Any, text: str) -> bool:
    return text.partition("/")[0] in {str(key) for key, _ in children(tree) or ()}


def _roots(tree: Any, leaves: Mapping[Path, Any], optimizers: Sequence[Path], optax: Sequence[Path]) -> list[Path]:
    holders = list(dict.fromkeys([*(path[:-1] for path in optax), (), *([("app",)] * _has(tree, (), "app"))]))
    for holder in holders:
        if optax and _has(tree, holder, "params"):
            return [holder]
        found = [(*holder, key) for key in _MODEL_KEYS if _has(tree, holder, key)]
        if len(found) > 1:
            remedy = option("subtree", slashed(found[0]))
            if optimizers or optax:  # which a subtree would leave behind
                remedy = excluding(*map(dotted, found[1:]))
            raise BridgeError(
                f"Both {slashed(found[0])} and {slashed(found[1])} could be the model. Give Sections, or {remedy}."
            )
        if found:
            if optimizers or optax:
                return found
            others = any(
                isinstance(leaf, LazyTensor) and path[: len(found[0])] != found[0] for path, leaf in leaves.items()
            )
            flat = any("." in str(key) for key, _ in children(branch(tree, found[0])) or ())
            return [(), *found] if others and not flat else [*found, ()]
    return [()]


def _collection_readings(tree: Any, root: Path, trained: bool, stated: bool) -> list[tuple[Path, bool]]:
    if not _has(tree, root, "params"):
        return [(root[:-1], True)] if stated and root[-1:] == ("params",) else [(root, False)]
    if _has(tree, (*root, "params"), "params"):  # a TrainState whose params are all the variables, as in MaxText
        return [((*root, "params"), True)]
    return [(root, True)] if trained else [(root, True), (root, False)]


def _name_model(side: Side, collections: set[str], takes: Callable[[str], bool]) -> None:
    holder = None if side.optax is None else side.optax[:-1]
    for path, leaf in side.leaves.items():
        inner = path[len(side.root) :]
        if path[: len(side.root)] != side.root or not isinstance(leaf, LazyTensor | Refused) or side.in_optimizer(path):
            continue
        if side.bare(path)[:-1] == holder and side.bare(path)[-1] == "step":
            continue
        if not side.root and side.torch_optimizers and inner[0] in _BESIDE_THE_MODEL:
            continue
        if side.collections:
            if inner[0] not in collections:
                continue
            inner = inner[inner[0] == "params" :]
        if path in side.boxed and (len(inner) == 1 or takes(slashed(inner))):
            side.boxed.discard(path)
        name = side.separator.join(map(str, inner[: -1 if path in side.boxed else None]))
        if side.model.setdefault(name, path) != path:
            raise BridgeError(f"Two of the model's entries are both called {name}. Exclude one of them.")
