"""Which entries of a source take part."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from bridge.core.errors import BridgeError, Problems, nearest
from bridge.core.globs import glob_for, matches
from bridge.core.remedies import excluding, option
from bridge.core.tree import DROP, KeyPath, children, dotted, flatten, walk
from bridge.core.values import Refused


def globs(given: str | Iterable[str] | None) -> tuple[str, ...]:
    return (given,) if isinstance(given, str) else tuple(given or ())


def without(tree: Any, paths: Collection[KeyPath]) -> Any:
    return walk(lambda path, leaf: DROP if path in paths else leaf, tree)


@dataclass(frozen=True)
class Selection:
    subtree: str | None = None
    include: Sequence[str] = ()
    exclude: Sequence[str] = ()

    @property
    def takes_all(self) -> bool:
        return not (self._prefix or self.include or self.exclude)

    @property
    def dotted_prefix(self) -> str:
        """What `subtree` takes off the start of each dotted name."""
        return f"{self._prefix.replace('/', '.')}." if self._prefix else ""

    @property
    def _prefix(self) -> str:
        return (self.subtree or "").strip("./")

    def _names(self, name: str) -> list[str]:
        """A glob may be written on the whole name, or on what `subtree` leaves of it."""
        prefix = self._prefix.replace("/", ".")
        return [name, *([name[len(prefix) + 1 :]] if prefix and name.startswith(f"{prefix}.") else [])]

    def wants(self, name: str) -> bool:
        names = self._names(name)
        included = not self.include or any(matches(name, self.include) for name in names)
        return included and not any(matches(name, self.exclude) for name in names)

    def takes(self, name: str) -> bool:
        """Whether the entry with this whole name is both in the subtree and wanted."""
        return f"{name}.".startswith(self.dotted_prefix) and self.wants(name)

    def idle_excludes(self, names: Iterable[str]) -> list[str]:
        """The `exclude` globs that match none of these whole names."""
        return self._idle(self.exclude, names)

    def _idle(self, globs: Sequence[str], names: Iterable[str]) -> list[str]:
        aliases = [alias for name in names for alias in self._names(name)] if globs else []
        return [glob for glob in globs if not any(matches(alias, [glob]) for alias in aliases)]

    def apply(self, tree: Any, elsewhere: Iterable[str] = ()) -> tuple[Any, dict[str, Any], list[str]]:
        """The selected tree, the entries that were left out, and notes. `exclude` may also mean names `elsewhere`."""
        everything = {dotted(path): leaf for path, leaf in flatten(tree).items()}
        prefix: KeyPath = ()
        if self._prefix:
            tree, prefix = _descend(tree, self._prefix, list(everything))
        kept: set[str] = set()

        def choose(path: KeyPath, leaf: Any) -> Any:
            if not self.wants(name := dotted((*prefix, *path))):
                return DROP
            kept.add(name)
            return leaf

        tree = walk(choose, tree)
        inside = [name for name in everything if f"{name}.".startswith(self.dotted_prefix)]
        idle = [("include", glob) for glob in self._idle(self.include, inside)]
        idle += [("exclude", glob) for glob in self.idle_excludes([*everything, *elsewhere])]
        notes = [f"{option(word, glob)} matches nothing.{nearest(glob, inside)}" for word, glob in idle]
        if kept and (unmatched := self._idle(self.include, everything)):
            raise BridgeError(f"{option('include', unmatched[0])} matches nothing.{nearest(unmatched[0], inside)}")
        if not kept and (everything or self.include):
            advice = f"Loosen {option('include')} or {option('exclude')}."
            raise BridgeError(" ".join(["The selection leaves nothing.", *(notes or [advice])]))
        left = {name: leaf for name, leaf in everything.items() if name not in kept}
        return tree, left, notes

    def check(self, tree: Any, problems: Problems, ignore: Iterable[KeyPath] = ()) -> None:
        """Name each selected entry that cannot be converted, with the option that gets past it."""
        ignored = set(ignore)
        for path, leaf in flatten(tree).items():
            if isinstance(leaf, Refused) and path not in ignored:
                name = dotted((*filter(None, [self._prefix.replace("/", ".")]), *path))
                remedy = f"Leave it out with {excluding(name)}." if name else "Save a state dict instead."
                problems.add(name or "the checkpoint", f"it {leaf.reason}. {remedy}")


def _descend(tree: Any, subtree: str, names: list[str]) -> tuple[Any, KeyPath]:
    """The branch that a dotted or slashed prefix names. Flat keys such as "model.norm.weight" lose it as text."""
    rest, path = subtree, []
    while rest:
        pairs = {str(key): child for key, child in children(tree) or ()}
        if step := next((key for key in pairs if rest == key or rest.startswith((f"{key}.", f"{key}/"))), None):
            flat = {key[len(rest) + 1 :]: child for key, child in pairs.items() if key.startswith(f"{rest}.")}
            if flat:
                raise BridgeError(
                    f"{option('subtree', subtree)} names both a branch and a prefix of keys. "
                    f"Use {option('include', glob_for(subtree.replace('/', '.')))}."
                )
            tree, rest = pairs[step], rest[len(step) + 1 :]
            path.append(step)
            continue
        rest = rest.replace("/", ".")
        if flat := {key[len(rest) + 1 :]: child for key, child in pairs.items() if key.startswith(f"{rest}.")}:
            return flat, (*path, rest)
        tops = ", ".join(list(dict.fromkeys(name.partition(".")[0] for name in names))[:12])
        raise BridgeError(f"{option('subtree', subtree)} names no branch. The source has: {tops}.")
    return tree, tuple(path)
