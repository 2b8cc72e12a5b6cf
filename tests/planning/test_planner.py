import json

import jax
import numpy as np
import pytest
import torch

import bridge
from bridge import Keep, Rule, Rules, Sections, Skip, Tie
from bridge.planning import weights
from tests.support import stock, training


def spec(*shape, dtype="float32"):
    return jax.ShapeDtypeStruct(shape, dtype)


def problems(*args, **options):
    with pytest.raises(bridge.BridgeError) as caught:
        bridge.plan(*args, **options)
    return str(caught.value)


RULES = [
    Rule("embed.weight", "embed/embedding"),
    Rule("mlp.{n}.weight", "mlp/{n}/kernel", "o i -> i o"),
    Rule("module.0.weight", "square/kernel", "o i -> i o"),
    Rule("narrow.weight", "narrow/kernel", "o i -> i o"),
    Rule("{path*}.bias", "biases/{path*}"),
    Tie("head.weight", to="embed.weight"),
    Keep(torch="seen"),
]


@pytest.fixture
def run():
    model, optimizer = training.build("plain")
    training.train(model, optimizer)
    return bridge.get_state(model, optimizer) | {"epoch": 2, "rng": torch.get_rng_state(), "name": "run"}


def test_selection(run):
    assert list(bridge.to_torch(run, subtree="model", include="mlp.*", exclude=["*.bias"])) == [
        "mlp.0.weight",
        "mlp.2.weight",
    ]
    assert list(bridge.to_torch(run, subtree="model.mlp", exclude="model.mlp.0")) == ["2.weight", "2.bias"]
    assert list(bridge.to_torch(run, exclude="optim")) == ["model", "epoch", "rng", "name"]
    skipped = [entry.source for entry in bridge.plan(run, exclude="epoch").entries if entry.status == "skipped"]
    assert skipped == ["epoch"] and "matches nothing" in bridge.plan(run, exclude="epock").notes[0]
    assert "The source has: model, optim" in problems(run, subtree="modle")
    assert "matches nothing" in problems(run, include="modle.*")
    assert "leaves nothing" in problems(run, exclude="*")


def test_like_gives_its_structure_and_a_dotted_name_matches_a_nested_path():
    state = {"layers.0.w": torch.ones(2, 3), "layers.1.w": torch.zeros(2, 3)}
    result = bridge.to_jax(state, like={"layers": ({"w": spec(2, 3)}, {"w": np.empty((2, 3), np.float64)})})
    assert type(result["layers"]) is tuple and isinstance(result["layers"][0]["w"], jax.Array)
    assert type(result["layers"][1]["w"]) is np.ndarray and result["layers"][1]["w"].dtype == np.float64
    back = bridge.to_torch(
        {"layers": [result["layers"][0], {"w": result["layers"][0]["w"] * 0}]},
        like={k: v.to("meta") for k, v in state.items()},
    )
    stock.assert_identical(back, state)


def test_all_problems_come_at_once_each_with_its_remedy():
    state = {
        "up.weight": torch.ones(8, 2),
        "head.weight": torch.ones(5, 2),
        "both.weight": torch.ones(1),
        "l.0.w": torch.ones(1),
        "l.2.w": torch.ones(1),
        "q": torch.ones(6),
    }
    rules = [
        Rule("up.weight", "up/kernel"),
        Rule("both.weight", "a"),
        Rule("both.{x}", "b/{x}"),
        Rule("l.{n}.w", "l"),
        Rule("q", "q", "(h d) -> h d"),
    ]
    text = problems(
        state, rules=rules, like={"up": {"kernel": spec(2, 8)}, "head": {"kernel": spec(2, 5)}, "l": spec(3, 1)}
    )
    for part in [
        'up/kernel: the source (up.weight) is (8, 2), the template (2, 8). Add the layout "o i -> i o".',
        'head.weight: no rule matches. Rule("head.weight", "head/kernel", "o i -> i o")',
        "both.weight: two rules match",
        "l.1.w is missing",
        "the size of h and d cannot be solved",
        "head/kernel: like has it, and nothing fills it",
        "Nothing was written.",
    ]:
        assert part in text


def test_rules_that_could_not_be_undone_are_refused():
    rules = [Rule("a.{n}", "x/{n}"), Rule("b.{n}", "x/{n}")]
    assert "no way back" in problems({"a.0": torch.ones(1), "b.1": torch.ones(1)}, rules=rules)


def test_sizes_come_from_like():
    result = bridge.to_jax(
        {"q": torch.arange(24.0).reshape(6, 4)}, rules=[Rule("q", "q", "(h d) e -> e h d")], like={"q": spec(4, 2, 3)}
    )
    assert np.array_equal(result["q"], np.arange(24.0).reshape(2, 3, 4).transpose(2, 0, 1))


def test_a_tie_is_checked_and_made_again(tmp_path):
    rules = [Rule("embed", "table"), Tie("head", to="embed")]
    state = {"embed": torch.ones(300, 3), "head": torch.ones(300, 3)}
    back = bridge.to_torch(bridge.to_jax(state, rules=rules), rules=rules)
    assert back["head"] is back["embed"]
    state["head"][-1, -1] = 2
    with pytest.raises(bridge.BridgeError, match="head is not equal to embed"):
        bridge.convert(state, tmp_path / "out", rules=rules)


@pytest.mark.parametrize("form", ["named", "flat", "indexed"])
def test_the_way_back_needs_no_arguments(form, run, tmp_path):
    rules, optimizer = [*RULES], run["optim"]
    names = optimizer["param_groups"][0]["params"]
    moment = optimizer["state"]["module.0.weight"]["exp_avg"]
    if form == "flat":
        run["optim"] = {
            f"state.{name}.{slot}": value for name in names for slot, value in optimizer["state"][name].items()
        }
        run["optim"] |= {
            f"param_groups.{name}.{key}": value
            for name in names
            for key, value in optimizer["param_groups"][0].items()
            if key != "params"
        }
    elif form == "indexed":
        run["optim"] = {
            "state": dict(enumerate(optimizer["state"].values())),
            "param_groups": [optimizer["param_groups"][0] | {"params": list(range(len(names)))}],
        }
        assert "would be a guess" in problems(run, rules=rules)
        rules.append(Sections(param_names=names))
    bridge.convert(run, tmp_path / "out", rules=rules)
    restored = stock.load(tmp_path / "out", "orbax")
    assert stock.same_bits(restored["model"]["square"]["kernel"], run["model"]["module.0.weight"].T)
    assert stock.same_bits(restored["optim"]["state"]["square"]["kernel"]["exp_avg"], moment.T)
    bridge.convert(tmp_path / "out", tmp_path / "copy", to="orbax")
    for path in ("out", "copy"):
        stock.assert_identical(bridge.to_torch(tmp_path / path), run)
    stock.assert_identical(bridge.to_torch(tmp_path / "out", rules=rules, subtree="model"), run["model"])
    assert bridge.verify(run, tmp_path / "out").ok and bridge.verify(tmp_path / "out", run).ok
    assert not bridge.verify(
        run, tmp_path / "out", rules=[Rule("module.0.weight", "square/kernel"), *rules[:2], *rules[3:]]
    ).ok


def test_what_like_has_no_place_for_is_reported_and_comes_back(run, tmp_path):
    like = jax.eval_shape(lambda: bridge.to_jax(run, subtree="model", rules=RULES))
    assert "like has no optimizer" in problems(run, rules=RULES, like=like)
    report = bridge.convert(run, tmp_path / "out", rules=RULES, like=like, exclude="optim")
    assert "epoch, rng, name" in report.notes[0]
    assert stock.load(tmp_path / "out", "orbax").keys() == like.keys()
    stock.assert_identical(bridge.to_torch(tmp_path / "out"), {key: run[key] for key in run if key != "optim"})
    with pytest.warns(UserWarning, match="no place for epoch"):
        bridge.to_jax(run, rules=RULES, like=like, exclude="optim")


def test_skip_drops_and_keep_takes_from_like(tmp_path):
    state, like = {"w": torch.ones(2), "inv_freq": torch.ones(1)}, {"w": spec(2), "extra": np.full(1, 5.0)}
    rules = [Skip(torch="inv_freq", reason="rebuilt"), Keep(jax="extra")]
    assert {
        entry.source or entry.destination: entry.status for entry in bridge.plan(state, rules=rules, like=like).entries
    } == {"w": "exact", "inv_freq": "skipped", "extra": "kept"}
    bridge.convert(state, tmp_path / "out", rules=rules, like=like)
    assert stock.load(tmp_path / "out", "orbax")["extra"] == 5 and list(bridge.to_torch(tmp_path / "out")) == ["w"]
    assert "abstract" in problems(state, rules=rules, like=like | {"extra": spec(1)})


@pytest.mark.parametrize(
    "wrap",
    [
        lambda m: m,
        lambda m: {"state_dict": m, "epoch": 1},
        lambda m: {"app": {"model": m}},
        lambda m: {"model_state_dict": m},
    ],
)
def test_sections_are_detected(wrap):
    result = bridge.to_jax(wrap({"fc.weight": torch.ones(2, 3)}), rules=[Rule("fc.weight", "fc/kernel", "o i -> i o")])
    assert [array.shape for name, array in stock.tensors(result).items() if name.endswith("fc.kernel")] == [(3, 2)]


def test_ambiguous_sections_are_refused_until_they_are_given():
    state, rules = {"model": {"w": torch.ones(1)}, "state_dict": {"w": torch.zeros(1)}}, [Rule("w", "k")]
    assert "could be the model" in problems(state, rules=rules)
    result = bridge.to_jax(state, rules=[*rules, Sections(model=("model", "params"))])
    assert set(stock.tensors(result)) == {"params.k", "state_dict.k"}


def test_a_plan_shows_every_entry(run):
    plan = bridge.plan(run, rules=RULES, dtype="bf16")
    entry = next(entry for entry in json.loads(plan.to_json())["entries"] if entry["source"] == "model.mlp.0.weight")
    assert (entry["destination"], entry["layout"], entry["dtype"], entry["shape"], entry["status"]) == (
        "model/mlp/0/kernel",
        "o i -> i o",
        "bfloat16",
        [6, 10],
        "cast",
    )
    assert set(stock.leaves(run)) == {entry.source for entry in plan.entries}


EVERYTHING = Rules(
    [
        Rule(
            "a.{n}",
            "é/{p}",
            "(p d) -> n p d",
            {"p": {"x y": 1, "z": "wide"}},
            flip=["d"],
            scale="sqrt(d)",
            collection="c",
        ),
        *RULES[:5],
        RULES[6],
        RULES[5],
        Sections(("a", "b")),
    ]
)


@pytest.mark.parametrize(
    "save", [str.encode, lambda s: s.encode("utf-8-sig"), lambda s: s.replace("\n", "\r\n").encode()]
)
def test_rules_are_written_and_read_as_toml(save, tmp_path):
    (tmp_path / "rules.toml").write_bytes(save(EVERYTHING.to_toml()))
    assert repr(Rules.load(tmp_path / "rules.toml")) == repr(EVERYTHING)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            '[[rule]]\ntorch="a"\njax="b"\nlayuot="x"',
            r"rule 1 \(a\): layuot: there is no such field. The nearest is layout",
        ),
        ('[[rule]]\ntorch="a"\njax="a"\n[[rule]]\ntorch="b"', r"rule 2 \(b\): jax: it is missing"),
        ('[[rule]]\ntorch="a"\njax="b"\nlayout="o i > i o"', "rule 1 .*layout: .*one arrow"),
        ('[[rule]]\ntorch="a"\njax="b"\nlayout="o i -> i x"', "rule 1 .*layout: o is on one side only"),
        ('[[rule]]\ntorch="a.{n}"\njax="b"\nlayout="o i -> i o"', "layout: n is a placeholder in one name only"),
        ('[[rule]]\ntorch="a.*"\njax="b"', "torch: .*is not a name"),
        ('[[rule]]\ntorch="a"\njax="b"\nlayout="a -> a"\nsizes={h=4}', "sizes: h is not an axis"),
        ('[[rule]]\ntorch="a"\njax="b"\nlayout="a -> a"\nsizes={a=1.5}', "sizes: "),
        ('[[skip]]\ntorch="a"\njax="b"', "skip 1 .*exactly one"),
        ('[[rules]]\ntorch="a"', "rules: .*The nearest is rule"),
        ("[[rule]]\ntorch=“a”", "not valid TOML.*line 2"),
        ("", "holds no rules"),
    ],
)
def test_a_mistake_names_the_file_the_rule_and_the_field(text, message, tmp_path):
    (tmp_path / "mine.toml").write_text(text)
    with pytest.raises(bridge.BridgeError, match=f"mine.toml.*{message}"):
        bridge.plan({"a": torch.ones(1)}, rules=tmp_path / "mine.toml")


def test_a_reading_that_the_rules_rule_out_is_not_planned(monkeypatch):
    planned_roots = []
    plan_model = weights.plan_model

    def spy(context, optimizer):
        planned_roots.append(context.source.root)
        plan_model(context, optimizer)

    monkeypatch.setattr(weights, "plan_model", spy)
    plan = bridge.plan({"model": {"a.weight": torch.ones(2)}}, rules=Rule("model.a.weight", "a/kernel"))
    assert [entry.destination for entry in plan.entries] == ["a/kernel"]
    assert type(plan.entries[0].status) is str
    assert planned_roots == [()]


def test_the_way_back_shows_the_stored_name_of_a_boxed_entry(tmp_path):
    state = {"a": {"kernel": {"value": jax.numpy.ones((2, 3))}}}
    bridge.convert(state, tmp_path / "out.safetensors", rules=Rule("a.weight", "a/kernel", "o i -> i o"))
    (entry,) = bridge.plan(tmp_path / "out.safetensors", to="orbax").entries
    assert (entry.source, entry.destination, entry.layout) == ("a.weight", "a/kernel/value", "o i -> i o")


def test_a_dotted_name_on_jaxs_side_is_told_why_a_slashed_rule_misses_it():
    with pytest.raises(bridge.BridgeError, match="b.k: .*dots where a rule has slashes"):
        bridge.plan({"b.k": np.ones(2)}, rules=[bridge.Rule("w", "b/k")], direction="to_torch")
