"""The types of the public functions' arguments.

Every layer may import this module. It names torch, JAX and Flax for type checkers only, and imports none of them.
A module that begins with `from __future__ import annotations` shows these names in `help()`, and not their expansions.
"""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Protocol, SupportsFloat, TypeAlias, Union

if TYPE_CHECKING:
    import jax
    import numpy as np
    import torch
    from flax import nnx

    from bridge.rules.statements import Statement


class Array(Protocol):
    """A torch, JAX or NumPy array, or an abstract one such as a meta tensor or a `jax.ShapeDtypeStruct`."""

    @property
    def shape(self) -> Sequence[int]:
        """The length of each axis."""

    @property
    def dtype(self) -> object:
        """The framework's own dtype."""


class Dataclass(Protocol):
    """A pytree node that is a dataclass, as Flax's `TrainState` and Equinox's modules are."""

    __dataclass_fields__: ClassVar[dict[str, Any]]


# `Union` stands wherever a member is a string, which `|` does not accept at run time. A `Union` of one
# string lets a signature say `JaxMesh | None`.

PathLike: TypeAlias = str | os.PathLike[str]
"""A file or a folder. A checkpoint to read may also be `hf://ORG/NAME`."""

Tree: TypeAlias = Union[Mapping[Any, Any], Sequence[Any], Array, Dataclass, "nnx.Module", "nnx.Optimizer"]
"""State in memory: a state dict or a pytree, whose leaves are arrays and plain values."""

Source: TypeAlias = PathLike | Tree
"""What is read: a checkpoint's path, or state in memory."""

Like: TypeAlias = PathLike | Tree
"""A template that gives the destination its structure, dtypes and shardings. Its arrays may be abstract."""

RulesLike: TypeAlias = Union["Statement", PathLike, Iterable["RulesLike"], None]
"""A `Rule` or another statement, the path of a TOML file of them, or a list of any of these."""

Direction: TypeAlias = Literal["to_jax", "to_torch"]
"""Which way the rules run."""

Format: TypeAlias = Literal["orbax", "dcp", "safetensors", "torch"]
"""A checkpoint format that can be written."""

DTypeLike: TypeAlias = Union[str, type, "np.dtype[Any]", "torch.dtype"]
"""A floating-point dtype: a name such as "bfloat16", or torch's, JAX's or NumPy's object for it."""

Schedule: TypeAlias = Callable[[Any], Any]
"""A function from the step to the learning rate, as an Optax schedule is. Both are numbers or scalar arrays."""

LearningRate: TypeAlias = SupportsFloat | Schedule | Sequence[SupportsFloat | Schedule]
"""A rate or a schedule, or one for each parameter group."""

Globs: TypeAlias = str | Iterable[str]
"""One or more patterns on dotted names, such as "layers.*.bias"."""

Items: TypeAlias = str | Sequence[str]
"""The name of an Orbax step's item, or the top-level keys that each become an item."""

ByteSize: TypeAlias = int | str
"""A number of bytes, or text such as "512MiB"."""

ProgressCallback: TypeAlias = Callable[[int, int], None]
"""A function that is called with the bytes done and the total."""

Progress: TypeAlias = bool | ProgressCallback | None
"""True for a bar, False for none, or a callback. None shows a bar in notebooks only."""

JaxMesh: TypeAlias = Union["jax.sharding.Mesh"]
"""The devices that JAX arrays are sharded over."""

TorchMesh: TypeAlias = Union["torch.distributed.device_mesh.DeviceMesh"]
"""The ranks that DTensors are sharded over."""

ProcessGroup: TypeAlias = Union["torch.distributed.ProcessGroup"]
"""The ranks that take part in a collective call."""

Optimizers: TypeAlias = Union["torch.optim.Optimizer", Iterable["torch.optim.Optimizer"]]
"""A model's torch optimizer, or several that each hold some of its parameters."""
