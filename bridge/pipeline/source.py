"""Opens a source or a template, whether it is a path or a tree in memory."""

import json
import os
import re
import sys
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from bridge.core import dtypes
from bridge.core.errors import BridgeError, InvalidType
from bridge.core.ranks import Ranks, Reach
from bridge.core.tensor import LazyTensor, NumpyTensor
from bridge.core.text import listed
from bridge.core.tree import children, flatten, is_instance, labels, walk
from bridge.core.values import Refused, raise_faults
from bridge.formats.checkpoint import Checkpoint
from bridge.formats.detect import open_checkpoint
from bridge.pipeline.identity import check_same
from bridge.planning.selection import Selection
from bridge.rules.statements import Rules, named_sizes


@dataclass
class Source:
    tree: Any
    side: str  # "torch" or "jax", or "" for a tree that has neither's arrays
    checkpoint: Checkpoint | None = None
    given: Any = None

    @property
    def label(self) -> str:
        return os.fspath(self.given) if self.checkpoint else "state in memory"

    @property
    def notes(self) -> tuple[str, ...]:
        """Warnings of what the source holds and its tree does not."""
        return self.checkpoint.notes if self.checkpoint else ()

    @property
    def folder(self) -> Path | None:
        return self.checkpoint.folder if self.checkpoint else None

    def config(self, rules: Rules) -> dict[str, int]:
        """The sizes in a Hugging Face config.json beside the weights. It is read only if a rule names a size."""
        wanted = named_sizes(rules)
        if not wanted or self.folder is None or not (file := self.folder / "config.json").is_file():
            return {}
        try:
            config = json.loads(file.read_bytes())
        except ValueError as error:
            raise BridgeError(
                f"{file} is not valid JSON: {error}. The rules look there for {listed(wanted)}. Correct it, or give "
                "the sizes as numbers."
            ) from error
        return {name: size for name, size in config.items() if type(size) is int} if isinstance(config, dict) else {}

    def named_as(self, selection: Selection) -> "Source":
        """A step with one item is that item's tree. Beside other folders, a selection may also start at the item."""
        if self.checkpoint is None or not self.checkpoint.beside_strays:
            return self
        (item,) = self.checkpoint.items
        starts = [re.split(r"[./]", name.lstrip("./"))[0] for name in (selection.subtree or "", *selection.include)]
        return replace(self, tree={item: self.tree}) if item in starts else self


def is_path(source: Any) -> bool:
    return isinstance(source, str | os.PathLike)


def _plain(tree: Any) -> Any:
    if "jax" not in sys.modules:
        return tree
    from bridge.pytrees.structure import plain

    return plain(tree)


def ranks_for(trees: Iterable[Any], group: Any = None, reach: Reach = Reach.MESH) -> Ranks:
    """The ranks that must work on these trees, paths and meshes together."""
    if "torch" not in sys.modules or not sys.modules["torch"].distributed.is_initialized():
        return Ranks()
    from bridge.pytorch import shards

    leaves = [
        leaf
        for tree in trees
        for leaf in flatten(tree if is_instance(tree, "torch", "Tensor") else _plain(tree)).values()
    ]
    across_processes = any(is_instance(leaf, "jax", "Array") and not leaf.is_fully_addressable for leaf in leaves)
    ranks = shards.ranks_holding(leaves, group, reach)
    return (
        shards.ranks_holding([], sys.modules["torch"].distributed.group.WORLD)
        if across_processes and ranks.size == 1
        else ranks
    )


def open_source(given: Any, ranks: Ranks, what: str = "source", selection: Selection | None = None) -> Source:
    """Collective over `ranks`, whose ranks must all have the entries in `selection` alike."""
    if is_path(given):
        checkpoint = ranks.run_checked(lambda: open_checkpoint(given))
        if what == "like":
            raise_faults(checkpoint.tree)
        else:
            check_same(checkpoint, selection or Selection(), ranks)
        return Source(checkpoint.tree, "jax" if checkpoint.format == "orbax" else "torch", checkpoint, given)
    tree = ranks.run_checked(lambda: _checked(given, what))
    entries = flatten(tree)
    names = labels(entries)
    in_torch = {path: leaf for path, leaf in entries.items() if is_instance(leaf, "torch", "Tensor")}
    in_jax = {
        p: leaf
        for p, leaf in entries.items()
        if any(is_instance(leaf, "jax", k) for k in ("Array", "ShapeDtypeStruct"))
    }
    ranks.agree({names[path]: f"{leaf.dtype} {tuple(leaf.shape)}" for path, leaf in (in_torch | in_jax).items()})
    lazy: dict[tuple, Any] = {}
    if in_torch:
        from bridge.pytorch.source import lazy_tensors

        lazy = lazy_tensors(in_torch, ranks)
    made: dict[int, Any] = {}
    for path, leaf in entries.items():
        if path in in_jax or isinstance(leaf, np.ndarray):
            if id(leaf) not in made:
                made[id(leaf)] = _lazy_array(leaf)
            lazy[path] = made[id(leaf)]
    side = "torch" if in_torch else "jax" if in_jax else ""
    return Source(walk(lambda path, leaf: lazy.get(path, leaf), tree), side, given=given)


def _checked(given: Any, what: str) -> Any:
    tree = _plain(given)
    if is_instance(tree, "torch.nn", "Module") or is_instance(tree, "torch.optim", "Optimizer"):
        raise InvalidType(
            f"The {what} is a {type(tree).__name__}. Pass bridge.get_state(model, optimizer), or its state_dict()."
        )
    if children(tree) is None and not hasattr(tree, "shape"):
        raise InvalidType(f"The {what} must be a checkpoint's path or a tree of tensors, not {type(tree).__name__}.")
    return tree


def _lazy_array(leaf: Any) -> LazyTensor | Refused:
    if not isinstance(leaf, np.ndarray):
        from bridge.pytrees.source import lazy

        return lazy(leaf)
    array = leaf if leaf.dtype.isnative else leaf.astype(leaf.dtype.newbyteorder("="))
    if dtypes.name_of(array.dtype) not in dtypes.IN_JAX or np.ma.is_masked(leaf):
        return Refused(f"is a NumPy array of dtype {leaf.dtype}, or with a mask, which is not supported")
    tensor = NumpyTensor(np.asarray(array))
    tensor.live = leaf
    return tensor
