"""Whole random transformers that shorten their sequences as they go: over an image's windows, or over a sound."""

from collections.abc import Callable
from functools import partial
from math import prod

from edgemeter.graph import blocks
from edgemeter.graph.builder import GraphBuilder
from edgemeter.graph.model import Tensor
from edgemeter.training.probes.sampling import FLOAT, ProbeGenerator, Sampler
from edgemeter.training.probes.transformers import packed_attention

_BY_WINDOW = (0, 1, 3, 2, 4, 5)


def _norm(net: GraphBuilder, x: Tensor) -> Tensor:
    return blocks.layer_norm(net, x, spelled=net.channels_last)


def _block(net: GraphBuilder, x: Tensor, mix: Callable[[Tensor], Tensor], ratio: int) -> Tensor:
    x = net.op("add", [x, mix(_norm(net, x))])
    return net.op("add", [x, net.dense(net.op("gelu", [net.dense(_norm(net, x), ratio * x.dims[-1])]), x.dims[-1])])


def _tokens_of(net: GraphBuilder, x: Tensor) -> Tensor:
    if net.channels_last:
        return net.reshape(x, (1, -1, net.channels(x)))
    return net.transpose(net.reshape(x, (1, net.channels(x), -1)), (0, 2, 1))


def _image_of(net: GraphBuilder, x: Tensor, sizes: tuple[int, ...]) -> Tensor:
    return net.reshape(x if net.channels_last else net.transpose(x, (0, 2, 1)), net.image(x.dims[-1], sizes))


def _in_windows(net: GraphBuilder, x: Tensor, side: int, window: int, heads: int) -> Tensor:
    count, width = side // window, x.dims[-1]
    parts = net.transpose(net.reshape(x, (1, count, window, count, window, width)), _BY_WINDOW)
    mixed = packed_attention(net, net.reshape(parts, (-1, window**2, width)), heads, biased=True)
    return net.reshape(net.transpose(net.reshape(mixed, parts.dims), _BY_WINDOW), x.dims)


def _with_few_keys(net: GraphBuilder, x: Tensor, side: int, window: int, heads: int) -> Tensor:
    """Every token attends to a coarser copy of the image."""

    def project(source: Tensor, perm: tuple[int, ...]) -> Tensor:
        return net.transpose(net.reshape(net.dense(source, x.dims[-1]), (1, source.dims[1], heads, -1)), perm)

    step = side // window
    coarse = _norm(net, _tokens_of(net, net.conv(_image_of(net, x, (side, side)), x.dims[-1], step, step, same=False)))
    scores = net.op("softmax", [net.matmul(project(x, (0, 2, 1, 3)), project(coarse, (0, 2, 3, 1)))])
    mixed = net.transpose(net.matmul(scores, project(coarse, (0, 2, 1, 3))), (0, 2, 1, 3))
    return net.dense(net.reshape(mixed, x.dims), x.dims[-1])


def _across_tokens(net: GraphBuilder, x: Tensor, side: int, window: int, heads: int) -> Tensor:
    """No attention: dense layers along the sequence where it is short, and a depthwise convolution where it is long."""
    if side > 2 * window:
        return _tokens_of(net, net.depthwise(_image_of(net, x, (side, side))))
    hidden = net.op("gelu", [net.dense(net.transpose(x, (0, 2, 1)), x.dims[-1] // 2)])
    return net.transpose(net.dense(hidden, x.dims[1]), (0, 2, 1))


def windowed(net: GraphBuilder, draw: Sampler) -> None:
    window, stages, ratio = draw.randint(4, 8), draw.choice((2, 3, 3, 4)), draw.choice((2, 3, 4, 6))
    side, heads, depth = window << (stages - 1), draw.randint(1, 3), draw.choice((16, 20, 24, 32, 40))
    mixer, patch = draw.choice((_in_windows, _in_windows, _with_few_keys, _across_tokens)), draw.choice((3, 4, 6))
    image = net.conv(net.input(net.image(3, (side * patch,) * 2)), heads * depth, patch, patch, same=False)
    for stage in range(stages):
        x = _norm(net, _tokens_of(net, image))
        for _ in range(draw.randint(1, 4 if draw.large else 2)):
            x = _block(net, x, partial(mixer, net, side=side, window=window, heads=heads), ratio)
        if stage + 1 < stages:
            image = net.conv(_image_of(net, x, (side, side)), 2 * heads * depth, 2, 2, same=False)
            side, heads = side // 2, 2 * heads
    net.dense(net.reduce(x, "mean", [1]), draw.spread(8, 1200))


def speech(net: GraphBuilder, draw: Sampler) -> None:
    """Strided 1-D convolutions over a waveform or a spectrogram, then a few blocks of attention."""

    def along(size: int, other: int = 1) -> tuple[int, ...]:
        return (other, size) if net.channels_last else (size,)

    count, frames, is_waveform = draw.channels(48, 640, odd=0), draw.spread(12, 300), draw.chance(0.6)
    steps = [(draw.randint(6, 16), draw.randint(3, 6)) if is_waveform else (3, 1)]
    steps += [(draw.choice((2, 3, 3, 5)), 2) for _ in range(draw.randint(3, 6) if is_waveform else 1)]
    length = frames * prod(stride for _, stride in steps)
    x = net.input(net.image(1 if is_waveform else draw.channels(24, 128), along(length)))
    for taps, stride in steps:
        x = net.op("gelu", [net.conv(x, count, along(taps), along(stride), same=not is_waveform)])
    heads = draw.choice((2, 4, 6, 8))
    x = net.dense(_norm(net, _tokens_of(net, x)), heads * draw.channels(24, 80, odd=0))
    groups = draw.choice((x.dims[-1], 8, 2 * heads))  # a convolution along the sequence tells each frame its place
    image, span = _image_of(net, x, along(x.dims[1])), along(draw.spread(7, 130))
    places = net.depthwise(image, span) if groups == x.dims[-1] else net.conv(image, x.dims[-1], span, groups=groups)
    x = net.op("add", [x, _tokens_of(net, net.op("gelu", [places]))])
    for _ in range(draw.randint(1, 4)):
        x = _block(net, x, partial(packed_attention, net, heads=heads), draw.choice((2, 4)))


GENERATORS = (
    ProbeGenerator("windowed_network", windowed, 7, ("float32", "dynamic"), macs=5e8, weight_mb=24, whole=True),
    ProbeGenerator("speech_network", speech, 4, FLOAT, macs=8e8, weight_mb=32, whole=True),
)
