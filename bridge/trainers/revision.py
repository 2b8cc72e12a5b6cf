"""Makes a checkpoint whose weights are computed from those that it stores, as dequantising and merging do."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from bridge.core.errors import BridgeError
from bridge.core.tree import DROP, dotted, flatten, walk
from bridge.formats.checkpoint import Checkpoint
from bridge.formats.companions import Companions
from bridge.formats.pretrained import ADAPTER_CONFIG, companions_in
from bridge.planning.clock import OPTIMIZER
from bridge.planning.request import Request
from bridge.planning.sections import Framework
from bridge.planning.undo import home_of
from bridge.rules.rule_lists import from_data

_OPTIMIZERS = (OPTIMIZER, "optimizer")
_TEMPORARY_BYTES = 8 << 20


def weights_of(checkpoint: Checkpoint) -> dict[str, Any]:
    """Its entries but an optimizer's, by their dotted names. Raises unless they are laid out as in torch."""
    origin = checkpoint.manifest.origin
    is_in_jax = origin and origin.direction and home_of(origin) is Framework.TORCH
    if origin and is_in_jax and Request(rules=from_data(origin.rules)).renames:
        raise BridgeError(
            f"{checkpoint.location} was converted with rules, so its weights are not laid out as in torch. Convert it "
            "back first, or start from the checkpoint that it was made from."
        )
    entries = flatten(checkpoint.tree)
    return {dotted(path): leaf for path, leaf in entries.items() if path and path[0] not in _OPTIMIZERS}


def companions_of(checkpoint: Checkpoint) -> Companions:
    """The config and tokenizer of its model."""
    if checkpoint.companions is not None:
        return checkpoint.companions
    return tuple(file for file in companions_in(checkpoint.folder) if file.name != ADAPTER_CONFIG)


def revised(
    checkpoint: Checkpoint, changes: Mapping[str, Any], companions: Companions, notes: Iterable[str]
) -> Checkpoint:
    """`checkpoint` with other entries.

    Args:
        checkpoint: What is stored.
        changes: Entries by their dotted names. One that the checkpoint lacks is added, and DROP removes one.
        companions: The config and tokenizer that are true of the result.
        notes: Further warnings.
    """
    _keep_temporaries_mapped()
    tree = walk(lambda path, leaf: leaf, checkpoint.tree)
    stored_names = set(map(dotted, flatten(tree)))
    for name, leaf in changes.items():
        if name not in stored_names:
            _insert(tree, name, leaf)
    tree = walk(lambda path, leaf: changes.get(dotted(path), leaf), tree)

    manifest = checkpoint.manifest
    notes = (*checkpoint.notes, *notes)
    if changes and manifest.origin:
        if manifest.origin.direction:
            notes += (
                f"The way back in the bridge.json of {checkpoint.location} is for its old weights, and is unused.",
            )
        manifest = replace(manifest, origin=None)
    return replace(checkpoint, tree=tree, manifest=manifest, companions=companions, notes=notes)


def dropping(names: Iterable[str]) -> dict[str, Any]:
    """The changes that remove these entries."""
    return dict.fromkeys(names, DROP)


def _insert(node: dict, name: str, leaf: Any) -> None:
    for key, child in node.items():
        if isinstance(child, dict) and name.startswith(f"{key}."):
            return _insert(child, name.removeprefix(f"{key}."), leaf)
    node[name] = leaf


def _keep_temporaries_mapped() -> None:
    """Free one large array, whose pages are never touched.

    glibc gives freed memory back to the system once it is twice the largest array yet freed. Without this, a computed
    tensor's temporaries are given back and faulted in again at each step, which takes as long as computing them.
    """
    np.empty(_TEMPORARY_BYTES, np.uint8)
