import copy
import gc
import weakref

import jax
import numpy as np
import optax
import pytest
import torch

import bridge
from bridge import Rule, Rules, Tie
from bridge.core.overflow import overflow_notes
from bridge.core.ranks import Ranks
from bridge.core.tensor import LazyTensor, roots
from bridge.core.tree import flatten
from bridge.pipeline.source import open_source
from bridge.planning import unbound
from bridge.planning.planner import make_plan
from bridge.planning.request import Request
from bridge.planning.unbound import Placeholder, UnboundPlan

RULES = Rules(
    [
        Rule("layers.{n}.weight", "layers/kernel", "o i -> n i o"),
        Rule("qkv", "{part}", "(part o) i -> i o", sizes={"part": ["q", "k", "v"]}),
        Rule("embed", "embed", scale=2.0),
        Tie("head", to="embed"),
    ]
)


def lazy(state):
    return open_source(state, Ranks()).tree


def weights(seed):
    torch.manual_seed(seed)
    embed = torch.randn(5, 4)
    layers = {f"layers.{n}.weight": torch.randn(3, 4) for n in range(2)}
    return {"model": {**layers, "qkv": torch.randn(6, 4), "embed": embed, "head": embed}, "name": "run", "empty": {}}


def contents(tree):
    return [
        (path, (repr(leaf), leaf.role, leaf.load().tobytes()) if isinstance(leaf, LazyTensor) else leaf)
        for path, leaf in flatten(tree).items()
    ]


def assert_as_fresh(plan, state, request):
    bound, fresh = plan.bind(lazy(state)), make_plan(lazy(state), request)
    assert contents(bound.tree) == contents(fresh.tree)
    assert (bound.entries, bound.notes, bound.count) == (fresh.entries, fresh.notes, fresh.count)
    return bound


@pytest.fixture
def never_plans_again(monkeypatch):
    return lambda: monkeypatch.setattr(unbound, "make_plan", None)


@pytest.mark.parametrize("dtype", [None, np.dtype(np.float16)])
def test_one_plan_serves_two_states_as_fresh_plans_do(dtype, never_plans_again):
    request = Request(rules=RULES, dtype=dtype)
    plan = UnboundPlan(lazy(weights(0)), request)
    never_plans_again()
    first, second = (assert_as_fresh(plan, weights(seed), request) for seed in (1, 2))
    assert contents(first.tree) != contents(second.tree)
    assert all(isinstance(root, Placeholder) for tensor in plan.planned.tensors.values() for root in roots(tensor))


def test_the_plan_keeps_no_tensor_alive():
    states = [weights(0), weights(1)]
    alive = [weakref.ref(tensor) for state in states for tensor in state["model"].values()]
    plan = UnboundPlan(lazy(states[0]), Request(rules=RULES))
    bound = plan.bind(lazy(states[1]))
    del states
    gc.collect()
    assert any(ref() is not None for ref in alive)
    del bound
    gc.collect()
    assert all(ref() is None for ref in alive)
    with pytest.raises(RuntimeError, match="Bind the plan"):
        plan.planned.tensors["model.q"].load()


def test_ties_and_roles_survive_binding(never_plans_again):
    def tied():
        weight = torch.randn(2)
        return {"a": weight, "b": weight}

    like = lazy({name: torch.nn.Parameter(torch.zeros(2)) for name in "ab"})
    request = Request(like=like)
    plan = UnboundPlan(lazy(tied()), request)
    never_plans_again()
    bound = assert_as_fresh(plan, tied(), request)
    assert bound.tree["a"] is bound.tree["b"]


def test_an_overflow_belongs_to_the_state_that_had_it():
    plan = UnboundPlan(lazy({"w": torch.ones(2)}), Request(dtype=np.dtype(np.float16)))
    for value, warnings in [(1e9, 1), (1.0, 0)]:
        bound = plan.bind(lazy({"w": torch.full((2,), value)}))
        bound.tree["w"].load()
        assert len(overflow_notes(bound.tensors, Ranks())) == warnings


def test_a_plain_value_is_never_stale():
    request = Request(rules=RULES)
    plan = UnboundPlan(lazy(weights(0) | {"epoch": 1}), request)
    for epoch in (2, 1.0, True):
        bound = assert_as_fresh(plan, weights(1) | {"epoch": epoch}, request)
        assert repr(bound.tree["epoch"]) == repr(epoch)


def test_a_step_count_is_never_stale(never_plans_again):
    def trained(steps):
        model = torch.nn.Linear(2, 3, bias=False)
        optimizer = torch.optim.Adam(model.parameters())
        for _ in range(steps):
            model(torch.randn(4, 2)).sum().backward()
            optimizer.step()
        return copy.deepcopy(bridge.get_state(model, optimizer))

    params = {"kernel": jax.ShapeDtypeStruct((2, 3), "float32")}
    like = lazy({"params": params, "opt_state": jax.eval_shape(optax.adam(1e-3).init, params)})
    request = Request(rules=Rules([Rule("weight", "kernel", "o i -> i o")]), like=like)
    plan = UnboundPlan(lazy(trained(1)), request)
    assert assert_as_fresh(plan, trained(3), request).tree["opt_state"][0].count.load() == 3

    never_plans_again()
    bound = assert_as_fresh(plan, trained(1), request)
    assert bound.origin.tree["optim"]["state"]["weight"]["step"].load() == 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda model: model.pop("qkv"), "model.qkv: the plan has it, and this state does not"),
        (lambda model: model.update(extra=torch.ones(1)), "model.extra: this state has it, and the plan does not"),
        (lambda model: model.update(qkv=torch.ones(9, 4)), r"is float32\[9, 4\].*plan is for float32\[6, 4\]"),
        (lambda model: model.update(qkv=model["qkv"].half()), r"model.qkv: it is float16\[6, 4\]"),
        (lambda model: model.update(qkv=model["qkv"].to("meta")), "model.qkv: .*abstract"),
        (lambda model: model.update(qkv=3), "model.qkv: it is no tensor"),
        (lambda model: model.update(head=model["head"].clone()), "model.head: it is not tied to the same"),
        (lambda model: model.update({"layers.1.weight": model["layers.0.weight"]}), "1.weight: it is not tied"),
    ],
)
def test_another_structure_is_refused(change, message):
    plan = UnboundPlan(lazy(weights(0)), Request(rules=RULES))
    state = weights(1)
    change(state["model"])
    with pytest.raises(bridge.BridgeError, match=message):
        plan.bind(lazy(state))
