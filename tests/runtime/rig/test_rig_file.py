import pytest

from limphome.runtime import InputError, load_rig
from limphome.runtime.rig.parse import stored_rig
from limphome.tools.demo.material import write_rig
from support.rigs import MS


@pytest.fixture
def rig_file(tmp_path):
    return write_rig(tmp_path, ["ice", "snow"], 6.5)


def test_windows_and_timeouts_follow_from_the_rates(rig_file):
    rig = load_rig(rig_file)
    assert [sensor.shape for sensor in rig.sensors] == [(6, 200), (2, 13), (2, 13)]
    assert rig.sensors[0].timeouts_ns[0] == 40 * MS
    assert rig.sensors[1].timeouts_ns[0] == round(3e9 / 6.5)
    assert rig.regimes[0].timeouts_ns[0] == round(3e9 / 6.5)


def test_a_stored_rig_needs_no_outside_file(rig_file):
    rig = load_rig(rig_file)
    assert stored_rig(rig.files, "copy") == rig


def test_a_rig_saved_on_windows_is_the_same(rig_file):
    rig = load_rig(rig_file)
    rig_file.write_bytes(b"\xef\xbb\xbf" + rig_file.read_bytes().replace(b"\n", b"\r\n"))
    assert load_rig(rig_file) == rig


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (
            "rate_hz = 100",
            "rate_Hz = 100",
            "sensors.imu.rate_Hz: unknown key. Did you mean 'rate_hz'?",
        ),
        ("[sensors.imu]", "[sensor.imu]", "sensor: unknown key. Did you mean 'sensors'?"),
        (
            "MOTORS.curL",
            "MOTOR.curL",
            "sensors.current.signals: there is no signal on link chassis named 'MOTOR.curL'",
        ),
        ("MOTORS.curL", "curL", "Did you mean 'MOTORS.curL'?"),
        (
            'link = "imu"',
            'link = "imuu"',
            "sensors.imu.link: there is no link 'imuu'. Did you mean 'imu'?",
        ),
        ('"socketcan"', '"socket"', "links.chassis.interface: there is no interface 'socket'"),
        ('"lines"', '"line"', "Did you mean 'lines'?"),
        ("rate_hz = 100", 'rate_hz = "100"', "sensors.imu.rate_hz: expected a number"),
        ("rate_hz = 100", "rate_hz = 0", "sensors.imu.rate_hz: expected a number from 0.01"),
        ("rate_hz = 100", "rate_hz = nan", "found nan"),
        ("rate_hz = 100", "", "sensors.imu.rate_hz: this key is missing"),
        ("window_s = 2.0", "window_s = 3000", "a window may hold at most"),
        ("vehicle.dbc", "other.dbc", "links.chassis.dbc: "),
        ("vehicle.dbc", "rig.toml", "no message with signals"),
        ('"snow"]', '"Ice"]', "task.classes: 'Ice' is listed twice"),
        ("[0.1, 0.6]", "[0.6, 0.1]", "regimes.speed.edges: expected numbers in rising order"),
        ("[0.1, 0.6]", "[0.1]", "regimes.speed.names: 1 edges make 2 bands"),
        ("[sensors.imu]", '[sensors."../imu"]', "a name may hold"),
        ("version = 1", "version = 3", "Upgrade Limphome"),
        ("[task]", "[task", "not valid TOML"),
        ("[task]", "deep = " + "[" * 5000 + "\n[task]", "not valid TOML"),
    ],
    ids=lambda value: value[:20],
)
def test_a_wrong_rig_is_refused_with_the_file_and_the_key(rig_file, old, new, message):
    rig_file.write_text(rig_file.read_text().replace(old, new, 1))
    with pytest.raises(InputError) as caught:
        load_rig(rig_file)
    assert str(caught.value).startswith(str(rig_file))
    assert message in str(caught.value)


PUSHED = "[links.app]\ntype = 'push'\n{}\n[sensors.app]\nlink = 'app'\nrate_hz = 10\n{}\n"
FRAMED = """
[links.own]
type = "serial"
port = "unused"
protocol = "binary"
frames.F = {{ sync = "FA", length = 4, {}, fields.x = {{ at = 1, type = "u8" }} }}
"""
MOTORS = "[links.chassis.messages.MOTORS]\n"
LOAD = (
    "[regimes.load]\nlink = 'chassis'\nsignal = 'MOTORS.curL'\nedges = [1]\nnames = ['low', "
    "'high']\n"
)
EXTRA = "[sensors.extra]\nlink = 'chassis'\nrate_hz = 5\nsignals = ['MOTORS.curL']\n"
GEAR = (
    "[links.second]\ntype = 'can'\nchannel = 'can1'\ndbc = 'vehicle.dbc'\n"
    "[links.second.messages.MOTORS]\n"
)


@pytest.mark.parametrize(
    ("added", "keys"),
    [
        ("", []),
        (
            PUSHED.format(
                "source = 'camera'\noptions = { device = 0 }", "shape = [2]\nfield = 'ranges'"
            ),
            [],
        ),
        (PUSHED.format("options = { device = 0 }", "shape = [2]"), ["links.app.options"]),
        (PUSHED.format("", "signals = ['x']\nfield = 'ranges'"), ["sensors.app.field"]),
        (MOTORS + "rate_hz = 1\nevent = false", []),
        (MOTORS + "rate_hz = 1\ntimeout_s = 2", ["links.chassis.messages.MOTORS.rate_hz"]),
        (MOTORS + "rate_hz = 1\n" + EXTRA + "timeout_s = 2", ["sensors.extra.timeout_s"]),
        (GEAR + "rate_hz = 1", ["links.second.messages.MOTORS"]),
        (
            GEAR + "event = true\nrate_hz = 1\n" + LOAD.replace("chassis", "second"),
            ["links.second.messages.MOTORS.rate_hz"],
        ),
        (LOAD + "rate_hz = 1\ntimeout_s = 2", ["regimes.load.rate_hz"]),
        (EXTRA + "frozen_s = inf\nfrozen_at_zero = false", ["sensors.extra.frozen_at_zero"]),
        (
            FRAMED.format("checksum = 'none', checksum_from = 1"),
            ["links.own.frames.F.checksum_from"],
        ),
        (
            FRAMED.format("checksum = 'sum8', checksum_order = 'big'"),
            ["links.own.frames.F.checksum_order"],
        ),
        (FRAMED.format("checksum = 'sum16', checksum_order = 'big', checksum_from = 1"), []),
    ],
    ids=lambda value: str(value)[-25:],
)
def test_a_key_with_no_effect_is_named_in_a_file_and_loads_quietly_once_stored(
    rig_file, caplog, added, keys
):
    rig_file.write_text(f"{rig_file.read_text()}\n{added}")
    rig = load_rig(rig_file)
    assert stored_rig(rig.files, "copy") == rig
    assert [line.partition(" has no effect: ")[0] for line in caplog.messages] == [
        f"{rig_file}: {k}" for k in keys
    ]


def test_frozen_at_zero_needs_its_limit(rig_file):
    rig_file.write_text(f"{rig_file.read_text()}\n{EXTRA}frozen_at_zero = false")
    with pytest.raises(InputError, match=r"sensors\.extra\.frozen_s: this key is missing"):
        load_rig(rig_file)
