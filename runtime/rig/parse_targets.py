"""Reading and checking the targets of a rig file."""

import math
from collections.abc import Mapping

from limphome.runtime.common.toml_table import TomlTable
from limphome.runtime.rig.parse_links import bytes_per_minute_in, frame_of
from limphome.runtime.rig.parse_watched import WatchedParser
from limphome.runtime.rig.targets import SHORT_NAME, ClassTarget, NumberTarget, Target, TensorTarget

MAX_TARGETS = 16
MAX_OUTPUT_VALUES = 2_000_000  # of all targets together, at one tick
TIME_COLUMNS = {"class": ("start", "end"), "number": ("t", "time", "timestamp", "time_s")}


def parse_targets(
    top: TomlTable, named: Mapping[str, TomlTable], watched: WatchedParser
) -> tuple[Target, ...]:
    """Return the target of `[task] classes` if there is one, and then the `named` ones."""
    task = top.section("task")
    targets: list[Target] = []
    if "classes" in task:
        targets.append(_class_target(SHORT_NAME, task, watched, top))
        for name in named:
            if name.casefold() == SHORT_NAME:
                top.fail(f"targets.{name}", "task.classes has this name, so choose another.")
    elif not named:
        task.fail("classes", "this key is missing, and there is no [targets.NAME] table.")
    elif "accuracy_floor" in task or "reference" in top:
        key = "reference" if "reference" in top else "task.accuracy_floor"
        top.fail(key, "this belongs to task.classes. A [targets.NAME] table has its own.")
    for name, section in named.items():
        kind = section.choice("kind", KINDS)
        if name.casefold() in TIME_COLUMNS.get(kind, ()):
            top.fail(
                f"targets.{name}", "its truth's column of times has this name. Choose another."
            )
        targets.append(KINDS[kind](name, section, watched))
    if len(targets) > MAX_TARGETS:
        top.fail("targets", f"there may be at most {MAX_TARGETS}, and there are {len(targets)}.")
    if sum(target.size for target in targets) > MAX_OUTPUT_VALUES:
        top.fail("targets", f"together they may hold at most {MAX_OUTPUT_VALUES:,} values.")
    return tuple(targets)


def _class_target(
    name: str, section: TomlTable, watched: WatchedParser, top: TomlTable | None = None
) -> Target:
    """`top` is given for `[task] classes`, whose reference stands at the top of the file."""
    if top is None:
        section.allow("kind", "classes", "accuracy_floor", "reference")
    classes = section.names("classes")
    if len(classes) < 2:
        section.fail("classes", "a task needs at least two classes.")
    owner = top or section
    reference = None
    if "reference" in owner:
        feed_name = "reference" if top else f"{name}.reference"
        reference = watched.class_reference(feed_name, owner.section("reference"), classes)
    return ClassTarget(
        name=name,
        reference=reference,
        short=top is not None,
        classes=classes,
        accuracy_floor=section.number("accuracy_floor", 0, 1, 0),
    )


def _number_target(name: str, section: TomlTable, watched: WatchedParser) -> Target:
    section.allow("kind", "unit", "max_error", "reference")
    reference = None
    if "reference" in section:
        reference = watched.number_reference(f"{name}.reference", section.section("reference"))
    return NumberTarget(
        name=name,
        reference=reference,
        unit=section.get("unit", str, "").strip(),
        max_error=section.number("max_error", 0, math.inf, math.inf),
    )


def _tensor_target(name: str, section: TomlTable, _: WatchedParser) -> Target:
    section.allow("kind", "shape", "record_mb_per_minute")
    shape = frame_of(section)
    if not shape:
        section.fail("shape", "give the tensor's sizes without the batch, such as [100, 6].")
    return TensorTarget(name=name, shape=shape, bytes_per_minute=bytes_per_minute_in(section))


KINDS = {"class": _class_target, "number": _number_target, "tensor": _tensor_target}
