"""What a scheduler has noted in the source's groups, such as `initial_lr`, and a fresh optimizer's groups lack."""

from bridge.core.tree import KeyPath
from bridge.optimizers.algorithm import SCHEDULER_KEYS
from bridge.planning.context import PlanContext

_KEYS = (*SCHEDULER_KEYS, "base_momentum", "max_momentum")


def new_setting(context: PlanContext, path: KeyPath) -> KeyPath | None:
    """Such a setting's own path, if `like` has its group there."""
    source, target = context.source, context.target
    assert target
    if not path or not source.in_optimizer(path) or path in target.leaves:
        return None
    if context.from_torch and not context.by_name:
        return None
    prefix, dot, key = str(path[-1]).rpartition(".")
    is_in_group = path[-3:-2] == ("param_groups",) or prefix.startswith("param_groups.")
    has_group = (*path[:-1], f"{prefix}{dot}lr") in target.leaves
    if key in _KEYS and is_in_group and has_group and not context.skip_or_keep_for(target, [target.name(path)]):
        return path
    return None
