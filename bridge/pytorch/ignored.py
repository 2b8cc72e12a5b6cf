"""`ignored_modules` and `ignored_states`, validated as FSDP does."""

from collections.abc import Iterable
from typing import Any

from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel

from bridge.core.errors import InvalidType, InvalidValue
from bridge.pytorch import names


def ignored_names(
    model: nn.Module, ignored_modules: Iterable[Any] | None, ignored_states: Iterable[Any] | None
) -> set[str]:
    """The clean names of the parameters and buffers that they cover. Either may be a generator."""
    if ignored_modules is not None and ignored_states is not None:
        raise InvalidValue("Pass either ignored_modules or ignored_states, not both.")
    argument, given = (
        ("ignored_modules", ignored_modules) if ignored_states is None else ("ignored_states", ignored_states)
    )
    try:
        items = [] if given is None else list(given)
    except TypeError:
        raise InvalidType(f"{argument} must be an iterable, not {type(given).__name__}.") from None
    allowed = [nn.Module] if ignored_states is None else [nn.Module, nn.Parameter]
    if not any(all(isinstance(item, kind) for item in items) for kind in allowed):
        found = sorted({type(item).__name__ for item in items})
        raise InvalidValue(
            f"{argument} must hold {' or '.join(f'only {kind.__name__}s' for kind in allowed)}, not {found}."
        )
    if any(isinstance(item, FullyShardedDataParallel) for item in items):
        raise InvalidValue(f"{argument} must not hold an FSDP module. List the modules inside it that it ignores.")

    covered = {id(item) for item in items}
    pending = [item for item in items if isinstance(item, nn.Module)]
    while pending:
        module = pending.pop()
        covered.update(map(id, (*module.parameters(recurse=False), *module.buffers(recurse=False))))
        pending += [child for child in module.children() if not isinstance(child, FullyShardedDataParallel)]
    tensors = (*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False))
    return {names.clean(model, name) for name, tensor in tensors if id(tensor) in covered}
