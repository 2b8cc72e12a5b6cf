"""The files of one iteration's folder, and of the folder that holds a run's iterations."""

import posixpath
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from bridge.core.errors import BridgeError, Damaged, Unfinished, if_readable
from bridge.core.scalars import number
from bridge.core.values import raise_faults
from bridge.formats import detect
from bridge.formats.folder import read_json
from bridge.storage.store import Location
from bridge.trainers.megatron import TRAIN_STATE
from bridge.trainers.parts import Part, dcp_part, torch_part
from bridge.trainers.run_files import RunFiles

TRACKER = "latest_checkpointed_iteration.txt"
_CONFIG = "metadata.json"
_COMMON_FILE = "common.pt"
_COMMON_KEY = "common_state/shard_0_1"  # where newer releases keep it instead
_TRAIN_STATE_FILE = "train_state.pt"  # newer releases take their counters from it, if it is there
_LATEST_TRAIN_STATE = "latest_train_state.pt"
_BACKEND = "torch_dist"
_RELEASE = "release"  # stands for the iteration of a model that is not to be trained on
_ITERATION = re.compile(r"iter_\d{7,}")


@dataclass(frozen=True)
class Form:
    """How a checkpoint is stored.

    Attributes:
        config: Its metadata.json.
        has_common_file: Whether its common state is in common.pt, and not in the DCP.
        tracked: What the tracker says, if it was opened as a run's folder.
    """

    config: bytes
    has_common_file: bool
    tracked: str | None

    def parts(self, sharded: Mapping[str, Any], common: Mapping[str, Any]) -> dict[str, Part]:
        """The files for these entries. Those that tell Megatron that the save has finished come last."""
        common = dict(common)
        train_state = common.pop(TRAIN_STATE, None)
        parts: dict[str, Part]
        if self.has_common_file:
            parts = {"": dcp_part(sharded), _COMMON_FILE: torch_part(common)}
        else:
            parts = {"": dcp_part({**sharded, _COMMON_KEY: [common]})}
        if train_state is not None:
            parts[_TRAIN_STATE_FILE] = torch_part(train_state)
        parts[_CONFIG] = self.config
        if self.tracked is None:
            return parts

        tracked = self.tracked if self.tracked == _RELEASE else str(common.get("iteration", self.tracked))
        parts = {posixpath.join(_folder_of(tracked), name).rstrip("/"): part for name, part in parts.items()}
        if train_state is not None:
            parts[_LATEST_TRAIN_STATE] = torch_part(train_state)
        return parts | {TRACKER: tracked.encode()}


def is_checkpoint(folder: Location) -> bool:
    """Whether Megatron saved this folder, or began to."""
    if (folder / TRACKER).is_file():
        return True
    is_dcp = bool(folder.names("*.distcp"))
    has_common_file = (folder / _COMMON_FILE).is_file()
    if is_dcp and (has_common_file or _ITERATION.fullmatch(folder.name)):
        return True
    if is_dcp or has_common_file:
        with if_readable(OSError):
            config = read_json((folder / _CONFIG).open())
            return isinstance(config, dict) and "sharded_backend" in config
    return False


def is_only_a_run(folder: Location) -> bool:
    """Whether it holds a run's iterations, and no weights of its own."""
    if not (folder / TRACKER).is_file():
        return False
    return (folder / _LATEST_TRAIN_STATE).is_file() or detect.match_folder(folder) is None


def is_alone(folder: Location) -> bool:
    """Whether it holds no more than one iteration."""
    iterations = [name for name in folder.folders() if name == _RELEASE or _ITERATION.fullmatch(name)]
    return len(iterations) <= 1


def read(files: RunFiles) -> tuple[dict[str, Any], dict[str, Any], Form]:
    """The DCP's entries, the common state, and the form in which they are stored."""
    tracked = _tracked(files) if (files.location / TRACKER).is_file() else None
    step = "" if tracked is None else _folder_of(tracked)
    config = _config(files, step)
    sharded = dict(files.tree(step))
    has_common_file = _COMMON_KEY not in sharded or (files.location / step / _COMMON_FILE).is_file()
    if has_common_file:
        common = files.tree(posixpath.join(step, _COMMON_FILE))
    else:
        entry = sharded.pop(_COMMON_KEY)
        raise_faults(entry)
        (common,) = entry
    common = dict(common)
    if (files.location / step / _TRAIN_STATE_FILE).is_file():
        common[TRAIN_STATE] = files.tree(posixpath.join(step, _TRAIN_STATE_FILE))
        files.claim(_LATEST_TRAIN_STATE)
    if tracked not in (None, _RELEASE) and str(common.get("iteration", tracked)) != tracked:
        raise Damaged(files.location, f"{step} holds the iteration {common['iteration']}")
    return sharded, common, Form(config, has_common_file, tracked)


def name_warnings(folder: Location, common: Mapping[str, Any]) -> list[str]:
    """A warning, if an iteration's folder has another's common state. Nothing in the DCP shows which is right."""
    iteration = number(common.get("iteration"))
    if not _is_misnamed(folder, iteration):
        return []
    return [
        f"{folder} holds the iteration {iteration}. Unless it was renamed, its files are of two saves, and the "
        "optimizer's step is wrong."
    ]


def destination_warnings(like: Location, iteration: int | None, destination: Location) -> list[str]:
    """A warning, if `destination` is named as an iteration of a run, and Megatron-LM would not resume from it."""
    if iteration is None or not _ITERATION.fullmatch(destination.name):
        return []
    if (like / TRACKER).is_file():
        return [
            f"like is a run's folder, so {destination} is one too, with the iteration inside it. To add an iteration "
            "to a run, give an iteration's folder as like."
        ]
    if _is_misnamed(destination, iteration):
        return [f"{destination} holds the iteration {iteration}. Megatron-LM needs it in {_folder_of(str(iteration))}."]
    tracker = destination.parent / TRACKER
    if (destination.parent / _LATEST_TRAIN_STATE).is_file():
        return [
            f"To have Megatron resume from this iteration, write {iteration} in {tracker}, and copy its "
            f"{_TRAIN_STATE_FILE} over {_LATEST_TRAIN_STATE} there."
        ]
    if tracker.is_file() and bytes(tracker.open().take()).strip() == str(iteration).encode():
        return []
    return [f"To have Megatron-LM resume from this iteration, write {iteration} in {tracker}."]


def _is_misnamed(folder: Location, iteration: int | None) -> bool:
    if iteration is None or not _ITERATION.fullmatch(folder.name):
        return False
    return int(folder.name.removeprefix("iter_")) != iteration


def _folder_of(tracked: str) -> str:
    return tracked if tracked == _RELEASE else f"iter_{int(tracked):07d}"


def _tracked(files: RunFiles) -> str:
    text = files.content(TRACKER).decode(errors="replace").strip()
    if text == _RELEASE:
        return text
    if not re.fullmatch(r"[0-9]{1,18}", text):
        raise Damaged(files.location / TRACKER, "it names no iteration")
    return str(int(text))


def _config(files: RunFiles, step: str) -> bytes:
    """metadata.json, once it is found to be that of a `torch_dist` checkpoint."""
    folder = files.location / step
    if not folder.is_folder():
        raise Unfinished(files.location, f"{TRACKER} names {step}, which is missing")
    if folder.names("mp_rank_*"):
        raise BridgeError(f"{folder} has a file for each model-parallel rank. Save it with --ckpt-format {_BACKEND}.")
    if not (folder / _CONFIG).is_file():
        raise Unfinished(folder, f"{_CONFIG} is missing, so the save did not finish, or its format is not {_BACKEND}")
    name = posixpath.join(step, _CONFIG)
    config = files.json(name)
    backend = config.get("sharded_backend") if isinstance(config, dict) else None
    if not isinstance(backend, str):
        raise Damaged(folder / _CONFIG, "it names no sharded_backend")
    if backend != _BACKEND:
        raise BridgeError(
            f"{folder} is in Megatron's format {backend}, by its {_CONFIG}. Save it with --ckpt-format {_BACKEND}."
        )
    return files.content(name)
