"""Which of a file's inputs takes which sensor, and which of its outputs gives which target."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from onnx import GraphProto, ValueInfoProto

from limphome.export.onnx_files.ports import Input, describe, input_for
from limphome.runtime.errors import InputError, suggest
from limphome.runtime.inference.bundle import PRESENT_INPUT
from limphome.runtime.rig.feeds import Sensor


@dataclass(frozen=True)
class _Side:
    """The words in which messages speak of inputs, or of outputs."""

    port: str
    role: str


INPUTS = _Side("input", "sensor")
OUTPUTS = _Side("output", "target")


def match_inputs(
    graph: GraphProto, sensors: Sequence[Sensor], given: Mapping[str, str]
) -> tuple[list[Input], Input | None]:
    """Return the input of each sensor, and that for `present` if there is one."""
    names = [sensor.name for sensor in sensors]
    if PRESENT_INPUT in names:
        raise InputError(f"Rename the sensor {PRESENT_INPUT}: that is the name of the mask.")
    aliases = {name: name for name in (*names, PRESENT_INPUT)}
    # `present` is never paired for being left over: a mask with another name may be inverted.
    matched = _match(graph.input, aliases, names, given, INPUTS)
    unused = [value.name for value in graph.input if value not in matched.values()]
    if unused:
        raise InputError(
            f"Nothing in the rig matches the model's input {unused[0]}. "
            f"{_listing(graph.input, INPUTS)} If it is 1 for each sensor that is present, add "
            f"--input {unused[0]}={PRESENT_INPUT}. Otherwise export the model without it."
        )
    windows = [
        input_for(matched[sensor.name], sensor.name, sensor.input_shape, _has_rows_axis(sensor))
        for sensor in sensors
    ]
    if PRESENT_INPUT not in matched:
        return windows, None
    return windows, input_for(matched[PRESENT_INPUT], PRESENT_INPUT, (len(sensors),), False)


def match_outputs(
    graph: GraphProto, targets: Mapping[str, str], given: Mapping[str, str]
) -> list[ValueInfoProto]:
    """Return the output of each target. `targets` gives each a second name to go by."""
    matched = _match(graph.output, targets, list(targets), given, OUTPUTS)
    return [matched[target] for target in targets]


def _has_rows_axis(sensor: Sensor) -> bool:
    return sensor.input_shape != sensor.row_shape


def _match(
    values: Sequence[ValueInfoProto],
    aliases: Mapping[str, str],
    required: Sequence[str],
    given: Mapping[str, str],
    side: _Side,
) -> dict[str, ValueInfoProto]:
    """Match by each role's own name, however it is spelt, and only then by its alias."""
    roles = list(aliases)
    _check_given(values, roles, given, side)
    free = {value.name: value for value in values}
    matched = {role: free.pop(name) for name, role in given.items()}
    for names in ({role: role for role in roles}, aliases):
        for spelling, role in itertools.product((str, str.casefold, _without_prefix), names):
            found = [name for name in free if spelling(name) == spelling(names[role])]
            if role not in matched and len(found) == 1:
                matched[role] = free.pop(found[0])
    missing = [role for role in required if role not in matched]
    if len(missing) == len(free) == 1:
        matched[missing.pop()] = free.popitem()[1]
    if missing:
        options = " ".join(f"--{side.port} NAME={role}" for role in missing)
        raise InputError(
            f"No {side.port} of the model is named after the {side.role} {' or '.join(missing)}. "
            f"{_listing(values, side)} Say which is which with {options}."
        )
    return matched


def _without_prefix(name: str) -> str:
    return name.casefold().removeprefix("in_")


def _check_given(
    values: Sequence[ValueInfoProto],
    roles: Sequence[str],
    given: Mapping[str, str],
    side: _Side,
) -> None:
    for name, role in given.items():
        option = f"--{side.port} {name}={role}"
        if name not in [value.name for value in values]:
            raise InputError(
                f"{option}: the model has no {side.port} {name}. {_listing(values, side)}"
            )
        if role not in roles:
            raise InputError(f"{option}: the rig has no {side.role} {role}. {suggest(role, roles)}")
        if list(given.values()).count(role) > 1:
            raise InputError(f"{option}: another {side.port} is also given for {role}.")


def _listing(values: Sequence[ValueInfoProto], side: _Side) -> str:
    return f"Its {side.port}s are {', '.join(map(describe, values)) or 'none'}."
