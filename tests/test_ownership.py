"""edgemeter deletes only what it made, runs no file's content, and leaves nothing behind when it is stopped."""

import json
import os
import shlex
import shutil
import signal
import stat
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import FIXTURES, conv, users_folder
from replays import sysfs
from servers import wait_for

import edgemeter
from edgemeter.devices.device import Device
from edgemeter.devices.guard import CLOCK, MARK
from edgemeter.prepare.weights.folder import new_folder
from edgemeter.training.journal import Journal

QUICK = ("--duration", "20ms")
POLICY = "devices/system/cpu/cpufreq/policy0"


@pytest.mark.parametrize("absolute", [True, False])
def test_the_users_files_in_the_folder_are_left_alone(cli, absolute):
    untouched = users_folder(Path("my work"))
    device = f"local?folder={os.path.abspath('my work') if absolute else 'my work'}"
    assert cli("devices", device).status == 0
    assert cli("measure", conv("tflite"), "--device", device, *QUICK).status == 0
    assert untouched()


@pytest.mark.parametrize("only_a_lock", [True, False])
def test_a_folder_with_our_name_but_not_our_mark_is_refused(cli, only_a_lock):
    (folder := Path(Device("local?folder=work").folder)).mkdir(parents=True)
    (folder / "lock").write_text("mine")
    untouched = (lambda: (folder / "lock").read_text() == "mine") if only_a_lock else users_folder(folder)
    assert "holds files that edgemeter did not make" in cli("devices", "local?folder=work").error
    assert untouched()


def test_a_lock_that_goes_while_it_is_read_was_ours(cli, monkeypatch):
    (folder := Path(Device("local?folder=work").folder)).mkdir(parents=True)
    (folder / "lock").write_text("1 0a1b process 1 on elsewhere\n")
    Path("bin").mkdir()
    for reader in ("cat", "grep"):
        ending_run = 'case "$*" in *lock) rm -f lock;; esac'
        Path("bin", reader).write_text(f'#!/bin/sh\n{ending_run}\nexec {shutil.which(reader)} "$@"\n')
        Path("bin", reader).chmod(0o755)
    monkeypatch.setenv("PATH", f"{os.path.abspath('bin')}{os.pathsep}{os.environ['PATH']}")
    assert cli("devices", "local?folder=work").status == 0


def test_a_late_push_does_not_bring_the_folder_back():
    with Device("local?folder=work").connected() as device:
        device.lock(0)
    with pytest.raises(edgemeter.EdgemeterError, match="could not make a folder"):
        device.put({"model": b""}, "late")
    assert os.listdir("work") == []


def left_behind(device, **files):
    (folder := Path(Device(device).folder)).mkdir(parents=True)
    for name, text in {MARK: "", **files}.items():
        (folder / name).write_text(text)
    return folder


def test_what_a_killed_run_left_is_cleared(cli):
    folder = left_behind("local?folder=work", lock="")
    (folder / "run").mkdir()
    assert cli("measure", conv("tflite"), "--device", "local?folder=work", "--timeout", "5s", *QUICK).status == 0
    assert os.listdir("work") == []


@pytest.mark.parametrize(
    "line",
    [
        "touch {here}/ran",
        "{here}/ran 1",
        "{root}/" + POLICY + "/scaling_governor $(touch${{IFS}}{here}/ran)",
        "{root}/" + POLICY + "/../../../../../../ran 1",
    ],
)
def test_the_stored_clock_is_data(cli, line):
    device = f"local?folder=work&sysfs={(root := sysfs())}"
    left_behind(device, **{CLOCK: line.format(here=os.getcwd(), root=root) + "\n"})
    assert "could not be restored" in cli("devices", device).err
    assert not Path("ran").exists()
    assert (root / POLICY / "scaling_governor").read_text() == "schedutil\n"


def test_one_lock_whatever_the_temporary_folder():
    os.mkdir("other")
    command = [sys.executable, "-m", "edgemeter", "measure", conv("tflite"), "--timeout", "0.2s"]
    with Device().connected() as holder:
        holder.lock(0)
        settings = os.environ | {"TMPDIR": os.path.abspath("other")}
        done = subprocess.run(command, env=settings, capture_output=True, text=True)
    assert f"in use by process {os.getpid()}" in done.stderr


# Stops for good at its nth call of a function, and says so.
_PAUSING = """
import importlib, itertools, signal, sys, time
signal.signal(signal.SIGHUP, signal.SIG_DFL)  # in case the tests run under nohup
signal.signal(signal.SIGINT, signal.default_int_handler)
from edgemeter.__main__ import main
module, _, name = sys.argv.pop(1).rpartition(".")
module, nth, calls = importlib.import_module(module), int(sys.argv.pop(1)), itertools.count(1)
original = getattr(module, name)
def pausing(*arguments, **more):
    if next(calls) == nth:
        open("paused", "w").close()
        time.sleep(600)
    return original(*arguments, **more)
setattr(module, name, pausing)
main()
"""


def stopped(number, function, nth, *arguments):
    """The status and the error output of a command that gets a signal, twice, as from `timeout`."""
    os.mkdir("scratch")
    process = subprocess.Popen(
        [sys.executable, "-c", _PAUSING, function, str(nth), *map(str, arguments)],
        env=os.environ | {"TMPDIR": os.path.abspath("scratch")},
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
    )
    wait_for(lambda: Path("paused").exists() or process.poll() is not None, 120)
    process.send_signal(number)
    process.send_signal(number)
    errors = process.communicate(timeout=60)[1]
    assert (process.returncode, errors.splitlines()[-1]) == (128 + number, "error: interrupted")
    assert [*Path("scratch").glob("edgemeter*"), *Path().glob(".edgemeter*")] == []


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_keeps_what_was_measured(examples, number):
    command = ("measure", examples["tflite"], "--duration", "1h", "-o", "m.json")
    stopped(number, "edgemeter.timing.protocol.Plan", 30, *command)
    assert "interrupted after" in edgemeter.Measurement.load("m.json")[0].warnings[-1]


@pytest.mark.parametrize(
    ("function", "command"),
    [
        ("os.fsync", "quantize {onnx} --to dynamic --duration 20ms -o out.onnx"),
        ("numpy.save", "weights {tflite} -o out"),
    ],
)
def test_sigterm_leaves_no_scratch_files(examples, function, command):
    stopped(signal.SIGTERM, function, 1, *command.format(**examples).split())
    assert list(Path().glob("out*")) == []


def mode(path):
    return stat.S_IMODE(os.stat(path).st_mode)


@pytest.mark.parametrize(
    "command",
    [
        "measure {tflite} --duration 20ms -o out.json",
        "convert {onnx} -o out.json",
        f"import {FIXTURES}/measurement_v1.json -o out.json",
        f"report {FIXTURES}/measurement_v1.json --format vlab -o out.json",
    ],
)
def test_writing_keeps_a_link_and_a_mode(cli, examples, command):
    os.mkdir("far")
    Path("far/real.json").write_text("old")
    os.chmod("far/real.json", 0o600)
    os.symlink("far/real.json", "out.json")
    assert cli(*command.format(**examples).split()).status == 0
    assert (os.readlink("out.json"), mode("far/real.json"), os.listdir("far")) == (
        "far/real.json",
        0o600,
        ["real.json"],
    )
    assert json.loads(Path("far/real.json").read_text())


def test_an_export_keeps_a_link_and_modes_and_spares_other_files(cli, examples):
    os.mkdir("real", 0o700)
    os.symlink("real", "out")
    edgemeter.weights(examples["tflite"], "out")
    os.chmod("real/manifest.json", 0o600)
    edgemeter.weights(examples["tflite"], "out")
    assert (os.readlink("out"), mode("real"), mode("real/manifest.json")) == ("real", 0o700, 0o600)
    with pytest.raises(edgemeter.EdgemeterError, match="other files"), new_folder("out"):
        os.mkdir("real/made meanwhile")
    assert Path("real/made meanwhile").is_dir()


def test_a_report_spares_logs_that_it_did_not_write(cli):
    command = ("report", FIXTURES / "measurement_v1.json", "--format", "vlab", "-o", "report.json")
    assert [cli(*command).status for _ in range(2)] == [0, 0]
    Path("error.log").write_text("my server's errors")
    assert "did not write" in cli(*command).error
    assert Path("error.log").read_text() == "my server's errors"


def test_an_empty_file_in_a_journals_place_is_not_deleted():
    Path("theirs.journal").touch()
    with Journal(Path("theirs.journal")), Journal(Path("ours.journal")):
        pass
    assert os.listdir() == ["theirs.journal"]


def test_a_folder_that_an_ending_run_removes_is_made_again(monkeypatch):
    os.mkdir("bin")
    once = shlex.quote(os.path.abspath("removed"))
    script = f'#!/bin/sh\n{shutil.which("mkdir")} "$@"\n[ -e {once} ] || {{ touch {once}; rmdir "$4"; }}\n'
    Path("bin/mkdir").write_text(script)
    Path("bin/mkdir").chmod(0o755)
    monkeypatch.setenv("PATH", f"{os.path.abspath('bin')}:{os.environ['PATH']}")
    assert edgemeter.check_device("local").setup.device == "local"
    assert Path("removed").exists()
