"""The layers of transformers, and whole random ones, as PyTorch's exporters write them."""

from edgemeter.graph import blocks
from edgemeter.graph.attrs import Axis, BatchNorm, MatMul
from edgemeter.graph.builder import GraphBuilder
from edgemeter.graph.model import Tensor
from edgemeter.training.probes.sampling import EVERY, FLOAT, ProbeGenerator, Sampler

_FOUR_BITS = ("int4", "int4_float")


def _tokens(draw: Sampler, most: int = 400) -> int:
    """Often one, as when a language model writes."""
    return 1 if draw.chance(0.2) else draw.spread(4, most)


def linear(net: GraphBuilder, draw: Sampler) -> None:
    """Several in a row, so that their weights don't stay in the nearest caches."""
    x = net.input((1, _tokens(draw, 3000), width := draw.channels(400 if draw.large else 32, 1500, odd=0.03)))
    hidden = draw.channels(width // 2, 6 * width, odd=0.03)
    for _ in range(draw.spread(1, 8)):
        x = net.dense(net.dense(x, hidden), width)


def dot(net: GraphBuilder, draw: Sampler) -> None:
    """A product with a vector, as in attention pooling."""
    x = net.input((draw.spread(1, 16), draw.spread(4, 400), draw.channels(16, 1000)))
    net.op("matmul", [x, net.constant(x.dims[-1:])], x.dims[:-1], attrs=MatMul(x.dims[-1]))


def patches(net: GraphBuilder, draw: Sampler) -> None:
    """Windows that don't overlap: a patch embedding, or the downsampling between two stages."""
    is_first = draw.chance(0.5)
    size = draw.choice((4, 7, 8, 14, 16, 16, 32) if is_first else (2, 2, 4, 8))
    x = draw.image(net, 3 if is_first else draw.channels(16, 400, 0), (size * draw.spread(4, 240 / size),) * 2)
    net.conv(x, draw.channels(24, 800, 0), size, size, same=False)


def grouped_sequence(net: GraphBuilder, draw: Sampler) -> None:
    groups, taps = draw.choice((2, 4, 4, 8, 16)), draw.choice((1, 1, 3, draw.spread(5, 130)))
    x = net.input(net.image(groups * draw.channels(8, 500, 0), (draw.spread(16, 400),)))
    net.conv(x, groups * draw.channels(8, 500, 0), taps, groups=groups)


def skip_norm(net: GraphBuilder, draw: Sampler) -> None:
    shape = (1, _tokens(draw, 1500), draw.channels(32, 1500, odd=0.05))
    blocks.layer_norm(net, net.op("add", [net.input(shape), net.input(shape)]))


def flat_batch_norm(net: GraphBuilder, draw: Sampler) -> None:
    x = net.input((_tokens(draw, 800), draw.channels(16, 1500)))
    statistics = [net.constant(x.dims[1:]) for _ in range(4)]
    net.op("batch_norm", [x, *statistics], x.dims, attrs=BatchNorm(channels_last=False))


def _without_nans(net: GraphBuilder, x: Tensor) -> Tensor:
    return net.op("select", [net.op("is_nan", [x], dtype="bool"), blocks.scalar(net, 0), x], dtype=x.dtype)


def masked_scores(net: GraphBuilder, draw: Sampler) -> None:
    _without_nans(net, net.input((1, draw.spread(1, 16), *(draw.spread(4, 300),) * 2)))


def _rotated(net: GraphBuilder, x: Tensor) -> Tensor:
    """Rotary position embedding."""
    low, high = net.split(x, 2, 3)
    cosine, sine = (net.constant((1, 1, *x.dims[2:])) for _ in range(2))
    turned = net.op("concat", [net.op("neg", [high]), low], x.dims, attrs=Axis(3))
    return net.op("add", [net.op("mul", [x, cosine]), net.op("mul", [turned, sine])])


def _attention(net: GraphBuilder, x: Tensor, heads: int, kv_heads: int, *, masked: bool, rotary: bool) -> Tensor:
    batch, length, width = x.dims
    depth = width // heads

    def project(count: int, *, turns: bool) -> Tensor:
        y = net.transpose(net.reshape(net.dense(x, count * depth), (batch, length, count, depth)), (0, 2, 1, 3))
        y = _rotated(net, y) if turns else y
        if count < heads:
            shape = (batch, count, heads // count, length, depth)
            y = net.op("broadcast", [net.reshape(y, (batch, count, 1, length, depth))], shape)
            y = net.reshape(y, (batch, heads, length, depth))
        return y

    queries, keys = project(heads, turns=rotary), blocks.flattened_swap(net, project(kv_heads, turns=rotary))
    scores = net.matmul(*(net.op("mul", [each, blocks.scalar(net, depth**-0.25)]) for each in (queries, keys)))
    scores = net.op("add", [scores, net.constant((1, 1, length, length))]) if masked else scores
    scores = net.op("softmax", [scores])
    scores = _without_nans(net, scores) if masked and not net.channels_last else scores
    mixed = net.matmul(scores, project(kv_heads, turns=False))
    return net.dense(net.reshape(net.transpose(mixed, (0, 2, 1, 3)), x.dims), width)


def packed_attention(net: GraphBuilder, x: Tensor, heads: int, *, biased: bool = False) -> Tensor:
    """One layer gives the queries, the keys and the values, as in vision transformers."""
    batch, length, width = x.dims
    packed = net.transpose(net.reshape(net.dense(x, 3 * width), (batch, length, 3, heads, -1)), (2, 0, 3, 1, 4))
    parts = blocks.slices(net, packed, 3, 0) if net.channels_last else net.split(packed, 3, 0)
    queries, keys, values = (net.reshape(part, part.dims[1:]) for part in parts)
    scores = net.matmul(net.op("mul", [queries, blocks.scalar(net, 0.15)]), blocks.flattened_swap(net, keys))
    scores = net.op("add", [scores, net.constant((1, heads, length, length))]) if biased else scores
    mixed = net.matmul(net.op("softmax", [scores]), values)
    return net.dense(net.reshape(net.transpose(mixed, (0, 2, 1, 3)), x.dims), width)


def encoder(net: GraphBuilder, draw: Sampler) -> None:
    """Over text, with a norm after each sum, or over an image's patches, with a norm before each block."""
    heads, is_text = draw.choice((2, 3, 4, 5, 6, 8, 12)), draw.chance(0.5)
    width, wider = heads * draw.channels(24, 80, odd=0), draw.choice((2, 3, 4, 4))
    if is_text:
        x = net.input((1, draw.spread(12, 300), width))
    else:
        size = draw.choice((8, 12, 16, 20))
        x = net.conv(net.input(net.image(3, (size * draw.randint(6, 18),) * 2)), width, size, size, same=False)
        x = net.reshape(x, (1, -1, width) if net.channels_last else (1, width, -1))
        x = x if net.channels_last else net.transpose(x, (0, 2, 1))
    for index in range(2 * draw.randint(1, 12 if draw.large else 6)):
        y = x if is_text else blocks.layer_norm(net, x, spelled=net.channels_last)
        if index % 2:
            y = net.dense(net.op("gelu", [net.dense(y, wider * width)]), width)
        elif is_text:
            y = _attention(net, y, heads, heads, masked=True, rotary=False)
        else:
            y = packed_attention(net, y, heads)
        x = net.op("add", [x, y])
        x = blocks.layer_norm(net, x, spelled=net.channels_last) if is_text else x


def _rms_norm(net: GraphBuilder, x: Tensor) -> Tensor:
    squares = net.op("mul", [x, x]) if net.channels_last else net.op("pow", [x, blocks.scalar(net, 2)])
    power = net.op("add", [net.reduce(squares, "mean", [-1]), blocks.scalar(net, 1e-3)])
    inverse = net.op("rsqrt", [power]) if net.channels_last else net.op("reciprocal", [net.op("sqrt", [power])])
    return net.op("mul", [net.constant(x.dims[-1:]), net.op("mul", [x, inverse])])


def decoder(net: GraphBuilder, draw: Sampler) -> None:
    """A language model: RMS norms, rotary embeddings, shared keys and values, and gated MLPs."""
    kv_heads = draw.choice((1, 2, 3, 4))
    heads = kv_heads * draw.randint(1 if kv_heads > 1 else 2, 4)
    width = heads * draw.choice((32, 48, 64, 96))
    x, hidden = net.input((1, _tokens(draw, 150), width)), draw.channels(2 * width, 5 * width, odd=0)
    for _ in range(draw.randint(1, 6)):
        x = net.op("add", [x, _attention(net, _rms_norm(net, x), heads, kv_heads, masked=True, rotary=True)])
        y = _rms_norm(net, x)
        gated = net.op("mul", [net.activation(net.dense(y, hidden), "silu"), net.dense(y, hidden)])
        x = net.op("add", [x, net.dense(gated, width)])


_EVERY_WEIGHT = ("float32", "dynamic", *_FOUR_BITS)
GENERATORS = (
    ProbeGenerator("linear", linear, 4, FLOAT, macs=4e8, weight_mb=48),
    ProbeGenerator("linear_quantized", linear, 4, _EVERY_WEIGHT[1:], macs=3e8, weight_mb=32),
    ProbeGenerator("dot", dot, 0.1),
    ProbeGenerator("patches", patches, 1.2, EVERY),
    ProbeGenerator("grouped_sequence", grouped_sequence, 0.6, macs=4e8, weight_mb=20),
    ProbeGenerator("skip_norm", skip_norm, 0.3),
    ProbeGenerator("flat_batch_norm", flat_batch_norm, 0.1),
    ProbeGenerator("masked_scores", masked_scores, 0.15),
    ProbeGenerator("encoder_network", encoder, 10, ("float32", "dynamic"), macs=8e8, weight_mb=40, whole=True),
    ProbeGenerator("decoder_network", decoder, 5, _EVERY_WEIGHT, macs=6e8, weight_mb=40, whole=True),
)
