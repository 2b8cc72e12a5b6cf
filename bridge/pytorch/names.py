"""A model's clean names: its own, without those that DDP, FSDP1, compile and activation checkpointing put in."""

from collections.abc import Hashable

from torch import nn
from torch.nn.parameter import is_lazy

from bridge.core.box import Shape
from bridge.pytorch import internals
from bridge.pytorch.internals import ParameterInfo


def wrapped_child(module: nn.Module | None) -> str | None:
    """The name of the child that a wrapper wraps, or None if the module is no wrapper.

    It is told by the type, so that a real child called `module` keeps its name.
    """
    for base in type(module).__mro__:
        if base.__name__ in internals.WRAPPED and base.__module__.startswith("torch."):
            return internals.WRAPPED[base.__name__]
    return None


def is_shown_wrapper(module: nn.Module) -> bool:
    """Whether it is a wrapper whose child's name is in the keys of a state dict."""
    return wrapped_child(module) not in (None, *internals.HIDDEN)


def joined(module_name: str, name: str) -> str:
    """The key of a module's entry. The root module's name is empty."""
    return f"{module_name}.{name}".lstrip(".")


def ancestors(name: str) -> list[str]:
    """The names of the modules around an entry or a module, from the root down."""
    steps = name.split(".") if name else []
    return [".".join(steps[:length]) for length in range(len(steps))]


def clean(model: nn.Module, key: str) -> str:
    """A key without its wrappers. It may be from `named_parameters`, which shows them all, or from `state_dict`."""
    module: nn.Module | None = model
    kept = []
    for step in key.split("."):
        inner = wrapped_child(module)
        while inner and inner != step:  # a wrapper that the key does not show
            module = internals.child(module, inner)
            inner = wrapped_child(module)
        if not inner:
            kept.append(step)
        module = internals.child(module, step)
    return ".".join(kept)


def modules(model: nn.Module) -> dict[str, nn.Module]:
    """Every module but the wrappers, by its clean name."""
    named = model.named_modules(remove_duplicate=False)
    return {clean(model, name): module for name, module in named if not wrapped_child(module)}


def module_names(model: nn.Module) -> dict[nn.Module, str]:
    """The first clean name of every module but the wrappers."""
    return {module: name for name, module in reversed(modules(model).items())}


def parameters(model: nn.Module) -> dict[nn.Parameter, str]:
    """The first clean name of each parameter, as torch names a tied one."""
    names = {parameter: clean(model, name) for name, parameter in model.named_parameters()}
    # After a forward pass, FSDP2's modules show whole stand-ins, while the optimizer still has the sharded ones.
    owners = module_names(model)
    for parameter, module, name in internals.fsdp2_parameters(model):
        names[parameter] = joined(owners[module], name)
    return names


def tensors(model: nn.Module) -> tuple[dict[str, Shape], dict[str, Hashable]]:
    """The whole shape of each entry of the state dict, and a value that is equal for tied ones. Not collective."""
    shapes = {}
    identities = {}
    flattened = internals.fsdp1_parameters(model)
    for module_name, module in modules(model).items():
        own = {}
        for name, tensor in internals.saved_tensors(module).items():
            if not is_lazy(tensor):
                own[name] = ParameterInfo(tuple(tensor.shape), id(tensor))
        own |= flattened.get(module, {})
        for name, info in own.items():
            key = joined(module_name, name)
            shapes[key] = info.shape
            identities[key] = info.identity
    return shapes, identities
