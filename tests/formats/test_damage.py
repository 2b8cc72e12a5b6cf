"""Flipped bits, cut files and absurd metadata end in a BridgeError or a failed verify, and in nothing else."""

import json
import pickle
import random
import shutil
import struct
import tracemalloc
import zipfile
from unittest import mock

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
import torch
from flax import serialization

import bridge
from tests.support import DATA, LONG, stock

STATE = {"model": {"w": stock.noise((40, 30)), "b": stock.noise((7,), "bfloat16")}, "step": 3}
CHECKED = ["our orbax", "our dcp", "our safetensors", "our torch", "our shards", "our step"]
CHECKED += ["our msgpack", "our npz"]
KINDS = [*CHECKED, "dcp", "torch", "orbax", "zarr3", "safetensors", "legacy", "ranks"]
KINDS += ["msgpack", "pieces", "npz", "compressed"]


def make(kind, folder):
    format = kind.split()[-1]
    path = folder / f"in{stock.SUFFIXES.get(format, '')}"
    if kind == "our step":
        bridge.convert(STATE, folder, step=1, item=list(STATE))
        return folder / "1"
    if kind.startswith("our"):
        bridge.convert(STATE, path, to=format.replace("shards", "safetensors"), max_memory=2000)
    elif kind == "legacy":
        torch.save(STATE, path, _use_new_zipfile_serialization=False)
    elif kind == "zarr3":
        handler = ocp.PyTreeCheckpointHandler(use_ocdbt=False, use_zarr3=True)
        ocp.Checkpointer(handler).save(path, {"w": stock.numpy(STATE["model"]["w"])})
    elif kind in ("msgpack", "pieces"):
        with mock.patch.object(serialization, "MAX_CHUNK_SIZE", 500 if kind == "pieces" else 2**30):
            path.write_bytes(serialization.to_bytes(jax.tree.map(stock.numpy, STATE)))
    elif kind in ("npz", "compressed"):
        arrays = {name.replace(".", "/"): stock.numpy(leaf) for name, leaf in stock.leaves(STATE).items()}
        with path.open("wb") as file:
            (np.savez if kind == "npz" else np.savez_compressed)(file, **arrays)
    elif kind == "ranks":
        shutil.copytree(DATA / "torch-2.3" / "ranks", path)
    else:
        stock.save(STATE, path, format)
    return path


def files_of(path):
    return sorted(file for file in [path, *path.rglob("*")] if file.is_file() and file.stat().st_size)


def read(path):
    """The state if all seems well, and else None."""
    try:
        return bridge.to_torch(path) if bridge.verify(path).ok else None
    except bridge.BridgeError:
        return None


@pytest.mark.parametrize("kind", KINDS)
def test_damage_never_crashes_and_our_outputs_never_change_unnoticed(kind, tmp_path):
    path, chance = make(kind, tmp_path), random.Random(kind)
    files, noticed = files_of(path), 0
    tracemalloc.start()
    for trial in range(3000 if LONG else 60):
        file = chance.choice(files)
        data = bytearray(original := file.read_bytes())
        at = chance.randrange(len(data) if trial % 2 else min(len(data), 1500))
        if trial % 10 == 0:
            del data[at:]
        elif trial % 10 == 1:
            data[at : at + 8] = chance.randbytes(8)
        else:
            data[at] ^= 1 << chance.randrange(8)
        file.write_bytes(data)
        result = read(path)
        noticed += result is None
        if result is not None and kind in CHECKED:
            stock.assert_identical(result, STATE)
        file.write_bytes(original)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert noticed > 5 and peak < 100 << 20 and read(path) is not None


@pytest.mark.parametrize("kind", [*CHECKED, "dcp", "torch", "npz"])
def test_a_flipped_bit_in_a_tensor_fails_verify_and_convert(kind, tmp_path):
    path, run = (
        make(kind, tmp_path / "in" if "step" in kind else tmp_path),
        stock.numpy(STATE["model"]["w"])[20, :4].tobytes(),
    )
    (file,) = (file for file in files_of(path) if run in file.read_bytes())
    file.write_bytes(file.read_bytes().replace(run, bytes([run[0] ^ 1]) + run[1:]))
    report = bridge.verify(path)
    assert not report.ok and "model.w" in report.problems[0]
    with pytest.raises(bridge.BridgeError, match="model.w.*checksum"):
        bridge.convert(path, tmp_path / "out", max_memory=500)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("max_memory", [500, "512MiB"])
@pytest.mark.parametrize("rows", [[slice(0, 37)], [slice(0, 30), slice(30, 37)]], ids=["one view", "two views"])
def test_a_flipped_bit_in_a_padded_storage_fails_convert(rows, max_memory, tmp_path):
    padded = STATE["model"]["w"]
    state = {f"w{index}": padded[part] for index, part in enumerate(rows)}
    file = tmp_path / "in.pt"
    torch.save(state, file)
    bridge.convert(file, tmp_path / "sound.pt", max_memory=max_memory)
    stock.assert_identical(torch.load(tmp_path / "sound.pt"), state)

    run = stock.numpy(padded)[20, :4].tobytes()
    file.write_bytes(file.read_bytes().replace(run, bytes([run[0] ^ 1]) + run[1:]))
    with pytest.raises(bridge.BridgeError, match="checksum"):
        bridge.convert(file, tmp_path / "out.pt", max_memory=max_memory)


@pytest.mark.parametrize(
    ("kind", "file", "old", "new"),
    [
        ("our safetensors", "", b"bridge.json", b"bridgE.json"),
        ("zarr3", "w/zarr.json", b'[40,30],"codecs"', b'[40,31],"codecs"'),
    ],
)
def test_a_flipped_bit_that_leaves_valid_json_is_refused(kind, file, old, new, tmp_path):
    path = make(kind, tmp_path)
    (path / file).write_bytes((path / file).read_bytes().replace(old, new))
    with pytest.raises(bridge.BridgeError, match="damaged"):
        bridge.to_torch(path)


def test_verify_says_when_there_are_no_checksums(tmp_path):
    report = bridge.verify(make("safetensors", tmp_path))
    assert report.ok and "No checksums" in report.notes[0]


@pytest.mark.parametrize("kind", KINDS)
def test_a_truncated_source_is_refused(kind, tmp_path):
    file = max(
        files_of(path := make(kind, tmp_path / "in" if "step" in kind else tmp_path)),
        key=lambda file: file.stat().st_size,
    )
    file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])
    with pytest.raises(bridge.BridgeError, match="damaged"):
        bridge.convert(path, tmp_path / "out")


def test_names_in_metadata_cannot_lead_outside(tmp_path):
    dcp, orbax = make("dcp", tmp_path), make("zarr3", tmp_path)
    metadata = pickle.loads((dcp / ".metadata").read_bytes())
    for place in metadata.storage_data.values():
        place.relative_path = f"../{dcp.name}/{place.relative_path}"
    (dcp / ".metadata").write_bytes(pickle.dumps(metadata))
    (orbax / "_METADATA").write_text((orbax / "_METADATA").read_text().replace('"key": "w"', f'"key": "{orbax}/w"'))
    for path in (dcp, orbax):
        with pytest.raises(bridge.BridgeError, match="outside the checkpoint"):
            bridge.inspect(path)


def _torch_file(path, pickled):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("a/data.pkl", pickled)
    return path


def test_limits_are_refused_quickly_and_in_little_memory(tmp_path):
    doubling = [0]
    for _ in range(60):
        doubling = [doubling, doubling]
    header = json.dumps({"w": {"dtype": "F32", "shape": [2**40, 2**10], "data_offsets": [0, 4]}}).encode()
    (tmp_path / "shape.safetensors").write_bytes(struct.pack("<Q", len(header)) + header + bytes(4))
    (tmp_path / "header.safetensors").write_bytes(struct.pack("<Q", 2**31) + b"{}")
    zarr = make("zarr3", tmp_path)
    (zarr / "w" / "zarr.json").write_text(
        (zarr / "w" / "zarr.json").read_text().replace('"shape":[40,', '"shape":[4000000000,')
    )
    cases = {
        _torch_file(tmp_path / "deep.pt", b"\x80\x02" + b"]" * 5000 + b"a" * 4999 + b"."): "nested over 100 deep",
        _torch_file(tmp_path / "wide.pt", pickle.dumps(doubling)): "more than 2,000,000 entries",
        _torch_file(tmp_path / "memo.pt", b"\x80\x02]r\xff\xff\xff\x7f."): "damaged",
        _torch_file(tmp_path / "long.pt", b"\x80\x04\x8e" + struct.pack("<Q", 2**35) + b"."): "damaged",
        _torch_file(tmp_path / "frame.pt", b"\x80\x04\x95" + struct.pack("<Q", 2**30) + b"}."): "damaged",
        _torch_file(tmp_path / "split.pt", b"\x80\x04\x95" + struct.pack("<Q", 3) + b"C\x02ab."): "damaged",
        tmp_path / "shape.safetensors": "too few",
        tmp_path / "header.safetensors": "limit of 100 MB",
        zarr: "more than 2,000,000 chunks",
    }
    tracemalloc.start()
    for path, message in cases.items():
        with pytest.raises(bridge.BridgeError, match=message):
            bridge.inspect(path)
    assert tracemalloc.get_traced_memory()[1] < 20 << 20
    tracemalloc.stop()


def test_a_stale_bridge_json_is_not_believed(tmp_path):
    path = make("our dcp", tmp_path)
    stock.save({"other": torch.ones(1)}, path, "dcp")
    with pytest.raises(bridge.BridgeError, match="remove bridge.json"):
        bridge.inspect(path)
    (path / "bridge.json").unlink()
    assert list(bridge.to_torch(path)) == ["other"]


@pytest.mark.parametrize("format", stock.SUFFIXES)
@pytest.mark.parametrize("layout", [None, "o i -> i o"])
def test_buffers_stay_within_max_memory_for_a_tensor_far_larger(format, layout, tmp_path):
    source = stock.save(
        {"w": torch.arange(1000 * 4000.0).reshape(1000, 4000)}, tmp_path / f"in{stock.SUFFIXES[format]}", format
    )
    tracemalloc.start()
    bridge.convert(
        source, tmp_path / "out.safetensors", rules=layout and [bridge.Rule("w", "w", layout)], max_memory="6MiB"
    )
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 6 << 20
    result = stock.load(tmp_path / "out.safetensors", "safetensors")["w"]
    assert np.array_equal((result.T if layout else result).flatten(), torch.arange(1000 * 4000.0))
