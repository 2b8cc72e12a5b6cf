"""Rules between two torch files rename keys, and nest them only if they are asked to."""

import pytest
import torch
from torch import nn

import bridge
from bridge import Rule
from tests.support import stock

STATE = {"net.fc.weight": stock.noise((2, 2)), "net.fc.bias": stock.noise((2,))}
STRIP = [Rule("net.{p*}", "{p*}")]


def converted(folder, state, **options):
    torch.save(state, folder / "a.pt")
    bridge.convert(folder / "a.pt", folder / "b.pt", **options)
    assert bridge.verify(folder / "a.pt", folder / "b.pt").ok
    return torch.load(folder / "b.pt")


def test_a_renamed_state_loads_into_a_module_and_goes_back(tmp_path):
    model = nn.ModuleDict({"fc": nn.Linear(2, 2)})
    model.load_state_dict(converted(tmp_path, {"model": STATE, "epoch": 1}, rules=STRIP)["model"])
    assert stock.same_bits(model.fc.weight.detach(), STATE["net.fc.weight"])
    stock.assert_identical(bridge.to_torch(tmp_path / "b.pt", direction="to_torch"), {"model": STATE, "epoch": 1})


def test_a_prefix_is_added_to_flat_keys():
    assert list(bridge.to_torch(STATE, rules=[Rule("{p*}", "module.{p*}")])) == [f"module.{key}" for key in STATE]


@pytest.mark.parametrize(
    ("state", "options"),
    [
        (STATE, {"rules": [Rule("net.{layer}.{p}", "{layer}/{p}")]}),
        (STATE, {"rules": STRIP, "direction": "to_jax"}),
        ({"net": {"fc": {"weight": torch.ones(2, 2), "bias": torch.ones(2)}}}, {"rules": STRIP}),
    ],
)
def test_slashes_a_direction_or_a_nested_source_nest(state, options, tmp_path):
    assert converted(tmp_path, state, **options)["fc"].keys() == {"weight", "bias"}


def test_groups_that_keep_the_old_names_are_named():
    model = nn.ModuleDict({"net": nn.ModuleDict({"fc": nn.Linear(2, 2)})})
    run = bridge.get_state(model, torch.optim.Adam(model.parameters()))
    assert "param_groups still list the old names" in bridge.plan(run, to="torch", rules=STRIP).notes[0]
    assert bridge.plan(run, to="torch", dtype="bfloat16").notes == ()
    assert bridge.plan(run, to="torch", rules=[Rule("{p*}", "{p*}")]).notes == ()
