"""A few models on every shipped predictor. `python tests/pinned.py` stores today's answers, after a meant change."""

import json

from helpers import FIXTURES

import edgemeter
from edgemeter.formats.language.forward import Batch
from edgemeter.formats.language.forward import graph_of as graph_of_decoder
from edgemeter.formats.language.sizes import Sizes
from edgemeter.formats.reading import read_bytes
from edgemeter.formats.writing import new_builder, write_model
from edgemeter.graph import blocks
from edgemeter.graph.attrs import Reduce
from edgemeter.graph.model import Quantization
from edgemeter.predictor.catalogue import SHIPPED

ANSWERS = FIXTURES / "shipped_answers.json"


def residual(net, side=224, batch=1):
    x = net.conv(net.input(net.image(3, (side, side), batch)), 64, 7, 2)
    x = net.pool(net.activation(x, "relu"), "max_pool", 3, 2, same=True)
    for width in (64, 128, 256, 512):
        x = net.activation(net.conv(x, width, 3, 1 if width == 64 else 2), "relu")
        x = net.activation(net.op("add", [x, net.conv(x, width, 3)]), "relu")
    x = net.pool(x, "average_pool", net.sizes(x), 1)
    net.dense(net.reshape(x, (batch, -1)), 1000)


def mobile(net, side=224, batch=1):
    x = net.activation(net.conv(net.input(net.image(3, (side, side), batch)), 16, 3, 2), "hard_swish")
    for width, kernel in ((24, 3), (40, 5), (80, 3)):
        x = net.activation(net.conv(x, 4 * width), "relu6")
        x = net.conv(blocks.squeeze_excite(net, net.depthwise(x, kernel, 2), 4), width)
    net.op("softmax", [net.dense(net.reshape(net.global_pool(x), (batch, -1)), 100)])


def detector(net, side=640, batch=1):
    x, maps = net.input(net.image(3, (side, side), batch)), []
    for width in (16, 32, 64, 128):
        x = net.activation(net.conv(x, width, 3, 2), "silu")
        x = net.activation(net.conv(x, width, 3), "silu")
        maps.append(x)
    doubled = net.resize(x, net.sizes(maps[-2]), "nearest")
    net.op("sigmoid", [net.conv(net.concat([doubled, maps[-2]], net.channel_axis), 84)])


def transformer(net, side=196, batch=1):
    x = net.input((batch, side, 192))
    x = net.op("add", [x, blocks.attention(net, blocks.layer_norm(net, x), 3)])
    net.op("add", [x, net.dense(net.op("gelu", [net.dense(blocks.layer_norm(net, x), 768)]), 192)])


def video(net, side=112, batch=1):
    x = net.conv(net.input(net.image(3, (16, side, side), batch)), 32, 3)
    net.conv(net.activation(x, "relu"), 32, 3)


def irregular(net, side=64, batch=1):
    """Odd widths, and the copies that the others lack."""
    x = net.conv(net.input(net.image(3, (side, side), batch)), 30, 3)
    left, right = net.split(net.pool(net.depthwise(x), "max_pool", 3, 2), 2, net.channel_axis)
    x = net.concat([left, net.conv(net.op("add", [left, right]), 17, 5)], net.channel_axis)
    net.transpose(net.reshape(x, (batch, 2, 16, 31, -1)), (0, 4, 2, 1, 3))


def uneven(net, side=48, batch=1):
    """Widths that fill half a vector or part of one, and layers that a runtime may merge."""
    x = net.depthwise(net.conv(net.input(net.image(3, (side, side), batch)), 20, 3))
    x = net.op("sigmoid", [net.conv(net.op("add", [x, net.conv(x, 20)]), 27, 3)])
    x = net.pool(net.conv(net.depthwise(x), 36), "max_pool", 3, 2)
    x = net.op("add", [net.conv(x, 32, 3), net.conv(x, 32)])
    net.conv(x, 16, 3, op="conv_transpose")


def heads(net, side=2560, batch=1):
    """Weights that outgrow the caches, and many small layers after them."""
    x = net.dense(net.dense(net.input((batch, side)), side), side)
    for _ in range(200):
        x = net.op("softmax", [x])
    net.op("mean", [net.input((64, 4096))], (4096,), attrs=Reduce((0,)))


def rescaling():
    net = new_builder("tflite", "uint8")
    parts = [net.input((1, 32, 32, 16)) for _ in range(2)]
    parts[0].quantization = Quantization(0.03, 120)
    net.concat(parts, 3)
    return read_bytes("rescaling", write_model(net))


NETWORKS = residual, mobile, detector, transformer, video, irregular, uneven, heads
ONE_BILLION = Sizes("llama", 16, 2048, 8192, 32, 8, 64, 128256, tied=True)
MIXTURE = Sizes("qwen3moe", 4, 2048, 768, 32, 4, 128, 32000, experts=16, active_experts=2)


def graph_of(network, model_format="onnx", **sizes):
    net = new_builder(model_format, "float32")
    network(net, **sizes)
    return read_bytes(network.__name__, write_model(net))


def shipped():
    return [edgemeter.Predictor.load(path) for path in sorted(SHIPPED.glob("*.predictor"))]


def is_for_language(predictor):
    return "language model" in predictor.scope


def cases(for_language):
    """By name: a model, and the options that it is predicted with."""
    if for_language:
        decoders = {"dense": ONE_BILLION, "mixture": MIXTURE}
        return {
            name: (graph_of_decoder(name, sizes.decoder("Q4_K_M"), Batch(1)), {}) for name, sizes in decoders.items()
        }
    found = {network.__name__: (graph_of(network), {}) for network in NETWORKS}
    return found | {"mobile int8": (graph_of(mobile), {"precision": "int8"}), "rescaling": (rescaling(), {})}


def answers():
    """By predictor and model: the latency, and the ends of its interval."""
    by_kind, found = {kind: cases(kind) for kind in (False, True)}, {}
    for predictor in shipped():
        own = found[predictor.name] = {}
        for name, (model, options) in by_kind[is_for_language(predictor)].items():
            result = predictor.predict(model, **options)
            own[name] = [float(f"{ms:.5g}") for ms in (result.latency_ms, result.low_ms, result.high_ms)]
    return found


if __name__ == "__main__":
    lines = (f"{json.dumps(name)}:{json.dumps(own, separators=(',', ':'))}" for name, own in answers().items())
    ANSWERS.write_text("{\n" + ",\n".join(lines) + "\n}\n")
