"""Matches names to rules, so that each tensor has exactly one, in both directions."""

from collections.abc import Iterable, Mapping, Sequence

from bridge.core.box import Shape
from bridge.core.errors import BridgeError, Problems, closest, nearest
from bridge.mapping.ends import End, Member, ends
from bridge.mapping.moves import Move
from bridge.mapping.rules import Rule


class Matcher:
    """Rules, turned to face one direction. With `collections`, JAX names outside "params" begin with theirs."""

    def __init__(self, rules: Sequence[Rule], forward: bool, collections: bool = False, separator: str = "/") -> None:
        self.forward = forward
        self.failed: list[Move] = []
        self._rules: list[tuple[Rule, End, End]] = []
        for rule in rules:
            prefix = f"{rule.collection}/" if collections and rule.collection not in (None, "params") else ""
            torch, jax = ends(rule, prefix, separator)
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

    def targets_of(self, name: str) -> list[str]:
        """What `name` becomes, by the rules that make one tensor of it."""
        found = [(self._rules[number][2], values) for number, values in self._matching(name, 0)]
        return [target.pattern.format(values) for target, values in found if not target.own]

    def has_failed(self, name: str) -> bool:
        """Whether a move that would have made `name` is among the problems."""
        found = ((move, move.target.pattern.match(name)) for move in self.failed)
        return any(values is not None and move.shared.items() <= values.items() for move, values in found)

    def _clash(self, found: Iterable[tuple[int, object]], side: int) -> str:
        texts = " and ".join(f'"{self._rules[number][1:][side].pattern.text}"' for number, _ in found)
        return f"two rules match, {texts}. Narrow one of them."

    def bind(
        self, shapes: Mapping[str, Shape], like: Mapping[str, Shape], named: dict[str, int], problems: Problems
    ) -> list[Move]:
        """The moves for tensors of these `shapes`. `like` gives the targets' shapes, where they are known."""
        moves: dict[tuple, Move] = {}
        for name in shapes:
            found = self._matching(name, 0)
            if len(found) != 1:
                problems.add(name, self._clash(found, 0) if found else self._unmatched(name, shapes[name], like))
                continue
            ((number, values),) = found
            rule, source, target = self._rules[number]
            member = tuple(values.pop(own) for own in source.own)
            move = moves.setdefault((number, *sorted(values.items())), Move(rule, source, target, self.forward, values))
            move.sources[member] = name

        hints: dict[tuple, dict[Member, Shape]] = {}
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

    def _unmatched(self, name: str, shape: Shape, like: Mapping[str, Shape]) -> str:
        near = nearest(name, [source.pattern.text for _, source, _ in self._rules]).replace("is", "rule is", 1)
        free = [other for other, found in like.items() if sorted(found) == sorted(shape) and not self.gives(other)]
        if other := closest(name.replace(".", "/") if self.forward else name.replace("/", "."), free):
            pair = (name, other) if self.forward else (other, name)
            layout = ', "o i -> i o"' * (len(shape) == 2 and like[other] != shape)
            return f'no rule matches. Rule("{pair[0]}", "{pair[1]}"{layout}) would fit its shape.'
        return f"no rule matches. Add a Rule, a Skip, or a Tie if it is tied to another.{near}"
