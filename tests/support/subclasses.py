"""Wrapper subclasses around ordinary weights, of the kinds that float8 training uses."""

import torch
from torch.utils._pytree import tree_map_only


class Wrapper(torch.Tensor):
    """Has no memory of its own. Every operation gives a Wrapper again."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, inner):
        return torch.Tensor._make_wrapper_subclass(
            cls, inner.shape, strides=inner.stride(), dtype=inner.dtype, device=inner.device
        )

    def __init__(self, inner):
        self._tensor = inner

    @classmethod
    def survives(cls, operation):
        return True

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        args, kwargs = tree_map_only(cls, lambda wrapper: wrapper._tensor, (args, kwargs or {}))
        result = operation(*args, **kwargs)
        return tree_map_only(torch.Tensor, cls, result) if cls.survives(operation) else result


class MasterWeight(Wrapper):
    """Survives only the operations that FSDP needs, and can be traced."""

    @classmethod
    def survives(cls, operation):
        names = "detach empty_like new_zeros slice copy_ view as_strided _to_copy split clone"
        return operation.overloadpacket.__name__ in names.split()

    def __tensor_flatten__(self):
        return ["_tensor"], None

    @staticmethod
    def __tensor_unflatten__(inner, context, size, stride):
        return MasterWeight(inner["_tensor"])


class Quantized(MasterWeight):
    """Calls itself float32, and holds int8."""

    @staticmethod
    def __new__(cls, inner):
        return torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=torch.float32)

    def dequantize(self):
        return self._tensor.float()
