"""A rule as a source side and a target side. Its inverse swaps them, so nothing else asks which way a rule runs."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from bridge.rules.layouts import Axes
from bridge.rules.patterns import Pattern, placeholders
from bridge.rules.slices import Slice
from bridge.rules.statements import Rule

StackIndex = tuple[str, ...]  # which tensor of a stack: the values of one side's own placeholders
Rescale = Callable[[Any, float, float], Any]  # of a NumPy or JAX array, a factor and an offset


class RuleSide(NamedTuple):
    """The torch half or the JAX half of a rule.

    Attributes:
        pattern: The name.
        axes: This side of the layout.
        shared: The placeholders that both names have, in an order that both sides agree on.
        own: The placeholders that only this name has. Each is an axis on the other side.
        rescale: Gives this side's values from the other side's, under the rule's scale and offset.
        is_torch: Whether it is the torch half.
    """

    pattern: Pattern
    axes: Axes
    shared: tuple[str, ...]
    own: tuple[str, ...]
    rescale: Rescale
    is_torch: bool

    def name(self, shared: Mapping[str, str], index: StackIndex) -> str:
        """The name of one tensor, given the values of the placeholders that both sides have."""
        values = dict(shared)
        values.update(zip(self.own, index, strict=True))
        return self.pattern.format(values)


class DirectedRule(NamedTuple):
    """A rule that runs one way."""

    rule: Rule
    source: RuleSide
    target: RuleSide

    def inverse(self) -> "DirectedRule":
        """The same rule, running the other way."""
        return DirectedRule(self.rule, self.target, self.source)


def sides_of(
    rule: Rule, jax_prefix: str = "", jax_separator: str = "/", named: Mapping[str, int] | None = None
) -> tuple[RuleSide, RuleSide]:
    """The torch side and the JAX side of `rule`. `named` has the sizes that its slices ask for."""
    numbers = {name: Slice.parse(text).numbers(named or {}) for name, text in (rule.slices or {}).items()}
    in_torch = placeholders(rule.torch)
    in_jax = placeholders(rule.jax)
    shared = tuple(name for name in in_torch if name in in_jax)
    only_in_torch = tuple(name for name in in_torch if name not in in_jax)
    only_in_jax = tuple(name for name in in_jax if name not in in_torch)

    choices: dict[str, Sequence[str] | None] = dict.fromkeys([*only_in_torch, *only_in_jax, *numbers])
    for name, size in rule.sizes.items():
        if not isinstance(size, int | str):
            choices[name] = list(size)

    torch_pattern = Pattern(rule.torch, ".", choices, numbers)
    jax_pattern = Pattern(jax_prefix + rule.jax, jax_separator, choices)
    torch_axes, jax_axes = rule._axes()
    return (
        RuleSide(torch_pattern, torch_axes, shared, only_in_torch, _torch_values, is_torch=True),
        RuleSide(jax_pattern, jax_axes, shared, only_in_jax, _jax_values, is_torch=False),
    )


def _jax_values(torch_values: Any, factor: float, offset: float) -> Any:
    scaled = torch_values * factor
    return scaled + offset if offset else scaled  # adding 0.0 would turn -0.0 into 0.0


def _torch_values(jax_values: Any, factor: float, offset: float) -> Any:
    return (jax_values - offset) / factor
