import contextlib
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import threading
import time

import pytest
import torch

import bridge
from bridge.cli.batch import runner
from bridge.core.ranks import Ranks
from tests.support import LONG, ROOT, ranks, stock

JOBS = """
[defaults]
subtree = "model"

[[job]]
source = "runs/step-*"
destination = "exports/{name}.safetensors"
dtype = "bfloat16"

[[job]]
source = "runs/step-*"
destination = "exports/orbax"
step = "{step}"
"""


def state(step):
    return {"model": {f"w{n}": torch.full((40, 40), step + n / 7) for n in range(4)}, "step": step}


@pytest.fixture
def jobs(tmp_path):
    for step in (2, 10):
        stock.save(state(step), tmp_path / "runs" / f"step-{step}", "dcp")
    (tmp_path / "jobs.toml").write_text(JOBS)
    return tmp_path / "jobs.toml"


def run(file, workers=1):
    return runner.run(file, workers, False, None, Ranks(), None)


def statuses(file, workers=1):
    return [job.status for job in run(file, workers).jobs]


def check_outputs(folder, complete=True):
    for step in (2, 10):
        if complete or (folder / f"exports/step-{step}.safetensors").exists():
            half = {name: tensor.bfloat16() for name, tensor in state(step)["model"].items()}
            stock.assert_same_tensors(stock.load(folder / f"exports/step-{step}.safetensors", "safetensors"), half)
        if complete or (folder / f"exports/orbax/{step}").exists():
            stock.assert_same_tensors(
                stock.load(folder / f"exports/orbax/{step}/default", "orbax"), state(step)["model"]
            )


def test_a_rerun_does_only_what_is_due(jobs, tmp_path):
    planned = json.loads(stock.command("batch", jobs, "--dry-run", "--json").stdout)
    assert [job["status"] for job in planned["jobs"]] == ["planned"] * 4 and not (tmp_path / "exports").exists()
    assert statuses(jobs, 3) == ["done"] * 4
    check_outputs(tmp_path)
    assert statuses(jobs) == ["skipped"] * 4

    stock.save(state(3), tmp_path / "runs/step-2", "dcp")
    assert statuses(jobs) == ["done", "skipped"] * 2
    jobs.write_text(JOBS.replace("bfloat16", "float16"))
    next((tmp_path / "exports/orbax/10").rglob("0.0")).unlink()
    assert statuses(jobs) == ["done", "done", "skipped", "done"]
    assert stock.load(tmp_path / "exports/step-2.safetensors", "safetensors")["w0"][0, 0] == 3


def test_a_failed_job_does_not_stop_the_rest_and_a_strangers_file_stays(jobs, tmp_path):
    (broken := next((tmp_path / "runs/step-2").glob("*.distcp"))).write_bytes(broken.read_bytes()[:-50])
    os.utime(broken, (0, 0))
    (tmp_path / "exports").mkdir()
    stock.save({"mine": torch.ones(1)}, tmp_path / "exports/step-10.safetensors", "safetensors")
    result = stock.command("batch", jobs, "--jobs", "2")
    assert result.returncode == 1 and "1 done, 0 skipped, 3 failed" in result.stdout
    assert list(stock.load(tmp_path / "exports/step-10.safetensors", "safetensors")) == ["mine"]


def test_a_checkpoint_that_is_being_written_is_left_for_next_time(jobs, tmp_path):
    (metadata := tmp_path / "runs/step-10/.metadata").rename(tmp_path / "later")
    assert statuses(jobs) == ["done", "skipped"] * 2
    (tmp_path / "later").rename(metadata)
    assert statuses(jobs) == ["skipped", "done"] * 2

    data = stock.save(state(11), tmp_path / "whole.pt", "torch").read_bytes()
    (growing := tmp_path / "runs/step-11.pt").write_bytes(data[:1000])
    jobs.write_text('[[job]]\nsource = "runs/*.pt"\ndestination = "exports/{stem}"')
    threading.Timer(0.3, growing.write_bytes, [data]).start()
    assert (statuses(jobs), statuses(jobs)) == (["skipped"], ["done"])


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("{name}", "all", "both .*step-2 and .*step-10 would write it"),
        ("{name}", "{nme}", r"job 1: destination: \{nme\} cannot be filled in"),
        ("dtype", "dtyp", "job 1: dtyp: there is no such field. The nearest is dtype"),
        ('"bfloat16"', '"half precision"', "job 1: dtype must be one of"),
        ("[[job]]", "[[jobs]]", "jobs: the tables are"),
        ('destination = "exports/orbax"', "", "job 2: destination: it is missing"),
        ('"model"', "model", "not valid TOML"),
    ],
)
def test_a_mistake_is_named_before_any_job_runs(old, new, message, jobs, tmp_path):
    jobs.write_text(JOBS.replace(old, new))
    with pytest.raises(bridge.BridgeError, match=message):
        run(jobs)
    assert not (tmp_path / "exports").exists()


def test_a_file_as_people_type_it(jobs, tmp_path):
    text = JOBS.replace('subtree = "model"', "subtree = 'model'  # é\nmax-memory = '1 GB'\nexclude = 'step'").replace(
        "step-*", "step-*/"
    )
    jobs.write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    assert run(jobs).ok
    check_outputs(tmp_path)


def test_two_runs_at_once(jobs, tmp_path):
    runs = [
        subprocess.Popen([sys.executable, "-m", "bridge", "batch", jobs, "--jobs", "2"], stdout=subprocess.PIPE)
        for _ in range(2)
    ]
    assert [process.wait() for process in runs] == [0, 0]
    check_outputs(tmp_path)
    assert not list(tmp_path.glob("exports/**/.*statebridge*"))


def _run_after(ready, file):
    runner.job_files.read(file)
    ready.touch()
    try:
        run(file, 2)
    except KeyboardInterrupt:
        os._exit(0)


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT])
def test_an_interrupted_run_leaves_nothing_that_looks_complete(how, jobs, tmp_path):
    moments, ready = random.Random(0), tmp_path / "ready"
    for _ in range(100 if LONG else 20):
        shutil.rmtree(tmp_path / "exports", ignore_errors=True)
        process = ranks.fork(_run_after, ready, jobs)
        while not ready.exists():
            time.sleep(0.001)
        time.sleep(moments.uniform(0, 0.15))
        with contextlib.suppress(ProcessLookupError):  # it may have finished
            os.kill(process.pid, how)
        process.join()
        ready.unlink()
        check_outputs(tmp_path, complete=False)
        assert run(jobs).ok and not list(tmp_path.glob("exports/**/.*statebridge*"))
    check_outputs(tmp_path)


def test_the_example_exports_every_step(jobs, tmp_path):
    shutil.copy(ROOT / "scripts/export-run.toml", tmp_path / "runs")
    assert statuses(tmp_path / "runs/export-run.toml") == ["done"] * 4
    assert stock.load(tmp_path / "runs/exports/step-10.safetensors", "safetensors")["w0"].dtype == torch.bfloat16
    assert stock.load(tmp_path / "runs/exports/orbax/10/default", "orbax")["step"] == 10
