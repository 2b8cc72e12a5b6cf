import re
from collections import OrderedDict, namedtuple

import jax.numpy as jnp
import pytest
import torch

import bridge


def test_map_state_keeps_containers_and_leaves_its_input_alone():
    Pair = namedtuple("Pair", "a b")
    state = OrderedDict(x=[torch.ones(2), (jnp.ones(1), 3)], y=Pair(1.5, None), z={}, n={7: "text"})
    result = bridge.map_state(lambda leaf: None if leaf is None else leaf * 2, state)
    assert type(result) is OrderedDict and result["y"] == Pair(3.0, None) and result["n"] == {7: "texttext"}
    assert result["x"][0].tolist() == [2, 2] and result["x"][1] == (2, 6) and result["z"] == {}
    assert state["x"][0].tolist() == [1, 1] and result["z"] is not state["z"]


def test_an_unknown_leaf_is_a_value_error_with_its_path():
    with pytest.raises(ValueError, match=re.escape("a.1.b is a set")) as caught:
        bridge.map_state(lambda leaf: leaf, {"a": [0, {"b": {1}}]})
    assert isinstance(caught.value, bridge.BridgeError)


def test_a_state_that_contains_itself_is_refused():
    state = {}
    state["again"] = state
    with pytest.raises(bridge.BridgeError, match="contains itself"):
        bridge.map_state(lambda leaf: leaf, state)
