"""The Trainer's and accelerate's folders are read whole, with names that are known and never guessed."""

import json
import shutil
import subprocess
import sys

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import bridge
from tests.support import hugging_face as hf
from tests.support import stock
from tests.support.messages import refusal, with_warnings

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
SELF_NAMING = ["trainer-ddp", "trainer-mixtral", "trainer-fsdp-full", "trainer-zero2", "accelerate-fsdp"]


def asks_for_names(folder):
    """The warning for a folder whose optimizer stays keyed by index."""
    opened, warned = with_warnings(bridge.open, folder, whole=True)
    assert all(isinstance(key, int) for key in opened["optim"]["state"])
    assert "Sections(param_names=" in warned
    return warned


@pytest.mark.parametrize("name", SELF_NAMING)
def test_the_state_is_that_of_the_live_objects(name):
    opened, warned = with_warnings(bridge.open, hf.run(name), whole=True)
    hf.assert_is_live_state(bridge.to_torch(opened), name)
    assert "not read" not in warned


@pytest.mark.parametrize("name", hf.NAMES)
def test_names_can_be_given_after_opening(name):
    hf.assert_is_live_state(bridge.to_torch(hf.whole(hf.run(name)), rules=hf.naming(name)), name)


def test_given_names_win_and_the_difference_is_told():
    names = hf.param_names("trainer-ddp")
    names[2], names[3] = names[3], names[2]  # k and v
    rules = [bridge.Sections(param_names=names)]
    state, warned = with_warnings(bridge.to_torch, hf.whole(hf.run("trainer-ddp")), rules=rules)
    assert "is not the order" in warned
    assert torch.equal(
        state["optim"]["state"][names[2]]["exp_avg"], hf.expected("trainer-ddp")[f"optim.state.{names[3]}.exp_avg"]
    )
    assert "has an exp_avg of" in refusal(
        bridge.to_torch, hf.whole(hf.run("trainer-ddp")), rules=[bridge.Sections(param_names=names[::-1])]
    )


def test_the_rest_is_there_and_a_tied_weight_is_one_tensor():
    folder = hf.run("trainer-ddp")
    opened = hf.whole(folder)
    assert opened["model"]["lm_head.weight"] is opened["model"]["model.embed_tokens.weight"]
    assert [name for group in opened["optim"]["param_groups"] for name in group["params"]] == hf.param_names(
        "trainer-ddp"
    )
    assert (opened["trainer_state"]["global_step"], opened["scheduler"]["last_epoch"]) == (3, 3)
    assert opened["training_args"] == (folder / "training_args.bin").read_bytes()
    assert opened["random_states"][2]["python"] == hf.load(folder / "rng_state_2.pth")["python"]


def test_without_whole_only_fsdps_shards_open_whole():
    weights, warned = with_warnings(bridge.to_torch, hf.run("trainer-mixtral"))
    stock.assert_same_tensors(weights, load_file(hf.run("trainer-mixtral") / "model.safetensors"))
    assert "optimizer.pt" in warned and "--whole" in warned
    hf.assert_is_live_state(bridge.to_torch(hf.run("accelerate-fsdp")), "accelerate-fsdp")


@pytest.mark.parametrize(
    ("name", "reason"),
    [("trainer-frozen", "were frozen"), ("trainer-lora", "base model"), ("accelerate-ddp", "does not record")],
)
def test_an_order_that_the_folder_does_not_show_is_asked_for(name, reason):
    assert reason in asks_for_names(hf.run(name))


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"auto_map": {"AutoModel": "modeling.Model"}}, "never run"),
        ({"architectures": ["MyLlama"]}, "no such model"),
        ({"architectures": ["pipeline"]}, "no such model"),
        ({"intermediate_size": 14}, "has no tensors like"),
        ({"num_hidden_layers": 3}, "weights lack"),
        ({"num_hidden_layers": 10**9}, "too few"),
        ({"hidden_act": "none"}, "builds no model"),
    ],
)
def test_a_config_that_is_not_the_models_names_nothing(settings, reason, tmp_path):
    folder = hf.copy_of("trainer-ddp", tmp_path)
    (folder / "modeling.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    hf.edit(folder / "config.json", lambda config: config.update(settings))
    assert reason in asks_for_names(folder)
    assert not (tmp_path / "ran").exists()


def test_a_kernel_in_the_config_is_not_loaded_and_the_random_state_stays(tmp_path):
    folder = hf.copy_of("trainer-ddp", tmp_path)
    hf.edit(folder / "config.json", lambda config: config.update(attn_implementation="flash_attention_2"))
    before = torch.get_rng_state()
    hf.assert_is_live_state(bridge.to_torch(hf.whole(folder)), "trainer-ddp")
    assert torch.equal(torch.get_rng_state(), before)


def test_an_optimizer_of_the_users_own_names_nothing(tmp_path):
    folder = hf.copy_of("trainer-ddp", tmp_path)
    hf.edit(folder / "optimizer.pt", lambda optimizer: optimizer["param_groups"][0]["params"].reverse())
    assert "do not have the shapes" in asks_for_names(folder)
    hf.edit(folder / "optimizer.pt", lambda optimizer: optimizer["param_groups"].reverse())
    assert "not the two that the Trainer makes" in asks_for_names(folder)


def test_without_transformers_the_names_are_asked_for(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert "cannot be imported" in asks_for_names(hf.run("trainer-ddp"))
    state = bridge.to_torch(hf.whole(hf.run("trainer-ddp")), rules=hf.naming("trainer-ddp"))
    state["model"]["lm_head.weight"] = state["model"]["model.embed_tokens.weight"]
    hf.assert_is_live_state(state, "trainer-ddp")


def test_no_framework_is_imported_where_no_model_is_needed():
    folders = [str(hf.run(name)) for name in ("accelerate-ddp", "trainer-fsdp-full", "trainer-lora")]
    code = f"import bridge, sys; [bridge.open(folder, whole=True) for folder in {folders}]; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"torch", "transformers"} & set(modules)


def test_weights_in_a_torch_file_keep_their_tie(tmp_path):
    folder = hf.copy_of("trainer-ddp", tmp_path)
    weights = load_file(folder / "model.safetensors")
    torch.save(weights | {"lm_head.weight": weights["model.embed_tokens.weight"]}, folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    hf.assert_is_live_state(bridge.to_torch(hf.whole(folder)), "trainer-ddp")
    bridge.convert(hf.whole(folder), tmp_path / "out", like=hf.whole(folder))
    stock.assert_same_tensors(hf.load(tmp_path / "out/pytorch_model.bin"), hf.load(folder / "pytorch_model.bin"))


def test_weights_that_transformers_rearranges_take_no_names(monkeypatch, tmp_path):
    from transformers import conversion_mapping, core_model_loading

    turned = core_model_loading.WeightConverter("o_proj.weight", "o_proj.weight", [core_model_loading.Transpose()])
    monkeypatch.setattr(conversion_mapping, "get_model_conversion_mapping", lambda *_, **__: [turned])
    folder = hf.copy_of("trainer-ddp", tmp_path)
    hf.edit(folder / "config.json", lambda config: config.update(note="not the config of the other tests"))
    assert "rearranges" in asks_for_names(folder)
    assert "o_proj" in refusal(bridge.to_torch, hf.whole(folder), rules=hf.naming("trainer-ddp"))


def test_a_folder_with_only_the_model_has_no_optimizer(tmp_path):
    folder = hf.copy_of("trainer-ddp", tmp_path)
    for file in [*folder.glob("*.pt"), *folder.glob("*.pth")]:
        file.unlink()
    assert list(hf.whole(folder)) == ["model", "trainer_state", "training_args"]
    bridge.convert(hf.whole(folder), tmp_path / "out", like=hf.whole(folder))
    assert {file.name for file in (tmp_path / "out").iterdir()} == {file.name for file in folder.iterdir()}


@pytest.mark.parametrize(
    ("name", "lost"),
    [
        *(
            ("trainer-ddp", file)
            for file in ("trainer_state.json", "optimizer.pt", "scheduler.pt", "model.safetensors")
        ),
        *(("trainer-ddp", f"rng_state_{rank}.pth") for rank in range(3)),
        ("trainer-frozen", "model-00002-of-00002.safetensors"),
        ("trainer-fsdp-full", "optimizer.bin"),
        ("trainer-zero2", "latest"),
        ("accelerate-ddp", "optimizer.bin"),
        ("accelerate-ddp", "random_states_1.pkl"),
        ("accelerate-fsdp", "random_states_1.pkl"),
        ("accelerate-fsdp", "optimizer_0/__1_0.distcp"),
    ],
)
def test_a_missing_file_gives_no_result(name, lost, tmp_path):
    folder = hf.copy_of(name, tmp_path)
    (folder / lost).unlink()
    assert lost.rpartition("/")[2] in refusal(lambda: bridge.to_torch(hf.whole(folder)))


@pytest.mark.parametrize(("name", "step"), [("trainer-ddp", 2), ("trainer-ddp", 4), ("trainer-zero2", 4)])
def test_files_of_two_steps_give_no_result(name, step, tmp_path):
    folder = hf.copy_of(name, tmp_path)
    hf.edit(folder / "trainer_state.json", lambda state: state.update(global_step=step))
    hf.edit(folder / "scheduler.pt", lambda scheduler: scheduler.update(last_epoch=step))
    assert "not of one save" in refusal(hf.whole, folder)


@pytest.mark.parametrize(
    ("name", "file", "cause"),
    [
        ("accelerate-ddp", "optimizer_1.bin", "several models or optimizers"),
        ("accelerate-ddp", "model_1.safetensors", "several models or optimizers"),
        ("accelerate-ddp", "pytorch_model_fsdp_rank0.bin", "LOCAL_STATE_DICT"),
        ("trainer-lora", "pytorch_model_fsdp.bin", "trained with FSDP"),
    ],
)
def test_other_layouts_are_refused_by_name(name, file, cause, tmp_path):
    folder = hf.copy_of(name, tmp_path)
    shutil.copy(hf.run("accelerate-ddp") / "optimizer.bin", folder / file)
    assert cause in refusal(hf.whole, folder)


def test_a_strange_file_is_named(tmp_path):
    folder = hf.copy_of("trainer-fsdp-full", tmp_path)
    save_file({"other.weight": torch.ones(1)}, folder / "model.safetensors")
    (folder / "ema.json").write_text(json.dumps({"decay": 0.9}))
    _, warned = with_warnings(bridge.open, folder, whole=True)
    assert "ema.json, model.safetensors" in warned


def test_weights_with_old_names_get_the_models(tmp_path):
    sizes = {"vocab_size": 5, "hidden_size": 4, "intermediate_size": 4, "num_attention_heads": 1}
    model = transformers.BertForMaskedLM(transformers.BertConfig(**sizes, num_hidden_layers=1))
    model.save_pretrained(tmp_path)
    weights = load_file(tmp_path / "model.safetensors")
    old = {key.replace("LayerNorm.weight", "LayerNorm.gamma"): tensor for key, tensor in weights.items()}
    save_file(old, tmp_path / "model.safetensors")
    shutil.copy(hf.run("trainer-ddp") / "trainer_state.json", tmp_path)
    stock.assert_same_tensors(bridge.to_torch(hf.whole(tmp_path))["model"], model.state_dict())


def test_a_trainers_state_beside_another_format_does_not_make_it_the_trainers(tmp_path):
    folder = stock.save({"model": {"w": torch.ones(2)}}, tmp_path / "dcp", "dcp")
    shutil.copy(hf.run("trainer-ddp") / "trainer_state.json", folder)
    assert list(hf.whole(folder)) == ["model"]


def test_names_that_come_too_late_are_not_ignored_in_silence(tmp_path):
    run = hf.whole(hf.run("trainer-ddp"))
    bridge.convert(run, tmp_path / "orbax")
    names = hf.param_names("trainer-ddp")
    names[2], names[3] = names[3], names[2]
    for source in ({**run}, tmp_path / "orbax"):
        assert (
            "does not rename" in with_warnings(bridge.to_torch, source, rules=[bridge.Sections(param_names=names)])[1]
        )
        assert not with_warnings(bridge.to_torch, source, rules=hf.naming("trainer-ddp"))[1]


def test_a_scheduler_of_another_save_is_noticed(tmp_path):
    trainers, accelerates = (hf.copy_of(name, tmp_path) for name in ("trainer-ddp", "accelerate-ddp"))
    for file in (trainers / "scheduler.pt", accelerates / "scheduler.bin"):
        hf.edit(file, lambda scheduler: scheduler.update(last_epoch=1, _last_lr=[0.5, 0.5]))
    assert "not of one save" in refusal(hf.whole, trainers)
    assert "not of one save" in with_warnings(bridge.open, accelerates, whole=True)[1]


def test_the_loss_of_all_random_states_is_told(tmp_path):
    folder = hf.copy_of("trainer-ddp", tmp_path)
    for file in folder.glob("rng_state*"):
        file.unlink()
    assert "lacks the random states" in with_warnings(bridge.open, folder, whole=True)[1]


def test_names_that_the_stored_weights_lack_are_explained(tmp_path):
    folder = hf.copy_of("trainer-mixtral", tmp_path)
    hf.edit(folder / "config.json", lambda config: config.update(auto_map={"AutoModel": "own.Model"}))
    assert "are as stored" in refusal(bridge.to_torch, hf.whole(folder), rules=hf.naming("trainer-mixtral"))
