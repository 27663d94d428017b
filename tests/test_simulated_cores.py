"""The shipped predictors of simulated cores, which need no simulator."""

import pickle
from pathlib import Path

import pytest
from helpers import built, random_candidate
from pinned import mobile, transformer

import edgemeter
from edgemeter.predictor.catalogue import catalogue_paths, simulated_paths
from edgemeter.training.fit.simulated import simulated_costs, simulated_for

A76 = "cortex-a76-tflite-1thread"
CORES = [f"cortex-a{number}" for number in (53, 55, 57, 72, 76, 78)]


def test_every_core_has_every_runtime_and_a_prior():
    names = [f"{core}-{runtime}-1thread" for core in CORES for runtime in ("ncnn", "onnx", "tflite")]
    assert [path.stem for path in simulated_paths()] == list(simulated_costs()) == names
    assert not {*simulated_paths()} & {*catalogue_paths()}


@pytest.mark.parametrize("path", simulated_paths(), ids=lambda path: path.stem)
def test_each_says_that_it_is_simulated_and_has_the_interval_of_real_boards(path):
    predictor = edgemeter.Predictor.load(path)
    found, int8 = (predictor.predict(built("onnx", mobile), precision=each) for each in (None, "int8"))
    assert found.basis == "simulated"
    assert "simulated" in str(found.setup)
    assert "real core" in predictor.scope
    assert found.high_ms > 1.25 * found.latency_ms
    assert not any(doubt.code == "untimed_precision" for doubt in int8.doubts)


def test_newer_cores_do_more_in_a_cycle():
    path = built("tflite", mobile)
    a53, a72, a76 = (edgemeter.predict(path, f"cortex-a{n}-tflite-1thread@1GHz").latency_ms for n in (53, 72, 76))
    assert a53 > a72 > 1.5 * a76


def test_a_clock_scales_every_way_of_naming_a_core(cli, examples):
    usual = edgemeter.predict(examples["tflite"], A76)
    slow = edgemeter.Predictor.load(f"{A76}@1.2GHz")
    assert (slow.name, slow.setup.frequency_khz) == (f"{A76}@1.2GHz", 1_200_000)
    assert pickle.loads(pickle.dumps(slow)).predict(examples["tflite"]).high_ms == pytest.approx(2 * usual.high_ms)
    for option in (f"--predictor={A76}@1200MHz", "--predictor=cortex-a76-tf*@1.2ghz", "--on=cortex-a76@1.2GHz"):
        (record,) = cli("predict", examples["tflite"], option, "--json").records
        assert record["latency_ms"] == pytest.approx(2 * usual.latency_ms)
    records = cli("predict", examples["tflite"], "--on=cortex-a76@1GHz,cortex-a76@2GHz", "--json").records
    assert {record["device"] for record in records} == {"cortex-a76@1GHz", "cortex-a76@2GHz"}


@pytest.mark.parametrize(
    ("name", "cause"),
    [(f"{A76}@1.8", "not a clock"), (f"{A76}@99GHz", "not a clock"), ("pi5-ncnn-1thread@2GHz", "only a simulated")],
)
def test_a_clock_that_cannot_apply_is_refused(cli, examples, name, cause):
    assert cause in cli("predict", examples["onnx"], "--predictor", name).error


def test_a_file_may_have_an_at_in_its_name():
    for name in ("pi@2GHz", "pi@2GHz.predictor"):
        edgemeter.Predictor.load(A76).save(name)
        assert edgemeter.Predictor.load(name).setup.frequency_khz == 2_400_000


def test_a_pipeline_with_a_simulated_step_is_simulated(examples):
    steps = [edgemeter.Step(examples["onnx"], unit=name) for name in ("pi5-onnx-4threads", A76)]
    assert {edgemeter.predict(each, A76, pipeline=True).basis for each in (steps, steps[::-1])} == {"simulated"}


@pytest.mark.parametrize(
    ("setup", "names"),
    [
        ({"cpu": "Cortex-A76", "runtime": "onnxruntime"}, ["cortex-a76-onnx-1thread"]),
        ({"cpu": "12 x Cortex-A78AE", "runtime": "benchmark_model"}, ["cortex-a78-tflite-1thread"]),
        ({"cpu": "cortex a53"}, [f"cortex-a53-{runtime}-1thread" for runtime in ("ncnn", "onnx", "tflite")]),
        ({"cpu": "Cortex-A720 and Cortex-A55"}, []),
        ({"cpu": "Cortex-A76", "delegate": "gpu"}, []),
        ({"cpu": "Cortex-A76", "runtime": "tensorrt"}, []),
        ({"cpu": "Cortex-A76", "runtime": "litert", "delegate": "none"}, []),
        ({}, []),
    ],
)
def test_a_setup_names_its_core(setup, names):
    assert simulated_for(edgemeter.Setup(**setup)) == names


def test_calibrating_from_a_stated_core_prices_what_no_timing_had(cli):
    """The device is a slower core of the same kind, and only CNNs were timed on it."""
    device = edgemeter.Predictor.load("cortex-a55-onnx-1thread@0.9GHz")
    rows = []
    for seed in range(4):
        edgemeter.convert(random_candidate(seed), path := f"net{seed}.onnx")
        rows.append(f"{path},{device.predict(path).latency_ms}\n")
    Path("times.csv").write_text("model,latency_ms\n" + "".join(rows))
    setup = "--setup=cpu=Cortex-A55", "--setup=runtime=onnxruntime", "--setup=threads=1"
    assert cli("calibrate", "times.csv", "-o", "board.predictor", *setup).status == 0
    board = edgemeter.Predictor.load("board.predictor")
    assert next(iter(board.calibration.kin)) == "cortex-a55-onnx-1thread"
    found = board.predict(path := built("onnx", transformer))
    assert found.basis == "measured"
    assert found.latency_ms == pytest.approx(device.predict(path).latency_ms, 0.25)
