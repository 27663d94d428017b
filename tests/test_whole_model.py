"""A rewrite keeps the whole model, or names what it leaves out."""

import json
import os
import zipfile
from pathlib import Path

import h5py
import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter
from helpers import built, edit_tflite, info, node, onnx_file, weights
from onnx import helper, numpy_helper
from tf_models import keras, noise, tf

import edgemeter
from edgemeter import EdgemeterError

layers = keras.layers
SHARES = {"int8": 0.35, "dynamic": 0.35, "fp16": 0.55}  # of the float file's size


def quantized(model, kind, **more):
    return edgemeter.quantize(model, f"{kind}{Path(model).suffix}", to=kind, duration=0.01, **more)


def old_file_with_labels():
    """As converters wrote it in 2019: one op code, tensors without names of their own, and no signature."""

    def age(model):
        for code in model.operatorCodes:
            code.builtinCode = 0
        graph, model.signatureDefs = model.subgraphs[0], None
        for slot, tensor in enumerate(graph.tensors):
            tensor.name = tensor.name if slot in (*graph.inputs, *graph.outputs) else b"same"
        model.buffers.append(schema.BufferT(data=np.frombuffer(b"it names labels.txt", np.uint8)))
        model.metadata = [schema.MetadataT(name=b"TFLITE_METADATA", buffer=len(model.buffers) - 1)]

    path = edit_tflite(built("tflite", lambda net: net.conv(net.conv(net.input((1, 8, 8, 64)), 64, 3), 64, 3)), age)
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("labels.txt", "cat\ndog\n")
    return path


def ends(path):
    runtime = Interpreter(path)
    names = [each["name"] for each in runtime.get_input_details() + runtime.get_output_details()]
    return names, runtime.get_signature_list()


@pytest.mark.parametrize("kind", SHARES)
def test_an_old_tflite_file_keeps_its_names_metadata_and_appended_files(kind):
    found = quantized(path := old_file_with_labels(), kind)
    assert found.bytes_after < SHARES[kind] * found.bytes_before
    assert zipfile.ZipFile(found.output).read("labels.txt") == b"cat\ndog\n"
    model = schema.ModelT.InitFromPackedBuf(Path(found.output).read_bytes(), 0)
    assert [bytes(model.buffers[each.buffer].data) for each in model.metadata] == [b"it names labels.txt"]
    assert ends(found.output) == ends(path)


def test_weights_in_fp16_go_on_to_int8():
    half = quantized(old_file_with_labels(), "fp16").output
    assert [quantized(half, kind).bytes_after < 0.6 * os.path.getsize(half) for kind in ("int8", "dynamic")] == [
        True
    ] * 2
    with pytest.raises(EdgemeterError, match="quantized already"):
        edgemeter.quantize(half, "again.tflite", to="fp16")


@pytest.fixture(scope="module")
def two_signatures(tmp_path_factory):
    """A SavedModel and its TFLite file. Both signatures read one weight, and `repeat` does so in a loop."""
    folder, module = tmp_path_factory.mktemp("signatures"), tf.Module()
    module.shared, module.inner = tf.Variable(weights(128, 128)), tf.Variable(weights(128, 128)[::-1])

    def once(x):
        return {"z": tf.matmul(x, module.shared), "a": tf.tanh(x)}

    def repeat(x, times):
        step = lambda i, y: (i + 1, tf.tanh(tf.matmul(y, module.inner)))  # noqa: E731
        return {"y": tf.while_loop(lambda i, _: i < times, step, (0, tf.matmul(x, module.shared)))[1]}

    signatures = {
        "serving_default": tf.function(once).get_concrete_function(tf.TensorSpec((1, 128))),
        "repeat": tf.function(repeat).get_concrete_function(tf.TensorSpec((4, 128)), tf.TensorSpec((), tf.int32)),
    }
    tf.saved_model.save(module, folder / "saved", signatures)
    (folder / "two.tflite").write_bytes(tf.lite.TFLiteConverter.from_saved_model(str(folder / "saved")).convert())
    return folder


@pytest.mark.parametrize("kind", SHARES)
def test_every_signature_and_subgraph_is_quantized_and_checked(two_signatures, kind):
    found = quantized(path := str(two_signatures / "two.tflite"), kind)
    assert ends(found.output) == ends(path)
    assert found.bytes_after < (SHARES[kind] + 0.05) * found.bytes_before
    assert (found.check.samples, found.check.scaled_difference < 0.1) == (32, True)
    runner = Interpreter(found.output).get_signature_runner("repeat")
    x = np.zeros((4, 128), runner.get_input_details()["x"]["dtype"])
    assert runner(x=x, times=np.array(2, np.int32))["y"].shape == (4, 128)


def test_a_signature_that_a_conversion_leaves_out_is_named(two_signatures):
    found = edgemeter.convert(two_signatures / "saved", "one.tflite")
    assert "only the signature serving_default; repeat left out" in found.warnings[0]
    assert ends("one.tflite")[1] == {"serving_default": {"inputs": ["x"], "outputs": ["a", "z"]}}


def branches(shared):
    def branch(tag):
        own = [] if shared else [numpy_helper.from_array(weights(256, 256) * (1 + len(tag)), f"w_{tag}")]
        product = node("MatMul", ["x", "w" if shared else f"w_{tag}"], [f"m_{tag}"], f"matmul_{tag}")
        nodes = [product, node("Tanh" if tag == "then" else "Abs", [f"m_{tag}"], [f"y_{tag}"])]
        return helper.make_graph(nodes, tag, [], [info(f"y_{tag}", [1, 256])], own)

    choose = node("If", ["cached"], ["y"], then_branch=branch("then"), else_branch=branch("other"))
    inputs, constants = [info("x", [1, 256]), info("cached", [1], bool)], {"w": weights(256, 256)} if shared else {}
    return onnx_file([choose], inputs, [info("y", [1, 256])], constants)


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("kind", ["dynamic", "fp16"])
def test_both_branches_are_quantized_and_checked(kind, shared):
    found = quantized(branches(shared), kind)
    assert found.bytes_after < SHARES[kind] * found.bytes_before
    assert found.check.samples == 16 + 4


def test_a_shared_bias_is_quantized_when_tensors_are_numbered_after_it():
    nodes = [node("Conv", ["x", "w", "b"], ["b1"]), node("Conv", ["b1", "w", "b"], ["b2"]), node("Neg", ["b2"], ["y"])]
    model = onnx_file(nodes, {"x": [1, 8, 6, 6]}, constants={"w": weights(8, 8, 1, 1), "b": weights(8)})
    assert quantized(model, "int8").check.scaled_difference < 0.2


def test_weights_that_stay_in_float_are_named():
    with pytest.raises(edgemeter.EdgemeterError, match=r"nothing in it can be quantized to int8.*to dynamic"):
        quantized(branches(False), "int8")
    found = quantized(branches(False), "dynamic", skip=["matmul_other"])
    assert any("MatMul in a branch or loop (65,536)" in each for each in found.warnings)


@pytest.mark.parametrize("kind", SHARES)
def test_onnx_keeps_tied_weights_metadata_and_declared_ends(kind):
    nodes = [node("Gather", ["table", "ids"], ["rows"]), node("Transpose", ["table"], ["head"])]
    nodes += [node("MatMul", ["rows", "head"], ["z"]), node("Relu", ["rows"], ["a"])]
    inputs = [info("unused", [1]), info("ids", ["batch", 4], np.int64)]
    outputs = [info("z", ["batch", 4, 2000]), info("a", ["batch", 4, 64])]
    model = onnx.load(onnx_file(nodes, inputs, outputs, {"table": weights(2000, 64)}))
    helper.set_model_props(model, {"labels": "cat, dog"})
    model.doc_string, model.model_version = "about", 7
    onnx.save(model, "model.onnx")
    found = quantized("model.onnx", kind)
    assert found.bytes_after < SHARES[kind] * found.bytes_before
    result = onnx.load(found.output)
    assert (result.metadata_props, result.doc_string, result.model_version) == (model.metadata_props, "about", 7)
    assert (result.graph.input, result.graph.output) == (model.graph.input, model.graph.output)


@pytest.mark.parametrize("ending", ["tflite", "onnx"])
def test_keras_inputs_and_outputs_keep_their_order(ending):
    inputs = [keras.Input((8,), batch_size=1, name=name) for name in ("left", "Right", "extra")]
    joined = layers.Concatenate()(inputs)
    model = keras.Model(inputs, [layers.Dense(2, name=name)(joined) for name in ("scores", "boxes", "angles")])
    edgemeter.convert(model, path := f"model.{ending}")
    fed = list(noise(3, 1, 8))
    if ending == "onnx":
        session = onnxruntime.InferenceSession(path)
        names = [each.name for each in session.get_inputs() + session.get_outputs()]
        results = session.run(None, dict(zip(names, fed, strict=False)))
    else:
        (runtime := Interpreter(path)).allocate_tensors()
        for port, x in zip(runtime.get_input_details(), fed, strict=True):
            runtime.set_tensor(port["index"], x)
        runtime.invoke()
        names, results = ends(path)[0], [runtime.get_tensor(port["index"]) for port in runtime.get_output_details()]
    assert names == ["left", "Right", "extra", "scores", "boxes", "angles"]
    np.testing.assert_allclose(results, model(fed), atol=1e-5)


def test_mixed_precision_is_converted_in_float32():
    half = {"dtype": "mixed_float16"}
    model = keras.Sequential([keras.Input((8, 8, 3), 1), layers.Conv2D(4, 3, activation="relu", **half)])
    found = edgemeter.convert(model, "model.tflite")
    assert (found.outputs[0].dtype, model.layers[0].dtype_policy.name) == ("float32", "mixed_float16")
    assert "mixed_float16 layers were taken in float32" in found.notes[0]


@pytest.mark.parametrize("command", ["convert -o m.tflite --tolerance inf", "quantize --to fp16 -o m.onnx", "measure"])
def test_a_stateful_keras_layer_is_refused_by_name(cli, command):
    keras.Sequential([keras.Input((1, 8), 1), layers.GRU(4, stateful=True, name="memory")]).save("model.keras")
    error = cli(*command.split(), "model.keras").error
    assert ("memory is stateful" in error, "tolerance" in error, os.listdir()) == (True, False, ["model.keras"])


def test_state_in_tensorflow_and_pytorch_is_refused_at_any_tolerance():
    module = tf.Module()
    module.total = tf.Variable([1.0, 2.0])

    def step(x):
        before = module.total.read_value()
        module.total.assign(before + x)
        return {"y": before * x}

    tf.saved_model.save(module, "saved", tf.function(step).get_concrete_function(tf.TensorSpec((2,))))
    with pytest.raises(EdgemeterError, match="state as inputs and outputs"):
        edgemeter.convert("saved", "model.tflite", tolerance=np.inf)

    class Running(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.ones(2))

        def forward(self, x):
            return 2 * self.total.add_(x)

    with pytest.raises(EdgemeterError, match=r"buffers that it updates \(total\)"):
        edgemeter.convert(running := Running(), "model.onnx", input_shapes=(2,), tolerance=np.inf)
    assert running.total.tolist() == [1, 1]


def as_keras_2(model, change):
    model.save("model.h5")
    with h5py.File("model.h5", "r+") as file:
        settings = json.loads(file.attrs["model_config"])
        change(settings["config"])
        file.attrs["model_config"] = json.dumps(settings)
    return "model.h5"


@pytest.mark.parametrize(
    ("shape", "layer", "old", "macs"),
    [
        ((16, 16, 8), lambda: layers.DepthwiseConv2D(3, padding="same"), {"groups": 1}, 18_432),
        ((4, 4, 2), lambda: layers.Conv2DTranspose(2, 3), {"groups": 1, "name": "up/conv"}, 576),
        ((10, 8), lambda: layers.LSTM(16), {"time_major": False}, 15_360),
    ],
)
def test_settings_that_only_keras_2_wrote(shape, layer, old, macs):
    model = keras.Sequential([keras.Input(shape), layer()])
    assert edgemeter.inspect(as_keras_2(model, lambda config: config["layers"][-1]["config"].update(old))).macs == macs


def test_keras_2_counts_the_building_of_a_nested_model_as_a_call():
    inner, x = keras.Sequential([keras.Input((8,)), layers.Dense(4)], name="inner"), keras.Input((8,), name="x")

    def respell(config):
        for layer, edge in zip(config["layers"][1:], (["x", 0, 0, {}], ["inner", 1, 0, {}]), strict=True):
            layer["inbound_nodes"] = [[edge]]

    assert edgemeter.inspect(as_keras_2(keras.Model(x, layers.Dense(2)(inner(x))), respell)).macs == 40


def test_the_reason_that_keras_gives_is_not_cut_off(cli):
    model = keras.Sequential([keras.Input((4, 4, 2)), layers.Conv2D(2, 3)])
    path = as_keras_2(model, lambda config: config["layers"][-1]["config"].update(novelty=1))
    assert "{'novelty': 1}" in cli("inspect", path).error
