"""Typed access to a TOML file that a person wrote, with errors that name the file and the key."""

from __future__ import annotations

import re
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any, NoReturn, TypeVar

import tomli

from limphome.runtime.errors import InputError, suggest

T = TypeVar("T")

KIND_NAMES = {str: "text in quotes", bool: "true or false", list: "a list", dict: "a table"}
NUMBERED = re.compile(r"([^{]*)\{(\d{1,4})\.\.(\d{1,4})\}")
MAX_NAMES = 2048


@dataclass(frozen=True)
class TomlTable:
    file: str
    values: dict[str, Any]
    prefix: str = ""
    # A sentence on each key with no effect. All the tables of a file share this list.
    ignored: list[str] = field(default_factory=list)

    @classmethod
    def parse(cls, file: str, content: bytes) -> TomlTable:
        try:
            return cls(file, tomli.loads(content.decode("utf-8-sig")))
        except UnicodeDecodeError as error:
            raise InputError(f"{file} is not UTF-8 text. Save it as UTF-8.") from error
        except (tomli.TOMLDecodeError, RecursionError) as error:
            raise InputError(f"{file} is not valid TOML: {error}.") from error

    def __contains__(self, key: str) -> bool:
        return key in self.values

    def fail(self, key: str, problem: str) -> NoReturn:
        raise InputError(f"{self.file}: {self.prefix}{key}: {problem}")

    def ignore(self, key: str, reason: str) -> None:
        """Note that `key`, if it is given, has no effect.

        This is for files that must load all the same.
        """
        if key in self.values:
            self.ignored.append(f"{self.file}: {self.prefix}{key} has no effect: {reason}")

    def allow(self, *keys: str) -> None:
        for key in self.values:
            if key not in keys:
                self.fail(key, f"unknown key. {suggest(key, keys)}")

    def _raw(self, key: str, default: object) -> Any:
        value = self.values.get(key, default)
        if value is None:
            self.fail(key, "this key is missing.")
        return value

    def get(self, key: str, kind: type[T], default: T | None = None) -> T:
        """Return the value at `key`, which is required unless it has a default."""
        value = self._raw(key, default)
        if not isinstance(value, kind):
            self.fail(key, f"expected {KIND_NAMES[kind]}, found {value!r}.")
        return value

    def number(self, key: str, low: float, high: float, default: float | None = None) -> float:
        value = self._raw(key, default)
        if type(value) not in (int, float) or not low <= value <= high:
            self.fail(key, f"expected a number from {low:g} to {high:g}, found {value!r}.")
        return float(value)

    def whole(self, key: str, low: int, high: int, default: int | None = None) -> int:
        value = self._raw(key, default)
        if type(value) is not int or not low <= value <= high:
            self.fail(key, f"expected a whole number from {low} to {high}, found {value!r}.")
        return value

    def span(self, key: str) -> tuple[float, float]:
        ends = self.get(key, list)
        if (
            len(ends) != 2
            or not all(type(end) in (int, float) for end in ends)
            or not ends[0] <= ends[1]
        ):
            self.fail(
                key, f"expected the lowest and the highest value, such as [0, 250], found {ends!r}."
            )
        return float(ends[0]), float(ends[1])

    def hexadecimal(self, key: str) -> bytes:
        text = self.get(key, str)
        if not re.fullmatch(r"\s*((0[xX])?[0-9A-Fa-f]{2}[\s,]*)+", text):
            self.fail(key, f'expected bytes in hexadecimal, such as "FA 01", found {text!r}.')
        return bytes.fromhex(re.sub(r"0[xX]|,", "", text))

    def one_of(self, key: str, value: str, valid: Collection[str], what: str) -> str:
        if value not in valid:
            self.fail(key, f"there is no {what} {value!r}. {suggest(value, valid)}")
        return value

    def choice(self, key: str, valid: Collection[str], default: str | None = None) -> str:
        """Return one of the `valid` names, which the file may give in any letter case."""
        value = self.get(key, str, default)
        return {name.casefold(): name for name in valid}.get(value.casefold()) or self.one_of(
            key, value, valid, key
        )

    def names(self, key: str) -> tuple[str, ...]:
        """Return a list of at least one name, no two of which differ only in letter case."""
        names = self.get(key, list)
        if not names or not all(isinstance(name, str) and name.strip() for name in names):
            self.fail(key, f"expected a list of names in quotes, found {names!r}.")
        seen = set()
        for name in names:
            if name.casefold() in seen:
                self.fail(key, f"{name!r} is listed twice.")
            seen.add(name.casefold())
        return tuple(names)

    def numbered_names(self, key: str) -> tuple[str, ...]:
        """As `names`, where "px{0..63}" stands for px0 to px63."""
        names: list[str] = []
        for name in self.names(key):
            found = NUMBERED.fullmatch(name)
            names += (
                [f"{found[1]}{n}" for n in range(int(found[2]), int(found[3]) + 1)]
                if found
                else [name]
            )
            if len(names) > MAX_NAMES:
                self.fail(key, f"at most {MAX_NAMES} names may be listed.")
        return TomlTable(self.file, {key: names}, self.prefix).names(key)

    def section(self, key: str) -> TomlTable:
        return TomlTable(self.file, self.get(key, dict, {}), f"{self.prefix}{key}.", self.ignored)

    def sections(self, key: str) -> dict[str, TomlTable]:
        parent = self.section(key)
        return {name: parent.section(name) for name in parent.values}

    def listed(self, key: str) -> list[TomlTable]:
        """Return the tables in a list."""
        by_place = {f"{key}[{place}]": entry for place, entry in enumerate(self.get(key, list, []))}
        return list(
            map(TomlTable(self.file, by_place, self.prefix, self.ignored).section, by_place)
        )
