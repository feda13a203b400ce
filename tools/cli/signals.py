"""What Ctrl-C, a service manager's stop and a closed terminal do to a command."""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Iterator

GRACE_S = 2.0


class Interrupted(KeyboardInterrupt):
    """A signal has ended the command.

    Like Ctrl-C, it passes every handler of errors, and runs all clean-up.
    """

    def __init__(self, number: int) -> None:
        self.exit_status = 128 + number


class Signals:
    """A signal interrupts the command, until that asks for its `stop` event to be set instead."""

    def __init__(self) -> None:
        self.stop = threading.Event()
        self._stops_gently = False
        self._handled = False

    def stop_gently(self) -> None:
        """Call this once the command watches `stop`, and has something to finish."""
        self._stops_gently = True

    def _handle(self, number: int, _frame: object) -> None:
        self._handled = True
        self.stop.set()
        if not self._stops_gently:
            raise Interrupted(number)

    def _end_if_unhandled(self, wakeups: int) -> None:
        """End the process if a signal goes unhandled.

        Python runs no handler during a call into a library, and building an engine is such a call.
        """
        while numbers := os.read(wakeups, 1):
            time.sleep(GRACE_S)
            if not (self._handled or self._stops_gently):
                os._exit(Interrupted(numbers[0]).exit_status)
        os.close(wakeups)

    @contextlib.contextmanager
    def handled(self) -> Iterator[None]:
        """Only the main thread can take signals, so on any other this does nothing."""
        with contextlib.ExitStack() as stack:
            if threading.current_thread() is threading.main_thread():
                self._install(stack)
            yield

    def _install(self, stack: contextlib.ExitStack) -> None:
        read_end, write_end = os.pipe()
        os.set_blocking(write_end, False)
        stack.callback(os.close, write_end)
        stack.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(write_end))
        threading.Thread(
            target=self._end_if_unhandled, args=(read_end,), name="limphome-signals", daemon=True
        ).start()
        numbers = [signal.SIGINT, signal.SIGTERM]
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as it is under nohup
            numbers.append(signal.SIGHUP)
        for number in numbers:
            stack.callback(signal.signal, number, signal.signal(number, self._handle))
