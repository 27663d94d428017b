import os
import signal
import threading
from pathlib import Path

import numpy as np
import pytest
from helpers import FIXTURES, built, conv, info, loop_model, node, onnx_file, weights, with_custom_op

import edgemeter
from edgemeter.graph.attrs import Axis
from edgemeter.records.errors import RunError
from edgemeter.records.results.measurement import percentile
from edgemeter.runtimes.catalog import RUNTIMES
from edgemeter.runtimes.child.arrays import make_input
from edgemeter.runtimes.inputs import describe_inputs
from edgemeter.runtimes.session import Session
from edgemeter.runtimes.target import choose_target
from edgemeter.timing.steady import noise_cause, steady_state

QUICK = ("--duration", "50ms")
linux = pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="pinning needs Linux")


@pytest.mark.parametrize(("model_format", "runtime"), [("tflite", "litert"), ("onnx", "onnxruntime")])
def test_a_measurement_is_whole_and_is_stored(cli, examples, model_format, runtime):
    result = cli("measure", examples[model_format], *QUICK, "--profile", "--json", "-o", "saved.json")
    (record,) = result.records
    (saved,) = edgemeter.Measurement.load("saved.json")
    assert result.status == 0
    assert record["latency_ms"] == saved.latency_ms
    assert (saved.setup.runtime, saved.setup.threads, saved.setup.device) == (runtime, 1, "local")
    assert saved.min_ms <= saved.latency_ms <= saved.max_ms
    assert saved.runs == len(saved.samples_ms) == sum(saved.burst_lengths)
    assert saved.mean_ms == pytest.approx(np.mean(saved.samples_ms))
    assert saved.first_run_ms == saved.warmup_ms[0]
    assert saved.load_ms > 0
    assert len(saved.layers) > 20
    assert set(record["layers"][0]) >= {"name", "op", "latency_ms", "std_ms"}


@linux
def test_peak_memory_follows_the_model():
    def build(net):
        net.op("tanh", [net.input((16, 1 << 20))])

    small, large = (
        edgemeter.measure(path, duration=0.01) for path in (conv("tflite", path="a"), built("tflite", build))
    )
    assert small.peak_memory_mb < 30 < 128 < large.peak_memory_mb


def test_the_delegate_says_what_it_left():
    def build(net):
        net.conv(net.op("cumsum", [net.conv(net.input((1, 8, 8, 8)), 8)], attrs=Axis(1)), 8)

    path = built("tflite", build)
    on = edgemeter.measure(path, duration=0.02, profile=True)
    assert (on.delegation.partitions, on.delegation.delegated) == (2, {"CONV_2D": 2})
    assert on.delegation.fallback == {"CUMSUM": 1}
    off = edgemeter.measure(path, duration=0.02, profile=True, delegate="none")
    assert (off.delegation, off.setup.delegate) == (None, "none")
    assert [(layer.name, layer.op) for layer in off.layers] == [
        (n.name, n.source_op) for n in edgemeter.load(path).nodes
    ]


def test_pacing_is_recorded_and_not_timed():
    found = edgemeter.measure(conv("tflite", size=(4, 4)), duration=0.05, pace_ms=100)
    assert found.pace_ms == 100
    assert set(found.burst_lengths) == {1}
    assert found.min_ms < 100


def test_the_budget_gate(cli, examples):
    assert cli("measure", examples["tflite"], *QUICK, "--max-ms", "60000").status == 0
    missed = cli("measure", examples["tflite"], *QUICK, "--max-ms", "0.0001", "--percentile", "50")
    assert missed.status == 3
    assert "p50" in missed.err


def test_one_spike_in_a_hundred_shows():
    samples = [2.0] * 99 + [30.0]
    assert (percentile(samples, 50), percentile(samples, 95), percentile(samples, 99)) == (2, 2, 30)


def test_the_steady_state_is_the_undisturbed_one():
    noisy = [16.0 + i / 10 for i in range(40)]
    assert steady_state([*noisy, 10.1, 10.0, 15.0], [10.0, 10.1, 15.0]) == 10.0
    assert steady_state([*noisy, 13.0], []) > 16  # one lucky burst that the yardstick does not vouch for
    assert steady_state([10.0, 10.1, 10.2, 15.0], [15.0]) == 10.0  # disturbed between two quiet readings


def test_noise_is_called_out():
    assert noise_cause([10, 10.1, 10.2, 17, 18], [10, 10.1], 10) is None
    assert "during all 3" in noise_cause([10, 10.1, 10.2], [], 10)
    assert "only 1 of 4" in noise_cause([10, 13, 15, 19], [10], 10)
    assert "faster" in noise_cause([7, 10, 10, 10], [10], 10)


def embedding():
    inputs = [info("ids", [1, 500], np.int64), info("mask", [1, 500], np.int64)]
    nodes = [node("Gather", ["table", "ids"], ["y"]), node("Neg", ["mask"], ["z"])]
    return onnx_file(nodes, inputs, ("y", "z"), {"table": weights(7, 4)})


def test_generated_inputs_are_seeded_and_valid():
    graph = edgemeter.load(embedding())
    (ids, mask), again, other = ([make_input(spec) for spec in describe_inputs(graph, {}, s)] for s in (0, 0, 1))
    assert set(ids.flat) == set(range(7))
    assert set(mask.flat) == {1}
    assert np.array_equal(ids, again[0])
    assert not np.array_equal(ids, other[0])


def test_the_users_arrays_reach_the_model(cli):
    path = embedding()
    for name, array in {"good": np.zeros((1, 500), np.int32), "far": np.full((1, 500), 99)}.items():
        np.save(name, array)
    assert cli("measure", path, *QUICK, "--input", "ids=good.npy").status == 0
    assert "cannot run it" in cli("measure", path, *QUICK, "--input", "ids=far.npy").error
    assert "no input is called 'x'" in cli("measure", path, "--input", "x=good.npy").error


@pytest.mark.parametrize(
    ("array", "cause"),
    [
        (np.zeros(3, int), "its shape"),
        (np.zeros((1, 500)), "float64"),
        (np.array([{}], object), "not a plain array"),
    ],
)
def test_bad_arrays(cli, array, cause):
    np.save("bad", array)
    assert cause in cli("measure", embedding(), "--input", "ids=bad.npy").error


def test_a_model_that_hangs_times_out(cli):
    assert "did not answer within 1 s" in cli("measure", loop_model(2**60), "--timeout", "1s").error


def test_a_crash_is_an_error():
    graph = edgemeter.load(loop_model(2**60))
    with Session(choose_target(RUNTIMES["onnxruntime"])) as session:
        session.load(0, graph)
        threading.Timer(0.2, session._process.send_signal, [signal.SIGSEGV]).start()
        with pytest.raises(RunError, match=r"loop\.onnx: onnxruntime crashed \(Segmentation fault"):
            session.call(graph.name, "time", key=0, runs=1)
        assert not session.alive


def test_a_bad_model_among_good_ones(cli, examples):
    result = cli("measure", with_custom_op(), examples["onnx"], "absent.tflite", *QUICK, "--json", "-o", "m.json")
    assert result.status == 1
    assert [sorted(record) == ["error", "model"] for record in result.records] == [True, False, True]
    assert "MyDecoder" in result.records[0]["error"]
    assert len(edgemeter.Measurement.load("m.json")) == 1


def test_the_output_is_never_an_input(cli):
    path = conv("tflite")
    before = Path(path).read_bytes()
    assert "overwrite an input" in cli("measure", path, "-o", f"./{path}").error
    assert Path(path).read_bytes() == before


def test_huge_tensors_are_refused(cli):
    assert "2 GB limit" in cli("measure", onnx_file([node("Relu", ["x"], ["y"])], {"x": [1 << 20, 1 << 20]})).error


@linux
def test_cores_are_pinned_and_recorded():
    core = max(os.sched_getaffinity(0))
    with Session(choose_target(RUNTIMES["litert"], cpus=hex(1 << core), threads=2)) as session:
        assert os.sched_getaffinity(session._process.pid) == {core}
    found = edgemeter.measure(conv("onnx", size=(4, 4)), cpus=[core], threads=2, duration=0.01)
    assert (found.setup.cpus, found.setup.threads) == ((core,), 2)
    assert "2 threads share 1 core" in found.warnings


def test_the_first_format_still_opens():
    (found,) = edgemeter.Measurement.load(FIXTURES / "measurement_v1.json")
    assert (found.model, found.setup.runtime, found.delegation.partitions) == ("example.tflite", "litert", 1)
    assert found.runs == len(found.samples_ms)
    assert found.percentile(50) == found.percentiles_ms["p50"]
