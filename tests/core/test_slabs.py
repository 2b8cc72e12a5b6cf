"""Unstacking reads each byte about once, in long reads, and needs no temporary file."""

import itertools
import os

import jax
import numpy as np
import pytest
import torch
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from safetensors.numpy import load_file, save_file

import bridge
from bridge.core.budget import Budget
from bridge.core.slabs import SlabReader
from bridge.storage import local
from tests.support import stock
from tests.support.messages import refusal

LAYOUTS = {
    "first": ("o i -> n i o", (0, 2, 1)),
    "MaxText's": ("o i -> i n o", (2, 0, 1)),
    "last": ("o i -> i o n", (2, 1, 0)),
}


@pytest.fixture
def reads(monkeypatch):
    """The length of each run that is read from a file."""
    lengths, pread = [], local.pread

    def counted(descriptor, offsets, out):
        lengths.extend([len(out) // len(offsets)] * len(offsets))
        return pread(descriptor, offsets, out)

    monkeypatch.setattr(local, "pread", counted)
    return lengths


def layers(count=36, shape=(70, 50)):
    return stock.noise((count, *shape)).numpy()


def unstacked(source, folder, layout, **options):
    rule = bridge.Rule("layers.{n}.w", "w", layout)
    bridge.convert(source, folder / "out.safetensors", rules=rule, direction="to_torch", **options)
    return load_file(folder / "out.safetensors")


def assert_has_layers(result, expected):
    stock.assert_same_tensors(result, {f"layers.{n}.w": layer for n, layer in enumerate(expected)})


@pytest.mark.parametrize("max_memory", ["512MiB", "1MiB"])
@pytest.mark.parametrize("axis", LAYOUTS)
def test_any_axis_is_read_once_in_long_runs(axis, max_memory, tmp_path, reads):
    (layout, order), expected = LAYOUTS[axis], layers()
    save_file({"w": np.ascontiguousarray(expected.transpose(order))}, tmp_path / "in.safetensors")
    assert_has_layers(unstacked(tmp_path / "in.safetensors", tmp_path, layout, max_memory=max_memory), expected)
    assert expected.nbytes <= sum(reads) <= 1.25 * expected.nbytes and len(reads) < 50


@pytest.mark.parametrize("axis", LAYOUTS)
def test_a_compressed_stack_needs_no_temporary_file(axis, tmp_path, monkeypatch):
    (layout, order), expected = LAYOUTS[axis], layers()
    stock.save_orbax({"w": np.ascontiguousarray(expected.transpose(order))}, tmp_path / "in")
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "missing"))
    assert_has_layers(unstacked(tmp_path / "in", tmp_path, layout, max_memory="1MiB"), expected)


@pytest.mark.parametrize("output", ["out.safetensors", "out"])
@pytest.mark.parametrize("spec", [(), ("x",), (("x", "y"),), (None, "x"), (None, None, "x"), ("y", None, "x")])
def test_maxtexts_layout_streams_in_bands_if_it_exceeds_the_memory(spec, output, tmp_path, reads, monkeypatch):
    expected = layers(12, (70, 300))
    sharding = NamedSharding(Mesh(np.reshape(jax.devices()[:4], (2, 2)), ("x", "y")), PartitionSpec(*spec))
    stock.save_orbax({"w": jax.device_put(expected.transpose(2, 0, 1), sharding)}, tmp_path / "in")
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "missing"))
    rule = bridge.Rule("layers.{n}.w", "w", "o i -> i n o")
    to = "dcp" if output == "out" else "safetensors"
    bridge.convert(tmp_path / "in", tmp_path / output, to=to, rules=rule, max_memory="900KiB")
    assert sum(reads) <= 1.25 * expected.nbytes
    assert_has_layers(stock.load(tmp_path / output, to), expected)
    assert bridge.verify(tmp_path / output, tmp_path / "in", rules=rule).ok


@pytest.mark.parametrize("is_compressed", [False, True])
@pytest.mark.parametrize("axis", LAYOUTS)
def test_any_axis_of_a_stack_that_exceeds_the_memory_is_read_once(axis, is_compressed, tmp_path, reads, monkeypatch):
    (layout, order), expected = LAYOUTS[axis], layers(3, (70, 1001))
    state = {"w": np.ascontiguousarray(expected.transpose(order))}
    source = tmp_path / ("in" if is_compressed else "in.safetensors")
    (stock.save_orbax if is_compressed else save_file)(state, source)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "missing"))
    rule = bridge.Rule("layers.{n}.w", "w", layout)
    bridge.convert(source, tmp_path / "out", to="dcp", rules=rule, direction="to_torch", max_memory="400KiB")
    assert sum(reads) <= 1.25 * expected.nbytes and len(reads) < 150
    assert_has_layers(stock.load(tmp_path / "out", "dcp"), expected)


def test_bands_that_would_be_written_in_very_short_runs_give_way_to_a_temporary_file(tmp_path, monkeypatch):
    expected = layers()
    stock.save_orbax({"w": np.ascontiguousarray(expected.transpose(2, 0, 1))}, tmp_path / "in")
    assert_has_layers(unstacked(tmp_path / "in", tmp_path, "o i -> i n o", max_memory="512KiB"), expected)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "missing"))
    assert "TMPDIR" in refusal(
        unstacked, tmp_path / "in", tmp_path, "o i -> i n o", max_memory="512KiB", overwrite=True
    )


def test_or_for_a_last_axis_to_a_pass_for_each_share(tmp_path, reads):
    expected = layers(count=32)
    save_file({"w": np.ascontiguousarray(expected.transpose(2, 1, 0))}, tmp_path / "in.safetensors")
    result = unstacked(tmp_path / "in.safetensors", tmp_path, "o i -> i o n", max_memory=expected.nbytes)
    assert_has_layers(result, expected)
    assert sum(reads) <= 2.1 * expected.nbytes


def test_such_a_last_axis_is_not_read_layer_by_layer_if_it_is_compressed(tmp_path, reads):
    expected = layers(count=32)
    stock.save_orbax({"w": np.ascontiguousarray(expected.transpose(2, 1, 0))}, tmp_path / "in")
    assert_has_layers(unstacked(tmp_path / "in", tmp_path, "o i -> i o n", max_memory=expected.nbytes), expected)
    assert sum(reads) <= 3.1 * expected.nbytes  # the compressed chunk, and two passes over the temporary file


def test_experts_within_layers_with_a_cast_and_unequal_parts(tmp_path, monkeypatch):
    """The targets' order is not the source's, and their widths differ."""
    stack = torch.randn(5, 3, 6, 7)
    stock.save_orbax({"w": stack.numpy()}, tmp_path / "in")
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "missing"))
    rule = bridge.Rule("l.{n}.e.{x}.{p}", "w", "p i -> x n i p", {"p": {"a": 2, "b": 5}}, scale=2.0)
    with pytest.warns(UserWarning):
        bridge.convert(tmp_path / "in", tmp_path / "out.pt", rules=rule, dtype="bfloat16", max_memory="16KiB")
    expected = {
        f"l.{n}.e.{x}.{part}": (stack[x, n, :, columns].T / 2).bfloat16()
        for n, x, (part, columns) in itertools.product(range(3), range(5), (("a", slice(2)), ("b", slice(2, 7))))
    }
    stock.assert_same_tensors(torch.load(tmp_path / "out.pt"), expected)


def test_an_unequal_part_that_exceeds_the_memory_is_in_no_slab(tmp_path, monkeypatch):
    """The key and the value would share a slab, and one for the query would wait for room for ever."""
    monkeypatch.setattr(SlabReader, "holding", lambda self, slab: pytest.fail(f"{slab.block.nbytes} bytes are held"))
    qkv = stock.noise((768, 512)).numpy()
    save_file({"qkv": qkv}, tmp_path / "in.safetensors")
    rule = bridge.Rule("qkv", "{p}", "(p d) e -> e (p d)", {"d": 64, "p": {"query": 8, "key": 2, "value": 2}})
    bridge.convert(tmp_path / "in.safetensors", tmp_path / "out.npz", rules=rule, max_memory="1MiB")
    with np.load(tmp_path / "out.npz") as result:
        stock.assert_same_tensors(dict(result), {"query": qkv[:512].T, "key": qkv[512:640].T, "value": qkv[640:].T})


def test_damage_in_a_slab_is_found(tmp_path):
    bridge.convert({"w": layers()}, tmp_path / "in.safetensors")
    with open(tmp_path / "in.safetensors", "r+b") as file:
        file.seek(-5000, os.SEEK_END)
        file.write(b"damage")
    message = refusal(unstacked, tmp_path / "in.safetensors", tmp_path, "o i -> i o n")
    assert "in.safetensors is damaged" in message and "checksum" in message
    assert not (tmp_path / "out.safetensors").exists()


@pytest.mark.parametrize(("max_memory", "threads"), [("8MiB", 8), ("512MiB", 8), ("2GiB", 32), ("8GiB", 97)])
def test_more_memory_lets_more_cores_work_on_the_same_blocks(max_memory, threads, monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 96)
    budget = Budget.of(max_memory)
    monkeypatch.setattr(os, "cpu_count", lambda: 2)
    assert budget.threads == threads and budget.block_bytes == Budget.of(max_memory).block_bytes


@pytest.mark.parametrize("max_memory", ["1MiB", "4MiB"])
@pytest.mark.parametrize("sharded_axis", [None, 0, 1, 2])
@pytest.mark.parametrize("axis", LAYOUTS)
def test_layers_that_are_larger_than_a_block_need_no_temporary_file(
    axis, sharded_axis, max_memory, tmp_path, monkeypatch
):
    (layout, order), expected = LAYOUTS[axis], layers(4, (48, 800))
    spec = PartitionSpec(*("x" if number == sharded_axis else None for number in range(3)))
    sharding = NamedSharding(Mesh(np.array(jax.devices()[:2]), ("x",)), spec)
    stock.save_orbax({"w": jax.device_put(expected.transpose(order), sharding)}, tmp_path / "in")
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "missing"))
    assert_has_layers(unstacked(tmp_path / "in", tmp_path, layout, max_memory=max_memory), expected)
