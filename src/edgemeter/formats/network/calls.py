"""The layers that each call to a `Network` adds.

`back` is how many layers before the first new one the input was made.
"""

from collections.abc import Sequence
from functools import lru_cache
from math import prod
from numbers import Real
from typing import Any

import msgspec

from edgemeter.formats.network.layers import ACTIVATIONS, INPUT, OPS, Block, Layer
from edgemeter.graph.attrs import Attrs, Axis, MatMul, Reduce, Window
from edgemeter.graph.model import Shape
from edgemeter.graph.ops import Op
from edgemeter.graph.windows import slide

Pair = int | Sequence[int]

_KINDS = {op.value: kind for kind, op in OPS.items()}
_INSIDE_LAYERS: dict[str | None, Op | None] = {None: None, "relu": Op.RELU, "relu6": Op.RELU6}
_OVER_PIXELS = Reduce((1, 2))
_cached = lru_cache(1 << 15)


class Mistake(Exception):
    """A cause and a fix, from code that does not know the network's name."""


class Addition(msgspec.Struct, frozen=True, gc=False):
    """The layers of one call."""

    joining: Block  # those that become part of the network's last block
    blocks: tuple[Block, ...]  # those after them, which start blocks of their own
    reach: int  # how many layers before the first of them the earliest input was made
    count: int
    shape: Shape  # these three are the last layer's
    channels: int
    kind: str


def _adding(layers: Block, back: int) -> Addition:
    joining, blocks = ((), (layers,)) if layers[0].entering else (layers, ())
    last = layers[-1]
    return Addition(joining, blocks, back, len(layers), last.shape, last.shape[-1], last.kind)


def image(shape: Shape, back: int, batch: int, height: int, width: int, channels: int) -> Addition:
    return _adding(_layer(INPUT, tuple(_count(size, "a size") for size in (batch, height, width, channels))), 0)


def conv(
    shape: Shape,
    back: int,
    kind: str,
    channels: int,
    groups: int,
    kernel: Pair,
    stride: Pair,
    dilation: Pair,
    padding: str,
    name: str | None,
) -> Addition:
    """`name` is the activation's."""
    batch, height, width, depth = _image(shape)
    channels = _count(channels, "channels")
    groups = _count(groups, "groups")
    if channels % groups or depth % groups:
        raise Mistake(f"{groups} groups don't divide {depth} and {channels} channels", "Use a common divisor")
    window, height, width = _window(height, width, groups, kernel, stride, dilation, padding)
    weights = (*window.kernel, depth // groups, channels)
    return _adding(_weighted(kind, shape, back, (batch, height, width, channels), window, weights, name), back)


def dense(shape: Shape, back: int, units: int, name: str | None) -> Addition:
    units = _count(units, "units")
    batch = shape[0]
    depth = prod(shape[1:])
    flatten = _layer("Reshape", (batch, depth), back) if len(shape) > 2 else ()
    source = 1 if flatten else back
    product = _weighted("MatMul", (batch, depth), source, (batch, units), MatMul(depth), (depth, units), name)
    return _adding(flatten + product, back)


def pool(shape: Shape, back: int, kind: str, kernel: Pair, stride: Pair, padding: str) -> Addition:
    batch, height, width, channels = _image(shape)
    window, height, width = _window(height, width, 1, kernel, stride, 1, padding)
    return _adding(_layer(kind, (batch, height, width, channels), back, attrs=window), back)


def global_pool(shape: Shape, back: int) -> Addition:
    batch, _, _, channels = _image(shape)
    return _adding(_layer("Mean", (batch, 1, 1, channels), back, attrs=_OVER_PIXELS), back)


def binary(shape: Shape, back: int, kind: str, other: Shape, other_back: int, name: str | None) -> Addition:
    small, large = sorted((shape, other))
    if small != large and (len(large) != 4 or small != (large[0], 1, 1, large[3])):
        raise Mistake(f"shapes {shape} and {other} don't match", "Give equal ones, or one of a single pixel")
    return _adding(_layer(kind, large, back, other_back) + _activation(large, 1, name), max(back, other_back))


def concat(shape: Shape, back: int, *others: tuple[Shape, int]) -> Addition:
    shapes, backs = zip((shape, back), *others, strict=True)
    if len({shape[:-1] for shape in shapes}) > 1:
        raise Mistake(f"shapes {list(shapes)} can't be joined", "Give two or more of one size")
    joined = (*shapes[0][:-1], sum(shape[-1] for shape in shapes))
    return _adding(_layer("ConcatV2", joined, *backs, attrs=Axis(len(joined) - 1)), max(backs))


def softmax(shape: Shape, back: int) -> Addition:
    return _adding(_layer("Softmax", shape, back), back)


def activation(shape: Shape, back: int, name: str) -> Addition:
    return _adding(_activation(shape, back, name), back)


@_cached
def _activation(shape: Shape, back: int, name: str | None) -> Block:
    if name is None:
        return ()
    if name not in ACTIVATIONS:
        raise Mistake(f"no activation is called {name!r}", f"Use {', '.join(ACTIVATIONS)}")
    if name == "silu":
        return _layer("Sigmoid", shape, back) + _layer("Mul", shape, back + 1, 1)
    return _layer(_KINDS[name], shape, back)


@_cached
def _ones(shape: Shape) -> bytes:
    return bytes([size == 1 for size in shape])


def _layer(kind: str, shape: Shape, *sources: int, attrs: Attrs | None = None) -> Block:
    return (Layer(kind, shape, sources, (kind, sources, _ones(shape)), attrs),)


def _weighted(
    kind: str, source: Shape, back: int, shape: Shape, attrs: Attrs, weights: Shape, name: str | None
) -> Block:
    inside = _INSIDE_LAYERS.get(name)
    structure = kind, back, name, _ones(source), _ones(shape)
    entering = source if back == 1 and len(source) == 4 else None
    layer = Layer(kind, shape, (back,), structure, attrs, weights, inside, entering)
    return (layer,) if name in _INSIDE_LAYERS else (layer, *_activation(shape, 1, name))


@_cached
def _window(
    height: int, width: int, groups: int, kernel: Pair, stride: Pair, dilation: Pair, padding: str
) -> tuple[Window, int, int]:
    """With the result's height and width."""
    sizes = height, width
    taps = _pair(kernel, "a kernel")
    steps = _pair(stride, "a stride")
    gaps = _pair(dilation, "a dilation")
    if padding not in ("same", "valid"):
        raise Mistake(f"no padding is called {padding!r}", 'Use "same" or "valid"')
    pads, (height, width) = slide(sizes, taps, steps, gaps, same=padding == "same")
    if min(height, width) < 1:
        raise Mistake(f"a window of {list(taps)} is larger than its image, {sizes}", 'Use padding="same"')
    return Window(True, taps, steps, gaps, pads, groups, padding == "same"), height, width


def _image(shape: Shape) -> Shape:
    if len(shape) != 4:
        raise Mistake(f"a result of shape {shape} is not an image", "Put this layer before `dense`")
    return shape


def _pair(given: Pair, what: str) -> Shape:
    if type(given) is not int and isinstance(given, Sequence) and len(given) == 2:
        return _count(given[0], what), _count(given[1], what)
    return (_count(given, what),) * 2


def _count(given: Any, what: str) -> int:
    """8.0 counts as 8, as it does in a cache's key."""
    if not (hasattr(given, "__index__") or (isinstance(given, Real) and given % 1 == 0)) or given < 1:
        raise Mistake(f"{given!r} won't do for {what}", "Give a whole number, 1 or more")
    return int(given)
