"""A `model_states.pt`: the module in its training dtype, the parameters' names, the counters and the client's state."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from bridge.core.box import Shape
from bridge.core.scalars import number
from bridge.core.tensor import LazyTensor
from bridge.core.values import Pickled, Refused
from bridge.storage.store import Location
from bridge.trainers.deepspeed.folders import not_read

SCHEDULER = "scheduler"
CLIENT_STATE = "client_state"
# The entries that a whole tree has under their own keys, unless they are None.
_PROGRESS = ("global_steps", "global_samples", "skipped_steps", "data_sampler", "random_ltd")
REST = (SCHEDULER, *_PROGRESS, CLIENT_STATE)
# The entries that are the weights, or that describe the files and the job that saved them.
_OWN = (
    *("module", "optimizer", "param_shapes", "buffer_names", "shared_params"),
    *("frozen_param_shapes", "frozen_param_fragments", "sparse_tensor_module_names", "csr_tensor_module_names"),
    *("dp_world_size", "mp_world_size", "checkpoint_parallel_dimensions"),
    *("ds_config", "ds_version", "universal_checkpoint_info"),
)
_NOT_SAVED = Refused(
    "has no values: ZeRO 3 saves a parameter only if the optimizer has it or if it is frozen. Save it frozen"
)


@dataclass(frozen=True)
class ModelStates:
    """The `entries` of the file at `location`."""

    location: Location
    entries: Mapping[str, Any]

    @property
    def module(self) -> Mapping[str, Any]:
        """The state dict. At stage 3, each parameter is an empty placeholder."""
        return self.entries["module"]

    @cached_property
    def flat_groups(self) -> list[dict[str, Shape]]:
        """The shapes of the parameters in each of the optimizer's flat tensors, in their order there."""
        return [shapes_in(group) for group in self.entries["param_shapes"]]

    @cached_property
    def trained(self) -> dict[str, Shape]:
        """The shapes of the parameters in all the flat tensors."""
        return {name: shape for group in self.flat_groups for name, shape in group.items()}

    @cached_property
    def buffers(self) -> frozenset[str]:
        """The names in `module` that are not parameters."""
        return frozenset(self.entries.get("buffer_names") or ())

    @cached_property
    def frozen(self) -> dict[str, Shape]:
        """The shapes of the parameters that are not trained. Stage 1 does not list them."""
        return shapes_in(self.entries.get("frozen_param_shapes") or {})

    @cached_property
    def owners(self) -> dict[str, str]:
        """For each further name of a tied parameter or buffer, the name that its values are saved under."""
        recorded = dict(self.entries.get("shared_params") or {})
        # DeepSpeed finds ties by address, which all parameters with no elements share.
        owners = {name: owner for name, owner in recorded.items() if not self._is_truly_empty(name)}
        # It misses a layer that has two names in one parent, and releases before 0.9 record no ties at all. But
        # a parameter has one storage under all its names, even where that is only a placeholder's.
        saved = self.trained.keys() | self.frozen.keys()
        for names in self._names_by_storage():
            candidates = saved.intersection(names) or self.buffers.intersection(names[:1])
            if len(candidates) == 1:
                (owner,) = candidates
                owners |= {name: owner for name in names if name != owner}
        return owners

    @property
    def tied_buffers(self) -> dict[str, str]:
        """The part of `owners` that is of buffers. Our own outputs do not have those further names in `module`."""
        return {name: owner for name, owner in self.owners.items() if owner in self.buffers and owner in self.module}

    @property
    def steps_taken(self) -> int | None:
        """How often the engine has stepped its optimizer."""
        steps = number(self.entries.get("global_steps"))
        return None if steps is None else steps - self.entries.get("skipped_steps", 0)

    @property
    def is_shuffled(self) -> bool:
        """Whether stage 1 or 2 has reordered the parameters. DeepSpeed's own map of their places may then be wrong."""
        return bool(self.setting("zero_optimization", "round_robin_gradients"))

    def setting(self, *keys: str) -> Any:
        """A value in the job's config, or None if that does not have it."""
        value = self.entries.get("ds_config")
        for key in keys:
            value = value.get(key) if isinstance(value, Mapping) else None
        return value

    def check_is_read(self) -> None:
        """Refuse a layout that this file tells of, and that is not read."""
        degrees = self.entries.get("checkpoint_parallel_dimensions") or {}
        if max(self.entries.get("mp_world_size", 1), *degrees.values(), 1) > 1:
            raise not_read(self.location.parent, "tensor or pipeline parallelism")
        if self.module is None:
            raise not_read(self.location.parent, "pipeline parallelism")
        if isinstance(self.entries.get("num_experts"), list) or self.entries.get("ds_autoep_layers"):
            raise not_read(self.location.parent, "a mixture of experts")
        if (self.setting("zero_optimization", "mics_shard_size") or 0) > 0:
            raise not_read(self.location.parent, "MiCS (mics_shard_size)")
        if self.setting("zero_optimization", "zero_quantized_nontrainable_weights"):
            raise not_read(self.location.parent, "zero_quantized_nontrainable_weights")

    def model(self, weights: Mapping[str, LazyTensor], has_placeholders: bool) -> dict[str, Any]:
        """The state dict with `weights` in place of its own entries, and under all their names."""
        model: dict[str, Any] = {}
        for name, leaf in {**self.module, **weights}.items():
            owner = self.owners.get(name, name)
            if name in weights or owner in weights:
                model[name] = weights.get(name, weights.get(owner))
            elif not (has_placeholders and self.is_placeholder(name)):
                model[name] = leaf
            elif owner in self.module:  # or else it went with its owner, by exclude_frozen_parameters
                model[name] = _NOT_SAVED
        return model | {name: model[owner] for name, owner in self.tied_buffers.items()}

    def is_placeholder(self, name: str) -> bool:
        """Whether an entry of `module` looks as a parameter does at stage 3."""
        leaf = self.module[name]
        return isinstance(leaf, LazyTensor) and leaf.shape == (0,) and name not in self.buffers

    def rest(self) -> dict[str, Any]:
        """The entries of a whole tree that come from this file, besides the model and the optimizer."""
        known = {*_OWN, *_PROGRESS, "lr_scheduler"}
        rest = {
            SCHEDULER: self.entries.get("lr_scheduler"),
            **{key: self.entries.get(key) for key in _PROGRESS},
            CLIENT_STATE: {key: value for key, value in self.entries.items() if key not in known} or None,
        }
        return {key: value for key, value in rest.items() if value is not None}

    def entries_for(self, tree: Mapping[str, Any]) -> dict[str, Any]:
        """The inverse of `rest`: this file's own entries, with all the others taken from a whole `tree`."""
        return {
            **{key: value for key, value in self.entries.items() if key in _OWN},
            "lr_scheduler": tree.get(SCHEDULER),
            **{key: tree.get(key) for key in _PROGRESS if key in self.entries or key in tree},
            **tree.get(CLIENT_STATE, {}),
        }

    def _names_by_storage(self) -> Iterable[list[str]]:
        names: dict[LazyTensor, list[str]] = {}
        for name, leaf in self.module.items():
            if isinstance(leaf, LazyTensor) and not self._is_truly_empty(name):
                names.setdefault(leaf, []).append(name)
        return names.values()

    def _is_truly_empty(self, name: str) -> bool:
        leaf = self.module.get(name)
        return isinstance(leaf, LazyTensor) and not leaf.nbytes and leaf.shape != (0,)


def shapes_in(sizes: Mapping[str, Any]) -> dict[str, Shape]:
    """A mapping to `torch.Size`, as one to tuples."""
    return {name: _shape(size) for name, size in sizes.items()}


def _shape(size: Any) -> Shape:
    if isinstance(size, Pickled) and size.args:
        size = size.args[0]
    return tuple(size)
