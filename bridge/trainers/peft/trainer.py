"""A folder that holds nothing but a PEFT adapter."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from bridge.core.errors import BridgeError, if_readable
from bridge.core.text import listed
from bridge.core.values import refusal_in
from bridge.formats import safetensors
from bridge.formats.base import WriteRequest
from bridge.formats.checkpoint import Checkpoint
from bridge.formats.folder import read_json
from bridge.formats.safetensors.writer import SafetensorsWriter
from bridge.formats.writer import Writer
from bridge.storage.store import Location
from bridge.trainers.base import Run, Trainer
from bridge.trainers.parts import Part, PartsWriter
from bridge.trainers.peft.config import AdapterConfig
from bridge.trainers.peft.folder import (
    CONFIG,
    CONFIG_FILE,
    ENTRIES,
    WEIGHT_FILES,
    adapter_parts,
    has_adapter,
    read_adapter,
)
from bridge.trainers.run_files import RunFiles

NAME = "peft"


class Peft(Trainer):
    """What `PeftModel.save_pretrained` writes."""

    name = NAME

    def recognises(self, location: Location) -> bool:
        """An adapter's folder, unless it is a checkpoint of the Trainer."""
        return has_adapter(location) and not (location / "trainer_state.json").exists()

    def read(self, location: Location, param_names: Sequence[str]) -> Run:
        """The adapter's weights, config and scales."""
        files = RunFiles(location)
        entries = read_adapter(files)
        return files.run(self, safetensors.NAME, entries, partial(_layout, like=entries))

    def amend(self, checkpoint: Checkpoint) -> Checkpoint:
        """Warn of the scale, where only an adapter's weights are read."""
        if checkpoint.files.isdisjoint(WEIGHT_FILES) or not isinstance(checkpoint.tree, Mapping):
            return checkpoint
        return replace(checkpoint, notes=(*checkpoint.notes, *_scale_warning(checkpoint)))


def asks_for_adapter(request: WriteRequest) -> bool:
    """Whether a safetensors output is a folder, and is modelled on the weights of an adapter's folder."""
    like = request.like
    if like is None or request.suffix == safetensors.SUFFIX:
        return False
    return has_adapter(like.location) and not like.files.isdisjoint(WEIGHT_FILES)


def brings_config(tree: Any, like: Checkpoint) -> bool:
    """Whether a source has an adapter's config, and `like` is a folder with one that was not opened whole."""
    if not (isinstance(tree, Mapping) and CONFIG in tree) or isinstance(like, Run):
        return False
    return Peft().recognises(like.location) and not like.files.isdisjoint(WEIGHT_FILES)


def adapter_writer(request: WriteRequest) -> Writer:
    """The writer of such a folder. Its config is `like`'s, and its weights have the one name that PEFT opens."""
    parts = {WEIGHT_FILES[0]: partial(SafetensorsWriter, request.tree, sharded=False)}
    return PartsWriter(request.tree, request.manifest, request.budget, parts, NAME, request.companions)


def _layout(tree: Mapping[str, Any], like: Mapping[str, Any]) -> dict[str, Part]:
    others = [str(key) for key in tree if key not in ENTRIES]
    if others:
        raise BridgeError(f"An adapter's folder has no place for {listed(others)}. Exclude that.")
    return adapter_parts(tree, like)


def _scale_warning(weights: Checkpoint) -> list[str]:
    file = weights.folder / CONFIG_FILE
    if weights.location.is_folder() and not file.is_file():
        return [f"{weights.location} has an adapter's weights and no {CONFIG_FILE}, which holds their scale."]
    scales: dict[str, Any] = {}
    with if_readable(OSError):  # the weights can be read without it
        config = AdapterConfig(read_json(file.open()), file)
        scales = config.scales({str(key): leaf for key, leaf in weights.tree.items()})
    if not scales:
        return []
    if refusal := refusal_in(scales):
        return [f"This LoRA's scale {refusal.reason}."]
    values = listed([f"{scale:g}" for scale in sorted(set(scales.values()))])
    return [f"This LoRA's scale is only in {file}, and is not in its weights: B @ A is to be multiplied by {values}."]
