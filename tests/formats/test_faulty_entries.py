"""A fault that lies in one entry is refused by name, and the suggested exclude gets past it."""

import json
import os
import shutil
import zipfile

import numpy as np
import orbax.checkpoint as ocp
import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp

import bridge
from tests.support import DATA, stock
from tests.support.messages import refusal, suggested_excludes, suggested_flags

GOOD = {"a": stock.noise((4, 4))}
STATE = GOOD | {"z": stock.noise((9,))}


def lost_dcp_file(path):
    dcp.save(STATE, storage_writer=dcp.FileSystemWriter(path, single_file_per_rank=False), no_dist=True)
    places = dcp.FileSystemReader(path).read_metadata().storage_data
    (path / next(place.relative_path for index, place in places.items() if index.fqn == "z")).unlink()


def lost_shard(path):
    path.mkdir()
    stock.save(GOOD, path / "1.safetensors", "safetensors")
    weight_map = {"a": "1.safetensors", "z": "2.safetensors"}
    (path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))


def short_safetensors(path):
    os.truncate(stock.save(STATE, path, "safetensors"), path.stat().st_size - 4)


def lost_chunk(path):
    bridge.convert(STATE, path)
    (path / "z/0").unlink()


def lost_array(path):
    arrays = {name: stock.numpy(tensor) for name, tensor in STATE.items()}
    ocp.Checkpointer(ocp.PyTreeCheckpointHandler(use_ocdbt=False)).save(path, arrays)
    shutil.rmtree(path / "z")


def lost_item(path):
    bridge.convert(STATE, path.parent, step=1, item=list(STATE))
    (path.parent / "1").rename(path)
    shutil.rmtree(path / "z")


def edited_orbax_number(path):
    bridge.convert(GOOD | {"z": 5}, path)
    (path / "z/0").write_bytes(np.int64(99).tobytes())
    assert stock.load(path, "orbax")["z"] == 99


def edited_pickled_value(path):
    bridge.convert(GOOD | {"z": "before"}, original := path.with_name("original"), to="torch")
    with zipfile.ZipFile(original) as old, zipfile.ZipFile(path, "w") as new:
        for name in old.namelist():
            new.writestr(name, old.read(name).replace(b"before", b"after!") if "pkl" in name else old.read(name))
    assert stock.load(path, "torch")["z"] == "after!"


def unknown_rebuilder_arguments(path):
    class Future:
        def __reduce__(self):
            return torch._utils._rebuild_tensor_v2, ("a new way",)

    torch.save(GOOD | {"z": Future()}, path)


FAULTS = [lost_dcp_file, lost_shard, short_safetensors, lost_chunk, lost_array, lost_item]
FAULTS += [edited_orbax_number, edited_pickled_value, unknown_rebuilder_arguments]


@pytest.mark.parametrize("make", FAULTS)
def test_exclude_gets_past(make, tmp_path):
    make(path := tmp_path / "in")
    excludes = suggested_excludes(refusal(bridge.plan, path))
    assert excludes == ["z"]
    bridge.convert(path, tmp_path / "out.pt", exclude=excludes)
    stock.assert_identical(torch.load(tmp_path / "out.pt"), GOOD)
    assert bridge.verify(path, exclude=excludes).ok and bridge.verify(path, tmp_path / "out.pt", exclude=excludes).ok
    if make is not unknown_rebuilder_arguments:
        refusal(bridge.verify, path)


def test_a_folded_remedy_works_on_the_command_line(tmp_path):
    odd = {f"layers.{n}.it's [odd]": {"fn": len} for n in range(40)}
    path = stock.save(GOOD | odd, tmp_path / "in.pt", "torch")
    assert len((message := refusal(bridge.plan, path)).splitlines()) == 2
    assert list(bridge.to_torch(path, exclude=suggested_excludes(message))) == ["a"]

    stock.save(GOOD | {f"layers.{n}.fn": len for n in range(40)}, path, "torch")
    arguments = "convert", path, tmp_path / "out.pt"
    assert stock.command(*arguments, *suggested_flags(stock.command(*arguments).stderr)).returncode == 0
    stock.assert_identical(torch.load(tmp_path / "out.pt"), GOOD)


def test_a_remedy_for_a_renamed_entry_uses_the_sources_name():
    state = GOOD | {"z": torch.ones(2, dtype=torch.complex128)}
    options = {"to": "safetensors", "rules": [bridge.Rule("{n}", "new/{n}")]}
    excludes = suggested_excludes(refusal(bridge.plan, state, **options))
    assert bridge.plan(state, exclude=excludes, **options).tensors == 1


def test_a_safetensors_file_that_was_saved_again_with_our_metadata(tmp_path):
    bridge.convert(GOOD, path := tmp_path / "a.safetensors")
    with safetensors.safe_open(path, "pt") as file:
        metadata = file.metadata()
    safetensors.torch.save_file(edited := {"a": torch.ones(4, 4)}, path, metadata)
    assert "remove bridge.json" in refusal(bridge.to_torch, path)
    del metadata["bridge.json"]
    safetensors.torch.save_file(edited, path, metadata)
    stock.assert_identical(bridge.to_torch(path), edited)


def test_a_random_state_that_differs_between_the_ranks_is_refused_in_the_plan(tmp_path):
    shutil.copytree(DATA / "torch-2.3" / "ranks", path := tmp_path / "in")
    for rank in range(2):
        torch.save({"rng": torch.full((8,), rank), "epoch": 1}, path / f"extra_rank_{rank}.pt")
    assert suggested_excludes(refusal(bridge.plan, path)) == ["extra.rng"]
    assert bridge.to_torch(path, exclude="extra.rng")["extra"] == {"epoch": 1}


def test_a_step_that_lost_its_only_pytree(tmp_path):
    with ocp.CheckpointManager(tmp_path) as manager:
        manager.save(1, args=ocp.args.Composite(z=ocp.args.StandardSave({"w": np.ones(1)}), a=ocp.args.JsonSave([1])))
    shutil.rmtree(tmp_path / "1/z")
    assert "the item z is missing" in refusal(bridge.plan, tmp_path / "1")
    assert bridge.to_torch(tmp_path / "1", exclude="z") == {"a": [1]}
