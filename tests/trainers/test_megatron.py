"""Checkpoints that megatron-core wrote, read whole and written back. scripts/trainers/make_megatron.py makes them."""

import argparse
import io
import pickle
import shutil
import types
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
import torch
from torch.distributed import checkpoint as dcp

import bridge
from bridge.planning.selection import Selection
from tests.support.messages import refusal, with_warnings

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

RUNS = Path(__file__).parents[1] / "data/runs/megatron"
MASTERS, DISTRIBUTED = RUNS / "masters", RUNS / "distributed"
COMMON = "common_state/shard_0_1"
PROJECTION = "decoder.layers.self_attention.linear_proj.weight"  # each layer's is square
FROZEN = "embedding.position_embeddings.weight"
GROUPS = bridge.Sections(param_groups=[["*"], ["*.bias", "*norm*"]])
RULES = [
    bridge.Rule("embedding.{kind}.weight", "{kind}"),
    bridge.Rule("decoder.final_layernorm.{part}", "final_norm/{part}"),
    bridge.Rule("decoder.layers.{block}.{layer}.weight", "{block}/{layer}/kernel", "n o i -> n i o"),
    bridge.Rule("decoder.layers.{block}.{layer}.bias", "{block}/{layer}/bias"),
    bridge.Rule("decoder.layers.{block}.{layer}.layer_norm_{part}", "{block}/{layer}/norm/{part}"),
]
both_layouts = pytest.mark.parametrize("folder", [MASTERS, DISTRIBUTED], ids=lambda folder: folder.name)


class Unpickler(pickle.Unpickler):
    def find_class(self, module, name):
        return (
            (lambda *args: (module, name, args)) if module.startswith("megatron") else super().find_class(module, name)
        )


def unpickled(file):
    return torch.load(
        file, weights_only=False, pickle_module=types.SimpleNamespace(Unpickler=Unpickler, __name__="pickle")
    )


class Planner(dcp.DefaultLoadPlanner):
    def load_bytes(self, read_item, value):
        self.original_state_dict[read_item.dest_index.fqn] = unpickled(value)


def load(folder):
    """The DCP's entries by their flat keys, and the common state, by torch's own readers."""
    entries = {}
    for key, entry in dcp.FileSystemReader(folder).read_metadata().state_dict_metadata.items():
        is_tensor = isinstance(entry, dcp.TensorStorageMetadata)
        entries[key] = torch.empty(entry.size, dtype=entry.properties.dtype) if is_tensor else io.BytesIO()
    dcp.load(entries, checkpoint_id=folder, planner=Planner(flatten_state_dict=False), no_dist=True)
    return entries, entries.pop(COMMON)[0] if COMMON in entries else unpickled(folder / "common.pt")


def described(value):
    """Every type, value and bit."""
    if torch.is_tensor(value):
        return value.dtype, value.shape, value.reshape(-1).view(torch.uint8).numpy().tobytes()
    if isinstance(value, dict):
        return {key: described(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value), list(map(described, value))
    return type(value), described(vars(value)) if isinstance(value, argparse.Namespace) else value


def whole(path):
    return bridge.open(path, whole=True)


def with_common(folder, change):
    """A copy of MASTERS, whose common.pt is changed."""
    shutil.copytree(MASTERS, folder)
    common = unpickled(folder / "common.pt")
    change(common)
    torch.save(common, folder / "common.pt")
    return folder


def in_optax(source, steps=0, rules=(*RULES, GROUPS), transformation=None):
    """The run as parameters and an Optax state, so many steps later."""
    params = bridge.to_jax(whole(source)["model"], rules=RULES, dtype="float32")
    transformation = transformation or bridge.to_optax(source, rules=rules, decoupled=True)
    state = bridge.to_jax(source, like={"params": params, "opt_state": transformation.init(params)}, rules=rules)
    update = jax.jit(transformation.update)
    for _ in range(steps):
        _, state["opt_state"] = update(jax.tree.map(np.ones_like, params), state["opt_state"], state["params"])
    return state


@pytest.mark.parametrize(("folder", "master"), [(MASTERS, "fp32_param"), (DISTRIBUTED, "param")], ids=["old", "new"])
def test_the_whole_state_has_masters_and_slots_by_name(folder, master):
    entries, _ = load(folder)
    state = whole(folder)
    assert state["model"][FROZEN].dtype.name == "bfloat16"
    assert set(state["model"]) - set(state["optim"]["state"]) == {FROZEN}
    for name, slots in state["optim"]["state"].items():
        assert np.array_equal(state["model"][name], entries[f"optimizer.state.{master}.{name}"])
        assert np.array_equal(slots["exp_avg_sq"], entries[f"optimizer.state.exp_avg_sq.{name}"])
        assert slots["step"][...] == 3
    assert not np.array_equal(state["model"][PROJECTION], entries[PROJECTION].float())
    assert (state["iteration"], state["scheduler"]["num_steps"], state["args"]["global_batch_size"]) == (3, 6, 2)


@pytest.mark.parametrize(
    ("folder", "rules"),
    [(MASTERS, ()), (MASTERS, [*RULES, GROUPS]), (DISTRIBUTED, RULES)],
    ids=["as it is", "grouped", "renamed"],
)
def test_a_run_comes_back_from_orbax_identical(folder, rules, tmp_path):
    bridge.convert(whole(folder), tmp_path / "orbax", rules=rules)
    shutil.copytree(MASTERS, tmp_path / "back")
    report = bridge.convert(tmp_path / "orbax", tmp_path / "back", like=whole(folder), overwrite=True)
    assert report.format == "megatron"
    assert described(load(tmp_path / "back")) == described(load(folder))
    assert (tmp_path / "back/metadata.json").read_bytes() == (folder / "metadata.json").read_bytes()
    assert (tmp_path / "back/common.pt").exists() == (folder / "common.pt").exists()
    assert bridge.verify(whole(folder), whole(tmp_path / "back")).ok


@both_layouts
def test_steps_in_optax_move_the_counters(folder, tmp_path):
    state = in_optax(folder, steps=2)
    bridge.convert(state, tmp_path / "back", like=whole(folder), rules=RULES, lr=0.005)
    (entries, common), (old_entries, _) = load(tmp_path / "back"), load(folder)
    assert (common["iteration"], common["opt_param_scheduler"]["num_steps"]) == (5, 10)
    assert (common["args"].consumed_train_samples, common["num_floating_point_operations_so_far"]) == (10, 5000)
    inner = common["optimizer"]["optimizer"]
    steps = [inner["state"]["common_step"]] if folder == MASTERS else [group["step"] for group in inner["param_groups"]]
    assert {float(step) for step in steps} == {5}
    assert not any("params" in group for group in inner["param_groups"])
    moment = f"optimizer.state.exp_avg.{PROJECTION}"
    torch.testing.assert_close(entries[moment], 0.81 * old_entries[moment] + 0.19)
    assert described(entries[PROJECTION]) == described(old_entries[PROJECTION])


def decay_of(source, rules):
    """How far a weight and a bias move with no gradient and no moments, as a share of their values."""
    params = jax.tree.map(np.ones_like, bridge.to_jax(whole(source)["model"], rules=RULES, dtype="float32"))
    transformation = bridge.to_optax(source, rules=rules)
    updates, _ = transformation.update(jax.tree.map(np.zeros_like, params), transformation.init(params), params)
    return [float(updates["mlp"]["linear_fc1"][name].min()) for name in ("kernel", "bias")]


def test_multipliers_are_warned_of_only_if_the_groups_do_not_show_them(tmp_path):
    def slower(common):
        common["optimizer"]["optimizer"]["param_groups"][1]["lr_mult"] = 0.5

    assert "_mult" not in with_warnings(in_optax, MASTERS)[1]
    assert "has lr_mult" in with_warnings(in_optax, with_common(tmp_path / "slower", slower))[1]


def test_the_members_of_groups_that_differ_are_asked_for():
    said = refusal(bridge.to_optax, MASTERS, rules=RULES)
    assert "'weight_decay': 0.1" in said
    assert "Sections(param_groups=" in said
    assert decay_of(MASTERS, [*RULES, GROUPS]) == pytest.approx([-0.1 * 0.00925, 0])
    for globs, fault in [
        ([["*"]], "has 2 groups"),
        ([["*.weight"], ["*.bias"]], "in 0 groups"),
        ([["*.weight"], ["*.bias", "*norm*"]], "in 2 groups"),
        ([["*"], ["*.biass"]], "matches no parameter"),
    ]:
        assert fault in refusal(bridge.to_optax, MASTERS, rules=[*RULES, bridge.Sections(param_groups=globs)])


def test_common_state_in_the_dcp_is_not_taken_for_the_optimizer(tmp_path):
    entries, common = load(MASTERS)
    del common["args"]
    common["optimizer"] = common["optimizer"]["optimizer"]  # as the float32 optimizer has it
    bridge.convert(entries | {COMMON: [common]}, tmp_path / "run", to="dcp")
    shutil.copy(MASTERS / "metadata.json", tmp_path / "run")
    assert decay_of(tmp_path / "run", [*RULES, GROUPS]) == pytest.approx([-0.1 * 0.00925, 0])


def test_members_can_be_given_in_a_rules_file(tmp_path):
    (tmp_path / "rules.toml").write_text('[sections]\nparam_groups = [["*"], ["*.bias", "*norm*"]]')
    assert list(bridge.Rules.load(tmp_path / "rules.toml")) == [GROUPS]
    assert "a list of globs for each group" in refusal(bridge.Sections, param_groups=["*", "*.bias"])


def test_groups_that_are_alike_need_no_members(tmp_path):
    def level(common):
        common["optimizer"]["optimizer"]["param_groups"][1]["weight_decay"] = 0.1

    assert decay_of(with_common(tmp_path / "run", level), RULES) == pytest.approx([-0.1 * 0.00925] * 2)


def test_moments_go_to_a_transformation_of_the_users_without_members():
    rules = [*RULES, bridge.Keep(jax="opt_state/*/position_embeddings")]
    state, said = with_warnings(in_optax, MASTERS, rules=rules, transformation=optax.adamw(0.01))
    moment = load(MASTERS)[0][f"optimizer.state.exp_avg.{PROJECTION}"]
    assert np.array_equal(state["opt_state"][0].mu["self_attention"]["linear_proj"]["kernel"], moment.mT)
    assert state["opt_state"][0].count == 3
    assert "which of its groups" in said


@pytest.mark.parametrize("rules", [RULES, [*RULES, GROUPS]], ids=["ungrouped", "grouped"])
def test_a_fused_adam_has_its_step_in_its_groups(rules, tmp_path):
    def fuse(common):
        inner = common["optimizer"]["optimizer"]
        inner["state"] = {}
        kept = ("lr", "betas", "eps", "weight_decay", "wd_mult")
        inner["param_groups"] = [
            {key: group[key] for key in kept} | {"bias_correction": True, "step": 3} for group in inner["param_groups"]
        ]

    folder = with_common(tmp_path / "run", fuse)
    bridge.convert(in_optax(folder, steps=2), tmp_path / "back", like=whole(folder), rules=rules)
    _, common = load(tmp_path / "back")
    assert [group["step"] for group in common["optimizer"]["optimizer"]["param_groups"]] == [5, 5]
    assert common["iteration"] == 5


def test_samples_are_not_moved_while_the_batch_size_changes(tmp_path):
    folder = with_common(
        tmp_path / "run", lambda common: setattr(common["args"], "rampup_batch_size", ["1", "1", "99"])
    )
    state = in_optax(folder, steps=2)
    report = bridge.convert(state, tmp_path / "back", like=whole(folder), rules=RULES)
    assert "args.consumed_train_samples and scheduler.num_steps cannot be moved" in " ".join(report.notes)
    assert load(tmp_path / "back")[1]["opt_param_scheduler"]["num_steps"] == 6

    bridge.convert(state | {"scheduler": {"num_steps": 9}}, tmp_path / "set", like=whole(folder), rules=RULES)
    assert load(tmp_path / "set")[1]["opt_param_scheduler"]["num_steps"] == 9


def test_a_runs_folder_stands_for_its_latest_iteration(tmp_path):
    run = tmp_path / "run"
    shutil.copytree(MASTERS, run / "iter_0000003")
    torch.save(
        {"step": torch.tensor(3), "consumed_train_samples": torch.tensor(6)}, run / "iter_0000003/train_state.pt"
    )
    (run / "latest_checkpointed_iteration.txt").write_text("3\n")
    state = in_optax(run, steps=2)
    for overwrite in (False, True):
        bridge.convert(state, tmp_path / "back", like=bridge.open(run), rules=RULES, overwrite=overwrite)
    assert (tmp_path / "back/latest_checkpointed_iteration.txt").read_text() == "5"
    assert load(tmp_path / "back/iter_0000005")[1]["iteration"] == 5
    for name in ("latest_train_state.pt", "iter_0000005/train_state.pt"):
        assert torch.load(tmp_path / "back" / name) == {"step": 5, "consumed_train_samples": 10}

    shutil.copytree(MASTERS, run / "iter_0000002")
    assert "iter_0000002" in with_warnings(bridge.open, run)[1]
    like = bridge.open(tmp_path / "back")
    assert "several steps" in refusal(bridge.convert, state, run, like=like, rules=RULES, overwrite=True)
    for text, fault in [
        ("2", "holds the iteration 3"),
        ("7", "iter_0000007, which is missing"),
        ("../x", "no iteration"),
    ]:
        (run / "latest_checkpointed_iteration.txt").write_text(text)
        assert fault in refusal(bridge.open, run)


def test_an_iteration_that_megatron_would_not_find_is_warned_of(tmp_path):
    def said(name, like=MASTERS):
        return " ".join(bridge.convert(whole(MASTERS), tmp_path / name, like=whole(like), overwrite=True).notes)

    tracker = tmp_path / "run/latest_checkpointed_iteration.txt"
    assert not said("any-name")
    assert "needs it in iter_0000003" in said("iter_0000005")
    assert "its files are of two saves" in with_warnings(whole, tmp_path / "iter_0000005")[1]
    assert f"write 3 in {tracker}" in said("run/iter_0000003")
    tracker.write_text("2")
    assert f"write 3 in {tracker}" in said("run/iter_0000003")
    tracker.write_text("3\n")
    assert not said("run/iter_0000003")
    assert "with the iteration inside it" in said("other/iter_0000003", like=tmp_path / "run")


def test_sgd_takes_its_count_from_the_iteration(tmp_path):
    def as_sgd(common):
        inner = common["optimizer"]["optimizer"]
        inner["state"] = {}
        inner["param_groups"] = [{"lr": 0.1, "momentum": 0.0, "dampening": 0, "nesterov": False, "weight_decay": 0.0}]

    run = bridge.to_torch(whole(with_common(tmp_path / "sgd", as_sgd)), exclude=["*.exp_avg", "*.exp_avg_sq"])
    params = bridge.to_jax(run["model"])
    like = {"params": params, "opt_state": optax.sgd(optax.constant_schedule(0.1)).init(params)}
    assert bridge.to_jax(run, like=like)["opt_state"][1].count == 3


def test_a_plain_copy_keeps_objects_whole_and_names_what_it_leaves(tmp_path):
    report = bridge.convert(MASTERS, tmp_path / "copy", to="dcp")
    assert "common.pt, metadata.json" in report.notes[0]
    shutil.copy(MASTERS / "common.pt", tmp_path / "copy")
    assert described(load(tmp_path / "copy")) == described(load(MASTERS))
    assert any(key.startswith("rng_state/shard_") for key in load(MASTERS)[0])


def test_flat_buckets_are_refused_by_name(tmp_path):
    def in_buckets(common):
        common["optimizer"]["param_state_sharding_type"] = "dp_reshardable"

    said = refusal(whole, with_common(tmp_path / "run", in_buckets))
    assert "dp_reshardable" in said
    assert "--dist-ckpt-optim-fully-reshardable" in said
    assert PROJECTION in bridge.to_torch(tmp_path / "run", exclude="optimizer")


@pytest.mark.parametrize("part", ["optim", f"optim.state.{PROJECTION}", "scheduler", "objects", f"model.{FROZEN}"])
def test_what_a_run_needs_cannot_be_left_out(part):
    run = whole(MASTERS).opening.checkpoint
    assert "cannot resume" in refusal(run.layout, Selection(exclude=[part]).apply(run.tree).tree)


@pytest.mark.parametrize("name", ["metadata.json", "common.pt", ".metadata", "__0_1.distcp"])
def test_a_folder_that_lacks_a_file_gives_no_result(name, tmp_path):
    folder = shutil.copytree(MASTERS, tmp_path / "iter_0000003")
    (folder / name).unlink()
    assert name in refusal(lambda: bridge.convert(whole(folder), tmp_path / "out"))


def test_another_backend_is_refused_by_name(tmp_path):
    folder = shutil.copytree(MASTERS, tmp_path / "run")
    (folder / "metadata.json").write_text('{"sharded_backend": "zarr"}')
    assert "format zarr" in refusal(whole, folder)
