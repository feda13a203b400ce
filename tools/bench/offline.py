"""Logs, replay, the audit's table and single windows, each beside its alternative."""

import dataclasses
import json
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import asammdf
import can
import numpy as np
import torch

from limphome.calibration.auditing.collect.answers import SubsetScorer
from limphome.runtime.blocks import Samples
from limphome.runtime.core.decoding import make_decoder
from limphome.runtime.core.health.states import State
from limphome.runtime.core.pipeline import Step
from limphome.runtime.core.windows import Windows
from limphome.runtime.drives.drive import Drive
from limphome.runtime.inference.backends.selection import open_backend
from limphome.runtime.inference.bundle import input_name
from limphome.runtime.inference.kinds.classes import softmax
from limphome.runtime.inference.predictor import Predictor
from limphome.runtime.subsets import key_subsets, mask_of
from limphome.tools.bench import glue
from limphome.tools.bench.cases import Case, write_drive
from limphome.tools.bench.timing import LIMPHOME, Row, agree, faster, output_of, race, seconds

MF4_MINUTES = 10  # python-can takes long to write one
CALLS = 200
SWITCHES = 20
TICK_S = 0.01


def _decoded(case: Case, drive: Path) -> list[list[Samples]]:
    decoder = make_decoder(case.bundle.rig, "bus")
    return [
        decoder.decode(block.packets["bus"]) for block in Drive(drive, case.bundle.rig).read()[1]
    ]


def _values(case: Case, blocks: list[list[Samples]]) -> list[Any]:
    found = {
        samples.signals: samples.values
        for samples in Samples.by_message([samples for block in blocks for samples in block])
    }
    return [found[sensor.signals] for sensor in case.bundle.rig.sensors]


def candump(case: Case, drive: Path) -> Iterator[Row]:
    theirs = glue.Glue(case.bundle.folder)

    def decode() -> list[list[float]]:
        columns: list[list[float]] = [[] for _ in case.traffic.sensors]
        with can.CanutilsLogReader(drive / "bus.log") as frames:
            for _, sensor, row in theirs.rows(frames):
                columns[sensor] += row
        return columns

    times, (columns, blocks) = race(decode, lambda: _decoded(case, drive))
    agree(
        "candump",
        all(np.allclose(a, b.ravel()) for a, b in zip(columns, _values(case, blocks), strict=True)),
    )
    yield faster("candump log to signals, against python-can and cantools", times[0], times[1], 20)


def mf4(case: Case, minutes: float) -> Iterator[Row]:
    import canmatrix.formats

    drive = write_drive(case.folder / "mf4", case.traffic, min(minutes, MF4_MINUTES))
    with (
        can.CanutilsLogReader(drive / "bus.log") as frames,
        can.MF4Writer(drive / "bus.mf4") as writer,
    ):
        for frame in frames:
            frame.channel = 1
            writer(frame)
    (drive / "bus.log").unlink()
    names = [name for sensor in case.bundle.rig.sensors for name in sensor.signals]
    database = canmatrix.formats.loadp_flat(str(case.folder / "bus.dbc"))
    for frame in list(database.frames):  # so that it decodes the same signals and no more
        frame.signals = [
            signal for signal in frame.signals if f"{frame.name}.{signal.name}" in names
        ]
        if not frame.signals:
            database.remove_frame(frame)

    def extract() -> list[Any]:
        with (
            asammdf.MDF(drive / "bus.mf4") as file,
            file.extract_bus_logging({"CAN": [(database, 0)]}) as found,
        ):
            return [
                signal.samples for signal in found.select(names, ignore_value2text_conversions=True)
            ]

    times, (columns, blocks) = race(extract, lambda: _decoded(case, drive))
    ours = [column for values in _values(case, blocks) for column in values.T]
    agree("MF4", all(np.allclose(a, b) for a, b in zip(columns, ours, strict=True)))
    yield faster("MF4 to signals, against asammdf", times[0], times[1], 1)


def replay(case: Case, drive: Path) -> Iterator[Row]:
    times, outputs = race(
        lambda: output_of([sys.executable, glue.__file__, case.bundle.folder, drive / "bus.log"]),
        lambda: output_of(
            [*LIMPHOME, "replay", case.bundle.folder, drive, "--jsonl", "--backend=onnxruntime"]
        ),
    )
    pairs = zip(*(map(json.loads, output.splitlines()) for output in outputs), strict=False)
    compared = [
        a["label"] == b["label"]
        for a, b in pairs
        if not b["absent"] and abs(b["confidence"] - 0.5) > 1e-4
    ]
    agree("replay", compared and all(compared))
    yield faster("replay, whole process, against the glue", times[0], times[1], 5)


def _minute(case: Case) -> Step:
    return next(Drive(case.folder / "minute", case.bundle.rig).steps()[1])


def audit_table(case: Case) -> Iterator[Row]:
    step = _minute(case)
    subsets = key_subsets(count := len(case.traffic.sensors))
    with open_backend(case.bundle, "onnxruntime") as backend:
        scorer = SubsetScorer(backend, subsets, scores={})
        (assessor,) = scorer.assessors.values()
        whole = step.present.all(axis=1)
        windows = [
            Windows(window.rows, window.starts[whole], window.length) for window in step.windows
        ]
        times, (theirs, ours) = race(
            lambda: [
                scorer.infer(np.full((1, whole.sum()), subset), windows).estimates(assessor)[0]
                for subset in subsets
            ],
            lambda: scorer.of_subsets(step.present[whole], windows).estimates(assessor)[1:],
        )
    agree(
        "the audit's table",
        all(np.allclose(a.values, b.values) for a, b in zip(theirs, ours, strict=True)),
    )
    if count >= 5:
        yield faster(
            "audit table of 31 subsets, against a batched pass for each", times[0], times[1], 5
        )


def _one_tick(step: Step, subset: int) -> Step:
    states = np.where(mask_of(subset, len(step.windows)), State.PRESENT, State.TIMEOUT)[None]
    windows = [
        Windows(window.one(-1).T.copy(), np.zeros(1, np.int64), window.length)
        for window in step.windows
    ]
    block = dataclasses.replace(step.block, ticks_ns=step.block.ticks_ns[-1:])
    return dataclasses.replace(
        step, block=block, states=states, bands=step.bands[-1:], windows=windows
    )


def _repeated(call: Callable[[], Any]) -> Callable[[], Any]:
    return lambda: [call() for _ in range(CALLS)][-1]


def windows(case: Case) -> Iterator[Row]:
    rig = case.bundle.rig
    minute = _minute(case)
    masked = glue.Glue(case.bundle.folder).session
    full, half = (_one_tick(minute, subset) for subset in (2 ** len(rig.sensors) - 1, case.half))
    temperatures = {tuple(fit.sensors): fit.temperature for fit in case.bundle.calibration.subsets}
    threads = torch.get_num_threads()
    torch.set_num_threads(1)

    def inputs(step: Step) -> list[Any]:
        return [
            *(window.one(0)[None].copy() for window in step.windows),
            step.present.astype(np.float32),
        ]

    def eager() -> Any:
        with torch.inference_mode():
            return (
                case.model(*map(torch.from_numpy, inputs(full))) / temperatures[rig.sensor_names]
            ).softmax(1)

    names = [*map(input_name, rig.sensors), "present"]
    left = tuple(np.array(rig.sensor_names)[half.present[0]])

    def guarded() -> Any:
        return softmax(
            masked.run(None, dict(zip(names, inputs(half), strict=True)))[0], temperatures[left]
        )

    with open_backend(case.bundle, "onnxruntime") as backend:
        predictor = Predictor(rig, backend, case.bundle.calibration)
        for theirs, step, work, target in (
            (eager, full, "one window, against eager PyTorch", 2.5),
            (guarded, half, "one window with half the sensors gone, against the masked graph", 1.5),
        ):
            times, (probs, found) = race(
                _repeated(theirs), _repeated(partial(predictor.predict, step))
            )
            agree(work, np.allclose(probs[0], found[0].probs, atol=1e-4))
            yield faster(work, times[0] / CALLS, times[1] / CALLS, target)
        yield _switches(predictor, [full, half])
    torch.set_num_threads(threads)


def _switches(predictor: Predictor, steps: Sequence[Step]) -> Row:
    """At 100 ticks a second, with a change of path every ten."""
    taken = np.empty((SWITCHES, len(steps), 10))
    for turn, path, tick in np.ndindex(taken.shape):
        time.sleep(TICK_S)
        began = time.perf_counter()
        predictor.predict(steps[path])
        taken[turn, path, tick] = time.perf_counter() - began
    first = np.median(taken[:, :, 0], axis=0)
    usual = np.median(taken[:, :, 1:], axis=(0, 2))
    worst = (first / usual).argmax()
    measured = f"{seconds(first[worst])} / {seconds(usual[worst])}"
    return Row(
        "first tick on a new path, over that path's median",
        measured,
        (first / usual)[worst],
        1.5,
        at_most=True,
    )
