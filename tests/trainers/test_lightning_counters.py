"""Moved counters, against those that an unbroken run of Lightning saved at the same step."""

import copy
import itertools
import json
from pathlib import Path

import numpy as np
import optax
import pytest
import torch

import bridge
from tests.support.messages import refusal, with_warnings

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

RUNS = json.loads((Path(__file__).parents[1] / "data/runs/lightning/counters.json").read_text())


def optimizers(run, step):
    manual = run["fit_loop"]["epoch_loop.manual_optimization.optim_step_progress"]["total"]["completed"]
    groups = [["a"], ["b"]] if manual else [["a", "b"]]
    return [
        {
            "state": {name: {"step": torch.tensor(float(step)), "sum": torch.ones(1)} for name in names},
            "param_groups": [{"params": names, "lr": 0.1}],
        }
        for names in groups
    ]


def moved(start, step, folder, **source):
    """The counters of `start` once its optimizer is at `step`, and the warnings."""
    weights = {"a": torch.ones(1), "b": torch.ones(1)}
    like = {
        "pytorch-lightning_version": "2.6.6",
        "epoch": start["epoch"],
        "global_step": start["global_step"],
        "state_dict": weights,
        "loops": {"fit_loop": start["fit_loop"]},
        "optimizer_states": optimizers(start, start["step"]),
        "lr_schedulers": [{"last_epoch": count, **start.get("scheduler", {})} for count in start["last_epochs"]],
    }
    torch.save(like, folder / "like.ckpt")
    states = optimizers(start, step)
    source |= {"model": weights, "optim": states if len(states) > 1 else states[0]}
    report = bridge.convert(
        source, folder / "out.ckpt", like=bridge.open(folder / "like.ckpt", whole=True), overwrite=True
    )
    saved = torch.load(folder / "out.ckpt")
    counters = {
        "step": step,
        "epoch": saved["epoch"],
        "global_step": saved["global_step"],
        "fit_loop": saved["loops"]["fit_loop"],
        "last_epochs": [scheduler["last_epoch"] for scheduler in saved["lr_schedulers"]],
    }
    return counters, " ".join(report.notes)


@pytest.mark.parametrize("title", RUNS)
def test_counters_move_as_in_an_unbroken_run(title, tmp_path):
    run = [saved for saved in RUNS[title] if saved["step"]]
    shows_its_length = [saved for saved in run if saved["global_step"] >= 3 * (2 if title == "manual" else 1)]
    for start, end in itertools.product(shows_its_length[:3], run[::-2]):
        if title == "skipped steps" and start["global_step"] - start["step"] != end["global_step"] - end["step"]:
            continue
        assert moved(start, end["step"], tmp_path)[0] == end


@pytest.mark.parametrize("title", ["epochs", "epochs, accumulated"])
def test_a_checkpoint_of_an_epochs_end_becomes_one_of_a_batchs_end(title, tmp_path):
    start = RUNS[f"{title}, at their ends"][0]
    for end in RUNS[title]:
        if end["step"] % 3:
            assert moved(start, end["step"], tmp_path) == (end, "")


def test_the_end_of_a_first_epoch_cannot_be_seen_coming(tmp_path):
    start, end = RUNS["epochs"][1], RUNS["epochs"][4]
    counters, said = moved(start, end["step"], tmp_path)
    assert counters["global_step"] == end["global_step"]
    assert counters["epoch"] != end["epoch"]
    assert "does not show how long an epoch is" in said
    assert "taken to step once in each epoch" in said

    given = {"loops": {"fit_loop": end["fit_loop"]}}
    assert moved(start, end["step"], tmp_path, **given)[0]["fit_loop"] == end["fit_loop"]


def test_batches_stay_where_the_accumulation_does_not_show(tmp_path):
    start = copy.deepcopy(RUNS["epochs, at their ends"][0])
    for span in start["fit_loop"]["epoch_loop.batch_progress"].values():
        if isinstance(span, dict):
            span.update(dict.fromkeys(span, 11))  # three steps, of four or of five batches
    counters, said = moved(start, 4, tmp_path)
    assert counters["global_step"] == 4
    assert counters["fit_loop"]["epoch_loop.batch_progress"] == start["fit_loop"]["epoch_loop.batch_progress"]
    assert "batches and epochs are not" in said


def test_schedulers_that_follow_something_else(tmp_path):
    start = RUNS["epochs"][4]
    assert "counts neither" in refusal(moved, {**start, "last_epochs": [2]}, 8, tmp_path)
    counters, said = moved({**start, "last_epochs": [1], "scheduler": {"num_bad_epochs": 0}}, 8, tmp_path)
    assert counters["last_epochs"] == [1]
    assert "ReduceLROnPlateau stays" in said


def test_a_chain_of_schedulers_may_go_by_epochs(tmp_path):
    moved(RUNS["epochs"][4], 5, tmp_path)
    like = torch.load(tmp_path / "like.ckpt") | {"lr_schedulers": [{"_schedulers": [{"last_epoch": 1}]}]}
    torch.save(like, tmp_path / "like.ckpt")
    source = {"model": like["state_dict"], "optim": optimizers(RUNS["epochs"][4], 8)[0]}
    bridge.convert(source, tmp_path / "chained.ckpt", like=bridge.open(tmp_path / "like.ckpt", whole=True))
    assert torch.load(tmp_path / "chained.ckpt")["lr_schedulers"] == [{"_schedulers": [{"last_epoch": 2}]}]


def test_what_cannot_be_moved_is_named(tmp_path):
    start = copy.deepcopy(RUNS["epochs"][4])
    start["fit_loop"]["state_dict"] = {"combined_loader": [{"index": 2}]}
    assert "data loaders is not moved" in moved(start, 8, tmp_path)[1]
    del start["fit_loop"]["epoch_loop.automatic_optimization.optim_progress"]
    assert "lacks the loops of Lightning 2" in refusal(moved, start, 8, tmp_path)


def sgd_run(saved, path):
    """A checkpoint of SGD, which keeps no step, with a scheduler that counts epochs."""
    weights = torch.nn.ParameterDict({"a": torch.ones(1)})
    optimizer = torch.optim.SGD(weights.named_parameters(), lr=0.1, momentum=0.9)
    weights["a"].grad = torch.ones(1)
    optimizer.step()
    checkpoint = {
        "pytorch-lightning_version": "2.6.6",
        "epoch": saved["epoch"],
        "global_step": saved["global_step"],
        "state_dict": weights.state_dict(),
        "loops": {"fit_loop": saved["fit_loop"]},
        "optimizer_states": [optimizer.state_dict()],
        "lr_schedulers": [{"last_epoch": saved["epoch"]}],
        "hyper_parameters": {"step": 30, "scheduler": {"last_epoch": -1}},
    }
    torch.save(checkpoint, path)
    return bridge.open(path, whole=True)


def in_optax(source, steps=0, **options):
    params = {"a": np.ones(1, np.float32)}
    transformation = optax.sgd(optax.constant_schedule(0.1), momentum=0.9)
    state = bridge.to_jax(source, like={"params": params, "opt_state": transformation.init(params)}, **options)
    for _ in range(steps):
        _, state["opt_state"] = transformation.update(params, state["opt_state"])
    return state


def test_sgd_takes_its_count_from_the_steps_and_not_from_the_epochs(tmp_path):
    start, end = RUNS["epochs"][4], RUNS["epochs"][7]
    run = sgd_run(start, tmp_path / "like.ckpt")
    bridge.convert(run, tmp_path / "orbax")
    for source in (run, tmp_path / "like.ckpt", tmp_path / "orbax"):
        state = in_optax(source, exclude=["loops", "global_step"], direction="to_jax")
        assert state["opt_state"][1].count == start["step"]

    bridge.convert(in_optax(run, end["step"] - start["step"]), tmp_path / "out.ckpt", like=run, lr=0.1)
    saved = torch.load(tmp_path / "out.ckpt")
    assert (saved["global_step"], saved["epoch"]) == (end["step"], end["epoch"])
    assert saved["hyper_parameters"] == {"step": 30, "scheduler": {"last_epoch": -1}}


def test_sgd_in_torchs_shape_moves_the_counters_to_its_global_step(tmp_path):
    start, end = RUNS["epochs"][4], RUNS["epochs"][7]
    like, source = sgd_run(start, tmp_path / "like.ckpt"), sgd_run(end, tmp_path / "source.ckpt")
    bridge.convert(source, tmp_path / "out.ckpt", like=like, exclude="loops")
    assert bridge.open(tmp_path / "out.ckpt", whole=True)["global_step"] == end["step"]
    batches = torch.load(tmp_path / "out.ckpt")["loops"]["fit_loop"]["epoch_loop.batch_progress"]
    assert batches == end["fit_loop"]["epoch_loop.batch_progress"]


def test_a_scheduler_behind_the_global_step_is_named_where_no_trainer_is_known(tmp_path):
    run = sgd_run(RUNS["epochs"][4], tmp_path / "like.ckpt")
    source = {key: run[key] for key in ("model", "optim", "scheduler", "global_step")}
    assert "If the scheduler counts epochs, exclude it" in with_warnings(in_optax, source)[1]
    assert in_optax(source, exclude="scheduler")["opt_state"][1].count == run["global_step"]


def test_counters_beside_an_optax_state_win_unless_they_were_only_carried_along(tmp_path):
    start, end = RUNS["epochs"][1], RUNS["epochs"][4]  # the first epoch ends between them, unseen
    run = sgd_run(start, tmp_path / "like.ckpt")
    state = in_optax(run, end["step"] - start["step"])

    given = {"loops": {"fit_loop": end["fit_loop"]}, "scheduler": {"last_epoch": 1}}
    report = bridge.convert(state | given, tmp_path / "given.ckpt", like=run, lr=0.1)
    saved = torch.load(tmp_path / "given.ckpt")
    assert (saved["loops"], saved["lr_schedulers"]) == (given["loops"], [given["scheduler"]])
    assert "The source's own loops" in " ".join(report.notes)

    bridge.convert(state | {"loops": run["loops"]}, tmp_path / "stale.ckpt", like=run, lr=0.1)
    batches = torch.load(tmp_path / "stale.ckpt")["loops"]["fit_loop"]["epoch_loop.batch_progress"]
    assert batches["total"]["processed"] == end["step"]
