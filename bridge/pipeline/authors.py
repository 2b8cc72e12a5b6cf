"""Keeps pipeline stages that each write to one path by themselves from replacing each other's part.

They do not talk, so an output that only some ranks of a job write records in bridge.json which those were. So does
one that stages write together, which none of them may then replace with its own part.
"""

import posixpath
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

from bridge.core.errors import BridgeError, if_readable
from bridge.core.ranks import Ranks, digest_of
from bridge.core.remedies import option
from bridge.core.tensor import LazyTensor
from bridge.core.tree import dotted, flatten
from bridge.formats import detect
from bridge.formats.manifest import Manifest
from bridge.formats.writer import Footprint
from bridge.pipeline.overwrite import Replacement, plan_replacement
from bridge.pipeline.source import Source
from bridge.storage.store import Location

NOTE = "author"

_REMEMBERED_STATES = 16
_DIGEST_BYTES = 8
_RECORDED = ("job", "rank", "states", "size", "is_union")


class OtherStage(BridgeError):
    """The destination holds what another stage of this job has written."""


@dataclass(frozen=True)
class Author:
    """The ranks that write an output without the rest of their job, or that join their different keys in it.

    Attributes:
        job: What tells this run of the job from any other. It is empty if that could not be found out.
        rank: The first of the ranks.
        states: A digest of the keys and shapes of each state that they have lately written there, the newest last.
            Replicas have some in common even if one is a save ahead and its keys have changed, and stages have none.
        size: The number of the ranks.
        is_union: Whether they have different keys.
        is_whole_job: Whether they are all that the job has. Then they may replace anything.
        is_jax: Whether the job is one of jax.distributed.
    """

    job: str
    rank: int
    states: list[str]
    size: int = 1
    is_union: bool = False
    is_whole_job: bool = False
    is_jax: bool = False

    @property
    def notes(self) -> dict[str, Any]:
        """What goes into bridge.json."""
        return {NOTE: {key: getattr(self, key) for key in _RECORDED}}

    @property
    def remedy(self) -> str:
        """How to keep from getting in the way of the job's other ranks, as a sentence."""
        if self.is_jax:
            return "JAX's processes write one checkpoint together only from global arrays. Give each its own path."
        group = option("group")
        return f"Pipeline stages write one checkpoint together: pass {group} with all their ranks, on every one."

    def check(self, replacement: Replacement, now_at: Location | None = None) -> None:
        """Raise if the checkpoint that is replaced has another stage's tensors. It may have been moved to `now_at`."""
        for other in _authors(replacement, now_at or replacement.destination):
            is_same_job = self.job == other.job or not (self.job and other.job)
            if is_same_job and (writers := self._would_lose(other)):
                raise OtherStage(
                    f"{replacement.destination} holds what {writers} written, which has other tensors than rank "
                    f"{self.rank}'s state, so it is not replaced. {self.remedy} If it is meant to be replaced, remove "
                    "it first."
                )

    def _would_lose(self, other: "Author") -> str | None:
        """Who `other` is, for the message, if its output has tensors that this author's cannot stand for."""
        if other.is_union and self.size < other.size:
            has_same_keys = self.states[-1:] == other.states[-1:]  # as after `gather`
            return None if has_same_keys else "several stages of this job have"
        if other.rank != self.rank and set(self.states).isdisjoint(other.states):
            return f"rank {other.rank} of this job has"
        return None


class _Job(NamedTuple):
    """The distributed job that this process is in."""

    size: int
    own_rank: int
    name: Callable[[], str]
    is_jax: bool


def author_of(source: Source, destination: object, step: int | None, ranks: Ranks) -> Author | None:
    """Who writes a live state, if that is only a part of a job, or several stages. Collective."""
    is_live = source.checkpoint is None and not source.members
    job = _own_job() if is_live else None
    if job is None or (ranks.size == job.size and source.own is None):
        return None
    return ranks.run_on_root(lambda: _own_author(source, f"{destination} {step}", job, ranks.size))


def _own_job() -> _Job | None:
    """Torch's job, or else JAX's, if it has several processes."""
    torch = sys.modules.get("torch")
    if torch and torch.distributed.is_initialized() and torch.distributed.get_world_size() > 1:
        from bridge.pytorch.job import job_name

        return _Job(torch.distributed.get_world_size(), torch.distributed.get_rank(), job_name, is_jax=False)
    if "jax" in sys.modules and sys.modules["jax"].distributed.is_initialized():
        from bridge.pytrees import coordinator

        if coordinator.process_count() > 1:
            return _Job(coordinator.process_count(), coordinator.process_index(), coordinator.job_name, is_jax=True)
    return None


def _own_author(source: Source, destination: str, job: _Job, size: int) -> Author:
    leaves = flatten(source.tree)
    tensors = [(dotted(path), leaf.shape) for path, leaf in leaves.items() if isinstance(leaf, LazyTensor)]
    state = digest_of(tensors)[:_DIGEST_BYTES].hex()
    name = job.name()
    states = _states_written(name, destination, size)
    if state in states:
        states.remove(state)
    states.append(state)
    del states[:-_REMEMBERED_STATES]
    is_union = source.own is not None
    return Author(name, job.own_rank, list(states), size, is_union, size == job.size, job.is_jax)


@lru_cache(maxsize=1024)
def _states_written(job: str, destination: str, size: int) -> list[str]:
    """The list in which this process keeps `Author.states`."""
    return []


def _authors(replacement: Replacement, root: Location) -> Iterator[Author]:
    """Those of the files that a replacement deletes. A checkpoint that cannot be read has none."""
    for name in sorted(replacement.deleted):
        notes = {}
        with if_readable(OSError):
            if not name:
                notes = dict(detect.read_file(root).manifest.notes)
            elif posixpath.basename(name) == Manifest.FILE:
                notes = dict(Manifest.parse((root / name).open().take(), root).notes)
        match notes.get(NOTE):
            case {"job": str(job), "rank": int(rank), "states": list(states), "size": int(size), "is_union": is_union}:
                yield Author(job, rank, list(map(str, states)), size, bool(is_union))


@contextmanager
def blaming_other_stages(author: Author | None, destination: Location, footprint: Footprint) -> Iterator[None]:
    """Name the true remedy where writing fails, since another stage has been there first."""
    try:
        yield
    except BridgeError as error:
        if author is None or isinstance(error, OtherStage):
            raise
        destination.store.forget()
        replacement = Replacement(destination)
        with if_readable(OSError):
            replacement = plan_replacement(destination, True, footprint)
        author.check(replacement)
        raise
