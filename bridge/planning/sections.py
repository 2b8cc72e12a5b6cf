"""Finds the model and the optimizer in a tree, by the conventions that docs/rules.md lists."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from functools import cached_property
from typing import Any

from bridge.core.errors import BridgeError
from bridge.core.remedies import excluding, option
from bridge.core.tensor import LazyTensor
from bridge.core.tree import KeyPath, branch, children, dotted, flatten, slashed
from bridge.core.values import Refused
from bridge.rules.statements import Sections

_MODEL_KEYS = ("model", "state_dict", "model_state_dict", "model_state", "module")
_OPTIMIZER_KEYS = ("optim", "optimizer", "optimizers", "optimizer_state_dict", "optimizer_states")
_BESIDE_THE_MODEL = ("train_state", "lr_scheduler", "dataloader")  # torchtitan keeps its weights at the top


class Framework(StrEnum):
    """Whose conventions a tree follows."""

    TORCH = "torch"
    JAX = "jax"

    @property
    def separator(self) -> str:
        """What stands between the steps of a name."""
        return "/" if self is Framework.JAX else "."


@dataclass
class StateSections:
    """One reading of a tree. `model` has the paths of the model's tensors, by the names that rules use."""

    tree: Any
    framework: Framework
    leaves: dict[KeyPath, Any]
    root: KeyPath = ()
    collections: bool = False
    model: dict[str, KeyPath] = field(default_factory=dict)
    torch_optimizers: list[KeyPath] = field(default_factory=list)
    optax: KeyPath | None = None
    boxed: set[KeyPath] = field(default_factory=set)  # the leaves under NNX's or Linen's `value`
    copies: dict[tuple[str, str], "StateSections"] = field(
        default_factory=dict
    )  # those of Sections that it has, as models

    @cached_property
    def separator(self) -> str:
        return self.framework.separator

    def names(self) -> dict[KeyPath, str]:
        """What rules call each tensor of the model and of its copies."""
        return {path: name for side in (self, *self.copies.values()) for name, path in side.model.items()}

    def bare(self, path: KeyPath) -> KeyPath:
        return path[:-1] if path in self.boxed else path

    def name(self, path: KeyPath) -> str:
        return self.separator.join(map(str, self.bare(path)))

    def is_optax_step(self, path: KeyPath) -> bool:
        """Whether this is the step of a TrainState or an nnx.Optimizer, which lies beside the optimizer's state."""
        return self.optax is not None and self.bare(path) == (*self.optax[:-1], "step")

    def in_optimizer(self, path: KeyPath) -> bool:
        roots = [*self.torch_optimizers, *([] if self.optax is None else [self.optax])]
        return any(path[: len(root)] == root for root in roots)


def _nodes(tree: Any, depth: int, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    if isinstance(tree, Mapping) or children(tree):
        yield path, tree
        for key, child in (children(tree) or ()) if depth else ():
            yield from _nodes(child, depth - 1, (*path, key))


def _is_torch_optimizer(path: KeyPath, node: Any) -> bool:
    if not isinstance(node, Mapping):
        return False
    named = any(key in _OPTIMIZER_KEYS for key in path[-2:]) and "opt_state" not in node
    heads = {str(key).partition(".")[0] for key in node}
    return "param_groups" in heads or (named and heads == {"state"})


def segments(text: str) -> KeyPath:
    return tuple(filter(None, text.split("/")))


def root_and_prefix(text: str) -> tuple[KeyPath, str]:
    """A section's path. A last step that ends in a dot is no key, but the prefix of the keys there."""
    steps = segments(text)
    if steps and steps[-1].endswith("."):
        return steps[:-1], steps[-1]
    return steps, ""


def _find(tree: Any, steps: KeyPath) -> KeyPath | None:
    """The path whose keys are spelled as `steps`, if there is one."""
    path: KeyPath = ()
    for step in steps:
        keys = {str(key): key for key, _ in children(branch(tree, path)) or ()}
        if step not in keys:
            return None
        path = (*path, keys[step])
    return path


def _locate(tree: Any, text: str, field: str) -> KeyPath:
    path: KeyPath = ()
    for step in segments(text):
        keys = {str(key): key for key, _ in children(branch(tree, path)) or ()}
        if step not in keys:
            raise BridgeError(f"Sections: the {field} is not at {text!r}. There is: {', '.join(list(keys)[:12])}.")
        path = (*path, keys[step])
    return path


def _has(tree: Any, path: KeyPath, key: str) -> bool:
    return any(name == key and children(child) for name, child in children(branch(tree, path)) or ())


def detect_sections(
    tree: Any,
    in_jax: bool,
    sections: Sections,
    collections: Sequence[str] = (),
    takes: Callable[[str], bool] = lambda _: False,
    subtree: str | None = None,
) -> list[StateSections]:
    """The ways to read `tree`, likeliest first. There are several only where a key such as "model" could be either a
    section or the model's own first level. `takes` tells the names that rules spell out. A source has a `subtree`,
    which is the dotted prefix that was taken off its names, and a template has none."""
    leaves = flatten(tree)
    nodes = list(_nodes(tree, 3))
    optimizers = [path for path, node in nodes if _is_torch_optimizer(path, node)]
    optax = [
        (*path, "opt_state") for path, node in nodes if len(path) < 3 and "opt_state" in dict(children(node) or ())
    ]
    if sections.optimizer and (optimizers or optax or _find(tree, segments(sections.optimizer[in_jax]))):
        root = _locate(tree, sections.optimizer[in_jax], "optimizer")
        optimizers = [path for path in optimizers if path[: len(root)] == root]
        optax = [] if optimizers or not in_jax else [(*root, "opt_state") if _has(tree, root, "opt_state") else root]
    if len(optax) > 1:
        raise BridgeError(f"Both {slashed(optax[0])} and {slashed(optax[1])} could be the optimizer. Give Sections.")

    boxed = {path for path in leaves if in_jax and len(path) > 1 and path[-1] == "value"}
    boxed = {path for path in boxed if len(children(branch(tree, path[:-1])) or ()) == 1}
    whole = StateSections(
        tree,
        Framework.JAX if in_jax else Framework.TORCH,
        leaves,
        torch_optimizers=optimizers,
        optax=next(iter(optax), None),
        boxed=boxed,
    )
    copies = {places: _under(whole, places[in_jax]) for places in sections.copies}
    copied = {path for paths in copies.values() for path in paths}
    own = {path: leaf for path, leaf in leaves.items() if path not in copied}
    if sections.model:
        roots = [_locate(tree, sections.model[in_jax], "model")]
    else:
        roots = _roots(tree, own, optimizers, optax, subtree)
    known = {"params", "batch_stats", *collections}
    sides = []
    for root in roots:
        for base, linen in (
            _collection_readings(tree, root, bool(optax), bool(sections.model)) if in_jax else [(root, False)]
        ):
            side = replace(whole, root=base, collections=linen, model={}, boxed=set(boxed), copies={})
            _name_model(side, own, known, takes)
            for places, paths in copies.items():
                if paths:
                    side.copies[places] = _copy(side, places[in_jax], paths, known, takes)
            sides.append(side)
    return sides


def _under(side: StateSections, text: str) -> list[KeyPath]:
    """The entries of the section that `text` spells."""
    steps, prefix = root_and_prefix(text)
    root = _find(side.tree, steps)
    if root is None:
        return []
    inside = [path for path in side.leaves if path[: len(root)] == root and len(path) > len(root)]
    return [path for path in inside if str(path[len(root)]).startswith(prefix)]


def _copy(
    side: StateSections, text: str, paths: Sequence[KeyPath], collections: set[str], takes: Callable[[str], bool]
) -> StateSections:
    """A reading in which the entries at `paths` are the model. Of Linen's variables, it may hold only the params."""
    steps, prefix = root_and_prefix(text)
    root, linen = paths[0][: len(steps)], False
    if side.collections:
        root, linen = _collection_readings(side.tree, root, trained=True, stated=True)[0]
    copy = replace(side, root=root, collections=linen, model={}, copies={})
    _name_model(copy, paths, collections, takes)
    copy.model = {name.removeprefix(prefix): path for name, path in copy.model.items()}
    return copy


def _roots(
    tree: Any,
    leaves: Mapping[KeyPath, Any],
    optimizers: Sequence[KeyPath],
    optax: Sequence[KeyPath],
    subtree: str | None,
) -> list[KeyPath]:
    holders = list(dict.fromkeys([*(path[:-1] for path in optax), (), *([("app",)] * _has(tree, (), "app"))]))
    for holder in holders:
        if optax and _has(tree, holder, "params"):
            return [holder]
        branches = {path[: len(holder) + 1] for path in leaves}
        found = [(*holder, key) for key in _MODEL_KEYS if _has(tree, holder, key) and (*holder, key) in branches]
        if len(found) > 1:
            remedy = "Give Sections"
            if subtree is not None and not (optimizers or optax):  # which a subtree would leave behind
                remedy += f", or {option('subtree', subtree + dotted(found[0]))}"
            if subtree is not None:
                remedy += f", or {excluding(*map(dotted, found[1:]))}"
            raise BridgeError(f"Both {slashed(found[0])} and {slashed(found[1])} could be the model. {remedy}.")
        if found:
            if optimizers or optax:
                return found
            others = any(
                isinstance(leaf, LazyTensor) and path[: len(found[0])] != found[0] for path, leaf in leaves.items()
            )
            flat = any("." in str(key) for key, _ in children(branch(tree, found[0])) or ())
            return [(), *found] if others and not flat else [*found, ()]
    return [()]


def _collection_readings(tree: Any, root: KeyPath, trained: bool, stated: bool) -> list[tuple[KeyPath, bool]]:
    if not _has(tree, root, "params"):
        return [(root[:-1], True)] if stated and root[-1:] == ("params",) else [(root, False)]
    if _has(tree, (*root, "params"), "params"):  # a TrainState whose params are all the variables, as in MaxText
        return [((*root, "params"), True), (root, True)]  # or else a model whose own first level is "params"
    return [(root, True)] if trained else [(root, True), (root, False)]


def _name_model(
    side: StateSections, paths: Collection[KeyPath], collections: set[str], takes: Callable[[str], bool]
) -> None:
    for path in paths:
        leaf = side.leaves[path]
        inner = path[len(side.root) :]
        if path[: len(side.root)] != side.root or not isinstance(leaf, LazyTensor | Refused) or side.in_optimizer(path):
            continue
        if side.is_optax_step(path):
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
            raise BridgeError(f"Two of the model's entries are both called {name}. Rename one, or exclude them.")
