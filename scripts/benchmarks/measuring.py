"""Times whole processes. This module stays small, since a child's peak memory starts from its parent's."""

import os
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple


class Result(NamedTuple):
    seconds: float
    gib: float


def statebridge(*arguments):
    return [sys.executable, "-m", "bridge", *arguments]


def call(function, *arguments, ranks=None):
    """The command that runs `module.function` of this package, under torchrun if there are `ranks`."""
    launch = ["-m", "torch.distributed.run", "--master-addr=127.0.0.1", f"--nproc-per-node={ranks}"] if ranks else []
    module, name = function.split(".")
    return [sys.executable, *launch, "-m", f"benchmarks.{module}", name, *arguments]


def remove(path):
    shutil.rmtree(path) if Path(path).is_dir() else Path(path).unlink(missing_ok=True)


def once(command, quiet=True):
    """A command that prints `seconds=X` has timed its own work, without its imports."""
    started = time.perf_counter()
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE if quiet else None, text=True) as process:
        output = process.stdout.read() if quiet else ""
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise SystemExit(f"{command} failed")
    own = output.rpartition("seconds=")
    return Result(float(own[2]) if own[1] else time.perf_counter() - started, usage.ru_maxrss / 2**20)


def compare(commands, out, runs):
    """The commands take turns, so that all see the same machine. Each writes `out`. Prints and returns medians."""
    found = {name: [] for name in commands}
    for _ in range(runs):
        for name, command in commands.items():
            found[name].append(once(command))
            remove(out)
    results = {name: Result(*map(statistics.median, zip(*rows, strict=True))) for name, rows in found.items()}
    for name, result in results.items():
        spread = f"{min(found[name]).seconds:.2f} to {max(found[name]).seconds:.2f} s"
        print(f"{name:58}{result.seconds:8.2f} s{result.gib:7.2f} GiB   {spread}", flush=True)
    return results


def ratio(what, value, target=""):
    print(f"  {what}: {value:.2f}×{f' (target: {target})' * bool(target)}", flush=True)
