import os
from pathlib import Path

import numpy as np
import onnx
import pytest
from helpers import conv, info, loop_model, node, onnx_file, weights
from onnx import helper

import edgemeter
from edgemeter.formats.onnx.skim import skim
from edgemeter.formats.reading import read_model


def test_counts():
    found = edgemeter.inspect(conv("onnx", batch=2, size=(10, 12), channels=8, groups=2))
    assert (found.format, found.macs, found.parameters) == ("onnx", 2 * 10 * 12 * 8 * 9 * 4, 8 * 9 * 4 + 8)


def test_weights_are_left_in_the_file():
    matrix = weights(512, 512)
    literal = node("Constant", [], ["v"], value=onnx.numpy_helper.from_array(matrix))
    nodes = [literal, node("MatMul", ["x", "w"], ["h"]), node("MatMul", ["h", "v"], ["y"])]
    path = onnx_file(nodes, {"x": [1, 512]}, constants={"w": matrix})
    data = Path(path).read_bytes()
    assert len(skim(data)) < 500
    for each in edgemeter.load(path).nodes:
        assert data[each.inputs[1].offset :][: matrix.nbytes] == matrix.tobytes()


@pytest.mark.parametrize("opset", [9, 11, 17])
def test_computed_shapes_need_no_runtime(opset):
    wrap = node("Unsqueeze", ["n"], ["n1"], axes=[0]) if opset < 13 else node("Unsqueeze", ["n", "axes"], ["n1"])
    nodes = [
        node("Shape", ["x"], ["s"]),
        node("Gather", ["s", "one"], ["n"]),
        wrap,
        node("Concat", ["n1", "rest"], ["target"], axis=0),
        node("Reshape", ["x", "target"], ["y"]),
    ]
    constants = {"one": np.int64(1), "axes": [0], "rest": [-1]}
    graph = read_model(onnx_file(nodes, {"x": ["batch", 6, 5]}, constants=constants, opset=opset))
    assert graph.settled
    assert graph.outputs[0].shape == (6, 5)
    assert len({each.name for each in graph.nodes}) == 5  # they have no names of their own


def test_one_run_settles_what_inference_leaves_open():
    path = onnx_file([node("NonZero", ["x"], ["at"]), node("Cast", ["at"], ["y"], to=1)], {"x": [3, 4]})
    assert not read_model(path).settled
    assert edgemeter.load(path).outputs[0].shape == (2, 12)


def test_a_named_dimension_is_given_once(cli):
    path = onnx_file([node("Add", ["a", "b"], ["y"])], {"a": ["batch", "seq"], "b": ["batch", "seq"]})
    assert "a (seq at axis 1)" in cli("inspect", path).error
    assert edgemeter.load(path, input_shapes={"a": (2, 7)}).inputs[1].shape == (2, 7)


def test_a_free_length_is_never_taken_for_a_batch(cli):
    for shape in (["samples"], ["seq_len", 1, 8]):
        assert "no size is set" in cli("inspect", onnx_file([node("Relu", ["x"], ["y"])], {"x": shape})).error


def test_shapes_that_do_not_fit_name_the_node(cli):
    path = onnx_file([node("MatMul", ["x", "w"], ["y"], "head")], {"x": [1, "n"]}, constants={"w": weights(8, 8)})
    assert "MatMul 'head'" in cli("inspect", path, "--input-shape", "x=1,9").error


def test_initializers_listed_as_inputs_are_not_inputs():
    path = onnx_file([node("MatMul", ["x", "w"], ["y"])], {"x": [1, 8], "w": [8, 4]}, constants={"w": weights(8, 4)})
    found = edgemeter.inspect(path)
    assert ([port.name for port in found.inputs], found.parameters) == (["x"], 32)


def test_weights_that_are_inputs_still_count():
    path = onnx_file([node("Conv", ["x", "w"], ["y"])], {"x": [1, 3, 8, 8], "w": [4, 3, 3, 3]})
    assert edgemeter.inspect(path).macs == 36 * 4 * 27


def test_external_data(cli, predictors):
    os.mkdir("elsewhere")
    nodes, constants = [node("Conv", ["x", "w"], ["y"])], {"w": weights(16, 16, 3, 3)}
    saving = {"save_as_external_data": True, "location": "weights.bin"}
    path = onnx_file(nodes, {"x": [1, 16, 9, 9]}, constants=constants, path="elsewhere/m.onnx", **saving)
    before = predictors["onnx"].predict(path).latency_ms
    assert edgemeter.measure(path, duration=0.05).runs > 0
    assert "overwrite an input" in cli("measure", path, "-o", "elsewhere/weights.bin").error
    os.remove("elsewhere/weights.bin")
    assert predictors["onnx"].predict(path).latency_ms == before
    assert "weights.bin is missing" in cli("measure", path).error


@pytest.mark.parametrize("precision", ["qdq", "int8", "uint8", "dynamic"])
def test_quantized_spellings_hold_the_same_work(precision):
    graph = read_model(conv("onnx", precision=precision))
    assert graph.settled
    assert edgemeter.inspect(graph).macs == 32 * 32 * 32 * 32 * 9
    if precision != "dynamic":
        assert graph.nodes[0].outputs[0].quantization.scale == 1 / 16


def branching(condition_known):
    def branch(name, matrix):
        return helper.make_graph([node("MatMul", ["x", matrix], [name], name)], name, [], [info(name, None)])

    choice = node("If", ["flag"], ["y"], then_branch=branch("cheap", "v"), else_branch=branch("dear", "w"))
    constants = {"v": weights(64, 2), "w": weights(64, 256)} | ({"flag": True} if condition_known else {})
    inputs = [info("x", [16, 64])] + [info("flag", [], bool)] * (not condition_known)
    return onnx_file([choice], inputs, constants=constants)


def test_branches(predictors):
    assert predictors["onnx"].predict(branching(True)).kernels[0].name == "cheap"
    unknown = predictors["onnx"].predict(branching(False))
    assert unknown.kernels[0].name == "dear"
    assert any("the slower one" in text for text in unknown.warnings)


def test_loops(predictors):
    once, often = (predictors["onnx"].predict(loop_model(limit)).kernels[1] for limit in (1, 12))
    assert often.latency_ms == pytest.approx(12 * once.latency_ms)
    assert edgemeter.inspect(loop_model(12)).macs == 12 * 32 * 64 * 64
    open_ended = loop_model(12, stops=True)
    assert predictors["onnx"].predict(open_ended).unsupported == ("Loop",)
    assert edgemeter.inspect(open_ended).macs is None


def test_functions_are_expanded_within_a_limit(cli):
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("acme", 1)]

    def nested(levels):
        functions = [helper.make_function("acme", "f0", ["x"], ["y"], [node("Relu", ["x"], ["y"])], opsets)]
        for level in range(levels):
            calls = [node(f"f{level}", [a], [b], domain="acme") for a, b in ("xh", "hy")]
            functions.append(helper.make_function("acme", f"f{level + 1}", ["x"], ["y"], calls, opsets))
        return onnx_file([node(f"f{levels}", ["x"], ["y"], domain="acme")], {"x": [4]}, functions=functions)

    assert edgemeter.inspect(nested(2)).op_types == {"Relu": 4}
    assert "more than 1,000,000 ops" in cli("inspect", nested(40)).error


def test_nodes_out_of_order():
    graph = edgemeter.load(onnx_file([node("Neg", ["h"], ["y"]), node("Relu", ["x"], ["h"])], {"x": [4]}))
    assert [each.op for each in graph.nodes] == ["relu", "neg"]


def test_ops_after_an_unknown_one_are_not_guessed(predictors):
    nodes = [
        node("Relu", ["x"], ["a"]),
        node("Magic", ["a"], ["b"], domain="acme"),
        node("Tanh", ["b"], ["y"]),
    ]
    found = predictors["onnx"].predict(onnx_file(nodes, {"x": [4, 4]}))
    assert (found.unsupported, found.lower_bound) == (("Magic", "Tanh"), True)


def test_einsum_and_conv1d():
    path = onnx_file([node("Einsum", ["a", "b"], ["y"], equation="bik,bkj->bij")], {"a": [2, 3, 5], "b": [2, 5, 7]})
    assert edgemeter.inspect(path).macs == 2 * 3 * 5 * 7
    path = onnx_file([node("Conv", ["x", "w"], ["y"])], {"x": [1, 4, 20]}, constants={"w": weights(6, 4, 5)})
    assert edgemeter.inspect(path).macs == 16 * 6 * 4 * 5


@pytest.mark.parametrize("data", [b"\x08\x07\x3a", b"\x08\x07\x3a\x80", b"\x08\x07\x10"])
def test_a_file_that_ends_inside_a_number_is_cut_short(cli, data):
    Path("model.onnx").write_bytes(data)
    assert "cut short" in cli("inspect", "model.onnx").error
