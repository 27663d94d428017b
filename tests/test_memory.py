"""Predicted peak memory, and budgets for it."""

import pytest
from helpers import LITERT, ONNXRUNTIME_2, built, conv
from msgspec.structs import replace

import edgemeter
from edgemeter.graph import blocks
from edgemeter.lowering.footprint import footprint
from edgemeter.lowering.kernels import lower
from edgemeter.predictor.lowering import lower_for

MB = (1, 512, 512)  # of floats


def amounts(build):
    return footprint(lower(edgemeter.load(built("onnx", build)), frozenset()))


def test_a_tensor_is_held_until_its_last_reader():
    def curves(net, skip):
        x = first = net.op("tanh", [net.input(MB)])
        for _ in range(5):
            x = net.op("tanh", [x])
        net.op("add", [x, first if skip else x])

    assert [amounts(lambda net, skip=skip: curves(net, skip))["live_tensors"] for skip in (False, True)] == [2, 3]


def test_a_reshape_takes_no_memory_but_keeps_its_input_alive():
    def build(net):
        view = net.reshape(net.op("tanh", [net.input(MB)]), (256, 1024))
        net.op("add", [view, net.op("tanh", [view])])

    assert amounts(build)["live_tensors"] == 3


def test_shared_weights_count_once_and_tables_apart():
    def build(net):
        matrix, table = net.constant((512, 512)), net.constant((2048, 512))
        rows = net.op("gather", [table, net.input((4,), "int64")], (4, 512))
        net.matmul(net.matmul(rows, matrix), matrix)

    found = amounts(build)
    assert (found["weights"], found["tables"]) == (1, 4)


def test_the_prediction_is_near_the_measured_peak():
    def build(net):
        x = net.input((1, 64, 1024))
        for _ in range(10):
            x = net.dense(x, 1024)

    model = built("onnx", build)
    found = edgemeter.predict(model, ONNXRUNTIME_2)
    assert found.memory_low_mb < found.memory_mb < found.memory_high_mb
    assert found.memory_mb == pytest.approx(edgemeter.measure(model, duration=0.05).peak_memory_mb, rel=0.4)
    assert edgemeter.predict(model, ONNXRUNTIME_2, precision="dynamic").memory_mb < 0.4 * found.memory_mb


def test_max_mb_gates_a_prediction(cli):
    model = conv("onnx")
    found = edgemeter.predict(model, ONNXRUNTIME_2)

    def gated(max_mb, *more):
        result = cli("predict", model, "--predictor", ONNXRUNTIME_2, "--max-mb", max_mb, *more, "--json")
        return result.status, result.records[0]["verdict"]

    budgets = 0.99 * found.memory_mb, 1.01 * found.memory_mb, 1.01 * found.memory_high_mb
    assert list(map(gated, budgets)) == [(3, "over"), (0, "close"), (0, "fits")]
    assert gated(1000, "--max-ms", "1e-6") == gated(1e-3, "--max-ms", "1000") == (3, "over")


def test_a_predictor_that_measured_no_memory_goes_by_its_runtimes_habits():
    model = conv("tflite", size=(200, 200))
    found = edgemeter.predict(model, LITERT, max_mb=1000)
    assert found.verdict == "fits"
    assert found.memory_low_mb < edgemeter.measure(model, duration=0.05).peak_memory_mb < found.memory_high_mb


def test_max_mb_gates_a_measurement(cli):
    model = conv("tflite", size=(200, 200))
    assert [cli("measure", model, "--duration", "50ms", "--max-mb", mb).status for mb in (1, 1000)] == [3, 0]
    with pytest.raises(edgemeter.EdgemeterError, match="max_mb: 0 is not a budget"):
        edgemeter.measure(model, max_mb=0)


def test_an_integer_convolution_holds_an_address_for_each_tap():
    def pointers(precision):
        model = built("onnx", lambda net: net.conv(net.input((1, 3, 64, 64)), 8, 4, 1), precision=precision)
        rules = frozenset(("qdq:conv", "layout:integer_last"))
        return footprint(lower(edgemeter.load(model), rules))["window_pointers"]

    assert (pointers("uint8"), pointers("float32")) == (0.5, 0)


def test_the_runtimes_own_memory_counts_against_the_ram(cli):
    model = conv("onnx")
    stored = edgemeter.Predictor.load(ONNXRUNTIME_2)._stored
    found = edgemeter.predict(model, ONNXRUNTIME_2)
    assert found.runtime_memory_mb == 20
    assert "and 20 MB for the runtime itself" in cli("predict", model, "--predictor", ONNXRUNTIME_2).out

    def verdict(room_mb):
        setup = replace(stored.setup, ram_bytes=round((found.memory_mb + room_mb) * 2**20))
        return edgemeter.Predictor("small", replace(stored, setup=setup)).predict(model, max_ms=1000).verdict

    assert (verdict(19), verdict(40)) == ("over", "fits")


def test_a_batch_norm_costs_a_copy_of_the_weights_only_if_the_runtime_folds_it():
    def build(net):
        blocks.batch_norm(net, net.conv(net.input(net.image(512, (4, 4))), 512))

    rules = frozenset(("block:8", "conv+batch_norm", "blocked_conv+batch_norm"))
    own, converted = (
        footprint(lower_for(edgemeter.load(built(each, build)), rules, "onnx")) for each in ("onnx", "tflite")
    )
    assert (own["rescaled_weights"], converted["rescaled_weights"], own["largest_reordered"]) == (1, 0, 1)
