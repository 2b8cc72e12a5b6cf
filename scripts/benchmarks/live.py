"""Gather, OrbaxWriter and to_jax on live DTensors, beside torch's own."""

import resource
import shutil
import statistics
import sys
import time

import jax
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed._state_dict_utils import _gather_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

import bridge
from benchmarks.measuring import ratio


def medians(works, runs, after=lambda: None):
    """They take turns, after one turn to warm up."""
    found = {name: [] for name in works}
    for _ in range(runs + 1):
        for name, work in works.items():
            dist.barrier()
            started = time.perf_counter()
            result = work()
            dist.barrier()
            found[name].append(time.perf_counter() - started)
            del result
            after()
    for name, times in found.items():
        print(f"{name:58}{statistics.median(times[1:]):8.3f} s")
    return [statistics.median(times[1:]) for times in found.values()]


def main(folder, runs):
    dist.init_process_group("gloo")
    rank, runs, mesh = dist.get_rank(), max(int(runs), 5), init_device_mesh("cpu", (2,))
    sys.stdout = None if rank else sys.stdout
    address = "127.0.0.1:29617"
    jax.distributed.initialize(
        address, 2, rank, cluster_detection_method="deactivate", coordinator_bind_address=address
    )

    def state(count, rows, columns):
        return {
            f"w{number}": DTensor.from_local(torch.randn(rows // 2, columns), mesh, [Shard(0)])
            for number in range(count)
        }

    def clear():
        if rank == 0:
            shutil.rmtree(out)

    large, out = state(48, 2048, 2048), f"{folder}/out"
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    dcp.save(large, storage_writer=bridge.OrbaxWriter(out))
    extra = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
    print(f"OrbaxWriter's extra memory on a rank: {extra >> 10} MiB")
    clear()
    writers = {
        f"{writer.__name__}, 48 × 16 MiB": lambda writer=writer: dcp.save(large, storage_writer=writer(out))
        for writer in (bridge.OrbaxWriter, dcp.FileSystemWriter)
    }
    ours, theirs = medians(writers, runs, clear)
    ratio("the time of FileSystemWriter", ours / theirs, "1.25 or less")

    for name, tensors, target in (("48 × 16 MiB", large, 2.5), ("2,000 × 1 KiB", state(2000, 16, 16), 10)):
        for whom, only in (("rank 0", (0,)), ("all", ())):
            gathers = {
                f"{who}, {name} to {whom}": lambda gather=gather, tensors=tensors, only=only: gather(
                    tensors, ranks_only=only
                )
                for who, gather in (("gather", bridge.gather), ("torch", _gather_state_dict))
            }
            ours, theirs = medians(gathers, runs)
            ratio("faster", theirs / ours, f"{target if only else 1} or more")

    sizes = {"1 MB": state(64, 64, 64), "1 GB": state(64, 2048, 2048)}
    small, big = medians(
        {
            f"to_jax(copy=False), 64 tensors, {size}": lambda s=s: bridge.to_jax(s, copy=False)
            for size, s in sizes.items()
        },
        20,
    )
    ratio("1 GB over 1 MB", big / small, "about 1")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[2:])
