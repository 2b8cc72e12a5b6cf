"""Makes room in a fresh optimizer's groups for the settings that only the checkpoint has, such as `initial_lr`."""

from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any

from bridge.core.tree import children
from bridge.pytorch.dotted_state import is_flattened


def add_group_settings(like: Any, saved: Any) -> None:
    """Give each of the param_groups in `like` the keys that it has at the same place in `saved`."""
    if isinstance(like, MutableMapping) and isinstance(saved, Mapping) and is_flattened(like):
        parameters = {key.rpartition(".")[0] for key in like if str(key).startswith("param_groups.")}
        for key, value in saved.items():
            if str(key).rpartition(".")[0] in parameters:
                like.setdefault(key, value)
        return
    for key, ours, theirs in _pairs(like, saved):
        if key != "param_groups":
            add_group_settings(ours, theirs)
            continue
        for _, group, settings in _pairs(ours, theirs):
            if isinstance(group, MutableMapping) and isinstance(settings, Mapping):
                group.update({name: value for name, value in settings.items() if name not in group})


def _pairs(like: Any, saved: Any) -> Iterator[tuple[str, Any, Any]]:
    """The children that both have."""
    theirs = {str(key): child for key, child in children(saved) or ()}
    for key, child in children(like) or ():
        if str(key) in theirs:
            yield str(key), child, theirs[str(key)]
