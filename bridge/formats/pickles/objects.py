"""The allow-list: what the records of a pickle mean. Anything not listed here is refused by name."""

import pickle
import re
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from bridge.core import dtypes, limits
from bridge.core.elementwise import Computed, cast
from bridge.core.errors import BridgeError, Damaged
from bridge.core.roles import Role
from bridge.core.sharding import Placements, ShardDim
from bridge.core.tensor import LazyTensor, NumpyTensor
from bridge.core.tree import flatten
from bridge.core.values import HARMLESS, Faulty, Pickled, Refused, refusal_in
from bridge.formats.pickles import inert
from bridge.formats.pickles.inert import Record
from bridge.storage.byte_sources import ByteSource
from bridge.storage.strided import StridedTensor

FACTORIES = {f"builtins.{kind.__name__}": kind for kind in (list, dict, set, int, float)} | {"builtins.long": int}
_STORAGE_DTYPES = {f"torch.{storage}": name for name, storage in dtypes.STORAGES.items()}
_NUMPY_DTYPES = {np.dtype(name).str[1:]: np.dtype(name) for name in filter(dtypes.is_builtin, dtypes.IN_TORCH)}
_FLOAT8_MASTER = re.compile(r"(torchao|float8_experimental)\.[\w.]+\.WeightWith\w+Float8CastTensor")
_PLAIN_DICTS = ("lightning.fabric.utilities.data.AttributeDict", "pytorch_lightning.utilities.parsing.AttributeDict")


@dataclass(eq=False)
class Storage:
    """One of torch's storages. A legacy file tells where it lies only after the pickle, so `source` is set later."""

    dtype: np.dtype
    source: ByteSource | None = None

    @classmethod
    def of(cls, kind: type[Record]) -> "Storage":
        return cls(dtypes.by_name(_STORAGE_DTYPES.get(kind.name.replace(".cuda", ""), "uint8")))


@dataclass(frozen=True, repr=False)
class RankShards(Refused):
    """One rank's part of a DTensor or a ShardedTensor. It is refused until the other ranks' files complete it."""

    shape: tuple[int, ...]
    dtype: np.dtype
    tensors: list[LazyTensor]
    starts: list[tuple[int, ...]]  # a ShardedTensor's offsets, or a DTensor's coordinate in its mesh
    placements: Placements | None = None


def _numpy_dtype(record: Record) -> np.dtype | None:
    dtype = _NUMPY_DTYPES.get(record.args[0])
    return dtype if dtype is None else dtype.newbyteorder(">" if record.state[1] == ">" else "=")


class Interpreter:
    """Turns what `inert.load` gave into a tree of plain values, lazy tensors, recipes and refusals."""

    def __init__(self) -> None:
        self._done: dict[int, Any] = {}
        self._views: dict[tuple, LazyTensor] = {}
        self._depth = self._entries = 0

    def __call__(self, node: Any) -> Any:
        self._entries += 1
        if isinstance(node, str | int | float | bytes | bytearray | None):
            return node
        if id(node) in self._done:  # a few shared lists can stand for a vast tree
            self._entries += self._done[id(node)][2]
        else:
            if self._depth >= limits.DEPTH:
                raise BridgeError(f"A pickle is nested over {limits.DEPTH} deep, which is the limit.")
            self._done[id(node)] = node, Refused("contains itself"), 0  # holding the node keeps its id its own
            self._depth, before = self._depth + 1, self._entries
            self._done[id(node)] = node, self._interpret(node), self._entries - before
            self._depth -= 1
        if self._entries > 2 * limits.ENTRIES:  # keys count too
            raise BridgeError(f"A pickle has more than {limits.ENTRIES:,} entries, which is the limit.")
        return self._done[id(node)][1]

    def _interpret(self, node: Any) -> Any:
        if isinstance(node, dict):
            return self._mapping({}, list(node.items()))
        if isinstance(node, list | tuple):
            return type(node)(map(self, node))
        if isinstance(node, set | frozenset):
            return self._recipe(f"builtins.{type(node).__name__}", (list(node),))
        if isinstance(node, type) and issubclass(node, Record):
            return Pickled(node.name) if node.name in HARMLESS else _unknown(node.name)
        if not isinstance(node, Record):
            return Refused("is a bare storage, and not a tensor")
        if node.name in _MEANINGS:
            return self._meaning(node)
        if node.name == "pathlib.WindowsPath":
            return self._recipe("pathlib.PureWindowsPath", node.args)
        if node.name in HARMLESS:
            return self._recipe(node.name, node.args, node.state, tuple(node.items), node.called)
        return _unknown(node.name)

    def _meaning(self, record: Record) -> Any:
        depth = self._depth
        try:
            return _MEANINGS[record.name](self, record)
        except Damaged as error:
            return Faulty.of(error)
        except (AttributeError, IndexError, KeyError, TypeError, ValueError) as error:
            cause = f"{type(error).__name__}: {str(error)[:100]}"
            return Refused(f"is built by {record.name} in a way that statebridge does not know ({cause})")
        finally:
            self._depth = depth

    def _recipe(self, name: str, args: tuple, state: Any = None, items: tuple = (), called: bool = True) -> Any:
        parts = self((args, state, items))
        return refusal_in(parts) or Pickled(name, *parts, called=called)  # type: ignore[misc]

    def _mapping(self, mapping: dict, pairs: list) -> Any:
        for key, value in pairs:
            key = self(key)
            if refused := refusal_in(key):
                return Refused(f"has a key that {refused}")
            mapping[key] = self(value)
        return mapping

    def _ordered_dict(self, record: Record) -> Any:
        mapping = self._mapping(OrderedDict(), [*(record.args[0] if record.args else ()), *record.pairs])
        versions = self(record.fields.get("_metadata"))
        if versions and isinstance(mapping, OrderedDict) and not refusal_in(versions):
            vars(mapping)["_metadata"] = versions
        return mapping

    def _default_dict(self, record: Record) -> Any:
        factory = FACTORIES.get(record.args[0].name) if record.args and record.args[0] else None
        return self._mapping(defaultdict(factory), record.pairs)

    def _tensor(self, record: Record) -> Any:
        storage, offset, shape, strides, *rest = record.args
        dtype = storage.dtype
        if record.name.endswith("v3"):
            kind = rest.pop(2)
            if (dtype := dtypes.from_torch(kind.name)) is None:
                return Refused(f"has the dtype {kind.name}, which JAX lacks")
        flags = rest[2] if len(rest) > 2 and rest[2] else {}
        view = (storage, offset, tuple(shape), tuple(strides), dtype, *sorted(flags))
        if view not in self._views:  # equal views of one storage are one tensor: a tie
            tensor: LazyTensor = StridedTensor(storage.source, shape, dtype, strides, offset)
            for flag, apply in (("conj", np.conjugate), ("neg", np.negative)):
                tensor = Computed([tensor], dtype, apply) if flags.get(flag) else tensor
            self._views[view] = tensor
        return self._views[view]

    def _parameter(self, record: Record) -> Any:
        tensor = self(record.args[0])
        return tensor.in_role(Role.PARAMETER) if isinstance(tensor, LazyTensor) and record.args[1] else tensor

    def _subclass(self, record: Record) -> Any:
        rebuild, kind, args, state = record.args
        if kind.name == "torch.Tensor":
            return self(rebuild(*args))
        if kind.name.endswith((".DTensor", ".ShardedTensor")):
            return self._shards(kind, args, state)
        parts = state if isinstance(state, tuple) else [state]
        attributes = {name: value for part in parts for name, value in (part or {}).items()}
        if rebuild.name == "torch._utils._rebuild_wrapper_subclass":
            return self._wrapped(kind, args, attributes)
        if any(isinstance(leaf, LazyTensor | Refused) for leaf in flatten(self(attributes)).values()):
            return _not_plain(kind)
        return self(rebuild(*args))

    def _wrapped(self, kind: type[Record], args: tuple, attributes: dict[str, Any]) -> Any:
        """The tensor inside a wrapper subclass, if nothing else in the wrapper can bear on its values."""
        if _FLOAT8_MASTER.fullmatch(kind.name):  # the rest says how to cast it for the next matrix product
            attributes = {"_tensor": attributes["_tensor"]}
        held = [self(value) for value in attributes.values() if value is not None]
        if len(held) != 1 or not isinstance(held[0], LazyTensor):
            return _not_plain(kind)
        if (held[0].dtype, held[0].shape) != (dtypes.from_torch(args[1].name), tuple(self._size(args[2]))):
            return _not_plain(kind)
        return held[0]

    def _device_tensor(self, record: Record) -> Any:
        """A tensor from XLA or another device with no storage, saved as a CPU copy in a dtype that may be wider."""
        data, dtype = self(record.args[0]), dtypes.from_torch(record.args[1].name)
        if not isinstance(data, LazyTensor):
            return data
        if dtype is None:
            return Refused(f"has the dtype {record.args[1].name}, which JAX lacks")
        return cast(data, dtype).in_role(Role.TENSOR)

    def _shards(self, kind: type[Record], args: tuple, state: Any) -> Any:
        dtype, shape = dtypes.from_torch(args[1].name), tuple(self._size(args[2]))
        if dtype is None:
            return Refused(f"has the dtype {args[1].name}, which JAX lacks")
        reason = "is only one rank's shard. Give the folder that holds every rank's file"
        if kind.name.endswith(".ShardedTensor"):
            shards = [shard.fields for shard in state[0]]
            tensors = [self(shard["tensor"]) for shard in shards]
            starts = [tuple(shard["metadata"].fields["shard_offsets"]) for shard in shards]
            return refusal_in(tensors) or RankShards(reason, shape, dtype, tensors, starts)
        spec, local = state[1]["_spec"].fields, self(state[1]["_local_tensor"])
        cuts = []
        for placement in spec["placements"]:
            name = placement.name.rpartition(".")[2]
            if name not in ("Shard", "_StridedShard", "Replicate"):
                return Refused(f"is a DTensor with a {name} placement. Redistribute it before saving")
            fields = placement.fields
            cuts.append(
                ShardDim(fields["dim"] % len(shape), fields.get("split_factor", 1)) if "Shard" in name else None
            )
        coordinate = spec["mesh"].fields["_coordinate_on_dim"]
        if coordinate is None:
            return RankShards(reason, shape, dtype, [], [], tuple(cuts))
        return refusal_in(local) or RankShards(reason, shape, dtype, [local], [tuple(coordinate)], tuple(cuts))

    @staticmethod
    def _size(size: Any) -> Any:
        return size.args[0] if isinstance(size, Record) else size

    def _numpy(self, kind: Record, data: Any, shape: tuple, order: str = "C") -> Any:
        if (dtype := _numpy_dtype(kind)) is None:
            return Refused(f"is a NumPy value of dtype {kind.args[0]}, which is not a number")
        array = np.frombuffer(self(data), dtype).reshape(shape, order="F" if order == "F" else "C")
        return NumpyTensor(array.astype(dtype.newbyteorder("="), copy=False)).in_role(Role.NUMPY)

    def _numpy_array(self, record: Record) -> Any:
        if record.args[0].name != "numpy.ndarray":
            return _unknown(record.args[0].name)
        _, shape, kind, fortran, data = record.state
        return self._numpy(kind, data, shape, "F" if fortran else "C")

    def _numpy_scalar(self, record: Record) -> Any:
        array = self._numpy(*record.args, ())  # type: ignore[call-arg]
        return array.array[()] if isinstance(array, NumpyTensor) else array

    def _bytes(self, record: Record) -> Any:
        data = self(record.args[0]) if record.args else b""
        data = data.encode("latin-1") if isinstance(data, str) else b"" + data
        return bytearray(data) if record.name == "builtins.bytearray" else data


def _not_plain(kind: type[Record]) -> Refused:
    return Refused(f"is a {kind.name}, whose values only that class can work out. Save it as a plain tensor")


def _unknown(name: str) -> Refused:
    return Refused(_REASONS.get(name, f"holds an object of the class {name}, which is not on the allow-list"))


_REASONS = {
    "torch._utils._rebuild_sparse_tensor": "is a sparse tensor",
    "torch._utils._rebuild_nested_tensor": "is a nested tensor",
    "torch._utils._rebuild_qtensor": "is a quantized tensor",
    "torch._utils._rebuild_meta_tensor_no_storage": "is a meta tensor, which has no values",
}
_MEANINGS: dict[str, Callable[[Interpreter, Record], Any]] = {
    "collections.OrderedDict": Interpreter._ordered_dict,
    "collections.defaultdict": Interpreter._default_dict,
    "collections.Counter": lambda self, record: self._mapping(Counter(), list(record.args[0].items())),
    **dict.fromkeys(_PLAIN_DICTS, lambda self, record: self._mapping({}, record.pairs)),
    **dict.fromkeys(("_codecs.encode", "builtins.bytes", "builtins.bytearray"), Interpreter._bytes),
    **{f"torch._utils._rebuild_tensor{version}": Interpreter._tensor for version in ("", "_v2", "_v3")},
    **{f"torch._utils._rebuild_parameter{variant}": Interpreter._parameter for variant in ("", "_with_state")},
    **{f"torch._tensor._rebuild_from_type{version}": Interpreter._subclass for version in ("", "_v2")},
    "torch._utils._rebuild_device_tensor_from_cpu_tensor": Interpreter._device_tensor,
    "torch._utils._rebuild_device_tensor_from_numpy": Interpreter._device_tensor,
    "torch._utils._rebuild_xla_tensor": Interpreter._device_tensor,
    "numpy._core.multiarray._reconstruct": Interpreter._numpy_array,
    "numpy._core.multiarray.scalar": Interpreter._numpy_scalar,
    "numpy._core.numeric._frombuffer": lambda self, record: self._numpy(
        record.args[1], record.args[0], record.args[2], record.args[3]
    ),
}


def recipe(value: Any) -> Any:
    """What an object in memory would be once saved and read back: a recipe, or a refusal."""
    if isinstance(value, str | int | float | bytes | None | Pickled | Refused) and type(value).__module__ in (
        "builtins",
        Pickled.__module__,
    ):
        return value
    try:
        return Interpreter()(inert.load(pickle.dumps(value, 2)))
    except Exception:
        return _unknown(f"{type(value).__module__}.{type(value).__qualname__}")
