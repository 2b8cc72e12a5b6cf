"""Has the real DeepSpeed write the folders that the tests read: python make_deepspeed.py tests/data/runs/deepspeed"""

import shutil
import subprocess
import sys
from pathlib import Path

import tiny
from run_deepspeed import FP16, WARMUP, Job, launch

OWN_ADAMW = {"optimizer": {"type": "AdamW", "params": {"lr": tiny.RATE}}}
OFFLOAD = {"offload_optimizer": {"device": "cpu"}}
SHUFFLED = {"round_robin_gradients": True, "parameter_alignment": True}
FP32_GRADIENTS = {"data_types": {"grad_accum_dtype": "fp32"}}  # at stage 1 in bf16, this selects BF16_Optimizer

# By the number of ranks, and then by name.
JOBS = {
    3: {
        "zero1": {"stage": 1, "dtype": "bf16", "model": "net"},
        "zero1-bf16-optimizer": {"stage": 1, "dtype": "bf16", "config": FP32_GRADIENTS},
        "zero2-shuffled": {"stage": 2, "dtype": "bf16", "zero": SHUFFLED},
        "zero2-fp16-warmup": {"stage": 2, "dtype": "fp16", "config": FP16 | WARMUP},
        "zero2-sgd": {"stage": 2, "optimizer": "sgd"},
        "zero2-elastic": {"stage": 2, "zero": {"elastic_checkpoint": True}},
        "zero3": {"stage": 3, "dtype": "bf16", "optimizer": "with_idle_group", "zero": {"sub_group_size": 10}},
        "zero3-net": {"stage": 3, "model": "net"},
    },
    2: {
        "zero0": {"stage": 0},
        "zero0-bf16": {"stage": 0, "dtype": "bf16"},
        "zero2-fused-adam": {"stage": 2, "optimizer": "fused_adam"},
        "zero3-cpu-adam": {"stage": 3, "dtype": "bf16", "optimizer": "config", "zero": OFFLOAD, "config": OWN_ADAMW},
        "zero3-no-frozen": {"stage": 3, "model": "net", "saving": {"exclude_frozen_parameters": True}},
    },
    11: {"zero2-11-ranks": {"stage": 2}},
}
MADE_UNIVERSAL = ("zero1", "zero3")  # from stages 1 and 2, ds_to_universal fails on a parameter with no axes


def make_universal(run, out):
    command = [sys.executable, "-m", "deepspeed.checkpoint.ds_to_universal", "--inject_missing_state"]
    command += ["--input_folder", run / "checkpoint/global_step3"]
    command += ["--output_folder", out / "checkpoint/global_step3_universal"]
    subprocess.run([*command, "--num_extract_workers=1", "--num_merge_workers=1"], check=True)
    shutil.copy(run / "expected.safetensors", out)


if __name__ == "__main__":
    root = Path(sys.argv[1])
    for ranks, jobs in JOBS.items():
        common = {"model": "odd", "save_at": tiny.HANDED_OVER}
        launch(ranks, [Job(out=root / name, **common | options) for name, options in jobs.items()])
    for name in MADE_UNIVERSAL:
        make_universal(root / name, root / f"universal-{name}")
    for unneeded in (*root.glob("*/checkpoint/*.py"), *root.glob("*/losses.json")):
        unneeded.unlink()
