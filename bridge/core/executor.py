"""Runs tasks on a budget's threads, and stops them all at the first error."""

import itertools
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from typing import TypeVar

from bridge.core.blocks import Block
from bridge.core.budget import Budget
from bridge.core.errors import if_readable
from bridge.core.extents import MOST_REQUESTS, Extent
from bridge.core.read_ahead import ReadAhead
from bridge.core.slabs import Slab, SlabReader, slabs_for
from bridge.core.tensor import LazyTensor, is_in_order

T = TypeVar("T")
R = TypeVar("R")

_TINY_BYTES = 4096  # the blocks of tensors this small run in batches, and the threads take turns at those
_TINY_AT_ONCE = 64
_SMALL_BYTES = 1 << 16  # the threads take turns at cutting blocks this small from their slabs, too
_TURN_SECONDS = 0.05  # how long a thread waits for its turn


def run(work: Callable[[T], R], tasks: Iterable[T], budget: Budget, stop: Callable[[], None] = lambda: None) -> list[R]:
    """`work` on each task, with the results in order.

    The first error, or Ctrl-C, drops the tasks that have not begun. `stop` is called before the threads are joined,
    so that it can cut short those that have.
    """
    pending = list(enumerate(tasks))
    pending.reverse()
    results: dict[int, R] = {}

    def drain() -> None:
        try:
            while True:
                try:
                    position, task = pending.pop()
                except IndexError:
                    return
                results[position] = work(task)
        finally:
            pending.clear()

    threads = min(budget.threads, len(pending))
    with ThreadPoolExecutor(budget.threads) as pool:
        try:
            workers = [pool.submit(drain) for _ in range(threads)]
            for worker in workers:
                worker.result()
        finally:
            pending.clear()
            stop()
    return [results[position] for position in range(len(results))]


def run_blocks(
    work: Callable[[Block], R],
    blocks: Sequence[Block],
    budget: Budget,
    beside: Mapping[str, LazyTensor] | None = None,
) -> list[R]:
    """As `run`, for work that reads its block, and the same box of the tensor of that name in `beside`.

    The blocks of a tensor that is best read in order stay on one thread, and so do those that are cut from one slab
    of a stacked tensor. What is remote is fetched ahead of the blocks, once, and is found unchanged at the end.
    """
    others = beside or {}

    def extents_of(block: Block) -> Iterator[Extent]:
        yield from block.tensor.extents(block.box)
        if block.name in others:
            yield from others[block.name].extents(block.box)

    tensors = {block.tensor for block in blocks}.union(others.values())
    if any(tensor.is_remote for tensor in tensors):
        return run_reading(work, blocks, extents_of, budget, _chains(blocks, range(len(blocks))))
    # An upload's parts wait in memory until they are full, so its blocks keep their order.
    series = [] if budget.for_upload else slabs_for(blocks, budget)
    return _run_local(lambda position: work(blocks[position]), blocks, series, budget)


def _run_local(work: Callable[[int], R], blocks: Sequence[Block], series: list[list[Slab]], budget: Budget) -> list[R]:
    """`work` on each position. Those in a slab run while it is held, and each series of slabs stays on one thread.

    A task is one position, a slab, or a batch of the positions of tiny tensors.
    """
    in_slabs = {position for slabs in series for slab in slabs for position in slab.positions}
    others = [position for position in range(len(blocks)) if position not in in_slabs]
    tiny = [position for position in others if blocks[position].tensor.nbytes <= _TINY_BYTES]
    chains = _chains(blocks, sorted(set(others).difference(tiny)))
    batches = [[tiny[start : start + _TINY_AT_ONCE]] for start in range(0, len(tiny), _TINY_AT_ONCE)]
    reader = SlabReader(budget)
    turn = threading.Lock()
    results: dict[int, R] = {}

    def run_task(task: Slab | list[int] | int) -> None:
        if isinstance(task, int):
            results[task] = work(task)
        elif isinstance(task, Slab):
            are_small = task.block.nbytes <= _SMALL_BYTES * len(task.positions)
            with reader.holding(task), _if_soon_free(turn) if are_small else nullcontext():
                results.update((position, work(position)) for position in task.positions)
        else:
            with _if_soon_free(turn):
                results.update((position, work(position)) for position in task)

    tasks: list[Sequence[Slab | list[int] | int]] = [*series, *chains, *batches]
    _run_chains(run_task, tasks, budget)
    return [results[position] for position in range(len(blocks))]


@contextmanager
def _if_soon_free(turn: threading.Lock) -> Iterator[None]:
    """Take turns at work on small tensors, unless the disk is so slow that waiting for it side by side pays.

    That work is mostly Python, and threads that hand each other the interpreter at every system call lose time.
    """
    has_turn = turn.acquire(timeout=_TURN_SECONDS)
    try:
        yield
    finally:
        if has_turn:
            turn.release()


def run_reading(
    work: Callable[[T], R],
    tasks: Sequence[T],
    extents_of: Callable[[T], Iterable[Extent]],
    budget: Budget,
    chains: Sequence[Sequence[int]] | None = None,
) -> list[R]:
    """As `run`, with each task's extents fetched ahead of it. The positions in one of `chains` stay on one thread."""

    def known_extents(task: T) -> Iterator[Extent]:
        with if_readable():  # the task reports the damage, when it meets it
            yield from extents_of(task)

    def read(position: int) -> R:
        with ahead.task(position):
            return work(tasks[position])

    if chains is None:
        chains = [[position] for position in range(len(tasks))]
    with ReadAhead(map(known_extents, tasks), budget.read_ahead_bytes) as ahead:
        return _run_chains(read, chains, budget)


def run_requests(work: Callable[[T], R], tasks: Iterable[T], threads: int = MOST_REQUESTS) -> list[R]:
    """As `run`, for tasks that mostly wait for a server."""
    return run(work, tasks, Budget(threads, block_bytes=0))


def _run_chains(work: Callable[[T], R], chains: Sequence[Sequence[T]], budget: Budget) -> list[R]:
    stopped = threading.Event()

    def follow(chain: Sequence[T]) -> list[R]:
        try:
            return [work(task) for task in chain if not stopped.is_set()]
        except BaseException:
            stopped.set()
            raise

    results = run(follow, chains, budget, stopped.set)
    return list(itertools.chain.from_iterable(results))


def _chains(blocks: Sequence[Block], positions: Iterable[int]) -> list[list[int]]:
    """These positions, in lists that each go to one thread."""
    chains: list[list[int]] = []
    for tensor, group in itertools.groupby(positions, key=lambda position: blocks[position].tensor):
        own = list(group)
        if len(own) == 1 or is_in_order(tensor):
            chains.append(own)
        else:
            chains += [[position] for position in own]
    return chains
