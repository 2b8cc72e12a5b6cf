"""Where the learning rate is applied decides what a trace holds, and the state does not show it."""

import jax
import optax
import pytest
from torch import optim

import bridge
from bridge import Rules, Sections
from tests.support import stock
from tests.support.optimizers import RULES, drift_in_optax, drift_in_torch, template, trained

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture(autouse=True)
def float64():
    with jax.enable_x64(True):
        yield


def sgd(parameters):
    return optim.SGD(parameters, 0.01, momentum=0.9)


def rmsprop(parameters):
    return optim.RMSprop(parameters, 0.01, momentum=0.9)


RMS, TRACE = optax.scale_by_rms(0.99, eps_in_sqrt=False), optax.trace(0.9)
CLIP, RATE = optax.clip(1e9), optax.scale(-0.01)
# The torch optimizer, a chain that computes it, and whether the rate is inside the trace.
IN_DOUBT = {
    "stock rmsprop": (rmsprop, optax.rmsprop(0.01, 0.99, eps_in_sqrt=False, momentum=0.9), True),
    "clipped rmsprop": (rmsprop, optax.chain(RMS, CLIP, TRACE, RATE), False),
    "rmsprop, rate, clip": (rmsprop, optax.chain(RMS, RATE, CLIP, TRACE), True),
    "nested rmsprop": (rmsprop, optax.chain(optax.chain(RMS, RATE), TRACE), True),
    "sgd, rate first": (sgd, optax.chain(RATE, TRACE), True),
    "sgd, clip first": (sgd, optax.chain(CLIP, TRACE, RATE), False),
    "sgd, nested": (sgd, optax.chain(RATE, optax.chain(TRACE)), True),
    "sgd, masked": (sgd, optax.chain(RATE, optax.masked(TRACE, True)), True),
}


@pytest.mark.parametrize("way", [drift_in_optax, drift_in_torch])
@pytest.mark.parametrize("name", IN_DOUBT)
def test_a_trace_in_doubt_is_named_and_read_as_the_user_says(name, way):
    make, chain, is_inside = IN_DOUBT[name]
    with pytest.warns(UserWarning, match=r"opt_state/\S*trace was taken to hold.*Sections\(lr_in_trace=True\)") as told:
        unsaid = way(make, chain)
    (warning,) = told
    assert (unsaid < 1e-9) == (("-lr ×" in str(warning.message)) == is_inside)
    assert way(make, chain, [*RULES, Sections(lr_in_trace=is_inside)]) < 1e-9
    assert way(make, chain, [*RULES, Sections(lr_in_trace=not is_inside)]) > 0.1


@pytest.mark.parametrize("way", [drift_in_optax, drift_in_torch])
@pytest.mark.parametrize(
    ("make", "chain"),
    [
        (sgd, optax.sgd(0.01, 0.9)),
        (sgd, optax.chain(CLIP, optax.sgd(0.01, 0.9))),
        (rmsprop, optax.chain(RMS, TRACE, RATE)),
    ],
)
def test_a_trace_that_opens_its_chain_needs_no_word(make, chain, way):
    assert way(make, chain) < 1e-9


def test_the_way_back_reads_a_trace_as_the_way_there_did(tmp_path):
    make, chain, _ = IN_DOUBT["clipped rmsprop"]
    parameters, _, source = trained(make)
    (tmp_path / "rules.toml").write_text(Rules([*RULES, Sections(lr_in_trace=False)]).to_toml())
    bridge.convert(source, tmp_path / "out", like=template(parameters, chain), rules=tmp_path / "rules.toml")
    stock.assert_identical(bridge.to_torch(tmp_path / "out"), source)
