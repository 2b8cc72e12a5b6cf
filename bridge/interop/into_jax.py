"""JAX as the receiving end of a transfer. into_torch.py is its mirror image."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, make_single_device_sharding

from bridge.core import dtypes
from bridge.core.elementwise import cast, unmoved
from bridge.core.errors import BridgeError, InvalidType, Problems
from bridge.core.ranks import Ranks
from bridge.core.roles import Role
from bridge.core.tensor import LazyTensor, is_on_devices, roots
from bridge.core.tree import KeyPath, dotted, flatten
from bridge.interop import within_jax
from bridge.interop.copies.inputs import Inputs, Leaves, original
from bridge.interop.jax_target import JaxTarget
from bridge.interop.outputs import NumpyTarget, Output, Result, Target, Values, filled_tree
from bridge.pipeline.source import Source
from bridge.planning.result import Planned
from bridge.pytrees import shardings, structure
from bridge.pytrees.shardings import Choice
from bridge.pytrees.source import JaxArray
from bridge.pytrees.startup import default_device, prepare_jax

if TYPE_CHECKING:
    from bridge.interop.inherited_shardings import TorchShardings


class IntoJax:
    """Chooses a sharding for each output, and puts the arrays in the containers of a live `like`."""

    framework = "JAX"
    dtypes: Collection[str] = dtypes.IN_JAX

    def __init__(self, like: Source | None, mesh: Mesh | None, copy: bool, ranks: Ranks) -> None:
        if mesh is not None and not isinstance(mesh, Mesh):
            raise InvalidType(
                f"to_jax's mesh is the destination's, a jax.sharding.Mesh, and not a {type(mesh).__name__}."
            )
        prepare_jax()
        self._mesh = mesh
        self._copy = copy
        self._ranks = ranks
        self._has_like = like is not None
        self._like = like.given if like and not like.checkpoint else None
        self._aliases = {} if self._like is None else structure.aliases(self._like)
        self._ties: list[tuple[KeyPath, KeyPath]] = []

    def choose(self, outputs: Sequence[Output], inputs: Inputs) -> dict[KeyPath, Target]:
        """Where each output goes. Collective."""
        from_torch = None
        if inputs.has_torch:
            from bridge.interop.inherited_shardings import TorchShardings  # it imports torch

            from_torch = TorchShardings(inputs, self._ranks)
        uneven: list[str] = []

        def target(output: Output) -> Target:
            if _stays_numpy(output):
                return NumpyTarget(output.tensor)
            choice = self._sharding(output, inputs, from_torch)
            if choice.is_uneven:
                uneven.append(output.name)
            tensor = output.tensor
            dtype = np.dtype(jax.dtypes.canonicalize_dtype(tensor.dtype))
            return JaxTarget(output.name, tensor.shape, dtype, tensor.role, choice.sharding)

        targets = self._ranks.run_checked(lambda: {output.path: target(output) for output in outputs})
        shardings.warn_uneven(uneven)
        converted = {output.path for output in outputs if not output.is_kept}
        self._ties = [pair for pair in self._aliases.items() if pair[0] in converted and pair[1] in targets]
        return targets

    def _sharding(self, output: Output, inputs: Inputs, from_torch: TorchShardings | None) -> Choice:
        """As `like` has it; or as the source is; or on `mesh`."""
        template = output.live_template
        sharding = shardings.of_template(output.name, template, self._mesh)
        if shardings.is_uncommitted(template) and self._mesh is None and not is_on_devices(output.tensor):
            return Choice(None)  # as free to move between devices as the template is
        if sharding is not None:
            return Choice(sharding)

        tensor = output.tensor
        own = original(unmoved(tensor))
        if isinstance(own, JaxArray) and self._mesh is None:
            return Choice(own.array.sharding if own.array.committed else None)
        if from_torch:
            self._check_can_be_global(output, from_torch)
            inherited = from_torch.inherited(tensor, self._mesh)
            if inherited:
                return inherited
        if self._mesh is not None:
            return shardings.by_rows(tensor.shape, self._mesh)
        device = None if within_jax.is_on_jax_devices(tensor, inputs) else default_device()
        return Choice(None if device is None else make_single_device_sharding(device))

    def _check_can_be_global(self, output: Output, from_torch: TorchShardings) -> None:
        has_destination = self._has_like or self._mesh is not None
        is_sharded = any(root.is_distributed for root in roots(output.tensor))
        if from_torch.lacks_jax_distributed and not has_destination and is_sharded:
            raise BridgeError(
                f"{output.name} is sharded over several processes, and a global jax.Array needs jax.distributed. Call "
                "jax.distributed.initialize in each; or gather first, or write a checkpoint with convert."
            )

    def fitted(self, output: Output, target: Target) -> LazyTensor:
        """With x64 off, JAX has only 32 bits, and the values must fit those exactly."""
        fault = (
            f"{output.name}: its {output.tensor.dtype} values do not fit {target.dtype}, which is all that JAX has "
            'with x64 off. Call jax.config.update("jax_enable_x64", True) first, or exclude it.'
        )
        return cast(output.tensor, target.dtype, fault)

    def shortcut(self, result: Result, inputs: Inputs) -> Callable[[Leaves], Any] | None:
        """XLA makes what comes from its own devices, unless torch's ranks are there to reshard it."""
        target = result.target
        if not isinstance(target, JaxTarget):
            return None
        if not self._copy and not result.tensor.inputs and within_jax.is_jax_array(result.tensor, inputs):
            return partial(within_jax.shared, result.tensor, target, inputs)
        if within_jax.is_on_jax_devices(result.tensor, inputs) and (self._ranks.size == 1 or target.sharding is None):
            return partial(within_jax.computed, result.tensor, target, inputs)
        return None

    def working(self) -> AbstractContextManager:
        """The dtypes were settled before, and JAX must not narrow them now."""
        return jax.enable_x64(True)

    def review(self, values: Values) -> list[str]:
        """Wait for the arrays, and refuse to give one NNX variable two values, of which it would keep only one."""
        jax.block_until_ready(list(values.values()))
        problems = Problems()
        for alias, owner in self._ties:
            if not _same_values(values[alias], values[owner]):
                problems.add(
                    dotted(alias),
                    f"like ties it to {dotted(owner)}, and the two would get different values. Untie them in the "
                    "model, or give both the same tensor.",
                )
        problems.raise_any("Nothing was converted.")
        return []

    def tree(self, planned: Planned, values: Values) -> Any:
        """The arrays in the structure of a live `like`, if there is one, and else in the plan's."""
        tree = filled_tree(planned, values, LazyTensor.load)
        return tree if self._like is None else structure.refill(self._like, flatten(tree))

    def release(self, paths: Collection[KeyPath]) -> None:
        """Keep only the containers of `like`."""
        if self._like is not None:
            self._like = structure.refill(self._like, dict.fromkeys(paths, jax.ShapeDtypeStruct((), np.bool_)))


def _stays_numpy(output: Output) -> bool:
    """Whether `like` asks for a NumPy array, or leaves us free to keep one that JAX would narrow to 32 bits."""
    template = output.live_template
    if template is None:
        return output.tensor.role == Role.NUMPY and output.tensor.dtype.itemsize > 4
    return isinstance(template, np.ndarray)


def _same_values(first: jax.Array | np.ndarray, second: jax.Array | np.ndarray) -> bool:
    if isinstance(first, np.ndarray):
        return first.tobytes() == second.tobytes()
    if first is second:
        return True
    if jax.dtypes.issubdtype(first.dtype, jax.dtypes.prng_key):
        return bool((first == second).all())
    return bool(jnp.array_equal(first, second, equal_nan=True))
