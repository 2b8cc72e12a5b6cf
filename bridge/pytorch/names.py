"""A model's own names, without those that DDP, FSDP1, compile and activation checkpointing put in."""

from typing import Any

from torch import nn
from torch.nn.parameter import is_lazy

from bridge.pytorch import internals


def wrapped_child(module: Any) -> str | None:
    """Told by the type, so that a real child called `module` keeps its name."""
    torchs = (base.__name__ for base in type(module).__mro__ if base.__module__.startswith("torch."))
    return next((internals.WRAPPED[name] for name in torchs if name in internals.WRAPPED), None)


def is_shown_wrapper(module: nn.Module) -> bool:
    """Whether it is a wrapper whose child's name is in the keys of a state dict."""
    return wrapped_child(module) not in (None, *internals.HIDDEN)


def clean(model: nn.Module, key: str) -> str:
    """`key` may be from `named_parameters`, which shows every wrapper, or from `state_dict`, which hides some."""
    module: Any = model
    kept = []
    for step in key.split("."):
        while (inner := wrapped_child(module)) and inner != step:
            module = internals.child(module, inner)
        kept += [] if inner else [step]
        module = internals.child(module, step)
    return ".".join(kept)


def modules(model: nn.Module) -> dict[str, nn.Module]:
    """Every module but the wrappers, by its clean name."""
    found = model.named_modules(remove_duplicate=False)
    return {clean(model, name): module for name, module in found if not wrapped_child(module)}


def parameters(model: nn.Module) -> dict[nn.Parameter, str]:
    """The first clean name of each parameter, as torch names a tied one."""
    return {parameter: clean(model, name) for name, parameter in model.named_parameters()} | dict(
        _resting_parameters(model)
    )


def tensors(model: nn.Module) -> tuple[dict[str, tuple[int, ...]], dict[str, object]]:
    """The whole shape of each entry of the state dict, and a value that is equal for tied ones. Needs no collective."""
    shapes: dict[str, tuple[int, ...]] = {}
    identities: dict[str, object] = {}
    flattened = internals.fsdp1_parameters(model)
    for prefix, module in modules(model).items():
        own = {name: (tuple(t.shape), id(t)) for name, t in internals.saved_tensors(module).items() if not is_lazy(t)}
        for name, (shape, identity) in (own | flattened.get(module, {})).items():
            shapes[key := f"{prefix}.{name}".lstrip(".")], identities[key] = shape, identity
    return shapes, identities


def _resting_parameters(model: nn.Module) -> Any:
    """After a forward pass, FSDP2's modules show whole stand-ins, while the optimizer still has the sharded ones."""
    names = {module: name for name, module in reversed(modules(model).items())}
    return (
        (parameter, f"{names[module]}.{name}".lstrip("."))
        for parameter, module, name in internals.fsdp2_parameters(model)
    )
