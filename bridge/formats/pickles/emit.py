"""Writes a tree as the pickle that torch would write for it, without importing torch."""

import pickle
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Iterable
from functools import lru_cache
from itertools import chain
from typing import Any

import numpy as np

from bridge.core import dtypes
from bridge.core.box import c_strides
from bridge.core.roles import Role
from bridge.core.tensor import LazyTensor
from bridge.core.values import Opaque, Pickled


class _Persistent(tuple):
    """A persistent id, which is how a tensor refers to its storage."""


class Pairs(list):
    """A dict whose keys are recipes, which would all hash alike."""


def instance(name: str, /, **fields: Any) -> Pickled:
    """The recipe for an ordinary object with these attributes."""
    return Pickled(name, (), fields or None, called=False)


def torch_dtype(dtype: np.dtype) -> Pickled:
    """The recipe for torch's dtype of the same name."""
    return Pickled(f"torch.{dtypes.name_of(dtype)}")


def dumps(tree: Any, storage_key: Callable[[LazyTensor], str] | None = None) -> bytes:
    """`tree` as a pickle of protocol 2.

    `storage_key` names the storage of each tensor, and tensors with one key are tied. Without it, tensors are
    written inline, as NumPy arrays.
    """
    pickler = _Pickler(storage_key)
    pickler.put(tree)
    return bytes(pickler.out + pickle.STOP)


class _Pickler:
    """Appends the opcodes for values to `out`."""

    def __init__(self, storage_key: Callable[[LazyTensor], str] | None) -> None:
        self.out = bytearray(pickle.PROTO + b"\x02")
        self._storage_key = storage_key

    def put(self, value: Any) -> None:
        """Append the opcodes that leave `value` on the unpickler's stack."""
        if type(value) in (str, int):
            self.out += _repeated_atom(value)
        elif isinstance(value, Pickled):
            self._put_recipe(value)
        elif isinstance(value, Opaque):
            self._put_opaque(value)
        elif isinstance(value, tuple):
            self._put_all(value, pickle.TUPLE)
            if isinstance(value, _Persistent):
                self.out += pickle.BINPERSID
        elif isinstance(value, list):
            self._put_list(value)
        elif isinstance(value, dict):
            self._put_dict(value)
        elif isinstance(value, LazyTensor):
            self._put_tensor(value)
        elif type(value) is bytes:  # pickle's own form of empty bytes fails under weights_only
            self._put_recipe(Pickled("_codecs.encode", (value.decode("latin-1"), "latin1")))
        else:
            self.out += atom(value)

    def _put_all(self, values: Iterable[Any], opcode: bytes) -> None:
        """Append `values`, and then the opcode that takes them all."""
        self.out += pickle.MARK
        for value in values:
            self.put(value)
        self.out += opcode

    def _put_recipe(self, recipe: Pickled) -> None:
        module, _, name = recipe.name.rpartition(".")
        self.out += pickle.GLOBAL + f"{module}\n{name}\n".encode()
        if recipe.args is not None:
            self._put_all(recipe.args, pickle.TUPLE)
            self.out += pickle.REDUCE if recipe.called else pickle.NEWOBJ
        if recipe.items:
            self._put_all(recipe.items, pickle.APPENDS)
        if recipe.state is not None:
            self.put(recipe.state)
            self.out += pickle.BUILD

    def _put_opaque(self, value: Opaque) -> None:
        for part in value.parts:
            if isinstance(part, bytes):
                self.out += part
            else:
                self._put_tensor(part)

    def _put_list(self, items: list) -> None:
        if isinstance(items, Pairs):
            self.out += pickle.EMPTY_DICT
            self._put_all(chain.from_iterable(items), pickle.SETITEMS)
        else:
            self.out += pickle.EMPTY_LIST
            self._put_all(items, pickle.APPENDS)

    def _put_dict(self, mapping: dict) -> None:
        if isinstance(mapping, Counter):
            self._put_recipe(Pickled("collections.Counter", (dict(mapping),)))
            return
        if isinstance(mapping, OrderedDict):
            self._put_recipe(Pickled("collections.OrderedDict", (), vars(mapping) or None))
        elif isinstance(mapping, defaultdict):
            self.out += atom(defaultdict(mapping.default_factory))
        else:
            self.out += _EMPTY_DICT
        if mapping:
            self._put_all(chain.from_iterable(mapping.items()), pickle.SETITEMS)

    def _put_tensor(self, tensor: LazyTensor) -> None:
        if tensor.role == Role.NUMPY or self._storage_key is None:
            self.out += atom(tensor.load())
        else:
            self._put_recipe(_tensor_recipe(tensor, self._storage_key(tensor)))


def _tensor_recipe(tensor: LazyTensor, key: str) -> Pickled:
    """The call with which torch rebuilds a contiguous tensor that fills the storage `key`."""
    strides = c_strides([max(length, 1) for length in tensor.shape])
    view: tuple = (0, tensor.shape, strides, False, OrderedDict())  # offset, shape, strides, requires_grad, hooks

    storage_class = dtypes.STORAGES.get(dtypes.name_of(tensor.dtype))
    if storage_class:
        storage = _storage(f"torch.{storage_class}", key, tensor.box.size)
        recipe = Pickled("torch._utils._rebuild_tensor_v2", (storage, *view))
    else:
        storage = _storage("torch.storage.UntypedStorage", key, tensor.nbytes)
        recipe = Pickled("torch._utils._rebuild_tensor_v3", (storage, *view, torch_dtype(tensor.dtype)))

    if tensor.role == Role.PARAMETER and tensor.dtype.kind not in "biu":
        return Pickled("torch._utils._rebuild_parameter", (recipe, True, OrderedDict()))
    return recipe


def _storage(class_name: str, key: str, length: int) -> _Persistent:
    return _Persistent(("storage", Pickled(class_name), key, "cpu", length))


def atom(value: Any) -> bytes:
    """Python's own opcodes for `value`, without the PROTO before them and the STOP after."""
    return pickle.dumps(value, 2)[2:-1]


_repeated_atom = lru_cache(maxsize=4096, typed=True)(atom)
_EMPTY_DICT = atom({})
