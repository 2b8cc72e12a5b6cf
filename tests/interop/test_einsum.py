"""An `nnx.Einsum` gets its layout from its equation. Sizes are equal, so that no shape gives one away."""

import numpy as np
import pytest
import torch
from flax import nnx
from torch import nn

import bridge


@pytest.mark.parametrize(
    ("equation", "kernel", "bias", "inputs"),
    [
        ("bi,oi->bo", (4, 4), (4,), (4,)),
        ("bi,oi->bo", (5, 4), (5,), (4,)),
        ("...i, io -> ...o", (4, 4), (4,), (4,)),
        ("bd,ndh->bnh", (3, 3, 3), (3, 3), (3,)),
        ("bd,dhn->bnh", (3, 3, 3), (9,), (3,)),
        ("bnh,dnh->bd", (3, 3, 3), (3,), (3, 3)),
    ],
)
def test_outputs_equal_torchs(equation, kernel, bias, inputs):
    theirs = nn.ModuleDict({"a": nn.Linear(int(np.prod(inputs)), int(np.prod(bias)))})
    ours = nnx.Dict(a=nnx.Einsum(equation, kernel, bias, rngs=nnx.Rngs(0)))
    ours = bridge.to_jax(theirs.state_dict(), like=ours, rules=bridge.infer_rules(theirs, ours))
    x = torch.randn(2, *inputs)
    np.testing.assert_allclose(ours.a(x.numpy()).reshape(2, -1), theirs.a(x.flatten(1)).detach(), atol=1e-5)


def test_an_equation_that_is_no_dense_layers_is_refused():
    theirs = nn.ModuleDict({"a": nn.Linear(4, 4, bias=False)})
    with pytest.raises(bridge.BridgeError, match=r"a\.weight.*bi,ii->bi"):
        bridge.infer_rules(theirs, nnx.Dict(a=nnx.Einsum("bi,ii->bi", (4, 4), rngs=nnx.Rngs(0))))
