"""What runs on the device: rigs, links, the core, back ends, recordings and replay.

The names below are the public interface, described in docs/api.md.
"""

from limphome.runtime.backends import build_engines
from limphome.runtime.bundle import Bundle, load_bundle
from limphome.runtime.dataset import Dataset, load_dataset
from limphome.runtime.decoders.base import StreamProtocol
from limphome.runtime.errors import CheckError, InputError, LimphomeError
from limphome.runtime.fleet import Fleet
from limphome.runtime.fleet.replays import Replayed, replay_drives
from limphome.runtime.inspection import Inspection, inspect
from limphome.runtime.labelling import label, list_labels
from limphome.runtime.links.push_port import Inlet
from limphome.runtime.live import RunSummary, output_dbc, record, run, stream
from limphome.runtime.live.monitor import Status
from limphome.runtime.live.status_socket import status
from limphome.runtime.offering import offers
from limphome.runtime.predictor import Prediction
from limphome.runtime.recording.candump import candump
from limphome.runtime.recording.storage import Storage
from limphome.runtime.replay_check import ReplayCheck, check_replay
from limphome.runtime.replaying import replay
from limphome.runtime.rig import Rig
from limphome.runtime.rig_file import load_rig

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
