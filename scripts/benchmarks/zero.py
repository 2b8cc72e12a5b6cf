"""A ZeRO-3 checkpoint to safetensors, beside DeepSpeed's own script. DeepSpeed must be installed."""

import os
import sys
from collections import OrderedDict
from pathlib import Path

from benchmarks.measuring import call, compare, once, ratio, remove, statebridge

RANKS = 4
STEP = 3


def zero(options):
    """The weights of a 3 GB ZeRO-3 checkpoint to safetensors, on tmpfs"""
    source, out = options.memory / "zero", options.memory / "out"
    os.environ["DS_ACCELERATOR"] = "cpu"
    once(call("zero.save", source))

    def commands(ours, theirs):
        script = [sys.executable, "-m", "deepspeed.utils.zero_to_fp32"]
        return {
            "statebridge": statebridge("convert", source, ours, "--to", "safetensors", "--subtree", "model"),
            "zero_to_fp32": [*script, source, theirs, "--safe_serialization"],
        }

    outputs = [options.memory / "ours", options.memory / "theirs"]
    for command in commands(*outputs).values():
        once(command)
    once(call("zero.check_equal", *outputs))
    for output in outputs:
        remove(output)

    ours, theirs = compare(commands(out, out), out, options.runs).values()
    ratio("faster than zero_to_fp32", theirs.seconds / ours.seconds, "3 or more, within 0.8 GiB")
    remove(source)


def save(folder):
    """249 million parameters with Adam's moments, laid out as stage 3 does, a rank at a time."""
    import torch

    from benchmarks.inputs import _model

    with torch.device("meta"):
        model = _model(1024, 256, 3072, 15, 32000)
    shapes = OrderedDict((name, parameter.shape) for name, parameter in model.named_parameters())
    length = sum(-(-shape.numel() // RANKS) for shape in shapes.values())
    model_states = {
        "module": {name: torch.empty(0, dtype=torch.bfloat16) for name in shapes},
        "buffer_names": [],
        "param_shapes": [shapes],
        "shared_params": {},
        "frozen_param_shapes": {},
        "frozen_param_fragments": {},
        "global_steps": STEP,
        "skipped_steps": 0,
    }
    group = {"lr": 1e-3, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.1, "amsgrad": False, "params": [0]}

    tag = Path(folder, f"global_step{STEP}")
    tag.mkdir(parents=True)
    for rank in range(RANKS):
        slots = {"step": torch.tensor(float(STEP)), "exp_avg": torch.rand(length), "exp_avg_sq": torch.rand(length)}
        wrapper = {
            "zero_stage": 3,
            "partition_count": RANKS,
            "optimizer_state_dict": {"state": {0: slots}, "param_groups": [group]},
            "fp32_flat_groups": [torch.rand(length)],
        }
        torch.save(model_states, tag / f"zero_pp_rank_{rank}_mp_rank_00_model_states.pt")
        torch.save({"optimizer_state_dict": wrapper}, tag / f"bf16_zero_pp_rank_{rank}_mp_rank_00_optim_states.pt")
        del slots, wrapper
    Path(folder, "latest").write_text(tag.name)


def check_equal(ours, theirs):
    import torch
    from safetensors.torch import load_file

    one, other = (load_file(*Path(folder).glob("*.safetensors")) for folder in (ours, theirs))
    assert one.keys() == other.keys() and all(torch.equal(one[name], other[name]) for name in one)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
