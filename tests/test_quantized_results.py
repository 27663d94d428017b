"""What `quantize` writes is quantized, runs, and has shown the agreement that was asked for."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pinned
import pytest
from helpers import built, conv, node, onnx_file, weights

import edgemeter

QUICK = {"duration": 0.02}


def rows(count, width=64):
    return np.random.default_rng(1).normal(size=(count, 1, width)).astype(np.float32)


def classifier():
    return onnx_file([node("MatMul", ["x", "w"], ["y"])], {"x": [1, 64]}, constants={"w": np.eye(64, 32, dtype="f")})


@pytest.mark.parametrize(
    "samples", [rows(1), rows(4), rows(38), np.repeat(rows(4), 50, 0), np.tile(rows(3), (70, 1, 1))]
)
def test_too_few_distinct_samples_cannot_show_an_agreement(samples):
    with pytest.raises(edgemeter.EdgemeterError, match=r"95% takes 20 distinct held-out samples.*give 40"):
        edgemeter.quantize(classifier(), "out.onnx", data=samples, min_agreement=0.95, **QUICK)
    assert not Path("out.onnx").exists()


def test_enough_samples_show_it_under_the_documented_limit(cli):
    np.save("samples.npy", rows(40) + 9 * np.eye(40, 64, dtype="f")[np.arange(40) % 32, None])
    options = "--to", "int8", "--data", "samples.npy", "--min-agreement", 0.95, "--duration", 0.02
    assert "The limit is 95%" in cli("quantize", classifier(), *options, "-o", "out.onnx").out


def test_a_search_that_leaves_most_in_float_writes_nothing():
    """Huge weights read a channel that is always 0, and ruin the large layer."""
    small, large = np.eye(16, dtype="f"), weights(16, 512)
    small[:, 0], large[0] = 0, 60
    nodes = [node("MatMul", ["x", "a"], ["h"]), node("MatMul", ["h", "b"], ["y"])]
    model = onnx_file(nodes, {"x": [1, 16]}, constants={"a": small, "b": large})
    with pytest.raises(edgemeter.NoGain, match="no quantized form is sure to agree on 99%"):
        edgemeter.quantize(
            model, "out.onnx", data=rows(40, 16), task="embedding", min_agreement=0.99, repair=False, **QUICK
        )
    assert not Path("out.onnx").exists()


@pytest.mark.parametrize(
    ("model_format", "options"),
    [("onnx", "--to int4"), ("onnx", "--to int8 --skip conv"), ("tflite", "--to int8 --skip conv")],
)
def test_a_float_model_is_never_the_result(cli, model_format, options):
    result = cli("quantize", conv(model_format, channels=4), *options.split(), "-o", f"out.{model_format}")
    assert "nothing in it can be quantized" in result.error and not list(Path().glob("out.*"))


def test_nor_is_one_whose_weights_are_nearly_all_float(cli):
    nodes = [node("Conv", ["x", "k"], ["c"]), node("Flatten", ["c"], ["f"]), node("MatMul", ["f", "w"], ["y"])]
    model = onnx_file(nodes, {"x": [1, 64, 5, 5]}, constants={"k": weights(64, 64, 5, 5), "w": weights(64, 16)})
    assert "only 1.0% of its weights" in cli("quantize", model, "--to", "int4", "-o", "out.onnx").error


def test_a_failed_check_names_the_other_ways(cli):
    np.save("samples.npy", rows(9))
    options = "--to", "int8", "--data", "samples.npy", "--tolerance", 1e-9, "-o", "out.onnx"
    error = cli("quantize", classifier(), *options).error
    assert "--min-agreement" in error and "--to dynamic" in error


@pytest.mark.parametrize("shape", [(10,), (1, 10), (), (1, 1), (2, 10), (2, 1)])
@pytest.mark.parametrize("factor", [1.0, 2.0])
def test_a_gemms_bias_may_have_any_shape_that_broadcasts(shape, factor):
    constants = {"w": weights(256, 10), "b": weights(*shape) + np.float32(1)}
    model = onnx_file(
        [node("Gemm", ["x", "w", "b"], ["y"], alpha=factor, beta=factor / 2)], {"x": [2, 256]}, constants=constants
    )
    found = edgemeter.quantize(model, "out.onnx", **QUICK)
    assert found.bytes_after < found.bytes_before / 2 and found.check.scaled_difference < 0.05


@pytest.mark.parametrize("threshold", [1e3, 0.2])
def test_ops_on_what_a_mask_picks_stay_in_float(threshold):
    """The runtime's 8-bit product crashes on two threads when the mask picks nothing, as it may on any input."""
    nodes = [
        node("MatMul", ["x", "w"], ["h"]),
        node("Greater", ["h", "threshold"], ["mask"]),
        node("NonZero", ["mask"], ["where"]),
        node("Transpose", ["where"], ["places"]),
        node("GatherND", ["h", "places"], ["picked"]),
        node("Mul", ["picked", "half"], ["halved"]),
        node("ScatterND", ["h", "places", "halved"], ["mended"]),
        node("MatMul", ["mended", "w"], ["y"]),
    ]
    constants = {"w": weights(64, 64), "threshold": np.float32(threshold), "half": np.float32(0.5)}
    found = edgemeter.quantize(onnx_file(nodes, {"x": [1, 64]}, constants=constants), "out.onnx", **QUICK)
    assert found.bytes_after < found.bytes_before / 2
    assert edgemeter.measure("out.onnx", threads=2, inputs=np.zeros((1, 64), np.float32), **QUICK).latency_ms > 0


def test_dynamic_convolutions_get_signed_weights():
    edgemeter.quantize(conv("onnx"), "out.onnx", to="dynamic", **QUICK)
    types = {
        each.data_type for each in onnx.load("out.onnx").graph.initializer if len(each.dims) == 4 and each.dims[3] > 1
    }
    assert types == {onnx.TensorProto.INT8}


@pytest.mark.parametrize("model_format", ["onnx", "tflite"])
def test_the_catalogue_prices_an_int8_result(model_format):
    model = built(model_format, lambda net: pinned.residual(net, side=64))
    edgemeter.quantize(model, output := f"out.{model_format}", tolerance=np.inf, **QUICK)
    for predictor in ("pixel4-tflite-1large", "galaxy-s25-qnn-npu", *["pi5-ncnn-4threads"] * (model_format == "onnx")):
        found = edgemeter.predict(output, predictor, max_ms=200)
        as_if = edgemeter.predict(model, predictor, precision="int8")
        assert found.verdict == "fits" and found.latency_ms == pytest.approx(as_if.latency_ms, rel=0.15), predictor


@pytest.mark.parametrize("output", ["out.onnx", "out.ort"])
def test_an_ort_file_is_sent_back_to_its_onnx_file(cli, output):
    settings = onnxruntime.SessionOptions()
    settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    settings.optimized_model_filepath = "model.ort"
    onnxruntime.InferenceSession(conv("onnx"), settings)
    error = cli("quantize", "model.ort", "--to", "int8", "-o", output).error
    assert "End the output in .ort" not in error and ("Give the ONNX file" in error or output == "out.ort")


def test_a_constant_is_joined_to_an_activation_as_a_class_token_is():
    def build(net):
        tokens = net.dense(net.input((1, 4, 32)), 32)
        net.dense(net.concat([net.constant((1, 1, 32)), tokens], 1), 32)

    found = edgemeter.quantize(built("tflite", build), "out.tflite", tolerance=np.inf, **QUICK)
    assert {each.outputs[0].dtype for each in edgemeter.load(found.output).nodes} == {"int8"}
