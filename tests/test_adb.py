import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

import pytest
from decoders import gguf_file, llama_tool
from helpers import conv, need_part, users_folder
from replays import benchmark_model, executor_runner, sized_benchmark_model, sysfs
from servers import NOBODY, Adbd

DEVICE = "phone"


@pytest.fixture(scope="module")
def adbd():
    need_part(Adbd.obstacle())
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        os.chmod(folder, 0o755)
        server = Adbd(Path(folder))
        yield server
        server.stop()


@pytest.fixture
def run(adbd):
    Path("home").mkdir()
    Path("home/devices.toml").write_text(
        f'[devices.phone]\naddress = "adb://{Adbd.serial}"\nfolder = "{adbd.work}/ours"'
    )
    return lambda *words: adbd.run(sys.executable, "-m", "edgemeter", *words, "--json")


def test_a_model_with_any_name_is_measured(adbd, run):
    model = conv("tflite", path="a b;$(touch x).tflite")
    done = run("measure", model, "--device", DEVICE, "--binary", benchmark_model(), "--cpus", "0x1", "--profile")
    assert done.returncode == 0, done.stderr
    record = json.loads(done.stdout)
    assert (record["model"], record["latency_ms"], len(record["layers"])) == (model, 24.2505, 2)
    assert (record["setup"]["runtime"], record["setup"]["cpus"]) == ("benchmark_model", [0])
    assert not [
        path for folder in (Path(), adbd.work) for path in folder.rglob("*") if path.name in ("x", "run", "lock")
    ]


def test_a_pte_file_is_measured_by_executor_runner(run):
    done = run("measure", conv("pte"), "--device", DEVICE, "--binary", executor_runner(), "--duration", "0.1")
    record = json.loads(done.stdout)
    assert (record["latency_ms"], record["first_run_ms"], record["setup"]["runtime"]) == (5, 9, "executorch")


def test_the_users_files_in_the_folder_are_left_alone(adbd, run):
    untouched, device = users_folder(theirs := adbd.work / "theirs"), f"{DEVICE}?folder={adbd.work}/theirs"
    for path in (theirs, *theirs.rglob("*")):
        os.chown(path, NOBODY, NOBODY)
    assert run("devices", device).returncode == 0
    assert run("measure", conv("tflite"), "--device", device, "--binary", benchmark_model()).returncode == 0
    assert untouched()
    shutil.rmtree(theirs)


def test_listing_and_checking(run):
    checked = json.loads(run("devices", DEVICE).stdout)
    assert (checked["setup"]["root"], checked["setup"]["system"]) == (False, "Linux")
    assert any("ai.google.dev" in warning for warning in checked["warnings"])
    assert [json.loads(line)["name"] for line in run("devices").stdout.splitlines()] == [
        "local",
        DEVICE,
        f"adb://{Adbd.serial}",
    ]


def test_a_crash_is_an_error_even_over_the_old_protocol(adbd, run, monkeypatch):
    """`adb shell -x` always exits with 0, as adb does on phones before Android 7."""
    Path("adb").write_text(
        '#!/bin/sh\n[ "$3" = shell ] && exec /usr/bin/adb "$1" "$2" shell -x "$4"\nexec /usr/bin/adb "$@"\n'
    )
    os.chmod("adb", 0o755)
    monkeypatch.setenv("PATH", f"{os.getcwd()}:{os.environ['PATH']}")
    arguments = ("measure", conv("tflite"), "--device", DEVICE, "--binary")
    assert "Segmentation fault" in run(*arguments, benchmark_model(then="kill -SEGV $$")).stderr
    assert json.loads(run(*arguments, benchmark_model()).stdout)["latency_ms"] == 24.2505


def test_a_refused_connection_is_an_error(run):
    done = run("devices", "adb://127.0.0.1:5598")
    assert done.returncode == 1 and "adb cannot reach it" in done.stderr


def test_missing_root_is_said(adbd, run):
    device = f"{DEVICE}?sysfs={sysfs(adbd.folder / 'sys')}"
    done = run("measure", conv("tflite"), "--device", device, "--binary", benchmark_model(), "--frequency", "max")
    assert done.returncode == 1 and "needs root" in done.stderr


def test_a_build_with_a_stock_program(run):
    done = run("build", "--device", DEVICE, "--binary", sized_benchmark_model(), "--budget", "10s", "-o", "p.predictor")
    assert done.returncode == 0, done.stderr
    setup = json.loads(done.stdout)["setup"]
    assert (setup["device"], setup["runtime"], len(setup["binary_sha256"])) == (DEVICE, "benchmark_model", 64)
    assert json.loads(run("predict", conv("tflite"), "--predictor", "p.predictor").stdout)["latency_ms"] > 0


def test_a_language_model_is_measured_by_the_real_llama_bench(run):
    tool = f"device:{llama_tool('llama-bench')}"
    done = run(
        "measure",
        gguf_file(),
        "--device",
        DEVICE,
        "--binary",
        tool,
        "--prompt-tokens",
        "4",
        "--new-tokens",
        "2",
        "--duration",
        "0.1",
    )
    if "not executable" in done.stderr or "no such file" in done.stderr:
        pytest.skip("adbd's user cannot read the folder that llama.cpp is in")
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout)
    assert (found["setup"]["device"], found["setup"]["runtime"]) == (DEVICE, "llama.cpp") and found[
        "decode_tokens_per_s"
    ] > 0
