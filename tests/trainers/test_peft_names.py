"""Adapters whose names are the loaded model's and not its file's, against that model with its layers changed."""

import json

import pytest
import torch
import transformers
from safetensors.torch import save_file

import bridge
from tests.support.messages import refusal

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

SIZES = {"vocab_size": 19, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
T5_SIZES = {"vocab_size": 19, "d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
TOKENS = torch.arange(1, 9)[None]
MODELS = {
    "neox": lambda: transformers.GPTNeoXForCausalLM(transformers.GPTNeoXConfig(**SIZES)),
    "tied-neox": lambda: transformers.GPTNeoXForCausalLM(transformers.GPTNeoXConfig(**SIZES, tie_word_embeddings=True)),
    "vit": lambda: transformers.ViTModel(transformers.ViTConfig(**SIZES, image_size=8, patch_size=4)),
    "bert": lambda: transformers.BertModel(transformers.BertConfig(**SIZES)),
    "masked": lambda: transformers.BertForMaskedLM(transformers.BertConfig(**SIZES)),
    "gpt2": lambda: transformers.GPT2LMHeadModel(transformers.GPT2Config(**SIZES)),
    "t5": lambda: transformers.T5ForConditionalGeneration(transformers.T5Config(**T5_SIZES)),
}


def output_of(model):
    inputs = {"input_ids": TOKENS}
    if model.main_input_name == "pixel_values":
        inputs = {"pixel_values": torch.arange(192.0).sin().reshape(1, 3, 8, 8)}
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = TOKENS
    return model.eval()(**inputs)[0]


def adapt(model, name, folder, as_copy, stored_as=None):
    """Give one module a weight of its own, and save the adapter that does the same."""
    module = model.get_submodule(name)
    rows, columns = module.weight.shape
    left, right = torch.randn(rows, 2), torch.randn(2, columns)
    module.weight = torch.nn.Parameter(module.weight + left @ right)
    if as_copy:
        tensors = {"weight": module.weight}
    elif isinstance(module, torch.nn.Embedding):
        tensors = {"lora_embedding_A": left.T, "lora_embedding_B": right.T}
    else:
        tensors = {"lora_A.weight": right, "lora_B.weight": left}
    name = stored_as or name
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 2, "modules_to_save": [name] if as_copy else None}
    folder.mkdir()
    (folder / "adapter_config.json").write_text(json.dumps(config))
    tensors = {f"base_model.model.{name}.{key}": tensor.contiguous() for key, tensor in tensors.items()}
    save_file(tensors, folder / "adapter_model.safetensors")
    return folder


@pytest.mark.parametrize(
    "kind, module, as_copy, stored_as, parts_tie",
    [
        ("neox", "lm_head", True, None, False),
        ("neox", "lm_head", False, "embed_out", False),
        ("tied-neox", "lm_head", True, None, True),
        ("vit", "layers.0.attention.v_proj", False, None, False),
        ("vit", "layers.0.attention.v_proj", False, "encoder.layer.0.attention.attention.value", False),
        ("bert", "embeddings.word_embeddings", False, None, False),
        ("masked", "bert.embeddings.word_embeddings", False, None, True),
        ("t5", "lm_head", True, None, True),
        ("t5", "encoder.embed_tokens", False, None, True),
    ],
)
def test_the_merged_folder_computes_what_the_changed_model_does(kind, module, as_copy, stored_as, parts_tie, tmp_path):
    torch.manual_seed(0)
    model = MODELS[kind]()
    model.save_pretrained(tmp_path / "base")
    before = output_of(model)
    adapter = adapt(model, module, tmp_path / "adapter", as_copy, stored_as)
    assert (output_of(model) - before).abs().max() > 0.01

    report = bridge.convert(bridge.open(tmp_path / "base", adapter=adapter), tmp_path / "out", to="safetensors")
    loaded, info = type(model).from_pretrained(tmp_path / "out", output_loading_info=True)
    assert not any(info.values())
    torch.testing.assert_close(output_of(loaded), output_of(model))
    assert ["The config still ties them" in note for note in report.notes] == ([True] if parts_tie else [])


@pytest.mark.parametrize("as_copy", [False, True])
def test_ensure_weight_tying_does_nothing_for_an_embedding_of_another_name(as_copy, tmp_path):
    model = MODELS["gpt2"]()
    model.save_pretrained(tmp_path / "base")
    config = adapt(model, "transformer.wte", tmp_path / "adapter", as_copy) / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"ensure_weight_tying": True}))
    bridge.convert(bridge.open(tmp_path / "base", adapter=config.parent), tmp_path / "out", to="safetensors")
    torch.testing.assert_close(output_of(type(model).from_pretrained(tmp_path / "out")), output_of(model))


@pytest.mark.parametrize("kind", ["neox", "t5"])
def test_a_head_is_not_added_beside_the_bases_where_transformers_cannot_tell(kind, tmp_path):
    model = MODELS[kind]()
    model.config.auto_map = {"AutoModel": "own.Model"}
    model.save_pretrained(tmp_path / "base")
    adapter = adapt(model, "lm_head", tmp_path / "adapter", as_copy=True)
    assert "under another name" in refusal(bridge.open, tmp_path / "base", adapter=adapter)
