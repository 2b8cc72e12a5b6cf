"""`Saved`: a save folder or a tag folder as a whole tree, and the files from which DeepSpeed resumes such a tree."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from bridge.core.errors import BridgeError, Problems
from bridge.core.text import listed
from bridge.core.tree import dotted, flatten
from bridge.core.values import Refused
from bridge.formats.pickles.opaque import carried
from bridge.planning.clock import MODEL, OPTIMIZER
from bridge.trainers.deepspeed import folders
from bridge.trainers.deepspeed.contents import Contents
from bridge.trainers.deepspeed.folders import Tag
from bridge.trainers.deepspeed.model_states import REST, SCHEDULER, ModelStates
from bridge.trainers.deepspeed.optimizer import LOSS_SCALING
from bridge.trainers.deepspeed.partitions import read_partitions
from bridge.trainers.deepspeed.universal import read_universal
from bridge.trainers.deepspeed.universal_layout import universal_files, universal_notes
from bridge.trainers.deepspeed.unpartitioned import read_unpartitioned, unpartitioned_entries
from bridge.trainers.deepspeed.weights import retied
from bridge.trainers.parts import Part, torch_part
from bridge.trainers.run_files import RunFiles

_NUMBERED_TAG = re.compile(r"global_step\d+(_universal)?")
_NEEDED = (OPTIMIZER, SCHEDULER, "global_steps", "global_samples", "skipped_steps")


@dataclass(frozen=True)
class Saved:
    """One step of a DeepSpeed run.

    Attributes:
        contents: What its files hold.
        tag: The name of its folder.
        other_tags: The other steps in its save folder.
        notes: Warnings for whoever reads it.
    """

    contents: Contents
    tag: str
    other_tags: Sequence[str]
    notes: Sequence[str]

    @property
    def tree(self) -> dict[str, Any]:
        """Its whole tree."""
        return self.contents.tree()

    @property
    def is_alone(self) -> bool:
        """Whether the folder that was named holds no other step."""
        return not self.other_tags

    @property
    def output_notes(self) -> list[str]:
        """Warnings for whoever writes its `parts`."""
        return universal_notes(self.contents) if _has_zero(self.contents.states) else []

    def parts(self, tree: Mapping[str, Any]) -> dict[str, Part]:
        """The `Layout` of a save folder with a whole `tree`: a universal checkpoint, or one file if ZeRO was off."""
        self._check_resumes(tree)
        tree = {**tree, MODEL: retied(self.contents, tree[MODEL])}
        if _has_zero(self.contents.states):
            files = universal_files(self.contents, tree)
            pointer, suffix = folders.LATEST_UNIVERSAL, "_universal"
        else:
            files = {folders.MODEL_STATES: unpartitioned_entries(self.contents, tree)}
            pointer, suffix = folders.LATEST, ""
        tag = self.tag  # accelerate and Lightning ask for their own tags by name
        if _NUMBERED_TAG.fullmatch(tag):
            tag = f"global_step{tree['global_steps']}{suffix}"
        parts = {f"{tag}/{name}": torch_part(_writable(name, content)) for name, content in files.items()}
        return {**parts, pointer: tag.encode()}

    def _check_resumes(self, tree: Mapping[str, Any]) -> None:
        """Raise for each entry that DeepSpeed needs and `tree` lacks, and for each that it has no place for."""
        own = self.tree
        problems = Problems()
        for key in tree.keys() - {MODEL, OPTIMIZER, *REST, *LOSS_SCALING, *own}:
            problems.add(str(key), "a DeepSpeed checkpoint has no place for it. Put it under client_state, or skip it.")
        needed = {key: own[key] for key in _NEEDED if key in own}
        needed[MODEL] = dict.fromkeys(_loaded_names(self.contents))
        present = {path[:depth] for path in flatten(tree) for depth in range(1, len(path) + 1)}
        for path in flatten(needed):
            if path not in present:
                lost = path if path[:1] in present else path[:1]
                problems.add(dotted(lost), "DeepSpeed cannot resume without it. Give it, or keep like's.")
        problems.raise_any()


def read_saved(files: RunFiles, param_names: Sequence[str] = ()) -> Saved:
    """The step in a tag folder, or the latest in a save folder. `param_names` serve only where ZeRO was off."""
    tag = folders.find_tag(files)
    folders.check_names(tag)
    states = _first_model_states(tag)
    states.check_is_read()
    if (tag.location / folders.UNIVERSAL).is_folder():
        contents = read_universal(tag, states)
    elif _has_zero(states) or any(map(folders.PARTITION.fullmatch, tag.location.names())):
        contents = read_partitions(tag, states)
    else:
        contents = read_unpartitioned(states, param_names)

    notes = list(contents.notes)
    others = [name for name in folders.tags_in(files.location) if name != tag.prefix]
    if others:
        notes.append(f"The latest step of {files.location} is {tag.prefix}. To read {listed(others)}, name its folder.")
    stage = states.setting("zero_optimization", "stage")
    if stage in (2, 3) and states.entries.get("frozen_param_shapes", {}) is None:
        notes.append(f"{tag.location} was saved with exclude_frozen_parameters, so the model lacks those.")
    return Saved(contents, tag.location.name, others, notes)


def _first_model_states(tag: Tag) -> ModelStates:
    name = folders.MODEL_STATES
    if not (tag.location / name).exists() and tag.location.names("zero_pp_*_model_states.pt"):
        name = folders.rank_model_states(0)
    return ModelStates(tag.location / name, tag.files.tree(tag.path(name)))


def _writable(name: str, content: Any) -> Any:
    """A file's content, with the unknown objects that it takes from `like`'s own files carried."""
    content = carried(content)
    for path, leaf in flatten(content).items():
        if isinstance(leaf, Refused):
            raise BridgeError(f"like's {name} cannot be written again: its {dotted(path)} {leaf.reason}.")
    return content


def _has_zero(states: ModelStates) -> bool:
    return states.entries.get("param_shapes") is not None


def _loaded_names(contents: Contents) -> list[str]:
    """The entries of the model that DeepSpeed reads when it resumes."""
    states = contents.states
    if not _has_zero(states):
        return list(contents.model)
    return list(states.trained) + [name for name in contents.model if name in states.buffers]
