"""What installed packages add through entry points.

A rig can only name these, so it cannot bring code of its own.
"""

from collections.abc import Callable, Iterable
from importlib.metadata import entry_points
from typing import Any

from limphome.runtime.errors import InputError, suggest

PROTOCOLS = "limphome.protocols"
SOURCES = "limphome.sources"

# Given a link's options, yields a sensor's name and an array.
Source = Callable[..., Iterable[tuple[str, Any]]]


def plugin_names(group: str) -> list[str]:
    return sorted(entry_points(group=group).names)


def load_plugin(group: str, name: str) -> Any:
    for found in entry_points(group=group, name=name):
        try:
            return found.load()
        except Exception as error:  # it is someone else's code
            raise InputError(f"The plug-in {name!r} cannot be loaded: {error!r}.") from error
    known = plugin_names(group)
    hint = suggest(name, known) if known else ""
    raise InputError(
        f"No installed package has {name!r} among its {group} entry points. {hint}".strip()
    )
