"""benchmark_model and ExecuteNetwork on replays; PyArmNN and OpenVINO for real."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import SHARED, built, conv, need_part, needs_shared
from replays import RUN, benchmark_model, execute_network

import edgemeter
from edgemeter.devices.device import Device
from edgemeter.graph.attrs import Axis
from edgemeter.runtimes.survey import installed_runtimes

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the replays are shell scripts")

LOGS = SHARED.parent / "logs"


def calls(version, model=None, **options):
    asked = {"gpu": "GPU", "nnapi": "NNAPI", "/usr/lib/libnpu.so": "EXTERNAL"}.get(options.get("delegate"), "XNNPACK")
    tool = benchmark_model(version=version, record=Path("calls").absolute(), log=RUN.replace("XNNPACK", asked))
    found = edgemeter.measure(model or conv("tflite"), binary=tool, **options)
    return found, Path("calls").read_text().splitlines()


@pytest.mark.parametrize(
    ("version", "delegate", "flag"),
    [
        ("2.1", "gpu", "--use_gpu=true"),
        ("2.1", "nnapi", "--use_nnapi=true"),
        ("2.1", "none", "--num_threads=1"),
        ("2.18", "none", "--use_xnnpack=false"),
        ("2.18", "XNNPACK", "--use_xnnpack=true"),
        ("2.18", "/usr/lib/libnpu.so", "--external_delegate_path=/usr/lib/libnpu.so"),
        ("litert2", None, "--use_cpu=true"),
        ("litert2", "gpu", "--use_gpu=true"),
    ],
)
def test_each_release_gets_only_its_own_flags(version, delegate, flag):
    found, (timed, profiled) = calls(version, delegate=delegate, profile=True, cpus="0")
    assert flag in timed and timed.endswith("Cpus_allowed_list: 0")
    assert "profil" not in timed and "profil" in profiled
    assert (found.latency_ms, found.delegation.fallback) == (24.2505, {"TOPK_V2": 1})


def test_a_flag_that_would_be_ignored_is_an_error(cli):
    tool = benchmark_model(version="2.1")
    assert "has no --use_xnnpack" in cli("measure", conv("tflite"), "--binary", tool, "--delegate", "xnnpack").error


def test_shapes_and_indices_reach_the_program():
    def lookup(net):
        net.op("gather", [net.constant((50, 8)), net.input((6,), "int32")], (6, 8), attrs=Axis(0))

    assert "--input_layer_value_files=t2:/" in calls("2.18", built("tflite", lookup))[1][0]
    assert "--input_layer_shape=2,32,32,32" in calls("2.1", input_shapes={"": (2, 32, 32, 32)})[1][1]
    np.save("x.npy", np.zeros((1, 32, 32, 32), np.float32))
    with pytest.raises(edgemeter.EdgemeterError, match="has no --input_layer_value_files"):
        calls("2.1", inputs={"": "x.npy"})


def test_failures(cli):
    def error(*options, **replay):
        return cli("measure", conv("tflite"), "--binary", benchmark_model(**replay), *options).error

    assert "exit status 1" in error(then="exit 1")  # after it printed its timings
    assert "holds no timing" in error(log="hello\n")
    assert "did not finish within 1 s" in error("--timeout", "0.2s", "--duration", "0.1s", then="exec sleep 20")
    assert "ai.google.dev" in cli("measure", "model.tflite", "--runtime", "benchmark_model").error
    assert "no such file" in cli("measure", "model.tflite", "--binary", "absent").error


def test_a_budget_uses_the_maximum_where_there_are_no_samples(cli):
    arguments = ("measure", conv("tflite"), "--binary", benchmark_model(), "--max-ms")
    assert (cli(*arguments, "25").status, cli(*arguments, "26").status) == (3, 0)


@needs_shared
@pytest.mark.parametrize(
    ("log", "version", "delegate", "ms"),
    [
        ("01_tflite21_cpu", "2.1", None, 119.41),
        ("02_tflite21_gpu_partial", "2.1", "gpu", 58.3509),
        ("07_tflite_xnnpack_unused_maxsecs", "2.18", "xnnpack", 10311.4),
        ("13_litert2_results_block", "litert2", None, 15.1252),
    ],
)
def test_real_output_replayed(log, version, delegate, ms):
    tool = benchmark_model(version=version, log=(LOGS / f"{log}.log").read_text())
    found = edgemeter.measure(conv("tflite"), binary=tool, delegate=delegate)
    assert found.latency_ms == ms
    assert found.setup.delegate == {"01": "none", "02": "gpu", "07": "none", "13": None}[log[:2]]


def test_execute_network():
    found = edgemeter.measure(conv("tflite"), binary=execute_network(), delegate="cpuacc,CpuRef", threads=2, duration=1)
    assert (found.latency_ms, found.first_run_ms, found.setup.runtime_version) == (11, 90, "33.0.0")
    assert Path("calls").read_text().endswith("-c CpuAcc,CpuRef --iterations 91 -N --number-of-threads 2\n")


@needs_shared
def test_execute_networks_profile():
    tool = execute_network((LOGS / "16_armnn25_profile_json.log").read_text())
    assert len(edgemeter.measure(conv("tflite"), binary=tool, profile=True).layers) == 67


def test_pyarmnn(cli):
    need_part(None if "armnn" in installed_runtimes(Device()).packages else "PyArmNN is missing")
    model = conv("tflite", size=(8, 8), channels=8)
    found = edgemeter.measure(model, runtime="armnn", delegate="CpuRef", profile=True, duration=0.05)
    assert found.latency_ms > 0 and found.setup.delegate == "CpuRef"
    assert "RefConvolution2d" in [layer.op for layer in found.layers]
    unknown = built("tflite", lambda net: net.op("gelu", [net.input((1, 8))]))
    assert "armnn cannot load it" in cli("measure", unknown, "--runtime", "armnn").error


@pytest.mark.parametrize("model_format", ["onnx", "tflite"])
def test_openvino(examples, model_format):
    found = edgemeter.measure(examples[model_format], runtime="openvino", profile=True, duration=0.05)
    assert found.latency_ms > 0 and found.setup.runtime_version
    assert "Convolution" in [layer.op for layer in found.layers]


def test_openvinos_telemetry_is_never_imported():
    script = "import sys, edgemeter.runtimes.openvino.worker\n"
    script += "print([name for name, module in sys.modules.items() if module and 'telemetry' in name])"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"
