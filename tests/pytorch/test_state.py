import copy
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import DTensor

import bridge
from tests.support import ranks, stock, training

KINDS = [
    "plain",
    "ddp",
    "fsdp1",
    "fsdp1-orig",
    "fsdp1-mesh",
    "fsdp1-hybrid",
    "fsdp1-orig-hybrid-mesh",
    "fsdp2",
    "hsdp",
    "tp",
    "wrapped",
]


def whole(model, optimizers=()):
    return copy.deepcopy(bridge.gather(bridge.get_state(model, optimizers)))


def _every_kind():
    reference, plain_optimizer = training.build("plain")
    training.train(reference, plain_optimizer)
    expected = dict(zip(("model", "optim"), get_state_dict(reference, plain_optimizer), strict=True))
    for kind in KINDS:
        model, optimizer = training.build(kind)
        assert bridge.get_state(model, optimizer)["optim"]["state"] == {} and not optimizer.state, kind
        training.train(model, optimizer)
        optimizer.state["scale"] = {"value": torch.tensor([2.0]), "good steps": 5}
        state = bridge.get_state(model, optimizer)
        full = copy.deepcopy(training.full(state))
        assert full["optim"]["state"].pop("scale")["good steps"] == 5
        assert list(full["model"]) == list(expected["model"]), kind
        assert set(full["optim"]["param_groups"][0]["params"]) == set(expected["optim"]["state"]), kind
        torch.testing.assert_close(
            stock.tensors(full),
            stock.tensors(expected),
            atol=1e-4,
            rtol=1e-3,
            msg=lambda text, kind=kind: f"{kind}: {text}",
        )

        complete = whole(model, optimizer)
        sources = {"sharded": state, "full": complete, "broadcast": complete if dist.get_rank() == 0 else {}}
        resumed = []
        for how, source in sources.items():
            other, fresh = training.build(kind, seed=1)
            bridge.set_state(other, fresh, state=source, broadcast_from_rank0=how == "broadcast")
            for parameter, slots in fresh.state.items():
                if isinstance(parameter, DTensor):
                    assert (slots["exp_avg"].device_mesh, slots["exp_avg"].placements) == (
                        parameter.device_mesh,
                        parameter.placements,
                    )
            resumed.append((other, fresh))
        for one in ((model, optimizer), *resumed):
            training.train(*one, range(2, 4))
        for one in resumed:
            stock.assert_identical(whole(*one), whole(model, optimizer), kind)

        other, fresh = training.build("fsdp2" if kind != "fsdp2" else "fsdp1", seed=1)  # another layout altogether
        bridge.set_state(other, fresh, state=bridge.get_state(model, optimizer))
        stock.assert_same_tensors(whole(other, fresh), whole(model, optimizer))
    return True


def test_every_kind_of_model_matches_torch_and_resumes_bit_for_bit():
    assert all(ranks.run(4, _every_kind))


def _awkward_optimizers():
    for kind in ("plain", "fsdp2", "fsdp1-orig"):

        def build(seed, kind=kind):
            torch.manual_seed(seed)
            net = training.Net()
            net.unused = nn.Sequential(nn.Linear(3, 3))
            model = training.wrap(net, kind)
            inner = list(net.mlp.parameters())
            others = [(name, p) for name, p in model.named_parameters() if not any(p is q for q in inner)]
            return (
                model,
                net,
                [torch.optim.SGD(inner, lr=0.1, momentum=0.9), torch.optim.AdamW(others, lr=0.01 * (1 + seed))],
            )

        model, net, optimizers = build(0)
        training.train(model, optimizers, range(1))
        net.module.requires_grad_(False)
        training.train(model, optimizers, range(1, 2))
        state = whole(model, optimizers)
        slots = state["optim"]["state"]
        assert (
            "unused.0.weight" not in slots
            and slots["module.0.weight"]["step"] == 1
            and slots["embed.weight"]["step"] == 2
        )
        assert state["optim"]["param_groups"][1]["param_names"] == state["optim"]["param_groups"][1]["params"]

        other, net, fresh = build(1)
        net.module.requires_grad_(False)
        other(torch.zeros(1, 1, dtype=torch.long)).backward()
        bridge.set_state(other, fresh, state=state)
        stock.assert_identical(whole(other, fresh), state)

    model = fully_shard(nn.Linear(5, 7).bfloat16(), mesh=init_device_mesh("cpu", (2,)))
    optimizer = torch.optim.Adam(model.parameters())
    state = whole(model, optimizer)
    state["optim"]["state"]["weight"] = {"step": torch.tensor(1.0), "exp_avg": torch.full((7, 5), 1.0001)}
    bridge.set_state(model, optimizer, state=state)
    stock.assert_identical(whole(model, optimizer), state)

    # A slot that is a plain local shard is wrapped; one that is some other local thing is refused.
    slots = optimizer.state[model.weight]
    slots["exp_avg"] = slots["exp_avg"].to_local()
    stock.assert_identical(whole(model, optimizer), state)
    slots["exp_avg"] = slots["exp_avg"].flatten()
    with pytest.raises(ValueError, match="weight.exp_avg: it is a plain tensor"):
        bridge.get_state(model, optimizer)

    model, optimizer = training.build("fsdp2")
    model(torch.zeros(1, 1, dtype=torch.long))  # leaves FSDP2's root unsharded
    assert isinstance(bridge.get_state(model, optimizer)["model"]["embed.weight"], DTensor)
    return True


def test_frozen_unused_and_several_optimizers_and_wide_moments():
    assert all(ranks.run(2, _awkward_optimizers))


def _faults_and_ignored():
    rank = dist.get_rank()
    model, optimizer = training.build("fsdp2")
    training.train(model, optimizer)
    before = whole(model, optimizer)
    edits = {
        "model.narrow.bias: it is missing": lambda s: s["model"].pop("narrow.bias"),
        "model.narow.bias: the model has no such entry.*nearest is narrow.bias": lambda s: s["model"].update(
            {"narow.bias": torch.ones(2)}
        ),
        r"narrow.bias.exp_avg: the state has \(3,\)": lambda s: s["optim"]["state"]["narrow.bias"].update(
            exp_avg=torch.ones(3)
        ),
    }
    for message, edit in edits.items():
        state = bridge.map_state(lambda leaf: leaf * 0 if torch.is_tensor(leaf) else leaf, before)
        if rank == 1:
            edit(state)
        with pytest.raises(ValueError, match=f"(?s)Rank 1 failed.*{message}"):
            bridge.set_state(model, optimizer, state=state)
        stock.assert_identical(whole(model, optimizer), before)
    bridge.set_state(model, optimizer, state={"model": {"narrow.bias": torch.ones(2), "stranger": 1}}, strict=False)
    before["model"]["narrow.bias"] = torch.ones(2)
    stock.assert_identical(whole(model, optimizer), before)

    for version in (1, 2):
        torch.manual_seed(0)
        net = training.Net()
        if version == 1:
            model = FullyShardedDataParallel(net, device_id="cpu", ignored_modules=[net.narrow])
        else:
            model = fully_shard(net, mesh=init_device_mesh("cpu", (2,)), ignored_params=set(net.narrow.parameters()))
        optimizer = torch.optim.Adam(model.parameters(), foreach=False)
        training.train(model, optimizer)
        with warnings.catch_warnings():
            warnings.filterwarnings("error", ".*differ between")
            state = bridge.get_state(model, optimizer, ignored_modules=(module for module in [net.narrow]))
        assert (
            type(state["model"]["narrow.weight"])
            is type(state["optim"]["state"]["narrow.weight"]["exp_avg"])
            is torch.Tensor
        )
        net.narrow.bias.data += rank
        with pytest.warns(UserWarning, match="differ between the ranks: model.narrow.bias"):
            bridge.get_state(model, optimizer, ignored_states=net.narrow.parameters())
        if version == 1:
            with pytest.raises(ValueError, match="FSDP module"):
                bridge.get_state(model, ignored_modules=[model])
    return True


def test_nothing_changes_unless_all_fits_and_ignored_means_unsharded():
    assert all(ranks.run(2, _faults_and_ignored))


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"ignored_modules": [], "ignored_states": []}, ValueError),
        ({"ignored_states": [nn.ReLU(), nn.Parameter(torch.ones(1))]}, ValueError),
        ({"ignored_states": [torch.ones(1)]}, ValueError),
        ({"ignored_states": nn.Parameter(torch.ones(2))}, ValueError),
        ({"ignored_modules": [nn.Parameter(torch.ones(1))]}, ValueError),
        ({"ignored_modules": nn.ReLU()}, TypeError),
        ({"optimizers": torch.optim.SGD(nn.Linear(1, 1).parameters())}, ValueError),
    ],
)
def test_arguments_are_validated_as_fsdp_does(options, error):
    with pytest.raises(error) as caught:
        bridge.get_state(nn.Linear(1, 1), **options)
    assert isinstance(caught.value, bridge.BridgeError)


def test_a_meta_model_takes_its_tensors_and_another_optimizers_state_is_refused():
    model, optimizer = training.build("plain", tied=False)
    with torch.device("meta"):
        empty = training.Net(tied=False)
    bridge.set_state(empty, state=bridge.get_state(model))
    stock.assert_same_tensors(empty.state_dict(), model.state_dict())
    assert empty.embed.weight.data_ptr() != model.embed.weight.data_ptr()
    with pytest.raises(ValueError, match="another optimizer's"):
        bridge.set_state(model, torch.optim.SGD(model.parameters()), state=bridge.get_state(model, optimizer))
