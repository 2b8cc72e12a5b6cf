"""Where a planned tensor's data is, and the checks that come before it is put in memory."""

from collections.abc import Collection

from bridge.core import dtypes
from bridge.core.elementwise import Elementwise
from bridge.core.errors import Problems
from bridge.core.tensor import LazyTensor, roots
from bridge.core.tree import KeyPath, flatten, labels
from bridge.planning.result import Planned


def is_on_devices(tensor: LazyTensor) -> bool:
    """Whether reading it on this host would need other ranks, or a copy from an accelerator."""

    def is_remote(root: LazyTensor) -> bool:
        if root.is_distributed:
            return True
        devices = root.live.devices() if hasattr(root.live, "devices") else [getattr(root.live, "device", "cpu")]
        return any(getattr(device, "platform", getattr(device, "type", "cpu")) != "cpu" for device in devices)

    return any(map(is_remote, roots(tensor)))


def unmoved(tensor: LazyTensor) -> LazyTensor:
    """The tensor whose elements this one has in the same places, as a cast has."""
    return unmoved(tensor.inputs[0]) if isinstance(tensor, Elementwise) else tensor


def tensors_of(planned: Planned, available: Collection[str], framework: str) -> dict[KeyPath, tuple[str, LazyTensor]]:
    """Each tensor with its name, once it is certain that all have values in a dtype that the framework has."""
    entries, problems = flatten(planned.tree), Problems()
    found = {
        path: (name, entries[path]) for path, name in labels(entries).items() if isinstance(entries[path], LazyTensor)
    }
    for path, (name, tensor) in found.items():
        if any(root.abstract for root in roots(tensor)):
            problems.add(name, f"it is abstract or on the meta device, so it has no values. {planned.remedy(path)}")
        elif dtypes.name_of(tensor.dtype) not in available:
            problems.add(name, f"{framework} has no {dtypes.name_of(tensor.dtype)}. {planned.remedy(path)}")
    problems.raise_any("Nothing was converted.")
    return found
