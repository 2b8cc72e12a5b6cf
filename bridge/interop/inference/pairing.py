"""Pairs torch's tensors with JAX's arrays: by their names where those agree, and else by structure and shape."""

import math
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from bridge.core.box import Shape
from bridge.interop.inference import words
from bridge.interop.inference.arrangements import Arrangement, arrangements, usual_order
from bridge.interop.inference.families import Family, families, numbers_in, projections
from bridge.interop.inference.models import Models
from bridge.planning.sections import Framework
from bridge.rules.patterns import INDEX, can_be_spelled

BY_STRUCTURE = "the names differ, and were paired by their words and shapes"
BY_ORDER = "other arrays fit as well, so it was paired by its place among them"
FUSED = "it was taken for the query, the key and the value, one after another"
STATISTICS = "batch_stats/"

_SAME_LAYER = 10.0  # what counts towards a pair's score, beside the likeness of its names, which is at most 2
_SAME_PARENT = 0.5
_SAME_LEAVES = 0.25
_USUAL_LAYOUT = 0.01  # which only breaks a tie
_OTHER_BIAS = -3.0  # a matrix fits the layer that undoes it too, but their biases differ in size


class Pair(NamedTuple):
    """What is to become one rule.

    Attributes:
        torch: Its torch name, with placeholders if it stacks.
        sources: The tensors that this stands for.
        jax: Its JAX name, with a placeholder if there are `labels`.
        targets: The arrays that this stands for.
        labels: The parts that a fused tensor is cut into.
        arrangements: The layouts that fit.
        guess: Why the pair is not certain, if it is not.
    """

    torch: str
    sources: Sequence[str]
    jax: str
    targets: Sequence[str]
    labels: Sequence[str]
    arrangements: list[Arrangement]
    guess: str = ""


class Pairing:
    """Pairs what is still open in two models. Each method takes what it pairs out of `torch` and `jax`.

    Attributes:
        torch: The tensors that have no counterpart yet.
        jax: The arrays that have none.
        misfits: The tensors and arrays that have the same name, and shapes that no layout fits.
    """

    def __init__(self, models: Models) -> None:
        self._models = models
        self.torch = dict.fromkeys(models.open_in_torch)
        self.jax = dict.fromkeys(models.open_in_jax)
        self.misfits: dict[str, str] = {}
        self._torch_numbers = _numbers_by_outline(map(self._hinted, models.torch_shapes))
        self._jax_numbers = _numbers_by_outline(models.jax_shapes)
        self._torch_leaves = _leaves_by_layer((name, models.torch_shapes[name]) for name in self.torch)
        self._jax_leaves = _leaves_by_layer((self._bare(path), models.jax_shapes[path]) for path in self.jax)

    def take(self, sources: Iterable[str], targets: Iterable[str]) -> None:
        """Count these as paired."""
        for name in sources:
            self.torch.pop(name, None)
        for name in targets:
            self.jax.pop(name, None)

    def are_numbered_alike(self, name: str, path: str) -> bool:
        """Whether equal numbers mean the same layer. They do not if a Sequential counts its activations on one side."""
        ours, theirs = self._torch_numbers[_outline(self._hinted(name))], self._jax_numbers[_outline(path)]
        return len(ours[0]) != len(theirs[0]) or ours[: len(theirs)] == theirs[: len(ours)]

    def by_name(self) -> list[Pair]:
        """The pairs whose layers have the same name, after the hints, and whose leaves are of one kind."""
        places: dict[tuple, list[str]] = {}
        for path in filter(can_be_spelled, self.jax):
            places.setdefault(_key(self._bare(path)), []).append(path)
        claims = Counter(_key(self._hinted(name)) for name in self.torch)

        pairs = []
        for name in list(filter(can_be_spelled, self.torch)):
            key = _key(self._hinted(name))
            paths = places.get(key, [])
            if len(paths) != 1 or claims[key] != 1 or not self.are_numbered_alike(name, paths[0]):
                continue
            found = self._pairs_of(Family((name,), ()), Family((paths[0],), ()))
            if not found:
                self.misfits[name] = paths[0]
            self.take([name], paths)
            pairs += found
        return pairs

    def by_structure(self) -> list[Pair]:
        """The likeliest pairs among the rest. Whole families are paired, and their shapes must fit in every block."""
        pairs = []
        for layers_repeat in (False, True):
            ours = families(filter(can_be_spelled, self.torch), layers_repeat)
            theirs = families(filter(can_be_spelled, self.jax), layers_repeat)
            theirs += list(projections(theirs))
            candidates = [self._candidate(one, other) for one in ours for other in theirs if _is_same_kind(one, other)]
            fitting = [candidate for candidate in candidates if candidate.pairs]
            # The first round shows which blocks belong together, and the second goes by that too.
            parents = Counter(candidate.parents for candidate, _ in _chosen(fitting, Counter()))
            for candidate, is_by_order in _chosen(fitting, parents):
                guess = self._guess(candidate, is_by_order)
                pairs += [pair._replace(guess=guess) for pair in candidate.pairs]
                self.take(candidate.ours.tensors, candidate.theirs.tensors)
        return pairs

    def _guess(self, candidate: "_Candidate", is_by_order: bool) -> str:
        first = candidate.pairs[0]
        if candidate.theirs.labels:
            return FUSED
        is_stacked_by_hint = len(first.sources) > 1 and _key(self._hinted(first.sources[0])) == _key(first.jax)
        if is_stacked_by_hint:
            return ""
        return BY_ORDER if is_by_order else BY_STRUCTURE

    def _candidate(self, ours: Family, theirs: Family) -> "_Candidate":
        pairs = self._pairs_of(ours, theirs)
        our_layer = words.parted(ours.names[0]).layer
        their_layer = words.parted(self._bare(theirs.names[0])).layer
        score = 0.0
        if pairs:
            spelled = their_layer.replace("{part}", "_".join(theirs.labels))
            score = words.likeness(words.parted(self._hinted(ours.names[0])).layer, spelled)
            score += self._score_of_shapes(pairs[0])
        return _Candidate(ours, theirs, (our_layer, their_layer), pairs, score)

    def _score_of_shapes(self, pair: Pair) -> float:
        """What the pair's layout, and the other leaves of its two layers, say for or against it."""
        target = words.parted(self._bare(pair.targets[0]))
        ours = self._torch_leaves[words.parted(pair.sources[0]).layer]
        theirs = self._jax_leaves[target.layer]
        score = _SAME_LEAVES if ours.keys() == theirs.keys() else 0.0
        bias = words.Kind.BIAS
        if bias in ours and bias in theirs and ours[bias] * len(pair.sources) != theirs[bias] * len(pair.targets):
            score += _OTHER_BIAS
        is_usual = any(one.order == usual_order(len(one.order)) for one in pair.arrangements)
        if target.leaf == "kernel" and is_usual:
            score += _USUAL_LAYOUT
        return score

    def _pairs_of(self, ours: Family, theirs: Family) -> list[Pair]:
        """One pair for each of JAX's names, or none unless all fit."""
        stacking = ours.stacks(len(theirs.names))
        if stacking is None:
            return []
        lengths, stacks = stacking
        pairs = []
        for (pattern, sources), path in zip(stacks, theirs.names, strict=True):
            targets = theirs.spelled_out(path)
            torch_shapes = {self._models.torch_shapes[name] for name in sources}
            jax_shapes = {self._models.jax_shapes[name] for name in targets}
            if len(torch_shapes) > 1 or len(jax_shapes) > 1:
                return []
            fitting = arrangements(torch_shapes.pop(), jax_shapes.pop(), lengths, len(targets))
            if not fitting:
                return []
            pairs.append(Pair(pattern, sources, path, targets, theirs.labels, fitting))
        return pairs

    def _hinted(self, name: str) -> str:
        owner, _, last = name.rpartition(".")
        renamed = self._models.hints.apply(owner).flax
        return f"{renamed}.{last}" if renamed else last

    def _bare(self, path: str) -> str:
        return path.removeprefix(STATISTICS) if self._models.target.collections else path


class _Candidate(NamedTuple):
    """Two families that may belong together."""

    ours: Family
    theirs: Family
    layers: tuple[str, str]
    pairs: list[Pair]
    score: float

    @property
    def parents(self) -> tuple[str, ...]:
        """The blocks that the two layers are in."""
        return tuple(map(words.parent_of, self.layers))

    @property
    def families(self) -> list[tuple[Framework, Family]]:
        """The two, each with its side, since the models may have a name in common."""
        return [(Framework.TORCH, self.ours), (Framework.JAX, self.theirs)]

    @property
    def is_weight(self) -> bool:
        """Whether it is the main tensor of its layer."""
        return words.parted(self.ours.names[0]).kind is words.Kind.WEIGHT


def _chosen(candidates: Sequence[_Candidate], parents: Counter) -> list[tuple[_Candidate, bool]]:
    """The best candidates that share no family, each with whether only their order chose it. Biases follow weights."""
    weights = _best([one for one in candidates if one.is_weight], parents, {})
    by_order = {candidate.layers: is_by_order for candidate, is_by_order in weights}
    our_layers = {layer for layer, _ in by_order}
    their_layers = {layer for _, layer in by_order}

    def may_follow(candidate: _Candidate) -> bool:
        ours, theirs = candidate.layers
        return candidate.layers in by_order or (ours not in our_layers and theirs not in their_layers)

    followers = [one for one in candidates if not one.is_weight and may_follow(one)]
    rest = _best(followers, parents, by_order)
    return weights + [(one, by_order.get(one.layers, is_by_order)) for one, is_by_order in rest]


def _best(
    candidates: Sequence[_Candidate], parents: Counter, layers: Collection[tuple[str, str]]
) -> list[tuple[_Candidate, bool]]:
    def score(candidate: _Candidate) -> float:
        total = candidate.score
        if candidate.layers in layers:
            total += _SAME_LAYER
        if parents[candidate.parents] > 1:
            total += _SAME_PARENT
        return round(total, 6)

    chosen = []
    ours: set[str] = set()
    theirs: set[str] = set()
    ranked = sorted(candidates, key=lambda candidate: -score(candidate))  # which keeps the order of equals
    rivals = Counter((family, score(one)) for one in ranked for family in one.families)
    for one in ranked:
        if ours.isdisjoint(one.ours.tensors) and theirs.isdisjoint(one.theirs.tensors):
            has_rival = any(rivals[family, score(one)] > 1 for family in one.families)
            chosen.append((one, has_rival))
            ours.update(one.ours.tensors)
            theirs.update(one.theirs.tensors)
    return chosen


def _is_same_kind(ours: Family, theirs: Family) -> bool:
    return words.parted(ours.names[0]).kind is words.parted(theirs.names[0]).kind


def _key(name: str) -> tuple:
    layer, _, kind = words.parted(name)
    return words.without_lists(words.steps(layer)), kind


def _outline(name: str) -> str:
    return INDEX.sub("\0", name)


def _numbers_by_outline(names: Iterable[str]) -> dict[str, list[tuple[int, ...]]]:
    numbers: dict[str, set[tuple[int, ...]]] = {}
    for name in names:
        numbers.setdefault(_outline(name), set()).add(numbers_in(name))
    return {outline: sorted(found) for outline, found in numbers.items()}


def _leaves_by_layer(tensors: Iterable[tuple[str, Shape]]) -> dict[str, dict[words.Kind, int]]:
    """The kinds of leaf that each layer has, each with its number of elements."""
    leaves: dict[str, dict[words.Kind, int]] = {}
    for name, shape in tensors:
        layer, _, kind = words.parted(name)
        leaves.setdefault(layer, {})[kind] = math.prod(shape)
    return leaves
