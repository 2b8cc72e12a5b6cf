"""Orbax checkpoints: a JSON tree in `_METADATA`, and a Zarr array for each leaf, in files or in an OCDBT database.

These modules speak the stored format, which Orbax keeps stable, and do not import Orbax. So a conversion starts in a
fraction of a second, needs no JAX back end or event loop, and lets any number of ranks write one checkpoint.
"""

TREE = "_METADATA"
STEP = "_CHECKPOINT_METADATA"
COMMITTED = "commit_success.txt"
SHARDINGS = "_sharding"
ARRAYS = "array_metadatas"
SEQUENCE_KEY, DICT_KEY = 1, 2
EMPTY: dict[str, object] = {"None": None, "Dict": {}, "List": [], "Tuple": ()}
