import json
import os
import zipfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from ai_edge_litert.interpreter import Interpreter
from helpers import SHARED, needs_shared, node, onnx_file, weights
from PIL import Image
from tf_models import checkpointed, keras, mobilenet_v2, noise, plain_run, saved, tf, v1

import edgemeter
from edgemeter import EdgemeterError
from edgemeter.prepare.checking import Reference, compare
from edgemeter.prepare.samples import Feeding, Slot, gather


def run_file(path, x):
    """In the runtime itself, with integer ends scaled."""
    if str(path).endswith(".onnx"):
        session = onnxruntime.InferenceSession(path)
        return session.run(None, {session.get_inputs()[0].name: x})[0]
    interpreter = Interpreter(str(path))
    interpreter.allocate_tensors()
    (given,), (result,) = interpreter.get_input_details(), interpreter.get_output_details()
    scale, zero = given["quantization"]
    interpreter.set_tensor(
        given["index"], np.clip(np.rint(x / scale) + zero, -128, 127).astype(np.int8) if scale else x
    )
    interpreter.invoke()
    scale, zero = result["quantization"]
    return (interpreter.get_tensor(result["index"]).astype(np.float32) - zero) * (scale or 1)


def pictures(folder="images", count=6):
    os.makedirs(folder, exist_ok=True)
    for index in range(count):
        Image.fromarray(np.random.default_rng(index).integers(0, 256, (32, 32, 3), np.uint8)).save(
            f"{folder}/{index}.PNG"
        )
    return np.asarray(Image.open(f"{folder}/0.PNG"), np.float32)[None] / 127.5 - 1


@pytest.mark.parametrize("ending", ["tflite", "onnx"])
def test_a_frozen_mobilenet_is_converted_quantized_and_measured(cli, ending):
    x = pictures()
    expected = plain_run(saved(mobilenet_v2), {"input": x}, "scores")
    (converted,) = cli("convert", "model.pb", "-o", f"float.{ending}", "--json").records
    assert [port["name"] for port in converted["inputs"] + converted["outputs"]] == ["input", "scores"]
    np.testing.assert_allclose(run_file(f"float.{ending}", x), expected, atol=1e-5)
    (found,) = cli(
        "quantize",
        f"float.{ending}",
        "--to",
        "int8",
        "--data",
        "images",
        "-o",
        f"int8.{ending}",
        "--duration",
        "0.05",
        "--json",
    ).records
    error = np.abs(run_file(f"int8.{ending}", x) - expected).max()
    assert 0 < error <= found["check"]["max_difference"] + 1e-4 < 0.1
    assert (found["check"]["samples"], found["bytes_after"]) == (6, os.path.getsize(f"int8.{ending}"))
    assert found["bytes_after"] < 0.5 * found["bytes_before"]
    assert min(found["latency_before_ms"], found["latency_after_ms"]) > 0
    assert not any("random data" in warning for warning in found["warnings"])
    runtime = {"tflite": "litert", "onnx": "onnxruntime"}[ending]
    measured = cli(
        "measure", "model.pb", f"int8.{ending}", "--runtime", runtime, "--duration", "0.05", "--json"
    ).records
    assert [each["model"] for each in measured] == ["model.pb", f"int8.{ending}"]
    assert any("converted from TensorFlow" in warning for warning in measured[0]["warnings"])


@pytest.mark.parametrize("ending", ["tflite", "onnx"])
def test_a_checkpoint_with_a_table_converts(ending):
    def build():
        table = v1.lookup.StaticHashTable(
            tf.lookup.KeyValueTensorInitializer(["a", "b"], tf.constant([1, 2], tf.int64)), 0
        )
        tf.gather(
            v1.get_variable("rows", (3, 4)), table.lookup(v1.placeholder(tf.string, [None], name="words")), name="y"
        )

    found = edgemeter.convert(checkpointed(build), f"model.{ending}")
    assert (found.check.max_difference, found.check.samples) == (0, 3)


def test_what_cannot_be_converted_says_why(cli, examples):
    saved(lambda: tf.strings.to_hash_bucket_fast(v1.placeholder(tf.string, [1]), 10))
    for ending in ("tflite", "onnx"):
        assert "StringToHashBucketFast" in cli("convert", "model.pb", "-o", f"model.{ending}").error
    assert "no converter from TFLite to .onnx" in cli("convert", examples["tflite"], "-o", "model.onnx").error
    assert cli("convert", "model.pb", "-o", "model.bin").status == 2
    saved(lambda: tf.nn.relu(v1.placeholder(tf.float32, [1, None, None, 3], name="image")))
    assert "--input-shape image=1,N,N,3" in cli("convert", "model.pb", "-o", "model.tflite").error
    assert os.listdir() == ["model.pb"]
    edgemeter.convert("model.pb", "free.onnx")
    assert run_file("free.onnx", noise(1, 5, 9, 3)).shape == (1, 5, 9, 3)


def test_anything_becomes_ir(examples):
    for model in (examples["onnx"], saved(mobilenet_v2)):
        assert "no weights" in edgemeter.convert(model, "model.json").check.obstacle
        assert edgemeter.inspect("model.json").macs == edgemeter.inspect(model).macs


def test_a_keras_model_is_converted_with_its_own_names():
    x = keras.Input((8, 8, 3), name="photo")
    model = keras.Model(x, keras.layers.BatchNormalization(name="maps")(keras.layers.Conv2D(4, 3)(x)))
    found = edgemeter.convert(model, "model.tflite")
    assert [port.name for port in (*found.inputs, *found.outputs)] == ["photo", "maps"]
    np.testing.assert_allclose(run_file("model.tflite", noise(1, 8, 8, 3)), model(noise(1, 8, 8, 3)), atol=1e-5)


def torch_file(path="model.pt2"):
    module = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3), torch.nn.BatchNorm2d(8), torch.nn.GELU()).eval()
    torch.export.save(torch.export.export(module, (torch.zeros(1, 3, 8, 8),)), path)
    return module


def test_pytorch_becomes_one_onnx_file_with_only_its_own_inputs():
    module, x = torch_file(), noise(1, 3, 8, 8)
    for model, shapes in (("model.pt2", None), (module, {"": x.shape})):
        found = edgemeter.convert(model, "model.onnx", input_shapes=shapes)
        assert (sorted(os.listdir()), [port.name for port in found.inputs]) == (["model.onnx", "model.pt2"], ["input"])
        np.testing.assert_allclose(run_file("model.onnx", x), module(torch.from_numpy(x)).detach(), atol=1e-5)
    assert "converted from PyTorch to ONNX" in edgemeter.measure("model.pt2", duration=0.05).warnings[0]


@pytest.mark.parametrize(
    ("member", "old", "new", "refused"),
    [
        ("model.json", b"torch.ops.aten.gelu.default", b"torch.os.system", True),
        ("model.json", b'"name": "gelu"', b"\"name\": \"open('ran', 'w')\"", True),
        ("model.json", b'{"as_int": 8}', b'{"as_expr": {"expr_str": "open(\'ran\', \'w\')", "hint": null}}', True),
        ("weights_config.json", b'"use_pickle": false', b'"use_pickle": true', True),
        ("model.json", b'"guards_code": []', b"\"guards_code\": [\"open('ran', 'w')\"]", False),
        ("model.pt", None, b"cbuiltins\nopen\n(Vran\nVw\ntR.", False),
    ],
)
def test_nothing_in_a_pt2_file_is_executed(cli, member, old, new, refused):
    torch_file("clean.pt2")
    with zipfile.ZipFile("clean.pt2") as clean, zipfile.ZipFile("model.pt2", "w") as changed:
        for name in clean.namelist():
            data = clean.read(name)
            assert not name.endswith(member) or old is None or old in data
            changed.writestr(name, (data.replace(old, new) if old else new) if name.endswith(member) else data)
    assert cli("convert", "model.pt2", "-o", "model.onnx").status == refused
    assert not Path("ran").exists()


@pytest.mark.parametrize("ending", ["tflite", "onnx"])
@pytest.mark.parametrize(("kind", "share"), [("fp16", 0.6), ("dynamic", 0.45), ("int8", 0.45)])
def test_each_kind_shrinks_and_skip_spares(ending, kind, share):
    def build():
        x = tf.nn.relu(tf.matmul(v1.placeholder(tf.float32, (1, 96), name="x"), weights(96, 100)), "hidden")
        tf.matmul(x, tf.constant(weights(100, 90)), name="head")

    found = edgemeter.quantize(saved(build), f"all.{ending}", to=kind, duration=0.02)
    assert 0 < found.check.scaled_difference < 0.08
    assert found.bytes_after < share * found.bytes_before
    assert any("random data" in warning for warning in found.warnings) == (kind == "int8")
    part = edgemeter.quantize("model.pb", f"part.{ending}", to=kind, skip=["head"], duration=0.02)
    assert found.bytes_after + 15_000 < part.bytes_after < found.bytes_before - 15_000


def test_quantize_refuses_and_writes_nothing(cli, examples):
    def refusal(model, *more):
        return cli("quantize", model, "--to", "int8", "-o", "new.tflite", "--duration", "0.02", *more).error

    assert "past the tolerance of 0" in refusal(examples["tflite"], "--tolerance", "0")
    assert "matches no op" in refusal(examples["tflite"], "--skip", "nothing")
    assert "End the output in .onnx" in refusal(examples["onnx"])
    assert "holds no samples" in refusal(examples["tflite"], "--data", ".")
    assert os.listdir() == []
    edgemeter.quantize(examples["tflite"], "once.tflite", to="dynamic", duration=0.02)
    assert "quantized already" in refusal("once.tflite")


def test_external_data_is_carried_along():
    os.mkdir("far")
    nodes, constants = [node("MatMul", ["x", "w"], ["y"])], {"w": weights(64, 64)}
    outputs = [onnx.helper.make_tensor_value_info("y", 1, [1, 64])]
    onnx_file(
        nodes, {"x": [1, 64]}, outputs, constants, "far/model.onnx", save_as_external_data=True, location="data.onnx"
    )
    with pytest.raises(EdgemeterError, match="overwrite an input"):
        edgemeter.quantize("far/model.onnx", "far/data.onnx", to="fp16", duration=0.02)
    edgemeter.quantize("far/model.onnx", "half.onnx", to="fp16", duration=0.02)
    os.remove("far/data.onnx")
    np.testing.assert_allclose(run_file("half.onnx", noise(1, 64)), noise(1, 64) @ weights(64, 64), atol=0.01)
    with pytest.raises(EdgemeterError, match=r"data\.onnx"):
        edgemeter.quantize("far/model.onnx", "other.onnx", to="fp16")


@needs_shared
def test_a_real_model_reports_size_error_and_latency(cli):
    result = cli(
        "quantize", SHARED / "tflite/yunet_f32.tflite", "--to", "dynamic", "-o", "d.tflite", "--duration", "0.05"
    )
    assert all(word in result.out for word in ("351.3 KB ->", "of its largest value", "times as long"))


def samples(data, *slots, **more):
    made = [Slot(name, dims, dtype, lambda _, shape: np.full(shape, 7)) for name, dims, dtype in slots]
    return gather("model", made, Feeding(data, **more), [])


def test_data_in_each_form():
    os.makedirs("data/b")
    np.save("data/one.npy", np.ones((1, 4)))
    np.save("data/bare.npy", np.ones(4))
    np.save("data/stack.npy", np.ones((3, 4)))
    np.savez("data/named.npz", a=np.ones((2, 1, 4)))
    found = samples("data", ("a", (1, 4), "float32"))
    assert [(each.shape, each.dtype) for (each,) in found] == [((1, 4), np.float32)] * 7
    np.save("data/b/0.npy", np.arange(2))
    assert [[each.tolist() for each in row] for row in samples("data", ("a", (1,), "int32"), ("b", (), "int32"))] == [
        [[7], 0],
        [[7], 1],
    ]
    with pytest.raises(EdgemeterError, match=r"its shape \[2\] is not input a's \[1, 4\]"):
        samples("data", ("a", (1, 4), "float32"))
    Path("words.txt").write_bytes("\ufeffone\r\n\r\ntwo\r\n".encode("utf-16-le"))
    assert [each.tolist() for (each,) in samples("words.txt", ("w", (None,), "string"))] == [[b"one"], [b"two"]]
    Image.new("RGB", (5, 5), (255, 0, 51)).save("red.png")
    for pixels, expected in ((None, [1, -1, -0.6]), ("0,1", [1, 0, 0.2]), ("imagenet", [2.249, -2.036, -0.916])):
        ((image,),) = samples("red.png", ("x", (1, 3, 8, 6), "float32"), pixels=pixels)
        assert image.shape == (1, 3, 8, 6)
        np.testing.assert_allclose(image[0, :, 0, 0], expected, atol=1e-3)


@pytest.mark.parametrize(
    ("old", "new", "scaled"),
    [
        ([0.5, 0.1], [0.5, 0.3], 0.4),
        ([5e-4, 1e-4], [0.0, 0.0], 1),
        ([50.0, 1.0], [50.0, 6.0], 0.1),
        ([1, 2, 3, 4], [1, 2, 3, 400], 0.25),
        ([np.nan, np.inf], [np.nan, np.inf], 0),
        ([1.0], [np.nan], np.inf),
        ([1.0], [1.0, 1.0], np.inf),
    ],
)
def test_how_a_difference_is_scaled(old, new, scaled):
    reference = Reference("model", ["y"], [[]], [[np.array(old)]])
    assert compare(reference, lambda _: [np.array(new)], "", np.inf, []).scaled_difference == pytest.approx(scaled)


def test_tvm_is_tuned_checked_and_its_records_are_reused(cli):
    outputs = [onnx.helper.make_tensor_value_info("y", 1, [16, 64])]
    model = onnx_file([node("MatMul", ["x", "w"], ["y"])], {"x": [16, 64]}, outputs, {"w": weights(64, 64)})
    assert cli("measure", model, "--tune-trials", "2").status == 2
    found = edgemeter.measure(model, runtime="tvm", tune_trials=2, duration=0.05)
    built = found.compilation
    assert (found.setup.delegate, built.new_trials, built.tuned_kernels) == ("metaschedule", 2, 1)
    assert built.max_difference < 1e-5 < built.untuned_ms
    (again,) = cli(
        "measure", model, "--runtime", "tvm", "--tune-trials", "2", "--duration", "0.05", "-o", "m.json", "--json"
    ).records
    assert (again["compilation"]["trials"], again["compilation"]["new_trials"]) == (2, 0)
    assert json.loads(Path("m.json").read_text())["compilation"]["records"] == built.records
