"""The same jobs, done with the stock libraries."""

import os
import sys
import time


def _save_orbax(state, out):
    import orbax.checkpoint as ocp
    import torch
    from torch.utils._pytree import tree_flatten_with_path

    arrays = {
        ".".join(str(key)[1:-1].strip("'") for key in path): leaf.numpy()
        for path, leaf in tree_flatten_with_path(state)[0]
        if torch.is_tensor(leaf)
    }
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(out, arrays)


def load_and_save(source, out):
    import torch
    import torch.distributed.checkpoint as dcp

    entries = dcp.FileSystemReader(source).read_metadata().state_dict_metadata
    state = {
        key: torch.empty(entry.size, dtype=entry.properties.dtype)
        for key, entry in entries.items()
        if hasattr(entry, "size")
    }
    dcp.load(state, checkpoint_id=source)
    _save_orbax(state, out)


def through_torch_save(source, out):
    import torch
    from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

    dcp_to_torch_save(source, file := f"{out}.pt")
    _save_orbax(torch.load(file), out)
    os.unlink(file)


def restore_and_save(source, out):
    import jax
    import numpy as np
    import orbax.checkpoint as ocp
    import torch
    import torch.distributed.checkpoint as dcp

    state = ocp.StandardCheckpointer().restore(source)
    dcp.save(
        jax.tree.map(lambda leaf: torch.from_numpy(leaf) if isinstance(leaf, np.ndarray) else leaf, state),
        checkpoint_id=out,
    )


def _timed_load(file, axis, load):
    import jax
    import safetensors
    from jax.sharding import Mesh, NamedSharding, PartitionSpec

    jax.config.update("jax_num_cpu_devices", 8)
    mesh = Mesh(jax.devices(), "x")
    with safetensors.safe_open(file, "np") as opened:
        shapes = {key: opened.get_slice(key).get_shape() for key in opened.keys()}  # noqa: SIM118
    specs = {key: PartitionSpec(*[None] * min(int(axis), len(shape) - 1), "x") for key, shape in shapes.items()}
    like = {
        key: jax.ShapeDtypeStruct(shape, "float32", sharding=NamedSharding(mesh, specs[key]))
        for key, shape in shapes.items()
    }
    started = time.perf_counter()
    arrays = jax.block_until_ready(load(like))
    print(f"seconds={time.perf_counter() - started}")
    assert all(arrays[key].sharding == spec.sharding for key, spec in like.items())


def our_loader(file, axis):
    import bridge.interop.into_jax

    _timed_load(file, axis, lambda like: bridge.to_jax(file, like=like))


def orbax_loader(file, axis):
    from orbax.checkpoint import v1 as ocp

    context = ocp.Context()
    context.checkpoint_layout = ocp.options.CheckpointLayout.SAFETENSORS
    with context:
        _timed_load(file, axis, lambda like: ocp.load(file, like))


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
