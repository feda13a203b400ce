"""Playing a drive over pseudo-terminals."""

from limphome.tools.player.player import Player

__all__ = ["Player"]
