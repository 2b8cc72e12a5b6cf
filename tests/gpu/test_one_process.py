"""Hand-overs between torch and JAX in one process. The checks run on GPUs, and on the CPU, where nothing can race."""

import jax
import numpy as np
import pytest
import torch
from jax._src.xla_bridge import backends_are_initialized
from jax.sharding import Mesh, NamedSharding, make_single_device_sharding
from jax.sharding import PartitionSpec as P

import bridge
from tests.support import ranks, stock

TRANSPOSE = bridge.Rule("{name}.weight", "{name}/kernel", "o i -> i o")
SLOW_CYCLES = 500_000_000  # about a third of a second

on_either = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu(jax=True))])


def _torch_devices(device):
    return [f"cuda:{index}" for index in range(torch.cuda.device_count())] if device == "cuda" else ["cpu"]


def _hold_up_torch(device):
    """Keep the current stream of each GPU busy, so that whatever does not wait for it goes wrong."""
    if device == "cuda":
        for gpu in _torch_devices(device):
            with torch.cuda.device(gpu):
                torch.cuda._sleep(SLOW_CYCLES)


def _kernels(device, seed=0):
    """Square kernels, each sharded over all of JAX's devices, and the weights that they are in torch."""
    devices = jax.devices(device)
    sharding = NamedSharding(Mesh(np.array(devices), ("x",)), P("x"))
    side = 48 * len(devices)
    weights = {f"layer{n}.weight": stock.noise((side, side), "bfloat16", seed + n) for n in range(4)}
    kernels = {
        key.removesuffix(".weight"): {"kernel": jax.device_put(stock.numpy(weight.T), sharding)}
        for key, weight in weights.items()
    }
    return jax.block_until_ready(kernels), weights


def _zeros_like(weights, device):
    return {key: torch.zeros_like(weight, device=device) for key, weight in weights.items()}


def _overwrite(arrays):
    """As a training step does that is given its arguments' memory."""
    step = jax.jit(lambda tree: jax.tree.map(lambda array: array + 1, tree), donate_argnums=0)
    jax.block_until_ready(step(arrays))


@on_either
def test_copies_from_every_device_have_reached_the_host_on_return(device):
    weight = stock.noise((48 * len(jax.devices(device)), 1001))
    array = jax.device_put(stock.numpy(weight), NamedSharding(Mesh(np.array(jax.devices(device)), ("x",)), P("x")))
    for like in ("cpu", "cpu", "meta"):  # the first call may wait for other reasons, such as allocations
        _hold_up_torch(device)
        result = bridge.to_torch({"w": array}, like=_zeros_like({"w": weight}, like))
        stock.assert_same_tensors(result, {"w": weight})


@on_either
def test_jax_may_reuse_its_memory_as_soon_as_to_torch_returns(device):
    for seed in (0, 10):
        kernels, weights = _kernels(device, seed)
        like = _zeros_like(weights, device)
        _hold_up_torch(device)
        result = bridge.to_torch(kernels, like=like, rules=TRANSPOSE)
        _overwrite(kernels)
        stock.assert_same_tensors(result, weights)


@on_either
def test_jax_waits_for_what_torch_has_queued_and_torch_may_then_go_on(device):
    for seed in (0, 10):
        kernels, weights = _kernels(device, seed)
        ready = {key: weight.to(device) for key, weight in weights.items()}
        live = _zeros_like(weights, device)
        _hold_up_torch(device)
        for key in live:
            live[key].copy_(ready[key])
        result = bridge.to_jax(live, like=kernels, rules=TRANSPOSE)
        for tensor in live.values():
            tensor.zero_()
        stock.assert_same_tensors(result, kernels)


@on_either
@pytest.mark.parametrize("copy", [True, False])
def test_unaligned_and_pinned_tensors_and_those_on_other_gpus(device, copy):
    weight = stock.noise((6, 6))
    state = {f"on{index}.weight": weight.to(place) for index, place in enumerate(_torch_devices(device))}
    state["unaligned.weight"] = torch.empty(3 + 36, device=device)[3:].view(6, 6).copy_(weight)
    state["pinned.weight"] = weight.pin_memory() if device == "cuda" else weight.clone()

    stock.assert_same_tensors(bridge.to_jax(state, copy=copy), dict.fromkeys(state, weight))
    kernels = bridge.to_jax(state, rules=TRANSPOSE, copy=copy)
    stock.assert_same_tensors(kernels, {key.replace("weight", "kernel"): weight.T for key in state})
    back = bridge.to_torch(kernels, like=state, rules=TRANSPOSE)
    stock.assert_same_tensors(back, state)
    assert {key: back[key].device for key in state} == {key: state[key].device for key in state}


@on_either
def test_a_target_in_pinned_host_memory(device, tmp_path):
    state = {"w": stock.noise((5, 3)).to(device)}
    sharding = make_single_device_sharding(jax.devices(device)[0], memory_kind="pinned_host")
    like = {"w": jax.ShapeDtypeStruct((5, 3), "float32", sharding=sharding)}
    bridge.convert(state, tmp_path / "saved")
    for source in (state, tmp_path / "saved"):
        result = bridge.to_jax(source, like=like)
        assert result["w"].sharding == sharding
        stock.assert_same_tensors(result, state)
        stock.assert_same_tensors(bridge.to_torch(result, like=state), state)


def _with_jax_on_the_host():
    weights = {"layer.weight": stock.noise((12, 12))}
    state = {key: weight.to(ranks.device()) for key, weight in weights.items()}
    stock.assert_same_tensors(bridge.to_torch(state, like=state), weights)
    ones = bridge.to_torch({"model": {"w": torch.ones(3, device=ranks.device())}}, dtype="bfloat16")["model"]["w"]
    assert (ones.dtype, ones.device.type) == (torch.bfloat16, ranks.device())
    assert not backends_are_initialized()

    kernels = bridge.to_jax(state, rules=TRANSPOSE)
    assert jax.default_backend() == "cpu"
    stock.assert_same_tensors(kernels, {"layer.kernel": weights["layer.weight"].T})
    back = bridge.to_torch(kernels, like=state, rules=TRANSPOSE)
    assert back["layer.weight"].device.type == ranks.device()
    stock.assert_same_tensors(back, weights)


@pytest.mark.parametrize("backend", ["strict nccl", pytest.param("nccl", marks=pytest.mark.gpu)])
def test_only_torch_has_the_gpu_and_does_not_start_jax_for_itself(backend, monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    ranks.run(1, _with_jax_on_the_host, backend=backend)


@on_either
def test_a_transfer_fills_the_live_tensors_at_every_call(device):
    kernels, weights = _kernels(device)
    live = _zeros_like(weights, device)
    into_torch = bridge.Transfer(kernels, like=live, rules=TRANSPOSE)
    into_jax = bridge.Transfer(live, like=kernels, rules=TRANSPOSE)
    for seed in (10, 20):
        kernels, weights = _kernels(device, seed)
        _hold_up_torch(device)
        into_torch(kernels, out=live)
        _overwrite(kernels)
        stock.assert_same_tensors(into_jax(live), _kernels(device, seed)[0])
        stock.assert_same_tensors(live, weights)
