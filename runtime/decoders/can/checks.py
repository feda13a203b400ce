"""The checks that a CAN message must pass: a checksum, a counter that moves, and flags."""

from dataclasses import dataclass

from limphome.runtime.blocks import ID_MASK
from limphome.runtime.decoders.can.dbc import Field
from limphome.runtime.decoders.checksums import CHECKSUMS, MAKERS_CHECKSUMS


@dataclass(frozen=True)
class Checks:
    counter: Field | None = None
    checksum: tuple[str, Field] | None = None
    flags: tuple[tuple[Field, tuple[float, ...]], ...] = ()  # each with the values that say "valid"

    def checksum_of(self, frame_id: int, payload: bytes) -> int:
        assert self.checksum is not None
        kind, field = self.checksum
        if kind in MAKERS_CHECKSUMS:
            return MAKERS_CHECKSUMS[kind](frame_id & ID_MASK, payload)
        return CHECKSUMS[kind].of(payload[: field.start // 8] + payload[field.bytes_needed :])
