"""What the planner's messages suggest is taken out of them and run, in Python and on the command line."""

import shlex
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from torch import nn
from typer.testing import CliRunner

import bridge
from bridge import Rule, Rules, Sections
from bridge.cli.commands import app
from tests.support import hugging_face, stock
from tests.support.remedies import flags, quiet, refusal, statements, values

EMBED = Rule("embed", "embed")
LAYERS = Rule("layers.{n}.w", "blocks/{n}/kernel", "o i -> i o")


@pytest.fixture
def state():
    torch.manual_seed(0)
    return {"embed": torch.randn(5)} | {f"layers.{n}.w": torch.randn(3, 2) for n in range(12)}


@pytest.fixture
def expected(state):
    blocks = {str(n): {"kernel": state[f"layers.{n}.w"].numpy().T.copy()} for n in range(12)}
    return {"embed": state["embed"].numpy(), "blocks": blocks}


def zeros(tree):
    return jax.tree.map(jnp.zeros_like, tree)


def abstract(tree):
    return jax.eval_shape(lambda: zeros(tree))


@pytest.mark.parametrize("taken", [[], [0], [3, 7]])
def test_a_suggested_rule_works_both_ways(taken, state, expected):
    rules = [EMBED, *(Rule(f"layers.{n}.w", f"blocks/{n}/kernel", "o i -> i o") for n in taken)]
    for verb, source, result in ((bridge.to_jax, state, expected), (bridge.to_torch, zeros(expected), state)):
        suggested = statements(refusal(verb, source, like=result, rules=rules), "Rule")
        assert taken or suggested == [LAYERS]
        stock.assert_same_tensors(bridge.to_jax(state, like=expected, rules=rules + suggested), expected)


def test_a_suggested_rule_has_the_layout_or_says_that_it_cannot_tell():
    state = {'conv"s.w': torch.randn(5, 4, 3, 2), "square.w": torch.randn(7, 7)}
    like = {"conv": {"k": jnp.zeros((3, 2, 4, 5))}, "square": {"k": jnp.zeros((7, 7))}}
    text = refusal(bridge.to_jax, state, like=like, rules=[EMBED])
    result = bridge.to_jax(state, like=like, rules=statements(text, "Rule"))
    assert stock.same_bits(result["conv"]["k"], state['conv"s.w'].permute(2, 3, 1, 0))
    assert text.count("check the layout") == 1


@pytest.mark.parametrize("name", ["layers.{}.w", "odd[{}].w", "layers_{}.0.w", "a\nb.{}.w"])
def test_a_folded_skip_works(name):
    state = {"embed": torch.ones(1)} | {name.format(n): torch.ones(1) for n in (0, 1, 2, 5)}
    skips = statements(refusal(bridge.to_jax, state, rules=[EMBED]), "Skip")
    assert list(bridge.to_jax(state, rules=[EMBED, *skips])) == ["embed"]
    assert len(skips) == 1 or "[" in name


def test_what_nothing_fills_is_kept_or_skipped_as_suggested(state, expected):
    source = {"embed": state["embed"]}
    keeps = statements(refusal(bridge.to_jax, source, like=expected, rules=[EMBED]), "Keep")
    stock.assert_same_tensors(bridge.to_jax(source, like=expected, rules=[EMBED, *keeps]), expected)
    skips = statements(refusal(bridge.to_jax, source, like=abstract(expected), rules=[EMBED]), "Skip")
    assert list(stock.tensors(bridge.to_jax(source, like=abstract(expected), rules=[EMBED, *skips]))) == ["embed"]
    assert len(keeps) == len(skips) == 1


@pytest.mark.parametrize("rules", [[EMBED, LAYERS], [EMBED, Rule("layers.{n}.w", "stack")], []])
def test_what_like_has_no_place_for_is_excluded_as_suggested(rules, state):
    options = {"like": {"embed": jnp.zeros(5)}, "rules": rules, "subtree": "run"}
    exclude = values(refusal(bridge.to_jax, {"run": state}, **options), "exclude")
    with quiet():
        assert stock.same_bits(bridge.to_jax({"run": state}, **options, exclude=exclude)["embed"], state["embed"])


@pytest.mark.parametrize("wrong", [np.zeros((9, 2), "f4"), np.zeros((2, 3), "i1")])
@pytest.mark.parametrize("with_rules", [True, False])
def test_exclude_gets_past_an_entry_that_does_not_fit_like(wrong, with_rules, state, expected):
    expected["blocks"]["4"]["kernel"], source = wrong, state
    if not with_rules:
        source = {f"blocks.{n}.kernel": state[f"layers.{n}.w"].T for n in range(12)} | {"embed": state["embed"]}
    options = {"like": jax.tree.map(np.zeros_like, expected), "rules": [EMBED, LAYERS] if with_rules else []}
    exclude = values(refusal(bridge.to_jax, source, **options), "exclude")
    with pytest.warns(UserWarning, match="keep the values that like has: blocks/4/kernel.$"):
        stock.assert_same_tensors(bridge.to_jax(source, **options, exclude=exclude), expected)
    options["like"] = abstract(expected)
    with pytest.warns(UserWarning, match="get no values.*blocks/4/kernel"):
        assert len(stock.tensors(bridge.to_jax(source, **options, exclude=exclude))) == 12


def test_a_file_that_was_written_past_an_exclusion_verifies_and_goes_back(state, expected, tmp_path):
    options = {"like": zeros(expected), "rules": [EMBED, LAYERS], "exclude": "layers.4"}
    with warnings.catch_warnings(action="ignore"):
        assert "blocks/4/kernel" in bridge.convert(state, tmp_path / "out", **options).notes[-1]
    assert not stock.load(tmp_path / "out", "orbax")["blocks"]["4"]["kernel"].any()
    assert bridge.verify(state, tmp_path / "out", **options).ok
    del state["layers.4.w"]
    stock.assert_identical(bridge.to_torch(tmp_path / "out"), state)


def test_exclude_gets_past_an_entry_that_cannot_be_read():
    source = {"embed": np.ones(2, "f4"), "words": np.array(["a"])}
    like = {"embed": torch.zeros(2), "words": torch.zeros(1)}
    exclude = values(refusal(bridge.to_torch, source, like=like), "exclude")
    with pytest.warns(UserWarning, match="keep the values that like has: words"):
        assert bridge.to_torch(source, like=like, exclude=exclude)["embed"].tolist() == [1, 1]
    with pytest.warns(UserWarning, match="get no values.*words"):  # here the fault is in like
        assert bridge.to_jax(like, like=source, exclude=exclude)["embed"].tolist() == [0, 0]


def test_exclude_excuses_only_what_it_matches(state, expected):
    del state["layers.5.w"]
    text = refusal(bridge.to_jax, state, like=expected, rules=[EMBED, LAYERS], exclude="layers.4")
    assert "1 problem" in text and "blocks/5/kernel" in text
    with pytest.warns(UserWarning) as caught:
        bridge.to_jax(state, like=expected, rules=[EMBED, LAYERS], exclude="blocks.5")
    assert ["blocks/5/kernel" in str(warning.message) for warning in caught] == [True]


def trained(kind):
    model = nn.ModuleDict({"body": nn.Linear(2, 2, bias=False), "head": nn.Linear(2, 3, bias=False)})
    optimizer = kind(model.parameters())
    model.head(model.body(torch.randn(2))).sum().backward()
    optimizer.step()
    return model, optimizer


def optax_like(classes):
    params = {"body": {"kernel": jnp.ones((2, 2))}, "head": {"kernel": jnp.ones((2, classes))}}
    return {"params": params, "opt_state": optax.adam(1e-3).init(params), "step": 0}


KERNELS = [Rule("{n}.weight", "{n}/kernel", "o i -> i o")]


def test_exclude_gets_past_a_parameter_with_its_slots():
    run = bridge.get_state(*trained(torch.optim.Adam))
    assert "head" in refusal(bridge.to_jax, run, like=optax_like(7), rules=KERNELS)
    with pytest.warns(UserWarning, match="keep the values"):
        result = bridge.to_jax(run, like=optax_like(7), rules=KERNELS, exclude="*.head.weight")
    moments = result["opt_state"][0].mu
    assert stock.same_bits(moments["body"]["kernel"], run["optim"]["state"]["body.weight"]["exp_avg"].T)
    assert not moments["head"]["kernel"].any() and result["params"]["head"]["kernel"].shape == (2, 7)


def test_exclude_gets_past_an_optimizer_that_cannot_cross():
    model, optimizer = trained(torch.optim.ASGD)
    run = {"app": {"model": model.state_dict(), "optim": optimizer.state_dict()}}
    rules = [*KERNELS, Sections(optimizer=("app/optim", "opt_state"), param_names=list(model.state_dict()))]
    assert "ASGD" in refusal(bridge.to_jax, run, like=optax_like(3), rules=rules)
    with pytest.warns(UserWarning, match="keep the values.*opt_state"):
        result = bridge.to_jax(run, like=optax_like(3), rules=rules, exclude="app.optim")
    assert stock.same_bits(result["params"]["body"]["kernel"], model.body.weight.detach().T)


def test_each_remedy_for_two_models_works():
    source = {"run": {"model": {"embed": torch.ones(1)}, "module": {"other": torch.zeros(1)}}}
    options = {"subtree": "run"}
    text = refusal(bridge.to_jax, source, rules=[EMBED], **options)
    assert (
        bridge.to_jax(
            source,
            rules=[
                EMBED,
            ],
            subtree=values(text, "subtree")[0],
        )["embed"]
        == 1
    )
    assert list(bridge.to_jax(source, rules=[EMBED], exclude=values(text, "exclude"), **options)) == ["model"]


def test_a_branch_that_is_also_a_prefix_is_included_as_suggested():
    source = {"a": {"b": {"c": torch.ones(1)}, "b.d": torch.ones(1), "e": torch.ones(1)}}
    include = values(refusal(bridge.to_torch, source, subtree="a/b"), "include")
    assert list(bridge.to_torch(source, include=include)["a"]) == ["b", "b.d"]


def test_a_stack_of_mixed_dtypes_is_copied_first_as_suggested():
    source, rules = {"l.0": torch.ones(1).half(), "l.1": torch.zeros(1)}, [Rule("l.{n}", "l")]
    (dtype,) = values(refusal(bridge.to_jax, source, rules=rules), "dtype")
    assert bridge.to_jax(bridge.to_torch(source, dtype=dtype), rules=rules)["l"].tolist() == [[1], [0]]


def test_a_glob_that_matches_nothing_is_named(state):
    assert "include='embd' matches nothing" in refusal(bridge.plan, state, include="embd")
    assert "include='embd' matches nothing" in refusal(bridge.plan, state, include=["layers", "embd"])
    outside = bridge.plan({"model": state, "step": 1}, subtree="model", include=["embed", "step"])
    assert "include='step' matches nothing" in outside.notes[0]
    assert "exclude='embd' matches nothing" in bridge.plan(state, like=state, exclude="embd").notes[0]


@pytest.fixture
def convert(state, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.save(state, "in.pt")

    def run(like, rules, pasted=""):
        if not (tmp_path / "like").exists():
            stock.save_orbax(like, tmp_path / "like")
        (tmp_path / "rules.toml").write_text(Rules(rules).to_toml())
        arguments = shlex.split(f"convert in.pt out --like like --rules rules.toml {pasted}")
        return CliRunner().invoke(app, arguments, catch_exceptions=False)

    return run


def test_a_rule_from_the_command_line_works_in_a_file(convert, expected, tmp_path):
    suggested = statements(convert(zeros(expected), [EMBED]).stderr, "Rule")
    assert convert(zeros(expected), [EMBED, *suggested]).exit_code == 0
    stock.assert_same_tensors(stock.load(tmp_path / "out", "orbax"), expected)


def test_flags_work_as_they_are_pasted(convert, state, tmp_path):
    like, rules = {"embed": jnp.zeros(5, "bfloat16")}, [EMBED, LAYERS]
    exclude = flags(convert(like, rules).stderr, "exclude")
    assert exclude == "--exclude 'layers.{0..11}.w'"
    dtype = flags(convert(like, rules, exclude).stderr, "dtype")
    assert convert(like, rules, f"{exclude} {dtype}").exit_code == 0
    stock.assert_same_tensors(stock.load(tmp_path / "out", "orbax"), {"embed": state["embed"].bfloat16()})


@pytest.mark.parametrize("rules", [[], [Rule("a", "b")], [Rule("layers.{n}.e.{x}.w", "layers/{n}/x/{x}/w")]])
def test_faults_in_every_layer_take_a_line_each(rules):
    state = {f"layers.{n}.e.{x}.w": np.ones(2, "f4") for n in range(12) for x in range(12)}
    like = {"layers": [{"e": [{"k": jnp.ones(2)} for _ in range(12)]} for _ in range(12)]}
    headline, *lines = refusal(bridge.plan, state, like=like, rules=rules).split("\n")
    assert headline.startswith("288 problems") and len(lines) == 2


def test_a_skip_of_one_layer_of_a_stack_is_named_as_having_no_effect():
    stack, rule = {"w": jnp.ones((3, 2))}, Rule("layers.{n}.w", "w")
    (note,) = bridge.plan(stack, to="dcp", rules=[rule, bridge.Skip(torch="layers.1.*")]).notes
    assert "does not leave out layers.1.w" in note
    assert not bridge.plan(stack, to="dcp", rules=[rule, bridge.Skip(torch="*.inv_freq")]).notes


def test_a_skip_that_covers_the_rest_of_like_is_not():
    like = {"layers.0.w": torch.zeros(2), "layers.0.mask": torch.zeros(2)}
    rules = [Rule("layers.{n}.w", "w"), bridge.Skip(torch="layers.*")]
    notes = bridge.plan({"w": jnp.ones((1, 2))}, like=like, rules=rules).notes
    assert not [note for note in notes if "does not leave out" in note]


def test_the_moments_of_an_excluded_layer_are_named_and_not_the_first_layer():
    model = nn.ModuleList([nn.Linear(2, 2, bias=False) for _ in range(3)])
    optimizer = torch.optim.AdamW(model.parameters())
    sum(layer.weight.sum() for layer in model).backward()
    optimizer.step()
    run, rule = bridge.get_state(model, optimizer), Rule("{n}.weight", "w")
    with pytest.raises(bridge.BridgeError, match="2.weight: the optimizer has its state") as caught:
        bridge.plan(run, rules=rule, exclude="model.2.*")
    assert "is missing" not in str(caught.value)
    assert bridge.to_jax(run, rules=rule, exclude="*.2.weight")["model"]["w"].shape == (2, 2, 2)


def test_the_layer_whose_state_is_excluded_or_differs_is_named():
    def run(steps):
        state = {f"{n}.w": {"step": torch.tensor(step), "exp_avg": torch.ones(2)} for n, step in enumerate(steps)}
        optimizer = {"state": state, "param_groups": [{"params": list(state)}]}
        return {"model": {name: torch.ones(2) for name in state}, "optim": optimizer}

    rule = Rule("{n}.w", "w")
    _, *lines = refusal(bridge.plan, run([1.0] * 5), rules=rule, exclude="optim.state.4.*").split("\n")
    assert len(lines) == 2 and all("4.w has none" in line and "select them alike" in line for line in lines)
    assert "0.w has 1.0 and 4.w has 2.0" in refusal(bridge.plan, run([1.0] * 4 + [2.0]), rules=rule)


def test_a_glob_for_one_layer_of_a_stack_is_told_how_to_get_it(tmp_path):
    stack, rule = {"w": jnp.arange(3.0)}, Rule("layers.{n}.w", "w")
    assert "copy the result to the same format" in refusal(bridge.plan, stack, rules=rule, include="layers.1.*")
    like = {f"layers.{n}.w": torch.zeros(()) for n in range(3)}
    (note,) = bridge.plan(stack, like=like, rules=rule, exclude="layers.1.*").notes
    assert "does not leave out layers.1.w" in note and "copy the result to the same format" in note

    bridge.convert(stack, tmp_path / "all.pt", rules=rule)
    with pytest.warns(UserWarning, match="way back"):
        bridge.convert(tmp_path / "all.pt", tmp_path / "one.pt", include="layers.1.*")
    assert torch.load(tmp_path / "one.pt") == {"layers.1.w": 1}


def test_whole_is_suggested_only_where_it_gives_the_optimizer_a_place():
    folder = hugging_face.run("trainer-ddp")
    whole = bridge.open(folder, whole=True)
    assert "--whole" in refusal(bridge.plan, dict(whole), like=folder)
    assert "--whole" not in refusal(bridge.plan, folder, like=folder, include="*.norm.*")
    (config,) = values(refusal(bridge.plan, whole, like=whole, subtree="model", to="safetensors"), "like")
    assert config == str(folder / "config.json")
