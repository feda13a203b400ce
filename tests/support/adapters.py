"""Doubles of slcan adapters on pseudo-terminals, after the CANable firmwares' source and Lawicel's
protocol.
"""

import os
import select
import threading
import time
import tty

FRAME = b"t10080700020000000000\r"  # FAST.a is 7
FD_FRAME = b"b10080700020000000000\r"
RATES = (10_000, 20_000, 50_000, 100_000, 125_000, 250_000, 500_000, 750_000, 1_000_000)


class Adapter:
    """While it is on the bus it hears a frame every 10 ms.

    `openings` has its mode and rates, each time it opened.
    """

    frame = FRAME

    def __init__(self, *, left_open=False, delay_s=0):
        self._master, self._slave = os.openpty()
        tty.setraw(self._slave)
        os.set_blocking(self._master, False)
        self.port = os.ttyname(self._slave)
        self.mode = "active" if left_open else None
        self.bitrate = 125_000
        self.data_bitrate = None
        self.openings = []
        self.commands = []
        self._delay_s = delay_s
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._serve)

    def answer(self, command):
        raise NotImplementedError

    def open(self, mode):
        self.mode = mode
        self.openings.append((mode, self.bitrate, self.data_bitrate))

    def _serve(self):
        partial = b""
        while (
            waiting := select.select([self._master], [], [], 0.01)[0]
        ) or not self._stop.is_set():
            if waiting:
                *commands, partial = (partial + os.read(self._master, 4096)).split(b"\r")
                for command in commands:
                    self.commands.append(command)
                    time.sleep(self._delay_s * (command == b"V"))
                    os.write(self._master, self.answer(command))
            elif self.mode:
                os.write(self._master, self.frame)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._stop.set()
        self._thread.join()
        os.close(self._master)
        os.close(self._slave)


class Canable(Adapter):
    """It answers only `V`, and has no `L`.

    `M1` has no effect, since `can_enable` sets normal mode before it starts.
    """

    version = b"9fddea4 github.com/normaldotcom/canable-fw.git\r"

    def answer(self, command):
        if command == b"C":
            self.mode = None
        elif command == b"O" and not self.mode:
            self.open("active")
        elif command[:1] == b"S" and not self.mode and int(command[1:]) < len(RATES):
            self.bitrate = RATES[int(command[1:])]
        return self.version if command == b"V" else b""


class Canable2(Canable):
    version = b"b158aa7 github.com/normaldotcom/canable2.git\r"
    frame = FD_FRAME

    def answer(self, command):
        if command in (b"Y2", b"Y5") and not self.mode:
            self.data_bitrate = int(command[1:]) * 1_000_000
        return super().answer(command)


class Lawicel(Adapter):
    """It answers each command with CR, or refuses it with BEL. Settings need a closed channel."""

    modes = (b"O", b"L")

    def answer(self, command):
        if command == b"V":
            return b"V1013\r"
        if command == b"C" and self.mode:
            self.mode = None
        elif command in self.modes and not self.mode:
            self.open("active" if command == b"O" else "silent")
        elif command[:1] == b"S" and not self.mode and int(command[1:]) < len(RATES):
            self.bitrate = 800_000 if command == b"S7" else RATES[int(command[1:])]
        else:
            return b"\a"
        return b"\r"


class LawicelWithoutListening(Lawicel):
    modes = (b"O",)
