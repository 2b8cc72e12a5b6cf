"""The tensors that a plan puts in memory: the first and the last step of both `into_jax` and `into_torch`."""

from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from bridge.core import dtypes
from bridge.core.errors import Problems
from bridge.core.tensor import LazyTensor, roots
from bridge.core.tree import KeyPath, flatten, labels, walk
from bridge.core.values import built
from bridge.planning.result import Planned


class Output(NamedTuple):
    """One tensor of a plan's tree.

    Attributes:
        path: Where it is in the tree.
        name: What messages call it. No other output has this name.
        tensor: Its values.
        template: The tensor that `like` has at this path, if any.
    """

    path: KeyPath
    name: str
    tensor: LazyTensor
    template: LazyTensor | None

    @property
    def live_template(self) -> object:
        """The user's own array at this path of `like`, or None."""
        return self.template.live if self.template else None


def outputs_of(planned: Planned, available: Collection[str], framework: str) -> list[Output]:
    """The plan's tensors. Raises unless they all have values, in dtypes that are `available` in the framework."""
    entries = flatten(planned.tree)
    problems = Problems()
    outputs = []
    for path, name in labels(entries).items():
        tensor = entries[path]
        if not isinstance(tensor, LazyTensor):
            continue
        dtype = dtypes.name_of(tensor.dtype)
        if any(root.abstract for root in roots(tensor)):
            problems.add(name, f"it is abstract or on the meta device, so it has no values. {planned.remedy(path)}")
        elif dtype not in available:
            problems.add(name, f"{framework} has no {dtype}. {planned.remedy(path)}")
        target = planned.targets.get(path)
        template = target if isinstance(target, LazyTensor) else None
        outputs.append(Output(path, name, tensor, template))
    problems.raise_any("Nothing was converted.")
    return outputs


def filled_tree(planned: Planned, values: Mapping[KeyPath, Any], load: Callable[[LazyTensor], Any]) -> Any:
    """The plan's tree with `values` at their paths, and its stored objects built. `load` makes the tensors in those."""

    def fill(path: KeyPath, leaf: Any) -> Any:
        return values[path] if path in values else built(leaf, load)

    return walk(fill, planned.tree)
