"""Runs an NNX or a Linen model, and records its modules' calls."""

import functools
import inspect
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from flax import linen, nnx
from flax.core import axes_scan

from bridge.core.errors import InvalidType, InvalidValue
from bridge.core.tree import flatten
from bridge.interop.comparing.calls import Call, as_numpy
from bridge.pytrees.structure import plain

Path = tuple[str, ...]  # of a module, from the model's root
Caller = Callable[..., Any]  # takes the model, and then its arguments


def runnable(model: Any) -> Any:
    """The model as something to call. A Linen module may come with its variables, as a pair."""
    if isinstance(model, tuple) and len(model) == 2 and isinstance(model[0], linen.Module):
        return model[0].bind(model[1])
    if isinstance(model, Mapping) or (isinstance(model, linen.Module) and model.scope is None):
        raise InvalidType("compare needs a Linen module together with its variables. Pass module.bind(variables).")
    if not callable(model) and not isinstance(model, nnx.Module):
        raise InvalidType(f"compare runs an NNX module or a bound Linen module, not a {type(model).__name__}.")
    if any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in jax.tree.leaves(model)):
        raise InvalidValue("compare runs the Flax model, and this one is abstract. Pass what to_jax has returned.")
    return model


class FlaxRun:
    """One run of a model, without jit. An NNX model is copied, and the copy put in evaluation mode.

    Attributes:
        inputs: The arrays that it was given.
        results: Those that it returned, by their paths.
        calls: Those of each module. A scanned layer has one for each turn.
        state: The model's arrays: an NNX module, or Linen's variables. None, if it is neither.
        is_linen: Whether `state` has Linen's collections at its top.
    """

    def __init__(self, model: Any, caller: Caller, inputs: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        self.calls: dict[Path, list[Call]] = {}
        self.is_linen = not isinstance(model, nnx.Module)
        self.state: Any = None if self.is_linen else model
        self._running: set[Path] = set()
        self._linen_root: Path = ()
        if not self.is_linen:
            model = self._recording_copy(model)
        with jax.disable_jit(), linen.intercept_methods(self._intercept):
            result = caller(model, *inputs, **kwargs)
        jax.effects_barrier()
        self.inputs = list(map(as_numpy, _arrays_in((inputs, kwargs))))
        self.results = {path: as_numpy(leaf) for path, leaf in flatten(plain(result)).items() if _is_data(leaf)}

    def _record(self, path: Path, method: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
        """Call a module's method. What it calls of the same module is a part of this call."""
        if path in self._running:
            return method(*args, **kwargs)
        self._running.add(path)
        try:
            result = method(*args, **kwargs)
        finally:
            self._running.discard(path)

        def keep(inputs: list[Any], outputs: list[Any]) -> None:
            self.calls.setdefault(path, []).append(Call(list(map(as_numpy, inputs)), list(map(as_numpy, outputs))))

        inputs = _arrays_in((args, kwargs))
        outputs = _arrays_in(result)
        if any(isinstance(array, jax.core.Tracer) for array in inputs + outputs):  # as under remat or vmap
            jax.debug.callback(keep, inputs, outputs)
        elif outputs:
            keep(inputs, outputs)
        return result

    def _intercept(self, method: Callable[..., Any], args: tuple, kwargs: dict[str, Any], context: Any) -> Any:
        module = context.module
        if not self.is_linen or module.scope is None or context.method_name == "setup" or _is_dry_run_of_scan():
            return method(*args, **kwargs)
        if self.state is None:
            self.state = jax.tree.map(_concrete_or_abstract, module.variables)
            self._linen_root = module.path
        return self._record(module.path[len(self._linen_root) :], method, args, kwargs)

    def _recording_copy(self, model: nnx.Module) -> nnx.Module:
        """Each module gets a class of its own, since that is what lasts when a transform splits and merges it."""
        copy = nnx.clone(model)
        copy.eval()
        for keys, node in nnx.iter_graph(copy):
            if isinstance(node, nnx.Module) and not isinstance(node, nnx.List):
                path = tuple(map(str, keys))
                methods = {name: self._recording(path, method) for name, method in _own_methods(type(node)).items()}
                object.__setattr__(node, "__class__", type(type(node).__name__, (type(node),), methods))
        return copy

    def _recording(self, path: Path, method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def recorded(module: nnx.Module, /, *args: Any, **kwargs: Any) -> Any:
            return self._record(path, functools.partial(method, module), args, kwargs)

        return recorded


def _is_dry_run_of_scan() -> bool:
    """Whether `linen.scan` is tracing its body to find what is constant. It would take a callback for a dependency."""
    frames = (frame for frame, _ in traceback.walk_stack(None) if frame.f_globals is vars(axes_scan))
    return any(frame.f_locals.get("init_mode") for frame in frames)


def _own_methods(kind: type) -> dict[str, Callable[..., Any]]:
    """`__call__`, and such others as an embedding's `attend` or `encode`."""
    inherited = {*dir(nnx.Dict), *dir(nnx.Module)} - {"__call__"}
    names = [name for name in dir(kind) if name == "__call__" or not name.startswith("_")]
    found = {name: inspect.getattr_static(kind, name) for name in names if name not in inherited}
    return {name: method for name, method in found.items() if inspect.isfunction(method)}


def _arrays_in(tree: Any) -> list[jax.Array]:
    """In the order that they were given, which JAX's own flattening would sort."""
    return list(filter(_is_data, flatten(plain(tree)).values()))


def _is_data(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray) and not jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _concrete_or_abstract(array: Any) -> Any:
    return jax.ShapeDtypeStruct(array.shape, array.dtype) if isinstance(array, jax.core.Tracer) else array
