"""Writes tiny base models, and adapters for them, with the real PEFT.

python scripts/trainers/make_peft.py tests/data/runs/peft

Each adapter's folder is NAME. Beside it, NAME.safetensors has the logits of the model with the adapter loaded, and
under "merged." the weights that `merge_and_unload` changes.
"""

import json
import sys
import warnings
from pathlib import Path
from typing import NamedTuple

import peft
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn

VOCABULARY = 19
TOKENS = torch.arange(VOCABULARY).flip(0)[None]


class Case(NamedTuple):
    base: str
    lora: dict
    vocabulary: int = VOCABULARY
    save: dict = {}


ATTENTION = ["q_proj", "v_proj"]
CASES = {
    "plain": Case("llama", {"target_modules": "all-linear"}),
    "bfloat16": Case("bf16", {"target_modules": "all-linear", "use_rslora": True}),
    "patterns": Case(
        "llama",
        {
            "target_modules": [*ATTENTION, "down_proj"],
            "use_rslora": True,
            "rank_pattern": {r"1\.self_attn\.[qk]_proj": 5, "proj": 1, "q_proj": 2},
            "alpha_pattern": {"^model.layers.0.mlp.down_proj": 1.5, "^v_proj": 100},
        },
    ),
    "dora": Case("llama", {"target_modules": [*ATTENTION, "embed_tokens"], "use_dora": True}),
    "biases": Case("llama", {"target_modules": ATTENTION, "bias": "all", "modules_to_save": ["o_proj", "norm"]}),
    "lora-bias": Case("llama", {"target_modules": ATTENTION, "bias": "lora_only", "lora_bias": True}),
    "pickled": Case("llama", {"target_modules": ATTENTION}, save={"safe_serialization": False}),
    "resized": Case("llama", {"target_modules": [*ATTENTION, "embed_tokens", "lm_head"]}, 23),
    "classifier": Case("tied", {"target_modules": ATTENTION, "task_type": "SEQ_CLS"}),
    "tied-embedding": Case("tied", {"target_modules": ["embed_tokens"]}),
    "tied-head": Case("tied", {"target_modules": ["lm_head"]}),
    "tied-copy": Case("tied", {"target_modules": ATTENTION, "modules_to_save": ["embed_tokens"]}),
    "tied-ensured": Case("tied", {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
    "tied-ensured-copy": Case(
        "tied", {"target_modules": ATTENTION, "modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}
    ),
    "tied-resized": Case("tied", {"target_modules": ATTENTION}, 23),
    "tied-tokens": Case("tied", {"target_modules": ATTENTION, "trainable_token_indices": [21, 2, 7]}, 23),
    "gpt2-square": Case("gpt2", {"target_modules": ["attn.c_proj"]}),
    "gpt2-mixed": Case("gpt2", {"target_modules": ["c_attn", "c_proj", "wte", "lm_head"]}),
    "gpt2-dora": Case("gpt2", {"target_modules": ["c_attn", "c_proj"], "use_dora": True}),
    "llava": Case("llava", {"target_modules": r".*(language_model.*(q_proj|embed_tokens)|linear_1)"}),
}
CONVOLUTIONS = {"conv": {}, "conv-dora": {"use_dora": True}}


def shake(parameters):
    """Values such as training leaves, where a new model has zeros and ones."""
    with torch.no_grad():
        for parameter in parameters:
            parameter.add_(0.2 * torch.randn(parameter.shape))


def make_bases(root):
    sizes = {"vocab_size": VOCABULARY, "bos_token_id": None, "eos_token_id": None, "pad_token_id": 0}
    llama = sizes | {"hidden_size": 8, "intermediate_size": 11, "num_hidden_layers": 2, "attention_bias": True}
    llama |= {"num_attention_heads": 2, "num_key_value_heads": 1}
    configs = {
        "llama": transformers.LlamaConfig(**llama),
        "bf16": transformers.LlamaConfig(**llama, dtype="bfloat16"),
        "tied": transformers.LlamaConfig(**llama, tie_word_embeddings=True),
        "gpt2": transformers.GPT2Config(**sizes, n_embd=8, n_layer=2, n_head=2, n_positions=VOCABULARY),
    }
    vision = {"hidden_size": 4, "intermediate_size": 4, "num_hidden_layers": 1, "num_attention_heads": 1}
    vision = transformers.CLIPVisionConfig(**vision, image_size=2, patch_size=2)
    configs["llava"] = transformers.LlavaConfig(vision_config=vision, text_config=configs["tied"])
    for name, config in configs.items():
        model = auto_class(Case(name, {})).from_config(config)
        shake(model.parameters())
        model.save_pretrained(root / name)
    # GPT-2's own file has no `transformer.` before its names.
    file = root / "gpt2" / "model.safetensors"
    weights = {key.removeprefix("transformer."): tensor.clone() for key, tensor in load_file(file).items()}
    save_file(weights, file, {"format": "pt"})


def auto_class(case):
    if case.base == "llava":
        return transformers.AutoModelForImageTextToText
    if case.lora.get("task_type") == "SEQ_CLS":
        return transformers.AutoModelForSequenceClassification
    return transformers.AutoModelForCausalLM


def load_base(root, case):
    model = auto_class(case).from_pretrained(root / "bases" / case.base)
    if case.vocabulary != VOCABULARY:
        model.resize_token_embeddings(case.vocabulary, mean_resizing=False)
    return model


def save_adapter(model, folder, lora, **options):
    adapted = peft.get_peft_model(model, peft.LoraConfig(r=3, lora_alpha=7, **lora))
    shake(parameter for parameter in adapted.parameters() if parameter.requires_grad)
    adapted.save_pretrained(folder, **options)
    (folder / "README.md").unlink()
    config = json.loads((folder / "adapter_config.json").read_text())
    config["base_model_name_or_path"] = None  # it is a path on this machine
    (folder / "adapter_config.json").write_text(json.dumps(config) + "\n")


@torch.no_grad()
def save_expected(model, folder, logits_of=None):
    before = {key: tensor.clone() for key, tensor in model.state_dict().items()}
    adapted = peft.PeftModel.from_pretrained(model, folder).eval()
    expected = {"logits": logits_of(adapted)} if logits_of else {}
    for key, tensor in adapted.merge_and_unload().state_dict().items():
        if not torch.equal(tensor, before[key]):
            expected[f"merged.{key}"] = tensor.clone().contiguous()
    save_file(expected, folder.with_suffix(".safetensors"))


def convolutions():
    torch.manual_seed(1)
    return nn.Sequential(nn.Conv1d(3, 5, 2), nn.Conv2d(4, 4, (3, 2)), nn.Conv2d(4, 4, 1), nn.Conv3d(2, 3, 2))


def make(root):
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    make_bases(root / "bases")
    for name, case in CASES.items():
        save_adapter(load_base(root, case), root / name, case.lora, **case.save)
        save_expected(load_base(root, case), root / name, lambda model: model(TOKENS).logits)
    save_file(convolutions().state_dict(), root / "bases" / "conv.safetensors")
    for name, lora in CONVOLUTIONS.items():
        save_adapter(convolutions(), root / name, {"target_modules": r"\d", **lora})
        save_expected(convolutions(), root / name)


if __name__ == "__main__":
    make(Path(sys.argv[1]))
