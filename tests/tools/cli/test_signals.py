"""A command that is stopped or killed ends at once, and leaves nothing that is in the way."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from limphome.runtime import InputError
from limphome.runtime.common.files import new_folder
from support.commands import limphome, start

# Stands in for building an engine: one call into a library, during which Python runs no handler.
STUCK_IN_A_BUILD = """
import hashlib, sys
from limphome.runtime.inference.backends import base
from limphome.tools.cli.main import main

def build(backend):
    print("building", flush=True)
    hashlib.pbkdf2_hmac("sha256", b"", b"", 2**31 - 1)

base.Backend.checked = build
sys.exit(main(sys.argv[1:]))
"""
DRAFTING = """
import sys, time
from limphome.runtime.common.files import new_folder

with new_folder(sys.argv[1]) as draft:
    (draft / "half").touch()
    print("drafting", flush=True)
    time.sleep(600)
"""


def python(code, *arguments):
    return subprocess.Popen(
        [sys.executable, "-c", code, *map(str, arguments)], stdout=subprocess.PIPE, text=True
    )


def children_of(process):
    listed = (path.read_text() for path in Path(f"/proc/{process.pid}/task").glob("*/children"))
    return [int(child) for children in listed for child in children.split()]


@pytest.mark.parametrize(
    ("command", "number"), [("run", signal.SIGTERM), ("selftest", signal.SIGINT)]
)
def test_a_signal_ends_a_command_that_is_building_engines(masked_bundle, tmp_path, command, number):
    with python(STUCK_IN_A_BUILD, command, masked_bundle, "--out", tmp_path / "out") as process:
        try:
            assert process.stdout.readline() == "building\n"
            time.sleep(0.2)
            process.send_signal(number)
            assert process.wait(30) == 128 + number
        finally:
            process.kill()
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_a_killed_audit_takes_its_workers_with_it(masked_bundle, material, tmp_path, number):
    drives = [tmp_path / "first", tmp_path / "second"]
    for drive in drives:
        drive.mkdir()
        (drive / "imu.csv").symlink_to(material.held_out[0] / "imu.csv")
        (drive / "drive.toml").write_text("[files]\nchassis = 'bus.log'")
        os.mkfifo(drive / "bus.log")  # on which its worker waits for ever
    rows = ["--rows", tmp_path / "rows.csv", "--sweep-windows=0"]
    with start(
        "audit", masked_bundle, *drives, "--workers=2", *rows, start_new_session=True
    ) as process:
        try:
            with (drives[0] / "bus.log").open("w"):  # returns once a worker reads it
                assert len(children_of(process)) >= 2
                process.send_signal(number)
                process.communicate(timeout=30)  # which needs all that hold its output to end
        except BaseException:
            os.killpg(process.pid, signal.SIGKILL)
            raise
    if number == signal.SIGKILL:
        limphome("audit", masked_bundle, material.held_out[0], *rows)
    assert not list(tmp_path.glob(".*"))


@pytest.mark.parametrize("exists", [True, False])
def test_the_draft_of_a_killed_command_is_cleared_by_the_retry_and_not_before(tmp_path, exists):
    out = tmp_path / "bundle"
    if exists:
        out.mkdir()
    with python(DRAFTING, out) as process:
        try:
            assert process.stdout.readline() == "drafting\n"
            with pytest.raises((InputError, ZeroDivisionError)), new_folder(out):
                raise ZeroDivisionError
            assert len(list(tmp_path.rglob("half"))) == 1
        finally:
            process.kill()
    with new_folder(out) as draft:
        (draft / "whole").touch()
    assert sorted(tmp_path.rglob("*")) == [out, out / "whole"]
