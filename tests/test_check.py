"""The check of a rewrite fails for a ruined model, passes a sound one, and names what to leave in float."""

import os
import random
import re
import shlex
from pathlib import Path

import numpy as np
import onnx
import pytest
from helpers import info, node, onnx_file, weights
from tf_models import saved, tf, v1

import edgemeter
from edgemeter.prepare import checking
from edgemeter.prepare.differences import difference
from edgemeter.prepare.skipping import _fewest

QUICK = ("--duration", "10ms")


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def rounded(values):
    """As int8 with one scale leaves them."""
    step = (max(values.max(), 0) - min(values.min(), 0)) / 255
    return np.rint(values / step) * step


def scaled(old, new):
    return difference(list(old), list(new)).scaled


@pytest.mark.parametrize("seed", range(40))
def test_a_small_channel_that_is_lost_shows_in_any_layout(seed):
    draw = random.Random(seed)
    shape = [draw.choice((4, 16)), 1, *(draw.randint(3, 9) for _ in range(draw.randint(1, 3)))]
    old, axis = np.abs(normal(*shape, seed=seed)) + 0.1, draw.randrange(2, len(shape))
    np.moveaxis(old, axis, 0)[draw.randint(1, shape[axis] - 1) :] *= 1e-3
    old *= draw.choice((1e-2, 1, 640))
    assert scaled(old, rounded(old)) > checking.EIGHT_BITS


@pytest.mark.parametrize("seed", range(60))
def test_values_that_are_small_by_chance_are_no_fault(seed):
    draw = random.Random(seed)
    samples, width = draw.choice((1, 3, 16)), draw.choice((4, 10, 1000))
    old = normal(1, 1, width, seed=seed) + draw.choice((0.02, 1)) * normal(samples, 1, width, seed=seed + 1)
    old = draw.choice((old, np.maximum(old, 0) + 0, np.exp(4 * old) / np.exp(4 * old).sum(-1, keepdims=True)))
    assert not old.any() or scaled(old, rounded(old)) < 0.05


def test_every_default_tolerance_refuses_an_output_of_zeros():
    old = np.abs(normal(4, 1, 10))
    for output in (old, 1e-4 * old, old / old.sum(-1, keepdims=True)):
        assert scaled(output, 0 * output) > max(checking.EXACT, checking.HALF_PRECISION, checking.EIGHT_BITS)


def refused_then_mended(cli, model, *more):
    """Quantizing is refused, and its advice gives a result that passes. Returns the advice and that result's check."""
    output = f"int8{Path(model).suffix}"
    command = ("quantize", model, "--to", "int8", "-o", output, *QUICK, *more)
    error = cli(*command).error
    assert "--tolerance" not in error and not Path(output).exists()
    advice = shlex.split(re.search("`(--skip.*)`", error)[1])
    (record,) = cli(*command, *advice, "--json").records
    return advice[1::2], record["check"]


def test_a_detector_whose_scores_vanish_in_onnx(cli):
    nodes = [
        node("Conv", ["x", "w_box"], ["a"]),
        node("Sigmoid", ["a"], ["unit"]),
        node("Mul", ["unit", "pixels"], ["boxes"]),
        node("Conv", ["x", "w_score"], ["b"]),
        node("Sigmoid", ["b"], ["scores"]),
        node("Concat", ["boxes", "scores"], ["y"], "join", axis=1),
    ]
    constants = {"w_box": normal(4, 8, 1), "w_score": normal(20, 8, 1, seed=1), "pixels": np.float32(640)}
    np.save("data.npy", normal(8, 8, 50) / 2)
    model = onnx_file(nodes, {"x": [1, 8, 50]}, [info("y", [1, 24, 50])], constants)
    advice, check = refused_then_mended(cli, model, "--data", "data.npy")
    assert (advice, check["scaled_difference"] < 0.1) == (["join"], True)


def test_a_detector_whose_scores_vanish_in_tflite(cli):
    def build():
        x = v1.placeholder(tf.float32, (50, 16), name="x")
        boxes = 640 * tf.sigmoid(tf.matmul(x, normal(16, 4)))
        tf.concat([boxes, tf.sigmoid(tf.matmul(x, normal(16, 20, seed=1)))], 1, name="joined")
        tf.tanh(x, name="other")

    np.save("data.npy", normal(8, 50, 16) / 4)
    model = edgemeter.convert(saved(build), "model.tflite").output
    advice, check = refused_then_mended(cli, model, "--data", "data.npy")
    assert (advice, check["scaled_difference"] < 0.1) == (["joined"], True)


@pytest.mark.parametrize("last", ["Softmax", "Identity"])
def test_a_classifier_that_loses_its_top_class(cli, last):
    """Its scores differ by little beside a large offset, so 8 bits can't tell them apart. There is no --data."""
    nodes = [node("MatMul", ["x", "w"], ["a"]), node("Add", ["a", "offset"], ["b"], "shift"), node(last, ["b"], ["y"])]
    nodes[:0] = [node("MatMul", ["input", "first"], ["h"]), node("Relu", ["h"], ["x"])]
    constants = {"first": normal(64, 32) / 4, "w": normal(32, 50) / 8, "offset": np.full(50, 2000, np.float32)}
    model = onnx_file(nodes, {"input": [1, 64]}, [info("y", [1, 50])], constants)
    assert refused_then_mended(cli, model)[1]["same_top_class"] > 0.8


def test_an_attention_mask_of_the_lowest_float(cli):
    nodes = [
        node("MatMul", ["x", "w"], ["q"], "project"),
        node("Transpose", ["x"], ["k"], perm=[0, 2, 1]),
        node("MatMul", ["q", "k"], ["scores"], "attend"),
        node("Cast", ["hidden"], ["ones"], to=1),
        node("Mul", ["ones", "lowest"], ["penalty"], "mask/Mul"),
        node("Add", ["scores", "penalty"], ["masked"], "mask/Add"),
        node("Softmax", ["masked"], ["shares"], "mask/Softmax"),
        node("MatMul", ["shares", "x"], ["y"], "mix"),
    ]
    inputs = [info("x", [1, 8, 32]), info("hidden", [1, 8], np.int64)]
    constants = {"w": normal(32, 32) / 16, "lowest": np.finfo(np.float32).min}
    np.savez("data.npz", x=normal(96, 8, 32), hidden=np.tile(np.triu(np.ones((8, 8), np.int64), 3), (12, 1)))
    model = onnx_file(nodes, inputs, [info("y", [1, 8, 32])], constants)
    (record,) = cli(
        "quantize", model, "--to", "int8", "--data", "data.npz", "-o", "int8.onnx", *QUICK, "--json"
    ).records
    assert record["check"]["scaled_difference"] < 0.15


@pytest.mark.parametrize("seed", range(30))
def test_the_search_finds_exactly_the_ops_that_matter(seed):
    draw, names = random.Random(seed), [f"op{number}" for number in range(100)]
    guilty, trials = set(draw.sample(names, draw.randint(1, 4))), []
    found = _fewest(names, [], lambda skipped: trials.append(skipped) or guilty <= set(skipped))
    assert set(found) == guilty and len(trials) <= 14 * len(guilty)


@pytest.mark.parametrize(
    ("error", "cause"),
    [
        (MemoryError(), "not enough memory"),
        (RuntimeError("Exception during initialization: std::bad_alloc"), "not enough memory"),
        (OSError(28, "No space left on device"), "no space left in the temporary folder"),
    ],
)
def test_a_shortage_is_named(cli, examples, monkeypatch, error, cause):
    def failing(*_, **__):
        raise error

    monkeypatch.setattr("onnxruntime.quantization.onnx_quantizer.ONNXQuantizer.quantize_model", failing)
    message = cli("quantize", examples["onnx"], "--to", "dynamic", "-o", "q.onnx").error
    assert (cause in message, "--skip" in message, os.listdir()) == (True, False, [])


def test_a_check_on_outputs_that_are_all_but_zero_says_that_it_shows_little():
    nodes = [node("MatMul", ["x", "w"], ["a"]), node("Sub", ["a", "far"], ["b"]), node("Sigmoid", ["b"], ["y"])]
    model = onnx_file(nodes, {"x": [1, 64]}, constants={"w": weights(64, 64), "far": np.float32(60)})
    found = edgemeter.quantize(model, "small.onnx", to="dynamic", duration=0.01)
    assert any("the check shows little" in each for each in found.warnings)


def test_ops_that_fp16_skips_get_their_weights_and_each_others_results_in_float32():
    large = node("Constant", [], ["large"], value=onnx.numpy_helper.from_array(np.float32(1e7)))
    nodes = [node("MatMul", ["x", "w"], ["a"], "dense"), large, node("Mul", ["a", "large"], ["b"], "up")]
    nodes += [node("Mul", ["b", "small"], ["c"], "down"), node("MatMul", ["c", "w"], ["y"], "head")]
    model = onnx_file(nodes, {"x": [1, 64]}, constants={"w": weights(64, 64), "small": np.float32(1e-7)})
    with pytest.raises(edgemeter.EdgemeterError, match="add `--skip up --skip down`"):
        edgemeter.quantize(model, "half.onnx", to="fp16", duration=0.01)
    found = edgemeter.quantize(model, "half.onnx", to="fp16", skip=["up", "down"], duration=0.01)
    assert found.check.scaled_difference < 0.01
    assert found.bytes_after < 0.6 * found.bytes_before


def test_fp16_leaves_arithmetic_on_shapes_in_float32():
    nodes = [node("Shape", ["x"], ["dims"]), node("Cast", ["dims"], ["floats"], to=onnx.TensorProto.FLOAT)]
    nodes += [node("Mul", ["floats", "times"], ["more"]), node("Cast", ["more"], ["sizes"], to=onnx.TensorProto.INT64)]
    nodes.append(node("Expand", ["x", "sizes"], ["y"]))
    model = onnx_file(nodes, {"x": [1, 4099]}, constants={"times": np.float32([3, 1])})
    assert edgemeter.quantize(model, "half.onnx", to="fp16", duration=0.01).outputs[0].shape == (3, 4099)
