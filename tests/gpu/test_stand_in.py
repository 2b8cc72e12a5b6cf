"""The stand-in for NCCL trips on each rule that it claims to enforce, and poses as each way to start a job."""

from contextlib import contextmanager
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from tests.support import ranks, strict_nccl


@contextmanager
def _breaking(words):
    with pytest.raises(strict_nccl.RuleBroken, match=words):
        yield
    strict_nccl.broken.clear()


@contextmanager
def _hanging(words):
    """As `_breaking`, for a call that the other ranks never make."""
    patience, strict_nccl.patience = strict_nccl.patience, timedelta(seconds=0.2)
    with _breaking(f"would hang.*{words}"):
        yield
    strict_nccl.patience = patience


def _ones(*shape, **options):
    return torch.ones(shape, device=ranks.device(), **options)


def _batch(group, *operations):
    """Each operation is isend or irecv, a tensor, a peer and a tag."""
    batch = [dist.P2POp(operation, tensor, peer, group, tag) for operation, tensor, peer, tag in operations]
    for work in dist.batch_isend_irecv(batch):
        work.wait()


def _from_0_to_1(group, sent, received):
    """A batch that rank 2 has no part in."""
    if dist.get_rank() == 0:
        _batch(group, *[(dist.isend, tensor, 1, tag) for tag, tensor in sent.items()])
    if dist.get_rank() == 1:
        _batch(group, *[(dist.irecv, tensor, 0, tag) for tag, tensor in received.items()])


def _with_nccl_alone():
    rank = dist.get_rank()
    assert dist.get_backend() == "undefined" and "cpu" not in dist.get_backend_config()
    with pytest.raises(TypeError, match="can't convert"):
        _ones(2).numpy()
    with pytest.raises(RuntimeError, match="same device"):
        torch.cat([_ones(2), torch.ones(2)])

    with _breaking("device tensors only"):
        dist.all_reduce(torch.ones(1))
    with _breaking("device tensors only"):
        dist.isend(torch.ones(1), (rank + 1) % 3)
    with _breaking("contiguous"):
        dist.isend(_ones(2, 2).T, (rank + 1) % 3)
    with _breaking("has no torch.int16"):
        dist.broadcast(_ones(1, dtype=torch.int16), 0)
    with _breaking("a different collective"):
        dist.all_reduce(_ones(1 + rank))

    first, second = _ones(1) * 0, _ones(1) * 0
    _from_0_to_1(None, {1: _ones(1), 2: _ones(1) * 2}, {2: second, 1: first})
    if rank == 1:
        assert (first.item(), second.item()) == (2, 1), "the order decides, and not the tags"
        with _breaking("sent 8 bytes for 4"):
            _batch(None, (dist.irecv, _ones(1), 0, 0))
    if rank == 0:
        _batch(None, (dist.isend, _ones(2), 1, 0))

    # Here an object collective makes the communicator, so a batch of two ranks may follow.
    group = dist.new_group()
    dist.all_gather_object([None] * 3, rank, group)
    _from_0_to_1(group, {0: _ones(1)}, {0: _ones(1)})

    if rank == 0:  # ranks 0 and 1 then have made different numbers of groups, so they name the next differently
        dist.new_group([0], use_local_synchronization=True)
    if rank < 2:
        pair = dist.new_group([0, 1], use_local_synchronization=True)
        with _hanging("under one name"):
            dist.all_reduce(_ones(1), group=pair)


def _with_gloo_too():
    rank = dist.get_rank()
    group = dist.new_group()
    dist.all_gather_object([None] * 3, rank, group)
    _from_0_to_1(group, {0: torch.ones(1)}, {0: torch.ones(1)})
    if rank < 2:
        with _hanging("first call on the device"):
            _from_0_to_1(group, {0: _ones(1)}, {0: _ones(1)})

    group = dist.new_group()
    with _breaking("first call on the device"):  # it is no better if the idle rank comes with a collective
        _from_0_to_1(group, {0: _ones(1)}, {0: _ones(1)})
        dist.all_reduce(_ones(1), group=group)

    dist.all_reduce(_ones(1))
    _from_0_to_1(None, {0: _ones(1)}, {0: _ones(1)})

    group = dist.new_group()
    dist.all_reduce(_ones(1), group=group)
    if rank == 0:
        with _hanging("a send has no receive"):
            _batch(group, (dist.isend, _ones(1), 1, 0))


def _with_a_bound_device():
    _from_0_to_1(None, {0: _ones(1)}, {0: _ones(1)})
    dist.new_group([0, 1])
    if dist.get_rank() < 2:
        with _hanging("every rank of the parent"):
            dist.new_group([0, 1], use_local_synchronization=True)


@pytest.mark.parametrize(
    ("backend", "job"),
    [
        ("strict unnamed", _with_nccl_alone),
        ("strict cpu:gloo,cuda:nccl", _with_gloo_too),
        ("strict device_id", _with_a_bound_device),
    ],
)
def test_each_rule_trips(backend, job):
    ranks.run(3, job, backend=backend)


def _hiding_faults():
    if dist.get_rank() == 0:
        with pytest.raises(strict_nccl.RuleBroken):
            dist.all_reduce(torch.ones(1))
    else:
        dist.isend(_ones(1), 0)


def test_a_fault_that_raises_nothing_still_fails_the_job():
    with pytest.raises(AssertionError) as caught:
        ranks.run(2, _hiding_faults, backend="strict device_id")
    assert "device tensors only" in str(caught.value) and "never waited for" in str(caught.value)
