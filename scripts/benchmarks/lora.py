"""Merging a LoRA, beside PEFT, which must be installed. Only the child processes import it."""

import sys
import time

from benchmarks.measuring import call, compare, once, ratio, remove, statebridge


def lora(options):
    """A LoRA of rank 16 merged into 1.07 GB of bfloat16, on tmpfs"""
    base, adapter, out = (options.memory / name for name in ("base", "adapter", "out"))
    once(call("lora.make", base, adapter))
    commands = {
        "statebridge, --adapter": statebridge("convert", base, out, "--adapter", adapter, "--to", "safetensors"),
        "merge_and_unload + save_pretrained": call("lora.merge_and_save", base, adapter, out),
        "the same, imports aside": call("lora.time_merge_and_save", base, adapter, out),
    }
    ours, theirs, _ = compare(commands, out, options.runs).values()
    ratio("faster", theirs.seconds / ours.seconds, "1 or more")
    remove(base)
    remove(adapter)


def make(base, adapter):
    """A Llama, and factors for all of its linear layers but the head."""
    import peft
    import transformers

    sizes = {"vocab_size": 32000, "hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 9}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=32, num_key_value_heads=8, dtype="bfloat16")
    transformers.logging.disable_progress_bar()
    model = transformers.AutoModelForCausalLM.from_config(config)
    model.save_pretrained(base)
    settings = peft.LoraConfig(r=16, lora_alpha=24, target_modules="all-linear", init_lora_weights=False)
    peft.get_peft_model(model, settings).save_pretrained(adapter)


def merge_and_save(base, adapter, out):
    """Returns the seconds that it took after its imports."""
    from peft import PeftModel
    from transformers import LlamaForCausalLM, logging

    logging.disable_progress_bar()
    started = time.perf_counter()
    PeftModel.from_pretrained(LlamaForCausalLM.from_pretrained(base), adapter).merge_and_unload().save_pretrained(out)
    return time.perf_counter() - started


def time_merge_and_save(base, adapter, out):
    print(f"seconds={merge_and_save(base, adapter, out)}")


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
