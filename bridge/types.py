"""The types of the public functions' arguments.

Every layer may import this module. It names torch, JAX and Flax for type checkers only, and imports none of them.
A module that begins with `from __future__ import annotations` shows these names in `help()`, and not their expansions.
"""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Protocol, SupportsFloat, TypeAlias, runtime_checkable

if TYPE_CHECKING:
    from flax.nnx import Module as NnxModule
    from flax.nnx import Optimizer as NnxOptimizer
    from jax.sharding import Mesh
    from numpy import dtype as NumpyDType
    from torch import dtype as TorchDType
    from torch.distributed import ProcessGroup as TorchGroup
    from torch.distributed.device_mesh import DeviceMesh
    from torch.nn import Module
    from torch.optim import Optimizer

    from bridge.rules.statements import Statement
else:  # so that `typing.get_type_hints` works on the public functions, with no framework imported
    NnxModule = NnxOptimizer = Mesh = NumpyDType = Statement = Any
    TorchDType = TorchGroup = DeviceMesh = Module = Optimizer = Any


@runtime_checkable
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


PathLike: TypeAlias = str | os.PathLike[str]
"""A file or a folder. A checkpoint to read may also be `hf://ORG/NAME`."""

Tree: TypeAlias = Mapping[Any, Any] | Sequence[Any] | Array | Dataclass | NnxModule | NnxOptimizer
"""State in memory: a state dict or a pytree, whose leaves are arrays and plain values."""

Source: TypeAlias = PathLike | Tree
"""What is read: a checkpoint's path, or state in memory."""

Like: TypeAlias = PathLike | Tree
"""A template that gives the destination its structure, dtypes and shardings. Its arrays may be abstract."""

RulesLike: TypeAlias = Statement | PathLike | Iterable["RulesLike"] | None
"""A `Rule` or another statement, the path of a TOML file of them, or a list of any of these."""

Direction: TypeAlias = Literal["to_jax", "to_torch"]
"""Which way the rules run."""

Format: TypeAlias = Literal["orbax", "dcp", "safetensors", "torch", "msgpack", "npz"]
"""A checkpoint format that can be written."""

DTypeLike: TypeAlias = str | type | NumpyDType | TorchDType
"""A floating-point dtype: a name such as "bfloat16", or torch's, JAX's or NumPy's object for it."""

Schedule: TypeAlias = Callable[[Any], Any]
"""A function from the step to the learning rate, as an Optax schedule is. Both are numbers or scalar arrays."""

LearningRate: TypeAlias = SupportsFloat | Schedule | Sequence[SupportsFloat | Schedule]
"""A rate or a schedule, or one for each parameter group."""

Globs: TypeAlias = str | Iterable[str]
"""One or more patterns on dotted names, such as "layers.*.bias"."""

Items: TypeAlias = str | Sequence[str]
"""The name of an Orbax step's item, or the top-level keys that each become an item."""

OrbaxLayout: TypeAlias = Literal["v0", "v1"]
"""Whose layout an Orbax output has: that of `Checkpointer` and `CheckpointManager`, or that of `ocp.v1`."""

ByteSize: TypeAlias = int | str
"""A number of bytes, or text such as "512MiB"."""

ProgressCallback: TypeAlias = Callable[[int, int], None]
"""A function that is called with the bytes done and the total."""

Progress: TypeAlias = bool | ProgressCallback | None
"""True for a bar, False for none, or a callback. None shows a bar in notebooks only."""

JaxMesh: TypeAlias = Mesh
"""The devices that JAX arrays are sharded over."""

TorchMesh: TypeAlias = DeviceMesh
"""The ranks that DTensors are sharded over."""

ProcessGroup: TypeAlias = TorchGroup
"""The ranks that take part in a collective call."""

Modules: TypeAlias = Module | Sequence[Module]
"""A torch model, or the stages of a pipeline that one rank has."""

Optimizers: TypeAlias = Optimizer | Iterable[Optimizer]
"""A model's torch optimizer, or several that each hold some of its parameters."""
