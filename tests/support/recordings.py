import json
import time
from types import SimpleNamespace

import numpy as np
from mcap.reader import make_reader

from limphome.runtime import Storage, load_bundle
from limphome.runtime.blocks import Block, LinkEvent, Packets
from limphome.runtime.common.ticks import Tick
from limphome.runtime.inference.backends.selection import open_for_run
from limphome.runtime.live.session import Hooks, Model, Session
from limphome.runtime.recording import writer
from limphome.runtime.recording.reader import Recording
from limphome.runtime.recording.records import RECORDING_VERSION, Header, ModelFacts
from limphome.runtime.recording.storage import FolderLock, segments_in
from support.rigs import MS

LEFT_OUT = dict.fromkeys(("label", "confidence", "probs", "no_answer", "truth")) | {
    "label_set": [],
    "regimes": {},
    "targets": {},
}


def topics(folder):
    """Read a recording with the mcap library's own reader, and fill in the fields that it leaves
    out.
    """
    found = {}
    defaults = {"/predictions": LEFT_OUT, "/ticks": {"tick": None, "skipped": 0}}
    for segment in segments_in(folder):
        with segment.open("rb") as file:
            for _, channel, message in make_reader(file, validate_crcs=True).iter_messages(
                log_time_order=False
            ):
                content = message.data
                if channel.message_encoding == "json":
                    content = defaults.get(channel.topic, {}) | json.loads(content)
                found.setdefault(channel.topic, []).append(content)
    return found


def read(folder):
    """Return each tick's time, prediction and raw bytes."""
    return [
        (
            block.until_ns,
            span.predictions(),
            {link: packets.each() for link, packets in block.packets.items()},
        )
        for block, span in Recording(folder).spans(0)
        if not block.gap
    ]


def gaps_in(folder):
    """Return a recording's gaps, and the times of its predictions."""
    recording = Recording(folder)
    spans = [span for _, span in recording.spans(10**10)]
    return recording.gaps, [tick.t for span in spans for tick in span.predictions()]


def chunks_of(path):
    """Return each chunk's first and last byte and its ticks' times, by the mcap library's own
    index.
    """
    with path.open("rb") as file:
        reader = make_reader(file, validate_crcs=True)
        times = [message.log_time for _, _, message in reader.iter_messages(["/ticks"])]
        chunks = reader.get_summary().chunk_indexes
    found = []
    after_ns = 0
    for chunk in chunks:
        own = [t_ns for t_ns in times if after_ns < t_ns <= chunk.message_end_time]
        found.append((chunk.chunk_start_offset, chunk.chunk_start_offset + chunk.chunk_length, own))
        after_ns = chunk.message_end_time
    return found


def assert_no_tick_is_missing(folder, due):
    """At 10 ticks a second.

    One may be passed over only in a stall of the host, which a shared machine can have.
    """
    recorded = topics(folder)
    stalled_s = (
        sum(e["until_ns"] - e["t_ns"] for e in recorded["/events"] if e["kind"] == "stall") / 1e9
    )
    skipped = sum(tick["skipped"] for tick in recorded["/ticks"])
    assert len(recorded["/predictions"]) + skipped == due
    assert skipped <= stalled_s * 10


def simulated_tick(number, rng, last):
    """A tenth of a second of the demo's vehicle. Its bus is down from 4 to 6 s in every 20."""
    t_ns, phase = number * 100 * MS, number % 200
    text = b"".join(
        b"%.2f,%.2f,%.2f,%.2f,%.2f,%.2f\n" % tuple(row) for row in rng.normal(size=(10, 6)).tolist()
    )
    # Reads end in the middle of a line, so a gap tears one.
    text = (b"1" if number > 1 else b"") + text.lstrip(b"-") + b"0"
    packets = {
        "imu": Packets.of(
            [
                (t_ns - 70 * MS, 0, text[:99]),
                (t_ns - 35 * MS, 0, text[99:200]),
                (t_ns, 0, text[200:]),
            ]
        )
    }
    if not 40 <= phase < 60:
        frames = [
            (t_ns - MS, frame_id, rng.integers(10**4, 10**5, 2, np.int32).tobytes())
            for frame_id in (256, 257)
        ]
        packets["chassis"] = Packets.of(frames)
    events = [LinkEvent(t_ns - 50 * MS, "chassis", up=phase == 60)] if phase in (40, 60) else []
    return Tick(number, 0, Block(t_ns, np.array([t_ns]), packets, link_events=events), last)


def simulated_run(bundle, out, seconds, each_tick=lambda t_s: None, *, patient=lambda t_s: True):
    """A run on a simulated clock, with the real core, model, recorder and threads.

    It lets the recorder keep up.
    """
    bundle, rng, storage = load_bundle(bundle), np.random.default_rng(0), out
    storage = out if isinstance(out, Storage) else Storage(out)
    with open_for_run(bundle, "onnxruntime") as backend:
        facts = ModelFacts(
            bundle.graphs_hash, backend.name, backend.description, bundle.calibration
        )
        header = Header(
            RECORDING_VERSION,
            "bench",
            "2027-01-04T10:00:00+00:00",
            time.monotonic_ns(),
            None,
            facts,
        )
        recorder = writer.Recorder(storage, FolderLock(storage), bundle.rig, header)
        model = Model(backend, lambda: tick.block.until_ns, None)
        with Session(bundle.rig, recorder, model, Hooks()) as session:
            for number in range(1, 10 * seconds + 1):
                session.add(tick := simulated_tick(number, rng, number == 10 * seconds))
                if tick.block.until_ns % writer.SYNC_NS == 0 and patient(number / 10):
                    _await_sync(recorder, number / 10)
                each_tick(number / 10)
        recorder.close()
    return SimpleNamespace(folder=recorder.folder, problem=recorder.problem)


def _await_sync(recorder, t_s):
    give_up = time.monotonic() + (0.05 if recorder.state().keeps == "nothing" else 0.5)
    while recorder.state().synced_s < t_s and time.monotonic() < give_up:
        time.sleep(0.0002)
