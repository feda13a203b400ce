"""drive.toml: a drive's group, label, tags and file names."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from datetime import datetime, timezone
from pathlib import Path

from limphome.runtime.common.files import read_bounded
from limphome.runtime.common.toml_table import TomlTable
from limphome.runtime.errors import InputError, check_version
from limphome.runtime.rig.spec import Rig

NOTES_VERSION = 2  # version 1 has one label, and no truth among its files
CONFIG_FILE = "drive.toml"
MAX_NOTES_MB = 1
TRUTH_KEY = "truth"  # the table with the truth of numbers
EPOCH = datetime.fromtimestamp(0, timezone.utc)  # where dates count from, in a drive of logs


@dataclass(frozen=True)
class LogFile:
    path: Path
    time: str | None = None  # the name of its time column
    columns: Mapping[str, str] = field(default_factory=dict)  # by signal
    time_unit: str | None = None
    offset_ns: int = 0  # added to its times
    topic: str | None = None  # in a bag

    def allow_keys(self, kind: str, *keys: str) -> None:
        """Refuse a key under [files] that the reader of this `kind` of file would ignore.

        All obey `offset_s`.
        """
        given = {
            "time": self.time,
            "columns": self.columns,
            "time_unit": self.time_unit,
            "topic": self.topic,
        }
        for key, value in given.items():
            if value and key not in keys:
                raise InputError(
                    f"{self.path} is {kind}, to which `{key}` does not apply. Remove it from "
                    f"{CONFIG_FILE}."
                )

    def _key_for(self, signal: str) -> str:
        return signal if signal in self.columns else signal.rpartition(".")[2]

    def column_for(self, signal: str) -> str | None:
        """Return what `columns` gives for a signal's full name, or for the part after the dot."""
        return self.columns.get(self._key_for(signal))

    def allow_columns(self, signals: Collection[str]) -> None:
        """Refuse a key of `columns` that names none of the signals that the file may feed."""
        unused = sorted(set(self.columns) - set(map(self._key_for, signals)))
        if unused:
            raise InputError(
                f"{self.path} is read for {', '.join(signals)}, so `columns.{unused[0]}` has no "
                f"effect. Remove it from {CONFIG_FILE}, or move it to the entry that feeds it."
            )


@dataclass(frozen=True)
class DriveConfig:
    group: str | None = None
    labels: tuple[str, ...] = ()  # of the whole drive, at most one for each class target
    tags: Mapping[str, str] = field(default_factory=dict)
    files: Mapping[str, list[LogFile]] = field(default_factory=dict)  # by sensor, link or regime
    decode_with: str | None = None  # whose links hold, where a recording's and the rig's differ


def suffix_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def file_named(folder: Path, name: str) -> Path | None:
    """Find a file in any letter case, gzipped or not."""
    found = [path for path in sorted(folder.iterdir()) if path.name.lower() in (name, f"{name}.gz")]
    if len(found) > 1:
        raise InputError(
            f"{folder} has both {found[0].name} and {found[1].name}. Keep one of them there."
        )
    return found[0] if found else None


def files_named(
    folder: Path, config: DriveConfig, name: str, suffixes: Iterable[str]
) -> list[LogFile]:
    """Return the files that drive.toml lists under a name, or else the one with that name."""
    if name in config.files:
        return config.files[name]
    found = [file_named(folder, name.lower() + suffix) for suffix in suffixes]
    paths = list(filter(None, found))
    if len(paths) > 1:
        raise InputError(
            f"{folder} has both {paths[0].name} and {paths[1].name}. Choose under [files] in "
            f"{CONFIG_FILE}."
        )
    return list(map(LogFile, paths))


def read_config(folder: Path, rig: Rig) -> DriveConfig:
    path = file_named(folder, CONFIG_FILE)
    if path is None:
        return DriveConfig()
    top = TomlTable.parse(str(path), read_bounded(path, MAX_NOTES_MB))
    top.allow("version", "group", "label", "tags", "files", "decode_with")
    check_version(top.file, int(top.number("version", 1, 1e6, 1)), NOTES_VERSION)
    files = top.section("files")
    files.allow(*rig.links, *(feed.name for feed in rig.feeds), TRUTH_KEY)
    # TOML reads an unquoted 2026-03-14 as a date and 3 as a number. Both are good names.
    group = str(top.values["group"]) if "group" in top else None
    label = top.values.get("label", [])
    labels = tuple(map(str, label if isinstance(label, list) else [label]))
    tags = {name: str(value) for name, value in top.section("tags").values.items()}
    log_files = {}
    for name, entry in files.values.items():
        items = entry if isinstance(entry, list) else [entry]
        log_files[name] = [_log_file(folder, files, name, item, rig) for item in items]
    decode_with = top.choice("decode_with", ("recording", "rig")) if "decode_with" in top else None
    return DriveConfig(group, labels, tags, log_files, decode_with)


def _log_file(folder: Path, files: TomlTable, name: str, entry: object, rig: Rig) -> LogFile:
    values = entry if isinstance(entry, dict) else {"file": entry}
    section = TomlTable(files.file, values, f"{files.prefix}{name}.")
    section.allow("file", "time", "time_unit", "offset_s", "topic", "columns")
    path = folder / section.get("file", str)
    if not path.exists():
        section.one_of(
            "file",
            section.get("file", str),
            [path.name for path in folder.iterdir()],
            "file",
        )
    columns = section.section("columns")
    signals = [signal for feed in rig.feeds for signal in feed.signals]
    signals += [target.name for target in rig.targets if name == TRUTH_KEY]
    columns.allow(*signals, *(signal.rpartition(".")[2] for signal in signals))
    return LogFile(
        path,
        _name(section, "time") if "time" in section else None,
        {key: _name(columns, key) for key in columns.values},
        section.choice("time_unit", ("s", "ms", "us", "ns")) if "time_unit" in section else None,
        round(section.number("offset_s", -2e9, 2e9, 0) * 1e6) * 1000,
        _name(section, "topic") if "topic" in section else None,
    )


def _name(section: TomlTable, key: str) -> str:
    name = section.get(key, str)
    if not name:
        raise InputError(
            f"{section.file}: {section.prefix}{key} is empty. Give a name, or remove the key."
        )
    return name
