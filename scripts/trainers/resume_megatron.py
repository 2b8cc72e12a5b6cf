"""Takes megatron-core's runs to NNX with Optax and back, and checks that it resumes on the unbroken run's curve."""

import json
import subprocess
import sys
import tempfile
import warnings
from importlib.metadata import version
from pathlib import Path

import megatron_job
import megatron_nnx
import tiny
import tiny_nnx

import bridge

RANKS = 2
IN_JAX = {
    "tensor parallel": {"tensor_parallel": 2},
    "the distributed optimizer": {"sharding": "fully_reshardable"},
    "bfloat16 with masters, and no steps in JAX": {"bf16": True},  # which would round in other places
}
THROUGH_ORBAX = {
    "bfloat16 with the distributed optimizer": {"bf16": True, "sharding": "fully_reshardable"},
}
if version("megatron-core").startswith("0.16."):  # later, the experts need a GPU
    THROUGH_ORBAX["experts, with a chain of optimizers"] = {"bf16": True, "experts": 2, "expert_parallel": 2}


def statebridge(*arguments):
    subprocess.run([sys.executable, "-m", "bridge", *map(str, arguments)], check=True, stdout=subprocess.DEVNULL)


def train(jobs):
    tiny.torchrun(RANKS, megatron_job.__file__, json.dumps(jobs))


def in_jax(folder):
    """Write migrated, which took its last steps in JAX, and control, which then lost its moments."""
    state = megatron_nnx.load(folder / "saved")
    megatron_nnx.train(state)
    options = {"like": bridge.open(folder / "saved", whole=True), "rules": megatron_nnx.RULES, "lr": tiny_nnx.schedule}
    bridge.convert(state, folder / "migrated", **options)
    tiny_nnx.forget_moments(state)
    bridge.convert(state, folder / "control", **options)


def through_orbax(folder):
    """Write migrated on the command line, and control, whose first moments are zero."""
    saved = folder / "saved"
    statebridge("inspect", saved, "--whole")
    statebridge("convert", saved, folder / "orbax", "--whole")
    back = ["convert", folder / "orbax", folder / "migrated", "--like", saved, "--whole"]
    for flags in ([], ["--overwrite", "--dry-run"], ["--overwrite"]):
        statebridge(*back, *flags)
    statebridge("verify", saved, folder / "migrated", "--whole")

    whole = bridge.open(saved, whole=True)
    state = {name: {**slots, "exp_avg": slots["exp_avg"][...] * 0} for name, slots in whole["optim"]["state"].items()}
    bridge.convert({**whole, "optim": {**whole["optim"], "state": state}}, folder / "control", like=whole)


def is_refused(buckets):
    try:
        bridge.open(buckets, whole=True)
    except bridge.BridgeError as error:
        return "dp_reshardable" in str(error)
    print("FAILED Megatron: flat buckets were not refused")
    return False


def prove(root):
    jobs = IN_JAX | THROUGH_ORBAX
    folders = {title: root / str(number) for number, title in enumerate(jobs)}
    first = []
    for title, job in jobs.items():
        until = tiny.HANDED_BACK if job.get("bf16") else tiny.HANDED_OVER
        first.append({**job, "until": until, "save": str(folders[title] / "saved")})
        first.append({**job, "losses": str(folders[title] / "unbroken.json")})
    train([*first, {"until": 1, "sharding": "dp_reshardable", "save": str(root / "buckets")}])

    resumed = []
    for title, folder in folders.items():
        (in_jax if title in IN_JAX else through_orbax)(folder)
        for name in ("migrated", "control"):
            resumed.append({**jobs[title], "resume": str(folder / name), "losses": str(folder / f"{name}.json")})
    train(resumed)

    verdicts = [is_refused(root / "buckets")]
    for title, folder in folders.items():
        losses = {file.stem: json.loads(file.read_text()) for file in folder.glob("*.json")}
        curves = losses["unbroken"][tiny.HANDED_BACK :], losses["migrated"], losses["control"]
        way = "JAX" if title in IN_JAX else "Orbax"
        verdicts.append(tiny.judge(f"Megatron through {way}, {title}", *curves))
    return all(verdicts)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as root:
        sys.exit(0 if prove(Path(root)) else 1)
