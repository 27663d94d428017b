"""Asking by device, and frames a second."""

import lzma
from functools import partial
from pathlib import Path

import pytest
from helpers import LITERT, SHARED, conv
from msgspec.structs import replace

import edgemeter
from edgemeter.formats.writing import new_builder, write_model
from edgemeter.predictor.catalogue import catalogue_paths, device_part, locate, store_folder
from edgemeter.predictor.file import read_predictor, write_predictor
from edgemeter.records.hardware import known_hardware

YOLO = SHARED.parent / "data" / "ultralytics-graphs" / "yolo11n.onnx.xz"


def predictors_of(results):
    return [each.predictor for each in results]


def test_every_device_of_the_catalogue_has_one_record():
    for path in catalogue_paths():
        hardware = known_hardware()[device_part(path.stem)]
        assert hardware.kind and (hardware.chip or hardware.kind.endswith("core")) and hardware.runs, path.stem
        assert {pair.unit for pair in hardware.runs} <= {"cpu", "gpu", "npu"}


def test_a_file_picks_the_runtimes_that_read_it_and_onnx_gets_all(examples):
    for_tflite = predictors_of(edgemeter.predict(examples["tflite"], on="pi4,galaxy-s25"))
    assert {name.split("-")[-2] for name in for_tflite} == {"tflite", "armnn"}
    for_onnx = predictors_of(edgemeter.predict(examples["onnx"], on=["pi4", "galaxy-s25"]))
    names = [path.stem for path in catalogue_paths() if device_part(path.stem) in ("pi4", "galaxy-s25")]
    assert sorted(for_onnx) == [name for name in names if "llamacpp" not in name]


def test_each_line_is_that_predictors_answer_and_the_best_is_first(cli, examples):
    records = cli("predict", examples["onnx"], "--on", "pi4,pi5", "--json").records
    devices = [each["device"] for each in records]
    assert devices == ["pi5"] * devices.count("pi5") + ["pi4"] * devices.count("pi4") and len(set(devices)) == 2
    for device in set(devices):
        times = [each["latency_ms"] for each in records if each["device"] == device]
        assert times == sorted(times)
    for each in records:
        assert each["latency_ms"] == pytest.approx(edgemeter.predict(examples["onnx"], each["predictor"]).latency_ms)


def test_a_device_meets_a_budget_if_its_best_unit_does(cli, examples):
    best, *_, worst = edgemeter.predict(examples["onnx"], on="pi5")
    assert best.high_ms < worst.latency_ms
    passed = cli("predict", examples["onnx"], "--on", "pi5", "--max-ms", best.high_ms * 1.001)
    assert passed.status == 0 and ": fits, " in passed.out.splitlines()[0] and "over the budget" in passed.out
    assert cli("predict", examples["onnx"], "--on", "pi5", "--max-ms", best.latency_ms / 2).status == 3


@pytest.mark.parametrize(
    ("asked", "devices"),
    [("snapdragon 8 gen 3", {"galaxy-s24"}), ("Pi 5", {"pi5"}), ("rpi4", {"pi4"}), ("pi[45]", {"pi4", "pi5"})],
)
def test_other_names_find_a_device(examples, asked, devices):
    assert {each.device for each in edgemeter.predict(examples["onnx"], on=asked)} == devices


def test_a_chip_finds_its_phones_predictors():
    assert {each.setup.device for each in edgemeter.predictors("snapdragon", "8", "gen", "3")} == {"galaxy-s24"}


def test_the_answer_says_what_the_catalogue_lacks(cli, examples):
    assert "or RKNN on its NPU" in cli("predict", examples["onnx"], "--on", "orange-pi5").out
    assert "no predictor" not in cli("predict", examples["onnx"], "--on", "pi5").out
    first = edgemeter.predict(examples["tflite"], on="jetson-agx-orin")[0]
    assert "TensorRT on its GPU" in first.warnings[-1] and "ONNX or PyTorch" in first.warnings[-1]


def test_a_named_device_that_cannot_run_the_file_is_an_error(cli, examples):
    found = cli("predict", examples["tflite"], "--on", "pi5,rock3a", "--max-ms", 1000)
    assert found.status == 1 and "pi5-tflite" in found.out
    assert "rock3a has predictors for ncnn, and none for TFLite files" in found.err
    with pytest.raises(edgemeter.EdgemeterError, match="rock3a"):
        edgemeter.predict(examples["tflite"], on="pi5,rock3a")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (("--on", "galaxy-s52"), "Did you mean galaxy-s2"),
        (("--on", " , "), "names no device"),
        (("--on", "pi5", "--predictor", "pi5-ncnn-gpu"), "Leave out --predictor"),
        (("--on", "pi5", "--threads", "2"), "Leave out --threads"),
        (("--on", "pi5", "--min-fps", "0"), "--min-fps"),
    ],
)
def test_bad_questions(cli, examples, arguments, words):
    assert words in cli("predict", examples["onnx"], *arguments).error


def test_a_bad_model_does_not_stop_the_others(cli, examples):
    found = cli("predict", "absent.onnx", examples["onnx"], "--on", "pi5", "--json")
    assert found.status == 1 and "error" in found.records[0] and found.records[1]["device"] == "pi5"


def test_a_stored_predictor_joins_its_device(examples):
    store_folder().mkdir(parents=True, exist_ok=True)
    edgemeter.Predictor.load(LITERT).save(store_folder() / "pi5-litert-mine.predictor")
    assert "pi5-litert-mine" in predictors_of(edgemeter.predict(examples["tflite"], on="pi5"))


def test_compare_and_advise_use_the_devices_best_predictor(cli, examples):
    best = edgemeter.predict(examples["tflite"], on="pi4")[0].predictor
    assert edgemeter.compare(examples["tflite"], examples["tflite"], on="pi4").predictor == best
    assert cli("advise", examples["tflite"], "--on", "pi4", "--max-ms", 1e4, "--json").records[0]["predictor"] == best
    assert "names 2 devices" in cli("compare", examples["onnx"], examples["onnx"], "--on", "pi4,pi5").error


def test_a_frame_rate_is_judged_as_its_period_is(examples):
    predictor = edgemeter.Predictor.load("pi5-onnx-4threads")
    plain = predictor.predict(examples["onnx"])
    assert plain.fps == pytest.approx(1000 / plain.latency_ms)
    periods = {"over": plain.latency_ms * 0.9, "close": plain.latency_ms * 1.01, "fits": plain.high_ms * 1.01}
    for verdict, period in periods.items():
        found = predictor.predict(examples["onnx"], min_fps=1000 / period)
        assert found.verdict == verdict and "fps" in found.verdict_reason


def test_one_thread_on_the_pi_5_is_no_faster_than_its_core_can_multiply():
    network = edgemeter.Network("one convolution")
    network.conv(network.input(56, 56, 128), 128, 3)
    found = edgemeter.predict(network, "pi5-tflite-1thread")
    peak_macs_per_ms = 2 * 4 * 2.4e6  # two pipes of four floats, at 2.4 GHz
    assert 1 < found.latency_ms * peak_macs_per_ms / (56 * 56 * 128 * 128 * 9) < 2
    assert (found.basis, found.setup.product) == ("simulated", "Raspberry Pi 5")


def test_a_frame_rate_is_a_budget_for_advice_and_for_a_measurement(cli, examples):
    model = examples["onnx"]
    fps = 1000 / edgemeter.predict(model, "pi5-onnx-4threads").latency_ms
    by_rate, by_time = (
        cli("advise", model, "--on", "pi5", *budget, "--json").records
        for budget in (("--min-fps", 2 * fps), ("--max-ms", 1000 / (2 * fps)))
    )
    assert by_rate == by_time and by_rate[0]["max_ms"] == pytest.approx(500 / fps)
    measure = partial(cli, "measure", model, "--duration", "0.05", "--percentile", 50)
    assert (measure("--min-fps", 0.01).status, measure("--min-fps", 1e9).status) == (0, 3)
    assert "not a budget" in cli("advise", model, "--on", "pi5", "--min-fps", 0).error


@pytest.mark.skipif(not YOLO.exists(), reason="the shared graphs are absent")
def test_a_detector_at_15_fps_on_a_pi_and_a_jetson(cli):
    Path("yolo.onnx").write_bytes(lzma.decompress(YOLO.read_bytes()))
    arguments = "--on", "pi5,jetson-orin-nano", "--dim", "side=320,640", "--min-fps", 15, "--json"
    records = cli("predict", "yolo.onnx", *arguments).records
    verdicts = {(each["predictor"], each["dims"]["side"]): each["verdict"] for each in records}
    assert records[0]["predictor"] == "jetson-orin-nano-tensorrt-gpu"
    assert verdicts["jetson-orin-nano-tensorrt-gpu", 640] == verdicts["pi5-onnx-4threads", 320] == "fits"
    assert verdicts["pi5-onnx-4threads", 640] == "over"


def test_the_share_of_android_phones_at_30_fps(cli, examples):
    best = {}
    for each in edgemeter.predict(examples["tflite"], on="android", min_fps=30):
        best.setdefault(each.device, each)
    assert {"galaxy-s25", "pixel6", "a03s"} <= best.keys() and "iphonexs" not in best
    fitting = sum(each.verdict == "fits" for each in best.values())
    lines = cli("predict", examples["tflite"], "--on", "android", "--min-fps", 30).out.splitlines()
    assert f"fits on {fitting} of {len(best)} devices" in lines[0]
    assert [line.split()[0] for line in lines[2 : 2 + len(best)]] == predictors_of(best.values())


@pytest.mark.parametrize(
    ("device", "words"), [("pi5", " GB of RAM"), ("stm32h747", "up to 1.0 MB of RAM, 2.0 MB of flash")]
)
def test_a_devices_memory_is_given_in_a_unit_of_its_size(cli, examples, device, words):
    assert words in cli("predict", examples["onnx"], "--on", device).out


@pytest.mark.parametrize("model_format", ["onnx", "tflite"])
def test_a_resized_model_costs_what_one_of_that_size_does(cli, model_format):
    small = edgemeter.predict(conv(model_format, size=(24, 40), channels=3), "pixel4-tflite-1large").latency_ms
    large = conv(model_format, size=(64, 64), channels=3)
    assert edgemeter.predict(large, "pixel4-tflite-1large", resize=(24, 40)).latency_ms == pytest.approx(small)
    records = cli("predict", large, "--on", "pixel4", "--resize", "24x40", "--json").records
    (found,) = (each for each in records if each["predictor"] == "pixel4-tflite-1large")
    assert (
        found["latency_ms"] == pytest.approx(small) and "its input was resized from 64x64 to 24x40" in found["warnings"]
    )
    assert "cannot follow" in cli("predict", large, "--on", "pixel4", "--resize", "2x3x4").error
    assert cli("predict", large, "--on", "pixel4", "--resize", "0").status == 2


def test_of_two_equal_estimates_the_surer_one_leads(examples):
    stored = read_predictor(locate("pi5-tflite-4threads"))
    store_folder().mkdir(parents=True, exist_ok=True)
    write_predictor(store_folder() / "pi5-tflite-1vague.predictor", replace(stored, spread=2 * stored.spread))
    first, second, *_ = edgemeter.predict(examples["tflite"], on="pi5")
    assert first.latency_ms == second.latency_ms and first.high_ms < second.high_ms


def test_a_warning_is_not_repeated_as_the_reason_for_a_missed_budget(cli):
    net = new_builder("pte")
    net.conv(net.input(net.image(8, (16, 16))), 8)
    Path("model.pte").write_bytes(write_model(net))
    for budget in ((), ("--max-ms", "1000")):
        assert cli("predict", "model.pte", "--on", "pixel6", *budget).err.count("neither reads ExecuTorch") == 1
