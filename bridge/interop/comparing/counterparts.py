"""Pairs torch's modules with Flax's, through the rules: two belong together if they hold the same weights."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from torch import nn

from bridge.core.errors import if_readable
from bridge.core.ranks import Ranks
from bridge.interop.comparing.alignment import Features, Tolerance
from bridge.interop.comparing.calls import as_numpy
from bridge.interop.comparing.flax_run import FlaxRun, Path
from bridge.interop.inference.layers import is_conv1d
from bridge.optimizers.torch_form import TorchState
from bridge.pipeline.participants import ranks_for
from bridge.pipeline.source import open_source
from bridge.planning import weights
from bridge.planning.alternatives import settled
from bridge.planning.context import PlanContext
from bridge.planning.request import Request
from bridge.planning.sections import Framework, StateSections, detect_sections
from bridge.pytorch.names import ancestors, joined
from bridge.rules import layouts
from bridge.rules.bound_rules import BoundRule
from bridge.rules.rule_lists import Rules
from bridge.rules.statements import Sections


class Counterpart(NamedTuple):
    """The Flax module for one of torch's, or several if torch has fused them, and how their features differ."""

    paths: tuple[Path, ...]
    inputs: Features
    outputs: Features


class Counterparts:
    """The rules, bound to the two models.

    Args:
        model: The torch model.
        flax: The run of the Flax model, which has a `state`.
        rules: The rules between them.
    """

    def __init__(self, model: nn.Module, flax: FlaxRun, rules: Rules) -> None:
        self._called = flax.calls.keys()
        context, self._target = _bound(model, flax, rules)
        self._tensors = context.source.model_tensors()
        known = [rule for rule in context.model_rules if set(rule.targets.values()) <= self._target.model.keys()]
        self._rules = {name: rule for rule in known for name in rule.sources.values()}

        self._homes = {name: self._home_of(name, flax.is_linen) for rule in known for name in rule.targets.values()}
        self._below_flax = _arrays_below_flax(self._homes)
        self._below_torch = _arrays_below_torch(self._rules, context.ties)

    def _home_of(self, name: str, is_linen: bool) -> Path:
        """The Flax module that has an array."""
        path = self._target.bare(self._target.model[name])
        return tuple(map(str, path[1:-1] if is_linen else path[:-1]))

    def of(self, modules: Mapping[str, nn.Module]) -> dict[str, Counterpart]:
        """Those that these modules have, by their names. Of several around the same weights, the innermost counts."""
        wrappers = {
            outer
            for name in modules
            for outer in ancestors(name)
            if self._below_torch.get(outer) == self._below_torch.get(name)
        }
        found = {name: self._counterpart(name, module) for name, module in modules.items() if name not in wrappers}
        return {name: counterpart for name, counterpart in found.items() if counterpart}

    def _counterpart(self, name: str, module: nn.Module) -> Counterpart | None:
        arrays = self._below_torch.get(name)
        if not arrays:
            return None
        rule = self._rules.get(joined(name, "weight"))
        paths = self._holder_of(arrays) or (self._parts_of(rule) if rule else ())
        is_whole_model = paths == ((),) and name and next(module.children(), None) is not None
        if not paths or is_whole_model:
            return None
        if rule is None:
            return Counterpart(paths, Features(), Features())
        return Counterpart(paths, *_features(module, rule))

    def _holder_of(self, arrays: Collection[str]) -> tuple[Path, ...]:
        """The innermost Flax module that has run, and has just these arrays."""
        home = self._homes[next(iter(arrays))]
        for length in range(len(home), -1, -1):
            path = home[:length]
            if self._below_flax[path] == arrays and path in self._called:
                return (path,)
        return ()

    def _parts_of(self, rule: BoundRule) -> tuple[Path, ...]:
        """The layers that a fused projection is cut into, if their outputs can be put together again."""
        paths = tuple(dict.fromkeys(self._homes[name] for name in rule.targets.values()))
        has_widths = any(isinstance(size, Mapping) for size in rule.rule.sizes.values())
        is_leading = layouts.names(rule.source.axes)[:1] == list(rule.target.own)
        can_join = len(paths) == len(rule.targets) > 1 and (is_leading or not has_widths)
        return paths if can_join and all(path in self._called for path in paths) else ()

    def reorders(self, name: str) -> bool:
        """Whether the rule for a module's weight changes the order of its rows."""
        rule = self._rules.get(joined(name, "weight"))
        return rule is not None and _order(rule, 0) is not None

    def unlike_weights(self, module: str, tolerance: Tolerance) -> list[str]:
        """The Flax arrays of a torch module that are not what the rules make of its tensors."""
        rules = {id(rule): rule for name, rule in self._rules.items() if module in ancestors(name)}
        unlike = []
        for rule in rules.values():
            with if_readable():  # they may be on other ranks
                for name, made in rule.apply(self._tensors).items():
                    held = self._target.leaves[self._target.model[name]]
                    if held.abstract or held.shape != made.shape:
                        continue
                    if not tolerance.error(as_numpy(made.load()), as_numpy(held.load())).is_tolerated:
                        unlike.append(name)
        return unlike


def _arrays_below_flax(homes: Mapping[str, Path]) -> dict[Path, set[str]]:
    """For each Flax module, the arrays that it has at any depth."""
    below: dict[Path, set[str]] = {}
    for name, home in homes.items():
        for length in range(len(home) + 1):
            below.setdefault(home[:length], set()).add(name)
    return below


def _arrays_below_torch(rules: Mapping[str, BoundRule], ties: Mapping[str, str]) -> dict[str, set[str]]:
    """For each torch module, the Flax arrays that its tensors become. One that has only a tie gets its original's."""
    below: dict[str, set[str]] = {}
    for name, rule in rules.items():
        for owner in ancestors(name):
            below.setdefault(owner, set()).update(rule.targets.values())
    for alias, original in ties.items():
        if original in rules:
            owner, _, _ = alias.rpartition(".")
            below.setdefault(owner, set(rules[original].targets.values()))
    return below


def _bound(model: nn.Module, flax: FlaxRun, rules: Rules) -> tuple[PlanContext, StateSections]:
    """Bind the rules under the reading of the Flax model in which they make most of its arrays."""
    statements = Rules(statement for statement in rules if not isinstance(statement, Sections))
    whole = Rules([*statements, Sections(model=("", ""))])
    (source,) = detect_sections(open_source(model, ranks_for([model])).tree, Framework.TORCH, whole)

    def attempts() -> Iterator[tuple[PlanContext, StateSections]]:
        tree = open_source(flax.state, Ranks(), "Flax model").tree
        readings = detect_sections(tree, Framework.JAX, whole)
        request = settled(source.tree, Request(like=tree, rules=statements))
        with if_readable():  # several keys may look like the model's
            readings += detect_sections(tree, Framework.JAX, statements)
        for target in readings:
            context = PlanContext(source, target, request)
            weights.bind_model(context, TorchState({}))
            yield context, target

    def arrays_made(attempt: tuple[PlanContext, StateSections]) -> int:
        context, target = attempt
        return sum(name in target.model for rule in context.model_rules for name in rule.targets.values())

    return max(attempts(), key=arrays_made)


def _features(module: nn.Module, rule: BoundRule) -> tuple[Features, Features]:
    """How the rule for a module's weight changes its inputs and its outputs."""
    if len(rule.sizes.axes(rule.source)) == 1:  # a norm
        return Features(_order(rule, 0)), Features(_order(rule, 0), rule.scale)
    if isinstance(module, nn.Linear):
        return Features(_order(rule, 1)), Features(_order(rule, 0), rule.scale)
    if is_conv1d(module):
        return Features(_order(rule, 0)), Features(_order(rule, 1), rule.scale)
    return Features(), Features(scale=rule.scale)


def _order(rule: BoundRule, axis: int) -> np.ndarray | None:
    """Where Flax's features come from along one axis of torch's weight, if the rule reorders that."""
    group: Sequence[str] = rule.sizes.axes(rule.source)[axis]
    in_flax = dict.fromkeys([*rule.target.own, *layouts.names(rule.sizes.axes(rule.target))])
    permutation = [group.index(name) for name in in_flax if name in group]
    if permutation == sorted(permutation):
        return None
    lengths = [rule.sizes[name] for name in group]
    return np.arange(np.prod(lengths)).reshape(lengths).transpose(permutation).ravel()
