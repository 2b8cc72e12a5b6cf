"""`dtype` casts weights, and never moments, counters or the scales of quantised weights."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from torch import nn

import bridge
from bridge import Rule, Skip
from tests.support import stock
from tests.support.remedies import quiet

SAME = [Rule("{p*}", "{p*}")]
OPTAX = {
    "adam": optax.adam(0.1),
    "sgd": optax.sgd(0.1, 0.9),
    "rmsprop": optax.rmsprop(0.1, centered=True, momentum=0.9),
    "adagrad": optax.adagrad(0.1),
    "adadelta": optax.adadelta(0.1),
    "adafactor": optax.adafactor(0.1),
    "adan": optax.adan(0.1),
    "bare": optax.scale_by_adam(),
    "injected": optax.inject_hyperparams(optax.adamw)(0.1),
    "accumulating": optax.MultiSteps(optax.lion(0.1), 2),
}


def cast_names(source, **options):
    return {entry.source for entry in bridge.plan(source, dtype="float16", **options).entries if entry.status == "cast"}


def flattened(tree):
    pairs = jax.tree_util.tree_leaves_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in pairs}


@pytest.mark.parametrize("form", ["nested", "flat", "rules"])
@pytest.mark.parametrize("name", OPTAX)
def test_optax_state_is_not_cast_under_any_name(name, form):
    params = {"fc": {"kernel": jnp.ones((2, 2)), "bias": jnp.ones(2)}}
    source = {"weights": params, "solver": OPTAX[name].init(params)}
    source = source if form == "nested" else flattened(source)
    found = cast_names(source, rules=SAME if form == "rules" else ())
    assert {name.replace("/", ".") for name in found} == {"weights.fc.kernel", "weights.fc.bias"}


@pytest.mark.parametrize("form", ["nested", "flat", "rules", "slots only"])
@pytest.mark.parametrize("kind", ["AdamW", "Adagrad", "Rprop", "NAdam", "ASGD", "SGD"])
def test_torch_state_is_not_cast_under_any_name(kind, form):
    model = nn.Linear(2, 2)
    optimizer = getattr(torch.optim, kind)(model.parameters(), **({"momentum": 0.9} if kind == "SGD" else {}))
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    source = {"net": model.state_dict(), "solver": optimizer.state_dict()}
    if form == "slots only":
        del source["solver"]["param_groups"]
    elif form != "nested":
        source = stock.tensors(source)
    assert cast_names(source, rules=SAME if form == "rules" else ()) == {"net.weight", "net.bias"}


def test_a_selection_does_not_hide_what_a_moment_is():
    params = {"w": jnp.ones(2)}
    source = {"weights": params, "solver": optax.adam(0.1).init(params)}
    assert cast_names(source, exclude=["*.count", "*.mu"]) == {"weights/w"}
    with pytest.warns(UserWarning, match="casts nothing"):
        assert bridge.to_jax(source, subtree="solver.0.nu", dtype="float16")["w"].dtype == jnp.float32


def test_weights_that_are_called_as_moments_are_cast():
    layer = {"kernel": jnp.ones((2, 2))}
    model = {
        "layers": [{"q": layer, "k": layer, "v": layer}, {"v": layer}],
        "encoder": {"mu": layer, "logvar": layer},
        "rbf": {"mu": jnp.ones(3)},
        "lru": {"nu": jnp.ones(3), "theta": jnp.ones(3), "step": jnp.ones(3)},
    }
    with quiet():
        assert {leaf.dtype for leaf in jax.tree.leaves(bridge.to_jax(model, dtype="float16"))} == {np.dtype("f2")}


@pytest.mark.parametrize("rules", [(), SAME])
def test_counters_are_not_cast(rules):
    counters = {"tokens_seen": torch.tensor(1e9), "scaler.scale": torch.tensor(65536.0), "step": torch.tensor(4097.0)}
    with quiet():
        result = bridge.to_torch({"fc.weight": torch.ones(2)} | counters, dtype="float16", rules=rules)
    stock.assert_same_tensors(result, {"fc.weight": torch.ones(2).half()} | counters)


def test_a_doubtful_scalar_is_named():
    weights = {"fc.weight": torch.ones(2), "fc.gain": torch.tensor(2.0), "logit_scale": torch.tensor(2.5)}
    with pytest.warns(UserWarning, match="scalars logit_scale were cast"):
        assert bridge.to_torch(weights, dtype="float16")["logit_scale"].dtype == torch.float16
    beside = {"net": {"w": torch.ones(2)}, "flops": torch.tensor(1e9)}
    with pytest.warns(UserWarning, match="scalars flops may be counters"):
        assert bridge.to_torch(beside, dtype="float16")["flops"] == 1e9
    with quiet():
        result = bridge.to_torch({"model": weights, "flops": torch.tensor(1e9)}, dtype="float16")
    assert result["flops"] == 1e9 and result["model"]["logit_scale"].dtype == torch.float16


def quantised(weight="weight", scale="weight_scale_inv", dtype=torch.float8_e4m3fn):
    state = {"norm.scale": torch.ones(2)}
    for n in range(3):
        state |= {f"l.{n}.{weight}": torch.full((2, 2), 4.0).to(dtype), f"l.{n}.{scale}": torch.full((1, 1), 0.3)}
    return state


@pytest.mark.parametrize(
    ("weight", "scale", "dtype"),
    [
        ("weight", "weight_scale_inv", torch.float8_e4m3fn),
        ("weight", "weight_scale", torch.float8_e5m2),
        ("weight", "w_scale", torch.float8_e4m3fn),
        ("weight", "inv_scale", torch.float8_e4m3fn),
        ("weight", "weight_scale", torch.int8),
        ("up_blocks", "up_scales", torch.uint8),
        ("qweight", "scales", torch.int32),
        ("weight", "weight.absmax", torch.uint8),
    ],
)
def test_scales_are_named_and_keep_their_dtype(weight, scale, dtype):
    state = quantised(weight, scale, dtype)
    with pytest.warns(UserWarning, match=rf"l\.{{0\.\.2}}\.{scale}"):
        result = bridge.to_torch(state, dtype="bfloat16")
    assert stock.same_bits(result[f"l.1.{scale}"], state[f"l.1.{scale}"])
    assert result["norm.scale"].dtype == torch.bfloat16


@pytest.mark.parametrize("leaving", [{"rules": [Skip(torch="*_inv")]}, {"exclude": "*_inv"}])
def test_scales_that_are_left_behind_are_named_only_if_their_weights_are_cast(leaving):
    state = quantised()
    like = {key: tensor.float() for key, tensor in state.items() if not key.endswith("_inv")}
    for cast in ({"like": like}, {"dtype": "bfloat16"}):
        with pytest.warns(UserWarning, match="without their scales.*weight_scale_inv"):
            bridge.to_torch(state, **cast, **leaving)
    with quiet():
        bridge.to_torch(state, **leaving)
        bridge.to_torch(state, like=state)
        bridge.to_torch(quantised(dtype=torch.float32), dtype="bfloat16")


def test_set_state_names_the_scales_that_it_ignores():
    model = torch.nn.Linear(2, 2, bias=False)
    state = {"weight": torch.ones(2, 2).to(torch.float8_e4m3fn), "weight_scale": torch.tensor(0.3)}
    with pytest.warns(UserWarning, match="without their scales.*weight_scale"):
        bridge.set_state(model, state={"model": state}, strict=False)
    model.register_buffer("weight_scale", torch.tensor(1.0))
    with quiet():
        bridge.set_state(model, state={"model": state})


def test_a_models_own_scale_beside_a_quantised_weight_is_cast():
    state = quantised(scale="logit_scale")
    assert bridge.to_torch(state, dtype="bfloat16")["l.0.logit_scale"].dtype == torch.bfloat16
