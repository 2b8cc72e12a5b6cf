"""Checkpoints that Lightning wrote, read whole and written back. scripts/trainers/make_lightning.py makes them."""

import pickle
import shutil
import types
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
import torch
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

import bridge
from bridge.core import limits
from bridge.planning.selection import Selection
from tests.support.messages import refusal, suggested_excludes, with_warnings

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

RUNS = Path(__file__).parents[1] / "data/runs/lightning"
OBJECTS, MANUAL, SHARDED = (RUNS / f"{name}.ckpt" for name in ("objects", "manual", "sharded"))
LAYERS = ("left", "right", "up", "down")
DECAYED = ["embed.weight", *(f"blocks.{n}.{layer}.weight" for n in (0, 1) for layer in LAYERS)]
OTHERS = [f"blocks.{n}.{name}" for n in (0, 1) for name in ("norm.weight", "norm.bias", "up.bias", "down.bias")]
OTHERS.remove("blocks.0.up.bias")  # it is frozen
NAMES = bridge.Sections(param_names=DECAYED + OTHERS)
RULES = [
    bridge.Rule("embed.weight", "embed"),
    bridge.Tie("head.weight", "embed.weight"),
    bridge.Rule("shift", "shift"),
    bridge.Rule("blocks.{n}.norm.weight", "b{n}/norm/scale"),
    bridge.Rule("blocks.{n}.{layer}.bias", "b{n}/{layer}/bias"),
    *(bridge.Rule(f"blocks.{{n}}.{layer}.weight", f"b{{n}}/{layer}/kernel", "o i -> i o") for layer in LAYERS),
    NAMES,
]


class Stranger(dict):
    """Stands in for a class of Lightning's or OmegaConf's, and keeps all that the pickle gives it."""

    def __init__(self, *args):
        self.args = args

    def __setstate__(self, state):
        self.state = state


class Unpickler(pickle.Unpickler):
    def find_class(self, module, name):
        if module.startswith(("lightning", "omegaconf")):
            return type(f"{module}.{name}", (Stranger,), {})
        return super().find_class(module, name)


def load(path, scratch=None):
    """Lightning's dict, by torch's own readers."""
    if not path.is_dir():
        pickles = types.SimpleNamespace(Unpickler=Unpickler, __name__="pickle")
        return torch.load(path, weights_only=False, pickle_module=pickles)
    dcp_to_torch_save(path, scratch / "gathered.pt")
    sharded = load(scratch / "gathered.pt")
    return load(path / "meta.pt") | {"state_dict": sharded["state_dict"], "optimizer_states": [sharded["optimizer_0"]]}


def described(value, inside=()):
    """Every type, value and bit."""
    if id(value) in inside:
        return "what holds it"
    inside = (*inside, id(value))
    kind = type(value).__name__
    if torch.is_tensor(value):
        return kind, value.dtype, value.shape, value.detach().numpy().tobytes()
    if isinstance(value, list | tuple):
        return kind, [described(item, inside) for item in value]
    if isinstance(value, type):
        return value.__name__
    attributes = {key: described(item, inside) for key, item in getattr(value, "__dict__", {}).items()}
    if isinstance(value, dict):
        return kind, {key: described(item, inside) for key, item in value.items()}, attributes
    return kind, attributes or repr(value)


def whole(path):
    return bridge.open(path, whole=True)


def changed(source, path, change):
    saved = torch.load(source, weights_only=False)
    change(saved)
    torch.save(saved, path)
    return path


def in_optax(source, steps):
    """The run as parameters and an Optax state, so many steps later."""
    params = bridge.to_jax(whole(source)["model"], rules=RULES[:-1])
    frozen = [bridge.Keep(jax=f"opt_state/*/{name}") for name in ("shift", "b0/up/bias")]
    transformation = bridge.to_optax(whole(source), rules=RULES, schedule=optax.linear_schedule(0.01, 0, 40))
    like = {"params": params, "opt_state": transformation.init(params)}
    state = bridge.to_jax(whole(source), like=like, rules=RULES + frozen)
    update = jax.jit(transformation.update)
    for _ in range(steps):
        _, state["opt_state"] = update(jax.tree.map(np.ones_like, params), state["opt_state"], state["params"])
    return state


@pytest.mark.parametrize(
    ("path", "rules"),
    [(OBJECTS, [*RULES, bridge.Sections(copies=[("averaged_model", "average")])]), (MANUAL, ()), (SHARDED, RULES)],
    ids=["objects", "manual", "sharded"],
)
def test_a_run_comes_back_from_orbax_identical(path, rules, tmp_path):
    bridge.convert(whole(path), tmp_path / "orbax", rules=rules)
    (shutil.copytree if path.is_dir() else shutil.copy)(path, tmp_path / "back.ckpt")
    report = bridge.convert(tmp_path / "orbax", tmp_path / "back.ckpt", like=whole(path), overwrite=True)
    assert report.format == "lightning"
    assert described(load(tmp_path / "back.ckpt", tmp_path)) == described(load(path, tmp_path))
    assert bridge.verify(whole(path), whole(tmp_path / "back.ckpt")).ok


def test_the_comparison_sees_inside_objects():
    saved = load(OBJECTS)
    assert type(saved["hyper_parameters"]["nested"]).__name__.endswith("AttributeDict")
    before = described(saved)
    saved["hyper_parameters"]["activation"].weight.data[0] += 1
    assert described(saved) != before


def test_a_folder_has_its_optimizer_by_name_and_the_rest_from_meta(tmp_path):
    saved, state = load(SHARDED, tmp_path), whole(SHARDED)
    assert {"model", "optim", "scheduler", "loops", "callbacks", "hyper_parameters"} <= set(state)
    assert set(state["optim"]["state"]) == {*DECAYED, *OTHERS}
    for name, slots in saved["optimizer_states"][0]["state"].items():
        assert np.array_equal(state["optim"]["state"][name]["exp_avg"], slots["exp_avg"])
    assert set(bridge.open(SHARDED)) == {"state_dict", "optimizer_0"}
    assert "whole=True" in with_warnings(bridge.open, SHARDED)[1]


def test_the_trained_weights_are_the_model_where_a_callback_averages_them():
    saved, (state, said) = load(OBJECTS), with_warnings(whole, OBJECTS)
    assert np.array_equal(state["model"]["embed.weight"], saved["current_model_state"]["embed.weight"])
    assert not np.array_equal(state["model"]["embed.weight"], saved["state_dict"]["embed.weight"])
    assert state["model"]["head.weight"] is state["model"]["embed.weight"]
    assert "averaged_model" in said


def test_names_are_given_or_recorded_and_never_guessed(tmp_path):
    state, said = with_warnings(whole, MANUAL)
    assert list(state["optim"][0]["state"]) == list(range(len(DECAYED)))
    assert "Sections(param_names=" in said

    named = bridge.to_torch(state, rules=[NAMES])["optim"]
    expected = load(MANUAL)["optimizer_states"]
    assert torch.equal(named[0]["state"]["blocks.0.right.weight"]["exp_avg"], expected[0]["state"][2]["exp_avg"])
    assert list(named[1]["state"]) == OTHERS
    assert "there are 9 names" in refusal(bridge.to_torch, state, rules=[bridge.Sections(param_names=DECAYED)])
    assert "exp_avg of" in refusal(bridge.to_torch, state, rules=[bridge.Sections(param_names=OTHERS + DECAYED)])

    def record(saved):
        for optimizer, names in zip(saved["optimizer_states"], (DECAYED, OTHERS), strict=True):
            optimizer["param_groups"][0]["param_names"] = names

    state, said = with_warnings(whole, changed(MANUAL, tmp_path / "named.ckpt", record))
    assert list(state["optim"][0]["state"]) == DECAYED
    assert not said


def test_names_from_a_submodule_get_its_prefix_if_only_one_fits(tmp_path):
    def nested(*prefixes):
        def change(saved):
            weights = saved["state_dict"]
            saved["state_dict"] = {prefix + name: weights[name].clone() for prefix in prefixes for name in weights}
            for optimizer, names in zip(saved["optimizer_states"], (DECAYED, OTHERS), strict=True):
                optimizer["param_groups"][0]["param_names"] = names

        return changed(MANUAL, tmp_path / f"{len(prefixes)}.ckpt", change)

    path = nested("net.")
    assert list(whole(path)["optim"][0]["state"]) == [f"net.{name}" for name in DECAYED]
    bridge.convert(whole(path), tmp_path / "back.ckpt", like=whole(path))
    assert described(load(tmp_path / "back.ckpt")) == described(load(path))
    assert "stays keyed by index" in with_warnings(whole, nested("net.", "teacher."))[1]


def test_keys_that_the_user_added_give_way_to_the_whole_states(tmp_path):
    path = changed(MANUAL, tmp_path / "own.ckpt", lambda saved: saved.update(model="tiny", scheduler={"warmup": 2}))
    assert whole(path)["custom_model"] == "tiny"
    bridge.convert(whole(path), tmp_path / "orbax")
    bridge.convert(tmp_path / "orbax", tmp_path / "back.ckpt", like=whole(path))
    assert described(load(tmp_path / "back.ckpt")) == described(load(path))
    both = changed(path, tmp_path / "both.ckpt", lambda saved: saved.update(custom_model=1))
    assert "its own custom_model" in refusal(whole, both)


def test_an_average_that_misses_the_steps_is_warned_of(tmp_path):
    def with_averages(saved):
        saved["current_model_state"] = saved["state_dict"].copy()
        saved["callbacks"] = {"SWA": {"average_model_state": {"w": torch.ones(1)}}}

    like = whole(changed(MANUAL, tmp_path / "like.ckpt", with_averages))
    report = bridge.convert(in_optax(MANUAL, steps=2), tmp_path / "back.ckpt", like=like, rules=RULES, lr=0.005)
    assert "averaged weights in averaged_model, callbacks.SWA.average_model_state" in " ".join(report.notes)


def test_a_source_in_another_order_is_written_in_the_order_of_like(tmp_path):
    state = bridge.to_torch(whole(MANUAL), rules=[NAMES])
    state["optim"][0]["param_groups"][0]["params"].reverse()
    bridge.convert(state, tmp_path / "back.ckpt", like=whole(MANUAL), rules=[NAMES])
    assert described(load(tmp_path / "back.ckpt")["optimizer_states"]) == described(load(MANUAL)["optimizer_states"])


@pytest.mark.parametrize(("path", "calls"), [(SHARDED, 1), (MANUAL, 2)], ids=["sharded", "manual"])
def test_steps_in_optax_move_the_counters(path, calls, tmp_path):
    bridge.convert(in_optax(path, steps=2), tmp_path / "orbax", to="orbax")
    report = bridge.convert(tmp_path / "orbax", tmp_path / "back.ckpt", like=whole(path), rules=RULES, lr=0.005)
    saved = load(tmp_path / "back.ckpt", tmp_path)
    assert saved["global_step"] == 5 * calls
    assert saved["loops"]["fit_loop"]["epoch_loop.batch_progress"]["total"]["processed"] == 5
    assert [scheduler["last_epoch"] for scheduler in saved["lr_schedulers"]] == [5] * calls
    assert {float(slots["step"]) for one in saved["optimizer_states"] for slots in one["state"].values()} == {5}
    assert described(saved["callbacks"]) == described(load(path, tmp_path)["callbacks"])
    assert "does not show how long an epoch is" in " ".join(report.notes)


@pytest.mark.parametrize(
    ("path", "rules"), [(MANUAL, ()), (MANUAL, RULES), (SHARDED, ())], ids=["file", "named", "folder"]
)
def test_what_went_to_optax_as_it_is_stored_comes_back_whole(path, rules, tmp_path):
    params = bridge.to_jax(path, subtree="state_dict", rules=RULES[:-1])
    like = {"params": params, "opt_state": bridge.to_optax(path, rules=RULES).init(params)}
    bridge.convert(path, tmp_path / "orbax", like=like, rules=RULES, exclude="callbacks")
    bridge.convert(tmp_path / "orbax", tmp_path / "back.ckpt", like=whole(path), rules=rules)
    assert described(load(tmp_path / "back.ckpt", tmp_path)) == described(load(path, tmp_path))


def test_counters_that_would_stay_behind_are_named(tmp_path):
    def as_if_automatic(saved):
        saved["global_step"] = 3

    like = changed(MANUAL, tmp_path / "like.ckpt", as_if_automatic)
    rules = [*RULES, bridge.Keep(torch="callbacks")]
    report = bridge.convert(in_optax(MANUAL, steps=2), tmp_path / "back.ckpt", like=like, rules=rules, lr=0.005)
    assert "the counters that it resumes from are not moved" in " ".join(report.notes)
    source = {**whole(MANUAL), "global_step": 10}
    assert "would resume at 6" in refusal(bridge.convert, source, tmp_path / "out.ckpt", like=whole(MANUAL))


def test_a_large_module_among_the_hyperparameters_stays_in_like(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "INLINE_BYTES", 1000)
    backbone = torch.nn.Linear(20, 20)
    run = changed(MANUAL, tmp_path / "run.ckpt", lambda saved: saved["hyper_parameters"].update(backbone=backbone))
    said = refusal(bridge.convert, whole(run), tmp_path / "orbax", rules=RULES)
    bridge.convert(whole(run), tmp_path / "orbax", rules=RULES, exclude=suggested_excludes(said))
    bridge.convert(tmp_path / "orbax", tmp_path / "back.ckpt", like=whole(run))
    assert described(load(tmp_path / "back.ckpt")) == described(load(run))


def test_weights_alone_go_into_a_checkpoint_of_weights_alone(tmp_path):
    def strip(saved):
        del saved["optimizer_states"], saved["lr_schedulers"], saved["callbacks"]

    light = changed(MANUAL, tmp_path / "light.ckpt", strip)
    weights = {name: tensor + 1 for name, tensor in load(light)["state_dict"].items()}
    bridge.convert({"model": weights}, tmp_path / "back.ckpt", like=whole(light))
    saved = load(tmp_path / "back.ckpt")
    assert saved.keys() == load(light).keys()
    assert torch.equal(saved["state_dict"]["head.weight"], weights["head.weight"])
    assert saved["state_dict"]["head.weight"].data_ptr() == saved["state_dict"]["embed.weight"].data_ptr()

    weights["head.weight"] += 1
    assert "head.weight" in refusal(bridge.convert, {"model": weights}, tmp_path / "untied.ckpt", like=whole(light))
    assert not (tmp_path / "untied.ckpt").exists()


@pytest.mark.parametrize("part", ["optim", "optim.state.embed.weight", "scheduler", "loops", "model.shift"])
def test_what_a_run_needs_cannot_be_left_out(part):
    run = whole(SHARDED).opening.checkpoint
    said = refusal(run.layout, Selection(exclude=[part]).apply(run.tree).tree)
    assert f"would not resume rightly without {part}" in said


def test_a_folder_of_a_broken_save_gives_no_result(tmp_path):
    folder = shutil.copytree(SHARDED, tmp_path / "last.ckpt")

    def rewind(meta):
        progress = meta["loops"]["fit_loop"]["epoch_loop.automatic_optimization.optim_progress"]
        progress["optimizer"]["step"]["total"]["completed"] = 2

    changed(folder / "meta.pt", folder / "meta.pt", rewind)
    assert "two saves" in refusal(whole, folder)
    (folder / "meta.pt").write_bytes(b"")
    assert "meta.pt" in refusal(whole, folder)
    (folder / "meta.pt").unlink()
    assert "meta.pt is missing" in refusal(whole, folder)
    shutil.copy(SHARDED / "meta.pt", folder)
    (folder / "__2_0.distcp").unlink()
    assert "__2_0.distcp" in refusal(lambda: bridge.convert(whole(folder), tmp_path / "out"))


def test_other_files_are_not_taken_for_lightnings(tmp_path):
    torch.save({"state_dict": {"w": torch.ones(2)}, "epoch": 1}, tmp_path / "plain.ckpt")
    assert set(whole(tmp_path / "plain.ckpt")) == {"state_dict", "epoch"}
    (tmp_path / "text.ckpt").write_text("no checkpoint at all")
    assert "does not begin as" in refusal(whole, tmp_path / "text.ckpt")
    fabric = shutil.copytree(SHARDED, tmp_path / "fabric")
    torch.save({"step": 3}, fabric / "meta.pt")
    assert set(whole(fabric)) == {"state_dict", "optimizer_0"}


def test_a_torch_file_with_an_object_that_was_carried_unopened_opens_again(tmp_path):
    whole = bridge.open(OBJECTS, whole=True)
    bridge.convert(whole, tmp_path / "out.pt")
    assert bridge.verify(whole, tmp_path / "out.pt").ok
