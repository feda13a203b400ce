"""JSON Schemas for a recording's channels, with one type a field, as Foxglove needs."""

from collections.abc import Mapping, Sequence
from typing import Any, get_args

from msgspec import inspect

from limphome.runtime.inference.prediction import Answer, Prediction
from limphome.runtime.recording import records
from limphome.runtime.rig.spec import Rig

_PLAIN = {inspect.BoolType: "boolean", inspect.IntType: "integer", inspect.FloatType: "number"}


def schemas_of(rig: Rig) -> dict[str, dict[str, Any]]:
    """Return the schema of each topic that holds JSON."""
    sensors = rig.sensor_names
    keys = {
        "absent": sensors,
        "regimes": [regime.name for regime in rig.regimes],
        "consumed": list(rig.links),
    }
    kinds = {
        records.TICKS_TOPIC: records.TickRecord,
        records.EVENTS_TOPIC: records.Event,
        records.PREDICTIONS_TOPIC: Prediction,
        records.HEALTH_TOPIC: dict[str, records.SensorHealth],
        records.HOST_TOPIC: records.HostState,
    }
    schemas = {
        topic: _schema(inspect.type_info(kind), sensors, keys) for topic, kind in kinds.items()
    }
    answers = {
        info.tag: _schema(info, (), {})
        for info in map(inspect.type_info, get_args(Answer))
        if isinstance(info, inspect.StructType)
    }
    targets = {target.name: answers[target.kind] for target in rig.named_targets}
    schemas[records.PREDICTIONS_TOPIC]["properties"]["targets"]["properties"] = targets
    return schemas


def _schema(
    kind: inspect.Type, own_keys: Sequence[str], keys: Mapping[str, Sequence[str]]
) -> dict[str, Any]:
    match kind:
        case inspect.UnionType():  # with None, which is left out
            return _schema(kind.types[0], own_keys, keys)
        case inspect.ListType():
            return {"type": "array", "items": _schema(kind.item_type, (), keys)}
        case inspect.DictType():
            return {
                "type": "object",
                "properties": dict.fromkeys(own_keys, _schema(kind.value_type, (), keys)),
            }
        case inspect.StructType():
            fields = {
                field.name: _schema(field.type, keys.get(field.name, ()), keys)
                for field in kind.fields
            }
            tag = {kind.tag_field: {"type": "string"}} if kind.tag_field else {}
            return {"type": "object", "properties": tag | fields}
    return {"type": _PLAIN.get(type(kind), "string")}
