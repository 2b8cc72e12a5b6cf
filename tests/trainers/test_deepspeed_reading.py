"""DeepSpeed's folders, against the values that its live engine gave. scripts/trainers/make_deepspeed.py made them."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import bridge
from tests.support import stock
from tests.support.deepspeed import ODD_NAMES, RUNS, copied, edit, run, tensors_of
from tests.support.messages import refusal, with_warnings

ZERO = [
    *("zero1", "zero1-bf16-optimizer", "zero2-shuffled", "zero2-fp16-warmup", "zero2-sgd", "zero2-fused-adam"),
    *("zero2-11-ranks", "zero3", "zero3-net", "zero3-cpu-adam", "universal-zero1", "universal-zero3"),
]
TAG = "global_step3"


def expected(name):
    return load_file(RUNS / name / "expected.safetensors")


def partition(folder, rank):
    (file,) = folder.glob(f"{TAG}/*pp_rank_{rank}_*optim_states.pt")
    return file


@pytest.mark.parametrize("name", ZERO)
def test_the_bits_are_the_live_engines(name):
    state, warnings = with_warnings(bridge.to_torch, run(name))
    stock.assert_same_tensors(tensors_of(state), expected(name))
    assert not warnings
    assert {float(slots.get("step", 3)) for slots in state["optim"]["state"].values()} == {3}
    assert state["global_steps"] == 3
    assert state["client_state"] == {"epoch": 0, "step": 3, "seen": {1: (2, "three")}}


def test_the_masters_are_not_the_rounded_copy():
    module = torch.load(run("zero1") / TAG / "mp_rank_00_model_states.pt")["module"]
    assert not torch.equal(module["embed.weight"].float(), expected("zero1")["model.embed.weight"])


@pytest.mark.parametrize("name", ["zero2-shuffled", "zero3", "universal-zero3"])
def test_groups_have_names_and_ties_are_one_tensor(name):
    state = bridge.to_torch(run(name))
    groups = [group for group in state["optim"]["param_groups"] if group["params"]]
    assert {group["weight_decay"]: set(group["params"]) for group in groups} == {0.1: set(ODD_NAMES[:3]), 0: {"gain"}}
    assert state["model"]["twin.weight"].data_ptr() == state["model"]["square.weight"].data_ptr()
    assert len({slots["step"].data_ptr() for slots in state["optim"]["state"].values()}) == len(ODD_NAMES)
    assert state["scheduler"]["last_epoch"] == 3


@pytest.mark.parametrize("name", ["zero2-11-ranks", "zero3"])
def test_a_part_of_a_parameter_and_its_transpose(name, tmp_path):
    cube = expected(name)["model.cube"]
    assert (bridge.open(run(name))["model"]["cube"][1:6, 1:, 2:4] == cube[1:6, 1:, 2:4].numpy()).all()
    rule = bridge.Rule("cube", "cube", "a b c -> c a b")
    moved = bridge.to_jax(run(name), subtree="model", include="cube", rules=[rule])
    assert (moved["cube"] == cube.permute(2, 0, 1).numpy()).all()


def test_the_tag_folder_and_the_other_steps(tmp_path):
    folder = copied("zero2-sgd", tmp_path)
    shutil.copytree(run("zero3") / TAG, folder / "best")
    state, warnings = with_warnings(bridge.to_torch, folder)
    stock.assert_same_tensors(tensors_of(state), expected("zero2-sgd"))
    assert "To read best, name its folder" in warnings
    stock.assert_same_tensors(tensors_of(bridge.to_torch(folder / "best")), expected("zero3"))


@pytest.mark.parametrize("text", ["../zero3", "", ".", f"{TAG}/../{TAG}", str(run("zero3") / TAG)])
def test_latest_is_a_name_and_no_path(text, tmp_path):
    folder = copied("zero3", tmp_path)
    (folder / "latest").write_text(text)
    assert "no name of a folder" in refusal(bridge.open, folder)


def test_latest_names_a_step_that_is_gone(tmp_path):
    folder = copied("zero3", tmp_path)
    (folder / "latest").write_text("global_step9\n")
    assert f"Name one of the steps that are there: {TAG}" in refusal(bridge.open, folder)


def test_lightnings_folder_opens_and_another_file_is_named(tmp_path):
    folder = copied("zero3", tmp_path).rename(tmp_path / "last.ckpt")
    (folder / TAG).rename(folder / "checkpoint")
    (folder / "latest").write_text("checkpoint")
    torch.save({"step": 3}, folder / "sampler.pkl")
    state, warnings = with_warnings(bridge.to_torch, folder)
    stock.assert_same_tensors(tensors_of(state), expected("zero3"))
    assert "sampler.pkl" in warnings


def test_what_was_read_as_plain_files_still_is(tmp_path):
    folder = copied("zero1", tmp_path)
    file = folder / TAG / "mp_rank_00_model_states.pt"
    state, warnings = with_warnings(bridge.to_torch, file)
    stock.assert_same_tensors(state["module"], torch.load(file)["module"])
    assert "Name the folder" in warnings
    assert "module" in bridge.open(run("zero0") / TAG)

    torch.save({"gathered": torch.ones(2)}, folder / "pytorch_model.bin")
    state, warnings = with_warnings(bridge.to_torch, folder)
    assert list(state) == ["gathered"] and "--whole" in warnings
    assert "optim" in bridge.open(folder, whole=True)


def test_a_step_that_has_lost_all_its_partitions(tmp_path):
    folder = copied("zero1", tmp_path)
    for rank in range(3):
        partition(folder, rank).unlink()
    message = refusal(bridge.open, folder)
    assert "none of ZeRO's" in message and "Name its mp_rank_00_model_states.pt" in message
    assert "embed.weight" in bridge.open(folder / TAG / "mp_rank_00_model_states.pt")["module"]
    assert "none of ZeRO's" in with_warnings(bridge.to_torch, folder / TAG)[1]


@pytest.mark.parametrize("name", ["zero2-11-ranks", "zero3", "zero3-cpu-adam", "universal-zero3"])
def test_no_file_can_be_lost_or_cut_short(name, tmp_path):
    folder = copied(name, tmp_path)
    for file in sorted(folder.rglob("*.pt")):
        content = file.read_bytes()
        file.write_bytes(content[:-30])
        assert file.name in refusal(bridge.open, folder)
        file.unlink()
        assert file.name in refusal(bridge.open, folder)
        file.write_bytes(content)


@pytest.mark.parametrize("name", ["zero2-shuffled", "zero3"])
def test_a_flipped_bit_shows_though_the_partition_has_padding(name, tmp_path):
    folder = copied(name, tmp_path)
    content = bytearray(partition(folder, 2).read_bytes())
    last = expected(name)["optim.state.square.weight.exp_avg"][-1, -1]
    content[content.index(last.numpy().tobytes())] ^= 1
    partition(folder, 2).write_bytes(content)
    assert "checksum" in refusal(bridge.to_torch, folder)
    assert not bridge.verify(folder).ok


def later_step(saved):
    saved["optimizer_state_dict"]["base_optimizer_state"]["state"][1]["step"] += 1


def later_rate(saved):
    saved["optimizer_state_dict"]["base_optimizer_state"]["param_groups"][0]["lr"] /= 2


def later_weights(saved):
    saved["global_steps"] += 1
    saved["module"]["cube"] += 1


def later_scheduler(saved):
    saved["global_steps"] += 1
    saved["lr_scheduler"]["_last_lr"][0] /= 2


def other_shape(saved):
    saved["param_shapes"][0]["square.bias"] = torch.Size([50])


@pytest.mark.parametrize(
    ("name", "files", "change", "words"),
    [
        ("zero2-shuffled", "*rank_1_*optim*", later_step, "differ in their step"),
        ("zero2-sgd", "*rank_2_*optim*", later_rate, "differ in their learning rate"),
        ("zero2-shuffled", "*model*", later_weights, "two saves"),
        ("zero2-sgd", "*model*", later_weights, "two saves"),
        ("zero3", "*rank_2_*model*", later_scheduler, "differ in global_steps"),
        ("zero3", "*model*", later_scheduler, "two saves"),
        ("zero3", "*model*", other_shape, "the shapes ask for"),
        ("zero2-shuffled", "*model*", other_shape, "the shapes ask for"),
    ],
)
def test_files_of_two_saves_are_refused(name, files, change, words, tmp_path):
    folder = copied(name, tmp_path)
    edit(folder / TAG, files, change)
    assert words in refusal(bridge.open, folder)


def test_a_universal_checkpoint_that_its_converter_scrambled_is_refused(tmp_path):
    folder = copied("universal-zero1", tmp_path)
    edit(folder, "*/*model*", lambda saved: saved["ds_config"]["zero_optimization"].update(round_robin_gradients=True))
    assert "optim" in bridge.open(folder)
    edit(folder, "*/zero/embed.weight/fp32.pt", lambda saved: saved.update(param=saved["param"].flip(0)))
    assert "round_robin_gradients" in refusal(bridge.open, folder)


def test_weights_in_float32_need_no_import_of_ml_dtypes(tmp_path):
    folder = copied("zero3-net", tmp_path)

    def in_bfloat16(saved):
        saved["module"].update({name: leaf.bfloat16() for name, leaf in saved["module"].items() if not leaf.numel()})

    edit(folder, "*/*model*", in_bfloat16)
    code = "import bridge, sys; bridge.open(sys.argv[1]); sys.exit('ml_dtypes' in sys.modules)"
    subprocess.run([sys.executable, "-c", code, folder], check=True)


def test_a_rank_in_anothers_place_is_refused(tmp_path):
    folder = copied("zero1", tmp_path)
    shutil.copy(partition(folder, 0), partition(folder, 1))
    assert "are not the parameters" in refusal(bridge.open, folder)


@pytest.mark.parametrize(("name", "warns"), [("zero2-shuffled", False), ("zero3", True)])
def test_an_optimizer_that_was_started_afresh_is_read(name, warns, tmp_path):
    folder = copied(name, tmp_path)
    edit(folder / TAG, "*model*", lambda saved: saved.update(global_steps=100))
    state, warnings = with_warnings(bridge.to_torch, folder)
    stock.assert_same_tensors(tensors_of(state), expected(name))
    assert ("started afresh" in warnings) == warns


def test_what_only_another_rank_has_is_named(tmp_path):
    folder = copied("zero3", tmp_path)
    edit(folder / TAG, "*rank_2_*model*", lambda saved: saved["module"]["count"].add_(1))
    assert "different values of model.count" in with_warnings(bridge.to_torch, folder)[1]


def test_frozen_parameters_that_were_left_out_are_told_of():
    state, warnings = with_warnings(bridge.to_torch, run("zero3-no-frozen"))
    assert expected("zero3-no-frozen").keys() - tensors_of(state).keys() == {"model.blocks.0.up.bias"}
    assert "exclude_frozen_parameters" in warnings


def test_an_elastic_checkpoint_gives_only_its_weights():
    assert "elastic_checkpoint" in refusal(bridge.to_torch, run("zero2-elastic"))
    model = bridge.to_torch(run("zero2-elastic"), subtree="model")
    assert torch.equal(model["cube"], expected("zero2-elastic")["model.cube"])


def test_the_keys_that_older_releases_lack(tmp_path):
    folder = copied("zero1", tmp_path)
    lacking = ("shared_params", "frozen_param_shapes", "frozen_param_fragments", "checkpoint_parallel_dimensions")
    edit(folder / TAG, "*model*", lambda saved: [saved.pop(key) for key in lacking])
    lacking = ("param_alignment_paddings", "param_slice_mappings", "group_paddings")
    edit(folder / TAG, "*optim*", lambda saved: [saved["optimizer_state_dict"].pop(key) for key in lacking])
    stock.assert_same_tensors(tensors_of(bridge.to_torch(folder)), expected("zero1"))


@pytest.mark.parametrize(
    ("file", "words"),
    [
        ("mp_rank_01_model_states.pt", "tensor or pipeline parallelism"),
        ("layer_01-model_00-model_states.pt", "pipeline parallelism"),
        ("layer_0_expert_3_mp_rank_00_model_states.pt", "mixture of experts"),
        ("offloaded_tensors", "NVMe"),
    ],
)
def test_layouts_that_show_in_names_are_refused(file, words, tmp_path):
    folder = copied("zero1", tmp_path)
    Path(folder, TAG, file).touch()
    assert words in refusal(bridge.open, folder)


@pytest.mark.parametrize(
    ("entries", "words"),
    [({"mp_world_size": 2}, "parallelism"), ({"ds_config": {"zero_optimization": {"mics_shard_size": 2}}}, "MiCS")],
)
def test_layouts_that_show_in_the_model_states_are_refused(entries, words, tmp_path):
    folder = copied("zero3", tmp_path)
    edit(folder / TAG, "*model*", lambda saved: saved.update(entries))
    assert words in refusal(bridge.open, folder)


@pytest.mark.parametrize("name", ["zero0", "zero0-bf16"])
def test_without_zero_the_names_are_asked_for(name):
    state, warnings = with_warnings(bridge.to_torch, run(name))
    assert list(state["optim"]["state"]) == [0, 1, 2, 3] and "param_names" in warnings
    state = bridge.to_torch(run(name), rules=[bridge.Sections(param_names=ODD_NAMES)])
    stock.assert_same_tensors(tensors_of(state), expected(name))
    assert "exp_avg" in refusal(bridge.to_torch, run(name), rules=[bridge.Sections(param_names=ODD_NAMES[::-1])])


def test_the_decay_of_deepspeeds_own_adams_is_known_or_asked_for():
    groups = bridge.to_torch(run("zero3-cpu-adam"))["optim"]["param_groups"]
    assert all(group["decoupled_weight_decay"] for group in groups)  # the config names AdamW
    assert "decoupled" in refusal(bridge.to_optax, run("zero2-fused-adam"), schedule=lambda _: 0.01)


@pytest.mark.parametrize("name", ["zero3", "zero3-cpu-adam"])
def test_a_layer_with_two_names_in_one_parent_is_tied_at_stage_3(name, tmp_path):
    def add_names(saved):  # DeepSpeed leaves such a layer out of shared_params
        module = saved["module"]
        module.update({"again.bias": module["square.bias"].detach(), "same.bias": module["fixed.bias"].detach()})
        module["idle"] = module["cube"].clone()

    folder = copied(name, tmp_path)
    edit(folder, "*/*model*", add_names)
    assert "model.idle: it has no values" in refusal(bridge.to_torch, folder)
    model = bridge.to_torch(folder, exclude="model.idle")["model"]
    assert torch.equal(model["again.bias"], expected(name)["model.square.bias"])
    assert torch.equal(model["same.bias"], expected(name)["model.fixed.bias"])


def test_a_slot_that_no_parameter_of_a_universal_checkpoint_has_is_missed(tmp_path):
    folder = copied("universal-zero3", tmp_path)
    edit(folder, "*/zero/optimizer_state.pt", lambda saved: saved["param_groups"][0].update(amsgrad=True))
    assert "has no max_exp_avg_sq.pt" in refusal(bridge.to_torch, folder)
    assert "cube" in bridge.to_torch(folder, subtree="model")

    folder = copied("universal-zero1", tmp_path)
    for file in folder.glob("*/zero/*/exp_avg_sq.pt"):
        file.unlink()
    assert "has no exp_avg_sq.pt" in refusal(bridge.to_torch, folder)
