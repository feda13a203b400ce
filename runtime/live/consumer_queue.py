"""Handing things from the tick's thread to code that may be slow, stuck or faulty."""

import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")

PATIENCE_S = 2.0  # at the end of a run, for what still waits


class ConsumerQueue(Generic[T]):
    """Calls `consume` on a thread of its own, in order.

    When `room` items wait, the oldest gives way.
    """

    def __init__(self, name: str, consume: Callable[[T], object], room: int) -> None:
        self.name = name
        self._consume = consume
        self._waiting: deque[T] = deque(maxlen=room)
        self._wake = threading.Event()
        self._closing = False
        self.lost = 0
        self.failure: BaseException | None = None  # the first; later items are still handed over
        self._thread = threading.Thread(target=self._work, name=f"limphome-{name}", daemon=True)
        self._thread.start()

    def put(self, item: T) -> None:
        self.lost += len(self._waiting) == self._waiting.maxlen
        self._waiting.append(item)
        self._wake.set()

    def _work(self) -> None:
        closing = False
        while not closing:
            self._wake.wait()
            self._wake.clear()
            closing = self._closing
            while True:
                try:
                    item = self._waiting.popleft()
                except IndexError:
                    break
                try:
                    self._consume(item)
                except BaseException as error:
                    # It is someone else's code, and the run has to hear of it.
                    self.failure = self.failure or error

    def close(self) -> None:
        self._closing = True
        self._wake.set()
        give_up = time.monotonic() + PATIENCE_S
        while self._thread.is_alive() and time.monotonic() < give_up:
            time.sleep(0.001)
        self.lost += len(self._waiting)
        self._waiting.clear()
