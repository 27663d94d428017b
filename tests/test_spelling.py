"""An op that one format has and another spells out costs the same from each."""

import random
from collections import Counter

import pytest
import torch
from helpers import LITERT, PHONE, built, kernels_of, loops_of, weights
from tf_models import graph_def, keras, tf, v1
from torch import nn

import edgemeter
from edgemeter.graph import blocks
from edgemeter.lowering.buffers import buffers
from edgemeter.predictor.lowering import lower_for

TOKENS = (1, 12, 16)


class Block(nn.Module):
    """The first norm's gain and offset can go into the dense layer that reads it. The others' cannot."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.LayerNorm(16), nn.Linear(16, 24), nn.SiLU(), nn.RMSNorm(24), nn.Tanh())
        self.last = nn.LayerNorm(24)
        for weight in self.parameters():  # a converter would drop the work of zeros and ones
            nn.init.uniform_(weight, 0.2, 0.8)

    def forward(self, x):
        return self.last(self.layers(x))


def work(kernels):
    """Converters differ in where they put axes of size 1."""
    return Counter((key, size) for key, size, *_ in kernels if not key.startswith(("reshape/", "run/")))


def on_litert(model):
    lowered = lower_for(edgemeter.load(model), frozenset(), "tflite")
    return work((kernel.key, loops_of(kernel)) for kernel in lowered.kernels)


def test_a_module_has_the_kernels_of_the_files_that_its_converters_write():
    module = edgemeter.TorchModel(Block().eval(), torch.randn(TOKENS))
    tflite, onnx = (edgemeter.convert(module, f"block.{ending}").output for ending in ("tflite", "onnx"))
    assert on_litert(module) == on_litert(tflite)
    fitted = work(kernels_of(module))
    assert sorted(key.partition("/")[0] for key, _ in fitted.elements()) == [
        *("dense", "layer_norm", "layer_norm", "mul", "rms_norm", "sigmoid", "tanh")
    ]
    assert work(kernels_of(tflite)) == work(kernels_of(onnx)) == fitted


def test_tensorflow_s_layer_norm_is_one_kernel_on_a_fitted_predictor():
    def build():
        x, gain = v1.placeholder(tf.float32, TOKENS), tf.constant(weights(TOKENS[-1]))
        tf.nn.batch_normalization(x, *tf.nn.moments(x, [2], keepdims=True), gain, gain, 1e-3)

    layer = keras.layers.LayerNormalization(beta_initializer="uniform", gamma_initializer="uniform")
    models = graph_def(build), keras.Sequential([keras.Input(TOKENS[1:], batch_size=1), layer])
    for form in (*models, *(edgemeter.convert(model, f"{i}.tflite").output for i, model in enumerate(models))):
        assert [key for key, _ in work(kernels_of(form))] == ["layer_norm/float32/"]


@pytest.mark.parametrize("predictor", ["pi5-ncnn-4threads", "pixel4-tflite-1large", PHONE, LITERT])
@pytest.mark.parametrize("precision", [None, "int8"])
def test_silu_costs_the_same_whole_or_spelled_out(predictor, precision):
    def latency_ms(activation):
        model = built("onnx", lambda net: activation(net, net.conv(net.input((1, 8, 32, 32)), 16)))
        return edgemeter.predict(model, predictor, precision=precision).latency_ms

    spelled = latency_ms(lambda net, x: net.op("mul", [x, net.op("sigmoid", [x])]))
    assert latency_ms(lambda net, x: net.op("silu", [x])) == pytest.approx(spelled)


def test_a_mean_over_another_axis_is_no_layer_norm():
    def build(net):
        x = net.input(TOKENS)
        mean = net.reduce(x, "mean", [1])
        variance = net.reduce(net.op("squared_difference", [x, mean]), "mean", [1])
        net.op("mul", [net.op("sub", [x, mean]), net.op("rsqrt", [net.op("add", [variance, blocks.scalar(net, 1)])])])

    assert not any("norm" in key for key, *_ in kernels_of(built("tflite", build)))


def normed_net(net, seed):
    draw = random.Random(seed)
    x = net.input((1, draw.randint(2, 9), draw.randint(2, 40)))
    for _ in range(draw.randint(1, 4)):
        y = blocks.layer_norm(net, x, spelled=draw.random() < 0.5)
        y = net.dense(y, x.dims[-1]) if draw.random() < 0.5 else net.op("tanh", [y])
        x = net.op("add", [x, y]) if draw.random() < 0.5 else y


@pytest.mark.parametrize("seed", range(20))
def test_every_spelling_of_a_layer_norm_is_found_and_none_loses_an_op(seed):
    graphs = [edgemeter.load(built(ending, lambda net: normed_net(net, seed))) for ending in ("onnx", "tflite")]
    assert work(kernels_of(graphs[0])) == work(kernels_of(graphs[1]))
    lowered = lower_for(graphs[0], frozenset(), "tflite")
    placed = [node for kernel in lowered.kernels for node in (kernel.node, *kernel.merged)] + lowered.free
    assert sorted(id(node) for node in placed if not node.source_op.startswith("(")) == sorted(map(id, graphs[0].nodes))
    assert not any("norm" in kernel.key for kernel in lowered.kernels)
    written = {*lowered.inputs, *lowered.views}
    for kernel in lowered.kernels:
        assert all(each in written or lowered.is_static(each) for each in kernel.inputs)
        written.update(kernel.outputs)
    assert all(each.first <= each.last for each in buffers(lowered))
