"""Slices, padding, sizes in scales and globs, alternatives, and rules between two of torch's layouts."""

import jax
import numpy as np
import optax
import pytest
import torch

import bridge
from bridge import Rule, Sections, Skip
from tests.support import stock
from tests.support.messages import refusal, with_warnings
from tests.support.presets import quietly


def layers(count, name="w"):
    return {f"layers.{n}.{name}": stock.noise((3, 5), seed=n) for n in range(count)}


def stack(state, numbers):
    return torch.stack([state[f"layers.{n}.w"] for n in numbers])


@pytest.mark.parametrize(("text", "numbers"), [("1::2", [1, 3, 5]), ("2:5", [2, 3, 4]), (" 1 : 6 : 4 ", [1, 5])])
def test_a_slice_takes_the_layers_that_pythons_does(text, numbers):
    state = layers(7)
    rest = Rule("layers.{n}.w", "rest_{n}", fallback=True)
    stacked = [Rule("layers.{n}.w", "some", slices={"n": text}), rest]
    separate = [Rule("layers.{n}.w", "some_{n}", slices={"n": text}), rest]
    assert stock.same_bits(bridge.to_jax(state, rules=stacked)["some"], stack(state, numbers))
    result = bridge.to_jax(state, rules=separate)
    assert all(stock.same_bits(result[f"some_{i}"], state[f"layers.{n}.w"]) for i, n in enumerate(numbers))
    for rules in (stacked, separate):
        stock.assert_same_tensors(bridge.to_torch(bridge.to_jax(state, rules=rules), rules=rules), state)


def test_a_bound_is_read_from_a_config_or_counted_or_asked_for(tmp_path):
    state = layers(5) | layers(2, "dense")
    rules = [
        Rule("layers.{n}.w", "first", slices={"n": ":k"}),
        Rule("layers.{n}.w", "rest", slices={"n": "k:"}),
        Rule("layers.{n}.dense", "dense"),
    ]
    assert "k, which cannot be read" in refusal(bridge.to_jax, state, rules=rules)
    bridge.convert(state, tmp_path / "model", to="safetensors")
    (tmp_path / "model/config.json").write_text('{"k": 3}')
    bridge.convert(tmp_path / "model", tmp_path / "out", rules=rules)
    assert stock.same_bits(stock.load(tmp_path / "out", "orbax")["rest"], stack(state, [3, 4]))
    stock.assert_same_tensors(bridge.to_torch(tmp_path / "out"), state)

    counted = [*rules[:2], Rule("layers.{n}.dense", "dense", sizes={"n": "k"})]
    result = bridge.to_jax(state, rules=counted)
    assert stock.same_bits(result["rest"], stack(state, [2, 3, 4]))
    stock.assert_same_tensors(bridge.to_torch(result, rules=counted), state)


def test_a_gap_in_a_slice_is_named_by_torchs_number():
    state = {key: value for key, value in layers(6).items() if key != "layers.3.w"}
    rules = [Rule("layers.{n}.w", f"w{start}", slices={"n": f"{start}::2"}) for start in (0, 1)]
    assert "layers.3.w is missing" in refusal(bridge.to_jax, state, rules=rules)


def test_slices_that_overlap_are_one_fault_that_shows_both():
    rules = [Rule("layers.{n}.w", "low", slices={"n": ":4"}), Rule("layers.{n}.w", "high", slices={"n": "2:"})]
    stacks = {"low": jax.numpy.ones((4, 2)), "high": jax.numpy.ones((4, 2))}
    for source in (layers(6), stacks):
        _, line = refusal(bridge.plan, source, rules=rules).split("\n")
        assert "layers.{2..3}.w" in line and "slices overlap" in line
        assert '"low", slices={"n": ":4"}' in line and '"high", slices={"n": "2:"}' in line


PADDED = Rule("head", "kernel", "v e -> e v", pad={"v": (5, 8)})


def test_padding_is_zeros_in_weights_and_moments_and_comes_off_again():
    head = torch.nn.Parameter(stock.noise((5, 3)))
    model = torch.nn.ParameterDict({"head": head})
    optimizer = torch.optim.Adam(model.parameters())
    head.grad = stock.noise((5, 3), seed=1)
    optimizer.step()
    source, parameters = bridge.get_state(model, optimizer), {"kernel": np.zeros((3, 7), np.float32)}
    like = {"params": parameters, "opt_state": optax.adam(1e-3).init(parameters)}

    state, warnings = with_warnings(bridge.to_jax, source, rules=PADDED, like=like)
    assert "head is padded with zeros from 5 to 7" in warnings
    assert (state["params"]["kernel"] == np.pad(head.detach().numpy().T, [(0, 0), (0, 2)])).all()
    assert (state["opt_state"][0].mu["kernel"] == np.pad(optimizer.state[head]["exp_avg"].T, [(0, 0), (0, 2)])).all()
    back, warnings = with_warnings(bridge.to_torch, state, rules=PADDED, like=source)
    assert "cut from 7 to 5. What is cut is not kept" in warnings
    stock.assert_same_tensors(back, source)


def test_without_like_only_the_usual_length_is_padded(tmp_path):
    quietly(bridge.convert, {"head": torch.ones(5, 3)}, tmp_path / "out", rules=PADDED)
    assert stock.load(tmp_path / "out", "orbax")["kernel"].sum(0).tolist() == [3] * 5 + [0] * 3
    assert quietly(bridge.to_torch, tmp_path / "out")["head"].shape == (5, 3)
    within_jax = quietly(bridge.to_jax, {"head": jax.numpy.ones((5, 3))}, rules=PADDED, direction="to_jax")
    assert within_jax["kernel"].sum(0).tolist() == [3] * 5 + [0] * 3
    assert bridge.to_jax({"head": torch.ones(6, 3)}, rules=PADDED)["kernel"].shape == (3, 6)


def test_torchs_own_rows_are_not_cut_to_fit_like():
    like = {"kernel": np.zeros((3, 4), np.float32)}
    assert "which is no padding" in refusal(bridge.to_jax, {"head": torch.ones(5, 3)}, rules=PADDED, like=like)


def test_a_scale_may_be_the_root_of_a_size_that_is_no_axis():
    rule = Rule("q", "q", sizes={"s": "scalar"}, scale="1/sqrt(s)")
    assert "scalar cannot be read" in refusal(bridge.to_jax, {"q": torch.ones(2)}, rules=rule)
    rule = Rule("q", "q", sizes={"s": 16}, scale="1/sqrt(s)")
    assert quietly(bridge.to_jax, {"q": torch.ones(2)}, rules=rule)["q"].tolist() == [0.25, 0.25]


def test_each_choice_is_made_by_itself_and_the_first_is_the_default():
    rules = [
        Rule("a", "x", when={"first": "a"}),
        Rule("b", "x", when={"first": "b"}),
        Rule("c", "y", when={"second": "c"}),
        Rule("d", "y", when={"second": "d"}),
        Skip(torch="extra", when={"first": "b", "second": "c"}),
        Sections(("", "params"), when={"place": "top"}),
        Sections(("net", "weights"), when={"place": "inside"}),
    ]
    one, two = torch.ones(1), torch.ones(2)
    result = bridge.to_jax({"net": {"b": one, "c": two, "extra": one}}, rules=rules)
    stock.assert_same_tensors(result, {"weights": {"x": one, "y": two}})
    assert "extra" in refusal(bridge.to_jax, {"a": one, "c": two, "extra": one}, rules=rules)
    stock.assert_same_tensors(bridge.to_torch(result, rules=rules), {"net": {"a": one, "c": two}})
    stock.assert_same_tensors(
        bridge.to_torch(result, rules=rules, like={"net": {"a": one, "d": two}}), {"net": {"a": one, "d": two}}
    )


def test_rules_between_torch_layouts_run_the_way_that_the_names_show():
    rules = [Rule("blocks.{n}.w", "layers.{n}.w", "o i -> i o"), Rule("head", "head")]
    theirs = layers(2) | {"head": torch.ones(2)}
    ours = bridge.to_torch(theirs, rules=rules)
    assert ours.keys() == {"blocks.0.w", "blocks.1.w", "head"} and torch.equal(
        ours["blocks.1.w"], theirs["layers.1.w"].T
    )
    stock.assert_same_tensors(bridge.to_torch(ours, rules=rules), theirs)
    assert "layers.{0..1}.w" in refusal(bridge.to_torch, theirs, rules=rules, direction="to_jax")


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: Rule("l.{n}", "l", slices={"n": "1"}), "is not a slice"),
        (lambda: Rule("l.{n}", "l", slices={"n": "::0"}), "is not a slice"),
        (lambda: Rule("l.{n}", "l", slices={"n": ":-1"}), "is not a slice"),
        (lambda: Rule("l", "l_{n}", slices={"n": "1:"}), "torch's name needs the placeholder {n}"),
        (lambda: Rule("l.{n}", "l", slices="1:"), "a slice for each placeholder"),
        (lambda: Rule("w", "w", "(v h) e -> v h e", pad={"v": ()}), "by itself on both sides"),
        (lambda: Rule("w", "w", "v e -> v e", pad={"v": [5]}), "usual lengths"),
        (lambda: Rule("w", "w", "v e -> v e", pad=["v"]), "give one axis"),
        (lambda: Rule("w", "w", scale="sqrt(s)"), "scale"),
        (lambda: Skip(torch="w", when="fused"), "an alternative for each choice"),
        (lambda: Sections(formats="dcp"), "two formats"),
        (lambda: Sections(collections=["stats"]), "a path for each collection"),
        (lambda: bridge.plan({"w": torch.ones(1)}, rules=Sections(formats=("dcp", "hf"))), "formats must be one of"),
    ],
)
def test_a_malformed_field_is_named(make, words):
    assert words in refusal(make)
