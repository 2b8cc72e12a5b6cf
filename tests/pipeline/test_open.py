"""`bridge.open`: a checkpoint as a mapping of lazy tensors, and as a source or a template."""

import subprocess
import sys
from pathlib import PurePosixPath

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from hypothesis import given
from hypothesis.extra.numpy import basic_indices

import bridge
from bridge.storage.strided import StridedTensor
from tests.support import stock
from tests.support.messages import refusal, with_warnings

WEIGHTS = {
    "square": stock.noise((5, 5)),
    "cube": torch.arange(84).reshape(7, 3, 4).bfloat16(),
    "scalar": torch.tensor(2.0),
}
MOMENTS = {"state": {"square": {"exp_avg": stock.noise((5, 5), seed=1)}}, "param_groups": [{"params": ["square"]}]}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("open")
    for format in ("torch", "safetensors", "dcp", "orbax"):
        stock.save(WEIGHTS, folder / format, format)
    stock.save(MOMENTS, folder / "moments", "torch")
    return folder


@pytest.mark.parametrize("format", ["torch", "safetensors", "dcp", "orbax"])
def test_it_has_the_shapes_the_dtypes_and_the_bits(format, saved):
    opened = bridge.open(saved / format)
    assert sorted(opened) == sorted(WEIGHTS)
    for name, tensor in WEIGHTS.items():
        expected = stock.numpy(tensor)
        assert (opened[name].shape, opened[name].dtype) == (expected.shape, expected.dtype)
        assert stock.same_bits(opened[name][...], expected)
        assert stock.same_bits(np.asarray(opened[name]), expected)


@given(index=basic_indices((7, 3, 4), allow_newaxis=True))
def test_indexing_is_numpys(saved, index):
    part = bridge.open(saved / "torch")["cube"][index]
    expected = stock.numpy(WEIGHTS["cube"])[index]
    assert type(part) is type(expected)
    assert stock.same_bits(np.asarray(part), np.asarray(expected))


def test_only_the_indexed_part_is_read(saved, monkeypatch):
    boxes = []
    read = StridedTensor.read
    monkeypatch.setattr(StridedTensor, "read", lambda self, box, out: boxes.append(box) or read(self, box, out))
    opened = bridge.open(saved / "safetensors")
    assert boxes == []
    opened["cube"][2:4, 1]
    assert [box.shape for box in boxes] == [(2, 1, 4)]


@pytest.mark.parametrize("index, error", [(5, IndexError), ((0, 0, 0), IndexError), ([0, 1], TypeError)])
def test_other_indices_are_refused(index, error, saved):
    with pytest.raises(error):
        bridge.open(saved / "torch")["square"][index]


def test_it_is_read_only_at_every_level(saved):
    opened = bridge.open(saved / "moments")
    for mapping in (opened, opened["state"], opened["param_groups"][0]):
        with pytest.raises(TypeError):
            mapping["new"] = 1


def test_ties_are_one_object_and_plain_values_are_themselves(tmp_path):
    tensor = torch.ones(2)
    torch.save({"a": tensor, "b": tensor, "path": PurePosixPath("/x"), "betas": (0.9, 0.99)}, tmp_path / "in.pt")
    opened = bridge.open(tmp_path / "in.pt")
    assert opened["a"] is opened["b"]
    assert (opened["path"], opened["betas"]) == (PurePosixPath("/x"), (0.9, 0.99))
    bridge.convert({"inner": opened}, tmp_path / "out.pt")
    loaded = torch.load(tmp_path / "out.pt", weights_only=False)["inner"]
    assert loaded["a"].data_ptr() == loaded["b"].data_ptr() and loaded["path"] == PurePosixPath("/x")


def test_several_make_one_source(saved, tmp_path):
    source = {"model": bridge.open(saved / "safetensors"), "optim": bridge.open(saved / "moments"), "step": 3}
    report = bridge.convert(source, tmp_path / "out", rules=[bridge.Rule("{name}", "w/{name}")], subtree="model")
    assert report.format == "orbax"
    stock.assert_same_tensors(stock.load(tmp_path / "out", "orbax"), {"w": WEIGHTS})
    bridge.convert(source, tmp_path / "all", to="dcp")
    stock.assert_same_tensors(stock.load(tmp_path / "all", "dcp"), {"model": WEIGHTS, "optim": MOMENTS})
    assert bridge.verify(source, tmp_path / "all").ok
    assert not bridge.verify({**source, "step": 4}, tmp_path / "all").ok


def test_it_serves_as_like(saved):
    wide = {name: tensor.float() for name, tensor in WEIGHTS.items()}
    opened = bridge.open(saved / "torch")
    stock.assert_same_tensors(bridge.to_torch(wide, like=opened), WEIGHTS)
    stock.assert_same_tensors(bridge.to_jax({"model": wide}, like={"model": opened}), {"model": WEIGHTS})


def test_a_source_inside_a_dict_is_not_overwritten(saved):
    source = {"cube": bridge.open(saved / "dcp")["cube"]}
    assert "is the source" in refusal(bridge.convert, source, saved / "dcp", to="dcp", overwrite=True)


def test_what_is_left_is_warned_of_when_opening_and_in_the_report(tmp_path):
    (tmp_path / "in").mkdir()
    stock.save(WEIGHTS, tmp_path / "in" / "model.safetensors", "safetensors")
    stock.save(WEIGHTS, tmp_path / "in" / "ema.pt", "torch")
    opened, warned = with_warnings(bridge.open, tmp_path / "in")
    assert "ema.pt" in warned
    assert "ema.pt" in " ".join(bridge.plan({"model": opened}).notes)


def test_whole_puts_bare_weights_under_model(saved):
    assert sorted(bridge.open(saved / "safetensors", whole=True)["model"]) == sorted(WEIGHTS)
    assert sorted(bridge.open(saved / "moments", whole=True)) == sorted(MOMENTS)


def test_it_takes_only_a_path():
    assert "path" in refusal(bridge.open, WEIGHTS)


def test_it_imports_neither_framework(saved):
    code = "import bridge, sys; bridge.open(sys.argv[1])['cube'][0]; print({'torch', 'jax'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", code, saved / "dcp"], text=True).strip() == "set()"


def test_a_tensor_has_a_length_and_one_element_is_a_number(saved):
    opened = bridge.open(saved / "torch")
    assert (len(opened["cube"]), int(opened["scalar"]), float(opened["scalar"])) == (7, 2, 2.0)
    assert "one element" in refusal(bool, opened["cube"])


def test_it_outlasts_a_change_of_the_working_directory(saved, tmp_path, monkeypatch):
    monkeypatch.chdir(saved)
    opened = bridge.open("dcp")
    monkeypatch.chdir(tmp_path)
    stock.assert_same_tensors(bridge.to_torch(opened), WEIGHTS)
    assert "is the source" in refusal(bridge.convert, opened, saved / "dcp", overwrite=True)


@pytest.mark.parametrize("change", [list.clear, list.reverse, lambda rates: rates.append(0.3)])
def test_a_change_to_one_of_its_lists_is_not_lost_in_silence(change, tmp_path):
    torch.save({"weight": torch.ones(2), "rates": [0.1, 0.2], "none": [], "empty": {}, "pair": ()}, tmp_path / "a.pt")
    opened = bridge.open(tmp_path / "a.pt")
    assert bridge.to_torch(opened)["rates"] == [0.1, 0.2]
    change(opened["rates"])
    assert "read-only" in refusal(bridge.to_torch, opened)
    assert bridge.to_torch({**opened})["rates"] == opened["rates"]


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_dcp_that_was_not_flattened_may_have_an_int_key(tmp_path):
    planner = dcp.DefaultSavePlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
    dcp.save({"a": torch.ones(2), 3: torch.arange(2)}, checkpoint_id=tmp_path, planner=planner, no_dist=True)
    assert bridge.open(tmp_path)[3][...].tolist() == [0, 1]
