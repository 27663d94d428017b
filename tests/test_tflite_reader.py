import copy
from pathlib import Path

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from helpers import built, conv, edit_tflite, with_custom_op

import edgemeter
from edgemeter.formats.tflite.ops import BUILTINS, DTYPES


def test_op_and_type_codes_are_the_schemas():
    for code, name in enumerate(BUILTINS):
        assert getattr(schema.BuiltinOperator, name) == code
    for name, code in vars(schema.TensorType).items():
        if not name.startswith("_") and code < len(DTYPES):
            assert name.lower().startswith(DTYPES[code])


def test_counts():
    found = edgemeter.inspect(conv("tflite", batch=2, size=(10, 12), channels=8, groups=2))
    assert (found.format, found.ops, found.op_types) == ("tflite", 1, {"CONV_2D": 1})
    assert found.macs == 2 * 10 * 12 * 8 * 9 * 4
    assert found.parameters == 8 * 9 * 4 + 8
    assert [(port.shape, port.dtype) for port in found.outputs] == [((2, 10, 12, 8), "float32")]


@pytest.mark.parametrize(
    ("precision", "data", "stored", "scales"),
    [("int8", "int8", "int8", 32), ("uint8", "uint8", "uint8", 1), ("dynamic", "float32", "int8", 32)],
)
def test_quantization_schemes(precision, data, stored, scales):
    source, matrix, _ = edgemeter.load(conv("tflite", precision=precision)).nodes[0].inputs
    assert (source.dtype, matrix.dtype, matrix.quantization.scales) == (data, stored, scales)
    assert matrix.quantization.zero_point == (128 if precision == "uint8" else 0)
    assert matrix.value is None


def test_half_precision_and_sparse_weights(predictors):
    def build(net):
        matrix = net.op("dequantize", [net.op("densify", [net.constant((64, 32), "float16")])], dtype="float32")
        net.op("dense", [net.input((8, 32)), matrix], (8, 64))

    def mark_sparse(model):
        subgraph = model.subgraphs[0]
        subgraph.tensors[subgraph.operators[0].inputs[0]].sparsity = schema.SparsityParametersT()

    graph = edgemeter.load(edit_tflite(built("tflite", build), mark_sparse))
    assert graph.nodes[0].inputs[0].sparse
    assert edgemeter.inspect(graph).parameters == 64 * 32
    assert predictors["tflite"].predict(graph).free == {"DENSIFY": 1, "DEQUANTIZE": 1}


def test_content_decides_the_format():
    assert edgemeter.load(conv("tflite", path="weights.ONNX")).format == "tflite"
    assert edgemeter.load(conv("onnx", path="модель без имени")).format == "onnx"


def free_model(signature):
    def build(net):
        net.conv(net.conv(net.input((1, 8, 8, 3)), 8, 3, 2), 8, 3, same=False)

    def free(model):
        model.subgraphs[0].tensors[0].shapeSignature = signature

    return edit_tflite(built("tflite", build), free)


def test_a_free_batch_is_one_with_a_note():
    found = edgemeter.inspect(free_model([-1, 8, 8, 3]))
    assert found.inputs[0].shape == (1, 8, 8, 3)
    assert "batch" in found.warnings[0]


def test_free_sizes_are_asked_for_and_then_followed(cli):
    path = free_model([1, -1, -1, 3])
    for command in ("inspect", "measure"):
        assert "--input-shape t1=1,N,N,3" in cli(command, path).error
    graph = edgemeter.load(path, input_shapes={"t1": (2, 41, 64, 3)})
    assert [node.outputs[0].shape for node in graph.nodes] == [(2, 21, 32, 8), (2, 19, 30, 8)]
    assert "no input is called 'x'" in cli("inspect", path, "--input-shape", "x=1,8,8,3").error
    assert "cannot take the shape" in cli("inspect", path, "--input-shape", "8,8,3").error


def two_signatures():
    def change(model):
        second = copy.deepcopy(model.subgraphs[0])
        for tensor in (second.tensors[second.inputs[0]], second.tensors[second.outputs[0]]):
            tensor.shape = np.array([4, 32, 32, 32], np.int32)
        model.subgraphs.append(second)
        model.signatureDefs = []
        for index, key in enumerate(("single", "batch")):
            entry, source, result = schema.SignatureDefT(), schema.TensorMapT(), schema.TensorMapT()
            source.name, result.name, result.tensorIndex = "image", "map", second.outputs[0]
            entry.signatureKey, entry.subgraphIndex, entry.inputs, entry.outputs = (
                key,
                index,
                [source],
                [result],
            )
            model.signatureDefs.append(entry)

    return edit_tflite(conv("tflite"), change)


def test_signatures(cli):
    path = two_signatures()
    first, second = edgemeter.inspect(path), edgemeter.inspect(path, signature="batch")
    assert (first.signature, first.signatures, second.macs) == ("single", ("single", "batch"), 4 * first.macs)
    assert "--signature" in first.warnings[0]
    assert "single, batch" in cli("inspect", path, "--signature", "other").error
    resized = edgemeter.inspect(path, signature="batch", input_shapes={"image": (3, 32, 32, 32)})
    assert resized.outputs[0].shape == (3, 32, 32, 32)
    measured = edgemeter.measure(path, signature="batch", duration=0.05)
    assert (measured.signature, measured.input_shapes) == ("batch", {"t1": (4, 32, 32, 32)})


def test_custom_ops_are_named():
    found = edgemeter.inspect(with_custom_op())
    assert found.op_types == {"CONV_2D": 1, "MyDecoder": 1}
    assert "MyDecoder" in found.warnings[0]


def test_a_subgraph_that_calls_itself_is_refused(cli):
    def change(model):
        code, operator = model.operatorCodes[0], model.subgraphs[0].operators[0]
        code.builtinCode = code.deprecatedBuiltinCode = schema.BuiltinOperator.WHILE
        operator.builtinOptionsType, operator.builtinOptions = (
            schema.BuiltinOptions.WhileOptions,
            schema.WhileOptionsT(),
        )

    assert "call themselves" in cli("inspect", edit_tflite(conv("tflite"), change)).error


def test_denormal_weights_are_warned_of():
    for value, warned in ((0.1, False), (0.0, False), (1e-40, True)):
        for model_format in ("tflite", "onnx"):

            def build(net, value=value):
                net.conv(net.input(net.image(16, (8, 8))), 16, 3)
                matrix = net.nodes[0].inputs[1]
                matrix.value = np.full(matrix.shape, value, np.float32)

            warnings = edgemeter.inspect(built(model_format, build)).warnings
            assert any("denormal" in text for text in warnings) == warned


def test_an_example_never_replaces_another_file(cli):
    path = conv("tflite")
    before = Path(path).read_bytes()
    assert "another file" in cli("example", path).error
    assert Path(path).read_bytes() == before
