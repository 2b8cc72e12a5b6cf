"""Which entries of a source take part."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from bridge.core.errors import BridgeError, Problems, nearest
from bridge.core.globs import glob_for, matches
from bridge.core.remedies import excluding, option
from bridge.core.tree import DROP, KeyPath, children, dotted, flatten, walk
from bridge.core.values import Refused


def globs(given: str | Iterable[str] | None) -> tuple[str, ...]:
    """An argument that takes one glob or several, as a tuple."""
    if isinstance(given, str):
        return (given,)
    return tuple(given or ())


def without(tree: Any, paths: Collection[KeyPath]) -> Any:
    """`tree` without the leaves at `paths`."""
    return walk(lambda path, leaf: DROP if path in paths else leaf, tree)


def selecting_after_rules() -> str:
    """The sentences for someone whose glob may be meant for the names that the rules make."""
    return (
        "A selection goes by the source's names, before any rule. To select by those that the rules make, such as one "
        "layer of a stack, convert it all, and then copy the result to the same format, with that glob and no rules."
    )


class Selected(NamedTuple):
    """A source after a selection."""

    tree: Any
    left_out: dict[str, Any]  # by their whole dotted names
    notes: list[str]  # warnings of the globs that match nothing


@dataclass(frozen=True)
class Selection:
    """A branch of the source, and globs on its dotted names. A glob may be written with or without the branch."""

    subtree: str | None = None
    include: Sequence[str] = ()
    exclude: Sequence[str] = ()

    @property
    def takes_all(self) -> bool:
        """Whether nothing is left out, whatever the source."""
        return not (self._branch or self.include or self.exclude)

    @cached_property
    def dotted_prefix(self) -> str:
        """What `subtree` takes off the start of each dotted name."""
        if not self._branch:
            return ""
        return self._branch.replace("/", ".") + "."

    @property
    def _branch(self) -> str:
        return (self.subtree or "").strip("./")

    def wants(self, name: str) -> bool:
        """Whether the globs let the entry with this whole name through."""
        spellings = self._spellings(name)
        if self.include and not any(matches(spelling, self.include) for spelling in spellings):
            return False
        return not any(matches(spelling, self.exclude) for spelling in spellings)

    def takes(self, name: str) -> bool:
        """Whether the entry with this whole name is both in the subtree and wanted."""
        return self._is_inside(name) and self.wants(name)

    def idle_excludes(self, names: Iterable[str]) -> list[str]:
        """The `exclude` globs that match none of these whole names."""
        return self._idle(self.exclude, names)

    def apply(self, tree: Any, elsewhere: Iterable[str] = (), advice: Sequence[str] = ()) -> Selected:
        """Select from `tree`.

        Args:
            tree: The source.
            elsewhere: Further names that `exclude` may mean.
            advice: Lines to follow the error for an `include` glob that matches nothing.

        Raises:
            BridgeError: If `subtree` or an `include` glob matches nothing in `tree`, or if nothing is left.
        """
        if self.takes_all:
            return Selected(tree, {}, [])
        everything = {dotted(path): leaf for path, leaf in flatten(tree).items()}
        root: KeyPath = ()
        if self._branch:
            tree, root = _descend(tree, self._branch, everything)
        kept: set[str] = set()

        def choose(path: KeyPath, leaf: Any) -> Any:
            name = dotted((*root, *path))
            if not self.wants(name):
                return DROP
            kept.add(name)
            return leaf

        tree = walk(choose, tree)
        notes = self._review(list(everything), elsewhere, advice, is_empty=not kept)
        left_out = {name: leaf for name, leaf in everything.items() if name not in kept}
        return Selected(tree, left_out, notes)

    def check(self, leaves: Mapping[KeyPath, Any], problems: Problems, ignore: Collection[KeyPath] = ()) -> None:
        """Name each of the selected `leaves` that cannot be converted, with the option that gets past it."""
        root = (self.dotted_prefix.removesuffix("."),) if self._branch else ()
        for path, leaf in leaves.items():
            if not isinstance(leaf, Refused) or path in ignore:
                continue
            name = dotted((*root, *path))
            if name:
                problems.add(name, f"it {leaf.reason}. Leave it out with {excluding(name)}.")
            else:
                problems.add("the checkpoint", f"it {leaf.reason}. Save a state dict instead.")

    def _review(
        self, names: Sequence[str], elsewhere: Iterable[str], advice: Sequence[str], is_empty: bool
    ) -> list[str]:
        """Warnings of the globs that match nothing. Raises where the selection cannot be what was meant."""
        inside = [name for name in names if self._is_inside(name)]
        notes = [_matches_nothing("include", glob, inside) for glob in self._idle(self.include, inside)]
        notes += [_matches_nothing("exclude", glob, inside) for glob in self.idle_excludes([*names, *elsewhere])]
        unmatched = self._idle(self.include, names)
        if is_empty and (names or self.include):
            causes = notes or [f"Loosen {option('include')} or {option('exclude')}."]
            fault = " ".join(["The selection leaves nothing.", *causes])
            raise BridgeError(fault, *advice) if unmatched else BridgeError(fault)
        if unmatched:
            raise BridgeError(_matches_nothing("include", unmatched[0], inside), *advice)
        return notes

    def _is_inside(self, name: str) -> bool:
        return f"{name}.".startswith(self.dotted_prefix)

    def _spellings(self, name: str) -> list[str]:
        """A whole name, and what `subtree` leaves of it."""
        if self.dotted_prefix and name.startswith(self.dotted_prefix):
            return [name, name.removeprefix(self.dotted_prefix)]
        return [name]

    def _idle(self, patterns: Sequence[str], names: Iterable[str]) -> list[str]:
        if not patterns:
            return []
        spellings = [spelling for name in names for spelling in self._spellings(name)]
        return [glob for glob in patterns if not any(matches(spelling, [glob]) for spelling in spellings)]


def _matches_nothing(argument: str, glob: str, names: Iterable[str]) -> str:
    return f"{option(argument, glob)} matches nothing.{nearest(glob, names)}"


def _descend(tree: Any, subtree: str, names: Iterable[str]) -> tuple[Any, KeyPath]:
    """The branch that a dotted or slashed prefix names. Flat keys such as "model.norm.weight" lose it as text."""
    rest = subtree
    path: KeyPath = ()
    while rest:
        branches = {str(key): child for key, child in children(tree) or ()}
        step = _first_step(rest, branches)
        if step is None:
            rest = rest.replace("/", ".")
            flat = _with_prefix(branches, rest)
            if flat:
                return flat, (*path, rest)
            tops = list(dict.fromkeys(name.partition(".")[0] for name in names))
            raise BridgeError(f"{option('subtree', subtree)} names no branch. The source has: {', '.join(tops[:12])}.")
        if _with_prefix(branches, rest):
            raise BridgeError(
                f"{option('subtree', subtree)} names both a branch and a prefix of keys. "
                f"Use {option('include', glob_for(subtree.replace('/', '.')))}."
            )
        tree = branches[step]
        rest = rest[len(step) + 1 :]
        path = (*path, step)
    return tree, path


def _first_step(text: str, keys: Iterable[str]) -> str | None:
    """The first of `keys` that `text` begins with, as a whole step."""
    for key in keys:
        if text == key or text.startswith((f"{key}.", f"{key}/")):
            return key
    return None


def _with_prefix(branches: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    """The entries whose flat keys go on from `prefix`, without it."""
    start = f"{prefix}."
    return {key.removeprefix(start): child for key, child in branches.items() if key.startswith(start)}
