"""The layouts under which a torch tensor of one shape could be a JAX array of another."""

import math
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

from bridge.core.box import Shape
from bridge.rules import layouts

Order = tuple[int, ...]  # torch's axes, in the order that JAX has them
PART = "part"  # the placeholder for the parts of a fused projection
STACKS = ("stack", "stack1")  # those for stacked tensors


class Arrangement(NamedTuple):
    """One such layout.

    Attributes:
        order: How it permutes the axes. Those of length 1 count only if it does nothing else.
        layout: The einops pattern, or None if the tensor is unchanged.
        sizes: The lengths of the axes that it splits off.
        flip: The axes that it reverses, as Flax's ConvTranspose needs.
    """

    order: Order
    layout: str | None
    sizes: dict[str, int]
    flip: Sequence[str]


@lru_cache(maxsize=4096)
def arrangements(torch: Shape, jax: Shape, stacked: Shape = (), parts: int = 1) -> list[Arrangement]:
    """All that fit, and that give different results.

    Args:
        torch: The shape of a torch tensor.
        jax: That of a JAX array.
        stacked: The lengths of the axes along which the array stacks such tensors.
        parts: How many such arrays the tensor is cut into.
    """
    if math.prod(torch) * math.prod(stacked) != math.prod(jax) * parts or len(stacked) > len(STACKS):
        return []
    position = _stack_position(jax, stacked)
    if position is None:
        return []
    one = (*jax[:position], *jax[position + len(stacked) :])

    found: dict[Order, Arrangement] = {}
    for fused in _fused_axes(torch, parts):
        part = tuple(length // parts if axis == fused else length for axis, length in enumerate(torch))
        for order, before, after, sizes in _permutations(part, one) or _regroupings(part, one):
            if fused is not None:
                before[fused] = [PART, *before[fused]]
            after[position:position] = STACKS[: len(stacked)]
            effect = tuple(axis for axis in order if torch[axis] > 1)
            is_transposed_convolution = len(torch) > 2 and order == (*range(2, len(torch)), 0, 1)
            flip = [name for group in before[2:] for name in group] if is_transposed_convolution else []
            found.setdefault(effect, Arrangement(order, _pattern(before, after), sizes, flip))
    return list(found.values())


def _stack_position(jax: Shape, stacked: Shape) -> int | None:
    """A scan stacks on the first axis, and MaxText on the second."""
    return next((at for at in (0, 1) if jax[at : at + len(stacked)] == stacked), None)


def _fused_axes(torch: Shape, parts: int) -> Sequence[int | None]:
    if parts == 1:
        return [None]
    return [axis for axis in range(min(len(torch), 2)) if torch[axis] % parts == 0]


def usual_order(rank: int) -> Order:
    """How Flax lays out a Linear's or a convolution's kernel."""
    return (*range(2, rank), 1, 0) if rank >= 2 else tuple(range(rank))


def channels_last(rank: int) -> Order:
    """How Flax lays out a parameter that has an image's shape."""
    return (*range(1, rank), 0)


def _orders(rank: int) -> list[Order]:
    """The orders of Flax's layers, of torch's, of a transposed convolution, of stacked experts, and of an image."""
    orders = [usual_order(rank), tuple(range(rank))]
    if rank > 2:
        orders += [(*range(2, rank), 0, 1), (*range(rank - 2), rank - 1, rank - 2), channels_last(rank)]
    return list(dict.fromkeys(orders))


def _axis_names(rank: int) -> list[str]:
    window = list("dhw"[-(rank - 2) :]) if 2 < rank <= 5 else [f"k{axis}" for axis in range(2, rank)]
    return ["o", "i", *window][:rank]


_Sides = tuple[Order, list[list[str]], list[str], dict[str, int]]  # an order, torch's groups, JAX's axes, and sizes


def _permutations(torch: Shape, jax: Shape) -> list[_Sides]:
    names = _axis_names(len(torch))
    fitting = [order for order in _orders(len(torch)) if tuple(torch[axis] for axis in order) == jax]
    if len([length for length in torch if length > 1]) < 2:  # no order moves anything, so none is best
        fitting.sort()
    return [(order, [[name] for name in names], [names[axis] for axis in order], {}) for order in fitting]


def _regroupings(torch: Shape, jax: Shape) -> Iterator[_Sides]:
    """The layouts that split axes, as into heads, or that add and drop axes of length 1."""
    names = _axis_names(len(torch))
    for order in _orders(len(torch)):
        runs = _runs([torch[axis] for axis in order], [length for length in jax if length != 1])
        if runs is None:
            continue
        before: list[list[str]] = [[] for _ in torch]
        sizes: dict[str, int] = {}
        for axis, run in zip(order, runs, strict=True):
            before[axis] = [f"{names[axis]}{number}" if len(run) > 1 else names[axis] for number in range(len(run))]
            if len(run) > 1:
                sizes.update(zip(before[axis], run, strict=True))
        long_axes = iter([name for axis in order for name in before[axis]])
        yield order, before, ["1" if length == 1 else next(long_axes) for length in jax], sizes


def _runs(products: Sequence[int], lengths: Sequence[int]) -> list[list[int]] | None:
    """`lengths` in consecutive runs that have these products, if there are such."""
    remaining = list(lengths)
    runs = []
    for product in products:
        run: list[int] = []
        while remaining and math.prod(run) < product:
            run.append(remaining.pop(0))
        if math.prod(run) != product:
            return None
        runs.append(run)
    return None if remaining else runs


def _pattern(before: Sequence[Sequence[str]], after: Sequence[str]) -> str | None:
    torch = layouts.show(tuple(map(tuple, before)))
    jax = " ".join(after)
    return None if torch == jax else f"{torch} -> {jax}"
