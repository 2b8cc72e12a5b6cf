import numpy as np
import pytest

from bridge.core.roles import Role
from bridge.core.tensor import AbstractTensor
from bridge.planning.template import ABSENT, Fit, Mismatch, Narrowing, check_against_template


def tensor(dtype="float32", shape=(2,), role=Role.TENSOR):
    return AbstractTensor(shape, np.dtype(dtype)).in_role(role)


@pytest.mark.parametrize("policy", Narrowing)
@pytest.mark.parametrize(
    ("value", "wanted", "fit"),
    [
        (tensor(), tensor(), Fit()),
        (1, "text", Fit()),
        (tensor("float16"), tensor(), Fit()),
        (tensor(), tensor("float16"), Fit(narrows=True)),
        (ABSENT, tensor(), Fit(Mismatch.MISSING)),
        (tensor(), ABSENT, Fit(Mismatch.UNEXPECTED)),
        ("text", tensor(), Fit(Mismatch.KIND)),
        (tensor(shape=(3,)), tensor(), Fit(Mismatch.SHAPE)),
        (tensor(role=Role.prng_key("rbg")), tensor(role=Role.prng_key("threefry2x32")), Fit(Mismatch.PRNG)),
    ],
)
def test_what_both_policies_agree_on(value, wanted, fit, policy):
    assert check_against_template(value, wanted, policy) == fit


@pytest.mark.parametrize(
    ("source", "target", "refusing", "warning"),
    [
        ("complex64", "float32", Fit(Mismatch.COMPLEX), Fit(narrows=True)),
        ("int32", "float64", Fit(narrows=True), Fit()),
    ],
)
def test_where_the_policies_differ(source, target, refusing, warning):
    assert check_against_template(tensor(source), tensor(target), Narrowing.REFUSE) == refusing
    assert check_against_template(tensor(source), tensor(target), Narrowing.WARN) == warning


def test_rounding_that_was_asked_for_is_no_narrowing():
    half = np.dtype("float16")
    assert check_against_template(tensor(), tensor(half), Narrowing.REFUSE, rounds_to=half) == Fit()
    assert check_against_template(tensor("int64"), tensor(half), Narrowing.REFUSE, rounds_to=half).narrows
