"""Running reads on threads before their results are needed."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import TypeVar

A = TypeVar("A")
B = TypeVar("B")


def read_ahead(function: Callable[[A], B], items: Iterable[A], threads: int = 16) -> Iterator[B]:
    """Like `map`, but with a bounded number of calls running ahead on threads."""
    from concurrent.futures import ThreadPoolExecutor

    remaining = iter(items)
    with ThreadPoolExecutor(threads) as pool:
        running = deque(pool.submit(function, a) for a in islice(remaining, threads))
        while running:
            yield running.popleft().result()
            running.extend(pool.submit(function, a) for a in islice(remaining, 1))
