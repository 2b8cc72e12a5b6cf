"""Tells whether the ranks have opened one checkpoint. Content decides, since each host may have its own copy."""

from hashlib import sha256
from typing import Any, NamedTuple

from bridge.core.errors import InvalidValue, warn
from bridge.core.team import Team
from bridge.core.tensor import LazyTensor
from bridge.core.text import folded_lines
from bridge.core.tree import dotted, flatten, labels
from bridge.core.values import Faulty
from bridge.formats.checkpoint import Checkpoint
from bridge.mapping.selection import Selection

_LONGEST_VALUE = 40
_MOST_LINES = 10


class _Identity(NamedTuple):
    facts: dict[str, str]
    is_complete: bool  # a copy that has lost a file is still the same checkpoint


def check_same(checkpoint: Checkpoint, selection: Selection, team: Team) -> None:
    """Raise on every rank if the selected entries differ, as far as the metadata shows. Collective.

    A difference elsewhere gets a warning. It may be only a seed, or the one sign of another step's weights.
    """
    if team.size == 1:
        return
    anywhere = _disagreement(checkpoint, Selection(), team)
    if not anywhere:
        return
    selected = _disagreement(checkpoint, selection, team)
    if selected:
        raise InvalidValue(*selected)
    warn(" ".join(line.strip() for line in anywhere))


def _disagreement(checkpoint: Checkpoint, selection: Selection, team: Team) -> list[str]:
    """The lines of a message on how two ranks' checkpoints differ, or none if they do not. Collective."""
    own: list[_Identity] = []

    def digest() -> str:
        own.append(_identity(checkpoint, selection))
        return _digest(sorted(own[0].facts.items()))

    if len(set(team.each(digest))) == 1:
        return []
    (first_path, first), *others = team.exchange((str(checkpoint.path), own[0]))
    for rank, (path, other) in zip(team.members[1:], others, strict=True):
        if lines := _differences(first, other):
            headline = (
                f"The ranks read different checkpoints: {first_path} on rank {team.members[0]}, and {path} on rank "
                f"{rank}. Give every rank the same one, or a copy of it."
            )
            return [headline, *folded_lines(lines)[:_MOST_LINES]]
    return []


def _differences(first: _Identity, other: _Identity) -> list[str]:
    names = first.facts.keys() & other.facts.keys()
    if first.is_complete and other.is_complete:
        names = first.facts.keys() | other.facts.keys()
    return [
        f"  {name}: {first.facts.get(name, 'absent')}, and {other.facts.get(name, 'absent')}"
        for name in sorted(names)
        if first.facts.get(name) != other.facts.get(name)
    ]


def _identity(checkpoint: Checkpoint, selection: Selection) -> _Identity:
    entries = {path: leaf for path, leaf in flatten(checkpoint.tree).items() if selection.takes(dotted(path))}
    sound = {name: entries[path] for path, name in labels(entries).items() if not isinstance(entries[path], Faulty)}
    facts = {name: _described(leaf) for name, leaf in sound.items()}
    checksums = {name: crcs for name, crcs in checkpoint.manifest.checksums.items() if selection.takes(name)}
    facts |= {f"the checksum of {name}": _digest(crcs) for name, crcs in checksums.items()}
    if selection.takes_all and not checksums:  # they say more than sizes do, and cost no call for each file
        files = checkpoint.files - {checkpoint.path.name}  # a copy of a single file may have any name
        facts |= {f"the file {name}": f"{(checkpoint.folder / name).stat().st_size:,} bytes" for name in files}
    return _Identity(facts, len(sound) == len(entries))


def _described(leaf: Any) -> str:
    if isinstance(leaf, LazyTensor):
        crc = getattr(getattr(leaf, "extent", None), "expected", None)  # torch.save's archive has one for each storage
        return repr(leaf) if crc is None else f"{leaf!r} with the checksum {crc:08x}"
    if not isinstance(leaf, int | float | str | bytes):
        return type(leaf).__name__  # its repr may show an address or a path
    text = repr(leaf)
    return text if len(text) <= _LONGEST_VALUE else f"{text[:_LONGEST_VALUE]}... ({_digest(leaf)})"


def _digest(value: object) -> str:
    return sha256(repr(value).encode()).hexdigest()[:16]
