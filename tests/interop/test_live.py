import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from flax import nnx
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from torch.distributed._shard import sharded_tensor
from torch.distributed._shard.sharding_spec import ChunkShardingSpec
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor.placement_types import _StridedShard

import bridge
from bridge import Rule
from bridge.storage import local
from examples import tiny_flax, tiny_torch
from tests.pytorch.test_gather import shard
from tests.support import ranks, stock, training


def holds(array, whole):
    return array.shape == whole.shape and all(
        stock.same_bits(one.data, whole[one.index]) for one in array.addressable_shards
    )


def _across_processes(folder):
    size = dist.get_world_size()
    grid = init_device_mesh("cpu", (size // 2, 2), mesh_dim_names=("dp", "tp"))
    mesh = Mesh(np.array(jax.devices()).reshape(size // 2, 2), ("dp", "tp"))
    whole = stock.noise((16, 32), "bfloat16")
    twins = [
        ((Shard(0), Shard(1)), P("dp", "tp")),
        ((Replicate(), Shard(0)), P("tp")),
        ((Shard(0), Shard(0)), P(("dp", "tp"))),
        ((_StridedShard(0, split_factor=2), Shard(0)), P(("tp", "dp"))),
    ]
    for placements, spec in twins:
        tensor = shard(whole, grid, *placements)
        tensor = DTensor.from_local(
            tensor.to_local().clone(), grid, placements, shape=whole.shape, stride=whole.stride()
        )
        shared, snapshot = (bridge.to_jax({"w": tensor}, copy=copy)["w"] for copy in (False, True))
        assert shared.sharding.is_equivalent_to(NamedSharding(mesh, spec), 2) and holds(shared, whole)
        pointer = shared.addressable_shards[0].data.unsafe_buffer_pointer()
        assert pointer == tensor.to_local().data_ptr() != snapshot.addressable_shards[0].data.unsafe_buffer_pointer()
        for options in ({}, {"mesh": grid}, {"like": {"w": tensor}}):
            back = bridge.to_torch({"w": shared}, copy=False, **options)["w"]
            assert back.placements == placements and back.to_local().data_ptr() == pointer
        assert bridge.to_torch({"w": shared})["w"].to_local().data_ptr() != pointer
        for others, other in twins:
            like = jax.ShapeDtypeStruct(whole.shape, "bfloat16", sharding=NamedSharding(mesh, other))
            assert holds(bridge.to_jax({"w": tensor}, like={"w": like})["w"], whole)
            expected = shard(whole, grid, *others)
            assert stock.same_bits(
                bridge.to_torch({"w": shared}, like={"w": expected})["w"].to_local(), expected.to_local()
            )
        tensor.to_local().zero_()
        assert holds(snapshot, whole)

    rows = sharded_tensor.zeros(ChunkShardingSpec(0, [f"rank:{rank}/cpu" for rank in range(size)]), 8, 3)
    counting = torch.arange(24.0).reshape(8, 3)
    rows.local_tensor().copy_(counting.chunk(size)[dist.get_rank()])
    array = bridge.to_jax({"w": rows})["w"]
    assert holds(array, counting) and array.addressable_shards[0].data.shape == (8 // size, 3)
    bridge.convert({"w": rows}, folder / "rows")
    for source in ({"w": array}, folder / "rows"):
        assert torch.equal(bridge.to_torch(source, like={"w": rows})["w"].local_tensor(), rows.local_tensor())

    odd = stock.noise((7, 4))
    state = {
        "odd": shard(odd, grid, Shard(1), Shard(0)),
        "sum": DTensor.from_local(torch.ones(2), grid, [Partial()] * 2),
        "step": torch.tensor(3),
    }
    with pytest.warns(UserWarning, match="replicated: odd"):
        result = bridge.to_jax(state)
    assert holds(result["odd"], odd) and result["sum"].tolist() == [size] * 2 and len(result["step"].devices()) == size
    assert stock.same_bits(bridge.to_torch(result, like=state)["odd"].to_local(), state["odd"].to_local())

    # Rules, on the devices.
    layers = {f"l.{n}.q": stock.noise((12, 8), "bfloat16", n) for n in range(3)}
    state = {name: shard(tensor, grid, Shard(0), Shard(0)) for name, tensor in layers.items()}
    rules = [Rule("l.{n}.q", "q", "(h d two) e -> e n h (two d)", {"h": 2, "two": 2})]
    expected = torch.stack(list(layers.values())).reshape(3, 2, 3, 2, 8).permute(4, 0, 1, 3, 2).reshape(8, 3, 2, 6)
    backwards = Mesh(np.array(jax.devices()[::-1]), ("all",))
    like = {"q": jax.ShapeDtypeStruct(expected.shape, "bfloat16", sharding=NamedSharding(backwards, P("all")))}
    for options in ({}, {"like": like}):
        result = bridge.to_jax(state, rules=rules, **options)
        assert holds(result["q"], expected)
        stock.assert_same_tensors(bridge.gather(bridge.to_torch(result, rules=rules, like=state)), layers)
    assert result["q"].sharding == like["q"].sharding

    # Files: written by every rank with JAX running, and read by each process only for its shards.
    large = stock.noise((256, 1024))
    bridge.convert({"w": shard(large, grid, Shard(0), Shard(0))}, folder / "torch")
    read, original = [], local.pread
    local.pread = lambda fd, at, out: read.append(len(out)) or original(fd, at, out)
    like = {"w": jax.ShapeDtypeStruct(large.shape, "float32", sharding=NamedSharding(mesh, P(None, ("dp", "tp"))))}
    result = bridge.to_jax(folder / "torch", like=like)
    assert holds(result["w"], large)
    assert large.nbytes / size <= sum(read) < 1.1 * large.nbytes / size
    bridge.convert(result, folder / "jax.pt")
    return stock.same_bits(torch.load(folder / "jax.pt")["w"], large)


@pytest.mark.parametrize("size", [2, 4])
def test_dtensors_and_global_arrays_in_the_same_processes(size, tmp_path):
    assert all(ranks.run(size, _across_processes, tmp_path, with_jax=True))


def _live_migration(folder):
    model, optimizer, scheduler = tiny_torch.build()
    tiny_torch.train(model, optimizer, scheduler, 3)
    state, twin = bridge.get_state(model, optimizer), nnx.eval_shape(lambda: tiny_flax.Transformer(nnx.Rngs(0)))
    rules = bridge.infer_rules(model, twin)
    transformation = bridge.to_optax(state, rules=rules, schedule=tiny_flax.SCHEDULE)
    like = {"model": twin, "optimizer": nnx.eval_shape(lambda m: nnx.Optimizer(m, transformation, wrt=nnx.Param), twin)}
    dcp.save(state, storage_writer=bridge.OrbaxWriter(folder / "saved", like=like, rules=rules))
    assert bridge.verify(training.full(state), folder / "saved").ok

    moved = bridge.to_jax(state, like=like, rules=rules)
    assert not moved["model"].embed.embedding[...].is_fully_replicated
    in_flax = tiny_flax.train(moved["model"], moved["optimizer"], 6)
    assert np.allclose(in_flax, tiny_torch.train(model, optimizer, scheduler, 6), atol=1e-5)

    bridge.convert(moved, folder / "jax", to="orbax")
    expected = stock.tensors(training.full(bridge.get_state(model, optimizer)))
    for live in (True, False):
        other, fresh, _ = tiny_torch.build()
        back, options = bridge.get_state(other, fresh), {"rules": rules, "lr": tiny_flax.SCHEDULE}
        if live:
            back = bridge.to_torch(moved, like=back, **options)
        else:
            dcp.load(back, storage_reader=bridge.OrbaxReader(folder / "jax", **options))
        bridge.set_state(other, fresh, state=back)
        torch.testing.assert_close(stock.tensors(training.full(bridge.get_state(other, fresh))), expected)
    return fresh.param_groups[0]["lr"] == pytest.approx(optimizer.param_groups[0]["lr"])


def test_a_running_job_hands_its_optimizer_to_optax_and_takes_it_back(tmp_path):
    assert all(ranks.run(2, _live_migration, tmp_path, with_jax=True))


def _without_jax_distributed():
    model, _ = training.build("fsdp2")
    state, expected = model.state_dict(), training.full(model.state_dict())
    with pytest.raises(bridge.BridgeError, match="needs jax.distributed"):
        bridge.to_jax(state)
    like = {name: jax.ShapeDtypeStruct(tensor.shape, "float32") for name, tensor in state.items() if name != "seen"}
    result = bridge.to_jax(state, like=like, exclude="seen")
    stock.assert_same_tensors(result, {name: expected[name] for name in like})
    stock.assert_same_tensors(
        training.full(bridge.to_torch(state, dtype="bf16", exclude="seen")),
        {name: expected[name].bfloat16() for name in like},
    )
    back = bridge.to_torch(result, mesh=init_device_mesh("cpu", (2,)))
    return all(stock.same_bits(back[name].to_local(), state[name].to_local()) for name in like)


def test_each_process_can_get_whole_local_arrays_without_jax_distributed():
    assert all(ranks.run(2, _without_jax_distributed))


def test_one_process_with_several_devices():
    sharding = NamedSharding(jax.make_mesh((4, 2), ("x", "y"), devices=jax.devices("cpu")), P("x", "y"))
    tensor = torch.zeros(64, 64)
    result = bridge.to_jax({"w": tensor}, like={"w": jax.ShapeDtypeStruct((64, 64), "float32", sharding=sharding)})
    single, numpy = bridge.to_jax({"w": tensor})["w"], bridge.to_jax({"w": tensor.numpy()})["w"]
    tensor += 1
    assert result["w"].sharding == sharding and not any(
        np.asarray(array).any() for array in (result["w"], single, numpy)
    )
    counting = jax.device_put(np.arange(64.0, dtype=np.float32).reshape(8, 8), sharding)
    for copy in (True, False):
        assert stock.same_bits(bridge.to_torch({"w": counting}, copy=copy)["w"], counting)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_copy_false_shares_memory_both_ways(device):
    tensor = torch.zeros(64, 64, dtype=torch.bfloat16, device=device)
    array = bridge.to_jax({"w": tensor}, copy=False)["w"]
    assert array.unsafe_buffer_pointer() == tensor.data_ptr() == bridge.to_torch([array], copy=False)[0].data_ptr()
    assert (
        bridge.to_torch([array])[0].data_ptr()
        != tensor.data_ptr()
        != bridge.to_jax([tensor])[0].unsafe_buffer_pointer()
    )
    moved = bridge.to_jax(
        {"w": tensor + torch.arange(64, device=device)}, rules=[Rule("w", "k", "o i -> i o")], copy=False
    )["k"]
    assert moved.devices() == array.devices() and jnp.array_equal(moved[:, 0], jnp.arange(64))


def test_globs_may_come_from_an_iterator(tmp_path):
    kept = {"a": torch.ones(2)}
    state = kept | {"b": torch.ones(2)}
    assert list(bridge.to_jax(state, exclude=iter(["b"]))) == ["a"]
    assert list(bridge.to_torch(state, include=iter(["a"]))) == ["a"]
    assert list(bridge.Transfer(state, like={"a": jnp.ones(2)}, exclude=iter(["b"]))(state)) == ["a"]
    assert bridge.plan(state, exclude=iter(["b"])).entries == bridge.plan(state, exclude="b").entries
    assert bridge.convert(state, tmp_path / "out", exclude=iter(["b"])).tensors == 1
    assert bridge.verify(state, tmp_path / "out", exclude=iter(["b"])).ok
    assert bridge.diff(state, kept, exclude=iter(["b"])).ok
