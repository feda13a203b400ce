"""The built-in serial protocols, by the name that a rig gives them."""

from limphome.runtime.decoders.base import SerialProtocol
from limphome.runtime.decoders.serial.binary import Binary
from limphome.runtime.decoders.serial.lines import Lines
from limphome.runtime.decoders.serial.nmea import Nmea
from limphome.runtime.decoders.serial.ubx import Ubx

SERIAL_PROTOCOLS: dict[str, type[SerialProtocol]] = {
    "lines": Lines,
    "nmea": Nmea,
    "ubx": Ubx,
    "binary": Binary,
}
