"""What to tell the user about a plan as a whole: arguments that had no effect, and entries that were left over."""

import re
from collections import Counter
from collections.abc import Collection, Sequence

from bridge.core import dtypes
from bridge.core.globs import matches
from bridge.core.remedies import option
from bridge.core.tensor import AbstractTensor
from bridge.core.text import folded_lines, listed
from bridge.core.tree import KeyPath, dotted
from bridge.optimizers.algorithm import BOOKKEEPING
from bridge.planning import exclusions
from bridge.planning.context import PlanContext
from bridge.planning.rows import Status
from bridge.planning.selection import selecting_after_rules
from bridge.rules.rule_lists import of_kind
from bridge.rules.statements import Skip


def check_dtype_applies(context: PlanContext) -> None:
    """Refuse a `dtype` that no tensor gets. If that is only because they are all spared, warn."""
    builder, request = context.builder, context.request
    if request.dtype is None or request.undoing:
        return
    name = dtypes.name_of(request.dtype)
    if any(row.entry.dtype == name for row in builder.rows if row.destination):
        return
    if context.casts.has_spared:
        builder.warn(f"{option('dtype', name)} casts nothing: the selection has no weights.")
    elif context.target is None:
        builder.problems.add("dtype", "it casts the model's floating-point tensors, and the selection has none.")
    else:
        builder.problems.add("dtype", f"like decides the dtypes, and has no {name} tensor. Change like, or drop dtype.")


def warn_of_late_excludes(context: PlanContext, left_out: Collection[str]) -> None:
    """Warn of each `exclude` glob that has `left_out` nothing, and names tensors that the rules make."""
    if not context.request.renames or context.request.undoing:
        return
    for glob in context.request.selection.idle_excludes(left_out):
        made = [dotted(path) for path in context.builder.sources]
        covered = [name for name in made if matches(name, [glob])]
        if covered:
            context.builder.warn(
                f"{option('exclude', glob)} does not leave out {listed(folded_lines(covered), 3)}. "
                f"{selecting_after_rules()}"
            )


def warnings(context: PlanContext) -> list[str]:
    """Those about the plan as a whole, and then those that came up along the way."""
    builder, request = context.builder, context.request
    lines = []
    unplaced = [path for path in context.unplaced if _is_missed(context, path)]
    if unplaced:
        lines.append(f"The destination has no place for {_unplaced_names(context, unplaced)}.")
    if not request.undoing:
        lines += exclusions.warnings(context)
        lines += _stale_optimizer(context)
        lines += _lacking_for_config(context)
        lines += _skips_of_what_is_made(context)
    lines += context.casts.warnings(builder.values, builder.sources)
    if context.stays_flat and _moves_optimizer(context) and any(rule.renames for rule in context.model_rules):
        lines.append("The optimizer's state is renamed with the model, but its param_groups still list the old names.")
    if request.lr is not None and not context.is_lr_used:
        lines.append("lr was not used: it applies only where Optax's state goes to torch.")
    return lines + builder.warnings


def _moves_optimizer(context: PlanContext) -> bool:
    source = context.source
    moved = (path for paths in context.builder.sources.values() for path in paths)
    return bool(source.torch_optimizers) and any(map(source.in_optimizer, moved))


def _lacking_for_config(context: PlanContext) -> list[str]:
    """A warning, if a Skip leaves out tensors that the model of a config needs."""
    builder = context.builder
    omitted = [row.destination for row in builder.rows if row.destination and row.entry.status == Status.SKIPPED]
    leaves = {builder.name(path): builder.like[path] for path in omitted}
    names = [name for name, leaf in leaves.items() if isinstance(leaf, AbstractTensor) and leaf.takes_any_dtype]
    if not names or context.request.implied_skips:
        return []
    return [
        f"The model of like's config has {listed(folded_lines(names), 3)}, and the result does not. To keep those, "
        "give a like that has their weights."
    ]


def _skips_of_what_is_made(context: PlanContext) -> list[str]:
    """A warning for each Skip that has no effect, since it only names tensors that the rules make."""
    in_use = {(row.statement.torch, row.statement.jax) for row in context.builder.rows if row.statement}
    idle = [skip for skip in of_kind(context.rules, Skip) if (skip.torch, skip.jax) not in in_use]
    skips = context.source.framework.other.skip_table(idle)
    if not skips:
        return []
    covered: dict[str, list[str]] = {}
    for name in context.made_names:
        skip = skips.covering([name])
        if skip:
            covered.setdefault(repr(skip), []).append(name)
    return [
        f"{skip} does not leave out {listed(folded_lines(names), 3)}, since a Rule makes them. "
        "Skip their source instead, or convert the result again with an exclude."
        for skip, names in covered.items()
    ]


def _stale_optimizer(context: PlanContext) -> list[str]:
    """A warning, if a Skip leaves all of `like`'s optimizer beside new weights."""
    target = context.target
    if target is None or context.request.implied_skips:
        return []
    slots = [row for row in context.builder.rows if row.destination and target.in_optimizer(row.destination)]
    slots = [row for row in slots if row.entry.shape]
    if not slots or not all(row.entry.status == Status.KEPT and isinstance(row.statement, Skip) for row in slots):
        return []
    return ["The optimizer keeps the moments that like has, which belong to like's weights and not to the new ones."]


def remarks(context: PlanContext) -> list[str]:
    """How many of the source's entries were skipped, for each reason that was given, and the copies that were found."""
    skipped = [row.entry for row in context.builder.rows if row.source and row.entry.status == Status.SKIPPED]
    reasons = Counter(entry.note for entry in skipped if entry.note)
    lines = [f"Skipped {count}: {reason}." for reason, count in reasons.items()]
    for pair in context.request.found_copies:
        lines.append(f"{context.source.framework.pick(pair)} has the model's structure, and gets the model's rules.")
    return lines


def _unplaced_names(context: PlanContext, unplaced: Sequence[KeyPath]) -> str:
    """A trainer's state has hundreds of small entries, so a key with nothing placed under it stands for them all."""
    if context.request.trainer is None:
        return listed(folded_lines(map(context.source.name, unplaced)), 4)
    placed = {path[0] for paths in context.builder.sources.values() for path in paths}
    names = [context.source.name(path if path[0] in placed else path[:1]) for path in unplaced]
    return listed(folded_lines(dict.fromkeys(names)), 12)


def _is_missed(context: PlanContext, path: KeyPath) -> bool:
    """Whether an entry with no place is worth a warning. Optax keeps torch's settings in its transformation."""
    steps = []
    for key in context.source.bare(path):
        steps += re.split(r"[./]", str(key))  # a flat key, such as "param_groups.0.lr", has several
    if "param_groups" not in steps:
        return True
    if context.target is None or not context.target.torch_optimizers:
        return False
    return not any(step in BOOKKEEPING for step in steps[-2:])
