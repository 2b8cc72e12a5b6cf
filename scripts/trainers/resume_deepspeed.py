"""A DeepSpeed run goes on in JAX and comes back, and the real DeepSpeed resumes it on an unbroken run's loss curve.

It is saved on three ranks at each stage, and each universal checkpoint is resumed at every stage on two ranks and at
its own on three. With --own-adams, DeepSpeed's CPUAdam and FusedAdam run too, which it takes minutes to compile.
"""

import json
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import tiny
import tiny_nnx
from run_deepspeed import FP16, RAMP, WARMUP, Job, launch

import bridge

RANKS = 3
OWN_ADAMW = {"optimizer": {"type": "AdamW", "params": {"lr": tiny.RATE}}}
RUNS = {
    "stage 0": {"stage": 0},
    "stage 1": {"stage": 1},
    "stage 2": {"stage": 2, "zero": {"round_robin_gradients": True}},
    "stage 3": {"stage": 3, "zero": {"sub_group_size": 100}},
    "WarmupLR": {"stage": 2, "config": WARMUP},
}
OWN_ADAMS = {
    "CPUAdam": {
        "stage": 3,
        "optimizer": "config",
        "config": OWN_ADAMW,
        "zero": {"offload_optimizer": {"device": "cpu"}},
    },
    "FusedAdam": {"stage": 2, "optimizer": "config", "config": OWN_ADAMW},
}
# JAX does not round as DeepSpeed does, so these go through Orbax on the command line and take no steps there.
THROUGH_ORBAX = {
    "bf16 stage 2": {"stage": 2, "dtype": "bf16", "zero": {"parameter_alignment": True}},
    "bf16 stage 3": {"stage": 3, "dtype": "bf16"},
    "BF16_Optimizer": {"stage": 1, "dtype": "bf16", "config": {"data_types": {"grad_accum_dtype": "fp32"}}},
    "fp16 stage 2": {"stage": 2, "dtype": "fp16", "config": FP16},
    "SGD stage 2": {"stage": 2, "optimizer": "sgd"},
}


def warmup(count):
    """WarmupLR's rate. It first steps after the optimizer has, and to its iteration 0."""
    progress = (count - 1) / RAMP["warmup_num_steps"]
    return RAMP["warmup_min_lr"] + progress * (RAMP["warmup_max_lr"] - RAMP["warmup_min_lr"])


def through_jax(folder, options):
    """Write `back` after steps in JAX, and `control` with the moments forgotten."""
    run = folder / "checkpoint"
    schedule = warmup if "scheduler" in options.get("config", {}) else tiny_nnx.schedule
    rules = [*tiny_nnx.RULES, bridge.Sections(param_names=tiny.param_names())]
    state = tiny_nnx.load(run, rules, schedule)
    tiny_nnx.train(state, RANKS)
    bridge.convert(state, folder / "back", like=bridge.open(run, whole=True), rules=rules, lr=schedule)
    tiny_nnx.forget_moments(state)
    bridge.convert(state, folder / "control", like=bridge.open(run, whole=True), rules=rules, lr=schedule)


def statebridge(*arguments):
    subprocess.run([sys.executable, "-m", "bridge", *map(str, arguments)], check=True, capture_output=True)


def through_orbax(folder):
    run, orbax, back = folder / "checkpoint", folder / "orbax", folder / "back"
    statebridge("convert", run, orbax, "--whole")
    statebridge("convert", orbax, back, "--like", run, "--whole")


def check_commands(folder):
    run, orbax, back = folder / "checkpoint", folder / "orbax", folder / "back"
    statebridge("inspect", run)
    statebridge("verify", run)
    statebridge("verify", run, orbax, "--whole")
    statebridge("convert", orbax, back, "--like", run, "--whole", "--overwrite", "--dry-run")
    statebridge("convert", orbax, back, "--like", run, "--whole", "--overwrite")
    statebridge("verify", run, back, "--whole")


def resumed(root, name, options, ranks, stage):
    """The jobs that resume a run, and its control."""
    # With round_robin_gradients on, DeepSpeed puts a universal checkpoint's values in the wrong places.
    if stage != options["stage"] or "round_robin_gradients" in options.get("zero", {}):
        options = options | {"stage": stage, "zero": {}}
    control = {"resume": root / name / "control"}
    if name in THROUGH_ORBAX:
        control = {"resume": root / name / "back", "loading": {"load_optimizer_states": False}}
    out = root / name / f"at stage {stage} on {ranks} ranks"
    return [
        Job(out=out / "back", steps=tiny.STEPS, resume=root / name / "back", **options),
        Job(out=out / "control", steps=tiny.STEPS, **control, **options),
    ]


def result(folder):
    return json.loads((folder / "losses.json").read_text())


def judged(name, back, control):
    unbroken, migrated = result(back.out.parents[1]), result(back.out)
    start = tiny.HANDED_OVER if name in THROUGH_ORBAX else tiny.HANDED_BACK
    title = f"DeepSpeed {name}, resumed {back.out.parent.name}"
    is_on_curve = tiny.judge(title, unbroken["losses"][start:], migrated["losses"], result(control.out)["losses"])
    return is_on_curve and migrated["samples"] == unbroken["samples"]


def main(root, through_nnx):
    runs = through_nnx | THROUGH_ORBAX
    saving = {"save_at": tiny.HANDED_OVER, "steps": tiny.STEPS}
    launch(RANKS, [Job(out=root / name, **saving, **options) for name, options in runs.items()])
    for name, options in through_nnx.items():
        through_jax(root / name, options)
    for name in THROUGH_ORBAX:
        through_orbax(root / name)
    check_commands(root / "bf16 stage 3")

    on_three = [(name, resumed(root, name, options, RANKS, options["stage"])) for name, options in runs.items()]
    staged = [(f"stage {saved}", stage) for saved in (1, 2, 3) for stage in (1, 2, 3)]
    on_two = [(name, resumed(root, name, runs[name], 2, stage)) for name, stage in staged]
    for ranks, pairs in ((RANKS, on_three), (2, on_two)):
        launch(ranks, [job for _, jobs in pairs for job in jobs])
    verdicts = [judged(name, *jobs) for name, jobs in on_three + on_two]
    return all(verdicts)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as folder:
        passed = main(Path(folder), RUNS | OWN_ADAMS if "--own-adams" in sys.argv else RUNS)
    sys.exit(0 if passed else 1)
