"""The predictors of published devices: finding them, comparing them, and calibrating from them."""

from pathlib import Path

import pytest
from helpers import LITERT, built, conv, random_candidate

import edgemeter
from edgemeter import Setup
from edgemeter.predictor.catalogue import catalogue_paths
from edgemeter.records.runtimes import is_microcontroller

PI, NPU = "pi5-ncnn-4threads", "galaxy-s25-qnn-npu"


def names(cli, *words):
    return [each["name"] for each in cli("predictors", *words, "--json").records]


def test_each_says_where_it_is_from_and_how_good_it_is(cli):
    records = [each for each in cli("predictors", "--json").records if Path(each["path"]) in catalogue_paths()]
    assert len(records) >= 150 and len({each["setup"]["device"] for each in records}) >= 60
    assert sum(path.stat().st_size for path in catalogue_paths()) <= 15e6
    for each in records:
        assert "licence" in each["credit"] and each["date"] and each["scope"] and each["setup"]["runtime"], each["name"]
        is_micro = is_microcontroller(Setup(runtime=each["setup"]["runtime"]))
        if each["validation"] or not is_micro:  # a table of one family has none
            assert 0 < each["validation"]["median_error"] <= (0.4 if is_micro else 0.25), each["name"]


def test_words_find_a_device(cli):
    assert PI in (found := names(cli, "pi", "5")) and all("pi5" in each for each in found)
    assert NPU in (found := names(cli, "Galaxy", "NPU")) and all(each.endswith("-npu") for each in found)
    assert f"{edgemeter.Predictor.load(PI).validation.median_error:.1%}" in cli("predictors", PI).out
    assert "no predictor matches" in cli("predictors", "toaster").error


def test_a_near_miss_suggests_names(cli, examples):
    assert PI in cli("predict", examples["tflite"], "--predictor", "pi5-ncnn-4thread").error.partition("mean")[2]
    assert "no predictor's name matches" in cli("predict", examples["tflite"], "--predictor", "toaster*").error


def test_a_pattern_gives_a_ranking_against_the_budget(cli, examples):
    slow, fast = (edgemeter.predict(examples["tflite"], each) for each in ("pi5-ncnn-1thread", NPU))
    assert fast.high_ms < slow.latency_ms / 2
    options = "--predictor", "pi5-ncnn-*thread*", "--predictor", NPU, "--max-ms", slow.latency_ms * 0.9
    result = cli("predict", examples["tflite"], *options)
    first, *_, last = result.out.splitlines()[1:]
    assert NPU in first and first.endswith("fits") and "pi5-ncnn-1thread" in last and "over" in last


def test_every_predictor_prices_a_cnn_and_warnings_are_grouped(cli, examples):
    result = cli("predict", examples["onnx"], "--predictor", "*")
    assert result.status == 0 and len(result.out.splitlines()) > 200
    assert sum("of RAM" not in line and "of flash" not in line for line in result.err.splitlines()) < 20


def test_an_op_that_never_ran_on_the_npu_may_fall_back():
    def net(op):
        path = built("tflite", lambda net: net.op(op, [net.conv(net.input((1, 56, 56, 64)), 64, 3)]))
        found = edgemeter.predict(path, NPU)
        return found.high_ms / found.latency_ms, any("may fall back" in each for each in found.warnings)

    (usual, is_usual_told), (wide, is_told) = net("relu"), net("sin")
    assert is_told and not is_usual_told and wide > usual


def test_five_latencies_find_a_devices_kin(cli):
    nets = [random_candidate(seed) for seed in range(6)]
    paths = [edgemeter.convert(net, f"{net.name}.onnx").output for net in nets[:5]]
    times = [1.3 * edgemeter.predict(net, "pixel4-tflite-1large").latency_ms for net in nets]
    Path("times.csv").write_text(
        "model,latency_ms\n" + "".join(f"{p},{ms:.5f}\n" for p, ms in zip(paths, times, strict=False))
    )
    result = cli("calibrate", "times.csv", "-o", "new.predictor", "--setup", "threads=1", "--json")
    kin = result.records[0]["calibration"]["kin"]
    assert "pixel4-tflite-1large" in kin and sum(kin.values()) == pytest.approx(1, abs=0.01)
    assert edgemeter.predict(nets[5], "new.predictor").latency_ms == pytest.approx(times[5], rel=0.15)


def test_a_language_models_predictor_refuses_a_cnn(cli):
    assert "is for language models" in cli("predict", conv("tflite"), "--predictor", "rk3588-rkllm-npu").error


def half_width(found):
    return (found.high_ms - found.low_ms) / 2 / found.latency_ms


def test_a_transformer_on_an_npu_gets_a_wider_interval_than_a_familiar_cnn(examples):
    import torch

    block = torch.nn.TransformerEncoderLayer(192, 3, 768, batch_first=True)
    transformer = edgemeter.predict(block, "galaxy-s24-qnn-npu", input_shapes={"src": (1, 197, 192)})
    cnn = edgemeter.predict(examples["onnx"], "galaxy-s24-qnn-npu")
    assert half_width(cnn) < 0.5 < half_width(transformer)


def test_a_result_says_whose_timings_it_rests_on(examples):
    assert edgemeter.predict(examples["tflite"], "pi4-tflite-ruy").basis == "published"
    assert edgemeter.predict(examples["tflite"], LITERT).basis == "measured"


def padded(net):
    return net.conv(net.pad_edges(net.input((1, 16, 32, 32)), 1), 16, 3, same=False)


@pytest.mark.parametrize(("name", "is_apart"), [("jetson-nano-onnx-gpu", True), ("jetson-nano-onnx-4threads", False)])
def test_cuda_runs_padding_as_a_kernel(name, is_apart):
    kinds = [kernel.kind for kernel in edgemeter.predict(built("onnx", padded), name).kernels]
    assert any(kind.startswith("pad/") for kind in kinds) == is_apart


@pytest.mark.parametrize("model_format", ["tflite", "onnx"])
def test_an_int8_files_silu_is_the_one_that_the_npu_was_timed_with(model_format):
    def build(net):
        x = net.conv(net.input((1, 64, 64, 64)), 64, 3)
        return net.conv(net.op("mul", [x, net.op("sigmoid", [x])]), 64, 3)

    found = edgemeter.predict(built(model_format, build, "int8"), "galaxy-s24-tflite-npu")
    assert "silu/int8/" in [kernel.kind for kernel in found.kernels]
