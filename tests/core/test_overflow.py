"""A cast says when it overflows, and both engines agree on what fits."""

import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import torch

import bridge
from bridge.core import dtypes
from bridge.core.elementwise import Cast
from bridge.core.tensor import NumpyTensor
from tests.support.messages import refusal, with_warnings

NARROW = ["float16", "bfloat16", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz"]


@pytest.mark.parametrize("target", NARROW)
@pytest.mark.parametrize("source", ["float16", "bfloat16", "float32"])
def test_a_cast_sees_exactly_the_values_that_torch_loses(source, target):
    if source == "float32":  # around every point where a narrower float's rounding turns
        upper = torch.arange(-(2**19), 2**19, dtype=torch.int32) << 12
        values = torch.cat([upper - 1, upper, upper + 1]).view(torch.float32)
    else:
        values = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(getattr(torch, source))
    is_lost = (values.isfinite() & ~values.to(getattr(torch, target)).float().isfinite()).numpy()
    array = values.view(torch.uint8).numpy().view(dtypes.by_name(source))

    def sees(some):
        cast = Cast(NumpyTensor(some), dtypes.by_name(target))
        cast.load()
        return cast.overflowed.is_set()

    assert not sees(array[~is_lost])
    lost = array[is_lost]
    assert all(sees(lost[[at]]) for at in np.argsort(np.abs(lost.astype("float64")))[:4])


@pytest.mark.parametrize("dtype, result", [("float16", "inf"), ("float8_e4m3fn", "448"), ("float8_e4m3fnuz", "nan")])
def test_every_verb_warns_of_a_value_deep_in_a_tensor(dtype, result, tmp_path):
    state = {"fine": torch.tensor([1.0, float("inf")]), "large": torch.ones(100_000)}
    assert not with_warnings(bridge.to_torch, state, dtype=dtype)[1]
    state["large"][-1] = -1e6
    report, warned = with_warnings(bridge.convert, state, tmp_path / "out.pt", dtype=dtype)
    texts = [
        warned,
        *report.notes,
        *(with_warnings(verb, state, dtype=dtype)[1] for verb in (bridge.to_jax, bridge.to_torch)),
    ]
    assert len(texts) == 4 and all("overflows in large:" in text and f"became {result}" in text for text in texts)


@pytest.mark.parametrize("target", [np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("value", [1e-39, 0.5, -0.0, 0.1, np.nan, np.inf, 1e6])
def test_numpy_and_jax_agree_on_what_fits(value, target):
    verdicts = []
    for array in (np.array([value], "float32"), jnp.array(np.array([value], "float32"))):
        verdicts.append(bool(dtypes.survives(array, dtypes.cast(array, np.dtype(target)))))
    assert verdicts == [value in (0.5, 0.0, np.inf) or value != value] * 2


def test_plan_refuses_what_convert_refuses(tmp_path):
    for state in ({"z": torch.ones(1, dtype=torch.complex128)}, {"w": torch.ones(1), "thing": object()}):
        expected = refusal(bridge.convert, state, tmp_path / "out.safetensors")
        assert refusal(bridge.plan, state, to="safetensors") == expected
    assert bridge.plan({"w": torch.ones(1, device="meta")}).tensors == 1
