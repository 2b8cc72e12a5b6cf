"""Finds the model and the optimizer in a tree, by the conventions that docs/rules.md lists."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from functools import cached_property
from typing import Any, NamedTuple

from bridge.core.box import Shape
from bridge.core.errors import BridgeError
from bridge.core.remedies import excluding, option
from bridge.core.tensor import LazyTensor
from bridge.core.tree import KeyPath, branch, children, dotted, flatten, slashed
from bridge.core.values import Refused
from bridge.rules.binding import Matcher
from bridge.rules.rule_lists import Rules, of_kind, sections_of, with_sizes_in_glob
from bridge.rules.skips import SkipTable
from bridge.rules.statements import Keep, Rule, Skip, Statement

_MODEL_KEYS = ("model", "state_dict", "model_state_dict", "model_state", "module")
_OPTIMIZER_KEYS = ("optim", "optimizer", "optimizers", "optimizer_state_dict", "optimizer_states")
_BESIDE_THE_MODEL = ("train_state", "lr_scheduler", "dataloader")  # torchtitan keeps its weights at the top
_TENSORS = (LazyTensor, Refused)  # an entry that cannot be read may be one
_OPTIMIZER_DEPTH = 3  # how far down an optimizer is looked for


class Framework(StrEnum):
    """Whose conventions a tree follows."""

    TORCH = "torch"
    JAX = "jax"

    @property
    def separator(self) -> str:
        """What stands between the steps of a name."""
        return "/" if self is Framework.JAX else "."

    @property
    def other(self) -> "Framework":
        """The opposite one."""
        return Framework.TORCH if self is Framework.JAX else Framework.JAX

    def pick(self, pair: Sequence[str]) -> str:
        """This framework's half of a (torch, JAX) pair, as Sections has them."""
        torch, jax = pair
        return jax if self is Framework.JAX else torch

    def skip_table(self, statements: Sequence[Statement], sizes: Mapping[str, int] | None = None) -> SkipTable:
        """Those of `statements` that skip or keep this framework's entries, with the named `sizes` in their globs."""
        own = []
        for statement in statements:
            if not isinstance(statement, Skip | Keep):
                continue
            sized = with_sizes_in_glob(statement, sizes or {})
            glob = sized.jax if self is Framework.JAX else sized.torch
            if glob:
                own.append((sized, glob))
        return SkipTable(own, self.separator)


@dataclass
class StateSections:
    """One reading of a tree: where its model and its optimizers are.

    Attributes:
        tree: The whole tree.
        framework: Whose conventions it follows.
        leaves: Every leaf, by its path.
        root: The branch that holds the model.
        collections: Whether that branch holds Linen's collections, such as "params".
        model: The paths of the model's tensors, by the names that rules use.
        torch_optimizers: The branches that have the shape of a torch optimizer's state.
        param_groups: Those of Sections, if the tree has torch's names.
        optax: The branch that holds Optax's state, if any.
        boxed: The leaves under NNX's or Linen's `value`, which is no part of their names.
        copies: Those of the copies in Sections that the tree has, each read as a model.
    """

    tree: Any
    framework: Framework
    leaves: dict[KeyPath, Any]
    root: KeyPath = ()
    collections: bool = False
    model: dict[str, KeyPath] = field(default_factory=dict)
    torch_optimizers: list[KeyPath] = field(default_factory=list)
    param_groups: Sequence[Sequence[str]] = ()
    optax: KeyPath | None = None
    boxed: set[KeyPath] = field(default_factory=set)
    copies: dict[tuple[str, str], "StateSections"] = field(default_factory=dict)

    @classmethod
    def undivided(cls, tree: Any, framework: Framework) -> "StateSections":
        """The reading that finds no model and no optimizer."""
        return cls(tree, framework, flatten(tree))

    @cached_property
    def separator(self) -> str:
        """What stands between the steps of a name."""
        return self.framework.separator

    def names(self) -> dict[KeyPath, str]:
        """What rules call each tensor of the model and of its copies."""
        names = {}
        for side in (self, *self.copies.values()):
            names.update({path: name for name, path in side.model.items()})
        return names

    def model_tensors(self) -> dict[str, LazyTensor]:
        """The model's tensors by their names, without the entries that cannot be read."""
        leaves = {name: self.leaves[path] for name, path in self.model.items()}
        return {name: leaf for name, leaf in leaves.items() if isinstance(leaf, LazyTensor)}

    def bare(self, path: KeyPath) -> KeyPath:
        """`path` without the step into its box."""
        return path[:-1] if path in self.boxed else path

    def name(self, path: KeyPath) -> str:
        """An entry's whole name."""
        return self.separator.join(map(str, self.bare(path)))

    def is_optax_step(self, path: KeyPath) -> bool:
        """Whether this is the step of a TrainState or an nnx.Optimizer, which lies beside the optimizer's state."""
        return self.optax is not None and self.bare(path) == (*self.optax[:-1], "step")

    def in_optimizer(self, path: KeyPath) -> bool:
        """Whether the entry lies in a torch optimizer's state or in Optax's."""
        if self.optax is not None and is_under(path, self.optax):
            return True
        if not self.torch_optimizers:
            return False
        return any(is_under(path, root) for root in self.torch_optimizers)

    def covering(self, statements: Sequence[Skip | Keep], names: Iterable[str]) -> Skip | Keep | None:
        """The first of `statements` that covers an entry with these names."""
        return self.framework.skip_table(statements).covering(names)


def template_shapes(target: StateSections | None) -> dict[str, Shape]:
    """The shapes of the model's tensors in a template, if there is one."""
    if target is None:
        return {}
    return {name: tensor.shape for name, tensor in target.model_tensors().items()}


def is_under(path: KeyPath, root: KeyPath) -> bool:
    """Whether `path` is `root`, or lies below it."""
    return path[: len(root)] == root


def segments(text: str) -> KeyPath:
    """The steps of a place as Sections spells it."""
    return tuple(filter(None, text.split("/")))


def root_and_prefix(text: str) -> tuple[KeyPath, str]:
    """A section's path. A last step that ends in a dot is no key, but the prefix of the keys there."""
    steps = segments(text)
    if steps and steps[-1].endswith("."):
        return steps[:-1], steps[-1]
    return steps, ""


def detect_sections(tree: Any, framework: Framework, rules: Rules, subtree: str | None = None) -> list[StateSections]:
    """The ways to read `tree`, likeliest first.

    There are several only where a key such as "model" or "params" could be a section or the model's own first level.

    Args:
        tree: A source or a template.
        framework: Whose conventions it follows.
        rules: The call's rules, whose Sections win over the conventions.
        subtree: For a source, the dotted prefix that was taken off its names. A template has None.

    Raises:
        BridgeError: If two branches could be the model or the optimizer, or Sections names one that is not there.
    """
    return _Detector(tree, framework, rules, subtree).readings()


class _Root(NamedTuple):
    """A branch that may be the model, and whether it holds Linen's collections."""

    path: KeyPath
    collections: bool


class _Detector:
    """Works out what all the readings of a tree share, and then each reading."""

    def __init__(self, tree: Any, framework: Framework, rules: Rules, subtree: str | None) -> None:
        self._tree = tree
        self._framework = framework
        self._subtree = subtree
        self._stated = sections_of(rules)

        moving = of_kind(rules, Rule)
        self._collections = {"params", "batch_stats", *(rule.collection for rule in moving if rule.collection)}
        self._spells_out_box = Matcher([rule for rule in moving if rule.jax.endswith("value")], forward=False).takes

        leaves = flatten(tree)
        torch_optimizers, optax = self._optimizers()
        boxed = _boxed(tree, leaves) if framework is Framework.JAX else set()
        self._whole = StateSections(
            tree, framework, leaves, torch_optimizers=torch_optimizers, optax=optax, boxed=boxed
        )
        if framework is Framework.TORCH:
            self._whole.param_groups = self._stated.param_groups
        stated_apart = self._stated.collections if framework is Framework.JAX else None
        self._apart = {segments(place): name for name, place in (stated_apart or {}).items()}
        self._has_optimizer = bool(torch_optimizers) or optax is not None

        self._copies = {places: self._entries_at(framework.pick(places)) for places in self._stated.copies}
        copied = {path for paths in self._copies.values() for path in paths}
        self._own = [path for path in leaves if path not in copied]

    def readings(self) -> list[StateSections]:
        """One reading for each branch that may be the model."""
        return [self._reading(root) for root in self._roots()]

    def _optimizers(self) -> tuple[list[KeyPath], KeyPath | None]:
        """Where the torch optimizers are, and where Optax's state is."""
        in_torch, in_optax = [], []
        for path, node in _branches(self._tree, _OPTIMIZER_DEPTH):
            if _is_torch_optimizer(path, node):
                in_torch.append(path)
            if len(path) < _OPTIMIZER_DEPTH and "opt_state" in _children(node):
                in_optax.append((*path, "opt_state"))

        if self._stated.optimizer:
            place = self._framework.pick(self._stated.optimizer)
            if in_torch or in_optax or _find(self._tree, segments(place)):
                return self._optimizers_at(_locate(self._tree, place, "optimizer"), in_torch)
        if len(in_optax) > 1:
            first, second = map(slashed, in_optax[:2])
            raise BridgeError(f"Both {first} and {second} could be the optimizer. Give Sections.")
        return in_torch, in_optax[0] if in_optax else None

    def _optimizers_at(self, root: KeyPath, in_torch: Sequence[KeyPath]) -> tuple[list[KeyPath], KeyPath | None]:
        inside = [path for path in in_torch if is_under(path, root)]
        if inside or self._framework is Framework.TORCH:
            return inside, None
        if self._has_branch(root, "opt_state"):
            return [], (*root, "opt_state")
        return [], root

    def _roots(self) -> list[_Root]:
        if self._stated.model:
            paths = [_locate(self._tree, self._framework.pick(self._stated.model), "model")]
        else:
            paths = self._conventional_roots()
        if self._framework is Framework.TORCH:
            return [_Root(path, collections=False) for path in paths]
        is_trained = self._whole.optax is not None
        is_stated = bool(self._stated.model)
        return [root for path in paths for root in self._linen_roots(path, is_trained, is_stated)]

    def _conventional_roots(self) -> list[KeyPath]:
        """Where the model may be: beside Optax's state, at the top, or under DCP's "app"."""
        optax = self._whole.optax
        holders: list[KeyPath] = [()] if optax is None else [optax[:-1], ()]
        if self._has_branch((), "app"):
            holders.append(("app",))
        for holder in dict.fromkeys(holders):
            if optax is not None and self._has_branch(holder, "params"):
                return [holder]
            root = self._model_key_in(holder)
            if root is None:
                continue
            if self._has_optimizer:
                return [root]
            return [(), root] if self._looks_like_first_level(root) else [root, ()]
        return [()]

    def _model_key_in(self, holder: KeyPath) -> KeyPath | None:
        """The branch of `holder` under a key that trainers give their model."""
        roots = [(*holder, key) for key in _MODEL_KEYS if self._has_branch(holder, key)]
        roots = [root for root in roots if any(is_under(path, root) for path in self._own)]
        if len(roots) < 2:
            return roots[0] if roots else None
        remedy = "Give Sections"
        if self._subtree is not None:
            if not self._has_optimizer:  # which a subtree would leave behind
                remedy += f", or {option('subtree', self._subtree + dotted(roots[0]))}"
            remedy += f", or {excluding(*map(dotted, roots[1:]))}"
        raise BridgeError(f"Both {slashed(roots[0])} and {slashed(roots[1])} could be the model. {remedy}.")

    def _looks_like_first_level(self, root: KeyPath) -> bool:
        """Whether `root` is more likely a part of the model than all of it: it is nested, with tensors beside it."""
        if any("." in str(key) for key in _children(branch(self._tree, root))):
            return False
        outside = (self._whole.leaves[path] for path in self._own if not is_under(path, root))
        return any(isinstance(leaf, LazyTensor) for leaf in outside)

    def _linen_roots(self, path: KeyPath, is_trained: bool, is_stated: bool) -> list[_Root]:
        """The ways to take a JAX branch: as Linen's variables, or as the parameters themselves."""
        if not self._has_branch(path, "params"):
            if is_stated and path[-1:] == ("params",):
                return [_Root(path[:-1], collections=True)]
            return [_Root(path, collections=False)]
        params = (*path, "params")
        if self._has_branch(params, "params"):
            # A TrainState whose params are all the variables, as in MaxText, or a model whose first level is "params".
            return [_Root(params, collections=True), _Root(path, collections=True)]
        if is_trained:
            return [_Root(path, collections=True)]
        return [_Root(path, collections=True), _Root(path, collections=False)]

    def _reading(self, root: _Root) -> StateSections:
        boxed = set(self._whole.boxed)
        side = replace(self._whole, root=root.path, collections=root.collections, model={}, boxed=boxed, copies={})
        self._name_model(side, self._own)
        for places, paths in self._copies.items():
            if paths:
                side.copies[places] = self._copy(side, self._framework.pick(places), paths)
        return side

    def _copy(self, side: StateSections, place: str, paths: Sequence[KeyPath]) -> StateSections:
        """A reading in which the entries at `paths` are the model. Of Linen's variables, it may hold only params."""
        steps, prefix = root_and_prefix(place)
        root = _Root(paths[0][: len(steps)], collections=False)
        if side.collections:
            root = self._linen_roots(root.path, is_trained=True, is_stated=True)[0]
        copy = replace(side, root=root.path, collections=root.collections, model={}, copies={}, optax=None)
        self._name_model(copy, paths)
        copy.model = {name.removeprefix(prefix): path for name, path in copy.model.items()}
        return copy

    def _name_model(self, side: StateSections, paths: Iterable[KeyPath]) -> None:
        """Fill `side.model` with those of `paths` that are the model's tensors."""
        for path in paths:
            steps = self._steps_in_model(side, path)
            if steps is None:
                continue
            if path in side.boxed:
                if len(steps) == 1 or self._spells_out_box(slashed(steps)):
                    side.boxed.discard(path)
                else:
                    steps = steps[:-1]
            name = side.separator.join(map(str, steps))
            if side.model.setdefault(name, path) != path:
                raise BridgeError(f"Two of the model's entries are both called {name}. Rename one, or exclude them.")

    def _steps_in_model(self, side: StateSections, path: KeyPath) -> KeyPath | None:
        """The steps of the name that rules give an entry, if it is one of the model's tensors."""
        for place, collection in self._apart.items():
            if is_under(path, place) and isinstance(side.leaves[path], _TENSORS):
                return (collection, *path[len(place) :])
        if not self._is_in_model(side, path):
            return None
        steps = path[len(side.root) :]
        return steps[1:] if side.collections and steps[0] == "params" else steps

    def _is_in_model(self, side: StateSections, path: KeyPath) -> bool:
        if not is_under(path, side.root) or not isinstance(side.leaves[path], _TENSORS):
            return False
        if side.in_optimizer(path) or side.is_optax_step(path):
            return False
        if not side.root and side.torch_optimizers and path[0] in _BESIDE_THE_MODEL:
            return False
        return not side.collections or path[len(side.root)] in self._collections

    def _entries_at(self, place: str) -> list[KeyPath]:
        """The entries of the section that `place` spells."""
        steps, prefix = root_and_prefix(place)
        root = _find(self._tree, steps)
        if root is None:
            return []
        inside = [path for path in self._whole.leaves if is_under(path, root) and path != root]
        return [path for path in inside if str(path[len(root)]).startswith(prefix)]

    def _has_branch(self, path: KeyPath, key: str) -> bool:
        """Whether the node at `path` has a container under `key`, and that is not empty."""
        return bool(children(_children(branch(self._tree, path)).get(key)))


def _children(node: Any) -> Mapping[Any, Any]:
    if isinstance(node, Mapping):
        return node
    return dict(children(node) or ())


def _branches(node: Any, depth: int, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    """Each container down to `depth`, parents first."""
    pairs = children(node)
    if pairs is None:
        return
    yield path, node
    if not depth:
        return
    for key, child in pairs:
        if not isinstance(child, LazyTensor):
            yield from _branches(child, depth - 1, (*path, key))


def _is_torch_optimizer(path: KeyPath, node: Any) -> bool:
    if not isinstance(node, Mapping):
        return False
    heads = {str(key).partition(".")[0] for key in node}  # its keys may be flat, as "state.w.step" is
    if "param_groups" in heads:
        return True
    return heads == {"state"} and any(key in _OPTIMIZER_KEYS for key in path[-2:])


def _boxed(tree: Any, paths: Iterable[KeyPath]) -> set[KeyPath]:
    """The leaves that are alone under the key "value"."""
    candidates = [path for path in paths if len(path) > 1 and path[-1] == "value"]
    return {path for path in candidates if len(_children(branch(tree, path[:-1]))) == 1}


def _keys_at(tree: Any, path: KeyPath) -> dict[str, Any]:
    """The keys of the node at `path`, by their spelling."""
    return {str(key): key for key in _children(branch(tree, path))}


def _follow(tree: Any, steps: KeyPath) -> KeyPath:
    """The path whose keys are spelled as `steps`, as far as there is one."""
    path: KeyPath = ()
    for step in steps:
        keys = _keys_at(tree, path)
        if step not in keys:
            break
        path = (*path, keys[step])
    return path


def _find(tree: Any, steps: KeyPath) -> KeyPath | None:
    path = _follow(tree, steps)
    return path if len(path) == len(steps) else None


def _locate(tree: Any, place: str, section: str) -> KeyPath:
    """The path of a section that Sections states. Raises if it is not there."""
    steps = segments(place)
    path = _follow(tree, steps)
    if len(path) < len(steps):
        there = ", ".join(list(_keys_at(tree, path))[:12])
        raise BridgeError(f"Sections: the {section} is not at {place!r}. There is: {there}.")
    return path
