"""The limits that the rules of health have learned, which are stored beside a rig's file."""

import dataclasses
from collections.abc import Mapping

import msgspec

from limphome.runtime.common.files import json_file
from limphome.runtime.common.versions import Versioned, decode_versioned
from limphome.runtime.rig.feeds import FrozenLimit, Sensor

LIMITS_FILE = "limits.json"
LIMITS_VERSION = 1


class SensorLimits(msgspec.Struct, frozen=True, omit_defaults=True):
    """A field for each rule that learns a limit."""

    frozen: FrozenLimit | None = None

    @classmethod
    def of(cls, sensor: Sensor) -> "SensorLimits":
        return cls(sensor.frozen_limit)

    def filled_into(self, sensor: Sensor) -> Sensor:
        """A limit that the sensor already has stays."""
        return dataclasses.replace(sensor, frozen_limit=sensor.frozen_limit or self.frozen)


class _Stored(Versioned, frozen=True):
    sensors: dict[str, SensorLimits]


def encode_limits(limits: Mapping[str, SensorLimits]) -> bytes:
    # JSON has no infinity. Only the rig's own file sets such a limit, and it keeps that itself.
    finite = {
        name: own
        for name, own in limits.items()
        if own.frozen and own.frozen.seconds < float("inf")
    }
    return json_file(_Stored(LIMITS_VERSION, finite))


def decode_limits(content: bytes, where: str) -> dict[str, SensorLimits]:
    return decode_versioned(content, _Stored, f"{where}: {LIMITS_FILE}", LIMITS_VERSION).sensors
