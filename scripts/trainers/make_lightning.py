"""Has Lightning write what tests/data/runs/lightning holds."""

import contextlib
import json
import shutil
import tempfile
from pathlib import Path

import lightning_job
import tiny
import torch

STORED = Path(__file__).resolve().parents[2] / "tests/data/runs/lightning"
FILES = {"objects": {"has_objects": True, "averages": True}, "manual": {"is_manual": True}}
# The runs whose counters are stored, at each step or at the end of each epoch.
COUNTED = {
    "one epoch": {},
    "one epoch, accumulated": {"accumulate": 3},
    "epochs": {"batches": 3, "intervals": ["step", "epoch"]},
    "epochs, accumulated": {"batches": 7, "accumulate": 3, "intervals": ["step", "epoch"]},
    "manual": {"batches": 3, "is_manual": True},
    "skipped steps": {"precision": "16-mixed"},
}


def counters(file):
    """A checkpoint without its tensors."""
    saved = torch.load(file, weights_only=False)
    steps = [int(slots["step"]) for optimizer in saved["optimizer_states"] for slots in optimizer["state"].values()]
    fit_loop = {key: value for key, value in saved["loops"]["fit_loop"].items() if "val_loop" not in key}
    return {
        "step": max(steps, default=0),
        "epoch": saved["epoch"],
        "global_step": saved["global_step"],
        "fit_loop": fit_loop,
        "last_epochs": [scheduler["last_epoch"] for scheduler in saved["lr_schedulers"]],
    }


def counted_runs():
    jobs = dict(COUNTED)
    for title in ("epochs", "epochs, accumulated"):
        jobs[f"{title}, at their ends"] = {**COUNTED[title], "saves_epochs": True}
    lightning_job.run_all([{**job, "folder": f"counted/{title}", "until": 9} for title, job in jobs.items()])
    runs = {title: map(counters, Path("counted", title).glob("*.ckpt")) for title in jobs}
    return {title: sorted(run, key=lambda saved: saved["global_step"]) for title, run in runs.items()}


def main():
    shutil.rmtree(STORED, ignore_errors=True)
    STORED.mkdir(parents=True)
    lightning_job.run_all([{**job, "folder": name, "until": tiny.HANDED_OVER} for name, job in FILES.items()])
    for name, job in FILES.items():
        shutil.copy(lightning_job.Job(name, **job).checkpoint(tiny.HANDED_OVER), STORED / f"{name}.ckpt")
    job = {"folder": "sharded", "strategy": "sharded", "until": tiny.HANDED_OVER}
    tiny.torchrun(3, Path(lightning_job.__file__).resolve(), json.dumps([job]))
    shutil.copytree(lightning_job.Job(**job).checkpoint(tiny.HANDED_OVER), STORED / "sharded.ckpt")
    (STORED / "counters.json").write_text(json.dumps(counted_runs(), separators=(",", ":")) + "\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        main()
