"""Fallback rules, globs in either spelling, and modules and other objects among a state's entries."""

import types

import jax.numpy as jnp
import pytest
import torch
from torch import nn

import bridge
from bridge import Keep, Rule, Rules, Skip
from tests.support import stock
from tests.support.remedies import quiet

REST = Rule("{p*}.weight", "{p*}/kernel", "o i -> i o", fallback=True)


def test_a_fallback_takes_only_what_no_other_rule_does_both_ways(tmp_path):
    state = {"embed.weight": stock.noise((3, 3)), "a.fc.weight": stock.noise((3, 3), seed=1)}
    (tmp_path / "rules.toml").write_text(Rules([REST, Rule("embed.weight", "embed/kernel")]).to_toml())
    params = bridge.to_jax(state, rules=tmp_path / "rules.toml")
    stock.assert_same_tensors(
        params, {"embed": {"kernel": state["embed.weight"]}, "a": {"fc": {"kernel": state["a.fc.weight"].T}}}
    )
    bridge.convert(state, tmp_path / "out", rules=tmp_path / "rules.toml")
    stock.assert_same_tensors(bridge.to_torch(tmp_path / "out"), state)
    stock.assert_same_tensors(bridge.to_torch(params, rules=tmp_path / "rules.toml"), state)


def test_a_fallback_must_have_a_way_back_and_no_rival():
    state = {"fc.weight": torch.ones(3, 3)}
    with pytest.raises(bridge.BridgeError, match='a fallback would make it of fc.weight, but the rule for "fc/kernel"'):
        bridge.to_jax(state, rules=[REST, Rule("other", "fc/kernel")])
    with pytest.raises(bridge.BridgeError, match="two rules match"):
        bridge.to_jax(state, rules=[REST, Rule("fc.{leaf}", "{leaf}", fallback=True)])
    with pytest.warns(UserWarning, match="Nothing matches the rule for cf.weight"):
        bridge.to_jax(state, rules=[REST, Rule("cf.weight", "fc/embedding")])


@pytest.mark.parametrize("glob", ["a.*.gain", "a/*/gain", "*.gain", "*/gain", "a.{0..1}.gain"])
def test_one_glob_serves_skip_keep_and_exclude(glob):
    params = {"a": [{"gain": jnp.full(2, 3.0), "w": jnp.ones(2)} for _ in range(2)]}
    state = {f"a.{n}.{name}": torch.ones(2) for n in range(2) for name in ("gain", "w")}
    weights, rule = {name: state[name] for name in ("a.0.w", "a.1.w")}, Rule("a.{n}.w", "a/{n}/w")
    with quiet():
        assert bridge.to_torch(params, rules=[rule, Skip(jax=glob)]).keys() == weights.keys()
        assert bridge.to_torch(params, rules=rule, exclude=glob).keys() == weights.keys()
        assert bridge.plan(state, rules=[rule, Skip(torch=glob)]).tensors == 2
        assert bridge.plan(state, rules=rule, exclude=glob).tensors == 2
        assert bridge.to_jax(weights, like=params, rules=[rule, Keep(jax=glob)])["a"][1]["gain"].tolist() == [3, 3]


def test_a_module_is_a_source_and_a_template_under_its_clean_names(tmp_path):
    model, other = (nn.Sequential(nn.Linear(3, 3, bias=False)) for _ in range(2))
    params = bridge.to_jax(torch.compile(model), rules=REST)
    assert stock.same_bits(params["0"]["kernel"], model[0].weight.T)
    stock.assert_same_tensors(bridge.to_torch(params, like=other, rules=REST), model.state_dict())
    stock.assert_same_tensors(bridge.Transfer(model, like=params, rules=REST)(model), params)
    assert not stock.same_bits(other[0].weight, model[0].weight)

    bridge.convert({"model": model, "step": 1}, tmp_path / "run.pt")
    stock.assert_same_tensors(torch.load(tmp_path / "run.pt")["model"], model.state_dict())
    assert bridge.verify({"model": model, "step": 1}, tmp_path / "run.pt")


class Holder:
    def __init__(self, **attributes):
        vars(self).update(attributes)


def test_an_object_that_hides_arrays_is_refused_and_any_other_passes():
    weight = torch.ones(2)
    hiding = [
        Holder(inner=Holder(params={"w": [weight]})),
        types.SimpleNamespace(w=jnp.ones(2)),
        torch.optim.SGD([weight]),
    ]
    for hidden in hiding:
        with pytest.raises(bridge.BridgeError, match=r"extra: it is a \w+, whose arrays cannot be seen.*exclude"):
            bridge.to_jax({"w": weight, "extra": hidden})
        assert list(bridge.to_jax({"w": weight, "extra": hidden}, exclude="extra")) == ["w"]
    with pytest.raises(bridge.BridgeError, match="arrays cannot be seen"):
        bridge.to_jax({"w": weight}, like=hiding[0])
    with pytest.raises(bridge.BridgeError, match="arrays cannot be seen"):
        bridge.to_torch({"w": jnp.ones(2)}, like={"w": weight, "extra": hiding[0]}, rules=Rule("w", "w"))

    config = Holder(width=3, activation=torch.relu, dtype=torch.float32)
    assert bridge.to_jax({"w": weight, "config": config})["config"] is config


def test_the_first_statement_that_covers_a_name_decides_with_or_without_wildcards():
    state = {key: torch.ones(1) for key in ("a.x", "a.y", "ab", "b.c.x")}
    globs = ["a/x", "*.x", "a", "b.c"]
    plan = bridge.plan(state, rules=[bridge.Skip(torch=glob, reason=glob) for glob in globs])
    assert {entry.source: entry.note for entry in plan.entries} == {"a.x": "a/x", "a.y": "a", "ab": "", "b.c.x": "*.x"}
