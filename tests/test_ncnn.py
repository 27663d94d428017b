"""ncnn's `.param` files, judged by the real runtime."""

import codecs
import random
from pathlib import Path

import ncnn
import numpy as np
import pytest
from helpers import PHONE, built, conv, kernels_of, random_net

import edgemeter
from edgemeter.formats.ncnn.param import parse_param
from edgemeter.formats.writing import new_builder, write_model
from edgemeter.graph.counts import multiply_adds

HEAD = "Input in 0 1 x 0={w} 1={h} 2={c}"


def param(*layers, w=13, h=10, c=8):
    lines = [HEAD.format(w=w, h=h, c=c), *layers]
    blobs = sum(int(line.split()[3]) for line in lines)
    Path("model.param").write_text("\n".join(("7767517", f"{len(lines)} {blobs}", *lines)) + "\n")
    return "model.param"


def shape_by_ncnn(path, shape):
    net = ncnn.Net()
    net.opt.num_threads = 1
    assert net.load_param(path) == 0 and net.load_model(ncnn.DataReaderFromEmpty()) == 0
    extractor, values = net.create_extractor(), np.zeros(shape, np.float32)
    extractor.input("x", mat := ncnn.Mat(values).clone())
    status, result = extractor.extract("y")
    assert status == 0 and not mat.empty()
    return 1, *result.numpy().shape


def drawn_layer(draw):
    k, stride, dilation = draw.randint(1, 3), draw.randint(1, 3), draw.randint(1, 2)
    window, pad = f"1={k} 2={dilation} 3={stride}", draw.choice((0, 1, 2, -233))
    return draw.choice(
        (
            f"Convolution l 1 1 x y 0=4 {window} 4={pad} 6={32 * k * k}",
            f"ConvolutionDepthWise l 1 1 x y 0=8 {window} 4={pad} 6={8 * k * k} 7=8",
            f"Deconvolution l 1 1 x y 0=4 {window} 4={draw.randint(0, 1)} 6={32 * k * k}",
            f"Pooling l 1 1 x y 0=0 1={k + 1} 2={stride} 3={draw.randint(0, 1)} 5={draw.randint(0, 3)}",
            "Pooling l 1 1 x y 0=1 4=1",
            f"Permute l 1 1 x y 0={draw.randint(0, 5)}",
            f"Reshape l 1 1 x y 0=-1 1={draw.choice((2, 5, 8))}",
            f"Interp l 1 1 x y 0=1 1={k}.000000e+00 2={stride}.000000e+00",
            f"Padding l 1 1 x y 0={k} 1=1 2={stride} 3=0",
            f"Crop l 1 1 x y -23309=1,1 -23310=1,{k + 3} -23311=1,{draw.randint(0, 2)}",
            f"Reduction l 1 1 x y 0=3 1=0 -23303=1,{draw.randint(0, 2)} 4={draw.randint(0, 1)} 5=1",
            "PixelShuffle l 1 1 x y 0=2",
        )
    )


def test_shapes_are_those_that_ncnn_computes():
    for seed in range(150):
        path = param(layer := drawn_layer(random.Random(seed)))
        assert edgemeter.load(path).outputs[0].shape == shape_by_ncnn(path, (8, 10, 13)), layer


def test_counts():
    found = edgemeter.inspect(param("Convolution l 1 1 x y 0=4 1=3 4=1 5=1 6=288 9=1"))
    assert (found.format, found.macs, found.parameters) == ("ncnn", 288 * 130, 292)


@pytest.mark.parametrize("seed", range(4))
def test_a_network_costs_what_its_onnx_does(seed):
    ours, theirs = (random_net(seed, each) for each in ("ncnn", "onnx"))
    assert multiply_adds(ours) == multiply_adds(theirs)
    assert edgemeter.predict(ours, PHONE).latency_ms == pytest.approx(edgemeter.predict(theirs, PHONE).latency_ms, 0.03)


def test_layers_are_merged_as_the_converter_and_the_quantizer_would():
    net = new_builder("ncnn", "dynamic")
    x = net.activation(net.depthwise(net.conv(net.input(net.image(8, (6, 5))), 16)), "silu")
    x = net.reshape(net.transpose(net.reshape(x, (1, 2, 8, 6, 5)), (0, 2, 1, 3, 4)), x.dims)
    net.reshape(net.transpose(net.reshape(x, (1, 2, 8, 6, 5)), (0, 1, 2, 4, 3)), x.dims)
    layers = parse_param(write_model(net).decode())[1:]
    assert [(each.type, each.params.get(8)) for each in layers] == [
        ("Convolution", 102),
        ("ConvolutionDepthWise", 1),
        *((kind, None) for kind in ("Swish", "ShuffleChannel", "Reshape", "Permute", "Reshape")),
    ]
    assert layers[3].whole(0) == 2


def test_a_blob_with_two_readers_is_split():
    net = new_builder("ncnn")
    x = net.input(net.image(8, (8, 8)))
    net.op("add", [x, net.conv(x, 8)])
    assert [each.type for each in parse_param(write_model(net).decode())] == [
        "Input",
        "Split",
        "Convolution",
        "BinaryOp",
    ]


@pytest.mark.parametrize("mark", [b"", codecs.BOM_UTF8])
def test_a_file_that_was_saved_on_windows(mark):
    clean = conv("ncnn", path="clean.param")
    Path("saved.param").write_bytes(mark + Path(clean).read_bytes().replace(b"\n", b"\r\n"))
    assert kernels_of("saved.param") == kernels_of(clean)


@pytest.mark.parametrize(
    ("layer", "cause"),
    [
        ("ReLU l 1 1 z y", "reads z, which no layer before it writes"),
        ("ReLU l 1 1 x y 0", "has the parameter '0'"),
        ("Convolution l 1 1 x y 0=four 1=1 6=32", "Convolution"),
    ],
)
def test_damage_is_named(cli, layer, cause):
    assert cause in cli("inspect", param(layer)).error


def test_a_cut_file_is_refused(cli):
    text = Path(param("ReLU l 1 1 x y")).read_text()
    Path("model.param").write_text(text[: text.index("ReLU")])
    assert "it states 2 layers, and has 1" in cli("inspect", "model.param").error


def test_an_unknown_layer_is_unsupported():
    path = param("ReLU r 1 1 x z", "MyLayer l 1 1 z y")
    assert edgemeter.predict(path, PHONE).unsupported == ("MyLayer",)


def test_a_shape_that_only_a_run_can_tell():
    graph = edgemeter.load(param("Tile t 1 1 x z 0=0 1=3", "ReLU l 1 1 z y"))
    assert graph.outputs[0].shape == (1, 24, 10, 13)


def test_measuring_with_and_without_weights(cli):
    path = built("ncnn", lambda net: net.conv(net.input(net.image(8, (16, 16))), 8), path="m.param")
    found = edgemeter.measure(path, duration=0.02)
    assert found.setup.runtime == "ncnn" and found.latency_ms > 0 and any("zeros" in each for each in found.warnings)
    Path("m.bin").write_bytes(bytes(8))
    assert "does not fit the .param file" in cli("measure", path, "--duration", "0.02").error
    Path("m.bin").write_bytes(bytes(4) + np.full(72, 0.1, np.float32).tobytes())
    assert not any("zeros" in each for each in edgemeter.measure(path, duration=0.02).warnings)


def test_a_build():
    predictor = edgemeter.build("ncnn.predictor", runtime="ncnn", budget="10s")
    found = predictor.predict(conv("ncnn"))
    assert predictor.setup.runtime == "ncnn" and found.latency_ms > 0 and not found.unsupported


@pytest.mark.parametrize("side", [224, 640])
def test_an_input_large_enough_to_be_unmapped_is_measured(side):
    path = param("Convolution l 1 1 x y 0=8 1=3 3=2 4=1 6=216", w=side, h=side, c=3)
    assert edgemeter.measure(path, duration="100ms").latency_ms > 0
