"""An adapter's own folder: reading it with its scale, and writing one that PEFT opens."""

import json
import re
import shutil
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import nnx
from safetensors.torch import load_file

import bridge
from tests.support.messages import refusal, with_warnings

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

DATA = Path(__file__).parents[1] / "data/runs/peft"
PLAIN = DATA / "plain"
LAYERS = "base_model.model.model.layers"
Q = f"{LAYERS}.0.self_attn.q_proj"
FILES = ["adapter_config.json", "adapter_model.safetensors"]


def config_in(folder):
    return json.loads((folder / "adapter_config.json").read_text())


def assert_same_adapter(folder, original):
    assert sorted(file.name for file in folder.iterdir()) == FILES
    assert json.dumps(config_in(folder)) == json.dumps(config_in(original))
    stored = next(original.glob("adapter_model.*"))
    expected = load_file(stored) if stored.suffix == ".safetensors" else torch.load(stored)
    torch.testing.assert_close(load_file(folder / FILES[1]), dict(expected), rtol=0, atol=0)


def test_whole_has_each_modules_scale():
    state = bridge.open(DATA / "patterns", whole=True)
    assert list(state) == ["model", "adapter_config", "lora_scale"]
    assert state["model"].keys() == load_file(DATA / "patterns" / FILES[1]).keys()
    scales = state["lora_scale"]
    assert scales[Q] == 7 / 2**0.5
    assert scales[f"{LAYERS}.1.self_attn.q_proj"] == 7 / 5**0.5
    assert scales[f"{LAYERS}.0.self_attn.v_proj"] == 7 / 3**0.5
    assert scales[f"{LAYERS}.0.mlp.down_proj"] == 1.5 / 3**0.5


@pytest.mark.parametrize("name", ["", FILES[1]])
def test_a_plain_open_keeps_its_tree_and_tells_the_scale(name):
    state, warned = with_warnings(bridge.to_torch, PLAIN / name)
    assert state.keys() == load_file(PLAIN / FILES[1]).keys()
    assert "multiplied by 2.33333" in warned


@pytest.mark.parametrize("case", ["plain", "patterns", "pickled", "tied-tokens", "conv-dora"])
def test_it_goes_through_orbax_and_back(case, tmp_path):
    like = bridge.open(DATA / case, whole=True)
    bridge.convert(like, tmp_path / "jax")
    for _ in range(2):
        bridge.convert(tmp_path / "jax", tmp_path / "out", like=like, overwrite=True)
        assert_same_adapter(tmp_path / "out", DATA / case)
    assert bridge.verify(tmp_path / "jax", tmp_path / "out", like=like).ok


def test_a_plain_like_gives_a_folder_that_peft_opens(tmp_path):
    for case in ("patterns", "plain"):
        bridge.convert(DATA / case, tmp_path / "jax", overwrite=True)
        report = bridge.convert(tmp_path / "jax", tmp_path / "out", like=DATA / case, overwrite=True)
        assert_same_adapter(tmp_path / "out", DATA / case)
        assert not re.search("stays as it is|will not find", "".join(report.notes))
        assert bridge.verify(tmp_path / "jax", tmp_path / "out", like=DATA / case).ok


def test_a_rule_folds_the_scale_into_nnx_lora_and_takes_it_out_again(tmp_path):
    adapter = bridge.open(PLAIN, whole=True)
    rules = [
        bridge.Rule(f"{Q}.lora_A.weight", "lora_a", "r i -> i r"),
        bridge.Rule(f"{Q}.lora_B.weight", "lora_b", "o r -> r o", scale=adapter["lora_scale"][Q]),
    ]
    lora = nnx.LoRA(8, 3, 8, rngs=nnx.Rngs(0))
    lora = bridge.to_jax(adapter, like=lora, rules=rules, subtree="model", include=f"*{Q}.*")
    base = load_file(DATA / "bases/llama/model.safetensors")["model.layers.0.self_attn.q_proj.weight"]
    by_peft = load_file(DATA / "plain.safetensors")["merged.model.layers.0.self_attn.q_proj.weight"]
    np.testing.assert_allclose(lora(jnp.eye(8)).T, by_peft - base, atol=1e-6)

    others = [bridge.Skip(torch=f"*{name}*") for name in ("layers.1", "mlp", "[kvo]_proj")]
    bridge.convert({"model": lora}, tmp_path / "out", like=adapter, rules=[*rules, *others])
    torch.testing.assert_close(load_file(tmp_path / "out" / FILES[1]), load_file(PLAIN / FILES[1]))


def test_a_changed_scale_or_config_is_written(tmp_path):
    like = bridge.open(DATA / "patterns", whole=True)
    module = f"{LAYERS}.0.mlp.down_proj"
    scales = {**like["lora_scale"], module: 0.25}
    bridge.convert({**like, "lora_scale": scales}, tmp_path / "scaled", like=like)
    assert dict(bridge.open(tmp_path / "scaled", whole=True)["lora_scale"]) == pytest.approx(scales)

    config = {**like["adapter_config"], "lora_alpha": 14}
    bridge.convert({**like, "adapter_config": config}, tmp_path / "doubled", like=like)
    assert config_in(tmp_path / "doubled") == config_in(DATA / "patterns") | {"lora_alpha": 14}

    both = {**like, "adapter_config": config, "lora_scale": {**scales, Q: 9.0}}
    assert "Change only one" in refusal(bridge.convert, both, tmp_path / "both", like=like)


def test_another_adapters_scale_comes_with_it(tmp_path):
    other = shutil.copytree(PLAIN, tmp_path / "other")
    (other / FILES[0]).write_text(json.dumps(config_in(PLAIN) | {"lora_alpha": 1.5}))
    bridge.convert(bridge.open(other, whole=True), tmp_path / "out", like=bridge.open(PLAIN, whole=True))
    assert config_in(tmp_path / "out")["lora_alpha"] == 1.5


def test_what_peft_would_misread_is_not_written(tmp_path):
    like = bridge.open(PLAIN, whole=True)
    other_rank = {**like, "adapter_config": {**like["adapter_config"], "r": 4}}
    assert "the rank 4" in refusal(bridge.convert, other_rank, tmp_path / "out", like=like)
    assert not (tmp_path / "out").exists()


def test_a_source_with_a_config_makes_a_plain_like_whole(tmp_path):
    other = shutil.copytree(PLAIN, tmp_path / "other")
    (other / FILES[0]).write_text(json.dumps(config_in(PLAIN) | {"lora_alpha": 1.5}))
    bridge.convert(bridge.open(other, whole=True), tmp_path / "jax")
    assert not bridge.convert(tmp_path / "jax", tmp_path / "out", like=PLAIN).notes
    assert_same_adapter(tmp_path / "out", other)
    assert bridge.verify(tmp_path / "jax", tmp_path / "out", like=PLAIN).ok
    assert bridge.verify(tmp_path / "jax", tmp_path / "out").ok
    assert not bridge.verify(tmp_path / "jax", PLAIN).ok


def test_a_config_of_another_rank_gives_no_scale(tmp_path):
    other = shutil.copytree(PLAIN, tmp_path / "other")
    (other / FILES[0]).write_text(json.dumps(config_in(PLAIN) | {"r": 4}))
    assert "scale is not known" in with_warnings(bridge.open, other)[1]
    assert "the rank 4" in refusal(bridge.to_jax, bridge.open(other, whole=True))
    assert "model" in bridge.to_jax(bridge.open(other, whole=True), exclude="lora_scale")
