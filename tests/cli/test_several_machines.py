import json
import os
import signal
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist

import bridge
from tests.support import ranks, stock

STATE = {
    "model": {"large": stock.noise((3000, 2001)), **{f"w{n}": stock.noise((301, 700), seed=n) for n in range(20)}},
    "step": 3,
}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return stock.save(STATE, tmp_path_factory.mktemp("machines") / "in", "dcp")


def two_nodes(*arguments):
    launch = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nnodes=2",
        "--master-addr=127.0.0.1",
        f"--master-port={ranks.free_port()}",
    ]
    commands = [[*launch, f"--node-rank={node}", "-m", "bridge", *map(str, arguments)] for node in range(2)]
    nodes = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for command in commands]
    outputs = [node.communicate(timeout=200)[0] for node in nodes]
    assert [node.returncode for node in nodes] == [0, 0] and not outputs[1]
    return json.loads(outputs[0])


def test_convert_on_two_nodes(source, tmp_path):
    assert two_nodes("convert", source, tmp_path / "out", "--json")["ok"]
    stock.assert_same_tensors(stock.load(tmp_path / "out", "orbax"), STATE)


def test_batch_on_two_nodes(source, tmp_path):
    jobs = [f'[[job]]\nsource = "{source}"\ndestination = "{to}"\nto = "{to}"' for to in ("dcp", "safetensors")]
    (tmp_path / "jobs.toml").write_text("\n".join(jobs))
    assert [job["status"] for job in two_nodes("batch", tmp_path / "jobs.toml", "--json")["jobs"]] == ["done"] * 2
    stock.assert_same_tensors(stock.load(tmp_path / "dcp", "dcp"), STATE)
    stock.assert_same_tensors(stock.load(next(tmp_path.glob("safetensors/*.safetensors")), "safetensors"), STATE)


def _bytes_read():
    with open("/proc/self/io") as counters:
        return int(counters.readline().split()[1])


def _share(source, folder):
    shares = []
    for to in ("orbax", "orbax", "dcp", "safetensors"):  # the first also reads modules
        before = _bytes_read()
        report = bridge.convert(source, folder / to, to=to, group=dist.group.WORLD, max_memory="32MiB", overwrite=True)
        shares.append((_bytes_read() - before) * dist.get_world_size() / report.nbytes)
    bridge.convert({"a/b": STATE["model"]["w0"]}, folder / "ocdbt", group=dist.group.WORLD, max_memory="4MiB")
    return shares[1:]


@pytest.mark.skipif(not os.path.exists("/proc/self/io"), reason="needs Linux's counters")
@pytest.mark.parametrize("size", [1, 2, 4])
def test_each_rank_reads_an_equal_share(size, source, tmp_path):
    shares = [share for shares in ranks.run(size, _share, source, tmp_path) for share in shares]
    print(f"{size} ranks: each reads {min(shares):.2f} to {max(shares):.2f} of an equal share")
    assert min(shares) > 0.8 and max(shares) < 1.2
    assert all(bridge.verify(source, tmp_path / to).ok for to in ("orbax", "dcp", "safetensors"))
    assert stock.same_bits(stock.load(tmp_path / "ocdbt", "orbax")["a/b"], STATE["model"]["w0"])


def _one_is_killed(rank, victim, source, folder):
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)

    def progress(done, total):
        if rank == victim:
            os.kill(os.getpid(), signal.SIGKILL)

    with pytest.raises(bridge.BridgeError, match="Another rank has stopped"):
        bridge.convert(source, folder / "out", group=dist.group.WORLD, progress=progress)
    os._exit(0)


@pytest.mark.parametrize("victim", [0, 1])
def test_a_killed_rank_ends_the_others_with_nothing_committed(victim, source, tmp_path):
    processes = [ranks.fork(_one_is_killed, rank, victim, source, tmp_path) for rank in range(2)]
    for process in processes:
        process.join(60)
    assert [process.exitcode for process in processes] == [-signal.SIGKILL * (rank == victim) for rank in range(2)]
    assert not (tmp_path / "out").exists()
    bridge.convert({"w": torch.ones(1)}, tmp_path / "out")
    assert not list(tmp_path.glob(".out*"))
