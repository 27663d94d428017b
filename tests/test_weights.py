import json
import os
import shutil
import subprocess
import tarfile
from pathlib import Path

import numpy as np
import pytest
from helpers import FIXTURES, SHARED, built, need_part, needs_shared, node, onnx_file, weights
from numpy.lib.stride_tricks import sliding_window_view
from tf_models import BLOCKS, keras, mobilenet_v2, noise, plain_run, saved

import edgemeter

FLOAT, QUANTIZED = (f"out/cnn_data/mobilenet_v2_1.0_224_{each}model" for each in ("", "quantized_"))


def manifest():
    return json.loads(Path("out/manifest.json").read_text())


def convolve(x, w, stride, depthwise):
    """On CHW, with TensorFlow's SAME padding."""
    total = max((-(-x.shape[1] // stride) - 1) * stride + w.shape[2] - x.shape[1], 0)
    windows = sliding_window_view(np.pad(x, [(0, 0), *[(total // 2, total - total // 2)] * 2]), w.shape[2:], (1, 2))
    return np.einsum(
        "cyxij,ocij->cyx" if depthwise else "cyxij,ocij->oyx", windows[:, ::stride, ::stride], w, optimize=True
    )


def forward(x, layer, add, head):
    """MobileNetV2 as Compute Library's example lays it out, knowing only its files' names."""
    x = layer(x, "Conv", 2)
    for index, (channels, stride) in enumerate(BLOCKS):
        block = f"expanded_conv_{index}" if index else "expanded_conv"
        y = layer(x, f"{block}_expand", 1) if index else x
        y = layer(layer(y, f"{block}_depthwise", stride), f"{block}_project", 1)
        x = add(x, y, block) if index and BLOCKS[index - 1][0] == channels else y
    logits = head(layer(x, "Conv_1", 1)).ravel()
    return np.exp(logits) / np.exp(logits).sum()


def float_forward(image):
    def load(name):
        array = np.load(f"{FLOAT}/{name}.npy")
        assert (array.dtype.str, array.flags.c_contiguous) == ("<f4", True)
        return array

    def layer(x, stem, stride):
        depthwise = stem.endswith("depthwise")
        x = convolve(x, load(stem + "_depthwise" * depthwise + "_weights"), stride, depthwise)
        mean, variance, gamma, beta = (
            load(f"{stem}_BatchNorm_{part}")[:, None, None]
            for part in ("moving_mean", "moving_variance", "gamma", "beta")
        )
        x = (x - mean) / np.sqrt(variance + 0.001) * gamma + beta
        return x if stem.endswith("project") else np.clip(x, 0, 6)

    def head(x):
        return load("Logits_Conv2d_1c_1x1_weights")[..., 0, 0] @ x.mean((1, 2)) + load("Logits_Conv2d_1c_1x1_biases")

    return forward(image[0].transpose(2, 0, 1), layer, lambda x, y, _: x + y, head)


def quantized_forward(image):
    """In integers, with the scales of the C++ header. A tensor is its steps from zero, and their size."""
    lines = [
        line.split(" ", 2)[2] for line in Path("out/quantization.h").read_text().split("\n") if "constexpr" in line
    ]
    pairs = {
        line.split("{")[0]: (float(line.split("{")[1].split("f,")[0]), int(line.split(", ")[1][:-2])) for line in lines
    }

    def rounded(real, name):
        scale, offset = pairs[name]
        return np.clip(np.rint(real / scale) + offset, 0, 255).astype(np.int64) - offset, scale

    def layer(x, stem, stride):
        depthwise = stem.endswith("depthwise")
        start = f"{QUANTIZED}/{stem}{'_depthwise' * depthwise}"
        w, bias = np.load(f"{start}_weights.npy"), np.load(f"{start}_{'bias' if stem == 'Conv' else 'biases'}.npy")
        assert (w.dtype.str, bias.dtype.str) == ("|u1", "<i4")
        scale, offset = pairs[f"{stem}_weights"]
        real = (convolve(x[0], w.astype(np.int64) - offset, stride, depthwise) + bias[:, None, None]) * scale * x[1]
        return rounded(real if stem.endswith(("project", "1x1")) else np.clip(real, 0, 6), f"{stem}_output")

    def head(x):
        steps, scale = layer((np.rint(x[0].mean((1, 2), keepdims=True)), x[1]), "Logits_Conv2d_1c_1x1", 1)
        return steps * scale

    return forward(
        rounded(image[0].transpose(2, 0, 1), "input"),
        layer,
        lambda x, y, block: rounded(x[0] * x[1] + y[0] * y[1], f"{block}_add_output"),
        head,
    )


@pytest.mark.parametrize("form", ["pb", "tgz", "tflite", "onnx"])
def test_numpy_reproduces_mobilenet_from_the_files(cli, form):
    images = np.clip(noise(4, 32, 32, 3), -1, 1)
    np.save("images.npy", images)
    expected = plain_run(saved(mobilenet_v2), {"input": images[:1]}, "scores")[0]
    if form == "tgz":
        with tarfile.open("model.tgz", "w:gz") as archive:
            archive.add("model.pb", "./mobilenet_v2_frozen.pb")
    elif form != "pb":
        edgemeter.convert("model.pb", f"model.{form}")
    result = cli("weights", f"model.{form}", "--for", "compute-library", "-o", "out")
    np.testing.assert_allclose(float_forward(images), expected, atol=1e-5)
    assert "set the classes to 7, from 1001" in result.out
    assert "not run against Compute Library" in result.err
    assert (np.load(f"{FLOAT}/Conv_BatchNorm_moving_mean.npy").any()) == (form in ("pb", "tgz"))
    result = cli(
        "weights", f"model.{form}", "--for", "compute-library", "--to", "qasymm8", "--data", "images.npy", "-o", "out"
    )
    assert 0 < np.abs(quantized_forward(images) - expected).max() < 0.1 * expected.max()
    assert "expand_weights.npy" in result.out


def test_keras_own_mobilenet_and_its_header_compiles():
    model = keras.applications.MobileNetV2((32, 32, 3), 0.35, weights=None, classes=5)
    for index, layer in enumerate(each for each in model.layers if isinstance(each, keras.layers.BatchNormalization)):
        layer.beta.assign(noise(*layer.beta.shape, seed=index))
    edgemeter.weights(model, "out", target="compute-library")
    np.testing.assert_allclose(float_forward(noise(1, 32, 32, 3)), model(noise(1, 32, 32, 3))[0], atol=1e-5)
    edgemeter.weights(model, "out", to="qasymm8")
    need_part(None if shutil.which("g++") else "g++ is absent")
    Path("main.cpp").write_text(
        '#include "out/quantization.h"\nstatic_assert(edgemeter_weights::Conv_weights.scale > 0, "");\n'
    )
    assert subprocess.run(["g++", "-std=c++14", "-fsyntax-only", "main.cpp"]).returncode == 0


@needs_shared
def test_a_real_quantized_mobilenet_keeps_its_own_numbers():
    from ai_edge_litert.interpreter import Interpreter

    path = SHARED / "tflite/mobilenet_v2_224_uint8.tflite"
    edgemeter.weights(path, "out", target="compute-library")
    interpreter = Interpreter(str(path))
    interpreter.allocate_tensors()
    image = np.kron(np.random.default_rng(0).integers(0, 256, (1, 7, 7, 3)), np.ones((1, 32, 32, 1))).astype(np.uint8)
    interpreter.set_tensor(interpreter.get_input_details()[0]["index"], image)
    interpreter.invoke()
    expected = interpreter.get_tensor(interpreter.get_output_details()[0]["index"])[0] / 256
    found = quantized_forward((image - 128.0) / 128)
    assert found.argmax() == expected.argmax()
    assert np.abs(found - expected).max() < 0.05


def test_stored_tensors_come_with_layouts_and_scales(cli):
    def build(net):
        net.depthwise(net.conv(net.input(net.image(3, (8, 8))), 6, 3))

    edgemeter.weights(built("tflite", build, "int8"), "out")
    tensors = {each["layout"]: each for each in manifest()["tensors"]}
    assert (tensors["OHWI"]["shape"], tensors["1HWO"]["shape"], tensors["C"]["dtype"]) == (
        [6, 3, 3, 3],
        [1, 3, 3, 6],
        "int32",
    )
    assert (len(tensors["1HWO"]["scale"]), tensors["1HWO"]["axis"], tensors["OHWI"]["zero_point"]) == (6, 3, [0] * 6)
    assert np.load(f"out/{tensors['OHWI']['file']}").dtype == np.int8
    assert "cannot load signed int8" in cli("weights", "model.tflite", "--for", "compute-library", "-o", "out").error
    assert manifest()["tensors"]


def test_names_stay_inside_the_folder_and_other_files_are_safe(cli):
    names = ["../../escape", "/etc/w", "W", "w"]
    constants = {name: weights(4, 4) + index for index, name in enumerate(names)}
    edgemeter.weights(onnx_file([node("Sum", ["x", *names], ["y"])], {"x": [4, 4]}, constants=constants), "out")
    assert sorted(os.listdir("out")) == ["W.npy", "escape.npy", "etc_w.npy", "manifest.json", "w_1.npy"]
    assert all(
        np.array_equal(np.load(f"out/{each['file']}"), constants[each["name"]]) for each in manifest()["tensors"]
    )
    Path("out/notes.txt").write_text("mine")
    assert "already holds other files" in cli("weights", "model.onnx", "-o", "out").error
    assert sorted(os.listdir()) == ["model.onnx", "out"]


def test_a_stored_export_is_replaced_by_one_with_all_its_keys():
    os.mkdir("out")
    shutil.copy(FIXTURES / "weights_v1.json", "out/manifest.json")
    stored = manifest()
    edgemeter.weights(
        onnx_file([node("MatMul", ["x", "w"], ["y"])], {"x": [1, 4]}, constants={"w": weights(4, 2)}), "out"
    )
    assert os.path.exists("out/w.npy")
    assert manifest().items() >= stored.items()


@needs_shared
@pytest.mark.parametrize(
    "name", ["tflite/blazeface_full_sparse.tflite", "onnx/micro_kws_qoperator.onnx", "tf/cifar_savedmodel"]
)
def test_real_models_give_all_their_parameters(name):
    edgemeter.weights(SHARED / name, "out")
    sizes = [np.load(f"out/{each['file']}").size for each in manifest()["tensors"] if each["layout"]]
    assert sum(sizes) == pytest.approx(edgemeter.inspect(SHARED / name).parameters, rel=0.05)
