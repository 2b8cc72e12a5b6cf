"""The two sides of a rule, in a form that does not care which is the source."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from bridge.rules.layouts import Axes
from bridge.rules.patterns import Pattern, placeholders
from bridge.rules.statements import Rule

StackIndex = tuple[str, ...]  # the values of one end's own placeholders


class RuleSide(NamedTuple):
    """Its `own` placeholders are in its name only, and are axes at the other end."""

    pattern: Pattern
    axes: Axes
    own: tuple[str, ...]

    def name(self, shared: Mapping[str, str], member: StackIndex) -> str:
        return self.pattern.format({**shared, **dict(zip(self.own, member, strict=True))})


def sides_of(rule: Rule, jax_prefix: str = "", jax_separator: str = "/") -> tuple[RuleSide, RuleSide]:
    """The torch end and the JAX end."""
    in_torch, in_jax = placeholders(rule.torch), placeholders(rule.jax)
    choices: dict[str, Sequence[str] | None] = dict.fromkeys(in_torch.keys() ^ in_jax.keys())
    choices |= {name: list(size) for name, size in rule.sizes.items() if not isinstance(size, int | str)}
    left, right = rule._axes()
    torch, jax = Pattern(rule.torch, ".", choices), Pattern(jax_prefix + rule.jax, jax_separator, choices)
    return (
        RuleSide(torch, left, tuple(name for name in in_torch if name not in in_jax)),
        RuleSide(jax, right, tuple(name for name in in_jax if name not in in_torch)),
    )
