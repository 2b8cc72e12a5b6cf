"""Matches names to rules, so that each tensor has exactly one, in both directions."""

import copy
from collections.abc import Iterable, Mapping, Sequence

from bridge.core.box import Shape
from bridge.core.errors import BridgeError, Problems
from bridge.rules.bound_rules import BoundRule
from bridge.rules.rule_sides import RuleSide, StackIndex, sides_of
from bridge.rules.statements import Rule
from bridge.rules.suggestions import Names, Neighbours, fitting_rules, one_sided


class Matcher:
    """Rules, turned to face one direction. With `collections`, JAX names outside "params" begin with theirs."""

    def __init__(self, rules: Sequence[Rule], forward: bool, collections: bool = False, separator: str = "/") -> None:
        self.forward = forward
        self.failed: list[BoundRule] = []
        self._rules: list[tuple[Rule, RuleSide, RuleSide]] = []
        for rule in rules:
            prefix = f"{rule.collection}/" if collections and rule.collection not in (None, "params") else ""
            torch, jax = sides_of(rule, prefix, separator)
            self._rules.append((rule, torch, jax) if forward else (rule, jax, torch))
        # Inferred rules name each tensor outright, and there can be tens of thousands.
        self._literal: tuple[dict[str, list[int]], ...] = ({}, {})
        self._general: tuple[list[int], ...] = ([], [])
        for number, (_, *pair) in enumerate(self._rules):
            for side, end in enumerate(pair):
                (
                    self._general[side] if end.pattern.names else self._literal[side].setdefault(end.pattern.text, [])
                ).append(number)

    def _matching(self, name: str, side: int) -> list[tuple[int, dict[str, str]]]:
        numbers = [*self._literal[side].get(name, ()), *self._general[side]]
        found = [(number, self._rules[number][1:][side].pattern.match(name)) for number in numbers]
        return [(number, values) for number, values in found if values is not None]

    def takes(self, name: str) -> bool:
        return bool(self._matching(name, 0))

    def gives(self, name: str) -> bool:
        return bool(self._matching(name, 1))

    def rule_for(self, name: str) -> Rule | None:
        """The first rule that takes `name`."""
        return next((self._rules[number][0] for number, _ in self._matching(name, 0)), None)

    def targets_of(self, name: str) -> list[str]:
        """What `name` becomes, by the rules that make one tensor of it."""
        found = [(self._rules[number][2], values) for number, values in self._matching(name, 0)]
        return [target.pattern.format(values) for target, values in found if not target.own]

    def made_from(self, sources: Iterable[str], targets: Iterable[str]) -> list[str]:
        """Those of `targets` that one of `sources` would go into."""
        moves = {move for name in sources for move in self._moves_of(name, 0)}
        return [name for name in targets if moves.intersection(self._moves_of(name, 1))] if moves else []

    def _moves_of(self, name: str, side: int) -> list[tuple]:
        """The rule, and the values of the placeholders on both its sides, for each move that `name` could be in."""
        moves = []
        for number, values in self._matching(name, side):
            own = self._rules[number][1:][side].own
            moves.append((number, *sorted(pair for pair in values.items() if pair[0] not in own)))
        return moves

    def reversed(self) -> "Matcher":
        """The same rules, facing the other way."""
        other = copy.copy(self)
        other.forward, other.failed = not self.forward, []
        other._rules = [(rule, target, source) for rule, source, target in self._rules]
        other._literal, other._general = self._literal[::-1], self._general[::-1]
        return other

    def has_failed(self, name: str) -> bool:
        """Whether a move that would have made `name` is among the problems."""
        found = ((move, move.target.pattern.match(name)) for move in self.failed)
        return any(values is not None and move.shared.items() <= values.items() for move, values in found)

    def _clash(self, found: Iterable[tuple[int, object]], side: int) -> str:
        texts = " and ".join(f'"{self._rules[number][1:][side].pattern.text}"' for number, _ in found)
        return f"two rules match, {texts}. Narrow one of them."

    def bind(
        self, shapes: Mapping[str, Shape], like: Mapping[str, Shape], named: dict[str, int], problems: Problems
    ) -> list[BoundRule]:
        """The moves for tensors of these `shapes`. `like` gives the targets' shapes, where they are known."""
        moves: dict[tuple, BoundRule] = {}
        matching = {name: self._matching(name, 0) for name in shapes}
        unmatched = self._unmatched([name for name, found in matching.items() if not found], shapes, like)
        for name, found in matching.items():
            if len(found) != 1:
                problems.add(name, self._clash(found, 0) if found else unmatched[name])
                continue
            ((number, values),) = found
            rule, source, target = self._rules[number]
            member = tuple(values.pop(own) for own in source.own)
            move = moves.setdefault(
                (number, *sorted(values.items())), BoundRule(rule, source, target, self.forward, values)
            )
            move.sources[member] = name

        hints: dict[tuple, dict[StackIndex, Shape]] = {}
        for name, shape in like.items():
            for number, values in self._matching(name, 1):
                member = tuple(values.pop(own) for own in self._rules[number][2].own)
                hints.setdefault((number, *sorted(values.items())), {})[member] = shape

        unsolved, known = dict(moves), -1
        faults: dict[tuple, str] = {}
        while known < (known := len(named)):  # a size that one rule finds may be what another lacks
            for key, move in list(unsolved.items()):
                try:
                    move.solve(shapes, hints.get(key, {}), named)
                    del unsolved[key]
                except BridgeError as error:
                    faults[key] = str(error)
        for key, move in unsolved.items():
            problems.add(move.name, faults[key])
            self.failed.append(move)

        made: dict[str, str] = {}
        for move in moves.values():
            for name in move.targets.values():
                if len(found := self._matching(name, 1)) > 1:
                    problems.add(name, "there would be no way back: " + self._clash(found, 1))
                elif made.setdefault(name, move.name) != move.name:
                    problems.add(name, f"both {made[name]} and {move.name} would become it.")
        return [move for key, move in moves.items() if key not in unsolved]

    def _unmatched(
        self, names: Sequence[str], shapes: Mapping[str, Shape], like: Mapping[str, Shape]
    ) -> dict[str, str]:
        """What to say of each of the `names` that no rule matches."""
        if not names:
            return {}
        ours, theirs = (".", "/") if self.forward else ("/", ".")
        free = [name for name in like if not self.gives(name)]
        fitting = fitting_rules(Names(shapes, names, ours), Names(like, free, theirs))
        patterns = Neighbours(source.pattern.text for _, source, _ in self._rules)
        faults = {}
        for name in names:
            if name in fitting:
                faults[name] = f"no rule matches. {fitting[name]}"
                continue
            skip, near = one_sided("Skip", ours, name), patterns.nearest(name, "nearest rule")
            faults[name] = f"no rule matches. Add a Rule, a Tie if it is tied to another, or {skip}.{near}"
        return faults
