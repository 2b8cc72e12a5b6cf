"""verify says OK only for what it checked."""

import json

import numpy as np
import orbax.checkpoint as ocp
import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import bridge
from tests.support import ranks, stock
from tests.support.messages import refusal

pytestmark = pytest.mark.filterwarnings("ignore")
STATE = {"model": {"w": stock.noise((4, 4))}, "other": {"v": stock.noise((3,))}}


@pytest.mark.parametrize("selection", [{"include": "modle.*"}, {"subtree": "modle"}, {"exclude": "*"}])
def test_a_selection_that_matches_nothing_is_refused(selection, tmp_path):
    bridge.convert(STATE, tmp_path / "out")
    refusal(bridge.verify, tmp_path / "out", **selection)
    refusal(bridge.verify, STATE, tmp_path / "out", **selection)


def test_the_report_counts_what_was_checked(tmp_path):
    bridge.convert(STATE, out := tmp_path / "out")
    (out / "other.v/0").write_bytes(bytes(12))
    report = bridge.verify(out, subtree="model")
    assert (report.ok, report.tensors, report.nbytes) == (True, 1, 64)
    assert not bridge.verify(out, subtree="other").ok


def test_nothing_that_could_be_read_is_not_ok(tmp_path):
    torch.save(torch.nn.Linear(2, 2), tmp_path / "module.pt")
    assert not bridge.verify(tmp_path / "module.pt").ok


@pytest.mark.parametrize("change", [{"rng": torch.zeros(3)}, {"scheduler": {"epoch": 4}}, {"new": 1}])
def test_entries_that_only_bridge_json_holds_are_compared(change, tmp_path):
    state = {"model": STATE["model"], "rng": torch.ones(3), "scheduler": {"epoch": 3}}
    like = {"params": {"w": np.zeros((4, 4), "float32")}}
    bridge.convert(state, tmp_path / "out", like=like)
    assert bridge.verify(state, tmp_path / "out").ok
    (problem,) = bridge.verify(state | change, tmp_path / "out").problems
    assert next(iter(change)) in problem

    stock.save({"params": STATE["model"]}, tmp_path / "stock", "orbax")
    report = bridge.verify(state, tmp_path / "stock", like=like)
    assert report.ok and "rng, scheduler.epoch, which were not checked" in str(report)


def test_absent_chunks_are_counted(tmp_path):
    ocp.Checkpointer(ocp.PyTreeCheckpointHandler(use_ocdbt=False)).save(old := tmp_path / "old", {"w": np.ones(4)})
    metadata = json.loads((old / "_METADATA").read_text())
    del metadata["store_array_data_equal_to_fill_value"]
    (old / "_METADATA").write_text(json.dumps(metadata))
    assert "absent chunk" not in str(bridge.verify(old))
    (old / "w/0").unlink()
    bridge.convert(old, tmp_path / "out.pt")
    checks = [bridge.verify(old), bridge.verify(old, tmp_path / "out.pt"), bridge.verify(tmp_path / "out.pt", old)]
    for report in (*checks, bridge.diff(old, tmp_path / "out.pt"), bridge.inspect(old, stats=True)):
        assert "1 absent chunk, in w" in " ".join(report.notes)


def test_the_index_of_a_zarr_3_shard_is_checked(tmp_path):
    handler = ocp.PyTreeCheckpointHandler(use_ocdbt=False, use_zarr3=True)
    ocp.Checkpointer(handler).save(tmp_path / "in", {"w": np.ones(4)})
    assert bridge.verify(tmp_path / "in").ok
    data = (shard := tmp_path / "in/w/c/0").read_bytes()
    shard.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
    assert "index" in bridge.verify(tmp_path / "in").problems[0]


@pytest.mark.parametrize(
    "values, size",
    [
        ([0.0, 1.5, 5.0], "[1]. That is 2 of 3 elements, and the largest difference is 3."),
        ([-0.0, 1.0, 2.0], "[0]. That is 1 of 3 elements, and only in the sign of a zero or the bits of a NaN."),
        ([0.0, 1.0, np.nan], "[2]. That is 1 of 3 elements. NaN or Inf among them: 0 expected, 1 found."),
    ],
)
def test_a_mismatch_gives_its_size(values, size):
    report = bridge.verify({"w": torch.arange(3.0)}, {"w": torch.tensor(values)})
    assert report.problems == (f"w: the bits differ, first at {size}",)


def _verify_shards(folder):
    grid = init_device_mesh("cpu", (2, 2))
    layouts = {"rows": [Shard(0), Shard(0)], "both": [Shard(1), Shard(0)], "hybrid": [Replicate(), Shard(1)]}
    whole = stock.noise((131, 67))
    state = {name: distribute_tensor(whole.clone(), grid, at, src_data_rank=None) for name, at in layouts.items()}
    state["plain"] = torch.ones(2, 2)
    bridge.convert(state, folder / "out", rules=[bridge.Rule("{n}", "{n}", "o i -> i o")])
    found = {"same": bridge.verify(state, folder / "out").problems}
    for name in layouts:
        before = state[name].to_local().clone()
        if dist.get_rank() == 3:
            state[name].to_local()[-1, -1] = 1
        found[name] = bridge.verify(state, folder / "out").problems
        state[name].to_local().copy_(before)
    return found


def test_sharded_live_state_is_compared_on_the_ranks_that_hold_it(tmp_path):
    distance = abs(stock.noise((131, 67))[-1, -1].item() - 1)
    size = f"That is 1 of 8,777 elements, and the largest difference is {distance:.3g}."
    expected = {name: (f"{name}: the bits differ, first at [66, 130]. {size}",) for name in ("rows", "both", "hybrid")}
    assert ranks.run(4, _verify_shards, tmp_path) == [expected | {"same": ()}] * 4
