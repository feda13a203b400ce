"""The states of a sensor."""

from enum import IntEnum


class State(IntEnum):
    """The numbers run from 0 with no hole, since they index lists."""

    PRESENT = 0
    STARTING = 1
    TIMEOUT = 2
    LINK_DOWN = 3
    INVALID = 4
    RATE = 5
    REFILLING = 6
    FROZEN = 7
    UNRECORDED = 8  # in a recording that lacks some of its window

    @property
    def is_outage(self) -> bool:
        """Whether the sensor is known to be absent. That includes one that is still starting."""
        return self not in (State.PRESENT, State.UNRECORDED)

    @property
    def word(self) -> str:
        return self.name.lower()

    @classmethod
    def of_word(cls, word: str) -> "State":
        return cls[word.upper()]
