import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
import tensorstore as ts
import torch
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import bridge
from bridge.storage import local
from tests.support import stock


def sharded(*spec):
    return NamedSharding(Mesh(np.array(jax.devices("cpu")).reshape(4, 2), ("x", "y")), P(*spec))


def jax_state():
    weight = jax.device_put(stock.numpy(stock.noise((24, 10), "bfloat16")), sharded("x", "y"))
    return {
        "w": weight,
        "list": [np.arange(5), None, 2.5],
        "key": jax.random.key(3),
        "zeros": jnp.zeros((3, 3)),
        "empty": {},
    }


@pytest.mark.parametrize(
    "options",
    [
        {"use_ocdbt": o, "use_zarr3": z, "use_compression": c}
        for o in (False, True)
        for z in (False, True)
        for c in (False, True)
    ]
    + [None],
    ids=str,
)
def test_every_kind_of_orbax_checkpoint(options, tmp_path):
    state = jax_state()
    if options is None:
        ocp.v1.save(tmp_path / "in", state | {"text": "hello"})
    else:
        small = jax.tree.map(lambda _: ocp.SaveArgs(chunk_byte_size=24), state | {"text": "hello"})
        ocp.Checkpointer(ocp.PyTreeCheckpointHandler(**options)).save(
            tmp_path / "in", state | {"text": "hello"}, save_args=small
        )
    bridge.convert(tmp_path / "in", tmp_path / "out.pt", max_memory=20)
    back = torch.load(tmp_path / "out.pt")
    stock.assert_same_tensors(back, state)
    assert (back["list"][1:], back["text"], back["empty"]) == ([None, 2.5], "hello", {})
    assert bridge.to_jax(tmp_path / "out.pt")["key"] == state["key"]
    assert {item.name: item.sharding for item in bridge.inspect(tmp_path / "in").entries}["w"] == "P('x', 'y') on 4×2"


def test_an_ocdbt_database_with_a_deep_tree(tmp_path):
    state = {f"layer{n}": np.full(300, n) for n in range(30)}
    stock.save_orbax(state, tmp_path / "in")
    (tmp_path / "deep").mkdir()
    shutil.copy(tmp_path / "in" / "_METADATA", tmp_path / "deep")
    old = ts.KvStore.open({"driver": "ocdbt", "base": f"file://{tmp_path}/in/"}).result()
    new = ts.KvStore.open(
        {"driver": "ocdbt", "base": f"file://{tmp_path}/deep/", "config": {"max_decoded_node_bytes": 400}}
    ).result()
    for key in old.list().result():
        new[key] = old[key]
    assert ts.ocdbt.dump(new.base).result()["versions"][-1]["root_height"] > 1
    stock.assert_same_tensors(bridge.to_torch(tmp_path / "deep"), state)


@pytest.mark.parametrize("name", ["plain", "a/b"])
def test_our_output_opens_in_stock_orbax_with_and_without_a_target(name, tmp_path):
    state = {name: {"w": stock.noise((24, 10))}, "step": 7, "text": "lost on Orbax", "none": None}
    bridge.convert(state, out := tmp_path / "out", max_memory=140)
    assert (out / "manifest.ocdbt").exists() == ("/" in name)
    target = {name: {"w": jax.ShapeDtypeStruct((24, 10), "float32", sharding=sharded("y"))}, "step": 0, "none": None}
    checkpointer = ocp.StandardCheckpointer()
    for restored in (
        checkpointer.restore(out),
        checkpointer.restore(out, target),
        ocp.v1.load(out),
        ocp.v1.load(out, target),
    ):
        assert stock.same_bits(restored[name]["w"], state[name]["w"]) and restored["step"] == 7
    assert restored[name]["w"].sharding == sharded("y")


def test_steps_as_a_checkpoint_manager_writes_them(tmp_path):
    state = {"params": {"w": torch.ones(2, 3)}, "other": {"n": torch.tensor(4)}}
    bridge.convert(state, tmp_path / "one", step=5)
    bridge.convert(state, tmp_path / "two", step=6, item=["params", "other"])
    with ocp.CheckpointManager(tmp_path / "one") as manager:
        assert manager.latest_step() == 5
        stock.assert_same_tensors(manager.restore(5, args=ocp.args.StandardRestore()), state)
        stock.assert_same_tensors(manager.restore(5), state)
        manager.save(6, args=ocp.args.StandardSave({"w": np.ones(1)}))
    with ocp.CheckpointManager(tmp_path / "two") as manager:
        restored = manager.restore(6, args=ocp.args.Composite(params=ocp.args.StandardRestore()))
        stock.assert_same_tensors(restored["params"], state["params"])
    stock.assert_same_tensors(ocp.v1.load(tmp_path / "one" / "5", checkpointable_name="default"), state)
    for step in (tmp_path / "one" / "5", tmp_path / "two" / "6"):
        stock.assert_identical(bridge.to_torch(step), state)
    with pytest.raises(bridge.BridgeError, match=r"steps of a run.*one/6"):
        bridge.inspect(tmp_path / "one")
    with pytest.raises(bridge.BridgeError, match="top-level keys"):
        bridge.convert(state, tmp_path / "three", step=1, item=["params", "typo"])


def test_a_managers_items_become_top_level_keys(tmp_path):
    with ocp.CheckpointManager(tmp_path) as manager:
        manager.save(
            3,
            args=ocp.args.Composite(
                state=ocp.args.StandardSave({"w": np.ones(2)}), meta=ocp.args.JsonSave({"name": "run"})
            ),
        )
    result = bridge.to_torch(tmp_path / "3")
    assert result["meta"] == {"name": "run"} and result["state"]["w"].tolist() == [1, 1]


def test_leaves_that_orbax_let_collide_are_refused(tmp_path):
    stock.save_orbax({"a.b": np.ones(2), "a": {"b": np.zeros(2)}}, tmp_path / "in")
    with pytest.raises(bridge.BridgeError, match="kept only one"):
        bridge.to_torch(tmp_path / "in")


def test_a_missing_chunk_is_zeros_only_where_the_checkpoint_says_so(tmp_path):
    ocp.Checkpointer(ocp.PyTreeCheckpointHandler(use_ocdbt=False)).save(path := tmp_path / "in", {"w": np.zeros(3)})
    (path / "w" / "0").unlink()
    with pytest.raises(bridge.BridgeError, match="chunk .* of w is missing"):
        bridge.inspect(path)
    metadata = json.loads((path / "_METADATA").read_text())
    (path / "_METADATA").write_text(json.dumps(metadata | {"store_array_data_equal_to_fill_value": False}))
    assert bridge.to_torch(path)["w"].tolist() == [0, 0, 0]


def test_an_unfinished_save_is_refused(tmp_path):
    stock.save_orbax({"w": np.ones(2)}, tmp_path / "in").rename(unfinished := tmp_path / "in.orbax-checkpoint-tmp")
    with pytest.raises(bridge.BridgeError, match="did not finish"):
        bridge.inspect(unfinished)


@pytest.mark.parametrize("format", stock.SUFFIXES)
@pytest.mark.parametrize("spec", [("x", "y"), (None, ("y", "x")), ("y",), ()], ids=str)
def test_each_device_gets_its_shard_and_each_byte_is_read_once(format, spec, tmp_path, monkeypatch):
    state = {"block": {"w": stock.noise((64, 4096))}}
    source = stock.save(state, tmp_path / f"in{stock.SUFFIXES[format]}", format)
    read, original = [], local.pread
    monkeypatch.setattr(local, "pread", lambda fd, at, out: read.append(len(out)) or original(fd, at, out))
    result = bridge.to_jax(
        source, like={"block": {"w": jax.ShapeDtypeStruct((64, 4096), "float32", sharding=sharded(*spec))}}
    )
    array = result["block"]["w"]
    assert array.sharding == sharded(*spec) and len(array.addressable_shards) == 8
    assert all(stock.same_bits(shard.data, state["block"]["w"][shard.index]) for shard in array.addressable_shards)
    assert array.nbytes <= sum(read) < 1.2 * array.nbytes


def test_a_mesh_shards_rows_and_warns_of_what_it_cannot(tmp_path):
    source = stock.save({"even": torch.ones(16, 3), "odd": torch.ones(11, 3)}, tmp_path / "in.pt", "torch")
    with pytest.warns(UserWarning, match="replicated: odd"):
        result = bridge.to_jax(source, mesh=sharded().mesh)
    assert result["even"].sharding == sharded(("x", "y")) and result["odd"].sharding == sharded()
