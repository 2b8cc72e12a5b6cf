"""Chooses among the layouts that fit a shape, as both do for a square matrix, by the tensors whose shapes can tell."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from typing import NamedTuple

from bridge.interop.inference import words
from bridge.interop.inference.arrangements import Arrangement, Order, channels_last, usual_order
from bridge.interop.inference.pairing import Pair
from bridge.rules.patterns import numbered

_FLIPPED = "it has the shape of a transposed convolution's kernel, which Flax stores flipped"
_KERNELS = ("kernel", "w")  # leaves whose inputs come first, by Flax's and Haiku's custom


class _Witness(NamedTuple):
    """A tensor that only one layout fits."""

    name: str
    leaves: tuple[str, str]
    layer_type: Hashable
    order: Order


class Orientation:
    """What the shapes of some `pairs` show. `type_of` gives the type of a torch tensor's layer, or None."""

    def __init__(self, pairs: Iterable[Pair], type_of: Callable[[str], Hashable]) -> None:
        self._type_of = type_of
        telling = {numbered(pair.sources[0]): pair for pair in pairs if len(pair.arrangements) == 1}
        self._witnesses = [
            _Witness(name, _leaves(pair), type_of(pair.sources[0]), pair.arrangements[0].order)
            for name, pair in telling.items()
        ]

    def choose(self, pair: Pair) -> tuple[Arrangement, str]:
        """The layout for `pair`, and why it is only a guess, if it is."""
        if len(pair.arrangements) == 1:
            return pair.arrangements[0], _FLIPPED if pair.arrangements[0].flip else ""
        by_order = {arrangement.order: arrangement for arrangement in pair.arrangements}
        siblings = self._nearest(pair, [witness for witness in self._witnesses if witness.order in by_order])
        if siblings:
            ((order, _),) = Counter(witness.order for witness in siblings).most_common(1)
            example = next(witness.name for witness in siblings if witness.order == order)
            return by_order[order], f"its shape fits several layouts, so it follows {example}"

        rank = len(pair.arrangements[0].order)
        _, leaf = _leaves(pair)
        customary = [usual_order(rank)] if leaf in _KERNELS else [tuple(range(rank)), channels_last(rank)]
        arrangement = next((by_order[order] for order in customary if order in by_order), pair.arrangements[0])
        return arrangement, "its shape fits several layouts, and no sibling's can tell, so it has the usual one"

    def _nearest(self, pair: Pair, witnesses: list[_Witness]) -> list[_Witness]:
        """Those with the same leaves: of the same type of layer if any is, and of those the closest in the model."""
        alike = [witness for witness in witnesses if witness.leaves == _leaves(pair)]
        alike = [witness for witness in alike if witness.layer_type == self._type_of(pair.sources[0])] or alike
        steps = numbered(pair.sources[0]).split(".")

        def closeness(witness: _Witness) -> int:
            """How many steps the two names begin with alike."""
            shared = 0
            for ours, theirs in zip(steps, witness.name.split("."), strict=False):
                if ours != theirs:
                    break
                shared += 1
            return shared

        closest = max(map(closeness, alike), default=0)
        return [witness for witness in alike if closeness(witness) == closest]


def _leaves(pair: Pair) -> tuple[str, str]:
    return words.parted(pair.sources[0]).leaf, words.parted(pair.targets[0]).leaf
