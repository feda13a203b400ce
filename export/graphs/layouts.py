"""Which subsets get a graph of their own, and which the masked graph serves."""

import logging
from collections.abc import Iterable, Sequence

from onnx import ModelProto

from limphome.export.graphs import subgraphs
from limphome.runtime.common.terminal import progress_bar
from limphome.runtime.errors import InputError
from limphome.runtime.rig.spec import Rig
from limphome.runtime.subsets import MAX_SENSORS_FOR_ALL_SUBSETS, key_subsets, ordered, subset_of

log = logging.getLogger(__name__)


LAYOUTS = ("per-subset", "masked")
MAX_SENSORS_PER_SUBSET = 4
MAX_PER_SUBSET_BYTES = 128 * 2**20


def own_subsets(rig: Rig, layout: str | None, subsets: Iterable[Sequence[str]]) -> list[int] | None:
    """Return the subsets that get their own graph, or None to decide by size."""
    listed = ordered(subset_of(names, rig.sensor_names) for names in subsets)
    if 0 in listed:
        raise InputError("A subset needs at least one sensor.")
    if listed or layout == "masked":
        return listed
    if layout is None:
        return None if len(rig.sensors) <= MAX_SENSORS_PER_SUBSET else []
    if len(rig.sensors) > MAX_SENSORS_FOR_ALL_SUBSETS:
        raise InputError(
            f"{len(rig.sensors)} sensors have too many subsets for a graph each; the limit is "
            f"{MAX_SENSORS_FOR_ALL_SUBSETS} sensors. List the subsets that should have their own."
        )
    return key_subsets(len(rig.sensors))


def checked_subsets(rig: Rig, own: list[int] | None) -> list[int]:
    return ordered([*key_subsets(len(rig.sensors)), *(own or ())])


def tick_graphs(
    masked: ModelProto, rig: Rig, own: list[int] | None
) -> dict[int | None, ModelProto]:
    """Return the graph of each path, with the masked one under None."""
    found: dict[int | None, ModelProto] = {}
    subsets = key_subsets(len(rig.sensors)) if own is None else own
    for subset in progress_bar("Folding", "graph", subsets):
        found[subset] = subgraphs.subset_graph(masked, rig, subset)
        if own is None and sum(graph.ByteSize() for graph in found.values()) > MAX_PER_SUBSET_BYTES:
            log.info(
                "A graph for each subset would take over %d MB, so the layout is masked.",
                MAX_PER_SUBSET_BYTES >> 20,
            )
            found = {}
            break
    if len(found) < 2 ** len(rig.sensors) - 1:
        found[None] = masked
    return found
