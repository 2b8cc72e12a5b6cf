"""The verbs. docs/api.md describes their arguments."""

import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from bridge.core.errors import warn
from bridge.core.overflow import overflow_notes
from bridge.core.ranks import Ranks, Reach
from bridge.pipeline.convert import Conversion
from bridge.pipeline.destination import format_for, side_of
from bridge.pipeline.inspect import summarise
from bridge.pipeline.plan import Options, plan_for, summarised
from bridge.pipeline.source import Source, is_path, open_source, ranks_for
from bridge.pipeline.storable import storable_plan
from bridge.pipeline.verify import run_verification
from bridge.planning.result import Planned
from bridge.planning.selection import Selection
from bridge.reports.progress import shown
from bridge.reports.results import Plan, Report, Summary

Globs = str | Iterable[str]
ShowProgress = bool | Callable[[int, int], None] | None


def _open(
    source: Any, like: Any, mesh: Any = None, selection: Selection | None = None
) -> tuple[Source, Source | None, Ranks]:
    ranks = ranks_for([source, like, mesh])
    opened = open_source(source, ranks, selection=selection)
    return opened, None if like is None else open_source(like, ranks, "like"), ranks


def _in_memory(
    source: Source, planned: Planned, build: Callable[[Any], Any], ranks: Ranks, progress: ShowProgress
) -> Any:
    for note in planned.notes:
        warn(note)
    try:
        with shown(progress) as callback:
            result = build(callback)
    finally:
        source.release()
    for note in overflow_notes(planned.tensors, ranks):
        warn(note)
    return result


def to_jax(
    source: Any,
    *,
    like: Any = None,
    rules: Any = (),
    mesh: Any = None,
    copy: bool = True,
    subtree: str | None = None,
    include: Globs = (),
    exclude: Globs = (),
    dtype: Any = None,
    direction: str | None = None,
    progress: ShowProgress = None,
) -> Any:
    """A checkpoint or a state in memory, as JAX arrays: in the source's own containers, or in those of `like`.

    Each device's shard is read straight from the source. The result is a snapshot, unless `copy=False` lets it share
    memory. With sharded live state, every rank of its mesh must call this.

    >>> import torch
    >>> to_jax({"fc.weight": torch.ones(2, 3)})["fc.weight"].shape
    (2, 3)
    """
    from bridge.interop.into_jax import into_jax

    options = Options(rules, direction, None, subtree, include, exclude, dtype)
    opened, template, ranks = _open(source, like, selection=options.selection)
    planned = ranks.run_checked(lambda: plan_for(opened, "jax", template, options))
    return _in_memory(
        opened, planned, lambda callback: into_jax(planned, template, mesh, copy, ranks, callback), ranks, progress
    )


def to_torch(
    source: Any,
    *,
    like: Any = None,
    rules: Any = (),
    mesh: Any = None,
    copy: bool = True,
    lr: Any = None,
    subtree: str | None = None,
    include: Globs = (),
    exclude: Globs = (),
    dtype: Any = None,
    direction: str | None = None,
    progress: ShowProgress = None,
) -> Any:
    """The mirror of `to_jax`: a state dict, with DTensors where `like` has them or `mesh` asks for them.

    `lr` is the learning rate to go on with, where an Optax state has moved on under a schedule. With DTensors on
    either side, every rank of their mesh must call this.

    >>> import jax.numpy as jnp
    >>> to_torch({"fc": {"kernel": jnp.ones((3, 2))}})["fc"]["kernel"].shape
    torch.Size([3, 2])
    """
    from bridge.interop.into_torch import into_torch
    from bridge.pytorch.tied import warn_of_lost_ties

    options = Options(rules, direction, lr, subtree, include, exclude, dtype)
    opened, template, ranks = _open(source, like, mesh, options.selection)
    planned = ranks.run_checked(lambda: plan_for(opened, "torch", template, options))
    result = _in_memory(
        opened, planned, lambda callback: into_torch(planned, mesh, copy, ranks, callback), ranks, progress
    )
    if template and not template.checkpoint:
        warn_of_lost_ties(like, result, ranks)
    return result


def convert(
    source: Any,
    destination: str | os.PathLike[str],
    *,
    to: str | None = None,
    like: Any = None,
    rules: Any = (),
    direction: str | None = None,
    lr: Any = None,
    step: int | None = None,
    item: str | Sequence[str] = "default",
    max_memory: int | str = "512MiB",
    overwrite: bool = False,
    subtree: str | None = None,
    include: Globs = (),
    exclude: Globs = (),
    dtype: Any = None,
    group: Any = None,
    progress: ShowProgress = None,
) -> Report:
    """Stream `source` into a new checkpoint, which appears complete or not at all.

    With sharded live state, every rank must call this, and each writes its own shards. Any other source is converted
    by this process alone, unless the ranks of a process `group` are to share the work.
    """
    options = Options(rules, direction, lr, subtree, include, exclude, dtype)
    ranks = ranks_for([] if is_path(source) else [source], group, reach=Reach.ROOT)
    prepared = Conversion(source, destination, to, like, options, step, item, max_memory, overwrite).prepare(ranks)
    with shown(progress) as callback:
        report = prepared.run(ranks, callback)
    for note in prepared.warnings:
        warn(note)
    return report


def plan(
    source: Any,
    *,
    to: str | None = None,
    like: Any = None,
    rules: Any = (),
    direction: str | None = None,
    lr: Any = None,
    subtree: str | None = None,
    include: Globs = (),
    exclude: Globs = (),
    dtype: Any = None,
) -> Plan:
    """What `convert` would do to every entry. It raises with all that is wrong, and moves no data."""
    opened, template, _ = _open(source, like)
    format = format_for(opened, template, to)
    planned = plan_for(
        opened, side_of(format), template, Options(rules, direction, lr, subtree, include, exclude, dtype), written=True
    )
    storable_plan(planned, format, abstract=True)
    return summarised(planned, format)


def inspect(source: Any) -> Summary:
    """The entries of a checkpoint or a state, with their shapes, dtypes, sizes and shardings. Reads no tensor data."""
    return summarise(_open(source, None)[0])


def verify(
    source: Any,
    converted: Any = None,
    *,
    like: Any = None,
    rules: Any = (),
    direction: str | None = None,
    lr: Any = None,
    subtree: str | None = None,
    include: Globs = (),
    exclude: Globs = (),
    dtype: Any = None,
    progress: ShowProgress = None,
) -> Report:
    """Check `source` against its checksums, or compare the bits of `converted` with what converting it gives.

    A mismatch makes `.ok` false. A checkpoint that cannot be opened raises.
    """
    with shown(progress) as callback:
        return run_verification(
            source, converted, like, Options(rules, direction, lr, subtree, include, exclude, dtype), callback
        )
