"""A setting that ``with`` blocks choose, which may overlap on several threads."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Generic, TypeVar

_Value = TypeVar("_Value")


class Choices(Generic[_Value]):
    """A thread sees its own innermost open block. A thread without one sees the newest of the process, since
    autograd may run a backward on a thread of its own. Blocks may close in any order."""

    def __init__(self) -> None:
        self.listeners: list[Callable[[], object]] = []
        """Each is called after a block has opened or closed, one change at a time."""
        self._blocks: tuple[tuple[int, _Value], ...] = ()
        self._lock = threading.RLock()
        os.register_at_fork(after_in_child=self._forget_other_threads)

    def current(self) -> _Value | None:
        blocks, thread = self._blocks, threading.get_ident()
        for owner, value in reversed(blocks):
            if owner == thread:
                return value
        return blocks[-1][1] if blocks else None

    def open_values(self) -> list[_Value]:
        """Those of all threads, the oldest first."""
        return [value for _, value in self._blocks]

    @contextmanager
    def choose(self, value: _Value) -> Iterator[None]:
        block = threading.get_ident(), value
        try:
            with self._lock:
                self._change((*self._blocks, block))
            yield
        finally:
            with self._lock:
                self._change(tuple(other for other in self._blocks if other is not block))

    def _change(self, blocks: tuple[tuple[int, _Value], ...]) -> None:
        self._blocks = blocks
        for listener in self.listeners:
            listener()

    def _forget_other_threads(self) -> None:
        # They do not exist in a forked child, so they would never close their blocks or release the lock.
        self._lock = threading.RLock()
        own = tuple(block for block in self._blocks if block[0] == threading.get_ident())
        if len(own) != len(self._blocks):
            self._change(own)
