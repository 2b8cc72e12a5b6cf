"""Every hyperparameter is converted, or named."""

import re
from contextlib import nullcontext

import jax
import jax.numpy as jnp
import optax
import pytest
import torch
from torch import optim
from torch.optim import lr_scheduler

import bridge
from tests.support import stock
from tests.support.optimizers import (
    EXACT,
    RULES,
    drift,
    drift_in_optax,
    drift_in_torch,
    model,
    step_torch,
    suggested,
    template,
    trained,
    trained_in_optax,
)

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture(autouse=True)
def float64():
    with jax.enable_x64(True):
        yield


inject = optax.inject_hyperparams


def matrices(params):
    return jax.tree.map(lambda leaf: leaf.ndim > 1, params)


def in_branches(for_matrices, for_vectors):
    branches = {"matrices": for_matrices, "vectors": for_vectors}
    return optax.partition(branches, lambda params: jax.tree.map(lambda x: list(branches)[2 - x.ndim], params))


def grouped(kind, for_matrices, for_vectors):
    def make(parameters):
        vectors = {"params": [one for one in parameters if one.dim() == 1]} | for_vectors
        return kind([vectors, {"params": [one for one in parameters if one.dim() == 2]} | for_matrices])

    return make


@pytest.mark.parametrize("name", ["SGD momentum", "AdamW", "RMSprop", "Adagrad"])
@pytest.mark.parametrize(("key", "value"), [("lr_scale", 0.1), ("caution", True), ("correct_bias", False)])
def test_an_unknown_key_is_named_until_it_is_excluded(name, key, value):
    parameters, _, source = trained(EXACT[name])
    source["optim"]["param_groups"][0][key] = value
    with pytest.warns(UserWarning, match=f"has {key}, which is no setting") as told:
        bridge.to_optax(source, rules=RULES)
    exclude = suggested(told[0].message, "exclude")
    like = template(parameters, bridge.to_optax(source, rules=RULES, exclude=exclude))
    with pytest.warns(UserWarning, match=key):
        bridge.to_jax(source, like=like, rules=RULES)
    bridge.to_jax(source, like=like, rules=RULES, exclude=exclude)


def test_bookkeeping_is_quiet_and_a_cycled_momentum_is_not():
    def built(cycle_momentum):
        parameters = model()
        optimizer = optim.AdamW([{"params": parameters.named_parameters(), "name": "all"}], foreach=True)
        lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=9, cycle_momentum=cycle_momentum)
        return bridge.to_optax(optimizer, schedule=lambda count: 0.1)

    built(cycle_momentum=False)
    with pytest.warns(UserWarning, match="(base|max)_momentum"):
        built(cycle_momentum=True)


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (lambda p: optim.Adafactor(p, eps=(1e-3, 1e-3)), {}, r"eps\[0\]=0.001 has no counterpart"),
        (EXACT["AdamW"], {"decoupled": False}, "decoupled=False was not used"),
        (EXACT["AdamW"], {"frozen": "sqare"}, "frozen='sqare' matches none.*nearest is square"),
        (EXACT["AdamW"], {"exclude": "nothing"}, "matches nothing"),
    ],
)
def test_to_optax_names_what_it_does_not_act_on(make, options, message):
    with pytest.warns(UserWarning, match=message):
        bridge.to_optax(trained(make)[2], rules=RULES, **options)


def adamw(rate=0.03, **settings):
    return inject(optax.adamw)(rate, **{"b1": 0.7, "b2": 0.95, "eps": 1e-3, "weight_decay": 0.3} | settings)


def rmsprop(learning_rate, decay, eps, momentum):
    scale = inject(optax.scale_by_rms)(decay, eps, eps_in_sqrt=False)
    return optax.chain(scale, inject(optax.trace)(momentum), inject(optax.scale_by_learning_rate)(learning_rate))


# A torch optimizer and a transformation that have the same rates, and differ in all else.
PAIRS = {
    "adamw": (lambda p: optim.AdamW(p, 0.03), adamw()),
    "sgd": (lambda p: optim.SGD(p, 0.03, momentum=0.5), inject(optax.sgd)(0.03, momentum=0.8)),
    "adamax": (lambda p: optim.Adamax(p, 0.03), inject(optax.adamax)(0.03, 0.7, 0.8, 1e-3)),
    "adadelta": (lambda p: optim.Adadelta(p, 0.5), inject(optax.adadelta)(0.5, 0.7, 1e-3, 0.1)),
    "two decays": (lambda p: optim.RMSprop(p, 0.03, momentum=0.5), rmsprop(0.03, 0.7, 1e-3, 0.8)),
    "branches": (
        grouped(optim.AdamW, {"lr": 0.03}, {"lr": 0.1, "betas": (0.5, 0.6)}),
        in_branches(adamw(), adamw(0.1, b2=0.5, weight_decay=0.0)),
    ),
    "masked decay": (
        grouped(optim.AdamW, {"lr": 0.03}, {"lr": 0.03, "weight_decay": 0}),
        inject(optax.adamw, static_args="mask")(0.03, weight_decay=0.3, mask=matrices),
    ),
}


@pytest.mark.parametrize("way", [drift_in_optax, drift_in_torch])
@pytest.mark.parametrize("name", PAIRS)
def test_injected_values_go_with_the_state(name, way):
    is_in_doubt = name == "two decays"  # the state does not show eps_in_sqrt
    with pytest.warns(UserWarning, match="eps_in_sqrt=False") if is_in_doubt else nullcontext():
        assert way(*PAIRS[name], [*RULES, bridge.Sections(lr_in_trace=False)]) < 1e-9


def test_skipped_values_stay_as_like_has_them():
    assert drift_in_torch(*PAIRS["adamw"], [*RULES, bridge.Skip(jax="*/hyperparams/b1")]) > 1e-3


def test_float32_values_arrive_as_they_were_typed():
    state = trained_in_optax(inject(optax.adamw, hyperparam_dtype=jnp.float32)(0.001, b2=0.95, weight_decay=0.1))
    (group,) = bridge.to_torch(state, like=trained(optim.AdamW, 0)[2], rules=RULES)["optim"]["param_groups"]
    assert (group["betas"], group["weight_decay"], group["eps"]) == ((0.9, 0.95), 0.1, 1e-8)


def test_a_branch_with_no_state_gets_its_own_rate():
    make = grouped(optim.SGD, {"lr": 0.03, "momentum": 0.9}, {"lr": 0.5})
    assert drift_in_optax(make, in_branches(inject(optax.sgd)(1.0, 0.1), inject(optax.sgd)(1.0))) < 1e-9


CLIPPED = optax.chain(inject(optax.clip_by_global_norm)(2.0), adamw())
NO_DECAY_FOR_VECTORS = grouped(optim.AdamW, {"lr": 0.03}, {"lr": 0.03, "weight_decay": 0})


@pytest.mark.parametrize("way", [drift_in_optax, drift_in_torch])
@pytest.mark.parametrize(
    ("make", "transformation", "message"),
    [
        (lambda p: optim.AdamW(p, 0.03), adamw(eps_root=0.1), "eps_root.*no such setting"),
        (lambda p: optim.AdamW(p, 0.03), CLIPPED, "max_norm.*no such setting"),
        (lambda p: optim.Adam(p, 0.03, weight_decay=0.3), adamw(), "adds its weight_decay to the gradient"),
        (lambda p: optim.Adagrad(p, 0.03, eps=0.1), inject(optax.adagrad)(0.03, eps=0.1), "inside the square root"),
        (NO_DECAY_FOR_VECTORS, adamw(), "right only if the transformation masks the others"),
    ],
)
def test_a_value_with_no_counterpart_is_named(make, transformation, message, way):
    with pytest.warns(UserWarning, match=message):
        assert way(make, transformation) > 1e-4


@pytest.mark.parametrize(
    ("make", "transformation", "message"),
    [
        (EXACT["AdamW"], inject(optax.adam)(0.1), "no place for torch's weight_decay=0.1"),
        (EXACT["SGD dampening"], inject(optax.sgd)(0.1, 0.9), "no place for torch's dampening=0.3"),
        (EXACT["Adam"], inject(optax.adam, hyperparam_dtype=jnp.bfloat16)(0.1), "is bfloat16, which turns torch's"),
    ],
)
def test_a_setting_that_is_not_injected_is_named(make, transformation, message):
    with pytest.warns(UserWarning, match=message):
        assert drift_in_optax(make, transformation) > 1e-4


@pytest.mark.parametrize(
    ("transformation", "message"),
    [
        (in_branches(adamw(), adamw(b2=0.5)), "b2.*Give like a group for each branch"),
        (adamw(weight_decay=lambda count: 0.1 * count), "weight_decay follows a schedule"),
    ],
)
def test_what_a_group_cannot_hold_is_named(transformation, message):
    with pytest.warns(UserWarning, match=message):
        assert drift_in_torch(optim.AdamW, transformation, lr=0.03) > 1e-4


def test_rates_that_differ_from_likes_are_named_until_lr_is_given():
    swapped, transformation = grouped(optim.AdamW, {"lr": 0.1}, {"lr": 0.03}), PAIRS["branches"][1]
    with pytest.warns(UserWarning, match="learning_rate.*Pass lr="):
        assert drift_in_torch(swapped, transformation) > 0.1
    assert drift_in_torch(swapped, transformation, lr=[0.1, 0.03]) < 1e-9
    with pytest.raises(bridge.BridgeError, match="has the rate 0.03.*Pass lr="):
        drift_in_torch(optim.AdamW, adamw())
    assert drift_in_torch(optim.AdamW, adamw(), lr=0.03) < 1e-9


def test_an_injected_state_comes_back_from_a_file_unchanged(tmp_path):
    parameters, optimizer, source = trained()
    transformation = adamw()
    bridge.convert(source, tmp_path / "out", like=template(parameters, transformation), rules=RULES)
    stock.assert_identical(bridge.to_torch(tmp_path / "out"), source)
    state = bridge.to_jax(tmp_path / "out", like=template(parameters, transformation))
    assert drift(parameters, optimizer, transformation, state) < 1e-9


def decay_after_rate(learning_rate, weight_decay):
    return optax.chain(optax.adam(learning_rate), optax.add_decayed_weights(weight_decay))


@pytest.mark.parametrize("way", [drift_in_optax, drift_in_torch])
@pytest.mark.parametrize(
    ("transformation", "message"),
    [
        (
            optax.chain(
                inject(optax.adaptive_grad_clip, static_args="axis")(1e6, eps=1e-2), optax.adamw(0.1, weight_decay=0.3)
            ),
            "eps.*does not hold the optimizer's state",
        ),
        (optax.chain(optax.adam(0.1), inject(optax.add_decayed_weights)(-0.03)), "weight_decay.*does not hold"),
        (inject(decay_after_rate)(0.1, -0.03), "weight_decay.*is negative"),
    ],
)
def test_a_namesake_of_a_setting_is_left_and_named(transformation, message, way):
    with pytest.warns(UserWarning) as told:
        assert way(lambda p: optim.AdamW(p, 0.1, weight_decay=0.3), transformation) < 1e-9
    assert any(re.search(message, str(one.message)) for one in told)


@pytest.mark.parametrize("way", [drift_in_optax, drift_in_torch])
def test_plain_sgd_takes_the_decay_that_is_injected_with_its_rate(way):
    def sgd(learning_rate, weight_decay):
        return optax.chain(optax.add_decayed_weights(weight_decay), optax.sgd(learning_rate))

    assert way(lambda p: optim.SGD(p, 0.1, weight_decay=0.1), inject(sgd)(0.1, 0.3)) < 1e-9


def test_an_abstract_namesake_gets_torchs_value_and_is_named():
    parameters, _, source = trained()
    transformation = optax.chain(optax.scale_by_adam(), inject(optax.add_decayed_weights)(0.5), optax.scale(-0.01))
    like = jax.eval_shape(lambda: template(parameters, transformation))
    with pytest.warns(UserWarning) as told:
        state = bridge.to_jax(source, like=like, rules=RULES)
    assert state["opt_state"][1].hyperparams["weight_decay"] == pytest.approx(0.1)
    assert any("weight_decay is abstract in like" in str(one.message) for one in told)


def adam_with_l2(learning_rate, b1=0.9, b2=0.999, eps=1e-8, weight_decay=0.3):
    return optax.chain(optax.add_decayed_weights(weight_decay), optax.adam(learning_rate, b1, b2, eps))


@pytest.mark.parametrize("way", [drift_in_optax, drift_in_torch])
@pytest.mark.parametrize(
    ("make", "transformation", "message"),
    [
        (lambda p: optim.AdamW(p, 0.1, weight_decay=0.3), inject(optax.adam)(0.1), "weight_decay=0.3"),
        (lambda p: optim.Adam(p, 0.1, maximize=True), inject(optax.adam)(0.1), "maximize=True"),
        (lambda p: optim.AdamW(p, 0.1), inject(adam_with_l2)(0.1), "keeps its weight_decay out of the gradient"),
        (
            lambda p: optim.AdamW(p, 0.1, weight_decay=0.3),
            optax.chain(inject(optax.add_decayed_weights)(0.3), optax.adam(0.1)),
            "may mean something else",
        ),
        (lambda p: optim.Adamax(p, 0.1, weight_decay=0.3), inject(optax.adamaxw)(0.1, weight_decay=0.3), "adds its"),
        (lambda p: optim.RMSprop(p, 0.1, eps=0.1), inject(optax.rmsprop)(0.1, eps=0.1), "inside the square root"),
    ],
)
def test_a_difference_is_named_in_both_directions(make, transformation, message, way):
    with pytest.warns(UserWarning, match=message):
        assert way(make, transformation) > 1e-4


@pytest.mark.parametrize("rate", [float, torch.tensor])
@pytest.mark.parametrize("form", ["by name", "by index"])
def test_initial_lr_arrives_in_a_fresh_optimizer(tmp_path, form, rate):
    def state_of(parameters, optimizer):
        return bridge.get_state(parameters, optimizer) if form == "by name" else {"optim": optimizer.state_dict()}

    parameters, optimizer, _ = trained(lambda p: optim.AdamW(p, rate(0.25)))
    lr_scheduler.LambdaLR(optimizer, lambda step: 0.5)
    bridge.convert(state_of(parameters, optimizer), tmp_path / "out")
    parameters, fresh, _ = trained(lambda p: optim.AdamW(p, rate(1.0)), steps=0)
    state = bridge.to_torch(tmp_path / "out", like=state_of(parameters, fresh))
    if form == "by name":
        bridge.set_state(parameters, fresh, state=state)
    else:
        fresh.load_state_dict(state["optim"])
    assert (fresh.param_groups[0]["initial_lr"], fresh.param_groups[0]["lr"]) == (0.25, 0.125)


def with_tensors(parameters):
    rate, *betas = (torch.tensor(value, dtype=torch.float64) for value in (0.03, 0.8, 0.9))
    return optim.AdamW(parameters, rate, tuple(betas), weight_decay=0.1)


@pytest.mark.parametrize("way", [drift_in_optax, drift_in_torch])
@pytest.mark.parametrize("transformation", [adamw(), optax.adamw(0.03, 0.8, 0.9, weight_decay=0.1)])
def test_tensor_settings_act_as_floats_do(transformation, way):
    assert way(with_tensors, transformation) < 1e-6


def test_tensor_settings_and_their_scheduler_come_back_from_a_file(tmp_path):
    parameters, optimizer, _ = trained(with_tensors)
    scheduler = lr_scheduler.StepLR(optimizer, 9)
    source = bridge.get_state(parameters, optimizer) | {"scheduler": scheduler.state_dict()}
    like = template(parameters, adamw())
    with pytest.warns(UserWarning, match="no place for scheduler"):
        bridge.convert(source, tmp_path / "out", like=like, rules=RULES)
        state = bridge.to_jax(source, like=like, rules=RULES)
    stock.assert_identical(bridge.to_torch(tmp_path / "out"), source)
    stock.assert_identical(bridge.to_torch(state, like=source, rules=RULES)["scheduler"], source["scheduler"])


@pytest.mark.parametrize("momentum", [0.0, 0.9])
def test_sgd_without_its_scheduler_is_told_where_the_count_is(momentum):
    parameters, optimizer, _ = trained(lambda p: optim.SGD(p, 0.1, momentum), steps=0)
    scheduler = lr_scheduler.StepLR(optimizer, 2)
    step_torch(parameters, optimizer, range(3), scheduler=scheduler)
    source = bridge.get_state(parameters, optimizer) | {"scheduler": scheduler.state_dict()}
    like = template(parameters, optax.sgd(lambda count: 0.1, momentum or None))
    message = "last_epoch gives the count, if it is not excluded"
    with pytest.raises(bridge.BridgeError, match=message) if momentum else pytest.warns(UserWarning, match=message):
        bridge.to_jax(source, like=like, rules=RULES, exclude="scheduler")
    with pytest.warns(UserWarning, match="no place for scheduler"):
        assert bridge.to_jax(source, like=like, rules=RULES)["opt_state"][-1].count == 3


def test_a_setting_that_a_torch_like_lacks_is_named():
    model = torch.nn.Linear(2, 2)
    like = bridge.get_state(model, torch.optim.SGD(model.parameters()))
    source = bridge.get_state(model, torch.optim.SGD([{"params": model.parameters(), "lr_scale": 0.1, "name": "all"}]))
    assert bridge.plan(source, like=like, to="torch").notes == (
        "The destination has no place for optim.param_groups.0.lr_scale.",
    )
