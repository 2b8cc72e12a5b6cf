"""A whole `like` gives a folder that the Trainer or accelerate resumes from, with its counters moved."""

import copy
import json
import os
import shutil

import jax
import numpy as np
import optax
import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch.optim import lr_scheduler

import bridge
from tests.support import hugging_face as hf
from tests.support import stock
from tests.support.messages import refusal, with_warnings

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def stock_values(folder):
    """What the stock readers find in each of a folder's files, with its shards of weights as one."""
    values = {}
    for file in sorted(folder.iterdir()):
        if file.is_dir():
            values[file.name] = stock.load(file, "dcp")
        elif file.suffix == ".safetensors":
            values.setdefault(file.name.partition("-")[0], {}).update(sorted(load_file(file).items()))
        elif file.suffix == ".json" and file.name not in ("bridge.json", "model.safetensors.index.json"):
            values[file.name] = json.loads(file.read_text())
        elif file.suffix != ".json":
            values[file.name] = file.read_bytes() if file.name == "training_args.bin" else hf.load(file)
    return values


def later(name, steps):
    """A run's model and optimizer, as though it had taken further steps."""
    state = bridge.to_torch(hf.whole(hf.run(name)), rules=hf.naming(name))
    for slots in state["optim"]["state"].values():
        slots["step"] = slots["step"] + steps
    return {"model": state["model"], "optim": state["optim"]}


@pytest.mark.parametrize("name", sorted(set(hf.NAMES) - {"trainer-mixtral", "trainer-zero2"}))
def test_every_file_comes_back_through_orbax(name, tmp_path):
    run = hf.whole(hf.run(name))
    bridge.convert(run, tmp_path / "orbax", rules=hf.naming(name))
    bridge.convert(tmp_path / "orbax", tmp_path / "out", like=run)
    actual, expected = (stock.leaves(stock_values(folder)) for folder in (tmp_path / "out", hf.run(name)))
    stock.assert_identical(dict(sorted(actual.items())), dict(sorted(expected.items())))


def test_fused_experts_are_written_as_the_model_loads_them(tmp_path):
    """The Trainer resumes with `load_state_dict`, and passes over the experts' own tensors."""
    run = hf.whole(hf.run("trainer-mixtral"))
    bridge.convert(run, tmp_path / "out", like=run)
    live = {key.removeprefix("model."): t for key, t in hf.expected("trainer-mixtral").items() if key[:6] == "model."}
    stock.assert_same_tensors(transformers.MixtralForCausalLM.from_pretrained(tmp_path / "out").state_dict(), live)
    del live["lm_head.weight"]
    stock.assert_same_tensors(load_file(tmp_path / "out/model.safetensors"), live)
    assert bridge.verify(run, tmp_path / "out").ok


def test_the_trainers_counters_follow_optax(tmp_path):
    run = hf.run("trainer-ddp")
    weights = load_file(run / "model.safetensors")
    rules = [bridge.Rule(name, name.replace(".", "_")) for name in weights]
    params = bridge.to_jax(weights, rules=rules)
    rules.append(bridge.Tie("lm_head.weight", "model.embed_tokens.weight"))
    transformation = bridge.to_optax(run, like=params, rules=rules, schedule=lambda count: 1e-2)
    state = bridge.to_jax(run, like={"params": params, "opt_state": transformation.init(params)}, rules=rules)
    for _ in range(2):
        gradients = jax.tree.map(np.ones_like, params)
        updates, state["opt_state"] = transformation.update(gradients, state["opt_state"], state["params"])
        state["params"] = optax.apply_updates(state["params"], updates)
    bridge.convert(state, tmp_path / "out", like=hf.whole(run), rules=rules, lr=0.005)

    values = stock_values(tmp_path / "out")
    assert (values["trainer_state.json"]["global_step"], values["trainer_state.json"]["epoch"]) == (5, 1.25)
    assert (values["scheduler.pt"]["last_epoch"], values["scheduler.pt"]["_last_lr"]) == (5, [0.005, 0.005])
    assert {float(slots["step"]) for slots in values["optimizer.pt"]["state"].values()} == {5}
    stock.assert_same_tensors(
        values["model.safetensors"], {name: state["params"][name.replace(".", "_")] for name in weights}
    )


@pytest.mark.parametrize(("epoch", "moved"), [(3, 7), (5, 9)])
def test_the_trainer_stays_ahead_by_the_steps_that_were_skipped(epoch, moved, tmp_path):
    like = hf.copy_of("trainer-ddp", tmp_path)
    torch.save({"scale": 16384.0}, like / "scaler.pt")
    hf.edit(like / "trainer_state.json", lambda state: state.update(global_step=5))
    hf.edit(like / "scheduler.pt", lambda scheduler: scheduler.update(last_epoch=epoch))
    bridge.convert(later("trainer-ddp", 4), tmp_path / "out", like=hf.whole(like))
    values = stock_values(tmp_path / "out")
    assert (values["trainer_state.json"]["global_step"], values["scheduler.pt"]["last_epoch"]) == (9, moved)


@pytest.mark.parametrize(("epoch", "moved"), [(6, 18), (2, 6), (4, 8)], ids=["prepared", "alone", "past skips"])
def test_accelerates_scheduler_keeps_its_pace(epoch, moved, tmp_path):
    """The run has three ranks and two parts to a step. It has skipped one of its three steps."""
    like = hf.copy_of("accelerate-ddp", tmp_path)
    assert hf.load(like / "scheduler.bin")["last_epoch"] == 6
    hf.edit(like / "scheduler.bin", lambda scheduler: scheduler.update(last_epoch=epoch))
    bridge.convert(later("accelerate-ddp", 4), tmp_path / "out", like=hf.whole(like), rules=hf.naming("accelerate-ddp"))
    values = stock_values(tmp_path / "out")
    assert values["scheduler.bin"]["last_epoch"] == moved
    assert values["custom_checkpoint_0.pkl"] == {"step": 7}
    assert values["random_states_1.pkl"]["step"] == 6


def test_a_pace_that_the_folder_does_not_show_is_not_guessed(tmp_path):
    like = hf.copy_of("accelerate-fsdp", tmp_path)
    hf.edit(like / "scheduler.bin", lambda scheduler: scheduler.update(last_epoch=9))
    state = later("accelerate-fsdp", 1)
    assert "once for each process" in refusal(bridge.convert, state, tmp_path / "out", like=hf.whole(like))
    bridge.convert(state, tmp_path / "out", like=hf.whole(like), rules=[bridge.Keep("scheduler")])


def test_deepspeed_and_the_trainer_move_together(tmp_path):
    state = later("trainer-zero2", 2)
    state["model"]["model.norm.weight"] += 1
    out = tmp_path / "out"
    report = bridge.convert(state, out, like=hf.whole(hf.run("trainer-zero2")))
    assert any("load_universal" in note for note in report.notes)
    assert (out / "latest_universal").read_text() == "global_step5_universal"
    assert json.loads((out / "trainer_state.json").read_text())["global_step"] == 5
    assert hf.load(out / "scheduler.pt")["last_epoch"] == 5
    weights = load_file(out / "model.safetensors")
    assert torch.equal(weights["model.norm.weight"], state["model"]["model.norm.weight"])
    stock.assert_same_tensors(hf.weights_and_moments(bridge.to_torch(hf.whole(out))), hf.weights_and_moments(state))


def test_the_indices_are_in_likes_order(tmp_path):
    state = later("trainer-ddp", 0)
    state["optim"]["param_groups"][0]["params"].reverse()
    bridge.convert(state, tmp_path / "out", like=hf.whole(hf.run("trainer-ddp")))
    actual, expected = (hf.load(folder / "optimizer.pt") for folder in (tmp_path / "out", hf.run("trainer-ddp")))
    stock.assert_same_tensors(actual, expected)


def test_a_tie_that_came_back_different_is_refused(tmp_path):
    state = later("trainer-ddp", 0)
    like = hf.whole(hf.run("trainer-ddp"))
    state["model"]["lm_head.weight"] = state["model"]["lm_head.weight"].clone()
    bridge.convert(state, tmp_path / "same", like=like)
    state["model"]["lm_head.weight"][3, 3] += 1
    assert "lm_head.weight" in refusal(bridge.convert, state, tmp_path / "out", like=like)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("entry", ["optim", "scheduler", "trainer_state", "model.norm.weight", "state", "global_step"])
def test_no_folder_is_laid_out_without_what_resuming_needs(entry):
    run = hf.whole(hf.run("trainer-ddp")).opening.checkpoint
    tree = {key: copy.copy(value) for key, value in run.tree.items()}
    for branch in (tree["model"], tree["optim"], tree["trainer_state"], tree):
        branch.pop(entry, None)
    assert entry in refusal(run.layout, tree)
    assert "has no file for it" in refusal(run.layout, {**run.tree, "ema": 1})


def test_the_weights_alone_do_not_fill_a_run(tmp_path):
    weights = {"model": later("trainer-ddp", 0)["model"]}
    assert "optim.state" in refusal(bridge.convert, weights, tmp_path / "out", like=hf.whole(hf.run("trainer-ddp")))


@pytest.mark.parametrize("name", ["trainer-frozen", "trainer-zero2", "accelerate-fsdp"])
def test_a_folder_is_overwritten_whole(name, tmp_path):
    out = hf.copy_of(name, tmp_path)
    (out / "notes.txt").write_text("mine")
    run = hf.whole(hf.run(name))
    bridge.convert(later(name, 1), tmp_path / "new", like=run, rules=hf.naming(name))
    bridge.convert(later(name, 1), out, like=run, rules=hf.naming(name), overwrite=True)
    assert set(os.listdir(out)) == {*os.listdir(tmp_path / "new"), "notes.txt"}
    assert not list(out.rglob("__1_*.distcp"))
    assert bridge.verify(hf.whole(tmp_path / "new"), hf.whole(out)).ok


def test_accelerates_files_stay_beside_deepspeeds(tmp_path):
    like, out = tmp_path / "like", tmp_path / "out"
    shutil.copytree(hf.run("accelerate-fsdp"), like, ignore=shutil.ignore_patterns("*_0"))
    shutil.copytree(hf.run("trainer-zero2") / "global_step3", like / "pytorch_model")
    (like / "latest").write_text("pytorch_model")
    hf.assert_is_live_state(bridge.to_torch(like), "trainer-zero2")
    bridge.convert(later("trainer-zero2", 2), out, like=hf.whole(like))
    assert set(os.listdir(out)) ^ set(os.listdir(like)) == {"latest", "latest_universal"}
    assert hf.load(out / "pytorch_model/mp_rank_00_model_states.pt")["global_steps"] == 5
    assert hf.load(out / "scheduler.bin")["last_epoch"] == 10
    assert hf.load(out / "custom_checkpoint_0.pkl") == {"step": 5}


def test_a_like_that_is_not_whole_is_told_so(tmp_path):
    assert "whole" in refusal(bridge.convert, later("trainer-ddp", 0), tmp_path / "out", like=hf.run("trainer-ddp"))


def scheduled(like, file, make, steps):
    """Put the state of another of torch's schedulers in a run."""
    scheduler = make(torch.optim.SGD([torch.zeros(1)], lr=0.1))
    for _ in range(steps):
        if isinstance(scheduler, lr_scheduler.ReduceLROnPlateau):
            scheduler.step(1.0)
        else:
            scheduler.step()
    torch.save(scheduler.state_dict(), like / file)


def chained(optimizer):
    return lr_scheduler.ChainedScheduler([lr_scheduler.LinearLR(optimizer), lr_scheduler.ExponentialLR(optimizer, 0.9)])


def test_a_chained_scheduler_keeps_its_pace(tmp_path):
    like = hf.copy_of("accelerate-ddp", tmp_path)
    scheduled(like, "scheduler.bin", chained, 6)
    bridge.convert(later("accelerate-ddp", 4), tmp_path / "out", like=hf.whole(like), rules=hf.naming("accelerate-ddp"))
    assert [inner["last_epoch"] for inner in hf.load(tmp_path / "out/scheduler.bin")["_schedulers"]] == [18, 18]


@pytest.mark.parametrize(("name", "file"), [("trainer-ddp", "scheduler.pt"), ("accelerate-ddp", "scheduler.bin")])
def test_a_scheduler_that_follows_a_metric_stays(name, file, tmp_path):
    like = hf.copy_of(name, tmp_path)
    scheduled(like, file, lr_scheduler.ReduceLROnPlateau, 1)
    report = bridge.convert(later(name, 4), tmp_path / "out", like=hf.whole(like), rules=hf.naming(name))
    assert any("follows a metric" in note for note in report.notes)
    assert hf.load(tmp_path / "out" / file)["last_epoch"] == 1


def as_sgd(optimizer):
    stock_group = torch.optim.SGD([torch.zeros(1)], momentum=0.9).state_dict()["param_groups"][0]
    groups = optimizer["param_groups"]
    optimizer["param_groups"] = [{**stock_group, "params": group["params"], "lr": group["lr"]} for group in groups]
    optimizer["state"] = {index: {"momentum_buffer": slots["exp_avg"]} for index, slots in optimizer["state"].items()}


def two_steps_in_optax(like, out, rules):
    """The count that Optax starts at."""
    rules = [bridge.Rule("{path*}", "{path*}"), *rules]
    params = bridge.to_jax(hf.whole(like), subtree="model", rules=rules)
    transformation = bridge.to_optax(like, rules=rules, schedule=lambda count: 0.1)
    state = bridge.to_jax(like, like={"params": params, "opt_state": transformation.init(params)}, rules=rules)
    (count,) = {int(count) for _, count in optax.tree_utils.tree_get_all_with_path(state["opt_state"], "count")}
    for _ in range(2):
        _, state["opt_state"] = transformation.update(params, state["opt_state"], params)
    bridge.convert(state, out, like=hf.whole(like), rules=rules, lr=0.1)
    return count


def test_sgds_steps_are_not_those_of_a_prepared_scheduler(tmp_path):
    like, rules = hf.copy_of("accelerate-ddp", tmp_path), hf.naming("accelerate-ddp")
    hf.edit(like / "optimizer.bin", as_sgd)
    assert "keeps no step" in with_warnings(bridge.open, like, whole=True)[1]
    assert "Keep" in refusal(two_steps_in_optax, like, tmp_path / "out", rules)
    two_steps_in_optax(like, tmp_path / "kept", [*rules, bridge.Keep(torch="scheduler")])

    hf.edit(like / "custom_checkpoint_0.pkl", lambda counters: counters.update(step=2))
    assert two_steps_in_optax(like, tmp_path / "out", rules) == 2
    assert hf.load(tmp_path / "out/scheduler.bin")["last_epoch"] == 12
    assert hf.load(tmp_path / "out/custom_checkpoint_0.pkl") == {"step": 4}


def test_sgds_steps_are_not_the_trainers_evaluations(tmp_path):
    like = hf.copy_of("trainer-ddp", tmp_path)
    hf.edit(like / "optimizer.pt", as_sgd)
    scheduled(like, "scheduler.pt", lr_scheduler.ReduceLROnPlateau, 1)
    rules = [*hf.naming("trainer-ddp"), bridge.Tie("lm_head.weight", "model.embed_tokens.weight")]
    assert two_steps_in_optax(like, tmp_path / "out", rules) == 3
    assert hf.whole(tmp_path / "out")["trainer_state"]["global_step"] == 5


def test_no_folder_of_mixed_steps_is_written(tmp_path):
    run = hf.whole(hf.run("trainer-ddp"))
    state = {**run, **later("trainer-ddp", 2)}
    assert "at step 5" in refusal(bridge.convert, state, tmp_path / "out", like=run)
    bridge.convert(state, tmp_path / "out", like=run, exclude=["scheduler", "trainer_state"])
    assert hf.whole(tmp_path / "out")["trainer_state"]["global_step"] == 5


@pytest.mark.parametrize(
    ("name", "head"), [("trainer-fsdp-full", "lm_head.weight"), ("accelerate-fsdp", "head.weight")]
)
def test_fsdps_stale_copy_of_a_tied_weight_is_refused(name, head, tmp_path):
    like, state = hf.whole(hf.run(name)), later(name, 1)
    (embedding,) = (key for key in state["model"] if "embed" in key)
    state["model"][embedding] = state["model"][embedding] + 1
    assert "Add a Tie" in refusal(bridge.convert, state, tmp_path / "out", like=like)
    state["model"][head] = state["model"][embedding].clone()
    bridge.convert(state, tmp_path / "out", like=like)


def test_a_frozen_weight_that_differs_anywhere_is_not_taken_for_tied(monkeypatch, tmp_path):
    monkeypatch.setattr("bridge.trainers.hugging_face.fsdp_ties._SAMPLE", 4)
    like, state = hf.copy_of("trainer-fsdp-full", tmp_path), later("trainer-fsdp-full", 1)
    hf.edit(like / "pytorch_model_fsdp.bin", lambda weights: weights["lm_head.weight"][-1, -1].add_(1))
    state["model"]["lm_head.weight"] += 1
    bridge.convert(state, tmp_path / "out", like=hf.whole(like))


@pytest.mark.parametrize("absent", ["custom_checkpoint_0.pkl", "scheduler.bin", "scaler.pt"])
def test_accelerate_needs_none_of_what_is_optional(absent, tmp_path):
    like = hf.copy_of("accelerate-ddp", tmp_path)
    (like / absent).unlink()
    rules = hf.naming("accelerate-ddp")
    assert two_steps_in_optax(like, tmp_path / "out", rules) == 2
    assert set(os.listdir(tmp_path / "out")) == set(os.listdir(like))
