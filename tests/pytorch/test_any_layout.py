"""Seeded cases over meshes, placements and shapes. Torch cuts the shards, and torch or a stock reader judges them."""

import os
import random
import warnings

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.placement_types import _StridedShard

import bridge
from tests.pytorch.test_gather import shard
from tests.support import ranks, stock

SEEDS = range(400 if os.environ.get("STATEBRIDGE_LONG") else 16)
SIZES = (0, 1, 1, 2, 3, 4, 5, 7, 8, 13)
DTYPES = ("float32", "bfloat16", "int16", "float64")


def _meshes():
    grid = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    tall = init_device_mesh("cpu", (4, 1), mesh_dim_names=("dp", "tp"))
    cube = init_device_mesh("cpu", (2, 1, 2), mesh_dim_names=("pp", "dp", "tp"))
    return [[init_device_mesh("cpu", (4,))], [grid], [grid], [grid, grid["tp"], grid["dp"]], [tall], [cube]]


def _layout(rng, meshes, shape):
    mesh = rng.choice(meshes)
    if not shape:
        return mesh, *[Replicate()] * mesh.ndim
    axis = rng.randrange(len(shape))
    kind = rng.choice(["hsdp", "strided", "any", "any"])
    if kind == "hsdp":
        return mesh, *[Replicate()] * (mesh.ndim - 1), Shard(axis)
    if kind == "strided" and mesh.ndim == 1:
        return mesh, _StridedShard(axis, split_factor=2)
    if kind == "strided" and mesh.shape[-1] == 2:
        return mesh, _StridedShard(axis, split_factor=2), *[Replicate()] * (mesh.ndim - 2), Shard(axis)
    choices = [Replicate(), *map(Shard, range(len(shape)))]
    return mesh, *(rng.choice(choices) for _ in range(mesh.ndim))


def _sharded(rng, meshes, wholes):
    return {name: shard(whole, *_layout(rng, meshes, whole.shape)) for name, whole in wholes.items()}


def _assert_holds(tensors, wholes):
    """This rank's shards are what torch cuts from the whole tensors."""
    expected = {name: shard(wholes[name], t.device_mesh, *t.placements).to_local() for name, t in tensors.items()}
    stock.assert_same_tensors({name: tensor.to_local() for name, tensor in tensors.items()}, expected)


def _check_gather(rng, state, wholes):
    stock.assert_same_tensors(bridge.gather(state), wholes)
    for name, tensor in state.items():  # alone, only its own shard group takes part
        assert stock.same_bits(bridge.gather(tensor), wholes[name]), name
    target = rng.randrange(4)
    result = bridge.gather(state, ranks_only=(target,))
    if dist.get_rank() == target:
        stock.assert_same_tensors(result, wholes)
    else:
        assert result == {}


def _check_convert(rng, meshes, state, wholes, path, format):
    like = _sharded(rng, meshes, {name: torch.zeros_like(whole) for name, whole in wholes.items()})
    source = {name: nn.Parameter(t) if t.is_floating_point() else t for name, t in state.items()}
    options = rng.choice([{}, {"like": wholes}])  # a like of plain tensors takes the parameters' role away
    bridge.convert(source, path, to=format, max_memory=rng.choice([64, 1 << 20]), **options)
    if dist.get_rank() == 0:
        # Orbax has no empty arrays, so those are in bridge.json.
        expected = {name: whole for name, whole in wholes.items() if whole.numel() or format != "orbax"}
        stock.assert_same_tensors(stock.load(path, format), expected)
        assert bridge.verify(path).ok
    _assert_holds(bridge.to_torch(path, like=like), wholes)
    dcp.load(like, storage_reader=bridge.OrbaxReader(path))
    _assert_holds(like, wholes)


def _check_set_state(rng, meshes, state, wholes):
    weights = {name: whole for name, whole in wholes.items() if whole.is_floating_point()}
    for how in ("sharded", "whole", "broadcast"):
        zeros = _sharded(rng, meshes, {name: torch.zeros_like(whole) for name, whole in weights.items()})
        model = nn.ParameterDict(zeros | {"anchor": shard(torch.zeros(4), meshes[0], *[Shard(0)] * meshes[0].ndim)})
        optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
        given = {name: state[name] if how == "sharded" else wholes[name] for name in weights}
        saved = bridge.get_state(model, optimizer)
        saved["model"] = given | {"anchor": torch.zeros(4)}
        saved["optim"]["state"] = {name: {"momentum_buffer": tensor} for name, tensor in given.items()}
        bridge.set_state(model, optimizer, state=saved, broadcast_from_rank0=how == "broadcast")
        _assert_holds({name: model[name].detach() for name in weights}, weights)
        _assert_holds({name: optimizer.state[model[name]]["momentum_buffer"] for name in weights}, weights)
        stock.assert_same_tensors(bridge.gather(bridge.get_state(model))["model"], weights | {"anchor": torch.zeros(4)})


def _cases(folder):
    os.chdir(folder)
    warnings.simplefilter("ignore")
    families, seen = _meshes(), set()
    for seed in SEEDS:
        rng = random.Random(seed)
        meshes = families[seed % len(families)]
        wholes = {"first": stock.noise((rng.choice(SIZES[1:]), 3), seed=seed)}
        for number in range(5):
            shape = [rng.choice(SIZES) for _ in range(rng.choice([0, 1, 2, 2, 2, 3]))]
            wholes[f"t{number}"] = stock.noise(shape, rng.choice(DTYPES), seed + number)
        state = _sharded(rng, meshes, wholes)
        format, suffix = rng.choice(list(stock.SUFFIXES.items()))
        try:
            _check_gather(rng, state, wholes)
            _check_convert(rng, meshes, state, wholes, folder / f"case{seed}{suffix}", format)
            _check_set_state(rng, meshes, state, wholes)
        except BaseException as error:
            error.add_note(f"seed {seed}, {format}: { {name: (t.shape, t.placements) for name, t in state.items()} }")
            raise
        seen |= {format, *(kind for tensor in state.values() for kind in _kinds(tensor))}
    return seen


def _kinds(tensor: DTensor):
    if not tensor.numel():
        yield "no elements"
    elif not tensor.to_local().numel():
        yield "an empty shard of a replica" if Replicate() in tensor.placements else "an empty shard"
    if any(isinstance(placement, _StridedShard) for placement in tensor.placements):
        yield "strided"


def test_gather_convert_and_set_state_in_any_layout(tmp_path):
    seen = set().union(*ranks.run(4, _cases, tmp_path))
    assert seen == {*stock.SUFFIXES, "no elements", "an empty shard", "an empty shard of a replica", "strided"}
    assert len(list(tmp_path.iterdir())) == len(SEEDS)  # and nothing else, though this was the working directory
