"""Decode, rows, health and windows in one step, for live runs, replay, training and audits alike.

The core is given its data and its times. It reads no clock and does no I/O, and how the data is cut
into blocks never changes the result.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from limphome.runtime.blocks import Block, Packets, Samples
from limphome.runtime.common.types import Bools, Doubles, Ints
from limphome.runtime.core.decoding import make_decoder
from limphome.runtime.core.faults import Fault, Injector
from limphome.runtime.core.health.machine import Health
from limphome.runtime.core.health.stalls import backdate_stalled_rows, drop_stall_transitions
from limphome.runtime.core.health.states import State
from limphome.runtime.core.plugin_decoder import Report, warn
from limphome.runtime.core.rows import Rows, SensorRows
from limphome.runtime.core.watched import SignalFollower
from limphome.runtime.core.windows import WindowCutter, Windows
from limphome.runtime.rig.feeds import Feed
from limphome.runtime.rig.spec import Rig


@dataclass(frozen=True)
class Change:
    t_ns: int
    sensor: str
    state: State


@dataclass(slots=True)
class Step:
    """What the core made of one block. Sensors and regimes are in the rig's order."""

    block: Block
    states: Ints  # [ticks, sensors], each a State
    bands: Ints  # [ticks, regimes]
    windows: Sequence[Windows]
    arrivals: Sequence[SensorRows]
    changes: Sequence[Change]
    # The truth at each tick, for the targets that have a reference signal.
    references: Mapping[str, Doubles]

    @property
    def present(self) -> Bools:
        present: Bools = self.states == State.PRESENT.value
        return present


class Core:
    def __init__(
        self, rig: Rig, start_ns: int = 0, faults: Sequence[Fault] = (), report: Report = warn
    ) -> None:
        """`report` is told when a plug-in protocol fails."""
        self._report = report
        self._rig = rig
        self._until_ns = start_ns
        self._injectors = [
            [Injector(fault, sensor, start_ns) for fault in faults if fault.sensor == sensor.name]
            for sensor in rig.sensors
        ]
        self._begin(start_ns, State.STARTING)

    def _begin(self, start_ns: int, state: State) -> None:
        rig = self._rig
        self._decoders = {
            name: make_decoder(rig, name, self._report)
            for name in rig.links
            if rig.signals_on(name)
        }
        self._rows = [Rows(sensor) for sensor in rig.sensors]
        self._cutters = [WindowCutter(sensor) for sensor in rig.sensors]
        self._health = [Health(sensor, start_ns, state) for sensor in rig.sensors]
        self._regimes = [(regime, SignalFollower(regime)) for regime in rig.regimes]
        self._references = [
            (target, target.reference, SignalFollower(target.reference))
            for target in rig.targets
            if target.reference
        ]

    def _pass_gap(self, until_ns: int) -> list[Change]:
        """Nothing from before a gap in a recording is joined to what comes after it."""
        sensors = zip(self._rig.sensor_names, self._health, strict=True)
        lost = [
            Change(self._until_ns, name, State.UNRECORDED)
            for name, old in sensors
            if old.state != State.UNRECORDED
        ]
        self._begin(until_ns, State.UNRECORDED)
        for decoder in self._decoders.values():
            decoder.opened(until_ns)
        return lost

    def step(self, block: Block) -> Step:
        changes = self._pass_gap(block.until_ns) if block.gap else []
        ticks_ns = block.ticks_ns
        self._until_ns = block.until_ns
        decoded = {link: self._decode(link, block) for link in self._decoders}

        def messages_for(feed: Feed) -> Sequence[Samples]:
            return block.samples.get(feed.key) or decoded[feed.link]

        states = np.zeros((len(ticks_ns), len(self._rig.sensors)), np.int64)
        all_windows = []
        all_arrivals = []
        for index, sensor in enumerate(self._rig.sensors):
            messages = messages_for(sensor)
            for injector in self._injectors[index]:
                messages = injector.apply(messages, block.until_ns)
            arrivals, made_ns = backdate_stalled_rows(
                sensor, self._rows[index].add(messages), block.stalls_ns
            )
            windows, oldest_ns = self._cutters[index].add(arrivals, made_ns, ticks_ns)
            health = self._health[index]
            before = health.state
            if before:
                states[:, index] = before
            link_events = [event for event in block.link_events if event.link == sensor.link]
            change_ns, after = health.advance(arrivals, oldest_ns, link_events, block.until_ns)
            if len(change_ns):
                change_ns, after = drop_stall_transitions(before, change_ns, after, block.stalls_ns)
                states[:, index] = np.concatenate(([before], after))[
                    change_ns.searchsorted(ticks_ns, "right")
                ]
                changes += [
                    Change(int(t), sensor.name, State(s))
                    for t, s in zip(change_ns, after, strict=True)
                ]
            all_windows.append(windows)
            all_arrivals.append(arrivals)
        bands = np.empty((len(ticks_ns), len(self._regimes)), np.int64)
        for index, (regime, follower) in enumerate(self._regimes):
            bands[:, index] = regime.bands_of(follower.at(ticks_ns, messages_for(regime)))
        changes.sort(key=lambda change: change.t_ns)
        references = {
            target.name: target.truth_of(follower.at(ticks_ns, messages_for(feed)))
            for target, feed, follower in self._references
        }
        return Step(block, states, bands, all_windows, all_arrivals, changes, references)

    def _decode(self, link: str, block: Block) -> list[Samples]:
        decoder = self._decoders[link]
        packets = block.packets.get(link) or Packets.of([])
        decoded: list[Samples] = []
        for event in block.link_events:
            if event.link == link and event.up:
                before, packets = packets.split(int(packets.t_ns.searchsorted(event.t_ns)))
                decoded += decoder.decode(before)
                decoder.opened(event.t_ns)
        if not decoded:
            return decoder.decode(packets) if packets else []
        return Samples.by_message(decoded + decoder.decode(packets))
