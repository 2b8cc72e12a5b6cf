"""The presets, against outputs of the real MaxText and torchtitan that scripts/trainers/check.sh recorded."""

import json
import shutil

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
import torch
import transformers
from flax.traverse_util import unflatten_dict

import bridge
from tests.support import DATA, stock

RECORDED, TITAN = DATA / "trainers", "torchtitan-llama-maxtext"


def recorded(name):
    """The weights as MaxText held them, and its logits."""
    arrays = dict(np.load(RECORDED / f"{name}.npz"))
    logits = arrays.pop("logits")
    return {"params": {"params": unflatten_dict(arrays, sep="/")}}, logits


def close(actual, expected):
    actual, expected = stock.tensors(actual), stock.tensors(expected)
    return actual.keys() == expected.keys() and all(
        np.allclose(actual[name], expected[name], rtol=1e-6, atol=0) for name in expected
    )


def in_transformers(family, weights, rules, folder):
    bridge.convert(weights, folder, to="safetensors", rules=rules)
    shutil.copy(RECORDED / f"{family}.json", folder / "config.json")
    model, info = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(info.values())
    (folder / "bridge.json").unlink()
    return model(torch.tensor(json.loads((RECORDED / "tokens.json").read_text()))).logits.detach().numpy()


@pytest.mark.parametrize(
    "case", ["llama-default-scanned", "llama-llama3.1-unscanned", "qwen3-default-scanned", "mixtral-default-scanned"]
)
def test_hugging_face_computes_maxtexts_logits_and_gives_back_its_weights(case, tmp_path):
    (family, rope, layers), (weights, logits) = case.split("-"), recorded(case)
    name = f"hf-{family}-maxtext"
    assert (
        np.abs(in_transformers(family, weights, bridge.preset(name, rope=rope), tmp_path / "hf") - logits).max() < 1e-4
    )
    assert close(
        bridge.to_jax(tmp_path / "hf", rules=bridge.preset(name, rope=rope, scan=layers == "scanned")), weights
    )
    assert close(bridge.to_jax(tmp_path / "hf", rules=bridge.preset(name, rope=rope), like=weights), weights)


def test_a_wrong_rope_order_fails(tmp_path):
    weights, logits = recorded("llama-default-scanned")
    assert (
        np.abs(
            in_transformers("llama", weights, bridge.preset("hf-llama-maxtext", rope="llama3.1"), tmp_path / "hf")
            - logits
        ).max()
        > 1e-2
    )


def test_hugging_face_leaves_the_optimizer_behind_and_says_so(tmp_path):
    report = bridge.convert(
        RECORDED / "maxtext-3",
        tmp_path / "hf",
        to="safetensors",
        rules=bridge.preset("hf-llama-maxtext", rope="default"),
    )
    left = {entry.source.split("/")[0] for entry in report.plan.entries if "weights only" in entry.note}
    assert left == {"opt_state", "step", "nnx_aux"} and "weights only" in repr(report)


def test_torchtitan_becomes_the_state_that_maxtext_keeps(tmp_path):
    rules = bridge.preset(TITAN, rope="default", head_dim=8)
    report = bridge.convert(RECORDED / "titan-3", tmp_path, rules=rules, step=2, item="items")
    assert any("loss curve" in note for note in report.notes)
    ours = ocp.v1.load(tmp_path / "2", checkpointable_name="items")
    theirs = ocp.StandardCheckpointer().metadata(RECORDED / "maxtext-3/items").item_metadata.tree
    assert jax.tree.map(lambda x: (x.shape, x.dtype), ours) == jax.tree.map(
        lambda x: (x.shape, x.dtype), {key: theirs[key] for key in ours}
    )
    assert ours["step"] == ours["opt_state"][0]["count"] == ours["opt_state"][2]["count"] == 3
    assert close({"params": ours["params"]}, recorded("titan-default")[0])
    assert (
        "numbers the folder 2, not 3"
        in bridge.convert(RECORDED / "titan-3", tmp_path, rules=rules, step=3, item="items").notes[-1]
    )
    back, original = bridge.to_torch(tmp_path / "2"), bridge.to_torch(RECORDED / "titan-3")
    assert close(back, original) and back["dataloader"] == original["dataloader"]


@pytest.mark.parametrize("rope", ["default", "llama3.1"])
def test_fused_moments_land_beside_their_own_weights(rope):
    """torchtitan's third update must follow from the converted moments, element by element."""
    rules = bridge.preset(TITAN, rope=rope, heads=6)
    with pytest.warns(UserWarning):
        before, after = (stock.tensors(bridge.to_jax(RECORDED / f"titan-{step}", rules=rules)) for step in (2, 3))
    rate = stock.load(RECORDED / "titan-2", "dcp")["optimizer.param_groups.norm.weight.lr"]
    for name in (name for name in after if name.startswith("params.")):
        scale = 8**-0.5 if "query" in name else 1
        mu, nu = (np.asarray(after[name.replace("params", f"opt_state.0.{slot}", 1)]) for slot in ("mu", "nu"))
        direction = mu * scale / (1 - 0.9**3) / (np.sqrt(nu * scale**2 / (1 - 0.95**3)) + 1e-8)
        assert np.allclose(after[name], before[name] * (1 - 0.1 * rate) - rate * scale * direction, atol=1e-6), name


def test_maxtext_becomes_a_torchtitan_checkpoint(tmp_path):
    options = {"rules": bridge.preset(TITAN, rope="default"), "like": RECORDED / "titan-3"}
    with pytest.raises(bridge.BridgeError, match="stale"):
        bridge.plan(RECORDED / "maxtext-3", **options)
    bridge.convert(RECORDED / "maxtext-3", tmp_path / "out", **options, lr=0.02)
    new, old = stock.load(tmp_path / "out", "dcp"), stock.load(RECORDED / "titan-3", "dcp")
    assert new.keys() == old.keys() and new["optimizer.param_groups.norm.weight.lr"] == 0.02
    assert new["train_state.step"] == new["lr_scheduler.last_epoch"] == new["optimizer.state.norm.weight.step"] == 4
    for name in (name for name in new if name.endswith(".exp_avg")):  # MaxText took one step from `old`
        gradient = (new[name] - 0.9 * old[name]) / 0.1
        assert torch.allclose(
            new[f"{name}_sq"], 0.95 * old[f"{name}_sq"] + 0.05 * gradient**2, rtol=1e-3, atol=1e-10
        ), name


def test_a_tied_and_unfused_run_is_told_from_its_checkpoint(tmp_path):
    rules = bridge.preset(TITAN, rope="llama3.1", head_dim=8, scan=False)
    bridge.convert(RECORDED / "titan-tied", tmp_path / "out", rules=rules)
    state = stock.load(tmp_path / "out", "orbax")
    assert (
        "logits_dense" not in state["params"]["params"]["decoder"]
        and "layers_4" in state["opt_state"][0]["nu"]["params"]["decoder"]
    )
    assert close(
        bridge.to_torch(state, rules=rules, like=RECORDED / "titan-tied"), bridge.to_torch(RECORDED / "titan-tied")
    )


def test_what_cannot_be_read_must_be_given():
    with pytest.raises(bridge.BridgeError, match="rope='default' or rope='llama3.1'"):
        bridge.preset(TITAN)
    with pytest.raises(bridge.BridgeError, match="as in head_dim=64"):
        bridge.plan(RECORDED / "titan-3", rules=bridge.preset(TITAN, rope="default"))
    with pytest.raises(bridge.BridgeError, match="nearest is head_dim"):
        bridge.preset(TITAN, rope="default", head_dims=8)
    assert (
        bridge.plan(
            RECORDED / "titan-3", rules=bridge.preset(TITAN, rope="default"), like=RECORDED / "maxtext-3"
        ).tensors
        > 39
    )
