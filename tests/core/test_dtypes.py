import jax
import numpy as np
import pytest
import torch

import bridge
from tests.support import stock


@pytest.mark.parametrize("format", stock.SUFFIXES)
def test_every_dtype_is_bit_exact_in_the_stock_reader_and_back(format, tmp_path):
    state = {
        name: stock.noise((5, 3), name) for name in stock.DTYPES if (name, format) != ("complex128", "safetensors")
    }
    state["every bfloat16"] = torch.arange(65536, dtype=torch.int32).to(torch.int16).view(torch.bfloat16)
    bridge.convert(state, tmp_path / "out", to=format) if format in ("orbax", "dcp") else bridge.convert(
        state, tmp_path / f"out{stock.SUFFIXES[format]}"
    )
    (path,) = tmp_path.iterdir()
    stock.assert_same_tensors(stock.load(path, format), state)
    stock.assert_identical(bridge.to_torch(path), state)
    with jax.enable_x64(True):
        stock.assert_same_tensors(bridge.to_jax(path), state)


@pytest.mark.parametrize(
    "target", ["bfloat16", "float16", "float32", "float64", "float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz"]
)
@pytest.mark.parametrize("source", ["float64", "float32", "bfloat16", "float16"])
def test_casts_round_as_torch_does(source, target):
    values = torch.cat(
        [stock.noise((20_000,), source), (torch.randn(20_000, dtype=torch.float64) * 100).to(getattr(torch, source))]
    )
    values = values[~values.isnan()]
    if target == "float8_e4m3fn" and torch.tensor(1e9).to(torch.float8_e4m3fn).float().isnan():
        values = values.clamp(-448, 448)  # older releases of torch overflow to NaN, where we saturate as 2.13 does
    expected = values.to(getattr(torch, target))
    if target == "float16" and torch.tensor(1 + 2**-11 + 2**-40, dtype=torch.float64).half() != 1:
        expected = values.float().half()  # newer releases round once, where we go by way of float32 as 2.13 does
    assert stock.same_bits(bridge.to_torch({"w": values}, dtype=target)["w"], expected)


@pytest.mark.parametrize("on_disk", [False, True])
def test_wide_values_are_exact_or_refused_by_name_with_x64_off(on_disk, tmp_path):
    def source(name, value):
        return stock.save({name: value}, tmp_path / f"{name}.pt", "torch") if on_disk else {name: value}

    assert bridge.to_jax(source("small", torch.tensor([5, -7])))["small"].tolist() == [5, -7]
    for name, value in {"tokens": torch.tensor(2**40 + 5), "third": torch.tensor([1 / 3], dtype=torch.float64)}.items():
        with pytest.raises(bridge.BridgeError, match=f"{name}.*x64"):
            bridge.to_jax(source(name, value))


def test_dtype_casts_the_model_and_never_counters_or_moments(tmp_path):
    state = {
        "model": {"w": torch.randn(3, 3), "n": torch.tensor(3)},
        "optim": {
            "state": {"w": {"step": torch.tensor(1001.0), "exp_avg": torch.randn(3, 3)}},
            "param_groups": [{"params": ["w"]}],
        },
    }
    result = bridge.to_torch(state, dtype=torch.bfloat16)
    assert (
        stock.same_bits(result["model"]["w"], state["model"]["w"].bfloat16())
        and result["model"]["n"].dtype == torch.int64
    )
    stock.assert_identical(result["optim"], state["optim"])
    assert bridge.to_torch({"w": torch.ones(2), "step": torch.tensor(1001.0)}, dtype="bf16")["step"] == 1001
    with pytest.raises(bridge.BridgeError, match="dtype must be one of"):
        bridge.to_torch(state, dtype="int8")


def test_a_narrower_like_needs_dtype_or_values_that_fit():
    like = {"w": jax.ShapeDtypeStruct((2000, 2), "bfloat16")}
    fits = torch.ones(2000, 2)
    assert bridge.to_jax({"w": fits}, like=like)["w"].dtype == "bfloat16"
    for row in (0, -1):
        misfit = fits.clone()
        misfit[row] = 1.0001
        with pytest.raises(bridge.BridgeError, match=r"w: .*dtype='bfloat16'"):
            bridge.to_jax({"w": misfit}, like=like)
        assert np.all(np.asarray(bridge.to_jax({"w": misfit}, like=like, dtype="bfloat16")["w"]) == 1)
