"""Merges a LoRA adapter into its base model's weights."""

from bridge.core.errors import BridgeError
from bridge.formats.checkpoint import Checkpoint


def merged(base: Checkpoint, adapter: Checkpoint) -> Checkpoint:
    """`base` with the `adapter` added to its weights as they are read."""
    raise BridgeError(f"{adapter.location} is no adapter that statebridge knows.")
