"""`limphome run` on real SocketCAN: Debian's kernel under QEMU, with this machine's files shared
read-only.
"""

import json
import shlex
import shutil
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest

from limphome.runtime import check_replay, inspect
from limphome.runtime.recording.reader import Recording
from limphome.runtime.recording.records import decode_packets
from support.pages import ROOT
from support.recordings import topics

pytestmark = pytest.mark.socketcan

KERNEL = ROOT / "build/kernel"
MODULES = ("virtio_pci", "9pnet_virtio", "9p", "vcan", "can_raw", "kvaser_pci")
INIT = """#!/busybox sh
/busybox mkdir /host
for module in /modules/*; do /busybox insmod $module; done
/busybox mount -t 9p -o trans=virtio,version=9p2000.L,ro,cache=loose,msize=512000 host /host
/busybox mount -t 9p -o trans=virtio,version=9p2000.L out /host{out}
/busybox mount -t proc proc /host/proc
/busybox mount -t sysfs sys /host/sys
/busybox mount -t devtmpfs dev /host/dev
/busybox ip link set can0 name card0
/busybox ip link add dev can0 type vcan
/busybox ip link set can0 mtu 72
PATH=/bin:/usr/bin /busybox chroot /host {command}
/busybox poweroff -f
"""


def modules_in_order():
    paths, ordered = (
        {path.name.partition(".")[0].replace("-", "_"): path for path in KERNEL.rglob("*.ko*")},
        {},
    )

    def add(name):
        if name in paths:  # otherwise it is built in
            needs = subprocess.check_output(["modinfo", "-F", "depends", paths[name]], text=True)
            for each in filter(None, needs.strip().replace("-", "_").split(",")):
                add(each)
            ordered[name] = paths[name]

    for name in MODULES:
        add(name)
    return list(ordered.values())


def boot(need, folder, script, *arguments):
    """Run a script of tests/support in the machine.

    Return the folder that it is given last, and its result.
    """
    qemu, busybox = (
        need(shutil.which(name), f"{name} on the PATH")
        for name in ("qemu-system-x86_64", "busybox")
    )
    (root := folder / "root/modules").mkdir(parents=True), (out := folder / "out").mkdir()
    for number, path in enumerate(modules_in_order()):
        shutil.copy(path, root / f"{number:02}-{path.name}")
    shutil.copy(busybox, root.parent)
    command = [sys.executable, "-I", ROOT / "tests/support" / script, *arguments, out]
    (root.parent / "init").write_text(INIT.format(out=out, command=shlex.join(map(str, command))))
    (root.parent / "init").chmod(0o755)
    subprocess.run(
        "find . | ./busybox cpio -o -H newc > ../initrd", shell=True, cwd=root.parent, check=True
    )
    options = "-accel tcg -cpu max -smp 2 -m 1024 -nic none -nographic -no-reboot"
    options += " -object can-bus,id=wire -device kvaser_pci,canbus=wire"
    shares = [
        "local,path=/,mount_tag=host,readonly=on,multidevs=remap",
        f"local,path={out},mount_tag=out",
    ]
    booted = subprocess.run(
        [
            *(
                qemu,
                *options.split(),
                "-kernel",
                next(KERNEL.glob("boot/vmlinuz*")),
                "-initrd",
                folder / "initrd",
            ),
            *("-append", "console=ttyS0 quiet panic=-1"),
            *(part for share in shares for part in ("-virtfs", f"{share},security_model=none")),
        ],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=500,
    )
    assert (out / "result").exists(), booted.stdout + booted.stderr
    return out, json.loads((out / "result").read_text())


def test_a_controller_is_opened_only_if_it_is_set_as_the_rig_says(need, tmp_path):
    _, result = boot(
        need, tmp_path, "guest_controller.py", need(shutil.which("ip"), "ip on the PATH")
    )
    assert [result[name] for name in ("vcan", "active", "mended")] == ["opens"] * 3
    assert result["unlike"].startswith(
        "card0 runs at 250000 bit/s and has listen-only off, unlike the rig."
    )
    assert result["sending"].startswith("card0 has listen-only on")
    assert result["fd"].startswith("card0 has CAN FD off")


@pytest.fixture(scope="module")
def trial(need, material, masked_bundle, tmp_path_factory):
    out, result = boot(
        need, tmp_path_factory.mktemp("socketcan"), "guest.py", masked_bundle, material.rig
    )
    assert result["status"] == 0, (out / "log").read_text()
    zero_ns = Recording(out / "drive").header.start_monotonic_ns
    marks = {name: (t_ns - zero_ns) / 1e9 for name, t_ns in result.pop("marks").items()}
    send_spans = (np.array(result.pop("send_spans_ns")) - zero_ns) / 1e9
    return SimpleNamespace(
        **result,
        marks=marks,
        send_spans=send_spans,
        drive=out / "drive",
        recorded=topics(out / "drive"),
    )


def test_it_sends_no_frame(trial):
    assert trial.on_the_bus == trial.sent > 15000


def test_it_answers_through_a_link_that_goes_down_and_a_bus_off(trial, masked_bundle):
    events = [
        each
        for each in trial.recorded["/events"]
        if each.get("name") == "chassis" and "link" in each["kind"]
    ]
    assert [event.get("detail") for event in events] == [
        None,
        "can0 is down.",
        None,
        "can0 is bus-off.",
        None,
    ]
    # with the emulated `ip` command's own time
    assert 0 < events[2]["t_ns"] / 1e9 - trial.marks["up"] < 1.5
    for after, before, absent in (
        ("first", "down", None),
        ("down", "up", "link_down"),
        ("up", "bus-off", None),
    ):
        last = [tick for tick in trial.recorded["/predictions"] if tick["t"] < trial.marks[before]][
            -1
        ]
        assert last["t"] > trial.marks[after]
        assert [last["absent"].get(name) for name in ("current", "odometry")] == [absent] * 2
        assert (last["label"] is None) == bool(absent)
    assert check_replay(masked_bundle, trial.drive).passed


def test_jumps_of_the_wall_clock_change_nothing(trial):
    """The kernel stamps frames by the wall clock.

    A frame's time is kept between two reads, which hides a wrong conversion while reads are
    frequent. So the frames that wait through the stall after the jumps are what shows one.
    """
    ticks = [
        tick
        for tick in trial.recorded["/predictions"]
        if trial.marks["clock"] < tick["t"] < trial.marks["stopped"]
    ]
    assert len(ticks) > 10
    assert all(tick["present"] == ["current", "odometry"] for tick in ticks)
    packets = decode_packets(trial.recorded["/raw/chassis"])
    stamps = packets.t_ns[packets.ids == 257] / 1e9
    waited = trial.send_spans[trial.send_spans[:, 0] > trial.marks["stopped"]][:20]
    assert len(waited) == 20
    for began, ended in waited:
        assert ((began - 0.03 < stamps) & (stamps < ended + 0.03)).any()


def test_frames_that_waited_through_a_stall_keep_the_kernels_times(trial):
    packets = decode_packets(trial.recorded["/raw/chassis"])
    t = packets.t_ns[packets.ids == 257] / 1e9 - trial.marks["stopped"]
    assert np.median(np.diff(t[(t > 0) & (t < 1.9)])) == pytest.approx(0.1, abs=0.02)
    assert set(packets.lengths[packets.ids == 257]) == {12}


def test_error_frames_and_the_frames_that_the_kernel_dropped_are_counted(trial, material):
    packets, bus = (
        decode_packets(trial.recorded["/raw/chassis"]),
        inspect(material.rig, trial.drive).buses["chassis"],
    )
    assert bus.error_frames == 1
    assert 0 <= bus.dropped_frames + (packets.ids == 999).sum() - 15000 < 20 < bus.dropped_frames
    assert any(each["kind"] == "dropped" for each in trial.recorded["/events"])
