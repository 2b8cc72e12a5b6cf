"""The folders of DeepSpeed ZeRO."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from bridge.core.errors import BridgeError
from bridge.core.tensor import LazyTensor
from bridge.core.text import listed
from bridge.core.values import Refused
from bridge.formats import torch_file
from bridge.formats.checkpoint import Checkpoint
from bridge.formats.names import stored_tensors
from bridge.storage.store import Location
from bridge.trainers.base import Trainer

_PARTITION = re.compile(r"(\w+_)?zero_pp_rank_\d+_?mp_rank_\d+_optim_states\.pt")
_MODEL_STATES = "model_states.pt"
_WHOLE_WEIGHTS = f"mp_rank_00_{_MODEL_STATES}"
_MERGE = "Merge them with DeepSpeed's zero_to_fp32.py, and convert what it writes"
_PLACEHOLDER = Refused(f"is DeepSpeed ZeRO 3's placeholder for weights that the ranks hold in parts. {_MERGE}")


class DeepSpeed(Trainer):
    """Recognises ZeRO's files, so that its partitions and placeholders are never taken for a model."""

    name = "deepspeed"

    def check_rank_files(self, folder: Location, names: Sequence[str]) -> None:
        """Refuse a folder with ZeRO's partitions."""
        partitions = list(filter(_PARTITION.fullmatch, names))
        if not partitions:
            return
        message = (
            f"{folder} is a DeepSpeed ZeRO checkpoint. Its master weights and optimizer are flat partitions, in "
            f"{listed(partitions, 4)}, and statebridge does not read those. {_MERGE}."
        )
        model_files = [name for name in names if name.endswith(_MODEL_STATES)]
        if model_files == [_WHOLE_WEIGHTS]:
            message += f" For the weights alone, in their training precision, name {folder / _WHOLE_WEIGHTS}."
        raise BridgeError(message)

    def amend(self, checkpoint: Checkpoint) -> Checkpoint:
        """Refuse each empty tensor that ZeRO 3 saves in place of a parameter."""
        if not _is_model_states(checkpoint):
            return checkpoint
        module = checkpoint.tree["module"]
        placeholders = [key for key, leaf in module.items() if _is_placeholder(leaf)]
        if not placeholders:
            return checkpoint
        for key in placeholders:
            module[key] = _PLACEHOLDER
        return replace(checkpoint, stored=stored_tensors(checkpoint.tree))

    def file_warnings(self, file: Location) -> list[str]:
        """Warn of the partitions beside a file of weights."""
        if not file.name.endswith(_MODEL_STATES):
            return []
        partitions = list(filter(_PARTITION.fullmatch, file.parent.names()))
        if not partitions:
            return []
        return [f"The master weights and the optimizer of {file} are in {listed(partitions, 4)}, which are not read."]


def _is_model_states(checkpoint: Checkpoint) -> bool:
    if checkpoint.format != torch_file.NAME or len(checkpoint.files) != 1:
        return False
    tree = checkpoint.tree
    return isinstance(tree, dict) and "param_shapes" in tree and isinstance(tree.get("module"), Mapping)


def _is_placeholder(leaf: Any) -> bool:
    return isinstance(leaf, LazyTensor) and leaf.shape == (0,)
