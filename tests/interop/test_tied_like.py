"""A tensor that `like` ties can hold only one value."""

import jax
import jax.numpy as jnp
import pytest
import torch
from flax import nnx
from torch import nn

import bridge
from bridge import Keep, Rule, Skip
from tests.support.remedies import quiet

RULES = [Rule("{l}.weight", "{l}/kernel", "o i -> i o")]


def layers():
    return nn.ModuleDict({name: nn.Linear(4, 4, bias=False) for name in "ab"})


def shared(order="ab"):
    model = nnx.Dict({name: nnx.Linear(4, 4, use_bias=False, rngs=nnx.Rngs(0)) for name in order})
    model.b.kernel = model.a.kernel
    return model


@pytest.mark.parametrize("like", [shared, lambda: shared("ba"), lambda: nnx.eval_shape(shared)])
def test_a_shared_variable_takes_only_equal_values(like):
    state = layers().state_dict()
    with pytest.raises(bridge.BridgeError, match=r"b\.kernel.*ties it to a\.kernel"):
        bridge.to_jax(state, like=like(), rules=RULES)
    state["b.weight"] = state["a.weight"].clone()
    result = bridge.to_jax(state, like=like(), rules=RULES)
    assert result.a.kernel is result.b.kernel
    assert (result.b.kernel[...] == state["b.weight"].numpy().T).all()


def test_the_second_name_of_a_shared_variable_may_be_kept():
    state = layers().state_dict()
    result = bridge.to_jax(state, like=shared(), rules=[*RULES, Skip(torch="b.weight"), Keep(jax="b/kernel")])
    assert (result.b.kernel[...] == state["a.weight"].numpy().T).all()


@pytest.mark.parametrize("keep_vars", [False, True])
def test_to_torch_warns_of_different_values_for_a_tie(keep_vars):
    state, model = layers().state_dict(), layers()
    model.b.weight = model.a.weight
    like = model.state_dict(keep_vars=keep_vars)
    with pytest.warns(UserWarning, match=r"a\.weight and b\.weight"):
        result = bridge.to_torch(state, like=like)
    assert all(torch.equal(result[name], state[name]) for name in state)
    state["b.weight"] = state["a.weight"].clone()
    with quiet():
        bridge.to_torch(state, like=like)


def test_a_placeholder_that_is_used_twice_is_no_tie():
    state = layers().state_dict()
    with quiet():
        bridge.to_torch(state, like=dict.fromkeys(state, torch.zeros(4, 4)))
        for placeholder in jnp.zeros((4, 4)), jax.ShapeDtypeStruct((4, 4), jnp.float32):
            result = bridge.to_jax(state, like=dict.fromkeys(state, placeholder))
            assert all((result[name] == state[name].numpy()).all() for name in state)
