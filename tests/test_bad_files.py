import base64
import json
import lzma
import os
import pickle
import random
from pathlib import Path

import pytest
from helpers import LITERT, built, node, onnx_file, refusal_allowed, weights

import edgemeter
from edgemeter.formats.reading import read_bytes, read_model
from edgemeter.formats.writing import new_builder, write_model
from edgemeter.graph import blocks
from edgemeter.records.files import write_atomic


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "empty"),
        (b"hello", "not a model in a known format"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b"\n<!DOCTYPE html><html>", "web page"),
        (lzma.compress(b"x"), "compressed"),
        (pickle.dumps({}), "pickle"),
        (b"\x1c\0\0\0TFL3", "cut short or damaged"),
    ],
)
@pytest.mark.parametrize(
    "command", [("inspect",), ("measure",), ("predict", "--predictor", LITERT)], ids=lambda c: c[0]
)
def test_files_that_are_not_models(cli, command, data, cause):
    Path("model.tflite").write_bytes(data)
    result = cli(*command, "model.tflite")
    assert result.status == 1
    assert result.error.startswith("error: model.tflite: ")
    assert cause in result.error


def test_paths_that_are_not_files(cli):
    assert "no such file" in cli("inspect", "absent.onnx").error
    assert "folder" in cli("inspect", ".").error
    if hasattr(os, "mkfifo"):
        os.mkfifo("pipe")
        assert "not a regular file" in cli("inspect", "pipe").error


@pytest.mark.parametrize("model_format", ["tflite", "onnx"])
def test_every_truncation_is_noticed(examples, model_format):
    data = examples[model_format].read_bytes()
    for length in (*range(1, 64), *range(64, len(data) - 64, len(data) // 50)):
        with pytest.raises(edgemeter.EdgemeterError):
            read_bytes("cut", data[:length])


@pytest.mark.parametrize("model_format", ["tflite", "onnx"])
@pytest.mark.parametrize("precision", ["float32", "int8"])
def test_mutated_models_give_a_result_or_an_error(predictors, model_format, precision):
    def build(net):
        x = net.pad_edges(net.conv(net.input(net.image(4, (6, 6))), 4), 1)
        x = blocks.squeeze_excite(net, net.pool(net.depthwise(x, same=False), "max_pool", 2, 2), 1)
        x = net.transpose(net.concat([x, net.resize(x, (3, 3), "linear")], 1), (0, 2, 1, 3))
        net.op("softmax", [net.dense(net.reshape(x, (-1, 3)), 2)])

    original, draw, answered = Path(built(model_format, build, precision)).read_bytes(), random.Random(0), 0
    for _ in range(400):
        data = bytearray(original)
        for _ in range(draw.randint(1, 3)):
            data[draw.randrange(len(data))] = draw.choice((0, 1, 255, draw.randrange(256)))
        with refusal_allowed():
            Path("mutant").write_bytes(data)
            graph = read_model("mutant")
            json.dumps(edgemeter.inspect(graph).to_dict())
            found = predictors[model_format].predict(graph)
            assert 0 < found.latency_ms < float("inf")
            answered += 1
    assert 0 < answered < 400


def changed(**fields):
    return json.dumps(json.loads(LITERT.read_text()) | fields).encode()


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: b"", "empty"),
        (lambda: LITERT.read_bytes()[:5000], "cut short"),
        (lambda: b"\x1c\0\0\0TFL3", "not an edgemeter predictor"),
        (lambda: pickle.dumps({}), "not an edgemeter predictor"),
        (lambda: b"[" * 100_000, "not an edgemeter predictor"),
        (lambda: changed(format="edgemeter.measurement"), "not an edgemeter predictor"),
        (lambda: changed(version=3), "Upgrade edgemeter"),
        (lambda: changed(tree_features=["moon_phase"]), "moon_phase"),
        (lambda: changed(kinds={}), "damaged"),
        (lambda: changed(spread=-1), "damaged"),
        (lambda: changed(rules=["block:x"]), "damaged"),
        (lambda: changed(tree_nodes=base64.b64encode(b"\xff" * 50).decode()), "damaged"),
    ],
)
def test_files_that_are_not_predictors(cli, examples, make, cause):
    Path("p.predictor").write_bytes(make())
    result = cli("predict", examples["tflite"], "--predictor", "p.predictor")
    assert result.status == 1
    assert result.error.startswith("error: p.predictor: ")
    assert cause in result.error


def test_a_predictor_that_an_editor_saved_again(examples, predictors):
    text = json.dumps(json.loads(LITERT.read_text()), indent=2).replace("\n", "\r\n")
    Path("p.predictor").write_bytes(text.encode("utf-16"))
    expected = predictors["tflite"].predict(examples["tflite"]).latency_ms
    assert edgemeter.predict(examples["tflite"], "p.predictor").latency_ms == expected


def test_a_failed_write_keeps_the_old_file(monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    Path("out").write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(edgemeter.EdgemeterError, match="No space left"):
        write_atomic("out", b"new")
    assert [(path.name, path.read_bytes()) for path in Path().iterdir()] == [("out", b"old")]


@pytest.mark.parametrize("key", ["strides", "weight_shape"])
@pytest.mark.parametrize("size", [1.0, 1.5, "1"])
def test_ir_sizes_are_whole_numbers(key, size):
    net = edgemeter.Network()
    name = net.conv(net.input(8, 8), 8).name
    net.ir[name]["attr"]["attr"][key][:2] = size, size
    if size == 1:
        assert edgemeter.inspect(net.ir).macs == 8 * 8 * 3 * 8
    else:
        with pytest.raises(edgemeter.EdgemeterError, match="whole numbers"):
            edgemeter.load(net.ir)


def test_a_text_graph_with_old_line_ends_or_colours(cli):
    text = '# a comment\rnode { name: "x" op: "Placeholder" attr { key: "dtype" value { type: DT_FLOAT } } }\r'
    Path("g.pbtxt").write_text(text, newline="")
    assert "Placeholder" in cli("graph", "list", "g.pbtxt").out
    Path("g.pbtxt").write_text(f"\x1b[32m{text}")
    assert "colour codes" in cli("graph", "list", "g.pbtxt").error


@pytest.mark.parametrize("model_format", ["tflite", "pte", "onnx"])
@pytest.mark.parametrize("length", [1, 2])
def test_ops_in_a_circle_are_damage(cli, model_format, length):
    net = new_builder(model_format)
    x = y = net.input(net.image(4, (4, 4)))
    net.conv(x, 4)
    for _ in range(length):
        y = net.reshape(y, x.dims)
    net.nodes[-1].outputs = (x,)
    net.conv(x, 4)
    Path("circle").write_bytes(write_model(net))
    assert "damaged" in cli("inspect", "circle").error


@pytest.mark.parametrize("name", ["input", "weights", "hidden", "layer", "batch"])
def test_an_onnx_name_that_is_not_utf8_is_damage_or_is_read(cli, name):
    nodes = [node("MatMul", ["input_", "weights_"], ["hidden_"], name="layer_"), node("Relu", ["hidden_"], ["y"])]
    path = Path(onnx_file(nodes, {"input_": ["batch_", 8]}, constants={"weights_": weights(8, 8)}))
    path.write_bytes(path.read_bytes().replace(name.encode() + b"_", name.encode() + b"\xff"))
    result = cli("predict", path, "--predictor", LITERT, "--json")
    assert result.status == 0 or "damaged" in result.error
