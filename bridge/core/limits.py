"""Bounds on what a file may ask of us, well above real use. docs/formats.md lists them."""

from bridge.core.errors import BridgeError

METADATA_BYTES = 1 << 30
DEPTH = 100  # of containers in containers
ENTRIES = 2_000_000  # in one tree
AXES = 32  # of one tensor
# Tensors that have no place in a destination are kept in bridge.json up to this total.
INLINE_BYTES = 16 << 20


def check_metadata_size(size: int, file: object) -> None:
    """Refuse a file that claims more metadata than any real one has, before memory is set aside for it."""
    if size > METADATA_BYTES:
        raise BridgeError(f"{file} claims {size:,} bytes of metadata, above the limit of 1 GiB. It is likely damaged.")
