"""What users write today, written fairly: python-can, cantools and ONNX Runtime.

It skips unwanted IDs before decoding, keeps ring buffers, and calls the same masked graph once a
tick. It has no health checks and no calibration. It imports nothing of Limphome's, and as a script
replays a log to JSON lines.
"""

import json
import os
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import can
import cantools
import numpy as np
import onnxruntime
import tomli


class Glue:
    def __init__(self, bundle: Path) -> None:
        rig = tomli.loads((bundle / "rig.toml").read_text())
        (link,) = rig["links"].values()
        database: Any = cantools.database.load_file(bundle / link["dbc"])
        self.tick_hz = rig["task"]["tick_hz"]
        self._classes = rig["task"]["classes"]
        self._wanted: dict[int, tuple[int, Any, list[str]]] = {}
        self._names = [f"in_{name}" for name in rig["sensors"]]
        self._rings = []
        for index, sensor in enumerate(rig["sensors"].values()):
            message = database.get_message_by_name(sensor["signals"][0].partition(".")[0])
            self._wanted[message.frame_id] = (
                index,
                message,
                [name.partition(".")[2] for name in sensor["signals"]],
            )
            rows = round(rig["task"]["window_s"] * sensor["rate_hz"])
            self._rings.append(np.zeros((1, len(sensor["signals"]), 2 * rows), np.float32))
        self._counts = [0] * len(self._rings)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self.session = onnxruntime.InferenceSession(bundle / "graphs/masked.onnx", options)
        self._inputs = {"present": np.ones((1, len(self._rings)), np.float32)}

    def rows(self, frames: Iterable[can.Message]) -> Iterator[tuple[float, int, list[float]]]:
        for frame in frames:
            found = self._wanted.get(frame.arbitration_id)
            if found:
                values = found[1].decode(frame.data, decode_choices=False)
                yield frame.timestamp, found[0], [values[name] for name in found[2]]

    def keep(self, sensor: int, row: list[float]) -> None:
        ring = self._rings[sensor]
        at = self._counts[sensor] % (length := ring.shape[2] // 2)
        ring[0, :, at] = ring[0, :, at + length] = row
        self._counts[sensor] += 1

    def answer(self) -> str:
        for name, ring, count in zip(self._names, self._rings, self._counts, strict=True):
            length = ring.shape[2] // 2
            start = count % length
            self._inputs[name] = ring[:, :, start : start + length].copy()
        return str(self._classes[self.session.run(None, self._inputs)[0].argmax()])


def main(bundle: Path, log: Path) -> None:
    glue = Glue(bundle)
    tick = 1
    with can.CanutilsLogReader(log) as frames:
        for t, sensor, row in glue.rows(frames):
            while t > tick / glue.tick_hz:
                print(json.dumps({"t": tick / glue.tick_hz, "label": glue.answer()}))
                tick += 1
            glue.keep(sensor, row)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
