import json
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
from helpers import built, conv, loop_model, node, onnx_file, users_folder, weights
from replays import benchmark_model, sysfs
from servers import descendants, wait_for

import edgemeter
from edgemeter.devices import device as device_module
from edgemeter.devices.device import Device
from edgemeter.devices.ssh import Ssh
from edgemeter.records.errors import LinkError, RunError

QUICK = ("--duration", "50ms")
HOSTILE = "a b;$(touch x).tflite"
GOVERNOR = "devices/system/cpu/cpufreq/policy0/scaling_governor"


def test_models_are_measured_over_one_connection_and_nothing_is_left(cli, sshd, monkeypatch):
    pushed, push = [], Ssh.push
    monkeypatch.setattr(Ssh, "push", lambda self, files, folder: (pushed.extend(files), push(self, files, folder)))
    models = [conv("tflite", path=HOSTILE), conv("tflite", path="same.tflite"), *[conv("onnx")] * 10]
    result = cli("measure", *models, "--device", sshd.device, "--cpus", "0", "--profile", *QUICK, "--json")
    assert result.status == 0, result.err
    first = result.records[0]
    assert [record["model"] for record in result.records] == models
    assert (first["setup"]["device"], first["setup"]["cpus"], first["setup"]["runtime"]) == (
        "ssh://board",
        [0],
        "litert",
    )
    assert first["latency_ms"] > 0 and first["layers"] and result.records[2]["setup"]["runtime"] == "onnxruntime"
    assert sorted(pushed) == ["model.onnx", "model.tflite", "worker.zip", "worker.zip"]
    assert (sshd.logins, os.listdir(sshd.work)) == (1, [])
    assert not [path for folder in (Path(), sshd.folder) for path in folder.rglob("x")]


def test_the_board_needs_only_the_runtime(sshd):
    """Its Python can import NumPy and ONNX Runtime, and neither edgemeter nor anything else that it depends on."""
    import onnxruntime

    os.mkdir("site")
    for package in (Path(np.__file__).parent, Path(onnxruntime.__file__).parent):
        for each in package.parent.glob(f"{package.name}*"):
            os.symlink(each, Path("site", each.name))
    Path("python").write_text(
        f'#!/bin/sh\nPYTHONPATH={os.getcwd()}/site exec {os.path.realpath(sys.executable)} -S "$@"\n'
    )
    os.chmod("python", 0o755)
    device = f"{sshd.device}&python={os.getcwd()}/python"
    model = onnx_file(
        [node("MatMul", ["x", "w"], ["y"])],
        {"x": [4, 64]},
        constants={"w": weights(64, 64)},
        save_as_external_data=True,
        location="w.data",
    )
    np.save("x.npy", weights(4, 64))
    found = edgemeter.measure(model, device=device, inputs={"x": "x.npy"}, duration=0.05)
    assert found.setup.runtimes == (f"onnxruntime {onnxruntime.__version__}",)
    with pytest.raises(edgemeter.EdgemeterError, match="pip install ai-edge-litert"):
        edgemeter.measure(conv("tflite"), device=device)


def test_the_users_files_in_the_folder_are_left_alone(cli, sshd):
    untouched = users_folder(sshd.work)
    assert cli("devices", sshd.device).status == 0
    assert cli("measure", conv("tflite"), "--device", sshd.device, *QUICK).status == 0
    assert untouched()


def test_a_binary_is_pushed_and_run(sshd):
    found = edgemeter.measure(conv("tflite", path=HOSTILE), device=sshd.device, binary=benchmark_model("my tool"))
    assert (found.latency_ms, len(found.setup.binary_sha256)) == (24.2505, 64)


def test_true_statuses_and_time_outs(sshd):
    with Device(sshd.device).connected() as device:
        assert device.transport.run("echo out; echo err >&2; exit 255") == (255, "out\nerr\n")
        with pytest.raises(RunError, match="no answer within"):
            device.transport.run("sleep 3", 0.3)
        sshd.kill()
        with pytest.raises(LinkError):
            device.transport.run("true")


def test_a_model_that_hangs_is_ended_on_the_board(cli, sshd):
    assert (
        "did not answer within 1 s"
        in cli("measure", loop_model(2**60), "--device", sshd.device, "--timeout", "1s").error
    )

    assert not sshd.running()


def test_host_keys_are_still_checked(cli, sshd):
    (sshd.folder / "known_hosts").write_text("")
    assert "Host key verification failed" in cli("devices", sshd.device).error
    assert sshd.logins == 0


@pytest.mark.parametrize(
    "address", ["ssh://-oProxyCommand=x", "ssh://a b", "ssh://", "adb://-s", "ssh://h?port=1", "pi"]
)
def test_bad_addresses(cli, address):
    assert cli("devices", address).status == 2


def test_a_lock_keeps_two_runs_apart(cli, sshd):
    with Device(sshd.device).connected() as holder:
        holder.lock(0)
        result = cli("measure", conv("tflite"), "--device", sshd.device, "--timeout", "0.2s")
        assert f"in use by process {os.getpid()}" in result.error
        assert "in use" in cli("devices", sshd.device).err
    assert cli("measure", conv("tflite"), "--device", sshd.device, *QUICK).status == 0


def pinned_run(sshd, root):
    command = [
        "measure",
        conv("tflite"),
        "--device",
        f"{sshd.device}&sysfs={root}",
        "--frequency",
        "max",
        "--duration",
        "1m",
    ]
    process = subprocess.Popen([sys.executable, "-m", "edgemeter", *command], stderr=subprocess.DEVNULL)
    wait_for(lambda: (root / GOVERNOR).read_text() == "userspace\n")
    return process


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_the_clock_is_restored_however_the_run_ends(sshd, ending):
    process = pinned_run(sshd, root := sysfs())
    process.send_signal(ending)
    process.wait()
    assert wait_for(lambda: (root / GOVERNOR).read_text() == "schedutil\n" and not os.listdir(sshd.work))


def test_the_clock_is_restored_at_the_next_contact(cli, sshd):
    process = pinned_run(sshd, root := sysfs())
    process.send_signal(signal.SIGSTOP)
    sshd.kill(everything=True)
    for pid in descendants(process.pid):
        os.kill(pid, signal.SIGKILL)
    process.kill()
    process.wait()
    assert (root / GOVERNOR).read_text() == "userspace\n"
    sshd.start()
    assert "now restored" in cli("devices", f"{sshd.device}&sysfs={root}").err
    assert (root / GOVERNOR).read_text() == "schedutil\n"


def test_retries_are_bounded(cli, sshd, monkeypatch):
    monkeypatch.setattr(device_module, "RECONNECT_PAUSES_S", (0.05, 0.05))
    killer = threading.Thread(
        target=lambda: (wait_for(lambda: list(sshd.work.glob("*/run/*/model.tflite"))), sshd.kill())
    )
    killer.start()
    result = cli("measure", conv("tflite"), "--device", sshd.device, "--duration", "20s")
    killer.join()
    assert result.status == 1 and "in 2 tries" in result.err


def test_a_build_survives_a_restart_of_sshd(cli, sshd):
    journal, before = Path("p.predictor.journal").absolute(), []

    def restart():
        wait_for(lambda: journal.exists() and journal.read_bytes().count(b"\n") > 30, 120)
        sshd.kill()
        before.extend(journal.read_text().splitlines()[:30])
        sshd.start()

    thread = threading.Thread(target=restart)
    thread.start()
    result = cli("build", "--device", sshd.device, "--budget", "25s", "-o", "p.predictor", "--keep-journal", "--json")
    thread.join()
    assert result.status == 0, result.err
    assert "connecting again" in result.err and sshd.logins == 2
    assert journal.read_text().splitlines()[:30] == before and "conv+relu" in json.loads(before[0])["rules"]
    model = built("tflite", lambda net: net.conv(net.input((1, 32, 32, 16)), 16, 3))
    assert edgemeter.predict(model, "p.predictor").setup.device == "ssh://board"


def test_calibrate_over_ssh(sshd):
    found = edgemeter.calibrate("cortexA76cpu_tflite21", conv("tflite"), device=sshd.device, duration=0.05)
    assert (found.setup.device, found.setup.runtime, found.setup.cpus) == ("ssh://board", "litert", None)
