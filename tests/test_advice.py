"""`advise` offers only what runs, says what needs retraining, and replaces no file."""

import errno
import re
import tempfile
from pathlib import Path

import numpy as np
import pytest
from decoders import config
from helpers import ONNXRUNTIME_2, conv, node, onnx_file, weights

import edgemeter
from edgemeter.advice import files

PI = "pi5-ncnn-4threads"


def options_for(model, share, predictor=PI, **reading):
    """With a budget of that share of the interval's upper end."""
    high_ms = edgemeter.predict(model, predictor, **{k: v for k, v in reading.items() if k != "output"}).high_ms
    return edgemeter.advise(model, predictor, max_ms=share * high_ms, **reading).options


def resizing(options):
    return [each for each in options if re.fullmatch(r"(input size|sequence length) \S+ -> \S+", each.change)]


def test_an_option_fits_only_if_predict_says_so(cli):
    model = conv("onnx", size=(128, 128), channels=64)
    ms = edgemeter.predict(model, PI).latency_ms
    for share, verdict, status in ((0.9, "fits", 0), (0.25, "close", 0), (0.01, "over", 3)):
        result = cli("advise", model, "--predictor", PI, "--max-ms", share * ms, "--json")
        options = result.records[0]["options"]
        assert ({each["verdict"] for each in options}, result.status) == ({verdict}, status)
        assert all(each["fits"] == (each["high_ms"] <= share * ms) for each in options)
    assert "options fit" not in cli("advise", model, "--predictor", PI, "--max-ms", 0.25 * ms).out


def test_no_option_fits_that_is_past_the_devices_ram(cli):
    model = config(hidden_size=8192, intermediate_size=28672, num_hidden_layers=80, num_attention_heads=64)
    result = cli("advise", model, "--predictor", "m1-llamacpp-gpu", "--max-ms", 1e7, "--json")
    assert result.status == 3 and {each["verdict"] for each in result.records[0]["options"]} == {"over"}


@pytest.mark.parametrize("is_quantized", [False, True])
def test_a_shorter_input_that_cuts_weights_needs_retraining(is_quantized):
    nodes = [node("Conv", ["x", "k"], ["c"], pads=[4, 4]), node("Flatten", ["c"], ["f"])]
    nodes += [node("DequantizeLinear", ["q", "s"], ["w"])] * is_quantized + [node("MatMul", ["f", "w"], ["y"])]
    matrix = np.ones((16 * 4096, 2), np.int8)
    constants = {"q": matrix, "s": np.float32(0.1)} if is_quantized else {"w": matrix.astype(np.float32)}
    model = onnx_file(nodes, {"x": [1, 1, 4096]}, constants=constants | {"k": weights(16, 1, 9)})
    assert [each.retrain for each in resizing(options_for(model, 0.8))] == [True]


@pytest.mark.parametrize("is_last", [False, True])
def test_a_table_of_positions_is_learned_and_one_of_anchors_is_not(is_last):
    nodes = [node("Conv", ["x", "a"], ["c"], pads=[1] * 4), node("Add", ["c", "table"], ["y" if is_last else "t"])]
    nodes += [] if is_last else [node("Conv", ["t", "b"], ["y"])]
    constants = {"a": weights(32, 3, 3, 3), "table": weights(1, 32, 96, 96), "b": weights(8, 32, 1, 1)}
    model = onnx_file(nodes, {"x": [1, 3, 96, 96]}, constants=constants)
    assert [each.retrain for each in resizing(options_for(model, 0.7))] == [not is_last]


@pytest.mark.parametrize("share", [0.8, 0.6, 0.45])
def test_a_pyramid_is_offered_only_sizes_that_it_takes(share):
    nodes = [node("Conv", [f"m{i}", f"w{min(i, 1)}"], [f"m{i + 1}"], pads=[1] * 4, strides=[2, 2]) for i in range(5)]
    nodes += [node("Resize", ["m5", "", "twice"], ["up"]), node("Add", ["up", "m4"], ["y"])]
    constants = {"w0": weights(32, 3, 3, 3), "w1": weights(32, 32, 3, 3), "twice": np.float32([1, 1, 2, 2])}
    model = onnx_file(nodes, {"m0": [1, 3, "side", "side"]}, constants=constants)
    (option,) = resizing(options_for(model, share, dims={"side": 320}))
    side = int(option.change.rpartition("x")[2])
    assert side % 32 == 0 and not option.retrain
    assert edgemeter.predict(model, PI, dims={"side": side}).latency_ms == pytest.approx(option.latency_ms, rel=0.01)


def test_no_length_is_offered_that_is_shorter_than_its_reflection():
    nodes = [node("Pad", ["x", "edges"], ["p"], mode="reflect"), node("Conv", ["p", "w"], ["y"])]
    constants = {"edges": [0, 0, 700, 0, 0, 700], "w": weights(64, 1, 1400)}
    model = onnx_file(nodes, {"x": [1, 1, 1024]}, constants=constants)
    (nearest,) = resizing(options_for(model, 0.01, ONNXRUNTIME_2, output="out"))
    assert nearest.change == "sequence length 1024 -> 704" and nearest.file


def test_an_option_whose_file_does_not_run_does_not_fit(cli, monkeypatch):
    def fail(*_):
        raise edgemeter.EdgemeterError("model", "it does not run", "Change it")

    monkeypatch.setattr(files, "written", fail)
    max_ms = edgemeter.predict(model := conv("onnx", size=(128, 128)), PI).latency_ms
    assert cli("advise", model, "--predictor", PI, "--max-ms", max_ms * 0.9).status == 0
    result = cli("advise", model, "--predictor", PI, "--max-ms", max_ms * 0.9, "-o", "out", "--json")
    assert result.status == 3 and {each["verdict"] for each in result.records[0]["options"]} == {"unproven"}


def test_files_carry_the_models_name_and_replace_none():
    def written(path, channels):
        Path(path).parent.mkdir(exist_ok=True)
        options = options_for(conv("tflite", size=(96, 96), channels=channels, path=path), 0.6, output="out")
        return {each.file: Path(each.file).read_bytes() for each in resizing(options)}

    first = written("a/net.tflite", 3)
    assert first and all(Path(each).name.startswith("net-") for each in first)
    assert written("a/net.tflite", 3) == first
    assert written("b/net.tflite", 4).keys().isdisjoint(first)
    assert {each: Path(each).read_bytes() for each in first} == first


def test_a_full_temporary_folder_is_named(cli, monkeypatch):
    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(files, "written", fail)
    result = cli("advise", conv("onnx", size=(128, 128)), "--predictor", PI, "--max-ms", 0.01, "-o", "out")
    assert f"temporary folder {tempfile.gettempdir()}" in result.error
