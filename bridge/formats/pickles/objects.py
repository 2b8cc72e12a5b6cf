"""The allow-list: what the records of a pickle mean. Anything not listed here is refused by name."""

import pickle
import re
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import numpy as np

from bridge.core import dtypes, limits
from bridge.core.elementwise import Computed, cast
from bridge.core.errors import BridgeError, Damaged
from bridge.core.roles import Role
from bridge.core.sharding import Placements, ShardDim
from bridge.core.tensor import EmptyVector, LazyTensor, NumpyTensor
from bridge.core.tree import flatten
from bridge.core.values import HARMLESS, Faulty, Opaque, Pickled, Refused, refusal_in
from bridge.formats.pickles import inert
from bridge.formats.pickles.inert import Record
from bridge.formats.pickles.opaque import Unopened
from bridge.storage.byte_sources import ByteSource
from bridge.storage.strided import StridedTensor

# What a defaultdict may make its missing values with.
FACTORIES: dict[str, type] = {
    "builtins.list": list,
    "builtins.dict": dict,
    "builtins.set": set,
    "builtins.int": int,
    "builtins.long": int,
    "builtins.float": float,
}
ATTRIBUTE_DICTS = ("lightning.fabric.utilities.data.AttributeDict", "pytorch_lightning.utilities.parsing.AttributeDict")
_ATOMS = (str, int, float, bytes, bytearray, type(None))
_ONE_SHARD = "is only one rank's shard. Give the folder that holds every rank's file"
_STORAGE_DTYPES = {f"torch.{storage}": name for name, storage in dtypes.STORAGES.items()}
_NUMPY_DTYPES = {np.dtype(name).str[1:]: np.dtype(name) for name in filter(dtypes.is_builtin, dtypes.IN_TORCH)}
_FLOAT8_MASTER = re.compile(r"(torchao|float8_experimental)\.[\w.]+\.WeightWith\w+Float8CastTensor")


@dataclass(eq=False)
class Storage:
    """One of torch's storages. A legacy file tells where it lies only after the pickle, so `source` is set later."""

    dtype_name: str
    source: ByteSource | None = None

    @property
    def dtype(self) -> np.dtype:
        """The dtype of its elements."""
        return dtypes.by_name(self.dtype_name)

    @classmethod
    def of(cls, kind: type[Record]) -> "Storage":
        """A storage of the class that a persistent id names. An untyped one holds bytes."""
        class_name = kind.name.replace(".cuda", "")
        return cls(_STORAGE_DTYPES.get(class_name, "uint8"))


@dataclass(frozen=True, repr=False)
class RankShards(Refused):
    """One rank's part of a DTensor or a ShardedTensor. It is refused until the other ranks' files complete it."""

    shape: tuple[int, ...]
    dtype: np.dtype
    tensors: list[LazyTensor]
    starts: list[tuple[int, ...]]  # a ShardedTensor's offsets, or a DTensor's coordinate in its mesh
    placements: Placements | None = None


class _Unknown(Refused):
    """An object that is not on the allow-list, until the interpreter makes it `Unopened`."""


def _numpy_dtype(record: Record) -> np.dtype | None:
    dtype = _NUMPY_DTYPES.get(record.args[0])
    if dtype is None:
        return None
    is_big_endian = record.state[1] == ">"
    return dtype.newbyteorder(">" if is_big_endian else "=")


class Interpreter:
    """Turns what `inert.load` gave into a tree of plain values, lazy tensors, recipes and refusals.

    The classes in `unopened` are treated as unknown ones, so that they can be carried as they are.
    """

    def __init__(self, unopened: Collection[str] = ()) -> None:
        self._unopened = unopened
        # By a node's id: the node, which keeps that id its own, then its value, and how many entries it holds.
        self._done: dict[int, tuple[Any, Any, int]] = {}
        self._views: dict[tuple, LazyTensor] = {}
        self._depth = 0
        self._entries = 0

    def __call__(self, node: Any) -> Any:
        """The value that `node` stands for. A node that the pickle shares gives one value."""
        self._entries += 1
        if isinstance(node, _ATOMS):
            return node

        identity = id(node)
        if identity in self._done:
            _, value, entries = self._done[identity]
            self._entries += entries  # a few shared lists can stand for a vast tree
        else:
            if self._depth >= limits.DEPTH:
                raise BridgeError(f"A pickle is nested over {limits.DEPTH} deep, which is the limit.")
            self._done[identity] = (node, Refused("contains itself"), 0)
            entries_before = self._entries
            self._depth += 1
            value = self._interpret(node)
            if isinstance(value, _Unknown | Unopened):  # an object that holds an unknown one is carried as a whole
                value = Unopened(value.reason, node, self)
            self._depth -= 1
            self._done[identity] = (node, value, self._entries - entries_before)

        if self._entries > 2 * limits.ENTRIES:  # keys count too
            raise BridgeError(f"A pickle has more than {limits.ENTRIES:,} entries, which is the limit.")
        return value

    def _interpret(self, node: Any) -> Any:
        if isinstance(node, Record):
            return self._record(node)
        if isinstance(node, dict):
            return self._mapping({}, list(node.items()))
        if isinstance(node, list | tuple):
            return type(node)(map(self, node))
        if isinstance(node, set | frozenset):
            return self._recipe(f"builtins.{type(node).__name__}", (list(node),))
        if isinstance(node, type) and issubclass(node, Record):
            return Pickled(node.name) if node.name in HARMLESS else _unknown(node.name)
        return Refused("is a bare storage, and not a tensor")

    def _record(self, record: Record) -> Any:
        """What a call would give. One whose arguments are not as expected is refused, and spoils no other entry."""
        meaning = _MEANINGS.get(record.name)
        if meaning is None or record.name in self._unopened:
            return self._other_object(record)
        depth = self._depth
        try:
            return meaning(self, record)
        except Damaged as error:
            return Faulty.of(error)
        except (AttributeError, IndexError, KeyError, TypeError, ValueError) as error:
            cause = f"{type(error).__name__}: {str(error)[:100]}"
            return Refused(f"is built by {record.name} in a way that statebridge does not know ({cause})")
        finally:
            self._depth = depth

    def _other_object(self, record: Record) -> Any:
        if record.name == "pathlib.WindowsPath":
            return self._recipe("pathlib.PureWindowsPath", record.args)
        if record.name in HARMLESS:
            return self._recipe(record.name, record.args, record.state, tuple(record.items), record.called)
        return _unknown(record.name)

    def _recipe(self, name: str, args: tuple, state: Any = None, items: tuple = (), called: bool = True) -> Any:
        parts = self((args, state, items))
        args, state, items = parts
        return refusal_in(parts) or Pickled(name, args, state, items, called)

    def _mapping(self, mapping: dict, pairs: list) -> Any:
        for key, value in pairs:
            key = self(key)
            refused = refusal_in(key)
            if refused:
                kind = _Unknown if isinstance(refused, Unopened) else Refused
                return kind(f"has a key that {refused}")
            mapping[key] = self(value)
        return mapping

    def _ordered_dict(self, record: Record) -> Any:
        initial = record.args[0] if record.args else ()
        mapping = self._mapping(OrderedDict(), [*initial, *record.pairs])
        versions = self(record.fields.get("_metadata"))
        if versions and isinstance(mapping, OrderedDict) and not refusal_in(versions):
            vars(mapping)["_metadata"] = versions
        return mapping

    def _default_dict(self, record: Record) -> Any:
        factory = None
        if record.args and record.args[0]:
            factory = FACTORIES.get(record.args[0].name)
        return self._mapping(defaultdict(factory), record.pairs)

    def _counter(self, record: Record) -> Any:
        counts = record.args[0]
        return self._mapping(Counter(), list(counts.items()))

    def _plain_dict(self, record: Record) -> Any:
        return self._mapping({}, record.pairs)

    def _tensor(self, record: Record) -> Any:
        # The rest is requires_grad, the hooks, the dtype in version 3 only, and then perhaps the flags.
        storage, offset, shape, strides, *rest = record.args
        if shape == (0,) and not dtypes.is_builtin(storage.dtype_name):
            return self._views.setdefault((storage, offset), EmptyVector(storage.dtype_name))
        dtype = storage.dtype
        if record.name.endswith("v3"):
            torch_dtype = rest.pop(2)
            dtype = dtypes.from_torch(torch_dtype.name)
            if dtype is None:
                return _not_in_jax(torch_dtype)
        flags = rest[2] if len(rest) > 2 and rest[2] else {}

        view = (storage, offset, tuple(shape), tuple(strides), dtype, *sorted(flags))
        if view not in self._views:  # equal views of one storage are one tensor: a tie
            stored = StridedTensor(storage.source, shape, dtype, strides, offset)
            storage.source.use_up_to(stored.stop)  # FSDP's tensors are views of padded storages
            tensor: LazyTensor = stored
            if flags.get("conj"):
                tensor = Computed([tensor], dtype, np.conjugate)
            if flags.get("neg"):
                tensor = Computed([tensor], dtype, np.negative)
            self._views[view] = tensor
        return self._views[view]

    def _parameter(self, record: Record) -> Any:
        tensor = self(record.args[0])
        if not isinstance(tensor, LazyTensor):
            return tensor
        requires_grad = record.args[1]
        return tensor.in_role(Role.PARAMETER) if requires_grad else tensor

    def _subclass(self, record: Record) -> Any:
        """A tensor that has attributes of its own, or whose class derives from torch.Tensor."""
        rebuild, kind, args, state = record.args
        if kind.name == "torch.Tensor":
            return self(rebuild(*args))
        if kind.name.endswith((".DTensor", ".ShardedTensor")):
            return self._rank_shards(kind, args, state)
        attributes = inert.attributes_in(state)
        if rebuild.name == "torch._utils._rebuild_wrapper_subclass":
            return self._wrapped(kind, args, attributes)
        leaves = flatten(self(attributes)).values()
        if any(isinstance(leaf, LazyTensor | Refused) for leaf in leaves):
            return _not_plain(kind)
        return self(rebuild(*args))

    def _wrapped(self, kind: type[Record], args: tuple, attributes: dict[str, Any]) -> Any:
        """The tensor inside a wrapper subclass, if nothing else in the wrapper can bear on its values."""
        if _FLOAT8_MASTER.fullmatch(kind.name):  # the rest says how to cast it for the next matrix product
            attributes = {"_tensor": attributes["_tensor"]}
        held = [self(value) for value in attributes.values() if value is not None]
        if len(held) != 1 or not isinstance(held[0], LazyTensor):
            return _not_plain(kind)
        inner = held[0]
        dtype, shape = _wrapper_type(args)
        if (inner.dtype, inner.shape) != (dtype, shape):
            return _not_plain(kind)
        return inner

    def _device_tensor(self, record: Record) -> Any:
        """A tensor from XLA or another device with no storage, saved as a CPU copy in a dtype that may be wider."""
        data = self(record.args[0])
        torch_dtype = record.args[1]
        dtype = dtypes.from_torch(torch_dtype.name)
        if not isinstance(data, LazyTensor):
            return data
        if dtype is None:
            return _not_in_jax(torch_dtype)
        return cast(data, dtype).in_role(Role.TENSOR)

    def _rank_shards(self, kind: type[Record], args: tuple, state: Any) -> Refused:
        dtype, shape = _wrapper_type(args)
        if dtype is None:
            return _not_in_jax(args[1])
        if kind.name.endswith(".ShardedTensor"):
            return self._sharded_tensor(shape, dtype, state[0])
        return self._dtensor(shape, dtype, state[1])

    def _sharded_tensor(self, shape: tuple[int, ...], dtype: np.dtype, local_shards: list[Record]) -> Refused:
        tensors = []
        starts = []
        for shard in local_shards:
            fields = shard.fields
            tensors.append(self(fields["tensor"]))
            starts.append(tuple(fields["metadata"].fields["shard_offsets"]))
        return refusal_in(tensors) or RankShards(_ONE_SHARD, shape, dtype, tensors, starts)

    def _dtensor(self, shape: tuple[int, ...], dtype: np.dtype, slots: dict[str, Any]) -> Refused:
        spec = slots["_spec"].fields
        local = self(slots["_local_tensor"])
        placements: list[ShardDim | None] = []
        for placement in spec["placements"]:
            name = placement.name.rpartition(".")[2]
            if name == "Replicate":
                placements.append(None)
            elif name in ("Shard", "_StridedShard"):
                fields = placement.fields
                placements.append(ShardDim(fields["dim"] % len(shape), fields.get("split_factor", 1)))
            else:
                return Refused(f"is a DTensor with a {name} placement. Redistribute it before saving")

        coordinate = spec["mesh"].fields["_coordinate_on_dim"]
        if coordinate is None:  # this rank is not in the mesh
            return RankShards(_ONE_SHARD, shape, dtype, [], [], tuple(placements))
        shards = RankShards(_ONE_SHARD, shape, dtype, [local], [tuple(coordinate)], tuple(placements))
        return refusal_in(local) or shards

    def _numpy(self, kind: Record, data: Any, shape: tuple, order: str = "C") -> Any:
        dtype = _numpy_dtype(kind)
        if dtype is None:
            return _Unknown(f"is a NumPy value of dtype {kind.args[0]}, which is not a number")
        flat = np.frombuffer(self(data), dtype)
        array = flat.reshape(shape, order="F" if order == "F" else "C")
        native = array.astype(dtype.newbyteorder("="), copy=False)
        return NumpyTensor(native).in_role(Role.NUMPY)

    def _numpy_array(self, record: Record) -> Any:
        class_name = record.args[0].name
        if class_name != "numpy.ndarray":
            return _unknown(class_name)
        _, shape, kind, is_fortran, data = record.state
        return self._numpy(kind, data, shape, "F" if is_fortran else "C")

    def _numpy_buffer(self, record: Record) -> Any:
        data, kind, shape, order = record.args[:4]
        return self._numpy(kind, data, shape, order)

    def _numpy_scalar(self, record: Record) -> Any:
        kind, data = record.args
        tensor = self._numpy(kind, data, ())
        return tensor.array[()] if isinstance(tensor, NumpyTensor) else tensor

    def _bytes(self, record: Record) -> Any:
        data = self(record.args[0]) if record.args else b""
        # Adding refuses a number, of which bytes() would make that many zeros.
        data = data.encode("latin-1") if isinstance(data, str) else b"" + data
        return bytearray(data) if record.name == "builtins.bytearray" else data


def _wrapper_type(args: tuple) -> tuple[np.dtype | None, tuple[int, ...]]:
    """The dtype and the shape in the arguments of torch's `_rebuild_wrapper_subclass`."""
    dtype = dtypes.from_torch(args[1].name)
    size = args[2]
    if isinstance(size, Record):  # a torch.Size
        size = size.args[0]
    return dtype, tuple(size)


def _not_in_jax(torch_dtype: type[Record]) -> Refused:
    return Refused(f"has the dtype {torch_dtype.name}, which JAX lacks")


def _not_plain(kind: type[Record]) -> Refused:
    return Refused(f"is a {kind.name}, whose values only that class can work out. Save it as a plain tensor")


def _unknown(name: str) -> Refused:
    if name in _REASONS:
        return Refused(_REASONS[name])
    return _Unknown(f"holds an object of the class {name}, which is not on the allow-list")


_REASONS = {
    "torch._utils._rebuild_sparse_tensor": "is a sparse tensor",
    "torch._utils._rebuild_nested_tensor": "is a nested tensor",
    "torch._utils._rebuild_qtensor": "is a quantized tensor",
    "torch._utils._rebuild_meta_tensor_no_storage": "is a meta tensor, which has no values",
}
_MEANINGS: dict[str, Callable[[Interpreter, Record], Any]] = {
    "collections.OrderedDict": Interpreter._ordered_dict,
    "collections.defaultdict": Interpreter._default_dict,
    "collections.Counter": Interpreter._counter,
    **dict.fromkeys(ATTRIBUTE_DICTS, Interpreter._plain_dict),
    "_codecs.encode": Interpreter._bytes,
    "builtins.bytes": Interpreter._bytes,
    "builtins.bytearray": Interpreter._bytes,
    "torch._utils._rebuild_tensor": Interpreter._tensor,
    "torch._utils._rebuild_tensor_v2": Interpreter._tensor,
    "torch._utils._rebuild_tensor_v3": Interpreter._tensor,
    "torch._utils._rebuild_parameter": Interpreter._parameter,
    "torch._utils._rebuild_parameter_with_state": Interpreter._parameter,
    "torch._tensor._rebuild_from_type": Interpreter._subclass,
    "torch._tensor._rebuild_from_type_v2": Interpreter._subclass,
    "torch._utils._rebuild_device_tensor_from_cpu_tensor": Interpreter._device_tensor,
    "torch._utils._rebuild_device_tensor_from_numpy": Interpreter._device_tensor,
    "torch._utils._rebuild_xla_tensor": Interpreter._device_tensor,
    "numpy._core.multiarray._reconstruct": Interpreter._numpy_array,
    "numpy._core.multiarray.scalar": Interpreter._numpy_scalar,
    "numpy._core.numeric._frombuffer": Interpreter._numpy_buffer,
}


def recipe(value: Any) -> Any:
    """What an object in memory would be once saved and read back: a recipe, or a refusal."""
    if type(value) in (str, int, bool, float, bytes, type(None), Pickled, Opaque, Refused, Faulty, Unopened):
        return value
    try:
        return Interpreter()(inert.load(pickle.dumps(value, 2)))
    except Exception:
        return Refused(_unknown(f"{type(value).__module__}.{type(value).__qualname__}").reason)
