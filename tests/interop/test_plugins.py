import copy
import sys

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import Replicate, Shard

import bridge
from bridge.formats.orbax.writer import TreeWriter
from tests.planning.test_planner import RULES
from tests.pytorch.test_gather import shard
from tests.support import ranks, stock, training


def whole(model, optimizer):
    return copy.deepcopy(bridge.gather(bridge.get_state(model, optimizer)))


def _save(folder):
    model, optimizer = training.build("fsdp2")
    training.train(model, optimizer)
    state, expected = bridge.get_state(model, optimizer), whole(model, optimizer)
    own = {"loader": {f"rank {dist.get_rank()}": [dist.get_rank()] * 3}}
    dcp.save(state | own, storage_writer=bridge.OrbaxWriter(folder / "sync"))
    dcp.save(state, storage_writer=bridge.OrbaxWriter(folder / "rules", rules=RULES, step=2))
    pending = dcp.async_save(
        state, storage_writer=bridge.OrbaxWriter(folder / "async"), process_group=dist.new_group(backend="gloo")
    )
    training.train(model, optimizer, range(2, 5))
    pending.result()
    assert not sys.modules["jax"]._src.xla_bridge.backends_are_initialized()
    return expected, whole(model, optimizer)


def _load(folder, kind):
    found = []
    for path, rules in [("sync", ()), ("async", ()), ("rules/2", ()), ("rules/2", RULES)]:
        model, optimizer = training.build(kind, seed=1)
        state = bridge.get_state(model, optimizer) | ({"loader": {"rank 1": []}} if path == "sync" else {})
        dcp.load(state, storage_reader=bridge.OrbaxReader(folder / path, rules=rules))
        assert state.pop("loader", None) in (None, {"rank 1": [1, 1, 1]})
        bridge.set_state(model, optimizer, state=state)
        found.append(whole(model, optimizer))
    training.train(model, optimizer, range(2, 5))
    later = whole(model, optimizer)

    state = dict(zip(("model", "optim"), get_state_dict(model, optimizer), strict=True))  # torch's own template
    dcp.load(state, storage_reader=bridge.OrbaxReader(folder / "async"))
    with pytest.raises(CheckpointException, match="stranger"):
        dcp.load({"stranger": torch.ones(1)}, storage_reader=bridge.OrbaxReader(folder / "async"))
    with pytest.raises(CheckpointException, match="does not exist"):
        dcp.load(state, storage_reader=bridge.OrbaxReader(folder / "nowhere"))
    return [*found, training.full(state)], later


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plugins")
    return folder, *ranks.run(3, _save, folder)[0]


def test_stock_orbax_reads_what_dcp_saved(saved):
    folder, expected, _ = saved
    for name in ("sync", "async"):
        stock.assert_same_tensors(stock.load(folder / name, "orbax"), expected)
    assert stock.same_bits(
        stock.load(folder / "rules/2/default", "orbax")["model"]["square"]["kernel"],
        expected["model"]["module.0.weight"].T,
    )


@pytest.mark.parametrize(("size", "kind"), [(2, "fsdp1"), (3, "fsdp2"), (4, "tp")])
def test_it_loads_at_any_world_size_and_goes_on_bit_for_bit(size, kind, saved):
    folder, expected, unbroken = saved
    found, later = ranks.run(size, _load, folder, kind)[-1]
    for state in found:
        stock.assert_same_tensors(state, expected)
    if size == 3:
        stock.assert_identical(later, unbroken)


def test_a_partial_load_names_what_it_leaves(saved):
    state = {"model": {"narrow.bias": torch.zeros(2)}}
    with pytest.warns(UserWarning, match="no place for"):
        dcp.load(state, storage_reader=bridge.OrbaxReader(saved[0] / "async"), no_dist=True)
    assert stock.same_bits(state["model"]["narrow.bias"], saved[1]["model"]["narrow.bias"])


def _writing(folder):
    rank, grid, line = (
        dist.get_rank(),
        init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp")),
        init_device_mesh("cpu", (4,)),
    )
    expected = {
        "hsdp": stock.noise((64, 32)),
        "uneven": stock.noise((7, 5)),
        "nested": stock.noise((6, 50)),
        "few": stock.noise((2, 3)),
        "tp": stock.noise((4, 9)),
    }
    layouts = [
        (grid, Replicate(), Shard(0)),
        (line, Shard(0)),
        (grid, Shard(0), Shard(0)),
        (line, Shard(0)),
        (grid["tp"], Shard(1)),
    ]
    state = {name: shard(tensor, *layout) for (name, tensor), layout in zip(expected.items(), layouts, strict=True)}
    written, write = [], TreeWriter.encode
    TreeWriter.encode = lambda self, *args: written.append(args[0]) or write(self, *args)
    for format, suffix in stock.SUFFIXES.items():
        bridge.convert(state, folder / f"all{suffix}", to=format, max_memory=1000)
        stock.assert_same_tensors(
            stock.load(folder / f"all{suffix}", format) if format != "dcp" else bridge.to_torch(folder / "all.dcp"),
            expected,
        )
    assert all(block.box.start[0] // 32 == rank % 2 for block in written if block.name == "hsdp")
    total = torch.tensor(sum(block.nbytes for block in written))
    dist.all_reduce(total)
    assert total == sum(tensor.nbytes for tensor in expected.values())

    rule = bridge.Rule("nested", "k", "(a b) c -> c b a", {"a": 3})  # no block lies on one rank
    bridge.convert({"nested": state["nested"]}, folder / "mixed", rules=[rule])
    assert stock.same_bits(
        stock.load(folder / "mixed", "orbax")["k"], expected["nested"].reshape(3, 2, 50).permute(2, 1, 0)
    )

    pair = DeviceMesh("cpu", [2, 3])
    if rank >= 2:
        bridge.convert({"w": shard(expected["uneven"], pair, Shard(0))}, folder / "pair")
        assert stock.same_bits(stock.load(folder / "pair", "orbax")["w"], expected["uneven"])

    with pytest.warns(UserWarning, match="differ between the ranks: own, seed"):
        bridge.convert(state | {"own": torch.full((900,), rank), "seed": rank}, folder / "lopsided", max_memory=1000)
    assert not stock.load(folder / "lopsided", "orbax")["own"].any()

    def failing(self, *args):
        if rank == 1 and args[0].name == "uneven":
            raise OSError(28, "No space left on device")
        return write(self, *args)

    before = sorted(folder.iterdir())
    with pytest.raises(bridge.BridgeError, match="extra: .* absent on rank 0, which is in its mesh"):
        bridge.convert(state | ({"extra": state["uneven"]} if rank == 3 else {}), folder / "never")
    TreeWriter.encode = failing
    with pytest.raises(bridge.BridgeError, match="Rank 1 failed.*No space"):
        bridge.convert(state, folder / "never")
    with pytest.raises(CheckpointException, match="No space"):
        dcp.save(state, storage_writer=bridge.OrbaxWriter(folder / "never"))
    dist.barrier()
    return sorted(folder.iterdir()) == before


def test_each_rank_writes_its_own_shards_once_and_a_fault_commits_nothing(tmp_path):
    assert all(ranks.run(4, _writing, tmp_path))
