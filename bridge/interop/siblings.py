"""Weighs an inferred layout that no shape can check, as a square matrix's, against the layers of the same type."""

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from bridge.core.box import Shape
from bridge.core.text import folded_lines, listed
from bridge.rules import layouts
from bridge.rules.rule_sides import sides_of
from bridge.rules.statements import Rule

Order = tuple[int, ...]  # torch's axes, in the order that Flax has them


class Weight(NamedTuple):
    name: str
    shape: Shape
    layer: type
    rule: Rule
    is_given: bool  # its rule is the user's
    is_open: bool  # its rule is inferred, and the Flax layer's own type does not confirm it


def weigh(weights: Sequence[Weight]) -> tuple[dict[str, Rule], list[str]]:
    """The inferred rules that the evidence overturns, by torch's names, and a warning for each kind of doubt."""
    kinds: dict[tuple[type, int], list[tuple[Weight, Order]]] = {}
    for weight in weights:
        if order := _order(weight):
            kinds.setdefault((weight.layer, len(order)), []).append((weight, order))
    revised: dict[str, Rule] = {}
    doubts = []
    for members in kinds.values():
        given = dict.fromkeys(order for weight, order in members if weight.is_given)
        inferred = dict.fromkeys(order for weight, order in members if weight.is_open)
        for usual, other in ((usual, other) for usual in inferred for other in given if usual != other):
            rules, warnings = _between(members, usual, other)
            revised |= rules
            doubts += warnings
    return revised, doubts


def _between(members: Sequence[tuple[Weight, Order]], usual: Order, other: Order) -> tuple[dict[str, Rule], list[str]]:
    """Settle the weights that fit both orders. They get the `other` only if every shape that can tell says so."""

    def fits_both(weight: Weight) -> bool:
        return all(weight.shape[one] == weight.shape[two] for one, two in zip(usual, other, strict=True))

    doubtful = [weight for weight, order in members if weight.is_open and order == usual and fits_both(weight)]
    if not doubtful:
        return {}, []
    telling = {order for weight, order in members if not fits_both(weight)}
    agreeing = [weight for weight, order in members if weight.is_given and order == usual]
    witness = next(weight.name for weight, order in members if weight.is_given and order == other)
    names = listed(folded_lines(weight.name for weight in doubtful))
    doubt = f"The shape of {names} fits two layouts, and your rule for {witness} has the one that is unusual"
    doubt += f" for a {doubtful[0].layer.__name__}."
    if telling == {other} and not agreeing:
        rules = {weight.name: _reordered(weight.rule, other) for weight in doubtful}
        return rules, [f"{doubt} That one is taken. If it is wrong, give {_spelled(doubtful[0].rule)} or the like."]
    example = _spelled(_reordered(doubtful[0].rule, other))
    return {}, [f"{doubt} The usual one is taken. If it is wrong, give {example} or the like."]


def _order(weight: Weight) -> Order | None:
    """The order of a weight's axes in Flax, if its rule does nothing to them but reorder and stack."""
    torch, jax = sides_of(weight.rule)
    rank = len(weight.shape)
    if rank < 2 or jax.own or weight.rule.flip:
        return None
    hidden = rank - len(torch.axes) + 1
    before = layouts.spelled_out(torch.axes, hidden)
    after = [group for group in layouts.spelled_out(jax.axes, hidden) if not set(group) <= set(torch.own)]
    if len(before) != rank or sorted(before) != sorted(after):
        return None
    return tuple(before.index(group) for group in after)


def _reordered(rule: Rule, order: Order) -> Rule:
    axes = "abcdefghijklmnopqrstuvwxyz"
    stacked = sides_of(rule)[0].own
    names = [axis for axis in axes if axis not in stacked][: len(order)]
    return replace(rule, layout=f"{' '.join(names)} -> {' '.join([*stacked, *(names[axis] for axis in order)])}")


def _spelled(rule: Rule) -> str:
    return f"Rule({', '.join(json.dumps(text) for text in (rule.torch, rule.jax, rule.layout) if text)})"
