"""`TorchSave` and `TorchRestore` under a stock CheckpointManager."""

import gc
import subprocess
import sys
import threading
import weakref
from contextlib import nullcontext, suppress
from types import SimpleNamespace
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
import torch
import torch.distributed as dist

import bridge
from bridge.interop import orbax_item
from bridge.pytorch.tensors import TorchTensor
from tests.support import ranks, stock, training
from tests.support.orbax_gcs import on_the_emulator

RULES = [bridge.Rule("{name}.weight", "{name}/kernel", "o i -> i o")]


def weights():
    return {"square.weight": stock.noise((6, 6), "bfloat16"), "odd.weight": stock.noise((7, 3), seed=1)}


def kernels(state):
    return {name.removesuffix(".weight"): {"kernel": stock.numpy(weight.T)} for name, weight in state.items()}


def save(run, args, step=1, **options):
    with ocp.CheckpointManager(run, options=ocp.CheckpointManagerOptions(**options)) as manager:
        manager.save(step, args=args)


def restore(run, args=None, step=1):
    with ocp.CheckpointManager(run) as manager:
        return manager.restore(step, args=args)


def loss(model):
    return model(torch.arange(10).reshape(2, 5)).item()


@pytest.fixture
def gate(monkeypatch):
    """Holds the writing back until it is set."""
    gate = threading.Event()
    write = orbax_item.ItemSave.write
    monkeypatch.setattr(orbax_item.ItemSave, "write", lambda save: gate.wait(60) and write(save))
    return gate


@pytest.mark.parametrize("is_async", [True, False])
def test_a_resumed_run_is_the_unbroken_one(is_async, tmp_path):
    model, optimizer = training.build("plain")
    options = ocp.CheckpointManagerOptions(max_to_keep=2, enable_async_checkpointing=is_async)
    with ocp.CheckpointManager(tmp_path, options=options) as manager:
        for step in range(3):
            training.train(model, optimizer, [step])
            state = bridge.TorchSave(bridge.get_state(model, optimizer))
            others = {"data": ocp.args.JsonSave({"at": step}), "ema": ocp.args.StandardSave({"w": jnp.full(3, step)})}
            manager.save(step, args=ocp.args.Composite(state=state, **others))
        training.train(model, optimizer, [3, 4])
    assert sorted(path.name for path in tmp_path.iterdir()) == ["1", "2"]
    assert sorted(path.name for path in (tmp_path / "2").iterdir() if path.is_dir()) == ["data", "ema", "state"]

    resumed, its_optimizer = training.build("plain", seed=1)
    state = bridge.TorchRestore(bridge.get_state(resumed, its_optimizer))
    restored = restore(tmp_path, ocp.args.Composite(state=state, data=ocp.args.JsonRestore()), step=2)
    bridge.set_state(resumed, its_optimizer, state=restored.state)
    assert restored.data == {"at": 2} and loss(resumed) != loss(model)
    training.train(resumed, its_optimizer, [3, 4])
    assert loss(resumed) == loss(model)
    stock.assert_same_tensors(resumed.state_dict(), model.state_dict())
    stock.assert_same_tensors(its_optimizer.state_dict(), optimizer.state_dict())
    assert bridge.verify(tmp_path / "2").ok


def test_the_best_steps_are_kept(tmp_path):
    options = ocp.CheckpointManagerOptions(max_to_keep=1, best_fn=lambda metrics: metrics["loss"], best_mode="min")
    with ocp.CheckpointManager(tmp_path, options=options) as manager:
        for step, value in enumerate([3.0, 1.0, 2.0]):
            manager.save(
                step, args=bridge.TorchSave({"w": torch.tensor(value), "name": "run"}), metrics={"loss": value}
            )
        stock.assert_identical(manager.restore(manager.best_step()), {"w": torch.tensor(1.0), "name": "run"})
        assert manager.item_metadata(1).tree["w"].shape == ()
    assert [path.name for path in tmp_path.iterdir()] == ["1"]


@pytest.mark.parametrize("copies", [True, False])
def test_training_goes_on_as_soon_as_save_returns(copies, gate, tmp_path, monkeypatch):
    if not copies:  # the negative control
        monkeypatch.setattr(orbax_item, "snapshot", lambda state, is_wanted: state)
    state = {"model": weights(), "seen": np.arange(3)}
    with ocp.CheckpointManager(tmp_path) as manager:
        manager.save(1, args=bridge.TorchSave(state))
        assert not (tmp_path / "1").exists()
        state["model"]["odd.weight"].zero_()
        state["seen"] += 1
        gate.set()
    restored = restore(tmp_path)
    assert stock.same_bits(restored["model"]["odd.weight"], weights()["odd.weight"]) == copies
    assert (restored["seen"].tolist() == [0, 1, 2]) == copies


def test_the_copy_is_freed_once_it_is_written(tmp_path, monkeypatch):
    copies = []
    snapshot = orbax_item.snapshot

    def watched(*args):
        state = snapshot(*args)
        copies.extend(map(weakref.ref, state.values()))
        return state

    monkeypatch.setattr(orbax_item, "snapshot", watched)
    gc.disable()
    try:
        with ocp.CheckpointManager(tmp_path) as manager:
            manager.save(1, args=bridge.TorchSave(weights(), rules=RULES))
            manager.wait_until_finished()
            assert [copy() for copy in copies] == [None, None]
    finally:
        gc.enable()


def test_stock_orbax_reads_the_item_without_statebridge(tmp_path):
    save(tmp_path / "run", bridge.TorchSave(weights(), rules=iter(RULES)))
    stock.save_orbax(kernels(weights()), tmp_path / "expected")
    code = """if True:
        import sys, jax, orbax.checkpoint as ocp
        def bits(tree):
            return jax.tree.map(lambda x: (x.shape, x.dtype, jax.device_get(x).tobytes()), tree)
        run = f"{sys.argv[1]}/run"
        expected = ocp.StandardCheckpointer().restore(f"{sys.argv[1]}/expected")
        for args in (None, ocp.args.StandardRestore(), ocp.args.StandardRestore(jax.device_put(expected))):
            assert bits(ocp.CheckpointManager(run).restore(1, args=args)) == bits(expected)
        assert bits(ocp.v1.load(f"{run}/1", checkpointable_name="default")) == bits(expected)
        manager = ocp.CheckpointManager(run, item_handlers=ocp.StandardCheckpointHandler())
        assert manager.item_metadata(1).tree["odd"]["kernel"].shape == (3, 7)
        assert not {"bridge", "torch"} & set(sys.modules)
    """
    subprocess.run([sys.executable, "-c", code, tmp_path], check=True)
    stock.assert_identical(restore(tmp_path / "run", bridge.TorchRestore()), weights())


def test_custom_metadata_of_the_item_and_of_the_step(tmp_path):
    with ocp.CheckpointManager(tmp_path) as manager:
        manager.save(
            1, args=bridge.TorchSave(weights(), custom_metadata={"arch": "tiny"}), custom_metadata={"seen": 12}
        )
        manager.wait_until_finished()
        assert manager.item_metadata(1).custom_metadata == {"arch": "tiny"}
        assert manager.metadata(1).custom_metadata == {"seen": 12}


def test_the_state_may_have_tensors_of_an_opened_checkpoint(tmp_path):
    base = bridge.open(stock.save(weights(), tmp_path / "base.pt", "torch"))
    save(tmp_path / "run", bridge.TorchSave({"base": base, "head": torch.ones(2)}))
    stock.assert_same_tensors(restore(tmp_path / "run"), {"base": weights(), "head": torch.ones(2)})


def test_an_item_of_a_jax_run_comes_through_the_rules(tmp_path):
    save(tmp_path, ocp.args.StandardSave(jax.device_put(kernels(weights()))))
    stock.assert_same_tensors(restore(tmp_path, bridge.TorchRestore(rules=RULES)), weights())
    with pytest.raises(bridge.BridgeError, match="odd.weight"):
        restore(tmp_path, bridge.TorchRestore(weights() | {"odd.weight": torch.ones(3, 7)}, rules=RULES))


def lone_handler():
    return ocp.checkpoint_args.get_registered_handler_cls(bridge.TorchSave)()


@pytest.mark.parametrize("kind", [ocp.Checkpointer, ocp.AsyncCheckpointer])
@pytest.mark.parametrize("in_bucket", [False, True])
def test_a_checkpointer_with_no_manager(kind, in_bucket, tmp_path, request):
    place = request.getfixturevalue("gs") if in_bucket else tmp_path
    with on_the_emulator(), kind(lone_handler()) as checkpointer:
        checkpointer.save(place / "one", args=bridge.TorchSave(weights(), rules=RULES), custom_metadata={"tokens": 12})
        stock.assert_identical(checkpointer.restore(place / "one", args=bridge.TorchRestore()), weights())
        assert checkpointer.metadata(place / "one").custom_metadata == {"tokens": 12}
        stock.assert_same_tensors(stock.load(place / "one", "orbax"), kernels(weights()))
    with on_the_emulator(), kind(ocp.CompositeCheckpointHandler()) as checkpointer:
        checkpointer.save(
            place / "two", args=ocp.args.Composite(a=bridge.TorchSave(weights()), b=ocp.args.JsonSave([]))
        )
        stock.assert_identical(checkpointer.restore(place / "two").a, weights())


def test_a_checkpointers_metadata_may_come_late(tmp_path, monkeypatch):
    original = TorchTensor.read
    late = [tmp_path / "one.orbax-checkpoint-tmp" / "_CHECKPOINT_METADATA"]

    def read(*args):
        with suppress(IndexError):
            late.pop().write_text('{"commit_timestamp_nsecs": null}')
        original(*args)

    monkeypatch.setattr(TorchTensor, "read", read)
    ocp.Checkpointer(lone_handler()).save(tmp_path / "one", args=bridge.TorchSave(weights()))
    assert not late and [path.name for path in tmp_path.iterdir()] == ["one"]
    stock.assert_same_tensors(stock.load(tmp_path / "one", "orbax"), weights())


def test_a_run_in_a_bucket(gs):
    run = gs / "run"
    with on_the_emulator(), ocp.CheckpointManager(run, options=ocp.CheckpointManagerOptions(max_to_keep=1)) as manager:
        for step in (1, 2):
            manager.save(step, args=bridge.TorchSave(weights(), rules=RULES))
        stock.assert_identical(manager.restore(2), weights())
        with failing_reads():
            manager.save(3, args=bridge.TorchSave(weights()))
            with pytest.raises(RuntimeError, match="the memory has failed"):
                manager.wait_until_finished()
        assert ocp.CheckpointManager(run).all_steps() == [2] and not gs.sizes("run/1")
        stock.assert_same_tensors(restore(run, step=2), kernels(weights()))
    assert bridge.verify(f"{run}/2").ok and not [name for name in gs.sizes("run/2") if "statebridge" in name]


def test_what_does_not_fit_is_refused_by_save_itself(tmp_path):
    like = kernels(weights()) | {"extra": np.ones(2)}
    with pytest.raises(bridge.BridgeError, match="extra"):
        ocp.CheckpointManager(tmp_path).save(1, args=bridge.TorchSave(weights(), rules=RULES, like=like))
    assert not ocp.CheckpointManager(tmp_path).all_steps()
    with pytest.raises(TypeError, match="get_state"):
        bridge.TorchSave(torch.nn.Linear(2, 2))


def test_what_cannot_be_copied_or_is_not_json_is_named(tmp_path):
    with pytest.raises(bridge.BridgeError, match=r"exclude='loader\.lock'"):
        save(tmp_path, bridge.TorchSave({"loader": {"lock": threading.Lock()}}))
    with pytest.raises(bridge.BridgeError, match="custom_metadata must be JSON"):
        bridge.TorchSave(weights(), custom_metadata={"loss": torch.ones(())})


def failing_reads():
    original = TorchTensor.read

    def read(*args):
        if threading.current_thread() is not threading.main_thread():
            raise RuntimeError("the memory has failed")
        original(*args)

    return mock.patch.object(TorchTensor, "read", read)


def test_a_failure_in_the_background_is_raised_and_costs_no_step(tmp_path):
    with ocp.CheckpointManager(tmp_path, options=ocp.CheckpointManagerOptions(max_to_keep=1)) as manager:
        manager.save(1, args=bridge.TorchSave(weights()))
        manager.wait_until_finished()
        with failing_reads():
            manager.save(2, args=bridge.TorchSave(weights()))
            with pytest.raises(RuntimeError, match="the memory has failed"):
                manager.wait_until_finished()
        assert ocp.CheckpointManager(tmp_path).all_steps() == [1]
        manager.save(2, args=bridge.TorchSave(weights()))
    assert [path.name for path in tmp_path.iterdir()] == ["2"]


def test_a_step_that_the_writing_process_has_no_part_in_is_not_committed(tmp_path, monkeypatch):
    monkeypatch.setattr(orbax_item, "jax", SimpleNamespace(process_index=lambda: 1))
    with pytest.raises(bridge.BridgeError, match="active_processes"):
        save(tmp_path, bridge.TorchSave(weights()))
    assert not ocp.CheckpointManager(tmp_path).all_steps()


def _train_and_save(run):
    model, optimizer = training.build("fsdp2")
    with ocp.CheckpointManager(run, options=ocp.CheckpointManagerOptions(max_to_keep=1)) as manager:
        for step in range(2):
            training.train(model, optimizer, [step])
            state = bridge.get_state(model, optimizer)
            saved = training.full(state)
            manager.save(step, args=ocp.args.Composite(state=bridge.TorchSave(state), at=ocp.args.JsonSave([step])))
        training.train(model, optimizer, [2, 3])  # its collectives run beside those of the save

        resumed, its_optimizer = training.build("fsdp2", seed=1)
        like = bridge.TorchRestore(bridge.get_state(resumed, its_optimizer))
        bridge.set_state(resumed, its_optimizer, state=manager.restore(1, args=ocp.args.Composite(state=like)).state)
        training.train(resumed, its_optimizer, [2, 3])
        stock.assert_same_tensors(training.full(resumed.state_dict()), training.full(model.state_dict()))
        assert loss(resumed) == loss(model)

        with failing_reads() if dist.get_rank() == 1 else nullcontext():
            manager.save(4, args=ocp.args.Composite(state=bridge.TorchSave(state)))
            with pytest.raises(bridge.BridgeError, match="Rank 1 failed.*the memory has failed"):
                manager.wait_until_finished()
    return saved


def _without_jax_distributed(run, other_run):
    model, optimizer = training.build("fsdp2", seed=1)
    like = bridge.TorchRestore(bridge.get_state(model, optimizer))
    bridge.set_state(model, optimizer, state=restore(run, ocp.args.Composite(state=like)).state)
    state = bridge.get_state(model, optimizer)
    whole = training.full(state)

    with pytest.raises(bridge.BridgeError, match="jax.distributed.initialize"):
        bridge.TorchSave(state)
    if dist.get_rank() == 0:
        save(other_run, bridge.TorchSave(whole))
    else:
        with pytest.raises(bridge.BridgeError, match="rank 0 alone"):
            bridge.TorchSave(whole)
    return whole


def test_fsdp2_on_several_ranks_and_then_on_fewer(tmp_path):
    run = tmp_path / "run"
    saved, *_ = ranks.run(3, _train_and_save, run, with_jax=True)
    assert ocp.CheckpointManager(run).all_steps() == [1]
    stock.assert_same_tensors(restore(run).state["model"], saved["model"])
    for whole in ranks.run(2, _without_jax_distributed, run, tmp_path / "other"):
        stock.assert_same_tensors(whole, saved)
    stock.assert_same_tensors(restore(tmp_path / "other", bridge.TorchRestore()), saved)


def _stages(run):
    name, weight = list(weights().items())[dist.get_rank()]
    save(run, bridge.TorchSave({name: weight}, rules=RULES))
    like = {name: torch.zeros_like(weight)}
    return restore(run, bridge.TorchRestore(like, group=dist.group.WORLD))


def test_each_pipeline_stage_saves_and_restores_its_own_part(tmp_path):
    for restored, (name, weight) in zip(ranks.run(2, _stages, tmp_path, with_jax=True), weights().items(), strict=True):
        stock.assert_same_tensors(restored, {name: weight})
    assert stock.same_bits(restore(tmp_path)["odd"]["kernel"], weights()["odd.weight"].T)


def _with_jax_alone(run):
    with mock.patch.object(dist, "is_initialized", lambda: False):
        save(run, bridge.TorchSave({"process": torch.tensor(jax.process_index() + 5)}))
        return restore(run, bridge.TorchRestore())["process"].item()


def test_without_torch_distributed_the_first_process_writes(tmp_path):
    assert ranks.run(2, _with_jax_alone, tmp_path, with_jax=True) == [5, 5]


def test_globs_from_an_iterator_last_as_long_as_the_args(tmp_path):
    state = {name: torch.ones(2) for name in "abc"}
    restore = bridge.TorchRestore(exclude=iter(["b"]))
    with ocp.CheckpointManager(tmp_path) as manager:
        manager.save(1, args=bridge.TorchSave(state, exclude=iter(["c"])))
        manager.wait_until_finished()
        for _ in range(2):
            assert list(manager.restore(1, args=restore)) == ["a"]
