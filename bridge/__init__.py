"""Move PyTorch FSDP/DTensor model and optimizer state to and from sharded JAX pytrees."""

import importlib as _importlib
import typing as _typing

if _typing.TYPE_CHECKING:
    from bridge.api import convert, inspect, plan, to_jax, to_torch, verify
    from bridge.core.errors import BridgeError
    from bridge.core.tree import map_state
    from bridge.interop.infer_rules import infer_rules
    from bridge.interop.orbax_reader import OrbaxReader
    from bridge.interop.orbax_writer import OrbaxWriter
    from bridge.interop.to_optax import to_optax
    from bridge.pytorch.gather import gather
    from bridge.pytorch.get_state import get_state
    from bridge.pytorch.set_state import set_state
    from bridge.reports.results import Plan, Report, Summary
    from bridge.rules.presets import preset
    from bridge.rules.statements import Fuse, Keep, Rule, Rules, Sections, Skip, Tie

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
    "interop.infer_rules": "infer_rules",
    "interop.to_optax": "to_optax",
    "interop.orbax_reader": "OrbaxReader",
    "interop.orbax_writer": "OrbaxWriter",
    "rules.presets": "preset",
    "rules.statements": "Fuse Keep Rule Rules Sections Skip Tie",
    "pytorch.gather": "gather",
    "pytorch.get_state": "get_state",
    "pytorch.set_state": "set_state",
    "reports.results": "Plan Report Summary",
}


def __getattr__(name: str) -> object:
    for module, names in _MODULES.items():
        if name in names.split():
            return getattr(_importlib.import_module(f"bridge.{module}"), name)
    raise AttributeError(f"module 'bridge' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
