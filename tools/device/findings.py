"""The result of one of the doctor's checks."""

from dataclasses import dataclass
from typing import Literal

Status = Literal["ok", "note", "fail"]


@dataclass(frozen=True)
class Finding:
    status: Status
    topic: str
    detail: str
    fix: str | None = None  # a shell command; every failure has one
