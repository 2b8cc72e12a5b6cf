"""Recognises DeepSpeed ZeRO's files, so that its partitions and placeholders are never taken for a model."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from bridge.core.errors import BridgeError
from bridge.core.tensor import LazyTensor
from bridge.core.text import listed
from bridge.core.values import Refused

_PARTITION = re.compile(r"(\w+_)?zero_pp_rank_\d+_?mp_rank_\d+_optim_states\.pt")
_WEIGHTS = "mp_rank_00_model_states.pt"
_MERGE = "Merge them with DeepSpeed's zero_to_fp32.py, and convert what it writes"


def refuse_partitions(folder: Path, files: Sequence[Path]) -> None:
    """Raise if `files` are those of a ZeRO checkpoint."""
    partitions = [file.name for file in files if _PARTITION.fullmatch(file.name)]
    if not partitions:
        return
    message = (
        f"{folder} is a DeepSpeed ZeRO checkpoint. Its master weights and optimizer are flat partitions, in "
        f"{listed(partitions, 4)}, and statebridge does not read those. {_MERGE}."
    )
    if [file.name for file in files if file.name.endswith("model_states.pt")] == [_WEIGHTS]:
        message += f" For the weights alone, in their training precision, name {folder / _WEIGHTS}."
    raise BridgeError(message)


def warning(file: Path) -> list[str]:
    """For a file of weights that has ZeRO's partitions beside it."""
    if not file.name.endswith("model_states.pt"):
        return []
    if not (partitions := sorted(filter(_PARTITION.fullmatch, os.listdir(file.parent)))):
        return []
    return [f"The master weights and the optimizer of {file} are in {listed(partitions, 4)}, which are not read."]


def without_placeholders(tree: Any) -> Any:
    """`tree`, with a refusal for each empty tensor that ZeRO 3 saves in place of a parameter."""
    if not isinstance(tree, dict) or "param_shapes" not in tree or not isinstance(tree.get("module"), Mapping):
        return tree
    placeholder = Refused(f"is DeepSpeed ZeRO 3's placeholder for weights that the ranks hold in parts. {_MERGE}")
    for name, tensor in list(tree["module"].items()):
        if isinstance(tensor, LazyTensor) and tensor.shape == (0,):
            tree["module"][name] = placeholder
    return tree
