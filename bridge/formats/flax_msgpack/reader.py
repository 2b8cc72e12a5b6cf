"""Opens one msgpack file of Flax's."""

import re
from collections.abc import Mapping
from typing import Any

from bridge.core.errors import BridgeError, Damaged
from bridge.core.tensor import LazyTensor
from bridge.core.tree import KeyPath, dotted, flatten, slashed, walk
from bridge.core.values import Refused
from bridge.formats.checkpoint import Checkpoint
from bridge.formats.codec import same_value
from bridge.formats.flax_msgpack import NAME, VERBATIM
from bridge.formats.flax_msgpack.parser import Parsed, parse, with_plain_scalars
from bridge.formats.flax_msgpack.state_dict import Form, needs_verbatim, state_dict
from bridge.formats.manifest import Manifest
from bridge.formats.names import stored_names, stored_tensors
from bridge.formats.orbax.aggregate import placeholder_for
from bridge.formats.recorded_tree import as_fault, restore
from bridge.storage.byte_sources import ByteSource, Checked
from bridge.storage.store import Location
from bridge.storage.strided import StridedTensor

_SAVED_APART = "//GDAPlaceholder:"  # how flax.training.checkpoints marks an array of several hosts
_MANIFEST_SIGN = re.compile(rb'.{20}"format":\d+,"tree":', re.DOTALL)  # far enough from its key to outlive it


def read(file: Location) -> Checkpoint:
    """The checkpoint that is this one file."""
    parsed = parse(file.open())
    manifest = _manifest(parsed, file)
    files = frozenset([file.name])
    if manifest is None:
        tree = _without_placeholders(parsed.tree, file)
        notes = {VERBATIM: True} if needs_verbatim(tree) else {}
        return Checkpoint(file, NAME, tree, stored_tensors(tree), Manifest(notes=notes), files)
    tree = _with_checksums(with_plain_scalars(parsed.tree), manifest)
    stored = stored_tensors(tree)
    restored = restore(manifest, tree, stored)
    _check_agree(tree, state_dict(restored, Form.of(manifest)), manifest)
    return Checkpoint(file, NAME, restored, stored, manifest, files)


def shard_entries(file: ByteSource) -> dict[str, Any]:
    """The entries of one shard, by the slashed names that its index has for them."""
    tree = parse(file).tree
    if not isinstance(tree, Mapping):
        raise BridgeError(f"{file.name} holds no dict, so it cannot be a shard. Correct the index.")
    leaves = flatten(tree)
    entries = {slashed(path): leaf for path, leaf in leaves.items() if path}
    if tree and len(entries) < len(leaves):
        raise BridgeError(f"{file.name} has two entries with one slashed name. Name the file, and not its index.")
    return entries


def _manifest(parsed: Parsed, file: Location) -> Manifest | None:
    """The bridge.json under the first of two equal keys, if we wrote the file."""
    if len(parsed.top) < 2:
        return None
    (key, text), (next_key, _) = parsed.top[:2]
    if not isinstance(text, bytes):
        return None
    if key == next_key:
        return Manifest.parse_inside(text, file)
    if _MANIFEST_SIGN.match(text):
        raise Damaged(file, f"the {Manifest.FILE} in it has lost its place")
    return None


def _without_placeholders(tree: Any, file: Location) -> Any:
    """Refuse the text that stands for an array which is stored elsewhere."""

    def checked(_: KeyPath, leaf: Any) -> Any:
        if placeholder_for(leaf) is not None:
            raise BridgeError(f"{file} is only the msgpack file of an Orbax checkpoint. Name its folder.")
        if isinstance(leaf, str) and leaf.startswith(_SAVED_APART):
            return Refused(
                f"was saved by several hosts into {file.name}_gda, which is not read. Restore it with "
                "flax.training.checkpoints, and pass that tree as the source"
            )
        return leaf

    return walk(checked, tree)


def _with_checksums(tree: Any, manifest: Manifest) -> Any:
    names = stored_names(flatten(tree))

    def checked(path: KeyPath, leaf: Any) -> Any:
        if isinstance(leaf, Refused):
            return as_fault(leaf, dotted(path), manifest)
        if not isinstance(leaf, StridedTensor):
            return leaf
        crc = manifest.checksum(names[path], 0)
        if crc is None:
            raise manifest.mismatch(f"{dotted(path)} is new")
        return StridedTensor(Checked(leaf.byte_source, crc, mismatch=manifest.mismatch), leaf.shape, leaf.dtype)

    return walk(checked, tree)


def _check_agree(own: Any, recorded: Any, manifest: Manifest) -> None:
    """Flax reads the file's own keys and values, so they must be those that bridge.json records."""
    own_leaves = flatten(own)
    recorded_leaves = flatten(recorded)
    unmatched = own_leaves.keys() ^ recorded_leaves.keys()
    if unmatched:
        raise manifest.mismatch(f"only one of them has {min(map(dotted, unmatched))}")
    for path, leaf in recorded_leaves.items():
        other = own_leaves[path]
        if isinstance(leaf, LazyTensor | Refused):
            continue
        if isinstance(other, LazyTensor) or not same_value(leaf, other):
            raise manifest.mismatch(f"{dotted(path)} has changed")
