"""Probes of the ops that carry weights, and of pooling: where most of a model's time goes."""

from edgemeter.graph.blocks import recurrent
from edgemeter.graph.builder import GraphBuilder
from edgemeter.graph.model import Tensor
from edgemeter.training.probes.sampling import EVERY, FLOAT, STATIC, ProbeGenerator, Sampler

_ACTIVATIONS = (None, None, None, "relu", "relu", "relu6")
_CURVES = ("sigmoid", "hard_swish", "silu", "leaky_relu")


def _weights_as_inputs(net: GraphBuilder, draw: Sampler) -> None:
    """Old exporters list weights among the inputs, which keeps ONNX Runtime from rearranging them."""
    if not net.channels_last and net.precision == "float32" and draw.chance(0.2):
        for node in net.nodes:
            for tensor in node.inputs[1:]:
                tensor.overridable = tensor.constant and node.op in ("conv", "depthwise_conv")


def _finish(net: GraphBuilder, draw: Sampler, x: Tensor) -> None:
    curved = not net.channels_last and not net.quantized and draw.chance(0.15)
    net.activation(x, draw.choice(_CURVES if curved else _ACTIVATIONS))
    _weights_as_inputs(net, draw)


def pointwise(net: GraphBuilder, draw: Sampler) -> None:
    x = draw.image(net, draw.channels(4, 2048, odd=0.1), draw.plane(1, 200))
    y = net.conv(x, draw.channels(2, 2048), 1, 2 if draw.chance(0.08) else 1)
    if draw.chance(0.3):
        y = net.conv(net.activation(y, "relu"), net.channels(x))
        y = net.op("add", [y, net.conv(x, net.channels(x))]) if y.shape == x.shape and draw.chance(0.5) else y
    _finish(net, draw, y)


def window(net: GraphBuilder, draw: Sampler) -> None:
    x = draw.image(net, draw.channels(6, 640, odd=0.1), draw.plane(2, 160))
    kernel = draw.choice([(3, 3)] * 12 + [(5, 5), (5, 5), (7, 7), (2, 2), (4, 4), (1, 3), (3, 1), (1, 7), (7, 1)])
    stride = draw.choice((1, 1, 1, 2))
    dilation = draw.choice((2, 3, 4, 6)) if stride == 1 and draw.chance(0.1) else 1
    y = net.conv(x, draw.channels(2, 640), kernel, stride, dilation=dilation, same=draw.chance(0.85))
    _finish(net, draw, net.conv(y, net.channels(y), kernel) if draw.chance(0.15) else y)


def stem(net: GraphBuilder, draw: Sampler) -> None:
    x = draw.image(net, draw.choice((1, 1, 2, 3, 3, 3, 3, 4)), draw.plane(16, 400))
    kernel, stride = draw.choice([(3, 2)] * 4 + [(3, 1), (3, 1), (5, 1), (5, 2), (7, 2), (4, 4), (11, 4), (16, 16)])
    shape = (kernel, draw.randint(1, 11)) if draw.chance(0.2) else kernel
    _finish(net, draw, net.conv(x, draw.channels(4, 160), shape, stride, same=draw.chance(0.7)))


def long_kernel(net: GraphBuilder, draw: Sampler) -> None:
    """Audio models: filter banks and decimators over a waveform, and wide kernels over a spectrogram."""
    if draw.chance(0.6):
        taps, stride = draw.spread(8, 600), draw.choice((1, 2, 2, draw.spread(2, 300)))
        length = taps + stride * draw.spread(2, 30_000)
        sizes = (1, length) if net.channels_last or draw.chance(0.7) else (length,)
        x = net.input(net.image(1, sizes))
        ones = (1,) * (len(sizes) - 1)
        y = net.conv(x, draw.choice((1, draw.channels(2, 300, 0.5))), (*ones, taps), (*ones, stride), same=False)
    else:
        x = net.input(net.image(draw.channels(1, 48), draw.plane(20, 300)))
        y = net.conv(x, draw.channels(1, 48), (draw.randint(1, 7), draw.spread(3, 60)), (1, draw.choice((1, 1, 2, 3))))
    _finish(net, draw, y)


def sequence(net: GraphBuilder, draw: Sampler) -> None:
    length, batch = draw.spread(4, 2000), draw.choice((1, 1, draw.spread(2, 32)))
    sizes = draw.choice(((1, length), (length, 1))) if net.channels_last or draw.chance(0.3) else (length,)
    x = net.input(net.image(draw.channels(8, 512), sizes, batch))
    taps = draw.choice((1, 3, 3, 5, 7, 9, draw.spread(9, 65)))
    kernel, stride = (tuple(n if size > 1 else 1 for size in sizes) for n in (taps, draw.choice((1, 1, 2))))
    per_channel = draw.chance(0.4)
    y = net.depthwise(x, kernel, stride) if per_channel else net.conv(x, draw.channels(8, 512), kernel, stride)
    _finish(net, draw, y)


def depthwise(net: GraphBuilder, draw: Sampler) -> None:
    x = draw.image(net, draw.channels(4, 1400, odd=0.08), draw.plane(2, 200))
    kernel, stride = draw.choice([3] * 10 + [5, 5, 5, 5, 7, 7, 7, 7, 9, 1, 2]), draw.choice((1, 1, 2))
    dilation = draw.choice((2, 3, 4, 8)) if stride == 1 and draw.chance(0.12) else 1
    padded = draw.chance(0.12) and kernel > 2
    x = net.pad_edges(x, kernel // 2) if padded else x
    multiplier = draw.choice((2, 4, 8)) if draw.chance(0.04) else 1
    y = net.depthwise(x, kernel, stride, multiplier, dilation=dilation, same=not padded and draw.chance(0.92))
    for _ in range(draw.choice((0, 0, 1, 2))):
        y = net.depthwise(y, kernel)
    _finish(net, draw, y)


def grouped(net: GraphBuilder, draw: Sampler) -> None:
    groups = draw.choice((2, 2, 3, 4, 4, 8, 16, 32))
    depth, count = (draw.channels(2, 200, odd=0.4) for _ in range(2))
    if draw.chance(0.4):  # whole vectors, as in ResNeXt and RegNet
        depth = count = draw.choice((8, 16, 16, 32, 48, 64, 128))
    elif draw.chance(0.2):  # a depthwise convolution that multiplies its channels
        groups, depth, count = draw.channels(16, 400), 1, draw.choice((2, 2, 4))
    x = draw.image(net, groups * depth, draw.plane(4, 64))
    y = net.conv(x, groups * count, draw.choice((1, 1, 3, 3, 3, 5, 7)), draw.choice((1, 1, 1, 2)), groups=groups)
    _finish(net, draw, y)


def transposed(net: GraphBuilder, draw: Sampler) -> None:
    x = draw.image(net, draw.channels(4, 256), draw.plane(4, 180))
    kernel, stride = draw.choice(((2, 2), (2, 2), (3, 2), (4, 2), (3, 1), (4, 4), (5, 2)))
    net.conv(x, draw.channels(1, 256), kernel, stride, op="conv_transpose")


def dense(net: GraphBuilder, draw: Sampler) -> None:
    rows = draw.choice(
        ((1,), (draw.spread(2, 4000),), (1, draw.spread(2, 2000)), (draw.spread(2, 32), draw.spread(4, 400)))
    )
    y = net.dense(net.input((*rows, draw.channels(8, 4096))), draw.channels(2, 4096), transposed=draw.chance(0.7))
    net.activation(y, draw.choice(_ACTIVATIONS))


def large_dense(net: GraphBuilder, draw: Sampler) -> None:
    """Weights that outgrow the caches."""
    x = net.input((1 if draw.chance(0.6) else draw.spread(2, 48), draw.channels(700, 9000)))
    for _ in range(draw.randint(1, 3)):
        x = net.activation(net.dense(x, draw.channels(700, 5000)), "relu")


def matmul(net: GraphBuilder, draw: Sampler) -> None:
    batch = draw.choice(((1,), (draw.spread(2, 64),), (1, draw.spread(2, 16)), (draw.spread(2, 16), draw.spread(2, 8))))
    rows, head = 1 if draw.chance(0.08) else draw.spread(4, 600), draw.channels(4, 160, odd=0.3)
    depth, columns = draw.choice(((head, rows), (rows, head), (draw.channels(4, 512), draw.channels(4, 512))))
    flipped = net.channels_last and draw.chance(0.3)
    other = net.input((*batch, columns, depth) if flipped else (*batch, depth, columns))
    net.matmul(net.input((*batch, rows, depth)), other, transposed=flipped)


def lstm(net: GraphBuilder, draw: Sampler) -> None:
    batch, steps = draw.choice((1, 1, 1, draw.spread(2, 16))), draw.spread(1, 120)
    x = net.input((*((batch, steps) if net.channels_last else (steps, batch)), draw.channels(8, 512)))
    recurrent(net, x, draw.channels(8, 512), draw.choice(("lstm", "lstm", "gru")), draw.choice((1, 1, 2)))


def pool(net: GraphBuilder, draw: Sampler) -> None:
    x = draw.image(net, draw.channels(4, 1400), draw.plane(3, 230))
    x = net.depthwise(x, 1) if net.quantized and not net.channels_last else x  # for the layout that it has in a model
    op = draw.choice(("max_pool", "average_pool"))
    kernel, stride = draw.choice(((2, 2), (2, 2), (3, 2), (3, 2), (3, 1), (5, 1), (4, 4)))
    if draw.chance(0.2) and max(net.sizes(x)) < 70:
        net.pool(x, "average_pool", net.sizes(x), 1)
    else:
        y = net.pool(x, op, kernel, stride, same=stride == 1 or draw.chance(0.5))
        for _ in range(draw.choice((0, 0, 1, 2)) if stride == 1 else 0):
            y = net.pool(y, op, kernel, 1, same=True)


GENERATORS = (
    ProbeGenerator("pointwise", pointwise, 8, EVERY, macs=1e8),
    ProbeGenerator("window", window, 7, EVERY, macs=1.2e8),
    ProbeGenerator("stem", stem, 3, EVERY),
    ProbeGenerator("long_kernel", long_kernel, 2.5, FLOAT, macs=1.5e8),
    ProbeGenerator("sequence", sequence, 2, STATIC),
    ProbeGenerator("depthwise", depthwise, 6, EVERY, macs=3e7),
    ProbeGenerator("grouped", grouped, 3, STATIC, macs=4e8),
    ProbeGenerator("transposed", transposed, 1.2, ("float32", "int8")),
    ProbeGenerator("dense", dense, 4, EVERY, macs=1e8),
    ProbeGenerator("large_dense", large_dense, 2, ("float32", "int8", "dynamic"), macs=4e8, weight_mb=60),
    ProbeGenerator("matmul", matmul, 2.5, ("float32", "int8")),
    ProbeGenerator("matmul_unsigned", matmul, 0.3, ("uint8",)),
    ProbeGenerator("lstm", lstm, 0.8),
    ProbeGenerator("lstm_dynamic", lstm, 0.8, ("dynamic",)),
    ProbeGenerator("pool", pool, 2.5, STATIC, macs=3e7),
)
