"""Runs tasks on a budget's threads, and stops them all at the first error."""

import itertools
import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from bridge.core.blocks import Block
from bridge.core.budget import Budget
from bridge.core.tensor import roots

T = TypeVar("T")
R = TypeVar("R")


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


def run_blocks(work: Callable[[Block], R], blocks: Sequence[Block], budget: Budget) -> list[R]:
    """As `run`, but the blocks of a tensor that is best read in order stay on one thread."""
    stopped = threading.Event()

    def follow(chain: list[Block]) -> list[R]:
        try:
            return [work(block) for block in chain if not stopped.is_set()]
        except BaseException:
            stopped.set()
            raise

    results = run(follow, _chains(blocks), budget, stopped.set)
    return list(itertools.chain.from_iterable(results))


def _chains(blocks: Sequence[Block]) -> list[list[Block]]:
    """The blocks in lists that each go to one thread."""
    chains: list[list[Block]] = []
    for tensor, group in itertools.groupby(blocks, key=lambda block: block.tensor):
        if all(root.in_order for root in roots(tensor)):
            chains.append(list(group))
        else:
            chains += [[block] for block in group]
    return chains
