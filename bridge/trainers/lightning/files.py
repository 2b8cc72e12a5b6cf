"""The two forms in which Lightning stores the dict that is its checkpoint."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from bridge.core.errors import BridgeError, if_readable
from bridge.core.text import listed
from bridge.core.tree import flatten
from bridge.formats import dcp, torch_file
from bridge.formats.dcp import metadata
from bridge.formats.folder import CheckpointFolder
from bridge.formats.pickles.inert import Record
from bridge.formats.pickles.objects import ATTRIBUTE_DICTS
from bridge.formats.pickles.opaque import Unopened
from bridge.formats.torch_file import archive
from bridge.storage.decompress import Workspaces
from bridge.storage.store import Location
from bridge.trainers.lightning import VERSION
from bridge.trainers.parts import Part, dcp_part, torch_part
from bridge.trainers.run_files import RunFiles

WEIGHTS = "state_dict"
OPTIMIZERS = "optimizer_states"
META = "meta.pt"
_FSDP_WEIGHTS = "model"  # FSDPStrategy's key in the DCP
HYPERPARAMETERS = ("hyper_parameters", "datamodule_hyper_parameters")


@dataclass(frozen=True)
class Form:
    """How a checkpoint is stored.

    Attributes:
        sharded_weights: The key of the weights in the DCP, or None if it is one file.
    """

    sharded_weights: str | None = None

    @property
    def format(self) -> str:
        """The format of its weights."""
        return dcp.NAME if self.sharded_weights else torch_file.NAME

    def parts(self, saved: Mapping[str, Any]) -> dict[str, Part]:
        """The files for Lightning's dict."""
        if not self.sharded_weights:
            return {"": torch_part(saved)}
        meta = dict(saved)
        sharded = {self.sharded_weights: meta.pop(WEIGHTS)}
        for index, optimizer in enumerate(meta.pop(OPTIMIZERS, ())):
            sharded[f"optimizer_{index}"] = optimizer
        return {"": dcp_part(sharded), META: torch_part(meta)}


def is_checkpoint(location: Location) -> bool:
    """Whether Lightning's Trainer saved this file or folder."""
    with if_readable(OSError):
        if location.is_folder():
            return _is_sharded(location)
        saved = archive.read_value(location.open(), Workspaces())
        return _is_marked(saved) and isinstance(saved.get(WEIGHTS), Mapping)
    return False


def read(files: RunFiles) -> tuple[dict[str, Any], Form]:
    """Lightning's dict as one file would have it, and the form in which it is stored."""
    if not files.location.is_folder():
        return _pickled(files, ""), Form()
    meta = _pickled(files, META)
    sharded = files.tree("")
    saved = as_in_one_file(sharded)
    if WEIGHTS not in saved or saved.keys() - {WEIGHTS, OPTIMIZERS}:
        raise BridgeError(
            f"{files.location} holds {listed(list(sharded))}, and Lightning's own strategies save only the weights and "
            "the optimizers there. Read it without whole."
        )
    return meta | saved, Form(WEIGHTS if WEIGHTS in sharded else _FSDP_WEIGHTS)


def as_in_one_file(entries: Mapping[str, Any]) -> dict[str, Any]:
    """The entries, with those that have other keys in a folder's DCP under the keys that a file has."""
    saved = dict(entries)
    if WEIGHTS not in saved and _FSDP_WEIGHTS in saved:
        saved[WEIGHTS] = saved.pop(_FSDP_WEIGHTS)
    optimizers: list[Any] = []
    while (key := f"optimizer_{len(optimizers)}") in saved:
        optimizers.append(saved.pop(key))
    if optimizers:
        saved[OPTIMIZERS] = optimizers
    return saved


def _is_marked(saved: Any) -> bool:
    return isinstance(saved, Mapping) and VERSION in saved


def _is_sharded(folder: Location) -> bool:
    """Fabric saves a meta.pt too, of whatever the user gave it. A save that did not finish has none, or a bad one."""
    if not folder.names("*.distcp"):
        return False
    if not (folder / META).is_file():
        if folder.suffix != ".ckpt":
            return False
        entries = metadata.read(CheckpointFolder(folder)).entries
        return any(key.startswith("optimizer_0.") for key in entries)
    with if_readable():
        return _is_marked(archive.read_value((folder / META).open(), Workspaces()))
    return True


def _pickled(files: RunFiles, name: str) -> dict[str, Any]:
    """A torch.save file. In its hyperparameters an AttributeDict stays one, since the user's module will need that."""
    checkpoint = files.checkpoint(name)
    saved = dict(checkpoint.tree)
    exact = archive.read(checkpoint.location.open(), checkpoint.workspaces, unopened=ATTRIBUTE_DICTS).value
    return saved | {key: exact[key] for key in HYPERPARAMETERS if _has_attribute_dict(exact.get(key))}


def _has_attribute_dict(tree: Any) -> bool:
    nodes = [leaf.node for leaf in flatten(tree).values() if isinstance(leaf, Unopened)]
    return any(isinstance(node, Record) and node.name in ATTRIBUTE_DICTS for node in nodes)
