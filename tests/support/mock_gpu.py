"""An accelerator for a CPU build of torch: a PrivateUse1 device whose memory is the host's.

Its tensors are real ones on `mockgpu:0`, so torch treats them as it does a GPU's. `.numpy()` refuses them, an operation
refuses to mix them with the host's, and `torch.accelerator` reports the device. Every operation ends before it returns,
so a race between streams does not show here. There is no pinned memory, and DLPack cannot hand its tensors to JAX.
"""

from contextlib import nullcontext

import torch
from torch.utils import backend_registration
from torch.utils._pytree import tree_leaves, tree_map_only

TYPE = "mockgpu"

aten = torch.ops.aten
_CPU_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_TAKE_HOST_INDICES = {aten.index, aten.index_put_, aten._index_put_impl_}
_libraries = []  # a library's kernels go when it does


def install():
    """Give this process the device. That cannot be undone, so it is for a rank, and not for pytest's own process."""
    backend_registration._setup_privateuseone_for_python_backend(TYPE, _DeviceModule())
    kernels = torch.library.Library("aten", "IMPL")
    kernels.impl("empty.memory_format", _factory(torch.empty), "PrivateUse1")
    kernels.impl("empty_strided", _factory(torch.empty_strided), "PrivateUse1")
    kernels.impl("_copy_from", _copy_from, "PrivateUse1")
    kernels.impl("_to_copy", _to_copy, "PrivateUse1")
    kernels.impl("resize_", _resize, "PrivateUse1")
    kernels.impl("record_stream", lambda tensor, stream: None, "PrivateUse1")
    others = torch.library.Library("_", "IMPL")
    others.fallback(_run_on_host, "PrivateUse1")
    _libraries.extend([kernels, others])

    # A device made in Python has no hooks for these. So a parameter that FSDP frees stays allocated.
    storage = torch.UntypedStorage
    resize, clone = storage.resize_, storage.clone
    storage.resize_ = lambda self, size: self if self.device.type == TYPE else resize(self, size)
    storage.clone = lambda self: _storage_over(clone(self.host)) if self.device.type == TYPE else clone(self)
    torch.accelerator.synchronize = lambda device=None: None


def on_host(tensor):
    """A CPU tensor over the same memory."""
    if tensor.device.type != TYPE:
        return tensor
    alias = torch.empty(0, dtype=tensor.dtype)
    alias.set_(tensor.untyped_storage().host, tensor.storage_offset(), tensor.shape, tensor.stride())
    torch._C._set_conj(alias, tensor.is_conj())
    torch._C._set_neg(alias, tensor.is_neg())
    return alias


def _on_device(host, tensor=None):
    """A tensor on the device over the memory of `host`: a new one, or else `tensor`."""
    if tensor is None:
        tensor = torch._C._acc.create_empty_tensor((0,), host.dtype)
    storage = _storage_over(host.untyped_storage())
    layout = host.storage_offset(), host.shape, host.stride()
    aten.set_.source_Storage_storage_offset.redispatch(_CPU_KERNEL, tensor, storage, *layout)
    return tensor


def _storage_over(memory):
    storage = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), torch.device(TYPE, 0), memory.nbytes())
    storage.host = memory
    return storage


def _factory(make):
    return lambda *args, **kwargs: _on_device(make(*args, **kwargs | {"device": "cpu"}))


def _copy_from(source, destination, non_blocking=False):
    on_host(destination).copy_(on_host(source))
    return destination


def _to_copy(tensor, *, device=None, non_blocking=False, **options):
    """Torch's own would ask for pinned memory."""
    result = torch.empty_like(tensor, device=device, **options)
    return result.copy_(tensor)


def _resize(tensor, size, memory_format=None):
    return _on_device(on_host(tensor).resize_(size), tensor)


def _run_on_host(operation, *args, **kwargs):
    if operation.is_view or operation.overloadpacket is aten.set_:  # these kernels touch no data
        return operation.redispatch(_CPU_KERNEL, *args, **kwargs)
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    if any(tensor.is_cpu and tensor.ndim for tensor in tensors) and operation.overloadpacket not in _TAKE_HOST_INDICES:
        raise RuntimeError(f"Expected all tensors to be on the same device, but {operation} got {TYPE} and cpu.")

    aliases = {id(tensor): on_host(tensor) for tensor in tensors}
    args, kwargs = tree_map_only(torch.Tensor, lambda tensor: aliases[id(tensor)], (args, kwargs))
    if "device" in kwargs:
        kwargs["device"] = "cpu"
    results = operation(*args, **kwargs)
    originals = {id(aliases[id(tensor)]): tensor for tensor in tensors}

    def back(result):
        original = originals.get(id(result))
        if original is not None and original.shape == result.shape:
            return original
        return _on_device(result, original)

    return tree_map_only(torch.Tensor, back, results)


class _Finished:
    """A stream or an event, on which there is never anything to wait for."""

    stream_id = device_index = device_type = 0

    def __init__(self, *args, **kwargs):
        pass

    def _do_nothing(self, *args):
        pass

    wait = record = synchronize = wait_stream = wait_event = _do_nothing

    def record_event(self):
        return self

    def query(self):
        return True


class _DeviceModule(backend_registration._DummyBackendModule):
    """`torch.mockgpu`, with as much of `torch.cuda` as FSDP, DeviceMesh and DCP call."""

    Stream = Event = current_stream = _Finished

    def stream(self, stream):
        return nullcontext()

    def set_device(self, device):
        pass

    def synchronize(self, device=None):
        pass
