"""What an Orbax output tells stock Orbax: its leaves' kinds and shardings, custom metadata, step names and layout."""

import json

import jax
import msgpack
import numpy as np
import orbax.checkpoint as ocp
import pytest
import torch
import torch.distributed.checkpoint as dcp
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import bridge
from bridge.cli.batch import runner
from bridge.core.ranks import Ranks
from tests.support import ranks, stock

STATE = {"params": {"w": stock.noise((4, 6))}, "other": {"n": torch.tensor([2**40])}}
OF_TREE = {"model": "tiny", "sizes": [4, 6]}
OF_STEP = {"run": "é"}


def unsharded(*shape):
    return {"params": {"w": jax.ShapeDtypeStruct(shape, "float32")}, "other": {"n": np.zeros(1, "int64")}}


def restore(path, target=None):
    return ocp.StandardCheckpointer().restore(path, target)


def test_arrays_are_checked_against_a_target_with_no_shardings(tmp_path):
    bridge.convert(STATE, out := tmp_path / "out")
    with pytest.raises(Exception, match=r"\(6, 4\).*\(4, 6\)"):
        restore(out, unsharded(6, 4))
    for restored in (restore(out, unsharded(4, 6)), restore(out), ocp.PyTreeCheckpointer().restore(out)):
        stock.assert_same_tensors(restored, STATE)  # the 64-bit number too
        assert restored["params"]["w"].devices() == {jax.devices()[0]}


def test_numpy_leaves_take_no_device_in_a_restore_with_no_target(tmp_path):
    bridge.convert(STATE, out := tmp_path / "out", numpy_leaves=True)
    assert type(restore(out)["params"]["w"]) is np.ndarray
    stock.assert_same_tensors(ocp.v1.load(out, unsharded(4, 6)), STATE)
    with pytest.raises(Exception, match=r"\(6, 4\).*\(4, 6\)"):
        ocp.v1.load(out, unsharded(6, 4))


def test_the_sharding_is_one_that_orbax_writes(tmp_path):
    first_device = NamedSharding(Mesh(jax.devices()[:1], ["device"]), P())
    stock.save_orbax({"w": jax.device_put(np.ones(3), first_device)}, tmp_path / "stock")
    bridge.convert({"w": torch.ones(3)}, tmp_path / "ours")
    theirs, ours = (json.loads((tmp_path / name / "_sharding").read_text()) for name in ("stock", "ours"))
    assert theirs.keys() == ours.keys()
    expected = json.loads(*theirs.values())
    del expected["axis_types"]  # optional, and spelled differently by each release of JAX
    assert json.loads(*ours.values()) == expected


def test_the_structure_file_for_early_releases_does_not_change_a_restore_by_todays(tmp_path):
    state = {**STATE, "list": [None, 2], "empty": {}, "nothing": ()}
    bridge.convert(state, out := tmp_path / "out")
    structure = msgpack.unpackb((out / "checkpoint").read_bytes())
    assert (structure["params"], structure["list"]) == ({"w": "PLACEHOLDER://params.w"}, [None, "PLACEHOLDER://list.1"])
    part = ocp.args.PyTreeRestore({"params": {"w": 0}}, partial_restore=True)  # which Orbax's legacy path refuses
    stock.assert_same_tensors(ocp.PyTreeCheckpointer().restore(out, part), {"params": STATE["params"]})


def _restore_on_two_hosts(path):
    restored = restore(path)
    return restored["w"].tolist(), np.asarray(jax.random.key_data(restored["key"])).tolist()


def test_with_numpy_leaves_and_no_target_each_host_gets_the_arrays_and_the_random_keys(tmp_path):
    bridge.convert({"w": torch.arange(3), "key": jax.random.key(3)}, tmp_path / "out", numpy_leaves=True)
    assert ranks.run(2, _restore_on_two_hosts, tmp_path / "out", with_jax=True) == [([0, 1, 2], [0, 3])] * 2


def save_with_custom_metadata(run):
    with ocp.CheckpointManager(run) as manager:
        args = ocp.args.StandardSave({"a": {"w": np.ones(3)}, "b": {"w": np.ones(2)}}, custom_metadata=OF_TREE)
        manager.save(1, args=args, custom_metadata=OF_STEP)
    return run / "1"


@pytest.mark.parametrize("between", ["x.orbax", "x.dcp", "x.safetensors", "x.pt"])
def test_custom_metadata_comes_back_from_any_format(tmp_path, between):
    first = bridge.convert(save_with_custom_metadata(tmp_path / "in"), tmp_path / between)
    second = bridge.convert(tmp_path / between, tmp_path / "out", step=2)
    assert not [note for note in first.notes + second.notes if "custom" in note]
    with ocp.CheckpointManager(tmp_path / "out") as manager:
        assert manager.metadata(2).custom_metadata == OF_STEP
    assert ocp.StandardCheckpointHandler().metadata(manager.directory / "2/default").custom_metadata == OF_TREE


def test_custom_metadata_goes_to_each_item_and_to_v1(tmp_path):
    source = save_with_custom_metadata(tmp_path / "in")
    bridge.convert(source, out := tmp_path / "out", orbax_layout="v1", item=["a", "b"])
    assert ocp.v1.checkpointables_metadata(out).custom_metadata == OF_STEP
    assert [json.loads((out / item / "_METADATA").read_text())["custom_metadata"] for item in "ab"] == [OF_TREE] * 2


def test_custom_metadata_with_no_place_is_named(tmp_path):
    source = {"part": bridge.open(save_with_custom_metadata(tmp_path / "in"))}
    with pytest.warns(UserWarning, match="custom_metadata, which is not carried") as caught:
        bridge.convert(source, tmp_path / "out")
    assert len(caught) == 2


@pytest.mark.parametrize(
    ("prefix", "digits", "name"), [("checkpoint", None, "checkpoint_100"), (None, 6, "000100"), ("v2", 4, "v2_0100")]
)
def test_a_manager_finds_a_step_by_its_prefix_and_digits(tmp_path, prefix, digits, name):
    report = bridge.convert(STATE, tmp_path, step=100, step_prefix=prefix, step_digits=digits)
    assert report.destination == str(tmp_path / name)
    options = ocp.CheckpointManagerOptions(step_prefix=prefix, step_format_fixed_length=digits)
    with ocp.CheckpointManager(tmp_path, options=options) as manager:
        assert manager.all_steps() == [100]
        stock.assert_same_tensors(manager.restore(100, args=ocp.args.StandardRestore()), STATE)
    stock.assert_same_tensors(bridge.to_torch(tmp_path / name), STATE)


def test_v1_loads_its_own_layout(tmp_path):
    bridge.convert(STATE, one := tmp_path / "one", orbax_layout="v1")
    bridge.convert(STATE, two := tmp_path / "two", orbax_layout="v1", item=["params", "other"])
    ocp.v1.save(theirs := tmp_path / "theirs", {"w": np.ones(3)})
    assert {path.name for path in one.iterdir()} == {path.name for path in theirs.iterdir()}
    handlers = [json.loads((path / "_CHECKPOINT_METADATA").read_text())["item_handlers"] for path in (one, theirs)]
    assert handlers[0] == handlers[1]
    for loaded in (ocp.v1.load(one), ocp.v1.load_checkpointables(one)["state"], ocp.v1.load_checkpointables(two)):
        stock.assert_same_tensors(loaded, STATE)
    for path in (one, two):
        stock.assert_same_tensors(bridge.to_torch(path), STATE)
        report = bridge.verify(STATE, path)
        assert report.ok and not report.notes


def test_v1s_training_checkpointer_goes_on_from_our_step(tmp_path):
    stock.save(STATE, source := tmp_path / "in.pt", "torch")
    flags = ["--step", "7", "--step-prefix", "ckpt", "--step-digits", "3", "--orbax-layout", "v1", "--numpy-leaves"]
    assert stock.command("convert", source, tmp_path / "run", *flags).returncode == 0
    names = ocp.v1.path.step.standard_name_format(step_prefix="ckpt", step_format_fixed_length=3)
    with ocp.v1.training.Checkpointer(tmp_path / "run", step_name_format=names) as checkpointer:
        assert checkpointer.latest.step == 7
        loaded = checkpointer.load()
        checkpointer.save(8, loaded)
    assert isinstance(loaded["params"]["w"], np.ndarray)
    stock.assert_same_tensors(bridge.to_torch(tmp_path / "run/ckpt_008"), STATE)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_orbax_writer_takes_the_options(tmp_path):
    writer = bridge.OrbaxWriter(
        tmp_path, step=7, step_prefix="ckpt", step_digits=3, orbax_layout="v1", numpy_leaves=True
    )
    dcp.save(STATE, storage_writer=writer)
    loaded = ocp.v1.load(tmp_path / "ckpt_007")
    stock.assert_same_tensors(loaded, STATE)
    assert isinstance(loaded["params"]["w"], np.ndarray)


@pytest.mark.parametrize(
    ("settings", "item"),
    [
        ('destination = "out"\nstep = "{step}"\nstep-prefix = "ckpt"\nstep-digits = 3', "out/ckpt_007/default"),
        ('destination = "out/{stem}"\norbax-layout = "v1"', "out/step-7/state"),
    ],
)
def test_a_batch_knows_its_outputs_and_notices_a_new_option(tmp_path, settings, item):
    stock.save(STATE, tmp_path / "step-7.pt", "torch")

    def run(more=""):
        (jobs := tmp_path / "jobs.toml").write_text(f'[[job]]\nsource = "step-*.pt"\n{settings}\n{more}')
        return [job.status for job in runner.run(jobs, 1, False, None, Ranks(), None).jobs]

    assert [run(), run()] == [["done"], ["skipped"]]
    stock.assert_same_tensors(restore(tmp_path / item), STATE)
    assert run("numpy-leaves = true") == ["done"]
    assert isinstance(restore(tmp_path / item)["params"]["w"], np.ndarray)


@pytest.mark.parametrize("step", [None, 1])
@pytest.mark.parametrize("layouts", [("v0", "v1"), ("v1", "v1"), ("v1", "v0")])
def test_one_layout_overwrites_another(tmp_path, layouts, step):
    old, new = layouts
    item = "default" if step is None else "state"
    bridge.convert({"old": torch.ones(2)}, tmp_path / "out", orbax_layout=old, step=step, item=item)
    report = bridge.convert(STATE, tmp_path / "out", orbax_layout=new, step=step, item=item, overwrite=True)
    stock.assert_same_tensors(ocp.v1.load(report.destination), STATE)
    assert len(list(tmp_path.rglob("orbax.checkpoint"))) == (new == "v1")


@pytest.mark.parametrize(("old", "layout"), [("items", "v0"), ("state", "v0"), ("default", "v1")])
def test_an_overwrite_that_misses_the_steps_item_is_warned_of(tmp_path, old, layout):
    bridge.convert(STATE, tmp_path, step=1, item=old)
    assert not bridge.convert(STATE, tmp_path, step=1, item=old, overwrite=True).notes
    with pytest.warns(UserWarning, match=f"What restores {old} still gets the old state"):
        bridge.convert(STATE, tmp_path, step=1, orbax_layout=layout, overwrite=True)
    assert not bridge.convert(STATE, tmp_path, step=1, item="ema", overwrite=True).notes


@pytest.mark.parametrize("theirs", [{"step_prefix": "ckpt"}, {"step_digits": 4}])
@pytest.mark.parametrize("step", [2, 3])
def test_a_step_that_is_named_unlike_its_run_is_warned_of(tmp_path, theirs, step):
    (tmp_path / "logs_1").mkdir()
    for earlier in (1, 2):
        assert not bridge.convert(STATE, tmp_path, step=earlier, **theirs).notes
    with pytest.warns(UserWarning, match=f"this one is named {step}, so the run's manager may not find it"):
        bridge.convert(STATE, tmp_path, step=step)


@pytest.mark.parametrize("way", ["direct", "through_dcp", "like_tree", "like_path", "items"])
def test_text_and_long_lists_are_stored_where_the_target_has_them(tmp_path, way):
    target = {"w": np.ones(2, "float32"), "run": {"name": "é", "note": ""}, "order": list(range(65))}
    saved, out = tmp_path / "saved", tmp_path / "out"
    ocp.PyTreeCheckpointer().save(saved, target)
    if way == "direct":
        bridge.convert(saved, out, to="orbax")
    elif way == "through_dcp":
        bridge.convert(saved, tmp_path / "dcp")
        bridge.convert(tmp_path / "dcp", out)
    elif way == "items":
        tree = {"a": target, "b": {"n": 1}}
        bridge.convert(tree, out, like=tree, step=1, item=["a", "b"])
        out = out / "1" / "a"
    else:
        bridge.convert(target | {"w": torch.ones(2)}, out, like=saved if way == "like_path" else target)
    for restored in (ocp.PyTreeCheckpointer().restore(out, item=target), restore(out), bridge.to_torch(out)):
        assert (restored["run"], restored["order"]) == (target["run"], target["order"])
    assert bridge.verify(out).ok
    bridge.convert(target, out, to="orbax", overwrite=True)
    assert list(restore(out)) == ["w"]
    assert not (out / "_strings.json").exists()


def test_a_suffix_of_another_format_is_not_overruled(tmp_path):
    with pytest.raises(bridge.BridgeError, match="this one is safetensors"):
        bridge.convert(STATE, tmp_path / "out.safetensors", numpy_leaves=True)


def test_v1s_layout_is_overwritten_in_a_bucket(s3):
    for value in (1, 2):
        bridge.convert({"w": torch.full((3,), value)}, s3 / "out", orbax_layout="v1", overwrite=True)
    assert bridge.to_torch(s3 / "out")["w"].tolist() == [2, 2, 2]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"step_prefix": "ckpt"}, "Give step= too"),
        ({"step_digits": 3}, "Give step= too"),
        ({"step": 1, "step_prefix": "../up"}, "cannot begin the name of a step"),
        ({"step": 1, "step_prefix": ""}, "cannot begin the name of a step"),
        ({"step": 1, "step_digits": 0}, "from 1 to 32 digits"),
        ({"orbax_layout": "v2"}, "'v0' or 'v1'"),
        ({"orbax_layout": "v1", "to": "dcp"}, "Only an Orbax output takes orbax_layout="),
        ({"orbax_layout": "v1", "item": "orbax.checkpoint"}, "cannot name an item"),
        ({"step": 1, "item": "a.orbax-checkpoint-tmp"}, "cannot name an item"),
        ({"step": 1, "step_prefix": "a.orbax-checkpoint-tmp"}, "take it for unfinished"),
    ],
)
def test_impossible_options_are_refused(tmp_path, options, message):
    with pytest.raises(bridge.BridgeError, match=message):
        bridge.convert(STATE, tmp_path / "out", **options)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("step", [None, 3])
def test_a_warning_names_the_empty_tensors_that_orbax_does_not_get(step, tmp_path):
    with pytest.warns(UserWarning, match="no empty tensors.*: a.none"):
        bridge.convert({"a": {"none": np.ones((0, 2)), "some": np.ones(2)}}, tmp_path / "out", to="orbax", step=step)
