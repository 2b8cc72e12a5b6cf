"""What a pytree's metadata says in words that our reader does not know, and that the installed Orbax may.

Importing this module imports Orbax and JAX, so that is done only once such a thing is met.
"""

import asyncio
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import orbax.checkpoint as ocp
from etils import epath
from orbax.checkpoint._src.metadata.tree import InternalTreeMetadata

from bridge.core import dtypes, limits
from bridge.core.errors import BridgeError, described
from bridge.core.tensor import NumpyTensor
from bridge.core.tree import Index, KeyPath, walk
from bridge.core.values import Refused
from bridge.formats.folder import CheckpointFolder
from bridge.formats.orbax.schema import LeafType, Schema
from bridge.storage.local import disk_path
from bridge.storage.store import Location

_UPGRADE = "If a newer Orbax wrote it, upgrade orbax-checkpoint."


def read_schema(file: Location, metadata: Any) -> Schema:
    """The content of a `_METADATA`, as Orbax understands it. Raises if it does not."""
    try:
        parsed = InternalTreeMetadata.from_json(metadata)
        keys = [(entry.jax_keypath(), entry.value_metadata) for entry in parsed.tree_metadata_entries]
    except Exception as error:
        raise BridgeError(
            f"{file} is not laid out as statebridge expects, and Orbax {ocp.__version__} cannot read it either "
            f"({described(error)}). {_UPGRADE} If not, copy or save the checkpoint again."
        ) from error
    leaves = {_path(path): LeafType(value.value_type, not value.skip_deserialize) for path, value in keys}
    return Schema(leaves, parsed.use_ocdbt, parsed.use_zarr3, not parsed.store_array_data_equal_to_fill_value)


def read_leaf(folder: CheckpointFolder, schema: Schema, name: str, kind: str) -> Any:
    """A leaf that is no Zarr array, as Orbax restores it. That reads it at once."""
    handler = ocp.type_handlers.get_type_handler(kind) if ocp.type_handlers.has_type_handler(kind) else None
    # A handler that the program has registered may do anything with the bytes, such as unpickle them.
    if handler is None or not type(handler).__module__.startswith("orbax."):
        return Refused(
            f"is of the type {kind!r:.100}, for which Orbax {ocp.__version__} has no handler of its own. {_UPGRADE} "
            "If your own TypeHandler did, restore it with that"
        )
    folder.locate(name)  # the handler makes a path of it
    with _on_disk(folder.location, name) as directory:
        info = ocp.type_handlers.ParamInfo(
            name=name,
            parent_dir=epath.Path(directory),
            skip_deserialize=False,
            is_ocdbt_checkpoint=schema.in_database,
            use_zarr3=schema.is_zarr3,
        )
        try:
            with ThreadPoolExecutor(1) as thread:  # a notebook's own thread has an event loop already
                (value,) = thread.submit(asyncio.run, handler.deserialize([info], [ocp.RestoreArgs()])).result()
        except Exception as error:
            raise BridgeError(
                f"Orbax {ocp.__version__} cannot restore {name} in {folder.location}: {described(error)}."
            ) from error
    return walk(lambda _, leaf: _as_entry(leaf), value)


def _path(keys: tuple) -> KeyPath:
    names = map(ocp.utils.get_key_name, keys)
    return tuple(Index(name) if isinstance(name, int) else name for name in names)


def _as_entry(leaf: Any) -> Any:
    if leaf is None or isinstance(leaf, bool | int | float | str | bytes | dict | list | tuple):
        return leaf
    if isinstance(leaf, np.ndarray | np.generic) and dtypes.name_of(leaf.dtype) in dtypes.IN_JAX:
        return NumpyTensor(np.asarray(leaf))
    return Refused(f"is restored by Orbax as a {type(leaf).__name__}, which is neither an array nor a plain value")


@contextmanager
def _on_disk(folder: Location, name: str) -> Iterator[Path]:
    """The folder, or a copy of it if it is in a bucket. Orbax would not use our credentials, or reach most stores."""
    if not folder.store.is_remote:
        yield disk_path(folder).absolute()
        return
    checked = CheckpointFolder(folder)
    files = {file: checked[file] for file in folder.walk()}
    if sum(source.size for source in files.values()) > limits.METADATA_BYTES:
        raise BridgeError(f"Only Orbax can read {name} in {folder}, and only from a disk. Download the checkpoint.")
    with tempfile.TemporaryDirectory() as copy:
        for file, source in files.items():
            path = Path(copy, file)
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("wb") as stream:
                stream.writelines(source.scan())
        yield Path(copy)
