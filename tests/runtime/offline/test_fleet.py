"""Many drives: in one process or several, on a Dask cluster on loopback, and from the cache."""

import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time

import polars as pl
import pytest
import tomli_w
from distributed import Client
from rosbags.rosbag2 import Writer
from rosbags.typesys import Stores, get_typestore

from limphome.calibration import Limits, audit
from limphome.calibration.auditing.collect.drive_pass import AuditDrive
from limphome.runtime import Fleet, InputError, load_bundle, load_rig, replay, replay_drives
from limphome.runtime.common.files import json_file
from limphome.runtime.inference.backends.selection import open_backend
from limphome.runtime.offline.fleet import cache as cache_module
from limphome.runtime.offline.fleet import dispatch
from support.commands import limphome, refusal

ALONE = Fleet(workers=1, cache=False)


@pytest.fixture
def drives(material, copy):
    folders = list(map(copy, (*material.held_out, material.training[0])))
    (folders[0] / "drive.toml").write_text("[tags]\nweather = 'wet'")
    return folders


def figures(bundle, drives, fleet=None, **options):
    return json.loads(json_file(audit(bundle, drives, sweep_windows=30, fleet=fleet, **options)))


@pytest.fixture
def passes(monkeypatch):
    """The drives that this process has worked on."""
    made, call = [], AuditDrive.__call__
    monkeypatch.setattr(
        AuditDrive, "__call__", lambda *given: (made.append(given[2].name), call(*given))[1]
    )
    monkeypatch.setattr(cache_module, "MIN_FREE_MB", 0)
    return made


def test_processes_give_the_same_figures_and_rows_as_one(bundle, drives, tmp_path):
    alone, shared = (
        figures(
            bundle, drives, Fleet(count), rows=tmp_path / f"{count}.csv", faults=["imu:drop@5-9"]
        )
        for count in (1, 2)
    )
    assert alone == shared
    assert (tmp_path / "1.csv").read_bytes() == (tmp_path / "2.csv").read_bytes()
    weather = pl.read_csv(tmp_path / "2.csv")["regime.weather"].value_counts()
    seconds = {
        each["value"]: each["seconds"] for each in shared["regimes"] if each["regime"] == "weather"
    }
    assert seconds == pytest.approx({value: count / 10 for value, count in weather.rows()})
    assert set(seconds) == {"wet", "unknown"}


def test_adding_a_drive_costs_one_drive_and_any_change_is_noticed(
    bundle, drives, passes, cache, caplog
):
    (drives[0] / "imu.csv").unlink()
    figures(bundle, drives[:2])
    drives[0] = drives[0].rename(drives[0].with_name("renamed"))
    (drives[1] / "report.html").touch()
    passes.clear(), caplog.clear()
    found = figures(bundle, drives)
    assert passes == [drives[2].name]
    assert f"{drives[0]} has no data for imu" in caplog.text
    assert found == figures(bundle, drives, ALONE)
    assert cache.stat().st_mode & 0o777 == 0o700

    labels, before = drives[1] / "labels.csv", (drives[1] / "labels.csv").stat()
    labels.write_text(labels.read_text().replace("10,20", "11,20"))
    os.utime(labels, ns=(before.st_atime_ns, before.st_mtime_ns))
    passes.clear()
    assert figures(bundle, drives)["labelled_ticks"] == found["labelled_ticks"] - 10
    assert passes == [drives[1].name]
    assert figures(bundle, drives[1:2], faults=["imu:drop"])["outages"][0]["injected"]

    for entry in cache.iterdir():
        entry.write_bytes(entry.read_bytes()[:-9] + bytes(9))
    passes.clear()
    figures(bundle, drives)
    assert len(passes) == 3


def write_bag(folder, values):
    """A ROS 2 bag with a point at 10 Hz."""
    typestore = get_typestore(Stores.LATEST)
    point = typestore.types["geometry_msgs/msg/Point"]
    with Writer(folder, version=8) as bag:
        connection = bag.add_connection("/all", point.__msgtype__, typestore=typestore)
        for row, value in enumerate(values):
            bag.write(
                connection,
                row * 10**8,
                typestore.serialize_cdr(point(value, value, value), point.__msgtype__),
            )


def test_two_drives_whose_bags_lie_deep_do_not_share_a_key(tmp_path):
    rig = {
        "task": {"classes": ["down", "up"], "window_s": 0.4, "tick_hz": 10},
        "links": {"ros": {"type": "push", "topic": "/all"}},
        "sensors": {"point": {"link": "ros", "rate_hz": 10, "signals": ["x", "y", "z"]}},
    }
    (tmp_path / "rig.toml").write_text(tomli_w.dumps(rig))
    keys = set()
    for name, value in (("monday", -1.0), ("tuesday", 1.0)):
        (tmp_path / name / "bags").mkdir(parents=True)
        (tmp_path / name / "drive.toml").write_text('label = "up"')
        (tmp_path / name / "dashcam.mp4").write_text("not read")
        write_bag(tmp_path / name / "bags/run", [value] * 20)
        files = cache_module.files_of(tmp_path / name, [load_rig(tmp_path / "rig.toml")])
        assert {path.name for path in files} == {"drive.toml", "metadata.yaml", "run.db3"}
        keys.add(cache_module.digest_of(tmp_path / name, files))
    assert len(keys) == 2


@pytest.mark.parametrize("name", ["../elsewhere.csv", "deep/down/here/imu.csv", "imu.json"])
def test_any_file_that_is_read_counts_as_the_drives_content(masked_bundle, drives, passes, name):
    (drives[0] / "deep/down/here").mkdir(parents=True)
    outside = (drives[0] / "imu.csv").rename(drives[0] / name)
    (drives[0] / "drive.toml").write_text(f"[files]\nimu = '{name}'")
    assert not figures(masked_bundle, drives[:1])["outages"]
    outside.write_text("".join(outside.read_text().splitlines(keepends=True)[:2000]))
    assert figures(masked_bundle, drives[:1])["outages"]


def test_the_cache_is_bounded(masked_bundle, drives, passes, cache, monkeypatch):
    monkeypatch.setattr(cache_module, "MAX_MB", 0.03)
    list(replay_drives(masked_bundle, drives))
    assert 0 < sum(path.stat().st_size for path in cache.iterdir()) < 0.03 * 2**20
    assert len(list(cache.iterdir())) < 3


def test_a_bad_drive_is_reported_and_fails_only_a_gate(bundle, drives, tmp_path):
    table = drives[1] / "imu.csv"
    table.with_suffix(".csv.gz").write_bytes(table.read_bytes())  # which is no gzip
    table.unlink()
    listed = [*drives, tmp_path / "nowhere"]
    found = audit(bundle, listed, sweep_windows=0, limits=Limits(max_ece=1))
    assert set(found.failed) == {str(drives[1]), str(tmp_path / "nowhere")}
    assert found.subsets == audit(bundle, drives[::2], sweep_windows=0).subsets
    assert "some drives could not be read" in found.problems
    report = limphome("audit", bundle, *listed, "--sweep-windows=0").stdout
    assert "imu.csv.gz cannot be read" in " ".join(report.split())
    done = limphome("replay", bundle, *listed, "--jsonl", "--workers=2")
    assert done.stderr.count("Left out: ") == 2
    expected = [
        {"drive": str(drive), **json.loads(tick.to_json())}
        for drive in drives[::2]
        for tick in replay(bundle, drive)
    ]
    assert list(map(json.loads, done.stdout.splitlines())) == expected
    (tmp_path / os.fsdecode(b"caf\xe9")).mkdir()
    assert (
        "caf? holds no data"
        in next(replay_drives(bundle, [tmp_path / os.fsdecode(b"caf\xe9")])).error
    )
    assert "None of the drives" in refusal("replay", bundle, *drives, "--check")


def test_a_drive_that_kills_its_worker_costs_no_other(masked_bundle, drives):
    class Deadly:
        def __call__(self, backends, drive, progress):
            return drive.name if drive.name != "sim-07" else os._exit(1)

    with open_backend(load_bundle(masked_bundle), "onnxruntime") as backend:
        found = list(dispatch.over_drives(Deadly(), str, [backend], drives, Fleet(2, cache=False)))
    assert [each.result for each in found] == ["sim-06", None, "sim-00"]
    assert "failed more than once" in found[1].error


@pytest.fixture
def cluster(tmp_path):
    def start(module, *options):
        command = [
            sys.executable,
            "-m",
            f"distributed.cli.{module}",
            "--host=127.0.0.1",
            "--no-dashboard",
            *options,
        ]
        return subprocess.Popen(
            [*command, "--dashboard-address=127.0.0.1:0", f"--scheduler-file={card}"],
            stderr=subprocess.DEVNULL,
        )

    card = tmp_path / "scheduler.json"
    processes = [start("dask_scheduler", "--port=0")]
    processes += [
        start("dask_worker", "--nthreads=1", "--no-nanny", f"--name={at}") for at in (1, 2)
    ]
    try:
        with Client(scheduler_file=card, timeout=60) as client:
            client.wait_for_workers(2, timeout=60)
            yield client, processes
    finally:
        for process in processes:
            process.kill()
            process.wait()


def test_a_cluster_that_loses_a_worker_gives_the_same_as_one_process(
    bundle, drives, cluster, passes
):
    (client, processes), killed, done = cluster, [], threading.Event()
    drives += [shutil.copytree(drives[0], drives[0].with_name("again"))]

    def kill_one_at_work():
        while not killed and not done.is_set():
            for address in [address for address, tasks in client.processing().items() if tasks][:1]:
                killed.append(processes[int(client.scheduler_info()["workers"][address]["name"])])
                killed[0].send_signal(signal.SIGKILL)
            time.sleep(0.01)

    (killer := threading.Thread(target=kill_one_at_work)).start()
    spread = Fleet(scheduler=client.scheduler.address, cache=False)
    try:
        found = figures(bundle, drives, spread)
    finally:
        done.set()
        killer.join()
    assert (len(killed), passes, found["failed"]) == (1, [], {})
    assert found == figures(bundle, drives, ALONE)
    (remote,) = replay_drives(bundle, drives[:1], fleet=spread)
    assert list(remote.predictions()) == list(replay(bundle, drives[0]))


def test_a_scheduler_that_is_not_there_is_named(masked_bundle, drives, monkeypatch):
    with pytest.raises(InputError, match="No Dask scheduler answers at nonsense://"):
        audit(masked_bundle, drives, fleet=Fleet(scheduler="nonsense://x"))
    monkeypatch.setitem(sys.modules, "distributed", None)
    with pytest.raises(InputError, match=r"\[dask\] extra"):
        audit(masked_bundle, drives, fleet=Fleet(scheduler="tcp://127.0.0.1:1"))
