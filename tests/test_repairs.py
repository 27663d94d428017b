"""What is done to a float model so that it rounds better."""

from pathlib import Path

import numpy as np
import pytest
from helpers import node, onnx_file
from weighted import QUICK, pictures, small_cnn, with_weights

import edgemeter
from edgemeter.prepare.quantization.agreement import relative_error
from edgemeter.prepare.quantization.quantizer import Work, quantizer_of
from edgemeter.prepare.repair.float_model import Edits
from edgemeter.prepare.repair.repairing import Repaired
from edgemeter.prepare.running import reference_of

FORMATS = pytest.mark.parametrize("model_format", ["onnx", "tflite"])


def repaired(model, samples, least_gain=1e-9):
    """Every set of channels is rescaled, whether or not that helps."""
    graph = edgemeter.load(model)

    def read(data):
        Path(path := f"simple.{graph.format}").write_bytes(data)
        return edgemeter.load(path)

    rows = [[each] for each in samples]
    float_model = quantizer_of(graph)(Work([graph], [rows], [], "int8", 8, read, [])).model
    return Repaired(float_model, rows, least_gain, is_static=True)


def outputs(model, samples):
    return reference_of(edgemeter.load(model), [[each] for each in samples], len(samples)).results


def error_of(model, samples, **options):
    output = f"out.{model.rpartition('.')[2]}"
    edgemeter.quantize(model, output, data=samples[:32], tolerance=np.inf, **QUICK, **options)
    return relative_error(outputs(model, samples[32:]), outputs(output, samples[32:]))


def uneven(seed):
    def change(number, values):
        factors = 30 ** np.random.default_rng([seed, number]).uniform(-0.7, 0.3, len(values[1]))
        return (values[0].T * factors).T, values[1] * factors

    return change


def random_body(seed):
    def build(net):
        draw = np.random.default_rng(seed)
        x = net.conv(net.input(net.image(3, (16, 16))), 8, 3)
        blocks = [
            lambda x: net.activation(net.conv(x, 8, 3), draw.choice([None, "relu", "relu6", "tanh", "hard_swish"])),
            lambda x: net.activation(net.depthwise(x), "relu"),
            lambda x: net.conv(net.depthwise(x, multiplier=2), 8, 1),
            lambda x: net.conv(x, 8, 3, groups=2),
            lambda x: net.op("add", [x, net.conv(net.activation(x, "relu"), 8, 1)]),
            lambda x: net.op("mul", [x, net.activation(x, "sigmoid")]),
            lambda x: net.op("mul", [x, net.activation(net.conv(net.global_pool(x), 8, 1), "sigmoid")]),
            lambda x: net.op("mul", [x, net.activation(net.conv(x, 8, 1), "tanh")]),
            lambda x: net.pool(x, draw.choice(["max_pool", "average_pool"]), 2, 1),
            lambda x: net.pad_edges(x, 1),
            lambda x: net.conv(net.concat([x, net.conv(x, 4, 1)], 3 if net.channels_last else 1), 8, 1),
        ]
        for index in draw.integers(len(blocks), size=7):
            x = blocks[index](x)
        net.dense(net.reshape(net.global_pool(net.activation(net.conv(x, 6, 1), "relu"), by_mean=seed % 2), (1, 6)), 5)

    return build


@FORMATS
@pytest.mark.parametrize("seed", range(12))
def test_repairs_change_nothing_in_float_even_on_other_inputs(model_format, seed):
    model = with_weights(model_format, random_body(seed), seed, uneven(seed))
    found = repaired(model, pictures(model, 4))
    others = [[each] for each in 3 * pictures(model, 2, seed=1)]
    runs = (found.model.disturbed(edits, []) for edits in (Edits(), found.edits((), (), 127)))
    before, after = ([run(each, {}) for each in others] for run in runs)
    assert found.equalized and relative_error(before, after) < 1e-4


@FORMATS
def test_channels_rescaled_a_thousandfold_quantize_as_the_original_does(model_format):
    """The scale passes through a ReLU and a depthwise convolution, and along the residual stream."""
    inner, stream = 1000 ** np.random.default_rng(1).uniform(-0.5, 0.5, (2, 16))
    scales = [(stream, 1), (inner, stream), (inner, None), (stream, inner), (1, stream), (1, 1)]

    def rescale(number, values):
        (kernel, bias), (written, read) = values, scales[number]
        if read is not None:
            kernel = np.moveaxis(np.moveaxis((kernel.T * written).T, 1, -1) / read, -1, 1)
        return kernel, bias * written

    original = with_weights(model_format, small_cnn, path=f"original.{model_format}")
    rescaled = with_weights(model_format, small_cnn, change=rescale)
    samples = pictures(original, 32)
    samples = np.concatenate([samples, 0.7 * pictures(original, 16, seed=1)])
    assert relative_error(outputs(original, samples[:4]), outputs(rescaled, samples[:4])) < 1e-5
    usual = error_of(original, samples)
    assert error_of(rescaled, samples) < 1.3 * usual and error_of(rescaled, samples, repair=False) > 10 * usual


@FORMATS
def test_channels_are_equalized_through_a_silu(model_format):
    def build(net):
        x = net.conv(net.input(net.image(3, (12, 12))), 16, 3)
        net.conv(net.depthwise(net.activation(x, "silu")), 8, 1)

    def change(number, values):
        factors = np.r_[60, np.ones(15)] ** [1, -1, 0][number]
        return ((values[0].T * factors).T, values[1]) if number < 2 else values

    model = with_weights(model_format, build, change=change)
    samples = pictures(model, 48)
    assert error_of(model, samples) < error_of(model, samples, repair=False) / 3


@FORMATS
def test_rounding_errors_cancel_on_smooth_inputs(model_format):
    """The filters find edges, so what rounding leaves of their sums is all that a smooth input shows."""

    def build(net):
        net.conv(net.input(net.image(3, (24, 24))), 16, 7, same=False)

    def edges(number, values):
        kernel = np.diff(np.diff(np.pad(values[0][..., 1:, 1:], [(0, 0), (0, 0), (1, 1), (1, 1)]), axis=2), axis=3)
        return kernel, values[1]

    model = with_weights(model_format, build, change=edges)
    samples = pictures(model, 40)
    assert error_of(model, samples, to="weights") < error_of(model, samples, to="weights", repair=False) / 2


def dense_layers(first, second):
    nodes = [node("MatMul", ["x", "a"], ["h"]), node("Tanh", ["h"], ["t"]), node("Mul", ["t", "h"], ["g"])]
    nodes.append(node("Gemm", ["g", "b", "bias"], ["y"]))
    return onnx_file(nodes, {"x": [1, 64]}, constants={"a": first, "b": second, "bias": np.zeros(64, "f")})


def test_a_dynamic_layers_outliers_move_into_its_weights():
    first, second = np.random.default_rng(0).normal(size=(2, 64, 64)).astype("f") / 8
    first[:, 0] *= 100
    second[0] /= 100
    samples = np.random.default_rng(1).normal(size=(64, 1, 64)).astype("f")
    model = dense_layers(first, second)
    assert error_of(model, samples, to="dynamic") < error_of(model, samples, to="dynamic", repair=False) / 3


def test_a_bias_takes_up_what_rounding_shifts():
    """The inputs are far from 0, and the weights' errors move every output by a constant."""
    kernel = np.random.default_rng(0).normal(size=(64, 64)).astype("f")
    constants = {"w": kernel, "b": -50 * kernel.sum(0)}
    model = onnx_file([node("Gemm", ["x", "w", "b"], ["y"])], {"x": [1, 64]}, constants=constants)
    samples = 50 + np.random.default_rng(1).normal(size=(64, 1, 64)).astype("f")
    assert error_of(model, samples, to="weights") < error_of(model, samples, to="weights", repair=False) / 10


def test_a_faint_channel_that_wakes_up_does_not_ruin_a_dynamic_depthwise_layer():
    model = with_weights("tflite", lambda net: net.conv(net.depthwise(net.input(net.image(64, (12, 12)))), 16, 1))
    samples = pictures(model, 40)
    samples[:32, ..., :32] /= 1e4
    assert error_of(model, samples, to="dynamic") < 0.1
