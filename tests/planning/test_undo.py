"""The way back in bridge.json is never applied or lost without a word, and a copy keeps it where it holds."""

import jax
import jax.numpy as jnp
import optax
import pytest
import torch
from torch import nn

import bridge
from bridge import Rule, Tie
from tests.support import stock
from tests.support.remedies import quiet, refusal, values

pytestmark = pytest.mark.filterwarnings("ignore:The way back")

RULES = [
    Rule("square", "square/kernel", "o i -> i o"),
    Rule("l.{n}.w", "stack", "o i -> n i o"),
    Rule("qk", "{p}/kernel", "(p d) e -> e d", {"p": ["q", "k"]}),
    Tie("head", to="square"),
]


@pytest.fixture
def state(tmp_path):
    torch.manual_seed(0)
    state = {
        "square": torch.randn(3, 3),
        "l.0.w": torch.randn(2, 2),
        "l.1.w": torch.randn(2, 2),
        "qk": torch.randn(6, 3),
    }
    state["head"] = state["square"]
    bridge.convert(state, tmp_path / "full", rules=RULES)
    return state


def way_back_notes(result):
    return [note for note in result.notes if "way back" in note]


def test_the_plan_says_that_it_is_applied_and_how_to_do_without(state, tmp_path):
    with quiet():
        (note,) = bridge.convert(tmp_path / "full", tmp_path / "back.pt").notes
        stock.assert_identical(bridge.to_torch(tmp_path / "full"), state)
        stored = bridge.to_torch(tmp_path / "full", direction=values(note, "direction")[0])
    assert "is applied" in note and stock.same_bits(stored["square"]["kernel"], state["square"].T)


def test_the_plan_says_that_other_rules_replace_it(state, tmp_path):
    assert "is not used" in bridge.plan(tmp_path / "full", rules=[Rule("{p*}", "{p*}")]).notes[0]


@pytest.mark.parametrize(
    ("options", "names"),
    [
        ({"exclude": "stack"}, ["square", "qk", "head"]),
        ({"include": "square"}, ["square", "head"]),
        ({"exclude": "square", "dtype": "bfloat16"}, ["l.0.w", "l.1.w", "qk"]),
        ({"dtype": "float64"}, ["square", "l.0.w", "l.1.w", "qk", "head"]),
    ],
)
def test_a_copy_keeps_it(options, names, state, tmp_path):
    assert not bridge.convert(tmp_path / "full", tmp_path / "slim", to="orbax", **options).notes
    dtype = getattr(torch, options.get("dtype", "float32"))
    stock.assert_same_tensors(bridge.to_torch(tmp_path / "slim"), {name: state[name].to(dtype) for name in names})
    assert bridge.verify(tmp_path / "full", tmp_path / "slim", **options).ok


@pytest.mark.parametrize("options", [{"exclude": "q"}, {"subtree": "square"}, {"rules": [bridge.Skip(jax="stack")]}])
def test_a_copy_that_loses_it_says_so(options, state, tmp_path):
    (note,) = way_back_notes(bridge.convert(tmp_path / "full", tmp_path / "slim", to="orbax", **options))
    assert "is not kept" in note and note in bridge.plan(tmp_path / "full", to="orbax", **options).notes
    assert not way_back_notes(bridge.plan(tmp_path / "slim"))
    with quiet():  # arrays in memory have no bridge.json to keep it in
        bridge.to_jax(tmp_path / "full", **options)


@pytest.fixture
def run(tmp_path):
    model = nn.Linear(3, 3, bias=False)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.randn(3)).sum().backward()
    optimizer.step()
    run = bridge.get_state(model, optimizer)
    params = {"kernel": jnp.ones((3, 3))}
    like = {"params": params, "opt_state": optax.adam(1e-3).init(params)}
    bridge.convert(run, tmp_path / "full", like=like, rules=[Rule("weight", "kernel", "o i -> i o")])
    return run


def test_no_half_of_an_optimizer_comes_back(run, tmp_path):
    bridge.convert(tmp_path / "full", tmp_path / "slim", to="orbax", exclude="opt_state")
    with quiet():
        stock.assert_identical(bridge.to_torch(tmp_path / "slim"), {"model": run["model"]})
        for name in ("opt_state", "optim"):
            stock.assert_identical(bridge.to_torch(tmp_path / "full", exclude=name), {"model": run["model"]})


def test_exclude_takes_the_names_on_either_side(state, tmp_path):
    with quiet():
        assert list(bridge.to_torch(tmp_path / "full", exclude=["stack", "qk"])) == ["square", "head"]
        assert "l.1.w" in bridge.to_torch(tmp_path / "full", exclude="l.0")


@pytest.mark.parametrize("leaving", [{"exclude": "scaled"}, {"exclude": "there"}, {"include": "plain"}])
def test_a_fault_on_the_way_back_can_be_left_out_or_rounded(leaving, tmp_path):
    torch.manual_seed(0)
    state = {"scaled": torch.randn(99).bfloat16(), "plain": torch.randn(2)}
    like = {"there": jax.ShapeDtypeStruct((99,), "float32"), "same": jax.ShapeDtypeStruct((2,), "float32")}
    rules = [Rule("scaled", "there", scale=0.3, offset=1), Rule("plain", "same")]
    bridge.convert(state, tmp_path / "out", like=like, rules=rules)
    (dtype,) = values(refusal(bridge.to_torch, tmp_path / "out"), "dtype")
    with quiet():
        stock.assert_identical(bridge.to_torch(tmp_path / "out", **leaving), {"plain": state["plain"]})
    with pytest.warns(UserWarning, match="A scale"):
        assert torch.allclose(bridge.to_torch(tmp_path / "out", dtype=dtype)["scaled"], state["scaled"], atol=1e-3)
