"""What a scheduler has noted in the source's groups, such as `initial_lr`, and a fresh optimizer's groups lack."""

from bridge.core.tree import KeyPath
from bridge.optimizers.algorithm import SCHEDULER_KEYS
from bridge.planning.context import PlanContext

_KEYS = (*SCHEDULER_KEYS, "base_momentum", "max_momentum")


def new_setting(context: PlanContext, path: KeyPath) -> KeyPath | None:
    """Where such a setting of the source goes: to its own path, if `like` has its group there and lacks only it."""
    target = context.target
    assert target
    if not path or path in target.leaves or not context.source.in_optimizer(path):
        return None
    if context.from_torch and not context.by_name:
        return None
    prefix, dot, key = str(path[-1]).rpartition(".")  # the flattened form has "param_groups.<parameter>.<key>"
    is_in_group = path[-3:-2] == ("param_groups",) or prefix.startswith("param_groups.")
    if key not in _KEYS or not is_in_group:
        return None
    rate = (*path[:-1], f"{prefix}{dot}lr")
    if rate not in target.leaves or context.skip_or_keep_for(target, [target.name(path)]):
        return None
    return path
