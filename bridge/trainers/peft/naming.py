"""Finds what a checkpoint calls the weights that an adapter names as the loaded model does."""

from collections.abc import Collection, Iterator
from itertools import chain
from typing import NamedTuple

from bridge.core.errors import BridgeError
from bridge.core.text import listed
from bridge.planning.clock import MODEL

_Renames = tuple[tuple[str, str], ...]

_HEAD = "lm_head."
# transformers renames the parts of these vision-language models as it loads them: LLaVA and Gemma 3, and Qwen2-VL.
_ON_LOADING: tuple[_Renames, ...] = (
    (("model.language_model.", "language_model.model."), (_HEAD, f"language_model.{_HEAD}"), ("model.", "")),
    (("model.language_model.", "model."), ("model.visual.", "visual.")),
)


class Naming(NamedTuple):
    """One way from the model's names to a checkpoint's keys.

    Attributes:
        section: What all the keys of the model's weights begin with.
        renames: The start of a name, and that of its key in the section. The first that fits applies.
    """

    section: str = ""
    renames: _Renames = ()

    def key(self, name: str) -> str:
        """The checkpoint's key for a name."""
        return self.section + _renamed(name, self.renames)

    def name(self, key: str) -> str:
        """The model's name for a key of the section."""
        return _renamed(key.removeprefix(self.section), tuple((new, old) for old, new in self.renames))


def naming_for(keys: Collection[str], names: Collection[str]) -> Naming:
    """The plainest naming under which the most `names` are among the `keys`. Raises if two places fit as well.

    The weights may lie under a key of the checkpoint. And as in `from_pretrained`, the model or the file may have one
    more level than the other, such as GPT-2's `transformer`.
    """
    by_preference = list(_candidates(keys, names))
    found = {}
    for naming in chain.from_iterable(by_preference):
        found[naming] = sum(naming.key(name) in keys for name in names)
    most = max(found.values())
    levels = ([naming for naming in level if found[naming] == most] for level in by_preference)
    best = next(filter(None, levels))
    if len(best) > 1:
        places = listed([naming.section.rstrip(".") for naming in best])
        raise BridgeError(f"The base has the adapter's weights in several places: {places}. Save one of them alone.")
    return best[0]


def _candidates(keys: Collection[str], names: Collection[str]) -> Iterator[list[Naming]]:
    """The namings to try, the plainest first. Those in one list are as plain as each other."""
    usual = ["", f"{MODEL}."]
    tops = sorted(set(map(_top, keys)) - {*usual})
    deeper = sorted(set(map(_top_two, keys)) - {*usual, *tops})
    extra_levels = sorted(set(map(_top, names)) - {"", _HEAD})
    shortened = [((_HEAD, _HEAD), (level, "")) for level in extra_levels]  # the head lies outside that level

    for section in usual:
        yield [Naming(section)]
    yield [Naming(section) for section in (*tops, *deeper)]
    for renames in (*_ON_LOADING, *shortened):
        for section in usual:
            yield [Naming(section, renames)]
    yield [Naming(section, renames) for renames in shortened for section in tops]


def _renamed(name: str, renames: _Renames) -> str:
    return next((new + name.removeprefix(old) for old, new in renames if name.startswith(old)), name)


def _top(name: str) -> str:
    """The first step of a name with its dot, or nothing if there is only one."""
    top, dot, _ = name.partition(".")
    return top + dot if dot else ""


def _top_two(name: str) -> str:
    top = _top(name)
    return top + _top(name.removeprefix(top))
