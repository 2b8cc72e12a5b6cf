"""Writes a tree as the pickle that torch would write for it, without importing torch."""

import pickle
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np

from bridge.core import dtypes
from bridge.core.box import c_strides
from bridge.core.roles import Role
from bridge.core.tensor import LazyTensor
from bridge.core.values import Pickled


class _Persistent(tuple):
    """A persistent id."""


class Pairs(list):
    """A dict whose keys are recipes, which would all hash alike."""


def instance(name: str, /, **fields: Any) -> Pickled:
    """The recipe for an ordinary object with these attributes."""
    return Pickled(name, (), fields or None, called=False)


def torch_dtype(dtype: np.dtype) -> Pickled:
    return Pickled(f"torch.{dtypes.name_of(dtype)}")


def _tensor(tensor: LazyTensor, key: str) -> Pickled:
    typed = dtypes.STORAGES.get(dtypes.name_of(tensor.dtype))
    kind, count = (f"torch.{typed}", tensor.box.size) if typed else ("torch.storage.UntypedStorage", tensor.nbytes)
    storage = _Persistent(("storage", Pickled(kind), key, "cpu", count))
    args: tuple = (storage, 0, tensor.shape, c_strides([max(size, 1) for size in tensor.shape]), False, OrderedDict())
    if typed:
        recipe = Pickled("torch._utils._rebuild_tensor_v2", args)
    else:
        recipe = Pickled("torch._utils._rebuild_tensor_v3", (*args, torch_dtype(tensor.dtype)))
    if tensor.role == Role.PARAMETER and tensor.dtype.kind not in "biu":
        return Pickled("torch._utils._rebuild_parameter", (recipe, True, OrderedDict()))
    return recipe


def _atom(value: Any) -> bytes:
    return pickle.dumps(value, 2)[2:-1]


_repeated_atom = lru_cache(maxsize=4096, typed=True)(_atom)


def dumps(tree: Any, storage_key: Callable[[LazyTensor], str] | None = None) -> bytes:
    """`storage_key` names the storage of each tensor. Tensors with one key are tied."""
    out = bytearray(pickle.PROTO + b"\x02")

    def marked(values: Any, opcode: bytes) -> None:
        out.extend(pickle.MARK)
        for value in values:
            put(value)
        out.extend(opcode)

    def put(value: Any) -> None:
        if type(value) in (str, int):
            out.extend(_repeated_atom(value))
        elif isinstance(value, Pickled):
            module, _, name = value.name.rpartition(".")
            out.extend(pickle.GLOBAL + f"{module}\n{name}\n".encode())
            if value.args is not None:
                put(value.args)
                out.extend(pickle.REDUCE if value.called else pickle.NEWOBJ)
            if value.items:
                marked(value.items, pickle.APPENDS)
            if value.state is not None:
                put(value.state)
                out.extend(pickle.BUILD)
        elif isinstance(value, tuple):
            marked(value, pickle.TUPLE + pickle.BINPERSID * isinstance(value, _Persistent))
        elif isinstance(value, Pairs):
            out.extend(pickle.EMPTY_DICT)
            marked((part for pair in value for part in pair), pickle.SETITEMS)
        elif isinstance(value, list):
            out.extend(pickle.EMPTY_LIST)
            marked(value, pickle.APPENDS)
        elif isinstance(value, Counter):
            put(Pickled("collections.Counter", (dict(value),)))
        elif isinstance(value, dict):
            if isinstance(value, OrderedDict):
                put(Pickled("collections.OrderedDict", (), vars(value) or None))
            else:
                out.extend(_atom(defaultdict(value.default_factory) if isinstance(value, defaultdict) else {}))
            if value:
                marked((part for pair in value.items() for part in pair), pickle.SETITEMS)
        elif isinstance(value, LazyTensor):
            if value.role == Role.NUMPY or storage_key is None:
                out.extend(_atom(value.load()))
            else:
                put(_tensor(value, storage_key(value)))
        elif type(value) is bytes:  # pickle's own form of empty bytes fails under weights_only
            put(Pickled("_codecs.encode", (value.decode("latin-1"), "latin1")))
        else:
            out.extend(_atom(value))

    put(tree)
    return bytes(out + pickle.STOP)
