"""What a lazy tensor says of itself."""

import jax.numpy as jnp
import numpy as np
import pytest
import torch

from bridge.core.roles import Role
from bridge.core.tensor import NumpyTensor, is_on_devices
from bridge.core.views import Transposed
from bridge.pytorch.tensors import TorchTensor
from bridge.pytrees.source import JaxArray

FLOAT32 = np.dtype(np.float32)


@pytest.mark.parametrize(
    "role, text",
    [(Role.TENSOR, "tensor"), (Role.PARAMETER, "parameter"), (Role.NUMPY, "numpy"), (Role.prng_key("rbg"), "key:rbg")],
)
def test_a_role_is_stored_as_the_released_version_stored_it(role, text):
    assert role.encode() == text and Role.decode(text) == role


def test_only_data_that_is_off_the_cpu_counts_as_on_devices():
    on_host = [NumpyTensor(np.ones((2, 2))), JaxArray(jnp.ones((2, 2))), TorchTensor(torch.ones(2, 2), FLOAT32)]
    assert not any(map(is_on_devices, on_host))
    elsewhere = TorchTensor(torch.ones(2, 2, device="meta"), FLOAT32)  # the one other device that every machine has
    assert is_on_devices(Transposed(elsewhere, (1, 0)))
