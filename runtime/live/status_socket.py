"""Asking a run how it stands, over a Unix socket that is on no disk and goes when the run does."""

import contextlib
import dataclasses
import os
import re
import socket
import struct
import threading
import time
import uuid
from pathlib import Path

import msgspec

from limphome.runtime.common.types import PathLike
from limphome.runtime.errors import CheckError, InputError
from limphome.runtime.live.monitor import Status

PREFIX = "limphome-status-"
TIMEOUT_S = 2.0
MAX_BYTES = 2**22
_PEER = struct.Struct("iII")


def _peer(connection: socket.socket) -> tuple[int, int]:
    """Return the process and the user at the other end."""
    pid, user, _ = _PEER.unpack(
        connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _PEER.size)
    )
    return pid, user


class StatusServer:
    """Answers only its own user and root, and reads nothing."""

    def __init__(self) -> None:
        self._latest: tuple[Status, float] | None = None
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.bind(f"\0{PREFIX}{uuid.uuid4().hex}")
        self._socket.listen()
        self._thread = threading.Thread(target=self._serve, name="limphome-status", daemon=True)

    def publish(self, status: Status) -> None:
        first = self._latest is None
        self._latest = (status, time.monotonic())
        if first:
            self._thread.start()

    def _serve(self) -> None:
        with contextlib.suppress(OSError):  # once it is closed
            while True:
                with self._socket.accept()[0] as connection, contextlib.suppress(OSError):
                    connection.settimeout(TIMEOUT_S)
                    if self._latest and _peer(connection)[1] in (0, os.geteuid()):
                        aged = dataclasses.replace(
                            self._latest[0], age_s=round(time.monotonic() - self._latest[1], 3)
                        )
                        connection.sendall(msgspec.json.encode(aged))

    def close(self) -> None:
        with self._socket:
            self._socket.shutdown(socket.SHUT_RDWR)


def status(drive: PathLike | None = None) -> list[Status]:
    """Return how each run on this machine stands, or each that records in or under `drive`."""
    listed = Path("/proc/net/unix").read_text(errors="replace")
    answers = []
    problems = []
    for name in sorted(set(re.findall(rf"(?m) @({PREFIX}[0-9a-f]{{32}})$", listed))):
        try:
            answers += _ask(name)
        except (CheckError, InputError) as error:
            problems.append(error)
    wanted = None if drive is None else Path(drive).resolve()
    found = [
        answer
        for answer in answers
        if wanted in (None, Path(answer.drive), *Path(answer.drive).parents)
    ]
    stuck = [problem for problem in problems if isinstance(problem, CheckError) and drive is None]
    if stuck or (problems and not found):
        raise (stuck or problems)[0]
    return sorted(found, key=lambda answer: answer.pid)


def _ask(name: str) -> list[Status]:
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(TIMEOUT_S)
        pid = None
        try:
            connection.connect(f"\0{name}")
            pid, user = _peer(connection)
            if os.geteuid() not in (0, user):
                raise InputError(f"The run in process {pid} is another user's. Ask with sudo.")
            with connection.makefile("rb") as answer:
                content = answer.read(MAX_BYTES)
            return [msgspec.json.decode(content, type=Status)] if content else []
        except ConnectionError:  # like no content, a sign that it has just ended
            return []
        except (OSError, msgspec.DecodeError) as error:
            raise CheckError(
                f"The run in process {pid} does not answer: it is stopped or stuck."
            ) from error
