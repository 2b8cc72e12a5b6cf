"""Groups tensors into families: the same tensor in each of a model's repeated blocks."""

import itertools
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from bridge.core.box import Shape
from bridge.interop.inference import words
from bridge.interop.inference.arrangements import PART, STACKS
from bridge.rules.patterns import INDEX

_PROJECTIONS = ("query", "key", "value")


@dataclass(frozen=True)
class Family:
    """Names that differ only in their blocks' numbers.

    Attributes:
        names: They, in the order of those numbers. With `labels`, each has a placeholder for the label.
        varying: Which of the numbers in a name those are, counted from 0.
        labels: The query's, key's and value's names, if it stands for those three families at once.
    """

    names: tuple[str, ...]
    varying: tuple[int, ...]
    labels: tuple[str, ...] = ()

    def spelled_out(self, name: str) -> list[str]:
        """The tensors that one of `names` stands for."""
        return [name.replace(f"{{{PART}}}", label) for label in self.labels] or [name]

    @property
    def tensors(self) -> list[str]:
        """All that it stands for."""
        return [tensor for name in self.names for tensor in self.spelled_out(name)]

    def stacks(self, count: int) -> tuple[Shape, list[tuple[str, Sequence[str]]]] | None:
        """The names as `count` stacks, if their last numbers allow that.

        Returns:
            The lengths of the stacked axes, and for each stack its name with placeholders, and its members.
        """
        if count == len(self.names):
            return (), [(name, [name]) for name in self.names]
        for depth in range(1, min(len(self.varying), len(STACKS)) + 1):
            positions = self.varying[-depth:]
            indices = [tuple(numbers_in(name)[position] for position in positions) for name in self.names]
            lengths = tuple(max(column) + 1 for column in zip(*indices, strict=True))
            size = math.prod(lengths)
            if size * count == len(indices) and indices == list(itertools.product(*map(range, lengths))) * count:
                stacks = [self.names[start : start + size] for start in range(0, len(self.names), size)]
                return lengths, [(_with_placeholders(stack[0], positions), stack) for stack in stacks]
        return None


def numbers_in(name: str) -> tuple[int, ...]:
    """The numbers that stand alone in a name, as a layer's does."""
    return tuple(map(int, INDEX.findall(name)))


def _with_placeholders(name: str, positions: Sequence[int]) -> str:
    placeholders = {position: f"{{{stack}}}" for position, stack in zip(positions, STACKS, strict=False)}
    counter = itertools.count()
    return INDEX.sub(lambda match: placeholders.get(next(counter), match[0]), name)


def families(names: Iterable[str], layers_repeat: bool) -> list[Family]:
    """The families of `names`, in the order that they come, but with numbered layers by their numbers.

    A number in a layer's own name, as in `ln_1` or `Dense_0`, mostly tells it from another kind of layer. With
    `layers_repeat`, it counts as a block's.
    """
    members: dict[str, list[str]] = {}
    for name in names:
        blocks = name if layers_repeat else words.parent_of(words.parted(name).layer)
        members.setdefault(INDEX.sub("\0", blocks) + name[len(blocks) :], []).append(name)

    firsts: dict[str, int] = {}
    for position, outline in enumerate(members):
        firsts.setdefault(_without_digits(outline), position)
    ordered = sorted(members, key=lambda outline: (firsts[_without_digits(outline)], _digits(outline)))
    return [_family(members[outline]) for outline in ordered]


def _without_digits(name: str) -> str:
    return re.sub(r"\d+", "", name)


def _digits(name: str) -> list[int]:
    return list(map(int, re.findall(r"\d+", name)))


def _family(names: Iterable[str]) -> Family:
    ordered = sorted(names, key=numbers_in)
    columns = enumerate(zip(*map(numbers_in, ordered), strict=True))
    return Family(tuple(ordered), tuple(position for position, column in columns if len(set(column)) > 1))


def projections(singles: Iterable[Family]) -> Iterator[Family]:
    """A family for each query, key and value that lie side by side, which torch may have fused."""
    found: dict[tuple[str, ...], dict[str, tuple[str, Family]]] = {}
    for family in singles:
        layer = words.parted(family.names[0]).layer
        own = words.own_words(layer)
        if len(own) == 1 and own[0] in _PROJECTIONS:
            label = re.split(r"[./]", layer)[-1]
            found.setdefault(tuple(map(_with_part, family.names)), {})[own[0]] = label, family
    for names, parts in found.items():
        if len(parts) == len(_PROJECTIONS):
            labels = tuple(parts[projection][0] for projection in _PROJECTIONS)
            yield Family(names, parts["query"][1].varying, labels)


def _with_part(name: str) -> str:
    layer = words.parted(name).layer
    return re.sub(r"[^./]*$", f"{{{PART}}}", layer, count=1) + name[len(layer) :]
