"""A strict stand-in for NCCL: a back end for the device of mock_gpu.py, which moves its data over gloo.

Where NCCL would refuse, hang or corrupt data, it raises `RuleBroken`, and `ranks.run` fails even if that is caught:

- Tensors are on the device, contiguous, and of a dtype that NCCL has. With "cpu:gloo" too, the host's go over gloo.
- A group's first call on the device makes its communicator, so all its ranks make that call. Every send and receive
  counts as part of a batch. A call on host tensors makes no communicator, and `device_id=` makes it at once.
- All members make a group, under one name. With `device_id=` it is split from the default group, by all of that.
- All ranks make the same collectives in the same order, with the same sizes.
- Sends and receives match in order and size, and their tags are ignored. They run when they are waited for.

Use it as `ranks.run(size, function, backend=ranks.STRICT[0])`, with tensors and meshes on `ranks.device()`.
"""

import os
import zlib
from collections import Counter
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import ProcessGroupGloo, _create_work_from_future
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.support import mock_gpu

NAME = "strict"

patience = timedelta(seconds=45)  # how long a rank waits for the others, before that counts as a hang
calls = Counter()  # this rank's, by the device's type and the operation, such as ("mockgpu", "send")
broken = []  # the message of each broken rule

_DTYPES = {torch.bool, torch.int8, torch.uint8, torch.int32, torch.int64}
_DTYPES |= {torch.float16, torch.bfloat16, torch.float32, torch.float64}
_groups = []


class RuleBroken(AssertionError):
    """A call that real NCCL would not have survived."""


def install(with_gloo):
    """Make the stand-in this process's accelerator and that one's default back end. Returns the device.

    `with_gloo` says that the job will name "cpu:gloo" too, which torch does not tell a back end.
    """
    mock_gpu.install()
    os.environ["TORCH_FR_BUFFER_SIZE"] = "0"  # torch 2.16's flight recorder fails on a back end written in Python
    dist.distributed_c10d._DistributedBackendOptions = SimpleNamespace  # 2.16's takes only a parent written in C++
    dist.Backend.register_backend(NAME, partial(_create, with_gloo), extended_api=True, devices=[mock_gpu.TYPE])
    dist.Backend.backend_capability["gloo"].append(mock_gpu.TYPE)  # it claims CUDA too, but sends only from the host
    return torch.device(mock_gpu.TYPE, 0)


def check_rules_were_kept():
    """Fail if this rank has broken a rule, or has left a send or a receive behind."""
    assert not broken, "\n".join(broken)
    assert not any(group.posted for group in _groups), "A send or a receive was never waited for."


def _fail(message):
    broken.append(message)
    raise RuleBroken(message)


@contextmanager
def _no_hang(message):
    try:
        yield
    except RuntimeError as error:
        if "timeout" not in str(error).lower() and "timed out" not in str(error).lower():
            raise  # a rank has died
        _fail(f"NCCL would hang: {message}")


def _meet(store, occasion, rank, size, rule, purpose=""):
    """Wait until all `size` ranks have come, for the same purpose."""
    keys = [f"{occasion}/{peer}" for peer in range(size)]
    store.set(keys[rank], purpose)
    with _no_hang(rule):
        store.wait(keys, patience)
    if any(store.get(key).decode() != purpose for key in keys):
        _fail(f"NCCL would hang: {rule}")


def _create(with_gloo, arguments, options):
    store = arguments.store.clone()  # waiting on the shared one would block other threads
    return StrictGroup(store, arguments.group_rank, arguments.group_size, arguments.timeout, with_gloo)


def _finished(result=None):
    future = torch.futures.Future()
    future.set_result(result)
    return _create_work_from_future(future)


def _collective(name):
    return lambda self, *args, **kwargs: self.run_collective(name, *args, *kwargs.values())


def _coalesced(name):
    def run(self, outputs, inputs, options=None):
        for output, given in zip(outputs, inputs, strict=True):
            getattr(self, name)(output, given, *filter(None, [options]))
        return _finished(outputs)

    return run


class _Batch(dist.Work):
    def __init__(self, group):
        super().__init__()
        self._group = group

    def wait(self, timeout=None):
        self._group.run_posted()
        return True


class StrictGroup(dist.ProcessGroup):
    """A process group that is its own back end, as torch has it for those written in Python."""

    supports_splitting = True
    supports_coalescing = False

    def __init__(self, store, rank, size, timeout, with_gloo):
        super().__init__(rank, size)
        self.options = SimpleNamespace(_timeout=timeout)
        self.posted = []  # whether it is a send, the tensor, and the peer
        self._store = store
        self._communicator = None
        self._splits = 0
        self._name = self._description = ""
        self._host = self._connect_hosts() if with_gloo else None
        _groups.append(self)

    # Making groups

    def eager_connect_single_device(self, device):
        self.bound_device_id = device
        if dist.is_initialized() and dist.group.WORLD.bound_device_id:
            dist.group.WORLD.perform_nocolor_split(device)
        self._connect("a collective")

    def perform_nocolor_split(self, device):
        rule = "with device_id=, every rank of the parent takes part in making a group."
        self._splits += 1
        _meet(self._store, f"split {self._splits}", self.rank(), self.size(), rule)

    def split_group(self, ranks, timeout, group_name, **others):
        self.perform_nocolor_split(self.bound_device_id)
        if self.rank() not in ranks:
            return None
        store = dist.PrefixStore(f"split {self._splits} of {ranks}", self._store)
        group = StrictGroup(store, ranks.index(self.rank()), len(ranks), timeout, self._host is not None)
        group._set_group_name(group_name)
        group._connect("a collective")
        return group

    def _connect(self, purpose):
        if self._communicator is None:
            rule = "all ranks of a group make it under one name, and take part in its first call on the device."
            _meet(self._store, "first call", self.rank(), self.size(), rule, purpose)
            self._communicator = self._new_gloo("device")
        return self._communicator

    def _connect_hosts(self):
        _meet(self._store, "host", self.rank(), self.size(), "all ranks of a group make it under one name.")
        return self._new_gloo("host")

    def _new_gloo(self, name):
        return ProcessGroupGloo(dist.PrefixStore(name, self._store), self.rank(), self.size(), patience)

    # Collectives

    allgather = _collective("allgather")
    allreduce = _collective("allreduce")
    allreduce_coalesced = _collective("allreduce_coalesced")
    broadcast = _collective("broadcast")
    gather = _collective("gather")
    scatter = _collective("scatter")
    reduce = _collective("reduce")
    all_to_all_single = alltoall_base = _collective("alltoall_base")
    all_gather_single = _allgather_base = _collective("_allgather_base")
    reduce_scatter_single = _reduce_scatter_base = _collective("_reduce_scatter_base")
    all_gather_single_coalesced = allgather_into_tensor_coalesced = _coalesced("_allgather_base")
    reduce_scatter_single_coalesced = reduce_scatter_tensor_coalesced = _coalesced("_reduce_scatter_base")

    def barrier(self, opts=None):
        return self.allreduce([torch.zeros(1, device=self._device_types[-1])])

    def run_collective(self, name, *args):
        tensors = [leaf for leaf in tree_leaves(args) if isinstance(leaf, torch.Tensor)]
        gloo = self._host if self._goes_by_host(name, tensors) else self._in_step(name, tensors[-1])
        with _no_hang(f"not all ranks called {name}."):
            getattr(gloo, name)(*tree_map_only(torch.Tensor, mock_gpu.on_host, args)).wait()
        return _finished(args[0])

    def _in_step(self, name, tensor):
        """The communicator, once every rank has come to this same collective."""
        gloo = self._connect("a collective")
        self.run_posted()
        call = name if name == "alltoall_base" else f"{name} of {tensor.numel()} {tensor.dtype}"
        digests = torch.empty(self.size(), dtype=torch.int64)
        with _no_hang(f"not all ranks called {call}."):
            gloo._allgather_base(digests, torch.tensor([zlib.crc32(call.encode())])).wait()
        if len(digests.unique()) > 1:
            _fail(f"NCCL would hang: this rank called {call}, and another made a different collective.")
        return gloo

    def _goes_by_host(self, name, tensors):
        """Whether a call is gloo's. If it is NCCL's, its tensors are checked."""
        calls[tensors[0].device.type, name] += 1
        if all(tensor.is_cpu for tensor in tensors) and self._host is not None:
            return True
        for tensor in tensors:
            if tensor.device.type != mock_gpu.TYPE:
                _fail(f"NCCL takes device tensors only, and {name} got one on {tensor.device}.")
            if not tensor.is_contiguous():
                _fail(f"NCCL takes contiguous tensors only, and {name} got the strides {tensor.stride()}.")
            if tensor.dtype not in _DTYPES:
                _fail(f"NCCL has no {tensor.dtype}, which {name} got.")
        return False

    # Sends and receives

    def send(self, tensors, peer, tag):
        if self._goes_by_host("send", tensors):
            return self._host.send(tensors, peer, tag)
        return self._post(True, *tensors, peer)

    def recv(self, tensors, peer, tag):
        if self._goes_by_host("recv", tensors):
            return self._host.recv(tensors, peer, tag)
        return self._post(False, *tensors, peer)

    def _post(self, is_send, tensor, peer):
        self._connect("a batch")
        self.posted.append((is_send, mock_gpu.on_host(tensor), peer))
        return _Batch(self)

    def run_posted(self):
        """Run what has been posted, as one batch. Each message's size goes ahead of it, for the receiver to check."""
        posted, self.posted = self.posted, []
        gloo = self._communicator
        works = []
        mismatches = []
        with _no_hang("a send has no receive, or a receive no send."):
            for is_send, tensor, peer in posted:
                if is_send:
                    works += [gloo.send([torch.tensor([tensor.nbytes])], peer, 0), gloo.send([tensor], peer, 1)]
            for is_send, tensor, peer in posted:
                if is_send:
                    continue
                size = torch.zeros(1, dtype=torch.int64)
                gloo.recv([size], peer, 0).wait(patience)
                if size != tensor.nbytes:
                    mismatches.append(f"Rank {peer} of the group sent {int(size)} bytes for {tensor.nbytes}.")
                    tensor = torch.empty(int(size), dtype=torch.uint8)
                works.append(gloo.recv([tensor], peer, 1))
            for work in works:
                work.wait(patience)
        if mismatches:
            _fail(f"NCCL matches sends and receives by their order, and their sizes must be equal. {mismatches[0]}")

    # What torch asks of a group and its back end

    @property
    def _device_types(self):
        names = [mock_gpu.TYPE] if self._host is None else [mock_gpu.TYPE, "cpu"]
        return [torch.device(name) for name in names]

    def _get_backend(self, device):
        return self

    def get_group_store(self):
        return self._store

    def getBackendName(self):
        return NAME

    def getGroupName(self):
        return self._name

    def setGroupName(self, name):
        self._name = name

    def getGroupDesc(self):
        return self._description

    def setGroupDesc(self, description):
        self._description = description

    def _set_sequence_number_for_group(self):
        pass
