"""The checksums that a rig can name, for serial frames and for CAN messages."""

import binascii
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from itertools import accumulate


@dataclass(frozen=True)
class Checksum:
    size: int  # in bytes
    of: Callable[[bytes], int]


def _crc(size: int, polynomial: int, start: int, last: int) -> Checksum:
    """One byte wide with the high bit first, or wider with the low bit first."""
    table = list(range(256))
    for _ in range(8):
        if size == 1:
            table = [(entry << 1 ^ polynomial * (entry >> 7)) & 0xFF for entry in table]
        else:
            table = [entry >> 1 ^ polynomial * (entry & 1) for entry in table]
    return Checksum(
        size,
        lambda data: (
            reduce(lambda crc, byte: crc >> 8 ^ table[crc & 0xFF ^ byte], data, start) ^ last
        ),
    )


_HALVINGS = [[8 << power for power in range(count)] for count in range(32)]


def xor8(data: bytes) -> int:
    """Folds the bytes in halves, which is several times quicker than taking them in turn."""
    folded = int.from_bytes(data, "little")
    for bits in _HALVINGS[len(data).bit_length()]:
        folded ^= folded >> bits
    return folded & 0xFF


CHECKSUMS = {
    "none": Checksum(0, lambda _: 0),
    "sum8": Checksum(1, lambda data: sum(data) & 0xFF),
    "sum8-negated": Checksum(1, lambda data: -sum(data) & 0xFF),
    "sum16": Checksum(2, lambda data: sum(data) & 0xFFFF),
    "xor8": Checksum(1, xor8),
    "fletcher16": Checksum(2, lambda data: sum(data) & 0xFF | (sum(accumulate(data)) & 0xFF) << 8),
    "crc8": _crc(1, 0x07, 0, 0),
    "crc8-j1850": _crc(1, 0x1D, 0xFF, 0xFF),
    "crc8-autosar": _crc(1, 0x2F, 0xFF, 0xFF),
    "crc16-xmodem": Checksum(2, lambda data: binascii.crc_hqx(data, 0)),
    "crc16-ccitt-false": Checksum(2, lambda data: binascii.crc_hqx(data, 0xFFFF)),
    "crc16-modbus": _crc(2, 0xA001, 0xFFFF, 0),
    "crc32": Checksum(4, zlib.crc32),
    "crc32-novatel": Checksum(4, lambda data: zlib.crc32(data, 0xFFFFFFFF) ^ 0xFFFFFFFF),
}


def _toyota(number: int, payload: bytes) -> int:
    return (sum(number.to_bytes(4, "big")) + len(payload) + sum(payload[:-1])) & 0xFF


def _honda(number: int, payload: bytes) -> int:
    nibbles = sum(int(digit, 16) for digit in f"{number:x}{payload.hex()[:-1]}")
    return (8 - nibbles + 3 * (number > 0x7FF)) & 0xF


# These take in a frame's ID, and lie at its end.
MAKERS_CHECKSUMS = {"toyota": _toyota, "honda": _honda}
