import os
import shutil
import sys
import threading
from pathlib import Path

import pytest
from helpers import FIXTURES, conv
from replays import benchmark_model, sysfs

import edgemeter
from edgemeter.devices import cooling
from edgemeter.devices.cpus import choose_cpus
from edgemeter.devices.device import Device
from edgemeter.devices.facts import elf_abi
from edgemeter.devices.spec import named_devices
from edgemeter.records.errors import UsageError
from edgemeter.records.setup import Cluster

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="device state needs Linux")

POLICY = "sys/devices/system/cpu/cpufreq/policy0"


@pytest.fixture
def phone():
    return f"local?sysfs={sysfs()}"


@pytest.fixture(autouse=True)
def no_adb(monkeypatch):
    """Listing devices would start an adb server, which looks for phones."""
    which = shutil.which
    monkeypatch.setattr(shutil, "which", lambda name, **more: None if name == "adb" else which(name, **more))


def test_ways_to_name_cores():
    clusters = [Cluster((0, 1, 2, 3), 1785600), Cluster((4, 5, 6), 2419200), Cluster((7,), 2841600)]
    assert {choose_cpus(text, range(8), clusters) for text in ("4-6", "0x70", "6, 4,5", [4, 5, 6])} == {(4, 5, 6)}
    assert (choose_cpus("big", range(8), clusters), choose_cpus("big", range(2), [])) == ((4, 5, 6, 7), (0, 1))
    for text in ("7-8", "70", "0x0", "0x170", "fast", ""):
        with pytest.raises(UsageError):
            choose_cpus(text, range(8), clusters)


def elf(width, machine):
    return b"\x7fELF" + bytes([width, 1]) + bytes(12) + machine.to_bytes(2, "little")


def test_a_check_reports_the_state_and_a_32_bit_binary(cli, phone):
    narrow = {"x86_64": 3, "aarch64": 40}[os.uname().machine]
    Path("tool").write_bytes(elf(1, narrow))
    os.chmod("tool", 0o755)
    (record,) = cli("devices", phone, "--binary", "tool", "--json").records
    setup = record["setup"]
    assert setup["clusters"] == [{"cpus": [0], "max_khz": 1785600}, {"cpus": [1, 2, 3], "max_khz": 2419200}]
    assert (setup["governor"], setup["frequency_khz"], setup["temperature_c"]) == ("schedutil", None, 35)
    assert setup["abi"] in ("x86", "arm32") and len(setup["binary_sha256"]) == 64
    assert any(name.startswith("litert ") for name in setup["runtimes"])
    assert "32-bit" in record["warnings"][0] and "35 °C" in cli("devices", phone).out
    Path("tool").write_bytes(elf(2, 243))
    assert "built for riscv64" in cli("devices", phone, "--binary", "tool").error


def test_abis():
    assert [elf_abi(head) for head in (elf(1, 40), elf(2, 183), b"#!/bin/sh\n" * 3)] == ["arm32", "aarch64", None]


def policy():
    return [Path(POLICY, f"scaling_{name}").read_text().strip() for name in ("governor", "min_freq", "max_freq")]


def test_the_clock_is_pinned_for_the_run_and_put_back(phone):
    before, tool = policy(), benchmark_model(then=f"cat {os.getcwd()}/{POLICY}/scaling_[gs]* > {os.getcwd()}/during")
    found = edgemeter.measure(conv("tflite"), device=phone, binary=tool, cpus="0", frequency="1.21GHz")
    assert Path("during").read_text().split() == ["userspace", "1209600"]
    assert (found.setup.governor, found.setup.frequency_khz, found.throttled) == ("userspace", 1209600, False)
    assert policy() == before
    with pytest.raises(edgemeter.EdgemeterError, match="Segmentation"):
        edgemeter.measure("model.tflite", device=phone, binary=benchmark_model(then="kill -SEGV $$"), frequency="min")
    assert policy() == before


def test_clocks_that_cannot_be_had(cli, phone):
    def error(device, frequency):
        return cli("measure", conv("tflite"), "--device", device, "--frequency", frequency).error

    assert "Use 300, 576, 1209.6, 1785.6 MHz" in error(phone, "1GHz")
    assert "not a clock" in error(phone, "1.8")
    assert "no cpufreq" in error(f"local?sysfs={os.getcwd()}", "max")


def test_a_hot_device_is_waited_for(cli, monkeypatch):
    monkeypatch.setattr(cooling, "POLL_S", 0.05)
    device, sensor = f"local?sysfs={sysfs(celsius=85)}", Path("sys/class/thermal/thermal_zone0/temp").absolute()
    arguments = ("measure", conv("tflite"), "--device", device, "--binary", benchmark_model(), "--json")
    with monkeypatch.context() as impatient:
        impatient.setattr(cooling, "PATIENCE_S", 0.1)
        assert "stayed at 85 °C" in cli(*arguments).err
    sensor.with_name("new").write_text("60000\n")
    threading.Timer(1, os.replace, [sensor.with_name("new"), sensor]).start()
    result = cli(*arguments)
    assert result.records[0]["setup"]["temperature_c"] == 60 and not result.records[0]["warnings"]


def test_throttling_is_flagged(phone):
    tool = benchmark_model(then=f"echo 1209600 > {os.getcwd()}/{POLICY}/scaling_max_freq")
    found = edgemeter.measure(conv("tflite"), device=phone, binary=tool)
    assert found.throttled and "cut from 1785 to 1209 MHz" in found.warnings[-1]


def test_this_machine_is_locked_too(cli):
    with Device().connected() as holder:
        holder.lock(0)
        assert "in use by" in cli("measure", conv("tflite"), "--timeout", "0.2s").error


def test_a_folder_that_someone_else_could_write_is_refused(cli):
    os.symlink(os.getcwd(), "link")
    assert (
        "belongs to someone else"
        in cli("measure", conv("tflite"), "--device", f"local?folder={os.getcwd()}/link").error
    )


def write_devices(text, encoding="utf-8"):
    Path("home").mkdir(exist_ok=True)
    Path("home/devices.toml").write_bytes(text.encode(encoding))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_first_device_file_still_opens(cli, encoding):
    write_devices((FIXTURES / "devices_v1.toml").read_text().replace("\n", "\r\n"), encoding)
    assert [(each["name"], each["setup"] is None) for each in cli("devices", "--json").records] == [
        ("local", False),
        ("pi", True),
        ("pixel", True),
    ]
    assert (named_devices()["pi"].parts["port"], named_devices()["pixel"].cool_below_c) == ("2222", 45)


def test_a_named_device_brings_its_binary():
    write_devices(f'[devices.bench]\naddress = "local"\nbinary = "{benchmark_model()}"\n')
    found = edgemeter.measure(conv("tflite"), device="bench")
    assert (found.setup.device, found.latency_ms) == ("bench", 24.2505)
    assert edgemeter.measure(conv("onnx"), device="bench", duration=0.05).setup.runtime == "onnxruntime"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[devices.a", "not a device file"),
        ('[devices.a]\nadress = "local"', "adress"),
        ('[devices.a]\naddress = "pi@host"', "the address of a"),
        ("version = 2", "Upgrade edgemeter"),
    ],
)
def test_bad_device_files(cli, text, cause):
    write_devices(text)
    assert cause in cli("devices").error
