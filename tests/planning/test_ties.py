"""Heads that the config of `like` ties, and heads that a Tie would replace."""

import json

import jax.numpy as jnp
import pytest
import torch
from safetensors.torch import load_file, save_file

import bridge
from bridge import Rule, Skip, Tie
from tests.support import hugging_face
from tests.support.messages import refusal, with_warnings

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
RULES = [Rule(EMBEDDING, "embed"), Rule(HEAD, "head")]


def folder_without_head(folder, **config):
    folder.mkdir()
    save_file({EMBEDDING: torch.zeros(3, 2)}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", **config}))
    return folder


def keys_in(folder):
    return {key for file in folder.glob("*.safetensors") for key in load_file(file)}


def test_a_config_that_ties_the_head_needs_no_exclude(tmp_path):
    run = hugging_face.run("trainer-ddp")
    weights = load_file(run / "model.safetensors")
    bridge.convert(weights | {HEAD: weights[EMBEDDING]}, tmp_path / "jax", rules=Rule("{p*}", "{p*}"))
    bridge.convert(tmp_path / "jax", tmp_path / "hf", like=run / "config.json")
    assert keys_in(tmp_path / "hf") == set(weights)
    assert bridge.verify(tmp_path / "jax", tmp_path / "hf").ok


def test_a_head_that_rules_make_is_dropped_if_equal_and_the_way_back_does_without(tmp_path):
    like = folder_without_head(tmp_path / "like")
    bridge.convert({"embed": jnp.ones((3, 2)), "head": jnp.ones((3, 2))}, tmp_path / "hf", like=like, rules=RULES)
    assert keys_in(tmp_path / "hf") == {EMBEDDING}
    assert list(bridge.to_jax(tmp_path / "hf")) == ["embed"]


def test_a_head_that_differs_or_that_the_config_does_not_tie_is_refused(tmp_path):
    state = {EMBEDDING: torch.ones(3, 2), HEAD: torch.zeros(3, 2)}
    tied = folder_without_head(tmp_path / "tied")
    assert "like's config ties them" in refusal(bridge.plan, state, like=tied)
    untied = folder_without_head(tmp_path / "untied", tie_word_embeddings=False)
    assert "like has no place" in refusal(bridge.plan, state | {HEAD: state[EMBEDDING]}, like=untied)


def test_towards_torch_a_tie_does_not_replace_a_head_that_differs():
    rules = [*RULES, Tie(HEAD, to=EMBEDDING)]
    assert "not tied" in refusal(bridge.to_torch, {"embed": jnp.ones(2), "head": jnp.zeros(2)}, rules=rules)
    state = bridge.to_torch({"embed": jnp.ones(2), "head": jnp.ones(2)}, rules=rules)
    assert state[HEAD].tolist() == state[EMBEDDING].tolist() == [1, 1]


@pytest.mark.parametrize(("skips", "exclude"), [([Skip(jax="head")], ()), ([], "head")])
def test_a_head_that_is_left_out_is_not_tied_in_silence(skips, exclude):
    rules = [*RULES, Tie(HEAD, to=EMBEDDING, optional=True), *skips]
    tree = {"embed": jnp.ones(2), "head": jnp.zeros(2)}
    _, warnings = with_warnings(bridge.to_torch, tree, rules=rules, exclude=exclude)
    assert f"With head left out, {HEAD} is tied" in warnings
    assert not bridge.plan({"embed": tree["embed"]}, rules=rules).notes
