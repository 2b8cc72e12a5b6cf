"""OrbaxWriter and OrbaxReader with tensor subclasses, ties, fresh optimizers, and the options that errors suggest."""

import copy
import re
import tempfile
import warnings

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, StateDictType, fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard

import bridge
from tests.planning.test_planner import RULES
from tests.pytorch.test_gather import shard
from tests.pytorch.test_state import whole
from tests.support import ranks, stock, training
from tests.support.subclasses import MasterWeight, Quantized, Wrapper

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def suggested(call, name):
    """The option that the error of `call` suggests, as keyword arguments."""
    with pytest.raises((CheckpointException, bridge.BridgeError)) as caught:
        call()
    error = caught.value
    cause = next(iter(error.failures.values()))[0] if isinstance(error, CheckpointException) else error
    (value,) = re.findall(rf"{name}=['\"]?([^'\" ]+)", str(cause))[:1]
    return {name: value}


def _subclasses(folder):
    mesh = init_device_mesh("cpu", (2,))
    expected = {
        "cut": stock.noise((301, 601), seed=1),
        "few": stock.noise((1, 3), seed=2),
        "whole": stock.noise((4, 3)),
    }

    def wrapped(kind, tensors):
        state = {"whole": kind(tensors["whole"].clone())}
        for name in ("cut", "few"):
            local, tensor = kind(shard(tensors[name], mesh, Shard(0)).to_local().clone()), tensors[name]
            state[name] = DTensor.from_local(local, mesh, [Shard(0)], shape=tensor.shape, stride=tensor.stride())
        return state

    for kind in (MasterWeight, Wrapper):
        state, path = wrapped(kind, expected), folder / kind.__name__
        pending = dcp.async_save(state, storage_writer=bridge.OrbaxWriter(path / "async"))
        state["cut"].to_local()._tensor.zero_()
        pending.result()
        dcp.save(wrapped(kind, expected), storage_writer=bridge.OrbaxWriter(path / "sync"))
        for name in ("async", "sync"):
            stock.assert_same_tensors(stock.load(path / name, "orbax"), expected)

        state = wrapped(kind, {name: torch.zeros_like(tensor) for name, tensor in expected.items()})
        dcp.load(state, storage_reader=bridge.OrbaxReader(path / "async"))
        assert type(state["cut"].to_local()) is type(state["whole"]) is kind
        stock.assert_same_tensors(bridge.gather(state) | {"whole": state["whole"]._tensor}, expected)

    stager = DefaultStager(StagingOptions(False, False, False, False))
    writer = bridge.OrbaxWriter(folder / "never")
    with pytest.raises(CheckpointException, match="cut: torch's stager has lost.*without async_stager"):
        dcp.async_save(wrapped(MasterWeight, expected), storage_writer=writer, async_stager=stager).result()
    assert not (folder / "never").exists()

    def build(seed):
        torch.manual_seed(seed)
        net = nn.Sequential(nn.Linear(3, 5, bias=False), nn.Linear(3, 5, bias=False))
        net[0].weight = net[1].weight = nn.Parameter(MasterWeight(net[0].weight.detach()))
        return fully_shard(net, mesh=mesh)

    model, other = build(0), build(1)
    dcp.async_save(model.state_dict(), storage_writer=bridge.OrbaxWriter(folder / "fsdp")).result()
    dcp.load(other.state_dict(), storage_reader=bridge.OrbaxReader(folder / "fsdp"))
    torch.manual_seed(0)
    assert stock.same_bits(other[1].weight.full_tensor().add(0), nn.Linear(3, 5, bias=False).weight)
    bridge.convert(
        {"0.weight": torch.ones(5, 3), "1.weight": torch.zeros(5, 3)}, folder / "untied", group=dist.group.WORLD
    )
    with pytest.raises(CheckpointException, match="1.weight: the state ties it to 0.weight"):
        dcp.load(other.state_dict(), storage_reader=bridge.OrbaxReader(folder / "untied"))
    return True


def test_wrapper_subclasses_are_saved_and_loaded_by_their_values(tmp_path):
    assert all(ranks.run(2, _subclasses, tmp_path))


def _async_is_sync(folder):
    model, optimizer = training.build("fsdp2")
    training.train(model, optimizer)
    scalar = shard(torch.tensor(3.0), init_device_mesh("cpu", (2,)), Replicate())
    state = bridge.get_state(model, optimizer) | {"scalar": scalar, "seen": [1, 2], "array": np.arange(3)}
    older, _ = training.build("fsdp1")
    with FullyShardedDataParallel.state_dict_type(older, StateDictType.SHARDED_STATE_DICT):
        state["sharded tensors"] = older.state_dict()
    dcp.save(state, storage_writer=bridge.OrbaxWriter(folder / "sync"))
    writer = bridge.OrbaxWriter(folder / "async")
    staged = writer.stage(state)
    training.train(model, optimizer)
    scalar.to_local().zero_()
    state["sharded tensors"]["embed.weight"].local_shards()[0].tensor.zero_()
    state["seen"].append(3)
    state["array"] += 1
    dcp.save(staged, storage_writer=writer)
    return True


def test_the_staged_copy_is_all_that_a_save_needs_and_keeps_ties(tmp_path):
    assert all(ranks.run(2, _async_is_sync, tmp_path))
    staged = bridge.to_torch(tmp_path / "async")
    stock.assert_identical(staged, bridge.to_torch(tmp_path / "sync"))
    assert staged["model"]["head.weight"] is staged["model"]["embed.weight"]


def _ties(folder):
    saved = whole(training.build("plain", seed=1)[0])
    saved["model"]["head.weight"] = saved["model"]["embed.weight"].clone()
    bridge.convert(saved, folder / "equal", group=dist.group.WORLD)
    saved["model"]["head.weight"][-1, -1] += 1  # which only the last rank holds
    bridge.convert(saved, folder / "unequal", group=dist.group.WORLD)
    saved["model"]["head.weight"] = saved["model"]["embed.weight"]
    for kind in ("plain", "fsdp2"):
        model, _ = training.build(kind)
        before = whole(model)

        def load(path, model=model, **options):
            dcp.load(bridge.get_state(model), storage_reader=bridge.OrbaxReader(folder / path, **options))

        remedy = suggested(lambda: load("unequal"), "exclude")
        assert remedy == {"exclude": "model.head.weight"}
        stock.assert_identical(whole(model), before)
        load("unequal", **remedy)
        stock.assert_same_tensors(whole(model), saved)
        model, _ = training.build(kind)
        load("equal", model)
        stock.assert_same_tensors(whole(model), saved)
    return True


def test_unequal_values_for_a_tied_parameter_are_refused(tmp_path):
    assert all(ranks.run(2, _ties, tmp_path))


@pytest.mark.parametrize("form", ["named", "rules", "flattened"])
def test_a_fresh_optimizer_gets_the_settings_that_only_the_checkpoint_has(form, tmp_path):
    def state_of(model, optimizer):
        if form != "flattened":
            return bridge.get_state(model, optimizer)
        options = StateDictOptions(flatten_optimizer_state_dict=True)
        return dict(zip(("model", "optim"), get_state_dict(model, optimizer, options=options), strict=True))

    tied = form == "rules"
    model, optimizer = training.build("plain", tied=tied)
    torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.5, total_steps=9)
    optimizer.param_groups[0] |= {"name": "all", "bounds": (1, 2.5)}
    training.train(model, optimizer)
    rules = RULES if form == "rules" else ()
    dcp.save(state_of(model, optimizer), storage_writer=bridge.OrbaxWriter(tmp_path / "run", rules=rules))

    other, fresh = training.build("plain", seed=1, tied=tied)
    state = state_of(other, fresh)
    dcp.load(state, storage_reader=bridge.OrbaxReader(tmp_path / "run", rules=rules))
    bridge.set_state(other, fresh, state=state)
    assert fresh.state_dict()["param_groups"] == optimizer.state_dict()["param_groups"]
    assert {"initial_lr", "max_lr", "bounds"} <= fresh.param_groups[0].keys()
    stock.assert_same_tensors(whole(other, fresh), whole(model, optimizer))


@pytest.mark.parametrize("save", [dcp.save, lambda *args, **options: dcp.async_save(*args, **options).result()])
@pytest.mark.parametrize(
    "odd",
    [object(), torch.ones(2, device="meta"), torch.eye(2).to_sparse(), Quantized(torch.ones(2, dtype=torch.int8))],
    ids=["object", "meta", "sparse", "quantized"],
)
def test_the_writer_takes_the_exclude_that_it_suggests(save, odd, tmp_path):
    state = {"w": stock.noise((2, 3)), "extra": {"odd": odd}}
    remedy = suggested(lambda: save(state, storage_writer=bridge.OrbaxWriter(tmp_path / "out")), "exclude")
    save(state, storage_writer=bridge.OrbaxWriter(tmp_path / "out", **remedy))
    stock.assert_same_tensors(stock.load(tmp_path / "out", "orbax"), {"w": state["w"]})


def test_both_take_the_dtype_that_they_suggest(tmp_path):
    state = {"w": torch.linspace(0, 1, 7)}
    narrow, rounded = {"w": torch.zeros(7, dtype=torch.bfloat16)}, {"w": state["w"].bfloat16()}

    def save(**options):
        dcp.save(state, storage_writer=bridge.OrbaxWriter(tmp_path / "narrow", like=narrow, **options))

    save(**suggested(save, "dtype"))
    stock.assert_same_tensors(stock.load(tmp_path / "narrow", "orbax"), rounded)

    def load(**options):
        dcp.load(
            narrow,
            storage_reader=bridge.OrbaxReader(stock.save(state, tmp_path / str(len(options)), "orbax"), **options),
        )

    load(**suggested(load, "dtype"))
    stock.assert_same_tensors(narrow, rounded)


def test_the_reader_leaves_what_is_excluded_and_reads_a_subtree(tmp_path):
    saved = {"run": {"a": torch.ones(2), "b": torch.ones(3), "list": [torch.ones(1) for _ in range(4)]}}
    saved["run"]["pair"] = (1, 2)
    bridge.convert(saved, tmp_path / "in")
    state = {"a": torch.zeros(2), "b": torch.zeros(5), "list": [torch.zeros(1) for _ in range(4)]}
    state["pair"] = (0, 0)
    expected = copy.deepcopy(state) | {"pair": (0, 2)}
    for tensor in (expected["a"], expected["list"][0], expected["list"][2]):
        tensor += 1
    reader = bridge.OrbaxReader(tmp_path / "in", subtree="run", exclude=["run.b", "list.1", "list.3", "pair.0"])
    dcp.load(state, storage_reader=reader)
    stock.assert_identical(state, expected)


def _warnings(folder):
    state = {"w": shard(torch.ones(4), init_device_mesh("cpu", (2,)), Shard(0)), "b": torch.ones(1)}
    with warnings.catch_warnings(record=True, action="always") as caught:
        rules = [bridge.Skip("b", reason="asked for")]
        dcp.save(state, storage_writer=bridge.OrbaxWriter(folder / "out", exclude="typo", rules=rules))
        dcp.load({"w": state["w"]}, storage_reader=bridge.OrbaxReader(folder / "out", exclude="other"))
    with warnings.catch_warnings(action="error"), pytest.raises(CheckpointException, match="matches nothing"):
        dcp.save(state, storage_writer=bridge.OrbaxWriter(folder / "never", exclude="typo"))
    return [str(warning.message) for warning in caught]


def test_the_plans_notes_are_warnings_on_the_first_rank(tmp_path):
    first, second = ranks.run(2, _warnings, tmp_path)
    assert first[0] == "exclude='typo' matches nothing." and "exclude='other' matches nothing." in first
    assert not second and not any("asked for" in text for text in first)
    assert not (tmp_path / "never").exists()


def test_the_reader_keeps_no_temporary_file_open(tmp_path, monkeypatch):
    matrix = stock.noise((64, 48))
    stock.save({"kernel": matrix}, tmp_path / "in", "orbax")  # stock Orbax compresses
    opened, make = [], tempfile.TemporaryFile

    def noted(**options):
        opened.append(make(**options))
        return opened[-1]

    monkeypatch.setattr("tempfile.TemporaryFile", noted)
    monkeypatch.setattr("bridge.core.executor.slabs_for", lambda blocks, budget: [])  # as if it were too large to hold
    state = {f"{number}.weight": torch.zeros(64, 24) for number in range(2)}
    rule = bridge.Rule("{n}.weight", "kernel", "a b -> a (n b)")
    dcp.load(state, storage_reader=bridge.OrbaxReader(tmp_path / "in", rules=[rule]))
    assert stock.same_bits(state["1.weight"], matrix[:, 24:])
    assert opened and all(file.closed for file in opened)


def test_a_cached_plan_is_refused_with_the_remedy(tmp_path):
    class Planner(dcp.DefaultSavePlanner):
        """DCP keeps the plans by the name of the planner's class."""

    def save(step):
        writer = bridge.OrbaxWriter(tmp_path, step=step)
        dcp.save({"w": torch.ones(2)}, storage_writer=writer, planner=Planner(enable_plan_caching=True))

    save(1)
    with pytest.raises(CheckpointException, match="Leave enable_plan_caching=False"):
        save(2)
