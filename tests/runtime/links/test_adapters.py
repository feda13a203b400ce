"""`listen_only` and the bit rates reach every CAN adapter, or the rig is refused."""

import contextlib
import ctypes
import importlib
import os
import select
import sys
import threading
import time
import tty
from unittest import mock

import can
import pytest
from can.interfaces import VALID_INTERFACES
from can.interfaces.pcan import basic as pcan

from limphome.runtime import InputError, inspect, load_rig, record
from limphome.runtime.links.base import LinkError, UnfitError
from limphome.runtime.links.can_controller import Controller, check_controller
from limphome.runtime.links.python_can import CanPort
from limphome.runtime.links.slcan import SlcanPort
from limphome.runtime.links.supervisor import check_links
from limphome.runtime.recording.storage import Storage
from limphome.tools.player.player import Player
from support.adapters import Canable, Canable2, Lawicel, LawicelWithoutListening
from support.recordings import topics
from support.rigs import make_rig

ACTIVE = {"listen_only": False}
FD = {"bitrate": 500_000, "data_bitrate": 2_000_000}


def rig_with(interface, channel, **settings):
    sensors = {"s": {"link": "bus", "rate_hz": 100, "signals": ["FAST.a"]}}
    return make_rig(sensors, bus={"interface": interface, "channel": channel, **settings})


def opened(kind, interface, channel, **settings):
    return contextlib.closing(kind(rig_with(interface, channel, **settings).links["bus"]))


def first_frame(port):
    give_up = time.monotonic() + 10
    while not (packets := port.read()):
        assert time.monotonic() < give_up
        time.sleep(0.005)
    return packets.each()[0][1:]


@pytest.fixture
def patient(monkeypatch):
    """A double's thread may be slow to answer on a busy machine."""
    monkeypatch.setattr("limphome.runtime.links.slcan.VERSION_S", 10)
    monkeypatch.setattr("limphome.runtime.links.slcan.REPLY_S", 10)


@pytest.mark.parametrize("left_open", [False, True])
@pytest.mark.parametrize(
    ("firmware", "settings", "opening"),
    [
        (Lawicel, {}, ("silent", 125_000, None)),
        (Lawicel, {"bitrate": 800_000}, ("silent", 800_000, None)),
        (Lawicel, {"bitrate": 250_000, **ACTIVE}, ("active", 250_000, None)),
        (Canable, {"bitrate": 750_000, **ACTIVE}, ("active", 750_000, None)),
        (Canable2, FD | ACTIVE | {"data_bitrate": 5_000_000}, ("active", 500_000, 5_000_000)),
    ],
)
def test_an_slcan_adapter_opens_as_the_rig_says_and_is_heard(
    patient, firmware, settings, opening, left_open
):
    with (
        firmware(left_open=left_open) as adapter,
        opened(SlcanPort, "slcan", adapter.port, **settings) as port,
    ):
        assert first_frame(port) == (0x100, bytes([7, 0, 2, 0, 0, 0, 0, 0]))
    assert adapter.openings == [opening]
    assert adapter.mode is None
    # a Lawicel's acceptance code
    assert not any(command.startswith(b"M") for command in adapter.commands)


@pytest.mark.parametrize(
    ("firmware", "settings", "message"),
    [
        (Canable, {}, "stock firmware cannot only listen. Set listen_only = false"),
        (Canable2, FD, "stock firmware cannot only listen. Set listen_only = false"),
        (
            LawicelWithoutListening,
            {"bitrate": 500_000},
            "refuses to open listen-only. Set listen_only = false",
        ),
        (Canable, FD | ACTIVE, "no CAN FD"),
        (Lawicel, FD | ACTIVE, "no CAN FD"),
        (Lawicel, {"bitrate": 750_000}, "no bit rate of 750000"),
        (Lawicel, {"bitrate": 83_300}, "no bit rate of 83300"),
        (Canable, {"bitrate": 83_300, **ACTIVE}, "no bit rate of 83300"),
        (Canable2, {"bitrate": 800_000, **ACTIVE}, "no bit rate of 800000"),
    ],
)
def test_an_slcan_adapter_that_cannot_do_so_is_refused_and_never_opens(
    patient, tmp_path, firmware, settings, message
):
    with (
        firmware() as adapter,
        pytest.raises(InputError, match=f"Link bus: {adapter.port} .*{message}"),
    ):
        record(rig_with("slcan", adapter.port, **settings), tmp_path / "out", duration_s=5)
    assert adapter.openings == []
    assert not (tmp_path / "out").exists()


def test_a_canable_that_answers_late_is_still_found_out():
    with (
        Canable2(delay_s=0.2) as adapter,
        contextlib.ExitStack() as stack,
        pytest.raises(UnfitError, match="listen"),
    ):
        first_frame(stack.enter_context(opened(SlcanPort, "slcan", adapter.port)))
    assert adapter.openings == []


def test_for_the_service_an_unfit_adapter_is_only_a_link_that_is_down(patient, tmp_path):
    with Canable() as unfit, Lawicel() as other:
        sensors = {"s": {"link": "bus", "rate_hz": 100, "signals": ["FAST.a"]}}
        rig = make_rig(
            sensors,
            bus={"interface": "slcan", "channel": unfit.port},
            port={"port": other.port, "fields": ["x"]},
        )
        folder = record(rig, Storage(tmp_path, numbered=True), duration_s=0.5).folder
    (down,) = [event for event in topics(folder)["/events"] if event["kind"] == "link_down"]
    assert "cannot only listen" in down["detail"]
    assert unfit.openings == []


def test_the_player_serves_a_rig_for_can_fd(tmp_path):
    rig = rig_with("socketcan", "can0", bitrate=500_000, data_bitrate=4_000_000)
    (drive := tmp_path / "drive").mkdir()
    (drive / "s.csv").write_text("time,a\n" + "".join(f"{row / 100},{row}\n" for row in range(10)))
    stop = threading.Event()
    with Player(rig, drive) as player:
        player.write_rig(tmp_path / "bench.toml")
        playing = threading.Thread(target=lambda: (player.play(), stop.set()))
        playing.start()
        record(load_rig(tmp_path / "bench.toml"), tmp_path / "out", stop=stop, duration_s=20)
        playing.join()
    assert inspect(rig, tmp_path / "out").sensors["s"].rows == 10


@pytest.mark.parametrize("interface", sorted(VALID_INTERFACES))
def test_each_interface_is_known_to_honour_a_setting_or_is_refused(interface):
    def takes(**settings):
        rig = rig_with(interface, "0", **settings)  # it loads in any case, as a stored rig must
        with contextlib.suppress(InputError):
            check_links(rig)
            return True
        return False

    anything = {"socketcan", "slcan", "virtual", "udp_multicast", "pcan", "kvaser"}
    assert takes(bitrate=500_000) == (interface in {*anything, "cantact", "seeedstudio"})
    assert takes(**FD, **ACTIVE) == (interface in {*anything, "neovi"})


@pytest.mark.parametrize(
    ("interface", "channel", "settings", "message"),
    [
        ("gs_usb", "0", {}, "links.bus.listen_only: .* Set listen_only = false"),
        ("gs_usb", "can0", ACTIVE, "links.bus.channel: gs_usb numbers its channels"),
        (
            "pcan",
            "PCAN_USBBUS1",
            {"bitrate": 83_333},
            "links.bus.bitrate: pcan has no rate of 83333",
        ),
        ("kvaser", "0", {"data_bitrate": 2_000_000}, "links.bus.bitrate: kvaser needs it"),
        (
            "kvaser",
            "0",
            FD | {"data_bitrate": 7_000_000},
            "links.bus.data_bitrate: kvaser has no bit timing",
        ),
        ("slcan", "unused", {"data_bitrate": 3_000_000}, "It has 2000000, 5000000"),
        ("vector", "0", ACTIVE, "only on Windows"),
    ],
)
def test_a_run_is_refused_with_the_key_to_change(tmp_path, interface, channel, settings, message):
    with pytest.raises(InputError, match=message):
        record(
            rig_with(interface, channel, **settings), Storage(tmp_path, numbered=True), duration_s=1
        )


class PcanLibrary:
    """Stands for PCAN-Basic."""

    def __init__(self, *, can_listen=True):
        self.values = {pcan.PCAN_API_VERSION.value: b"4.9.0"}
        self.opening = None
        self._can_listen = can_listen

    def __getattr__(self, name):
        return getattr(self, f"_{name.lower()}")

    def _setvalue(self, channel, key, value):
        if key is pcan.PCAN_LISTEN_ONLY and not self._can_listen:
            return pcan.PCAN_ERROR_ILLPARAMTYPE
        self.values[key.value] = value
        return pcan.PCAN_ERROR_OK

    def _getvalue(self, channel, key):
        return pcan.PCAN_ERROR_OK, self.values.get(key.value, 0)

    def _initialize(self, channel, rate, *_):
        self.opening = self.values.get(pcan.PCAN_LISTEN_ONLY.value), getattr(rate, "value", rate)
        return pcan.PCAN_ERROR_OK

    def _read(self, channel):
        message = pcan.TPCANMsg(ID=0x100, LEN=1)
        time.sleep(0.001)
        return pcan.PCAN_ERROR_OK, message, pcan.TPCANTimestamp()

    def _readfd(self, channel):
        time.sleep(0.001)
        return pcan.PCAN_ERROR_OK, pcan.TPCANMsgFD(ID=0x100, DLC=9), pcan.TPCANTimestampFD()

    def _geterrortext(self, status, language):
        return pcan.PCAN_ERROR_OK, b"Invalid parameter"

    def _uninitialize(self, channel):
        self.opening = None

    _initializefd = _initialize


def test_pcan_opens_silent_or_active_and_with_can_fd(monkeypatch):
    library = PcanLibrary()
    monkeypatch.setattr("can.interfaces.pcan.pcan.PCANBasic", lambda: library)
    with opened(CanPort, "pcan", "PCAN_USBBUS1", bitrate=250_000, **ACTIVE) as port:
        assert library.opening == (pcan.PCAN_PARAMETER_OFF, pcan.PCAN_BAUD_250K.value)
        assert first_frame(port) == (0x100, bytes(1))
    with opened(CanPort, "pcan", "PCAN_USBBUS1", **FD) as port:
        mode, text = library.opening
        assert first_frame(port) == (0x100, bytes(12))
    timing = {
        key: int(value) for key, value in (part.split("=") for part in text.decode().split(", "))
    }
    clocks = [
        timing[f"{p}_brp"] * (1 + timing[f"{p}_tseg1"] + timing[f"{p}_tseg2"])
        for p in ("nom", "data")
    ]
    assert (mode, [timing["f_clock"] / count for count in clocks]) == (
        pcan.PCAN_PARAMETER_ON,
        [500_000, 2_000_000],
    )
    library = PcanLibrary(can_listen=False)
    with pytest.raises(LinkError, match=r"no listen-only mode|cannot open pcan"):
        opened(CanPort, "pcan", "PCAN_USBBUS1")
    assert library.opening is None


@pytest.fixture
def fresh_driver(monkeypatch):
    """Import one of python-can's drivers anew, over the doubles that the test has put in place."""
    before = set(sys.modules)
    yield lambda name: importlib.import_module(f"can.interfaces.{name}")
    for name in set(sys.modules) - before:
        if name.startswith("can.interfaces."):
            del sys.modules[name]


@pytest.mark.parametrize(
    ("settings", "mode"), [({}, "canDRIVER_SILENT"), (ACTIVE, "canDRIVER_NORMAL")]
)
def test_kvaser_has_its_mode_and_rates_before_it_goes_on_the_bus(
    monkeypatch, fresh_driver, settings, mode
):
    library = mock.Mock()
    library.canReadWait.return_value = -2  # no message

    def report_mode(handle, pointer):
        pointer._obj.value = library.canSetBusOutputControl.call_args.args[1]

    library.canGetBusOutputControl.side_effect = report_mode
    with monkeypatch.context() as patch:
        patch.setattr(ctypes.cdll, "LoadLibrary", lambda name: library)
        constants = fresh_driver("kvaser").constants
    with opened(CanPort, "kvaser", "1", **FD, **settings):
        calls = {}
        for name, arguments, _ in list(library.method_calls):
            if name == "canBusOn":
                break
            calls[name] = arguments
    assert calls["canSetBusOutputControl"][1] == getattr(constants, mode)
    assert calls["canOpenChannel"][0] == 1
    assert calls["canOpenChannel"][1] & constants.canOPEN_CAN_FD
    assert (calls["canSetBusParams"][1], calls["canSetBusParamsFd"][1]) == (500_000, 2_000_000)


def test_gs_usb_opens_by_its_number_and_its_waiting_holds_up_no_read(monkeypatch, fresh_driver):
    package, device = mock.MagicMock(), mock.Mock()
    device.device_capability.fclk_can = 48_000_000
    waiting, release = threading.Event(), threading.Event()
    device.read.side_effect = lambda **_: waiting.set() or release.wait(10) is None
    devices = [mock.Mock(), device]
    package.GsUsb.scan.return_value = devices  # where python-can 4.6 looks
    package.core.find.return_value = devices
    package.GsUsb.side_effect = lambda found: found
    for name in ("usb", "gs_usb", "gs_usb.constants", "gs_usb.gs_usb", "gs_usb.gs_usb_frame"):
        monkeypatch.setitem(sys.modules, name, package)
    fresh_driver("gs_usb")
    with opened(CanPort, "gs_usb", 1, bitrate=250_000, **ACTIVE) as port:
        assert waiting.wait(10)
        assert (len(port.read()), device.read.call_count, device.start.call_count) == (0, 1, 1)
        release.set()
    timing = device.set_timing.call_args.kwargs
    assert (
        timing["brp"]
        * (1 + timing["prop_seg"] + timing["phase_seg1"] + timing["phase_seg2"])
        * 250_000
        == 48e6
    )


@pytest.mark.parametrize(("settings", "silent"), [({}, True), (ACTIVE, False)])
def test_cantact_and_seeed_are_told_their_mode(monkeypatch, settings, silent):
    library = mock.Mock()
    library.Interface().recv.return_value = None
    monkeypatch.setattr("can.interfaces.cantact.cantact", library)
    with opened(CanPort, "cantact", "0", **settings):
        library.Interface().set_monitor.assert_called_once_with(0, silent)
    master, slave = os.openpty()
    tty.setraw(slave)
    with opened(CanPort, "seeedstudio", os.ttyname(slave), **settings) as port:
        assert select.select([master], [], [], 10)[0]
        assert os.read(master, 20)[13] == 2 * silent
        os.write(master, b"\xaa\xc1\x00\x01\x07\x55")
        assert first_frame(port) == (0x100, b"\x07")
    list(map(os.close, (master, slave)))


def test_frames_go_both_ways_through_python_can():
    with can.Bus("own", "virtual") as vehicle, opened(CanPort, "virtual", "own", **ACTIVE) as port:
        vehicle.send(can.Message(arbitration_id=0x100, is_extended_id=False, data=b"\x07"))
        assert first_frame(port) == (0x100, b"\x07")
        assert port.send(0x7DF, b"\x02")
        assert vehicle.recv(10).arbitration_id == 0x7DF


@pytest.mark.parametrize(
    ("settings", "controller", "message"),
    [
        (FD, Controller(True, 500_000, 2_000_000), None),
        ({"bitrate": 83_300, **ACTIVE}, Controller(False, 83_333, 2_000_000), None),
        (
            {},
            Controller(False, 500_000, 0),
            "listen-only off.*type can listen-only on`, or set listen_only = false",
        ),
        (ACTIVE, Controller(True, 500_000, 0), "listen-only on.*type can listen-only off`"),
        (
            FD,
            Controller(True, 500_000, 0),
            "CAN FD off.*type can bitrate 500000 dbitrate 2000000 fd on`",
        ),
        (
            {"bitrate": 250_000},
            Controller(True, 500_000, 0),
            "runs at 500000.*type can bitrate 250000`",
        ),
    ],
)
def test_a_socketcan_controller_must_be_set_as_the_rig_says(settings, controller, message):
    with pytest.raises(UnfitError, match=message) if message else contextlib.nullcontext():
        check_controller(rig_with("socketcan", "can0", **settings).links["bus"], controller)
