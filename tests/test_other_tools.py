"""Logs of benchncnn, trtexec and executor_runner, and ONNX Runtime's .ort models."""

import random
import re
from pathlib import Path

import onnxruntime
import pytest
from helpers import FIXTURES, LITERT, ONNXRUNTIME_2, built, loop_model
from hypothesis import given, settings
from hypothesis import strategies as st

import edgemeter
from edgemeter.formats.reading import read_bytes
from edgemeter.records.errors import InternalError
from edgemeter.runtimes.log_files import read_log

LOGS = {path.name: path.read_text() for path in sorted((FIXTURES / "logs").iterdir())}
NCNN, TRT, EXECUTORCH = (LOGS[f"{name}.log"] for name in ("benchncnn", "trtexec", "executor_runner"))


def read(text):
    return read_log("log", text.encode())


def test_benchncnn():
    found = read(NCNN + NCNN.replace("gpu_device = -1", "gpu_device = 0").replace("threads = 4", "threads = 1"))
    assert [(each.model, each.latency_ms) for each in found[:3]] == [
        ("tinynet", 3.4),
        ("tinynet_int8", 2.12),
        ("a_net_with_a_very_long_name", 1234.56),
    ]
    assert (found[0].min_ms, found[0].max_ms, found[0].runs) == (3.1, 3.9, 8)
    assert [(each.setup.threads, each.setup.delegate) for each in found[2:4]] == [(4, "none"), (1, "gpu")]
    assert read(NCNN.partition("cooling_down = 1\n")[2])[0].setup.threads is None
    assert "cut short" in read(NCNN[:-3])[-1].cause and "changed" in read(NCNN.replace("3.40", "3,40"))[0].cause


def test_trtexec():
    first, second = read(TRT + TRT.replace("mean = 2.4", "mean = 2.5").replace("Streams: 1", "Streams: 2"))
    assert (first.model, first.latency_ms, first.runs, second.latency_ms) == ("net.onnx", 2.4, 1200, 2.5)
    assert (first.percentiles_ms, first.input_shapes) == (
        {"p50": 2.3, "p90": 2.6, "p99": 2.9},
        {"images": (1, 3, 224, 224)},
    )
    assert (first.setup.runtime, first.setup.runtime_version, first.setup.product) == ("tensorrt", "10.3.0", "Orin")
    assert [(x.name, x.latency_ms) for x in first.layers] == [
        ("/stem/Conv + /stem/Relu 1", 1.5),
        ("{ForeignNode[head 2]}", 0.7),
    ]
    assert not first.warnings and "2 requests ran at once" in second.warnings[0]
    failed = TRT.partition("\n")[0] + "\n[01/31/2026-10:00:00] [E] Engine set up failed\n&&&& FAILED TensorRT.trtexec\n"
    error, after = read(failed + TRT)
    assert "Engine set up failed" in error.cause and after.latency_ms == 2.4


def test_trtexec_7():
    lines = (
        "Host Latency",
        *(
            f"{key}: {ms} ms (end to end 9.5 ms)"
            for key, ms in (("min", 4.1), ("max", 7), ("mean", 4.5), ("median", 4.4))
        ),
        "percentile: 5.5 ms at 99% (end to end 9.9 ms at 99%)",
        "throughput: 0 qps",
        "GPU Compute",
        "mean: 4.2 ms",
        "=== Profile (10 iterations ) ===",
        "     Layer   Time (ms)   Avg. Time (ms)   Time %",
        "conv 1 + 2       42.00             4.20    100.0",
        "     Total       42.00             4.20    100.0",
    )
    head = "&&&& RUNNING TensorRT.trtexec # trtexec --loadEngine=a.plan\n"
    (found,) = read(head + "".join(f"[10/20/2020-19:56:29] [I] {line}\n" for line in lines))
    assert (found.model, found.latency_ms, found.percentiles_ms) == ("a.plan", 4.5, {"p50": 4.4, "p99": 5.5})
    assert [(each.name, each.latency_ms) for each in found.layers] == [("conv 1 + 2", 4.2)]


def test_trtexecs_exports():
    (times,), (profile,) = read(LOGS["trtexec_times.json"]), read(LOGS["trtexec_profile.json"])
    assert (times.latency_ms, times.samples_ms, times.warmup_ms) == (2.5, (2.4, 2.6), (9,))
    assert (profile.latency_ms, profile.runs, [each.latency_ms for each in profile.layers]) == (2, 200, [1.5, 0.5])
    assert "not whole JSON" in read(LOGS["trtexec_times.json"][:-9])[0].cause


def test_executor_runner():
    first, second = read(EXECUTORCH + EXECUTORCH.replace("threads = 4", "threads = 2"))
    assert (first.model, first.latency_ms, first.first_run_ms, first.load_ms) == ("net.pte", 5.1, 9.5, 8)
    assert (first.setup.runtime, first.setup.threads, second.setup.threads) == ("executorch", 4, 2)
    (total,) = read(total_only := re.sub(".*Iteration.*\n", "", EXECUTORCH))
    assert (total.latency_ms, total.runs) == (6.2, 4) and "cold" in total.warnings[0]
    assert "prints no time" in read(total_only.replace(" 4 time(s) in 24.800000 ms", ""))[0].cause
    assert "do not fit" in read(EXECUTORCH.replace("24.8", "44.8"))[0].cause


@pytest.mark.parametrize("text", LOGS.values(), ids=LOGS)
@settings(max_examples=60)
@given(data=st.data())
def test_a_cut_log_gives_its_own_figures_or_an_error(text, data):
    whole = {each.latency_ms for each in read(text)}
    try:
        found = read(text[: data.draw(st.integers(0, len(text)))])
    except edgemeter.EdgemeterError:
        found = []
    for each in found:
        assert (
            isinstance(each, edgemeter.EdgemeterError) or each.latency_ms in whole or "ends after" in str(each.warnings)
        )


def as_ort(path, name="model.ort"):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = name
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    onnxruntime.InferenceSession(str(path), options, ["CPUExecutionProvider"])
    return name


def test_an_ort_model_is_the_onnx_model_that_it_was_made_from(cli, examples):
    ort, onnx = as_ort(examples["onnx"]), examples["onnx"]
    ours, theirs = edgemeter.inspect(ort), edgemeter.inspect(onnx)
    assert (ours.format, ours.macs, ours.inputs) == ("ort", theirs.macs, theirs.inputs)
    predicted = [edgemeter.predict(each, ONNXRUNTIME_2) for each in (ort, onnx)]
    assert predicted[0].latency_ms == pytest.approx(predicted[1].latency_ms, rel=0.05) and not predicted[0].unsupported
    assert not any("converted model" in warning for warning in predicted[0].warnings)
    assert any("converted model" in each for each in edgemeter.predict(ort, LITERT).warnings)
    assert edgemeter.measure(Path(ort).rename("any name"), duration=0.05).setup.runtime == "onnxruntime"
    for command in (
        ("quantize", "any name", "--to", "int8", "-o", "q.onnx"),
        ("measure", "any name", "--runtime", "openvino"),
    ):
        assert "ort" in cli(*command).error.lower()
    assert edgemeter.inspect(as_ort(loop_model(7))).macs == edgemeter.inspect("loop.onnx").macs


def test_a_damaged_ort_model_is_an_error():
    data, draw = (
        Path(as_ort(built("onnx", lambda net: net.conv(net.input((1, 2, 4, 4)), 2, 3)))).read_bytes(),
        random.Random(0),
    )
    refused = 0
    for _ in range(400):
        damaged = bytearray(data)
        for _ in range(3):
            damaged[draw.randrange(len(data))] = draw.randrange(256)
        try:
            read_bytes("model", bytes(damaged))
        except edgemeter.EdgemeterError as error:
            assert not isinstance(error, InternalError), error
            refused += 1
    assert refused > 50
