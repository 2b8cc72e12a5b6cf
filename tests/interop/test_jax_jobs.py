"""Jobs of several JAX processes write their global arrays, with no help from torch.distributed."""

import os
import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
import safetensors.torch
import torch
import torch.distributed as dist
from flax import nnx
from jax._src.distributed import global_state
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from torch.distributed.tensor import Shard, distribute_tensor

import bridge
from bridge.pytrees import meeting
from bridge.pytrees.processes import Processes
from examples import tiny_flax, tiny_torch
from tests.support import ROOT, buckets, ranks, stock

OUTPUTS = {"dcp": "dcp", "torch": "out.pt", "safetensors": "out.safetensors", "orbax": "orbax"}
RULES = [
    bridge.Rule("rows.weight", "rows", "o i -> i o"),
    bridge.Rule("layers.{n}.weight", "stacked", "o i -> n i o"),
]


def noise(shape, dtype="float32", seed=0):
    return stock.numpy(stock.noise(shape, dtype, seed))


def placed(value, devices, *spec, **options):
    """A global array, on a mesh whose axes are "a" and, if `devices` has two, "b"."""
    devices = np.array(devices)
    sharding = NamedSharding(Mesh(devices, ("a", "b")[: devices.ndim]), P(*spec), **options)
    indexes = sharding.addressable_devices_indices_map(value.shape)
    shards = [
        jax.device_put(value[index], jax.sharding.make_single_device_sharding(device, **options))
        for device, index in indexes.items()
    ]
    return jax.make_array_from_single_device_arrays(value.shape, sharding, shards, dtype=value.dtype)


def whole():
    return {
        "rows": noise((12, 12), seed=1),
        "columns": noise((5, 18), "bfloat16", 2),
        "grid": noise((6, 7, 4), "int16", 3),
        "within": noise((4, 3), seed=4),
        "across": noise((9, 2), seed=5),
        "replicated": noise((7, 3), seed=6),
        "reversed": noise((6, 5), "float8_e4m3fn", 7),
        "no_first": noise((8, 3), seed=8),
        "only_last": noise((4, 5), seed=9),
        "lopsided": noise((2, 9), seed=10),
        "pinned": noise((6, 6), seed=11),
        "stacked": noise((2, 6, 6), seed=12),
        "empty": noise((6, 0)),
        "local": noise((3,), seed=13),
    }


def sharded(values):
    """`whole()` in every way that three processes with two devices each can hold it."""
    devices = jax.devices()
    grid = np.reshape(devices, (3, 2))
    layouts = {
        "rows": (devices, "a"),
        "columns": (devices, None, "a"),
        "grid": (grid, "a", None, "b"),
        "within": (grid, "b"),
        "across": (grid, "a"),
        "replicated": (devices,),
        "reversed": (devices[::-1], "a"),
        "no_first": (devices[2:], "a"),
        "only_last": (devices[4:], "a"),
        "lopsided": ([[devices[0], devices[1]], [devices[2], devices[4]]], "b"),  # the first process has all of it
        "stacked": (grid, "b", "a"),
        "empty": (devices, "a"),
    }
    state = {name: placed(values[name], *layout) for name, layout in layouts.items()}
    state["pinned"] = placed(values["pinned"], devices, "a", memory_kind="pinned_host")
    state["local"] = jnp.asarray(values["local"])
    return state


def stored_keys():
    global_state.client.wait_at_barrier("before listing", 60_000)
    keys = [key for key, _ in global_state.client.key_value_dir_get_bytes("statebridge")]
    global_state.client.wait_at_barrier("after listing", 60_000)
    return keys


def bytes_written():
    counters = dict(line.split(": ") for line in Path("/proc/self/io").read_text().splitlines())
    return int(counters["wchar"])


def _formats(folder, urls):
    state = sharded(whole())
    for format, name in OUTPUTS.items():
        assert bridge.convert(state, folder / name, to=format).ok
        assert bridge.verify(state, folder / name).ok
    bridge.convert(state, folder / "shards", to="safetensors")
    bridge.convert({name: state[name] for name in ("rows", "stacked")}, folder / "ruled", rules=RULES)
    for format, url in urls.items():
        bridge.convert(state, url, to=format)

    changed = whole()
    changed["rows"][11, 3] = changed["only_last"][0, 1] = 1
    return bridge.verify(sharded(changed), folder / "dcp").problems


def _shares(folder):
    """How many bytes this process writes of 6 MiB that are sharded, and of as many that are replicated."""
    written = {}
    for name, spec in {"sharded": ("a",), "replicated": ()}.items():
        state = {f"w{i}": placed(noise((768, 341), seed=i), jax.devices(), *spec) for i in range(6)}
        for format, output in OUTPUTS.items():
            before = bytes_written()
            bridge.convert(state, folder / f"{name}-{output}", to=format)
            written[name, format] = bytes_written() - before
    return written


def trained():
    """A model and its optimizer after one update, the same in every process."""
    model = nnx.eval_shape(lambda: tiny_flax.Transformer(nnx.Rngs(0)))
    optimizer = nnx.eval_shape(lambda model: nnx.Optimizer(model, optax.adamw(1e-3), wrt=nnx.Param), model)
    chance = np.random.default_rng(0)

    def filled(leaf):
        return chance.random(leaf.shape, leaf.dtype) if leaf.ndim else np.ones((), leaf.dtype)

    return jax.tree.map(filled, {"model": model, "optimizer": optimizer})


def export(state, path):
    model, optimizer, _ = tiny_torch.build()
    rules = bridge.infer_rules(model, state["model"])
    options = {"like": bridge.get_state(model, optimizer), "rules": rules, "lr": 1e-3}
    bridge.convert(state, path, **options)
    report = bridge.verify(state, path, **options)
    assert report.ok, report


def _training_state(folder):
    grid = np.reshape(jax.devices()[2:], (2, 2))

    def place(leaf):
        return placed(leaf, grid, ("a", "b")) if leaf.ndim else placed(leaf, jax.devices())

    state = jax.tree.map(place, trained())
    adam = state["optimizer"].opt_state[0]
    adam.count.set_value(placed(np.ones((), np.int32), grid))  # which the first process then lacks
    export(state, folder / "exported")

    data = np.arange(12, dtype=np.uint32).reshape(6, 2)
    keys = {
        "each": jax.random.wrap_key_data(placed(data, jax.devices(), "a")),
        "shared": jax.random.wrap_key_data(placed(data[1], jax.devices())),
    }
    bridge.convert({**keys, "epoch": 3}, folder / "run", to="orbax", step=7)
    with_keys = {"rows": sharded(whole())["rows"], "each": keys["each"]}
    bridge.convert(with_keys, folder / "kept", rules=[RULES[0], bridge.Keep(jax="each")])

    # These only look, and a program may call them in one process.
    if jax.process_index() == 0:
        rules = bridge.infer_rules(tiny_torch.Transformer(), state["model"])
        assert bridge.plan(state["model"], rules=rules).tensors > 20
        assert "embedding" in str(bridge.inspect(state))
        assert bridge.to_optax(folder / "exported", like=state["model"], rules=rules).init
        loaded = bridge.to_jax(folder / "dcp", like={"rows": sharded(whole())["rows"]}, include="rows")["rows"]
        assert stock.same_bits(loaded.addressable_shards[1].data, whole()["rows"][2:4])


def error_of(call, *args, **options):
    with pytest.raises(bridge.BridgeError) as raised:
        call(*args, **options)
    return str(raised.value)


def _some_processes(folder):
    """The first process works alone, while the others write a state of their own."""
    state = {"w": placed(whole()["no_first"], jax.devices()[2:], "a"), "step": jnp.ones(())}
    if jax.process_index() > 0:
        return bridge.convert(state, folder / "pair").ok
    bridge.convert({"w": placed(whole()["within"], jax.local_devices(), "a")}, folder / "alone")
    return error_of(bridge.convert, state, folder / "pair")


def _each_alone(folder):
    """In turn, each process writes local arrays to one path: first with keys of its own, and then as a replica."""
    index = jax.process_index()
    error = ""
    for turn in range(jax.process_count()):
        if turn == index:
            write = partial(bridge.convert, {f"x{index}": jnp.ones(2)}, folder / "own keys", overwrite=True)
            error = error_of(write) if index else write().notes
            bridge.convert({"x": jnp.full(2, index)}, folder / "replicas", overwrite=True)
        global_state.client.wait_at_barrier(f"turn {turn}", 60_000)
    return error


def _faults(folder):
    folder = folder / "faults"
    index = jax.process_index()
    rows = placed(whole()["rows"], jax.devices(), "a")
    columns = placed(whole()["rows"], jax.devices(), None, "a")
    other = placed(noise((6, 1 + index)), jax.devices(), "a")

    def fail(done, total):
        if index == 1 and done:
            raise RuntimeError("out of luck")

    donated = placed(whole()["rows"], jax.devices(), "a")
    if index == 2:
        donated.delete()
    errors = {
        "failure": error_of(bridge.convert, {"w": rows}, folder / "out", progress=fail),
        "shape": error_of(bridge.convert, {"w": rows, "x": other}, folder / "out"),
        "key": error_of(bridge.convert, {"w": rows, "x" if index else "y": rows}, folder / "out"),
        "path": error_of(bridge.convert, {"w": rows}, folder / f"out{index}"),
        "dtype": error_of(bridge.convert, {"w": rows}, folder / "out", dtype="bfloat16" if index else None),
        "sharding": error_of(bridge.convert, {"w": columns if index else rows}, folder / "out"),
        "donated": error_of(bridge.convert, {"w": donated}, folder / "out"),
    }
    with pytest.warns(UserWarning, match="differ between the ranks: seed"):
        bridge.convert({"w": rows, "seed": jnp.full(2, index)}, folder.parent / "seeds")
    return errors


def impatient(process, seconds=0.2):
    """One process gives up after this long, and not after ten minutes."""
    limit = seconds if jax.process_index() == process else meeting.SECONDS_TO_GIVE_UP
    return mock.patch.multiple(meeting, POLL_SECONDS=0.05, SECONDS_TO_WARN=0, SECONDS_TO_GIVE_UP=limit)


def _waiting(folder):
    index = jax.process_index()
    state = {"w": placed(whole()["replicated"], jax.devices())}
    barrier = partial(global_state.client.wait_at_barrier, timeout_in_ms=60_000)
    slow, without_last, without_first = (Processes([0, 1, 2]) for _ in range(3))
    errors = {}

    def work():
        if index == 2:
            time.sleep(3)
        return index

    barrier("slow")
    with impatient(0, seconds=2):
        assert slow.run_and_gather(work) == [0, 1, 2]
    if index != 2:
        with impatient(0, seconds=1):
            errors["last"] = error_of(without_last.all_gather, index)
    if index != 0:
        with impatient(1):
            errors["first"] = error_of(without_first.all_gather, index)
    barrier("first")
    if index == 0:
        errors["late"] = error_of(without_first.all_gather, index)
        with impatient(0), pytest.warns(UserWarning, match="Still waiting for process 1"):
            errors["absent"] = error_of(bridge.convert, state, folder / "again")
    barrier("absent")
    assert bridge.convert(state, folder / "again").ok
    return errors


def _job(folder, urls):
    assert not dist.is_initialized()
    results = {"changed": _formats(folder, urls), "shares": _shares(folder)}
    _training_state(folder)
    results["alone"] = _each_alone(folder)
    results |= {"some": _some_processes(folder), "faults": _faults(folder), "keys": stored_keys()}
    return results | {"waiting": _waiting(folder)}


@pytest.fixture(scope="module")
def job(tmp_path_factory, s3_server):
    """The folder and the bucket that a job of three processes has written, and what each process reports."""
    folder = tmp_path_factory.mktemp("job")
    bucket = buckets.Bucket("s3", *s3_server)
    urls = {format: bucket / name for format, name in OUTPUTS.items()}
    yield folder, bucket, ranks.run(3, _job, folder, urls, with_jax=True, jax_devices=2, backend=None)
    bucket.empty()


def reported(job, part):
    return [results[part] for results in job[2]]


def test_stock_readers_find_every_bit_on_disk_and_in_a_bucket(job, tmp_path):
    folder, bucket, _ = job
    for format, name in OUTPUTS.items():
        expected = whole()
        if format == "orbax":  # which holds no array without elements
            del expected["empty"]
        stock.assert_same_tensors(stock.load(folder / name, format), expected)
        stock.assert_same_tensors(stock.load(bucket.download(name, tmp_path / name), format), expected)
    (shard,) = (folder / "shards").glob("*.safetensors")
    stock.assert_same_tensors(safetensors.torch.load_file(shard), whole())


def test_verify_finds_a_change_in_another_process(job):
    expected = {"rows: the bits differ, first at [11, 3].", "only_last: the bits differ, first at [0, 1]."}
    places = [{problem.partition(" That is 1 of ")[0] for problem in problems} for problems in reported(job, "changed")]
    assert places == [expected] * 3


def test_each_process_writes_a_third(job):
    third = 2 * 768 * 341 * 4
    for written in reported(job, "shares"):
        assert len(written) == 8
        assert all(third <= count < 1.1 * third for count in written.values()), written


def test_rules_cut_across_the_shards(job):
    values = whole()
    expected = {"rows.weight": values["rows"].T} | {f"layers.{i}.weight": values["stacked"][i].T for i in range(2)}
    stock.assert_same_tensors(stock.load(job[0] / "ruled", "dcp"), expected)


def test_an_nnx_model_and_its_optimizer_become_torchs(job, tmp_path):
    state = trained()
    exported = stock.load(job[0] / "exported", "dcp")
    moment = state["optimizer"].opt_state[0].mu["blocks"][1]["up"]["kernel"].get_value()
    assert stock.same_bits(exported["optim.state.blocks.1.up.weight.exp_avg"], moment.T)
    assert exported["optim.state.blocks.1.up.weight.step"] == 1
    export(jax.tree.map(jnp.asarray, state), tmp_path / "alone")
    stock.assert_same_tensors(exported, stock.load(tmp_path / "alone", "dcp"))


def test_a_stock_manager_restores_a_step_with_random_keys(job):
    like = {"each": jax.random.split(jax.random.key(0), 6), "shared": jax.random.key(0), "epoch": 0}
    with ocp.CheckpointManager(job[0] / "run") as manager:
        restored = manager.restore(7, args=ocp.args.StandardRestore(like))
    assert restored["epoch"] == 3 and restored["each"].dtype == like["each"].dtype
    assert stock.numpy(restored["each"]).ravel().tolist() == list(range(12))
    assert stock.numpy(restored["shared"]).tolist() == [2, 3]


def test_sharded_keys_that_torch_has_no_place_for_come_back(job):
    assert list(stock.load(job[0] / "kept", "dcp")) == ["rows.weight"]
    assert stock.numpy(bridge.to_jax(job[0] / "kept")["each"]).ravel().tolist() == list(range(12))


def test_only_the_processes_with_shards_take_part(job):
    outsider, *pair = reported(job, "some")
    assert pair == [True, True]
    assert "Process 0 has no shard" in outsider and "1, 2" in outsider
    assert stock.same_bits(stock.load(job[0] / "pair", "dcp")["w"], whole()["no_first"])
    assert stock.same_bits(stock.load(job[0] / "alone", "dcp")["w"], whole()["within"])


def test_processes_with_keys_of_their_own_do_not_replace_each_other(job):
    _, *errors = reported(job, "alone")
    assert all("rank 0 of this job" in error and "its own path" in error for error in errors)
    assert list(stock.load(job[0] / "own keys", "dcp")) == ["x0"]
    assert stock.load(job[0] / "replicas", "dcp")["x"].tolist() == [2, 2]


def test_every_process_hears_of_a_fault_and_nothing_is_left(job):
    errors, *others = reported(job, "faults")
    assert others == [errors] * 2
    assert "Rank 1 failed" in errors["failure"] and "out of luck" in errors["failure"]
    assert "x: float32 (6, 1) on rank 0, float32 (6, 2) on rank 1" in errors["shape"]
    assert "out0 on rank 0" in errors["path"]
    assert "disagree" in errors["dtype"]
    assert "x: " in errors["key"] and "y: " in errors["key"]
    assert "donated or deleted on rank 2" in errors["donated"]
    assert "w: 6×1 shards" in errors["sharding"] and "1×6 shards" in errors["sharding"]
    assert not list(job[0].glob("faults/*"))
    assert stock.load(job[0] / "seeds", "dcp")["seed"].tolist() == [0, 0]


def test_the_coordinator_is_left_with_no_keys(job):
    assert reported(job, "keys") == [[]] * 3


def test_a_slow_process_is_waited_for_and_a_silent_one_is_not(job):
    first, second, third = reported(job, "waiting")
    assert all("Process 2 has stopped" in errors["last"] for errors in (first, second))
    assert all("Process 0 has stopped" in error for error in (second["first"], third["first"], first["late"]))
    assert "Gave up waiting for process 1" in first["absent"] and "jax.device_get" in first["absent"]


def _in_other_order(folder):
    """Torch's ranks are JAX's process indices backwards."""
    dist.init_process_group("gloo", f"file://{folder}/store", world_size=2, rank=1 - jax.process_index())
    values = whole()
    state = {"rows": placed(values["rows"], jax.devices(), "a")}
    bridge.convert(state, folder / "jax")
    bridge.convert(state, folder / "group", group=dist.group.WORLD)
    mesh = dist.init_device_mesh("cpu", (2,))
    state["within"] = distribute_tensor(torch.from_numpy(values["within"]), mesh, [Shard(0)])
    bridge.convert(state, folder / "both", to="dcp")
    return bridge.verify(state, folder / "both").ok


def test_torchs_ranks_need_not_be_the_process_indices(tmp_path):
    assert all(ranks.run(2, _in_other_order, tmp_path, with_jax=True, backend=None))
    for name, keys in {"jax": ["rows"], "group": ["rows"], "both": ["rows", "within"]}.items():
        stock.assert_same_tensors(stock.load(tmp_path / name, "dcp"), {key: whole()[key] for key in keys})


WITHOUT_TORCH = """
import sys, jax, numpy as np, bridge
address, index, folder = sys.argv[1:]
jax.distributed.initialize(
    address, 2, int(index), cluster_detection_method="deactivate", coordinator_bind_address=address
)
sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "a"), jax.P("a"))
value = np.arange(48, dtype=np.float32).reshape(16, 3)
state = {"w": jax.make_array_from_callback(value.shape, sharding, value.__getitem__)}
for format in "dcp", "torch", "safetensors", "orbax":
    bridge.convert(state, f"{folder}/{format}", to=format)
    assert bridge.verify(state, f"{folder}/{format}").ok
assert "torch" not in sys.modules
"""


def test_no_format_needs_torch(tmp_path):
    command = [sys.executable, "-c", WITHOUT_TORCH, f"127.0.0.1:{ranks.free_port()}"]
    environment = os.environ | {"JAX_PLATFORMS": "cpu"}
    processes = [subprocess.Popen([*command, index, tmp_path], cwd=ROOT, env=environment) for index in "01"]
    try:
        assert [process.wait(120) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    assert stock.load(tmp_path / "dcp", "dcp")["w"].ravel().tolist() == list(range(48))
