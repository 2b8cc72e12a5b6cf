"""set_state against load_state_dict: hooks, ties, torch's flattened state, and whether the optimizer can go on."""

import copy
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import bridge
from tests.pytorch.test_state import whole
from tests.support import ranks, stock, training

pytestmark = pytest.mark.filterwarnings("ignore:.*weight_norm. is deprecated")


class Fused(nn.Linear):
    """An earlier release had two halves, and the one before it stored the weight negated."""

    _version = 3

    def _load_from_state_dict(self, state, prefix, versions, *rest):
        if f"{prefix}upper" in state:
            state[f"{prefix}weight"] = torch.cat([state.pop(f"{prefix}upper"), state.pop(f"{prefix}lower")])
        if versions.get("version") == 1:
            state[f"{prefix}weight"] = -state[f"{prefix}weight"]
        super()._load_from_state_dict(state, prefix, versions, *rest)


def _rename(module, state, prefix, *_):
    for key in [key for key in state if key.startswith(f"{prefix}ffn.")]:
        state[key.replace("ffn.", "mlp.")] = state.pop(key)


def hooked_net(seed):
    torch.manual_seed(seed)
    net = training.Net()
    net.module = nn.Sequential(Fused(6, 6))
    net.register_load_state_dict_pre_hook(_rename)
    return net


def older_states():
    renamed = {key.replace("mlp.", "ffn."): value for key, value in hooked_net(1).state_dict().items()}
    halves = dict(hooked_net(2).state_dict())
    halves["module.0.upper"], halves["module.0.lower"] = halves.pop("module.0.weight").split([1, 5])
    negated = hooked_net(3).state_dict()
    negated._metadata["module.0"]["version"] = 1
    return [renamed, halves, negated]


def _hooks_on_ranks():
    for kind in ("plain", "ddp", "fsdp1", "fsdp1-orig", "fsdp2", "wrapped"):
        model = training.wrap(hooked_net(0), kind)
        for broadcast in (False, True):
            for older in older_states():
                reference, untouched = hooked_net(0), copy.deepcopy(older)
                reference.load_state_dict(older)
                state = None if broadcast and dist.get_rank() else {"model": older}
                bridge.set_state(model, state=state, broadcast_from_rank0=broadcast)
                stock.assert_same_tensors(whole(model)["model"], reference.state_dict())
                stock.assert_same_tensors(older, untouched)

        before, wrong = whole(model), older_states()[1]
        wrong["module.0.upper"] = torch.ones(2, 6)
        with pytest.raises(bridge.BridgeError, match=r"module.0.weight: the state has \(7, 6\)"):
            bridge.set_state(model, state={"model": wrong})
        del wrong["module.0.lower"]
        with pytest.raises(bridge.BridgeError, match="load hooks fail.*module.0.lower"):
            bridge.set_state(model, state={"model": wrong})
        stock.assert_identical(whole(model), before)
        training.train(model, torch.optim.SGD(model.parameters()))
    return True


def test_load_hooks_give_what_load_state_dict_gives_under_every_wrapper():
    assert all(ranks.run(2, _hooks_on_ranks))


def without(state, suffix):
    return {key: value for key, value in state.items() if not key.endswith(suffix)}


def forgiving():
    model = nn.Sequential(nn.Linear(3, 2))
    model.register_load_state_dict_post_hook(lambda _, keys: keys.missing_keys.clear())
    return model


@pytest.mark.parametrize(
    ("older", "newer"),
    [
        (
            lambda: nn.Sequential(nn.utils.weight_norm(nn.Conv1d(2, 3, 2))).state_dict(),
            lambda: nn.Sequential(nn.utils.parametrizations.weight_norm(nn.Conv1d(2, 3, 2))),
        ),
        (lambda: without(nn.BatchNorm1d(3).state_dict(), "num_batches_tracked"), lambda: nn.BatchNorm1d(3)),
        (lambda: nn.Sequential(nn.Linear(3, 2)).state_dict(), lambda: nn.Sequential(nn.LazyLinear(2))),
        (lambda: without(forgiving().state_dict(), "bias"), forgiving),
    ],
    ids=["weight norm", "batch norm", "lazy", "post hook"],
)
def test_torchs_own_hooks(older, newer):
    state = {key: value + 3 for key, value in older().items()}
    models = []
    for _ in range(2):
        torch.manual_seed(1)
        models.append(newer())
    models[0].load_state_dict(state)
    bridge.set_state(models[1], state={"model": state})
    stock.assert_same_tensors(models[1].state_dict(), models[0].state_dict())


def test_hooks_excuse_no_more_than_they_do_in_torch():
    model = nn.Sequential(nn.BatchNorm1d(3))
    before, state = copy.deepcopy(model.state_dict()), model.state_dict()
    state["0.weight"] = torch.zeros(3)
    del state["0.num_batches_tracked"]  # its version says that it had one
    state["0.scale"] = torch.ones(3)
    with pytest.raises(bridge.BridgeError, match="(?s)0.scale: the model has no such.*tracked: it is missing"):
        bridge.set_state(model, state={"model": state})
    stock.assert_identical(model.state_dict(), before)
    bridge.set_state(model, state={"model": state}, strict=False)
    assert not model[0].weight.any()


def test_a_hook_runs_once_on_a_state_that_fits_and_a_meta_model_takes_older_keys():
    model, calls = hooked_net(0), []
    model.narrow.register_load_state_dict_pre_hook(lambda *_: calls.append(1))
    bridge.set_state(model, state=bridge.get_state(hooked_net(1)))
    assert len(calls) == 1
    with torch.device("meta"):
        empty = hooked_net(0)
    bridge.set_state(empty, state={"model": older_states()[0]})
    stock.assert_same_tensors(empty.state_dict(), model.state_dict())


def _ties():
    for kind in ("plain", "ddp", "fsdp1", "fsdp1-orig", "fsdp2"):
        model, _ = training.build(kind)
        before, state = whole(model), whole(training.build("plain", seed=1)[0])
        state["model"]["head.weight"] = state["model"]["embed.weight"].clone()
        state["model"]["head.weight"][-1, -1] += 1  # which only the last rank holds
        sharded, _ = training.build("fsdp2", seed=1, tied=False)
        for source in (state, bridge.get_state(sharded)):
            with pytest.raises(bridge.BridgeError, match="model.head.weight: the model ties it to embed.weight"):
                bridge.set_state(model, state=source)
        stock.assert_identical(whole(model), before)

        untied, _ = training.build(kind, tied=False)  # the two remedies
        bridge.set_state(untied, state=state)
        stock.assert_same_tensors(whole(untied), state)
        state["model"]["head.weight"] = state["model"]["embed.weight"].clone()
        bridge.set_state(model, state=state)
        stock.assert_same_tensors(whole(model), state)

        for name in ("embed.weight", "head.weight"):
            value = torch.full((11, 6), float(len(name)))
            bridge.set_state(model, state={"model": {name: value}}, strict=False)
            assert all(torch.equal(whole(model)["model"][key], value) for key in ("embed.weight", "head.weight"))
    return True


def test_a_tied_parameter_takes_one_value():
    assert all(ranks.run(2, _ties))


def test_ties_hold_on_the_meta_device_and_through_shared_memory():
    source, _ = training.build("plain")
    with torch.device("meta"):
        empty = training.Net()
    bridge.set_state(empty, state=bridge.get_state(source))
    assert empty.head.weight is empty.embed.weight and empty.head.weight.requires_grad
    stock.assert_same_tensors(empty.state_dict(), source.state_dict())

    model = nn.ModuleList(nn.Linear(2, 2, bias=False) for _ in range(4))
    for layer in model:
        layer.weight.data = model[0].weight.data
    with pytest.raises(bridge.BridgeError, match=r"model.\{1..3\}.weight: the model ties it to 0.weight"):
        bridge.set_state(model, state={"model": {f"{n}.weight": torch.full((2, 2), n) for n in range(4)}})


def _flattened(folder):
    def build(kind, seed):
        torch.manual_seed(seed)
        net = training.Net(tied=False)
        net.unused = nn.Sequential(nn.Linear(3, 3))
        model = training.wrap(net, kind)
        groups = [{"params": [p for p in model.parameters() if p.dim() == dim], "lr": dim + seed} for dim in (1, 2)]
        return model, torch.optim.AdamW(groups, foreach=False)

    model, optimizer = build("fsdp2", 0)
    training.train(model, optimizer)
    weights, flat = get_state_dict(model, optimizer, options=StateDictOptions(flatten_optimizer_state_dict=True))
    assert "state.unused.0.weight.step" not in flat and "param_groups.unused.0.weight.lr" in flat
    dcp.save({"model": weights, "optim": flat}, checkpoint_id=folder)
    for source in ({"model": weights, "optim": flat}, bridge.to_torch(folder)):
        for kind in ("fsdp2", "plain"):
            other, fresh = build(kind, 1)
            bridge.set_state(other, fresh, state=source)
            stock.assert_same_tensors(whole(other, fresh), whole(model, optimizer))
            assert [group["lr"] for group in fresh.param_groups] == [1, 2]

    stray = {"model": weights, "optim": flat | {"state.stranger.step": 1}}
    with pytest.raises(bridge.BridgeError, match="state.stranger.step: it belongs to no parameter.*strict=False"):
        bridge.set_state(model, optimizer, state=stray)
    bridge.set_state(model, optimizer, state=stray, strict=False)
    with pytest.raises(bridge.BridgeError, match="narrow.bias: it shares a group with"):
        bridge.set_state(model, optimizer, state={"model": weights, "optim": flat | {"param_groups.narrow.bias.lr": 9}})
    return True


def test_torchs_flattened_optimizer_state(tmp_path):
    assert all(ranks.run(2, _flattened, tmp_path))


OPTIMIZERS = {
    "SGD": {"momentum": 0.9},
    "Adam": {"amsgrad": True},
    "AdamW": {"foreach": True},
    "AdamW fused": {"fused": True},
    "RMSprop": {"momentum": 0.9, "centered": True},
    **{name: {} for name in ("NAdam", "RAdam", "Adamax", "Adagrad", "Adadelta", "Rprop", "ASGD", "Adafactor", "Muon")},
}


def trained(name, steps, dtype=torch.float32):
    torch.manual_seed(0)
    model = nn.Linear(5, 3, bias=False, dtype=dtype)
    optimizer = getattr(torch.optim, name.split()[0])(model.parameters(), **OPTIMIZERS[name])
    for _ in range(steps):
        step(model, optimizer)
    return model, optimizer


def step(model, optimizer):
    for parameter in model.parameters():
        parameter.grad = parameter.detach().sin()
    optimizer.step()


def with_slots(state, change):
    state = copy.deepcopy(state)
    slots = state["optim"]["state"]["weight"]
    slots.update({slot: change(slot, value) for slot, value in slots.items()})
    return state


def loaded_by_torch(name, state, dtype=torch.float32):
    model, optimizer = trained(name, 0, dtype)
    model.load_state_dict(state["model"])
    groups = [state["optim"]["param_groups"][0] | {"params": [0]}]
    optimizer.load_state_dict({"state": {0: copy.deepcopy(state["optim"]["state"]["weight"])}, "param_groups": groups})
    return model, optimizer


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("count", [int, torch.Tensor.int, torch.Tensor.bfloat16], ids=["int", "int32", "bfloat16"])
def test_narrow_moments_and_any_kind_of_step_go_on_as_in_torch(name, count):
    state = with_slots(whole(*trained(name, 2)), lambda _, value: value.bfloat16() if value.dim() else value)
    reference = loaded_by_torch(name, state)
    model, optimizer = trained(name, 0)
    bridge.set_state(model, optimizer, state=with_slots(state, lambda slot, v: count(v) if slot == "step" else v))
    step(model, optimizer)
    step(*reference)
    stock.assert_same_tensors(whole(model, optimizer), whole(*reference))


@pytest.mark.parametrize("name", ["Adam", "AdamW", "AdamW fused"])
def test_wide_moments_are_kept_until_the_step_that_cannot_take_them(name):
    state = whole(*trained(name, 2))
    state["model"]["weight"] = state["model"]["weight"].bfloat16()
    model, optimizer = trained(name, 0, torch.bfloat16)
    with pytest.warns(UserWarning, match="next step rounds .* weight.exp_avg.* Widen the model"):
        bridge.set_state(model, optimizer, state=state)
    stock.assert_same_tensors(whole(model, optimizer), state)
    reference = loaded_by_torch(name, state, torch.bfloat16)
    step(model, optimizer)
    step(*reference)
    stock.assert_same_tensors(whole(model, optimizer), whole(*reference))

    with warnings.catch_warnings(action="error"):
        bridge.set_state(*trained(name, 0), state=state)


@pytest.mark.parametrize(
    ("name", "edit", "fault"),
    [
        ("AdamW", lambda slots: slots.pop("step"), "without step"),
        ("AdamW", lambda slots: slots.update(square_avg=slots.pop("exp_avg_sq")), "without exp_avg_sq"),
        ("AdamW", lambda slots: slots.update(exp_avg=torch.ones(15)), "from this state"),
        ("AdamW", lambda slots: slots.update(exp_avg=torch.ones(3, 5).numpy()), "from this state"),
    ],
)
def test_slots_that_torch_could_not_step_from_are_refused(name, edit, fault):
    state = whole(*trained(name, 2))
    edit(state["optim"]["state"]["weight"])
    with pytest.raises((KeyError, RuntimeError, TypeError)):
        step(*loaded_by_torch(name, state))
    model, optimizer = trained(name, 0)
    before = whole(model, optimizer)
    with pytest.raises(bridge.BridgeError, match=f"optim.weight: {name} cannot step {fault}.*pass no optimizer"):
        bridge.set_state(model, optimizer, state=state)
    stock.assert_identical(whole(model, optimizer), before)
    bridge.set_state(model, state=state)
    stock.assert_same_tensors(model.state_dict(), state["model"])


def test_a_choice_of_kernel_that_does_not_work_here_is_left():
    state = whole(*trained("Adam", 2))
    state["optim"]["param_groups"][0]["capturable"] = True  # which needs a GPU
    model, optimizer = trained("Adam", 0)
    with pytest.warns(UserWarning, match="capturable do not work here"):
        bridge.set_state(model, optimizer, state=state)
    step(model, optimizer)
    stock.assert_identical(whole(model, optimizer), whole(*trained("Adam", 3)))


def test_another_librarys_optimizer_keeps_its_dtypes():
    class Thrifty(torch.optim.Optimizer):
        def step(self):
            raise AssertionError("It must not be tried.")

    model = nn.Linear(5, 3, bias=False)
    optimizer = Thrifty(model.parameters(), {"lr": 0.1})
    state = whole(model, optimizer)
    state["optim"]["state"]["weight"] = {
        "narrow": stock.noise((3, 5), "bfloat16"),
        "codes": stock.noise((3, 5), "int8"),
    }
    with pytest.warns(UserWarning, match="narrow stays torch.bfloat16"):
        bridge.set_state(model, optimizer, state=state)
    stock.assert_identical(whole(model, optimizer), state)


def _sharded_optimizers():
    mesh = init_device_mesh("cpu", (2,))
    for name in ("AdamW", "NAdam", "RMSprop"):

        def build(name=name):
            torch.manual_seed(0)
            model = fully_shard(nn.Linear(5, 4), mesh=mesh)
            return model, getattr(torch.optim, name)(model.parameters())

        unbroken, resumed = build(), build()
        step(*unbroken)
        bridge.set_state(*resumed, state=whole(*unbroken))
        step(*unbroken)
        step(*resumed)
        stock.assert_identical(whole(*resumed), whole(*unbroken))
    return True


def test_sharded_optimizers_step_after_a_load():
    assert all(ranks.run(2, _sharded_optimizers))


@pytest.mark.parametrize(
    ("name", "slot"), [("AdamW", "exp_avg_sq"), ("Adam", "max_exp_avg_sq"), ("RMSprop", "grad_avg")]
)
def test_an_optimizers_own_state_that_lacks_a_slot_is_loaded_with_a_warning(name, slot):
    state = whole(*trained(name, 2))
    del state["optim"]["state"]["weight"][slot]
    model, optimizer = trained(name, 0)
    with pytest.warns(UserWarning, match=f"weight, {name} cannot step without {slot}"):
        bridge.set_state(model, optimizer, state=state)
    stock.assert_same_tensors(whole(model, optimizer), state)


@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_a_dtype_that_numpy_lacks_is_checked_and_loaded():
    model = nn.Module()
    model.register_buffer("phase", torch.zeros(3, dtype=torch.complex32))
    ones = torch.ones(3, dtype=torch.complex64)
    with pytest.raises(bridge.BridgeError, match=r"the state has \(2,\), and the model \(3,\)"):
        bridge.set_state(model, state={"model": {"phase": ones[:2].to(torch.complex32)}})
    with pytest.warns(UserWarning, match="narrower dtype"):
        bridge.set_state(model, state={"model": {"phase": ones}})
    assert torch.equal(model.phase.to(torch.complex64), ones)


def test_a_step_on_the_meta_device_is_refused():
    state = whole(*trained("Adam", 2))
    state["optim"]["state"]["weight"]["step"] = torch.zeros((), device="meta")
    with pytest.raises(bridge.BridgeError, match="optim.weight.step: it is on the meta device"):
        bridge.set_state(*trained("Adam", 0), state=state)
