import jax
import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from flax import nnx
from huggingface_hub import hf_hub_download

import bridge
from examples import llama, resnet
from tests.support import hub, stock

pytestmark = pytest.mark.hub


def original(name):
    return safetensors.torch.load_file(hf_hub_download(name, "model.safetensors"))


@pytest.mark.parametrize("scan", [False, True])
def test_smollm2_in_nnx(scan, tmp_path):
    name = hub.SMOLLM2
    hub.require(name)
    reference, tokens = (
        transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32),
        torch.arange(100, 112)[None],
    )
    expected = reference(tokens).logits.detach()
    like = nnx.eval_shape(lambda: llama.Llama(reference.config, nnx.Rngs(0), scan))
    inferred = bridge.infer_rules(
        reference, like, hints={"model": ""} | ({"model.layers.{n}": "layers"} if scan else {})
    )
    for rules in (llama.rules(scan), inferred):
        model = bridge.to_jax(f"hf://{name}", like=like, rules=rules)
        assert np.abs(model(tokens.numpy()) - expected.numpy()).max() < 1e-3

    bridge.convert(model, tmp_path / "back", like=f"hf://{name}", rules=rules)
    stock.assert_same_tensors(
        safetensors.torch.load_file(next((tmp_path / "back").glob("*.safetensors"))), original(name)
    )
    assert torch.equal(
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "back", dtype=torch.float32)(tokens).logits,
        expected,
    )
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "back")("hello").input_ids


def test_resnet50_in_linen(tmp_path):
    name, module = "microsoft/resnet-50", resnet.ResNet50()
    reference, images = (
        transformers.AutoModelForImageClassification.from_pretrained(name),
        torch.randn(1, 3, 64, 64, generator=torch.Generator().manual_seed(0)),
    )
    expected, pixels = reference(images).logits.detach(), images.movedim(1, -1).numpy()
    like = jax.eval_shape(module.init, jax.random.key(0), pixels)
    bridge.convert(
        f"hf://{name}", tmp_path / "flax", like=like, rules=bridge.infer_rules(reference, like, hints=resnet.HINTS)
    )
    assert np.abs(jax.jit(module.apply)(stock.load(tmp_path / "flax", "orbax"), pixels) - expected.numpy()).max() < 1e-3

    bridge.convert(tmp_path / "flax", tmp_path / "back", to="safetensors", like=f"hf://{name}")
    stock.assert_same_tensors(
        safetensors.torch.load_file(next((tmp_path / "back").glob("*.safetensors"))), original(name)
    )
    assert torch.allclose(
        transformers.AutoModelForImageClassification.from_pretrained(tmp_path / "back")(images).logits,
        expected,
        atol=1e-4,
    )
