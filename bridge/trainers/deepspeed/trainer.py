"""DeepSpeed as a `Trainer`: which folders are its own, and what one of its files means by itself."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from bridge.core.errors import AccessDenied, BridgeError
from bridge.core.tensor import LazyTensor
from bridge.core.text import listed
from bridge.core.tree import KeyPath
from bridge.core.values import Refused
from bridge.formats import torch_file
from bridge.formats.checkpoint import Checkpoint
from bridge.formats.names import stored_tensors
from bridge.storage.store import Location
from bridge.trainers.base import Run, Trainer
from bridge.trainers.deepspeed import counters, folders
from bridge.trainers.deepspeed.saved import read_saved
from bridge.trainers.run_files import RunFiles

_TRAINER_STATE = "trainer_state.json"  # of the Hugging Face Trainer, whose folder it then is
_WEIGHTS = re.compile(r".*\.(safetensors|pt|pth|bin|index\.json)")
_ACCELERATE_SIDE_FILE = re.compile(r"(scheduler|sampler|scaler|dl_state_dict)(_\d+)?\.\w+")
_REMEDY = "Name the folder that holds this file"
_PLACEHOLDER = Refused(f"is DeepSpeed ZeRO 3's placeholder for weights that the ranks hold in parts. {_REMEDY}")


class DeepSpeed(Trainer):
    """Reads a save folder or a tag folder whole, and never takes ZeRO's partitions or placeholders for a model."""

    name = "deepspeed"

    def recognises(self, location: Location) -> bool:
        """A tag folder, or a save folder that is not the Hugging Face Trainer's."""
        if not location.is_folder() or (location / _TRAINER_STATE).exists():
            return False
        return folders.is_tag_folder(location) or folders.is_save_folder(location)

    def opens_whole(self, folder: Location) -> bool:
        """All do, but a save folder with gathered weights beside its steps, and a tag folder of one plain file."""
        names = folder.names()
        if folders.is_tag_folder(folder):
            weight_files = list(filter(_WEIGHTS.fullmatch, names))
            return folders.UNIVERSAL in names or weight_files != [folders.MODEL_STATES]
        return not any(_WEIGHTS.fullmatch(name) and not _ACCELERATE_SIDE_FILE.fullmatch(name) for name in names)

    def read(self, location: Location, param_names: Sequence[str]) -> Run:
        """The step in a tag folder, or the latest in a save folder."""
        files = RunFiles(location)
        saved = read_saved(files, param_names)
        run = files.run(self, torch_file.NAME, saved.tree, saved.parts, saved.notes, saved.is_alone)
        return replace(run, output_notes=tuple(saved.output_notes))

    def steps_in(self, tree: Any) -> int | None:
        """The engine's steps, less those that overflowed."""
        return counters.steps_in(tree)

    def counters_at(self, tree: Any, step: int, count: int) -> Mapping[KeyPath, Any]:
        """The engine's counters, those of its own schedulers, and the client's that stood at the step."""
        return counters.counters_at(tree, step, count)

    def warnings_at(self, tree: Any, step: int, count: int) -> Sequence[str]:
        """Of the state that follows the data."""
        return counters.warnings_at(tree, step, count)

    def scheduler_count(self, tree: Any, root: KeyPath, step: int, count: int) -> int | None:
        """The engine's scheduler moves as far as the optimizer does."""
        return counters.scheduler_count(tree, root, step, count)

    def check_rank_files(self, folder: Location, names: Sequence[str]) -> None:
        """Refuse ZeRO's partitions, where a folder is wanted that has one checkpoint in one format."""
        partitions = list(filter(folders.PARTITION.fullmatch, names))
        if partitions:
            raise BridgeError(f"{folder} is a step of a DeepSpeed ZeRO run, in {listed(partitions, 4)}.")

    def amend(self, checkpoint: Checkpoint) -> Checkpoint:
        """Refuse each empty tensor that ZeRO 3 saves in place of a parameter."""
        if not _is_model_states(checkpoint):
            return checkpoint
        if checkpoint.location.is_folder() and checkpoint.tree["param_shapes"]:
            note = f"{checkpoint.location} has none of ZeRO's partitions, with the master weights and the optimizer."
            checkpoint = replace(checkpoint, notes=(*checkpoint.notes, note))
        module = checkpoint.tree["module"]
        placeholders = [key for key, leaf in module.items() if _is_placeholder(leaf)]
        if not placeholders:
            return checkpoint
        for key in placeholders:
            module[key] = _PLACEHOLDER
        return replace(checkpoint, stored=stored_tensors(checkpoint.tree))

    def file_warnings(self, file: Location) -> list[str]:
        """Warn of the partitions, or the universal checkpoint, beside a file of weights."""
        if not file.name.endswith("model_states.pt"):
            return []
        try:
            others = list(filter(folders.PARTITION.fullmatch, file.parent.names()))
        except AccessDenied:
            return [f"The folder of {file} cannot be listed. Any master weights and optimizer there are not read."]
        if (file.parent / folders.UNIVERSAL).is_folder():
            others.append(f"{folders.UNIVERSAL}/")
        if not others:
            return []
        return [
            f"The master weights and the optimizer of {file} are in {listed(others, 4)}, which are not read. "
            f"{_REMEDY} to read them."
        ]


def _is_model_states(checkpoint: Checkpoint) -> bool:
    if checkpoint.format != torch_file.NAME or len(checkpoint.files) != 1:
        return False
    tree = checkpoint.tree
    return isinstance(tree, dict) and "param_shapes" in tree and isinstance(tree.get("module"), Mapping)


def _is_placeholder(leaf: Any) -> bool:
    return isinstance(leaf, LazyTensor) and leaf.shape == (0,)
