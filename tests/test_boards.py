"""What real boards do that a plain Linux login does not, over a real sshd."""

import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
from helpers import built, conv, loop_model, need_part
from replays import benchmark_model, program
from servers import descendants, processes_with, wait_for

import edgemeter
from edgemeter.devices import ssh
from edgemeter.devices.device import Device
from edgemeter.runtimes import survey

QUICK = ("--duration", "50ms")
APPLETS = (
    "sh cat chmod df echo env grep gzip id kill ls mkdir od printf rm rmdir sed sha256sum sleep tail touch tr uname"
)


def of_size(megabytes, name, width=256):
    """Its weights differ with `width`."""
    rows = int(megabytes * 1e6 / 4 / width)
    return built("tflite", lambda net: net.dense(net.input((1, rows)), width), path=name)


def buildroot(lacking=""):
    """A login with BusyBox alone, as Buildroot configures it: no taskset, no timeout, and a tar without -m."""
    need_part(None if (busybox := shutil.which("busybox")) else "busybox is missing")
    (folder := Path("applets").absolute()).mkdir()
    for name in set(APPLETS.split()) - {lacking}:
        (folder / name).symlink_to(busybox)
    program(
        folder / "tar", f'case $1 in *m*) echo "tar: invalid option -- m" >&2; exit 1;; esac; exec {busybox} tar "$@"'
    )
    return f"PATH={folder} exec {folder}/sh"


@pytest.mark.parametrize(
    "login",
    [
        "exec bash",
        "exec tcsh",
        r"printf '\\033]0;board\\007'; exec sh",
        "echo 'edgemeter-rig 3: do not reboot'; exec sh",
    ],
)
def test_any_login_works(cli, start_sshd, login):
    need_part(None if shutil.which(shell := login.split()[-1]) else f"{shell} is missing")
    sshd = start_sshd(login=login)
    found = edgemeter.measure(conv("tflite"), device=sshd.device, cpus="0", duration=0.05)
    assert (found.setup.system, found.setup.cpus, found.setup.runtime) == ("Linux", (0,), "litert")
    with Device(sshd.device).connected() as device:
        assert device.transport.run("echo 'a!b' \"%s\" é\\$\necho `echo c`").output == "a!b %s é$\nc\n"
    assert not os.listdir(sshd.work)


def test_a_board_with_busybox_alone(cli, start_sshd):
    sshd, tool = start_sshd(login=buildroot()), benchmark_model()
    assert edgemeter.measure(conv("tflite"), device=sshd.device, binary=tool).latency_ms == 24.2505
    assert edgemeter.measure(conv("onnx"), device=sshd.device, duration=0.05).latency_ms > 0
    pinned = cli("measure", "model.tflite", "--device", sshd.device, "--binary", tool, "--cpus", "0")
    assert "it has no taskset" in pinned.error
    (record,) = cli("devices", sshd.device, "--binary", tool, "--json").records
    works = {each["name"]: each["works"] for each in record["checks"]}
    assert (works["copy files"], works["run TFLite"], works["run ONNX"], works["pin cores"]) == (
        True,
        True,
        True,
        False,
    )
    assert not os.listdir(sshd.work)


def test_a_missing_gzip_is_named(cli, start_sshd):
    sshd = start_sshd(login=buildroot(lacking="gzip"))
    assert "it has no gzip" in cli("measure", conv("tflite"), "--device", sshd.device).error


@pytest.mark.parametrize("is_busybox", [True, False])
def test_a_program_does_not_outlive_a_killed_run(start_sshd, is_busybox):
    sshd = start_sshd(login=buildroot() if is_busybox else None)
    tool = benchmark_model(then=f"trap '' TERM; touch {os.getcwd()}/started; while :; do sleep 1; done")
    command = ["measure", conv("tflite"), "--device", sshd.device, "--binary", tool]
    process = subprocess.Popen([sys.executable, "-m", "edgemeter", *command])
    wait_for(Path("started").exists)
    process.kill()
    process.wait()
    wait_for(lambda: not os.listdir(sshd.work))
    assert not processes_with(f"{sshd.work}/edgemeter-work-{os.getuid()}/run/") or wait_for(
        lambda: not sshd.running(), 1
    )


def test_a_full_disk_is_named_and_leaves_no_lock(cli, start_sshd):
    sshd = start_sshd(disk="size=1m")
    (sshd.seen / "filler").write_bytes(bytes(1 << 20))
    assert "no space is left" in cli("measure", conv("tflite"), "--device", sshd.device, *QUICK).error
    assert os.listdir(sshd.seen) == ["filler"]
    checked = cli("devices", sshd.device)
    assert checked.status == 0 and "copy files      no: could not write" in checked.out
    (sshd.seen / "filler").unlink()
    (left := sshd.seen / f"edgemeter-work-{os.getuid()}").mkdir()
    (left / "lock").touch()  # as a power cut may leave it
    assert cli("measure", "model.tflite", "--device", sshd.device, "--timeout", "5s", *QUICK).status == 0


def test_each_model_needs_room_only_for_itself(cli, start_sshd):
    sshd = start_sshd(disk="size=2m")
    models = [of_size(3.6, "big.tflite"), *(of_size(0.87, f"{i}.tflite", 256 + i) for i in range(6))]
    result = cli("measure", *models, "--device", sshd.device, "--duration", "20ms", "--json")
    assert [each["model"] for each in result.records if each.get("latency_ms")] == models[1:], result.err
    assert "error: big.tflite: ssh://board has no space left for its 3.43 MB" in result.err


def test_a_read_only_folder_is_refused_at_once(cli, start_sshd):
    sshd = start_sshd(disk="ro")
    assert "cannot be written" in cli("measure", conv("tflite"), "--device", sshd.device).error


def spinning(sshd):
    """The worker, once it has used a second of processor time."""

    def busy():
        stats = {pid: Path(f"/proc/{pid}/stat").read_text().split() for pid in processes_with(f"{sshd.work}/")}
        return next((pid for pid, stat in stats.items() if "python" in stat[1] and int(stat[13]) > 100), None)

    def safely():
        try:
            return busy()
        except OSError:  # one of them ended meanwhile
            return None

    return wait_for(safely)


def test_ctrl_c_ends_the_worker_before_the_lock_is_freed(sshd):
    command = [sys.executable, "-m", "edgemeter", "measure", loop_model(10**12), "--device", sshd.device]
    process = subprocess.Popen(command, stderr=subprocess.DEVNULL)
    worker = spinning(sshd)
    process.send_signal(signal.SIGINT)
    wait_for(lambda: not os.listdir(sshd.work))
    assert worker not in sshd.running() and process.wait() == 130


def test_a_stopped_worker_is_ended(cli, sshd):
    stopper = threading.Thread(target=lambda: os.kill(spinning(sshd), signal.SIGSTOP))
    stopper.start()
    assert "did not answer" in cli("measure", loop_model(10**12), "--device", sshd.device, "--timeout", "4s").error
    stopper.join()
    assert wait_for(lambda: not sshd.running(), 3)


def test_the_shells_of_a_silent_link_are_ended_at_the_next_contact(sshd):
    with Device(sshd.device).connected() as device:
        device.lock(0)
        device.transport.start(f"{device.tracked('x')} sleep 1000", subprocess.DEVNULL)
        wait_for(lambda: len([pid for pid in descendants(sshd.process.pid) if name_of(pid) == "sleep"]))
        family = descendants(sshd.process.pid)
        silent = [pid for pid in family if name_of(pid).startswith("sshd")]
        for pid in silent:
            os.kill(pid, signal.SIGSTOP)
        try:
            device.transport.open()
            device.lock(0)
            assert wait_for(
                lambda: (
                    not any(Path(f"/proc/{x}/cmdline").read_bytes() for x in set(family) - set(silent) if name_of(x))
                ),
                5,
            )
        finally:
            for pid in silent:
                os.kill(pid, signal.SIGKILL)


def name_of(pid):
    try:
        return Path(f"/proc/{pid}/comm").read_text().strip()
    except OSError:
        return ""


def test_paths_may_start_at_the_home_and_hold_a_plus(sshd):
    (sshd.folder / "py3+gpu").mkdir()
    program(sshd.folder / "py3+gpu/python", f'exec {sys.executable} "$@"')
    found = edgemeter.measure(conv("onnx"), device="ssh://board?python=~/py3+gpu/python&folder=~/em", duration=0.05)
    assert found.latency_ms > 0 and (sshd.folder / "em").is_dir() and not (sshd.folder / "~").exists()


def test_a_python_that_does_not_start_is_named(cli, sshd, monkeypatch):
    def error(python, *more):
        return cli("measure", conv("tflite"), "--device", f"{sshd.device}&python={python}", *more).error

    assert "it has no /no/such/python" in error("/no/such/python")
    broken = program("broken", "echo 'error while loading shared libraries: libpython3.so' >&2; exit 127")
    assert "does not start (error while loading shared libraries: libpython3.so)" in error(broken)
    monkeypatch.setattr(survey, "_LEAST_S", 0)
    start, hangs = time.monotonic(), program("hangs", "sleep 1000; true")
    assert "hangs did not start within 1 s" in error(hangs, "--timeout", "1s")
    assert time.monotonic() - start < 20 and wait_for(lambda: not processes_with(hangs), 3)


def test_the_advice_for_a_missing_runtime_works_on_debian(cli, sshd):
    error = cli("measure", conv("tflite"), "--device", f"ssh://board?folder={sshd.work}&python=/usr/bin/python3").error
    assert "python3 -m venv ~/venv" in error and "ssh://board?python=~/venv/bin/python" in error


def test_a_device_whose_runtime_is_broken_is_lost_and_its_work_moves(cli, sshd):
    Path("site/ai_edge_litert").mkdir(parents=True)
    Path("site/ai_edge_litert/__init__.py").write_text("raise ImportError('libatomic.so.1 is missing')")
    python = program("python", f'PYTHONPATH={os.getcwd()}/site exec {sys.executable} "$@"')
    models = conv("tflite", path="a.tflite"), conv("tflite", path="b.tflite")
    result = cli(
        "measure", *models, "--device", f"{sshd.device}&python={python}", "--device", "local", *QUICK, "--json"
    )
    assert [(each["model"], each["setup"]["device"]) for each in result.records] == [(x, "local") for x in models]
    assert "ssh://board is lost (litert does not start there: libatomic.so.1 is missing)" in result.err


def test_ssh_that_cannot_share_a_connection(sshd, monkeypatch):
    """As on Windows."""
    monkeypatch.setattr(ssh, "SHARES_CONNECTION", False)
    assert edgemeter.measure(conv("tflite"), device=sshd.device, binary=benchmark_model()).latency_ms == 24.2505
    assert sshd.logins > 3 and not os.listdir(sshd.work)
