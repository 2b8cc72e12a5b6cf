"""Trees as JSON, exactly: key types and order, tuples, bytes, NaNs, ties and recipes."""

import base64
import math
import struct
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np

from bridge.core import dtypes
from bridge.core.roles import Role
from bridge.core.tensor import AbstractTensor, LazyTensor, NumpyTensor
from bridge.core.tree import KeyPath, children
from bridge.core.values import HARMLESS, Pickled, Refused
from bridge.formats.pickles.objects import FACTORIES

_MAPPINGS = {kind.__name__: kind for kind in (dict, OrderedDict, defaultdict, Counter)}


def _text(data: Any) -> str:
    return base64.b64encode(data).decode()


def encode(tree: Any, stored_as: Callable[[KeyPath], str | None]) -> Any:
    """A tensor is a reference to `stored_as(path)`. One with no such name brings its values, unless it is abstract."""
    numbers: dict[LazyTensor, int] = {}

    def put(node: Any, path: KeyPath | None = None) -> Any:
        if (pairs := children(node)) is not None:
            values = [put(child, None if path is None else (*path, key)) for key, child in pairs]
            if not isinstance(node, dict):
                return values if isinstance(node, list) else {"tuple": values}
            mapping: dict[str, Any] = {
                type(node).__name__: [[put(key), v] for key, v in zip(node, values, strict=True)]
            }
            if (factory := getattr(node, "default_factory", dict)) in FACTORIES.values() and type(node) is defaultdict:
                mapping["factory"] = f"builtins.{factory.__name__}"
            return mapping | ({"versions": put(node._metadata)} if hasattr(node, "_metadata") else {})
        if isinstance(node, LazyTensor):
            name = None if path is None else stored_as(path)
            number = numbers.setdefault(node, len(numbers))  # equal for tied tensors
            role = node.role.encode()
            spec = {"tensor": number, "dtype": dtypes.name_of(node.dtype), "shape": node.shape, "role": role}
            return spec | (
                {"name": name} if name is not None else {} if node.abstract else {"data": _text(node.load().tobytes())}
            )
        if isinstance(node, Pickled):
            return {"object": node.name, "recipe": put((node.args, node.state, node.items, node.called))}
        if isinstance(node, np.generic):
            return {"numpy": dtypes.name_of(node.dtype), "data": _text(node.tobytes())}
        if isinstance(node, bytes | bytearray):
            return {type(node).__name__: _text(node)}
        if isinstance(node, float) and not math.isfinite(node):
            return {"float": struct.pack(">d", node).hex()}
        return node

    return put(tree, ())


def decode(data: Any, fetch: Callable[[str, LazyTensor], Any]) -> Any:
    """`fetch(name, spec)` finds the tensor behind a reference."""
    tensors: dict[int, LazyTensor] = {}

    def get(node: Any) -> Any:
        match node:
            case list():
                return [get(child) for child in node]
            case {"tuple": items}:
                return tuple(map(get, items))
            case {"tensor": number, "dtype": dtype, "shape": shape, "role": role}:
                tensor: LazyTensor = AbstractTensor(shape, dtypes.by_name(dtype))
                if "name" in node:
                    if isinstance(found := fetch(node["name"], tensor), Refused):
                        return found
                    tensor = found
                elif "data" in node:
                    tensor = NumpyTensor(np.frombuffer(base64.b64decode(node["data"]), tensor.dtype).reshape(shape))
                return tensors.setdefault(number, tensor.in_role(Role.decode(role)))
            case {"object": name, "recipe": recipe} if name in HARMLESS:
                return Pickled(name, *get(recipe))
            case {"numpy": dtype, "data": text}:
                return np.frombuffer(base64.b64decode(text), dtypes.by_name(dtype))[0]
            case {"bytes": text}:
                return base64.b64decode(text)
            case {"bytearray": text}:
                return bytearray(base64.b64decode(text))
            case {"float": text}:
                return struct.unpack(">d", bytes.fromhex(text))[0]
            case dict():
                (kind,) = node.keys() & _MAPPINGS.keys()
                mapping: Any = _MAPPINGS[kind]()
                for key, value in node[kind]:
                    mapping[get(key)] = get(value)
                if "factory" in node:
                    mapping.default_factory = FACTORIES[node["factory"]]
                if "versions" in node:
                    mapping._metadata = get(node["versions"])
                return mapping
        return node

    return get(data)


def same_value(first: Any, second: Any) -> bool:
    """Equality by type and bits: 1 is not True, and a NaN is itself."""
    return repr(encode(first, lambda path: None)) == repr(encode(second, lambda path: None))
