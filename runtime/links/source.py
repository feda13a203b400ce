"""Calling the source plug-in of a push link, and calling it again when it ends, fails or blocks.

A thread that blocks in someone else's code cannot be ended. It is abandoned, and whatever it yields
later is dropped.
"""

import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from limphome.runtime.common import plugins
from limphome.runtime.errors import InputError
from limphome.runtime.links.base import LinkError, UnfitError
from limphome.runtime.rig.spec import PushLink

BEGIN_S = 0.5  # a source that fails within this time never counts as up
MIN_BLOCKED_S = 2.0  # a source that yields nothing for this long has blocked
MIN_STARTING_S = 5.0  # the same, before its first array
BLOCKED_TIMEOUTS = 2  # for slow sensors, either is this many of their timeouts
MAX_CALLS = 8  # under way at once, the abandoned ones included
# More time than this between two checks is a stall of the host, and no fault of the source.
MAX_STEP_S = 0.1


@dataclass(eq=False)
class _Call:
    began_s: float = field(default_factory=time.monotonic)
    arrays: int = 0
    failure: str | None = None  # once its thread has ended


class Source:
    """One call at a time feeds the run.

    While none does, the next that yields its first array takes over.
    """

    def __init__(self, link: PushLink, timeout_s: float, push: Callable[[str, Any], None]) -> None:
        self._link = link
        self._push = push
        self._blocked_s = max(MIN_BLOCKED_S, BLOCKED_TIMEOUTS * timeout_s)
        self._starting_s = max(MIN_STARTING_S, self._blocked_s)
        self._changed = threading.Condition()
        self._calls: list[_Call] = []  # oldest first
        self._feeding: _Call | None = None
        self._closed = False
        self._started = False
        self._arrays = 0  # as of the last check
        self._checked_s = 0.0
        self._silent_s = 0.0

    def start(self) -> None:
        """Return if the source is up, and otherwise raise LinkError.

        The first time, a slow start counts as up.
        """
        try:
            function = plugins.load_plugin(plugins.SOURCES, str(self._link.source))
        except InputError as error:
            raise UnfitError(str(error)) from error
        first = not self._started
        self._started = True
        with self._changed:
            if self._feeding and self._feeding.failure:
                self._feeding = None
            if not self._is_fed():
                newest = self._feeding or self._call_if_due(function)
                self._changed.wait_for(lambda: self._is_fed() or newest.failure, BEGIN_S)
                if not self._is_fed() and (newest.failure or not first):
                    raise LinkError(self._said(newest.failure or "has not yielded an array yet"))
        self._checked_s = time.monotonic()
        self._silent_s = 0.0

    def _is_fed(self) -> bool:
        return bool(self._feeding and self._feeding.arrays)

    def _call_if_due(self, function: plugins.Source) -> _Call:
        """Return a new call, or one that may yet start.

        Each of those is given twice as long as the one before.
        """
        self._calls = [call for call in self._calls if not call.failure]
        starting = [call for call in self._calls if not call.arrays]
        if starting and time.monotonic() - starting[-1].began_s < self._starting_s * 2 ** (
            len(starting) - 1
        ):
            return starting[-1]
        if len(self._calls) == MAX_CALLS:
            raise UnfitError(
                self._said(
                    f"is blocked in {MAX_CALLS} calls, and is not called again until one returns"
                )
            )
        call = _Call()
        name = f"limphome-{self._link.name}"
        threading.Thread(target=self._work, args=(function, call), name=name, daemon=True).start()
        self._calls.append(call)
        return call

    def _work(self, function: plugins.Source, call: _Call) -> None:
        failure = "has ended"
        try:
            self._feed(function(**self._link.options), call)
        except BaseException as error:  # it is someone else's code, and the run has to hear of it
            failure = f"has failed: {error!r}"
        with self._changed:
            call.failure = failure
            self._changed.notify_all()

    def _feed(self, arrays: Iterable[tuple[str, Any]], call: _Call) -> None:
        for sensor, values in arrays:
            with self._changed:
                if not (call.arrays or self._feeding or self._closed):
                    self._feeding = call
                if self._feeding is not call:
                    return
            overdue = not call.arrays and time.monotonic() - call.began_s > self._starting_s
            if not overdue:  # or it may be as old as the call
                self._push(sensor, values)
            with self._changed:
                call.arrays += 1
                self._changed.notify_all()

    def failure(self) -> str | None:
        """Say why the source no longer feeds the run, if it does not.

        Call this often: it times the silences.
        """
        call = self._feeding or self._calls[-1]
        now_s = time.monotonic()
        self._silent_s += min(now_s - self._checked_s, MAX_STEP_S)
        self._checked_s = now_s
        if call.arrays != self._arrays:
            self._arrays = call.arrays
            self._silent_s = 0.0
        if call.failure:
            return self._said(call.failure)
        limit_s = self._blocked_s if call.arrays else self._starting_s
        if self._silent_s < limit_s:
            return None
        with self._changed:
            self._feeding = None
        return self._said(f"has yielded nothing for {limit_s:g} s")

    def _said(self, what: str) -> str:
        return f"the source {self._link.source} {what}."

    def close(self) -> None:
        """Let no call feed the run any more, without waiting for one."""
        with self._changed:
            self._closed = True
            self._feeding = None
