"""Applies the scales of a quantised Hugging Face folder."""

from bridge.core.errors import BridgeError
from bridge.formats.checkpoint import Checkpoint


def dequantized(checkpoint: Checkpoint) -> Checkpoint:
    """`checkpoint` with its quantised weights in float32, and without their scales."""
    raise BridgeError(f"{checkpoint.location} has no quantisation that statebridge knows.")
