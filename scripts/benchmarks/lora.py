"""Makes a model and its LoRA, and merges them with PEFT, which must be installed."""

import sys

import peft
import torch
import transformers


def make(base, adapter):
    """A Llama of 1.07 GB in bfloat16, and factors of rank 16 for all of its linear layers but the head."""
    config = transformers.LlamaConfig(
        vocab_size=32000,
        hidden_size=2048,
        intermediate_size=5632,
        num_hidden_layers=9,
        num_attention_heads=32,
        num_key_value_heads=8,
        dtype="bfloat16",
    )
    model = transformers.AutoModelForCausalLM.from_config(config)
    model.save_pretrained(base)
    lora = peft.LoraConfig(r=16, lora_alpha=24, target_modules="all-linear", init_lora_weights=False)
    peft.get_peft_model(model, lora).save_pretrained(adapter)


def merge_and_save(base, adapter, out):
    model = transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.bfloat16)
    peft.PeftModel.from_pretrained(model, adapter).merge_and_unload().save_pretrained(out)


if __name__ == "__main__":
    transformers.logging.disable_progress_bar()
    globals()[sys.argv[1]](*sys.argv[2:])
