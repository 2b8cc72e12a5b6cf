"""Starts an example on several CPU ranks of this machine."""

import os
import subprocess
import sys
from pathlib import Path


def torchrun(ranks, module, *arguments):
    launch = [
        "-m",
        "torch.distributed.run",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
        "--local-addr=127.0.0.1",
    ]
    command = [sys.executable, *launch, f"--nproc-per-node={ranks}", "-m", module, *map(str, arguments)]
    settings = {
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "OMP_NUM_THREADS": "1",
        "JAX_PLATFORMS": "cpu",
        "JAX_NUM_CPU_DEVICES": "1",
    }
    result = subprocess.run(
        command, cwd=Path(__file__).parents[1], env=os.environ | settings, capture_output=True, text=True
    )
    if result.returncode:
        raise RuntimeError(result.stderr[-5000:])
