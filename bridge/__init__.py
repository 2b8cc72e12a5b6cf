"""Move PyTorch FSDP/DTensor model and optimizer state to and from sharded JAX pytrees."""

import importlib as _importlib
import typing as _typing

if _typing.TYPE_CHECKING:
    from bridge.api import convert, inspect, plan, to_jax, to_torch, verify
    from bridge.core.errors import BridgeError
    from bridge.core.tree import map_state
    from bridge.interop.inference import infer_rules
    from bridge.interop.optimizers import to_optax
    from bridge.interop.plugins import OrbaxReader, OrbaxWriter
    from bridge.mapping.presets import preset
    from bridge.mapping.rules import Fuse, Keep, Rule, Rules, Sections, Skip, Tie
    from bridge.pytorch.gathering import gather
    from bridge.pytorch.getting import get_state
    from bridge.pytorch.setting import set_state
    from bridge.reports.results import Plan, Report, Summary

__all__ = [
    "BridgeError",
    "Fuse",
    "Keep",
    "OrbaxReader",
    "OrbaxWriter",
    "Plan",
    "Report",
    "Rule",
    "Rules",
    "Sections",
    "Skip",
    "Summary",
    "Tie",
    "convert",
    "gather",
    "get_state",
    "infer_rules",
    "inspect",
    "map_state",
    "plan",
    "preset",
    "set_state",
    "to_jax",
    "to_optax",
    "to_torch",
    "verify",
]

# Names are imported on first use, since torch and JAX take seconds.
_MODULES = {
    "api": "convert inspect plan to_jax to_torch verify",
    "core.errors": "BridgeError",
    "core.tree": "map_state",
    "interop.inference": "infer_rules",
    "interop.optimizers": "to_optax",
    "interop.plugins": "OrbaxReader OrbaxWriter",
    "mapping.presets": "preset",
    "mapping.rules": "Fuse Keep Rule Rules Sections Skip Tie",
    "pytorch.gathering": "gather",
    "pytorch.getting": "get_state",
    "pytorch.setting": "set_state",
    "reports.results": "Plan Report Summary",
}


def __getattr__(name: str) -> object:
    for module, names in _MODULES.items():
        if name in names.split():
            return getattr(_importlib.import_module(f"bridge.{module}"), name)
    raise AttributeError(f"module 'bridge' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
