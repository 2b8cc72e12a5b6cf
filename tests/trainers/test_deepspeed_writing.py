"""The folders that are written for DeepSpeed. scripts/trainers/resume_deepspeed.py has it resume from such folders."""

import shutil

import jax
import jax.numpy as jnp
import optax
import pytest
import torch

import bridge
from bridge.pipeline.checkpoints import open_checkpoint
from tests.support import stock
from tests.support.deepspeed import ODD_NAMES, RUNS, copied, edit, load, run
from tests.support.messages import refusal, with_warnings

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
TAG = "global_step3_universal"
UNTRAINED = ["count", "unused.nothing", "fixed.weight", "fixed.bias"]
RULES = [
    *(bridge.Rule(name, name.replace(".", "_")) for name in (*ODD_NAMES, *UNTRAINED)),
    bridge.Tie("twin.weight", "square.weight"),
]


def write(source, out, name, **options):
    return bridge.convert(source, out, like=bridge.open(run(name), whole=True), **options)


def stepped(name, steps, **options):
    """A run's state in Optax, some steps further on."""
    weights = bridge.to_jax(run(name), subtree="model", rules=RULES)
    transformation = bridge.to_optax(run(name), like=weights, rules=RULES, schedule=lambda _: 0.01, **options)
    like = {"params": weights, "opt_state": transformation.init(weights)}
    state = bridge.to_jax(run(name), like=like, rules=RULES)
    for _ in range(steps):
        gradients = jax.tree.map(jnp.ones_like, weights)
        updates, state["opt_state"] = transformation.update(gradients, state["opt_state"], state["params"])
        state["params"] = optax.apply_updates(state["params"], updates)
    return state


@pytest.mark.parametrize(
    "name", ["zero1-bf16-optimizer", "zero2-fp16-warmup", "zero2-sgd", "zero3", "zero3-cpu-adam", "universal-zero3"]
)
def test_through_orbax_and_back_to_the_same_tree(name, tmp_path):
    bridge.convert(run(name), tmp_path / "orbax")
    write(tmp_path / "orbax", tmp_path / "back", name)
    back, warnings = with_warnings(bridge.to_torch, tmp_path / "back")
    stock.assert_identical(back, bridge.to_torch(run(name)))
    assert not warnings
    assert (tmp_path / "back/latest_universal").read_text() == TAG


def test_the_files_are_those_of_deepspeeds_own_converter(tmp_path):
    _, warnings = with_warnings(write, run("zero1"), tmp_path / "out", "zero1")
    assert "load_universal" in warnings and "blocks.0.up.bias will be as the training script" in warnings
    ours, theirs = tmp_path / "out" / TAG, run("universal-zero1") / TAG
    slots = {file.relative_to(theirs) for file in theirs.glob("zero/*/*.pt") if (file.parent / "step.pt").exists()}
    assert slots == {file.relative_to(ours) for file in ours.glob("zero/*/*.pt")}
    for file in slots:
        stock.assert_same_tensors(stock.tensors([load(ours / file)]), stock.tensors([load(theirs / file)]))

    one, other = (load(folder / "zero/optimizer_state.pt") for folder in (ours, theirs))
    assert one["param_groups"] == other["param_groups"] and vars(one["loss_scaler"]) == vars(other["loss_scaler"])
    one, other = (load(folder / "mp_rank_00_model_states.pt") for folder in (ours, theirs))
    for frozen in ("frozen_param_shapes", "frozen_param_fragments"):  # which stage 1 does not list
        assert list(one.pop(frozen)) == ["blocks.0.up.bias"] and other.pop(frozen) is None
    stock.assert_identical(dict(sorted(one.items())), dict(sorted(other.items())))


def test_stage_3_is_given_no_setting_of_one_group_and_no_step_to_share(tmp_path):
    write(run("zero3-net"), tmp_path / "out", "zero3-net")
    optimizer = load(tmp_path / "out" / TAG / "zero/optimizer_state.pt")["optimizer_state_dict"]
    settings, step = optimizer["param_groups"][0], optimizer["state"][0]["step"]
    assert "weight_decay" not in settings and settings["lr"] == pytest.approx(0.00925)
    assert settings["fused"] and step == 3 and step.dtype == torch.float64
    module = load(tmp_path / "out" / TAG / "zero_pp_rank_0_mp_rank_00_model_states.pt")["module"]
    assert module["shift"].shape == (11,) and module["embed.weight"].shape == (0,)


@pytest.mark.parametrize(
    ("name", "options"), [("zero3", {}), ("zero3-cpu-adam", {}), ("zero2-fused-adam", {"decoupled": True})]
)
def test_counters_move_with_optax(name, options, tmp_path):
    state = stepped(name, 2, **options)
    write(state, tmp_path / "out", name, rules=RULES, lr=0.005)
    folder = tmp_path / "out/global_step5_universal"
    saved = load(folder / "mp_rank_00_model_states.pt")
    assert (saved["global_steps"], saved["global_samples"], saved["step"], saved["epoch"]) == (5, 30, 5, 0)
    assert saved["lr_scheduler"]["last_epoch"] == 5 and set(saved["lr_scheduler"]["_last_lr"]) == {0.005}

    master = load(folder / "zero/square.weight/fp32.pt")["param"]
    assert (master.numpy() == state["params"]["square_weight"]).all()
    for tied in ("square.weight", "twin.weight"):
        assert torch.equal(saved["module"][tied], master.to(saved["module"][tied].dtype))
    step, old = load(folder / "zero/cube/step.pt"), bridge.to_torch(run(name))["optim"]["state"]["cube"]["step"]
    assert step == 5 and type(step) is type(old)


def test_deepspeeds_own_scheduler_moves_and_needs_its_rate(tmp_path):
    like = copied("zero2-fp16-warmup", tmp_path)
    edit(like, "*/*model*", lambda saved: saved.update(global_steps=7, skipped_steps=4, global_samples=42))
    state = stepped("zero2-fp16-warmup", 2)
    assert "lr=" in refusal(bridge.convert, state, tmp_path / "out", like=bridge.open(like), rules=RULES)
    bridge.convert(state, tmp_path / "out", like=bridge.open(like), rules=RULES, lr=0.005)
    back = bridge.to_torch(tmp_path / "out")
    assert (back["global_steps"], back["skipped_steps"], back["global_samples"]) == (9, 4, 54)
    assert back["scheduler"] == {"last_batch_iteration": 4}
    assert [group["lr"] for group in back["optim"]["param_groups"]] == [0.005, 0.005]


def test_lightnings_counters_in_the_client_state_move_too(tmp_path):
    keys = ["pytorch-lightning_version", "epoch", "global_step", "loops", "lr_schedulers"]
    client = bridge.to_torch(RUNS.parent / "lightning/objects.ckpt", include=keys)
    like = copied("zero3", tmp_path)
    edit(like, "*/*model*", lambda saved: saved.update(client, lr_scheduler=None))
    bridge.convert(stepped("zero3", 1), tmp_path / "out", like=bridge.open(like), rules=RULES, lr=0.005)
    moved = bridge.to_torch(tmp_path / "out")["client_state"]
    progress = moved["loops"]["fit_loop"]["epoch_loop.automatic_optimization.optim_progress"]
    assert moved["global_step"] == progress["optimizer"]["step"]["total"]["completed"] == 4
    assert moved["lr_schedulers"][0]["last_epoch"] == 4


def test_a_run_of_one_stage_goes_into_a_like_of_another(tmp_path):
    write(run("zero1"), tmp_path / "out", "zero3-net")
    back, source = bridge.to_torch(tmp_path / "out"), bridge.to_torch(run("zero1"))
    stock.assert_identical(back["optim"]["state"], source["optim"]["state"])


def test_what_deepspeed_could_not_resume_is_refused(tmp_path):
    out = tmp_path / "out"
    like = open_checkpoint(run("zero3"))
    for lacking in ("optim", "scheduler", "global_steps"):
        tree = {key: value for key, value in like.tree.items() if key != lacking}
        assert f"{lacking}: DeepSpeed cannot resume" in refusal(like.layout, tree)
    assert "ema: a DeepSpeed checkpoint has no place" in refusal(like.layout, like.tree | {"ema": 1})

    state = bridge.to_torch(run("zero3"))
    state["model"]["twin.weight"] = state["model"]["twin.weight"] + 1
    assert "twin.weight" in refusal(write, state, out, "zero3")
    state = bridge.to_torch(run("zero3"))
    state["optim"]["state"]["cube"]["step"] += 1
    assert "one step for all" in refusal(write, state, out, "zero3")
    assert not out.exists()


def test_a_tag_of_the_users_own_is_kept(tmp_path):
    like = copied("zero3", tmp_path)
    (like / "global_step3").rename(like / "checkpoint")
    (like / "latest").write_text("checkpoint")
    bridge.convert(like, tmp_path / "out", like=bridge.open(like))
    assert (tmp_path / "out/latest_universal").read_text() == "checkpoint"


def test_overwriting_replaces_one_step_and_never_several(tmp_path):
    out = copied("zero2-sgd", tmp_path)
    (out / "notes.md").write_text("stays")
    for _ in range(2):
        write(run("zero3"), out, "zero3", overwrite=True)
        assert sorted(file.name for file in out.iterdir()) == [TAG, "latest_universal", "notes.md"]
    shutil.copytree(run("zero3") / "global_step3", out / "best")
    assert "several steps" in refusal(write, run("zero3"), out, "zero3", overwrite=True)


@pytest.mark.parametrize("name", ["zero0", "zero0-bf16"])
def test_without_zero_the_one_file_is_written_as_it_was(name, tmp_path):
    write(run(name), tmp_path / "out", name, rules=[bridge.Sections(param_names=ODD_NAMES)])
    ours, theirs = (load(top / "global_step3/mp_rank_00_model_states.pt") for top in (tmp_path / "out", run(name)))
    stock.assert_identical(dict(sorted(ours.items())), dict(sorted(theirs.items())))
    assert (tmp_path / "out/latest").read_text() == "global_step3"


def test_masters_that_have_no_names_are_not_written(tmp_path):
    assert "param_names" in refusal(write, run("zero0-bf16"), tmp_path / "out", "zero0-bf16")


def test_a_scalar_parameter_gets_the_axis_that_stages_1_and_2_cut(tmp_path):
    write(run("zero3"), tmp_path / "out", "zero3")
    for key in ("fp32", "exp_avg", "exp_avg_sq"):
        assert load(tmp_path / "out" / TAG / f"zero/gain/{key}.pt")["param"].shape == (1,)
    assert bridge.open(tmp_path / "out")["model"]["gain"].shape == ()


def test_a_group_that_leaves_a_rank_only_padding_is_warned_of(tmp_path):
    _, warnings = with_warnings(write, run("zero2-sgd"), tmp_path / "odd", "zero2-sgd")
    assert "Group 1 has 1 element, so the last of 3 ranks gets none" in warnings and "Group 0" not in warnings
    assert "gets none" not in with_warnings(write, run("zero1"), tmp_path / "net", "zero1")[1]


@pytest.mark.parametrize("overflowed", [0, 3])
def test_counters_move_on_from_a_like_whose_optimizer_has_not_stepped(overflowed, tmp_path):
    def unstepped(saved):
        saved.update(global_steps=overflowed, skipped_steps=overflowed, global_samples=6 * overflowed, step=overflowed)
        saved["lr_scheduler"].update(last_epoch=0, _step_count=1)

    like = copied("zero3", tmp_path)
    edit(like, "*/*model*", unstepped)
    edit(like, "*/*optim*", lambda saved: saved["optimizer_state_dict"]["optimizer_state_dict"]["state"].clear())
    _, warnings = with_warnings(bridge.convert, stepped("zero3", 1), tmp_path / "out", like=like, rules=RULES, lr=0.005)
    back = bridge.to_torch(tmp_path / "out")
    assert (back["global_steps"], back["client_state"]["step"]) == (overflowed + 4, overflowed + 4)
    assert back["scheduler"]["last_epoch"] == 4
    assert back["global_samples"] == (42 if overflowed else 0)
    assert ("global_samples stays" in warnings) == (not overflowed)
    assert "resume at stage 1 or 2" in warnings


def test_an_output_with_a_stale_or_lost_file_is_refused(tmp_path):
    write(run("zero3"), tmp_path / "old", "zero3")
    write(stepped("zero3", 1), tmp_path / "new", "zero3", rules=RULES, lr=0.005)
    shutil.copy(tmp_path / "old" / TAG / "zero/optimizer_state.pt", tmp_path / "new/global_step4_universal/zero")
    assert "optimizer_state.pt is at another step" in refusal(bridge.open, tmp_path / "new")
    (tmp_path / "old" / TAG / "mp_rank_00_model_states.pt").unlink()
    assert ": mp_rank_00_model_states.pt is missing" in refusal(bridge.open, tmp_path / "old")


def test_a_buffer_with_two_names_is_offered_to_the_loader_under_its_first(tmp_path):
    def share(saved):
        saved["module"]["twin.count"] = saved["module"]["count"]
        saved["buffer_names"].append("twin.count")

    like = copied("zero3", tmp_path)
    edit(like, "*/*model*", share)
    for out in (tmp_path / "once", tmp_path / "twice"):
        bridge.convert(like, out, like=like)
        for file in out.glob("*/*model_states.pt"):
            assert {"count", "twin.count"} & load(file)["module"].keys() == {"count"}
        assert bridge.verify(like, out).ok and bridge.to_torch(out)["model"]["twin.count"] == 7
        like = out
