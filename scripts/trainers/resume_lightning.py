"""Takes Lightning's runs to NNX with Optax and back, and checks that Lightning resumes on the unbroken run's curve."""

import json
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import lightning_job
import tiny
import tiny_nnx

import bridge

RANKS = 2
NAMES = bridge.Sections(param_names=tiny.param_names())
ALONE = {
    "a file with objects": {"has_objects": True},
    "names in the groups": {"is_named": True},
    "over an epoch's end": {"batches": 2},
    "saved at an epoch's end, with a scheduler by epochs": {
        "batches": 3,
        "saves_epochs": True,
        "validates": True,
        "intervals": ["epoch"],
    },
    "two optimizers, stepped by hand": {"is_manual": True},
}
TOGETHER = {
    "DDP": {"strategy": "ddp"},
    "ModelParallelStrategy's folder": {"strategy": "sharded"},
    "FSDPStrategy's folder": {"strategy": "fsdp"},
}


def schedule_of(job):
    if job.get("intervals") == ["epoch"]:
        return lambda count: tiny_nnx.schedule(count // job["batches"])
    return tiny_nnx.schedule


def statebridge(*arguments):
    subprocess.run([sys.executable, "-m", "bridge", *map(str, arguments)], check=True, stdout=subprocess.DEVNULL)


def migrate(folder, job, ranks):
    """Write migrated.ckpt, which took its last steps in JAX, and control.ckpt, which then lost its moments."""
    saved = lightning_job.Job(folder / "unbroken", **job).checkpoint(tiny.HANDED_OVER)
    rules = tiny_nnx.RULES if job.get("is_named") or saved.is_dir() else [*tiny_nnx.RULES, NAMES]
    state = tiny_nnx.load(saved, rules, schedule_of(job))
    tiny_nnx.train(state, ranks)
    like = bridge.open(saved, whole=True)
    bridge.convert(state, folder / "migrated.ckpt", like=like, rules=rules, lr=schedule_of(job))
    tiny_nnx.forget_moments(state)
    bridge.convert(state, folder / "control.ckpt", like=like, rules=rules, lr=schedule_of(job))


def through_orbax(folder):
    """Write copied.ckpt on the command line."""
    saved = folder / f"unbroken/step={tiny.HANDED_BACK}.ckpt"
    rules = folder / "rules.toml"
    rules.write_text(bridge.Rules([*tiny_nnx.RULES, NAMES]).to_toml())
    statebridge("inspect", saved, "--whole")
    statebridge("convert", saved, folder / "orbax", "--whole", "--rules", rules)
    back = ["convert", folder / "orbax", folder / "copied.ckpt", "--like", saved, "--whole"]
    for flags in ([], ["--overwrite", "--dry-run"], ["--overwrite"]):
        statebridge(*back, *flags)
    statebridge("verify", saved, folder / "copied.ckpt", "--whole")


def prove(root, jobs, ranks, train):
    folders = {title: root / str(number) for number, title in enumerate(jobs)}
    train([{**job, "folder": str(folders[title] / "unbroken")} for title, job in jobs.items()])
    resumed = []
    for number, (title, job) in enumerate(jobs.items()):
        folder = folders[title]
        migrate(folder, job, ranks)
        if number == 0 or job.get("strategy") == "sharded":
            through_orbax(folder)
        for file in sorted(folder.glob("*.ckpt")):
            resumed.append({**job, "folder": str(folder / file.stem), "resume": str(file)})
    train(resumed)

    verdicts = []
    for title, folder in folders.items():
        losses = {file.parent.name: json.loads(file.read_text()) for file in folder.glob("*/losses.json")}
        unbroken = losses["unbroken"][tiny.HANDED_BACK :]
        verdicts.append(tiny.judge(f"Lightning, {title}", unbroken, losses["migrated"], losses["control"]))
        if "copied" in losses:
            verdicts.append(tiny.judge("  through Orbax", unbroken, losses["copied"], losses["control"]))
    return verdicts


def main():
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as root:
        verdicts = prove(Path(root, "alone"), ALONE, 1, lightning_job.run_all)
        verdicts += prove(
            Path(root, "together"),
            TOGETHER,
            RANKS,
            lambda jobs: tiny.torchrun(RANKS, lightning_job.__file__, json.dumps(jobs)),
        )
    return all(verdicts)


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
