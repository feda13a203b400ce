"""What runs on the device: rigs, links, the core, back ends, recordings and replay.

The names below are the public interface, described in docs/api.md.
"""

from limphome.runtime.decoders.base import StreamProtocol
from limphome.runtime.errors import CheckError, InputError, LimphomeError
from limphome.runtime.inference.backends.selection import build_engines
from limphome.runtime.inference.bundle import Bundle, load_bundle
from limphome.runtime.inference.prediction import Prediction
from limphome.runtime.links.push_port import Inlet
from limphome.runtime.live.monitor import Status
from limphome.runtime.live.runner import RunSummary, output_dbc, record, run, stream
from limphome.runtime.live.status_socket import status
from limphome.runtime.offline.dataset import Dataset, load_dataset
from limphome.runtime.offline.fleet.dispatch import Fleet
from limphome.runtime.offline.fleet.replays import Replayed, replay_drives
from limphome.runtime.offline.inspect_drive import Inspection, inspect
from limphome.runtime.offline.inspect_file import offers
from limphome.runtime.offline.labelling import label, list_labels
from limphome.runtime.offline.replay import replay
from limphome.runtime.offline.replay_check import ReplayCheck, check_replay
from limphome.runtime.recording.candump import candump
from limphome.runtime.recording.storage import Storage
from limphome.runtime.rig.parse import load_rig
from limphome.runtime.rig.spec import Rig

__all__ = [
    "Bundle",
    "CheckError",
    "Dataset",
    "Fleet",
    "Inlet",
    "InputError",
    "Inspection",
    "LimphomeError",
    "Prediction",
    "ReplayCheck",
    "Replayed",
    "Rig",
    "RunSummary",
    "Status",
    "Storage",
    "StreamProtocol",
    "build_engines",
    "candump",
    "check_replay",
    "inspect",
    "label",
    "list_labels",
    "load_bundle",
    "load_dataset",
    "load_rig",
    "offers",
    "output_dbc",
    "record",
    "replay",
    "replay_drives",
    "run",
    "status",
    "stream",
]
