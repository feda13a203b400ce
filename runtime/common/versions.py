"""The version and the hash of a stored file."""

import hashlib
from typing import TypeVar

import msgspec

from limphome.runtime.errors import InputError, check_version

T = TypeVar("T")


class Versioned(msgspec.Struct, frozen=True):
    version: int


def sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def decode_versioned(content: bytes | str, kind: type[T], what: str, newest: int) -> T:
    """Read JSON that carries a format version. `what` names its owner, for messages."""
    try:
        check_version(what, msgspec.json.decode(content, type=Versioned).version, newest)
        return msgspec.json.decode(content, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise InputError(f"{what} is damaged: {error}.") from error
