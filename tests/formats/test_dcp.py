import pickle
import shutil

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint._extension import ZStandard
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import bridge
from tests.support import ranks, stock, training

KINDS = ["fsdp1", "fsdp1-orig-mesh", "fsdp2", "hsdp", "tp", "zstd", "per-rank"]


def _save_all(folder):
    expected = {}
    for kind in KINDS:
        model, optimizer = training.build(kind)
        training.train(model, optimizer)
        weights, slots = get_state_dict(model, optimizer)
        state = {"model": weights, "optim": slots, "epoch": 3, "note": ("text", b"")}
        writer = dcp.FileSystemWriter(folder / kind, _extensions=[ZStandard()] if kind == "zstd" else None)
        dcp.save(state, storage_writer=writer, use_collectives=kind != "per-rank")
        expected[kind] = training.full(state)
    dcp.save(
        {"own": torch.full((2,), dist.get_rank()), "w": torch.ones(1)},
        checkpoint_id=folder / "lopsided",
        use_collectives=False,
    )
    return expected


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dcp")
    return folder, ranks.run(4, _save_all, folder)[0]


@pytest.mark.parametrize("kind", KINDS)
def test_a_real_run_goes_to_orbax_and_back(kind, saved, tmp_path):
    folder, expected = saved
    bridge.convert(folder / kind, tmp_path / "orbax")
    restored = stock.load(tmp_path / "orbax", "orbax")
    stock.assert_same_tensors(restored, expected[kind])
    assert restored["epoch"] == 3
    bridge.convert(tmp_path / "orbax", tmp_path / "back")
    back = stock.load(tmp_path / "back", "dcp")
    stock.assert_same_tensors(back, expected[kind])
    assert back["note"] == ("text", b"") and back["optim.param_groups.0.betas"] == (0.9, 0.999)
    assert bridge.verify(folder / kind).ok and bridge.verify(folder / kind, tmp_path / "back").ok


def _resume(path):
    model, optimizer = training.build("fsdp2", seed=1)
    weights, slots = get_state_dict(model, optimizer)
    dcp.load(state := {"model": weights, "optim": slots}, checkpoint_id=path)
    set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optim"])
    return training.full(dict(zip(state, get_state_dict(model, optimizer), strict=True)))


def test_stock_dcp_resumes_from_our_output_at_another_world_size(saved, tmp_path):
    folder, expected = saved
    bridge.convert(folder / "tp", tmp_path / "out", to="dcp", max_memory=40)
    stock.assert_same_tensors(ranks.run(3, _resume, tmp_path / "out")[2], expected["tp"])


def test_our_chunks_are_modest(tmp_path):
    bridge.convert({"w": torch.zeros(5001, 2000)}, tmp_path / "out", to="dcp")
    chunks = dcp.FileSystemReader(tmp_path / "out").read_metadata().state_dict_metadata["w"].chunks
    assert max(chunk.sizes.numel() * 4 for chunk in chunks) <= 8 << 20


def test_inspect_shows_the_sharding_without_reading_tensors(saved, tmp_path):
    path = shutil.copytree(saved[0] / "tp", tmp_path / "copy")
    for index, place in dcp.FileSystemReader(path).read_metadata().storage_data.items():
        if index.offset is not None:
            with open(path / place.relative_path, "r+b") as file:
                file.seek(place.offset)
                file.write(bytes(place.length))
    items = {item.name: item for item in bridge.inspect(path).entries}
    assert (items["model.mlp.2.weight"].shape, items["model.mlp.2.weight"].sharding) == ((6, 10), "2×2 chunks")
    assert not bridge.verify(path).ok


def test_replicas_that_differ_are_not_picked_from(saved, tmp_path):
    with pytest.raises(bridge.BridgeError, match="own differs between the ranks.*exclude='own'"):
        bridge.convert(saved[0] / "lopsided", tmp_path / "out")
    assert bridge.convert(saved[0] / "lopsided", tmp_path / "out", exclude="own").tensors == 1


def _shift(chunks):
    chunks[1].offsets = torch.Size([2, 0])


@pytest.mark.parametrize(("edit", "fault"), [(list.pop, "cover only"), (_shift, "overlap")])
def test_chunks_must_cover_their_tensor_exactly(edit, fault, saved, tmp_path):
    path = shutil.copytree(saved[0] / "fsdp2", tmp_path / "copy")
    metadata = pickle.loads((path / ".metadata").read_bytes())
    chunks = metadata.state_dict_metadata["model.embed.weight"].chunks
    chunks.sort(key=lambda chunk: chunk.offsets)
    edit(chunks)
    (path / ".metadata").write_bytes(pickle.dumps(metadata))
    with pytest.raises(bridge.BridgeError, match=f"model.embed.weight {fault}"):
        bridge.convert(path, tmp_path / "out")


@pytest.mark.parametrize(
    ("kind", "file"), [("fsdp2", ".metadata"), ("fsdp2", "__1_0.distcp"), ("per-rank", "__2.metadata")]
)
def test_a_missing_file_is_named(kind, file, saved, tmp_path):
    path = shutil.copytree(saved[0] / kind, tmp_path / "copy")
    (path / file).unlink()
    with pytest.raises(bridge.BridgeError, match=f"{file} is missing"):
        bridge.inspect(path)


def test_a_data_file_from_another_save_does_not_pass_for_ours(tmp_path):
    for name in ("one", "two"):
        bridge.convert({"w": stock.noise((9, 9), seed=len(list(tmp_path.iterdir())))}, tmp_path / name, to="dcp")
    for file in (tmp_path / "two").glob("*.distcp"):
        shutil.copy(file, tmp_path / "one")
    assert "another checksum" in bridge.verify(tmp_path / "one").problems[0]
