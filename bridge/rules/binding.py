"""Matches names to rules, so that each tensor has exactly one, in both directions."""

import copy
import json
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from bridge.core.box import Shape
from bridge.core.errors import BridgeError, Problems
from bridge.rules.bound_rules import BoundRule
from bridge.rules.patterns import Pattern, steps_of
from bridge.rules.rule_sides import DirectedRule, RuleSide, StackIndex, sides_of
from bridge.rules.statements import Rule
from bridge.rules.suggestions import Names, Neighbours, fitting_rules, one_sided

# Which tensors are taken together: a rule's number, and the values of the placeholders that both its names have.
_Binding = tuple[int, tuple[str, ...]]


class _Match(NamedTuple):
    """A name that fits one side of a rule."""

    number: int  # of the rule
    side: RuleSide
    values: dict[str, str]  # of all that side's placeholders

    def shared(self) -> dict[str, str]:
        """The values of the placeholders that the other side has too."""
        return {name: self.values[name] for name in self.side.shared}

    def stack_index(self) -> StackIndex:
        """The values of the placeholders that only this side has."""
        return tuple([self.values[name] for name in self.side.own])

    def binding(self) -> _Binding:
        """What this name has in common with all the others that the rule takes or makes with it."""
        return self.number, tuple([self.values[name] for name in self.side.shared])


class _SideTable:
    """The same side of every rule, for looking names up. Messages spell its names with `separator`."""

    def __init__(self, sides: Sequence[RuleSide], separator: str, fallbacks: Collection[int]) -> None:
        self.separator = separator
        self._fallbacks = fallbacks
        self._sides = sides
        # Inferred rules name each tensor outright, and there can be tens of thousands.
        self._literal: dict[str, list[int]] = {}
        # Any other is filed under its rarest step, which a name must have to match it, or under "" if it has none.
        self._by_step: dict[str, list[int]] = {}
        uses = Counter(step for side in sides for step in side.pattern.fixed_steps)
        for number, side in enumerate(sides):
            if side.pattern.names:
                step = min(side.pattern.fixed_steps, key=uses.__getitem__, default="")
                self._by_step.setdefault(step, []).append(number)
            else:
                self._literal.setdefault(side.pattern.text, []).append(number)

    def matches(self, name: str) -> list[_Match]:
        """Every rule whose side fits `name`. A fallback counts only if no other does."""
        matches = []
        for number in self._candidates(name):
            side = self._sides[number]
            values = side.pattern.match(name)
            if values is not None:
                matches.append(_Match(number, side, values))
        if len(matches) < 2:
            return matches
        return [match for match in matches if match.number not in self._fallbacks] or matches

    def _candidates(self, name: str) -> list[int]:
        """The rules that may fit `name`: those that spell it out, and then the others in order."""
        general: list[int] = []
        for step in self._by_step.keys() & ["", *steps_of(name)]:
            general += self._by_step[step]
        general.sort()
        return [*self._literal.get(name, ()), *general]


class _Failures:
    """The bound rules whose faults have been reported, filed so that thousands of them are quick to search."""

    def __init__(self) -> None:
        self._names: set[str] = set()  # the targets that have no placeholder
        self._values: dict[tuple[Pattern, tuple[str, ...]], set[tuple[str, ...]]] = {}  # of the shared placeholders

    def add(self, bound: BoundRule) -> None:
        """Record one."""
        pattern, shared = bound.target.pattern, bound.target.shared
        if pattern.names:
            values = tuple(bound.shared[name] for name in shared)
            self._values.setdefault((pattern, shared), set()).add(values)
        else:
            self._names.add(pattern.text)

    def would_make(self, name: str) -> bool:
        """Whether one of them would have made `name`."""
        for (pattern, shared), failed in self._values.items():
            values = pattern.match(name)
            if values is not None and tuple(values[key] for key in shared) in failed:
                return True
        return name in self._names


class Matcher:
    """A list of rules that all run one way.

    Args:
        rules: The rules.
        forward: True for torch to JAX, and False for the inverse.
        collections: Whether a JAX name outside "params" begins with its Linen collection.
        separator: What joins the steps of a JAX name.
        named: The sizes that the rules' slices ask for. A bound that is not among them is left open.
    """

    def __init__(
        self,
        rules: Sequence[Rule],
        forward: bool,
        collections: bool = False,
        separator: str = "/",
        named: Mapping[str, int] | None = None,
    ) -> None:
        self._failures = _Failures()
        self._rules: list[DirectedRule] = []
        for rule in rules:
            is_prefixed = collections and rule.collection not in (None, "params")
            prefix = f"{rule.collection}/" if is_prefixed else ""
            self._rules.append(DirectedRule(rule, *sides_of(rule, prefix, separator, named)))
        fallbacks = {number for number, rule in enumerate(rules) if rule.fallback}
        self._sources = _SideTable([rule.source for rule in self._rules], ".", fallbacks)
        self._targets = _SideTable([rule.target for rule in self._rules], "/", fallbacks)
        if not forward:
            self._invert()

    def _invert(self) -> None:
        self._rules = [rule.inverse() for rule in self._rules]
        self._sources, self._targets = self._targets, self._sources

    def reversed(self) -> "Matcher":
        """The same rules, running the other way."""
        other = copy.copy(self)
        other._failures = _Failures()
        other._invert()
        return other

    def takes(self, name: str) -> bool:
        """Whether a rule has `name` as its source."""
        return bool(self._sources.matches(name))

    def gives(self, name: str) -> bool:
        """Whether a rule has `name` as its target."""
        return bool(self._targets.matches(name))

    def rule_for(self, name: str) -> Rule | None:
        """The first rule that takes `name`."""
        matches = self._sources.matches(name)
        if not matches:
            return None
        return self._rules[matches[0].number].rule

    def targets_of(self, name: str) -> list[str]:
        """What `name` becomes, by the rules that make one tensor of it."""
        names = []
        for match in self._sources.matches(name):
            target = self._rules[match.number].target
            if not target.own:
                names.append(target.pattern.format(match.values))
        return names

    def made_from(self, sources: Iterable[str], targets: Iterable[str]) -> list[str]:
        """Those of `targets` that one of `sources` would go into."""
        bindings: set[_Binding] = set()
        for name in sources:
            bindings.update(match.binding() for match in self._sources.matches(name))
        if not bindings:
            return []

        made = []
        for name in targets:
            if any(match.binding() in bindings for match in self._targets.matches(name)):
                made.append(name)
        return made

    def record_failure(self, bound: BoundRule) -> None:
        """Say that a fault of this rule is among the problems."""
        self._failures.add(bound)

    def has_failed(self, name: str) -> bool:
        """Whether a rule that would have made `name` is among the problems."""
        return self._failures.would_make(name)

    def bind(
        self, shapes: Mapping[str, Shape], like: Mapping[str, Shape], named: dict[str, int], problems: Problems
    ) -> list[BoundRule]:
        """Give each tensor its rule, and solve the rules' sizes.

        Args:
            shapes: The source tensors' shapes, by name.
            like: The targets' shapes, where they are known.
            named: The sizes that rules may ask for by name. Those that are solved here are added to it.
            problems: Receives every fault.

        Returns:
            The bound rules that could be solved.
        """
        bound_rules, contested = self._bind_sources(shapes, like, problems)
        faults = _solve_all(bound_rules, shapes, self._target_shapes(like), named)
        for binding, fault in faults.items():
            if binding not in contested:  # the gap in such a stack is the clash, which has been reported
                problems.add(bound_rules[binding].name, fault)
            self.record_failure(bound_rules[binding])
        self._check_way_back(bound_rules.values(), problems)
        return [bound for binding, bound in bound_rules.items() if binding not in faults]

    def _bind_sources(
        self, shapes: Mapping[str, Shape], like: Mapping[str, Shape], problems: Problems
    ) -> tuple[dict[_Binding, BoundRule], set[_Binding]]:
        """Group the source tensors under their rules, and find the groups that lack one since two rules match it."""
        matches_of = {name: self._sources.matches(name) for name in shapes}
        unmatched = [name for name, matches in matches_of.items() if not matches]
        advice = self._advice_for_unmatched(unmatched, shapes, like)

        bound_rules: dict[_Binding, BoundRule] = {}
        contested: set[_Binding] = set()
        for name, matches in matches_of.items():
            if not matches:
                problems.add(name, f"no rule matches. {advice[name]}")
            elif len(matches) > 1:
                problems.add(name, self._clash(matches))
                contested.update(match.binding() for match in matches)
            else:
                (match,) = matches
                binding = match.binding()
                if binding not in bound_rules:
                    rule, source, target = self._rules[match.number]
                    bound_rules[binding] = BoundRule(rule, source, target, match.shared())
                bound_rules[binding].sources[match.stack_index()] = name
        return bound_rules, contested

    def _target_shapes(self, like: Mapping[str, Shape]) -> dict[_Binding, dict[StackIndex, Shape]]:
        """The template's shapes, grouped as the sources are."""
        shapes: dict[_Binding, dict[StackIndex, Shape]] = {}
        for name, shape in like.items():
            for match in self._targets.matches(name):
                stack = shapes.setdefault(match.binding(), {})
                stack[match.stack_index()] = shape
        return shapes

    def _check_way_back(self, bound_rules: Iterable[BoundRule], problems: Problems) -> None:
        """Each target must match one rule, and be made once."""
        makers: dict[str, str] = {}
        for bound in bound_rules:
            maker = bound.name
            for name in bound.targets.values():
                matches = self._targets.matches(name)
                if len(matches) > 1:
                    problems.add(name, f"there would be no way back: {self._clash(matches)}")
                elif makers.setdefault(name, maker) != maker:
                    problems.add(name, f"both {makers[name]} and {maker} would become it.")
                elif matches and self._rules[matches[0].number].rule is not bound.rule:
                    other = matches[0].side.pattern.text
                    problems.add(name, f'a fallback would make it of {maker}, but the rule for "{other}" has it.')

    def _clash(self, matches: Sequence[_Match]) -> str:
        rules = [self._rules[match.number].rule for match in matches]
        if all(rule.slices for rule in rules):
            remedy = "Their slices overlap. Change them so that each number is in only one."
        elif rules[0].fallback:
            remedy = "Narrow one of them, or take fallback off the narrower."
        else:
            remedy = "Narrow one of them, or give the wider one fallback=True."
        return f"two rules match, {' and '.join(map(_shown, rules))}. {remedy}"

    def idle(self, names: Iterable[str]) -> list[DirectedRule]:
        """The rules that match none of `names`, fallbacks apart."""
        used = {match.number for name in names for match in self._sources.matches(name)}
        unused = [rule for number, rule in enumerate(self._rules) if number not in used]
        return [rule for rule in unused if not rule.rule.fallback]

    def lacking(self, names: Iterable[str]) -> list[str]:
        """The source patterns of the `expected` rules that match none of `names`. Those of one torch name are one."""
        expected = {rule.rule.torch: rule.source.pattern.text for rule in self._rules if rule.rule.expected}
        for name in names:
            if not expected:
                break
            for match in self._sources.matches(name):
                expected.pop(self._rules[match.number].rule.torch, None)
        return list(expected.values())

    def _advice_for_unmatched(
        self, names: Sequence[str], shapes: Mapping[str, Shape], like: Mapping[str, Shape]
    ) -> dict[str, str]:
        """What to suggest for each of the `names` that no rule matches."""
        if not names:
            return {}
        unfilled = [name for name in like if not self.gives(name)]
        source = Names(shapes, names, self._sources.separator)
        target = Names(like, unfilled, self._targets.separator)
        advice = fitting_rules(source, target)

        patterns = Neighbours(rule.source.pattern.text for rule in self._rules)
        for name in names:
            if name not in advice:
                skip = one_sided("Skip", source.separator, name)
                nearest = patterns.nearest(name, "nearest rule")
                advice[name] = f"Add a Rule, a Tie if it is tied to another, or {skip}.{nearest}"
                if source.separator == "/" and "." in name and self.takes(name.replace(".", "/")):
                    advice[name] = "Its name has dots where a rule has slashes. Spell it in the rule as it is here."
        return advice


def _shown(rule: Rule) -> str:
    """A rule, with as many of its fields as tell it from another that matches the same names."""
    arguments = [f'"{rule.torch}"', f'"{rule.jax}"']
    if rule.slices:
        arguments.append(f"slices={json.dumps(dict(rule.slices))}")
    return f"Rule({', '.join(arguments)})"


def _solve_all(
    bound_rules: Mapping[_Binding, BoundRule],
    shapes: Mapping[str, Shape],
    target_shapes: Mapping[_Binding, Mapping[StackIndex, Shape]],
    named: dict[str, int],
) -> dict[_Binding, str]:
    """Solve every rule that can be solved, and return the faults of the others.

    A named size that one rule finds may be what another lacks, so this goes on until no more are found.
    """
    unsolved = list(bound_rules)
    while True:
        known_before = len(named)
        faults = {}
        for binding in unsolved:
            try:
                bound_rules[binding].solve(shapes, target_shapes.get(binding, {}), named)
            except BridgeError as error:
                faults[binding] = str(error)
        if len(named) == known_before:
            return faults
        unsolved = list(faults)
