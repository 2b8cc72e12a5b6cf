"""All that the planner is told, apart from the source."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from bridge.planning.casts import Roles
from bridge.planning.selection import Selection
from bridge.rules.statements import Rules

NO_LIKE: Any = object()


@dataclass(frozen=True)
class Request:
    forward: bool = True  # torch to JAX
    crosses: bool = True  # False where no rules are given, and `like` is on the source's own side
    like: Any = NO_LIKE
    rules: Rules = field(default_factory=Rules)
    selection: Selection = field(default_factory=Selection)
    dtype: np.dtype | None = None
    lr: Any = None
    sizes: Mapping[str, int] = field(default_factory=dict)  # what rules may ask for by name
    partial: bool = False  # what `like` has no place for is reported, and not refused, as in dcp.load
    allow_missing: bool = False  # what has no source keeps its value in `like`, as under allow_partial_load
    undoing: bool = False  # `like` is the origin in bridge.json
    within_torch: bool = False  # both ends are torch's, and no direction is given, so rules may be mere renames
    earlier_names: Sequence[str] = ()  # what entries were called around an undo, which `exclude` may also mean
    roles: Roles = field(default_factory=Roles)  # the planner finds these itself
