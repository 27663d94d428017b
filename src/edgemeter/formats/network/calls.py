"""The layers that each call to a `Network` adds. A search makes the same calls again and again, so they are cached.

`back` is how many layers before the first new one the input was made.
"""

from collections.abc import Sequence
from functools import lru_cache
from math import prod
from typing import Any

from edgemeter.formats.network.layers import ACTIVATIONS, INPUT, OPS, Block, Layer
from edgemeter.graph.attrs import Attrs, Axis, MatMul, Reduce, Window
from edgemeter.graph.model import Shape
from edgemeter.graph.ops import Op
from edgemeter.graph.windows import same_pads

Pair = int | Sequence[int]

_KINDS = {op.value: kind for kind, op in OPS.items()}
_INSIDE_LAYERS: dict[str | None, Op | None] = {None: None, "relu": Op.RELU, "relu6": Op.RELU6}
_OVER_PIXELS = Reduce((1, 2))
_cached = lru_cache(1 << 15, typed=True)


class Mistake(Exception):
    """A cause and a fix, from code that does not know the network's name."""


@_cached
def image(batch: int, height: int, width: int, channels: int) -> Block:
    return (Layer(INPUT, tuple(_count(size, "a size") for size in (batch, height, width, channels))),)


@_cached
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
) -> Block:
    """`name` is the activation's."""
    batch, _, _, depth = _image(shape)
    channels = _count(channels, "channels")
    groups = _count(groups, "groups")
    if channels % groups or depth % groups:
        raise Mistake(f"{groups} groups don't divide {depth} and {channels} channels", "Use a common divisor")
    window, sizes = _window(shape[1:3], groups, kernel, stride, dilation, padding)
    weights = (*window.kernel, depth // groups, channels)
    return _weighted(kind, (batch, *sizes, channels), back, window, weights, name, shape if back == 1 else None)


@_cached
def dense(shape: Shape, back: int, units: int, name: str | None) -> Block:
    units = _count(units, "units")
    batch, depth = shape[0], prod(shape[1:])
    flatten = _layer("Reshape", (batch, depth), back) if len(shape) > 2 else ()
    return flatten + _weighted("MatMul", (batch, units), 1 if flatten else back, MatMul(depth), (depth, units), name)


@_cached
def pool(shape: Shape, back: int, kind: str, kernel: Pair, stride: Pair, padding: str) -> Block:
    batch, _, _, channels = _image(shape)
    window, sizes = _window(shape[1:3], 1, kernel, stride, 1, padding)
    return _layer(kind, (batch, *sizes, channels), back, attrs=window)


@_cached
def global_pool(shape: Shape, back: int) -> Block:
    batch, _, _, channels = _image(shape)
    return _layer("Mean", (batch, 1, 1, channels), back, attrs=_OVER_PIXELS)


@_cached
def binary(shape: Shape, back: int, kind: str, other: Shape, other_back: int, name: str | None) -> Block:
    small, large = sorted((shape, other))
    if small != large and (len(large) != 4 or small != (large[0], 1, 1, large[3])):
        raise Mistake(f"shapes {shape} and {other} don't match", "Give equal ones, or one of a single pixel")
    return _layer(kind, large, back, other_back) + activation(large, 1, name)


@_cached
def concat(shapes: tuple[Shape, ...], backs: tuple[int, ...]) -> Block:
    if len(shapes) < 2 or len({shape[:-1] for shape in shapes}) > 1:
        raise Mistake(f"shapes {list(shapes)} can't be joined", "Give two or more of one size")
    joined = (*shapes[0][:-1], sum(shape[-1] for shape in shapes))
    return _layer("ConcatV2", joined, *backs, attrs=Axis(len(joined) - 1))


@_cached
def softmax(shape: Shape, back: int) -> Block:
    return _layer("Softmax", shape, back)


@_cached
def activation(shape: Shape, back: int, name: str | None) -> Block:
    if name is None:
        return ()
    if name not in ACTIVATIONS:
        raise Mistake(f"no activation is called {name!r}", f"Use {', '.join(ACTIVATIONS)}")
    if name == "silu":
        return _layer("Sigmoid", shape, back) + _layer("Mul", shape, back + 1, 1)
    return _layer(_KINDS[name], shape, back)


def _layer(kind: str, shape: Shape, *sources: int, attrs: Attrs | None = None) -> Block:
    return (Layer(kind, shape, sources, max(sources), attrs),)


def _weighted(
    kind: str, shape: Shape, back: int, attrs: Attrs, weights: Shape, name: str | None, entering: Shape | None = None
) -> Block:
    layer = Layer(kind, shape, (back,), back, attrs, weights, _INSIDE_LAYERS.get(name), entering)
    return (layer,) if name in _INSIDE_LAYERS else (layer, *activation(shape, 1, name))


@_cached
def _window(
    sizes: Shape, groups: int, kernel: Pair, stride: Pair, dilation: Pair, padding: str
) -> tuple[Window, Shape]:
    """With the result's height and width."""
    taps = _pair(kernel, "a kernel")
    steps = _pair(stride, "a stride")
    gaps = _pair(dilation, "a dilation")
    if padding not in ("same", "valid"):
        raise Mistake(f"no padding is called {padding!r}", 'Use "same" or "valid"')
    pads = same_pads(sizes, taps, steps, gaps) if padding == "same" else (0, 0, 0, 0)
    room = [sizes[i] + pads[i] + pads[i + 2] - (taps[i] - 1) * gaps[i] for i in (0, 1)]
    if min(room) < 1:
        raise Mistake(f"a window of {list(taps)} is larger than its image, {sizes}", 'Use padding="same"')
    window = Window(True, taps, steps, gaps, pads, groups, padding == "same")
    return window, (-(-room[0] // steps[0]), -(-room[1] // steps[1]))


def _image(shape: Shape) -> Shape:
    if len(shape) != 4:
        raise Mistake(f"a result of shape {shape} is not an image", "Put this layer before `dense`")
    return shape


def _pair(given: Pair, what: str) -> Shape:
    if type(given) is not int and isinstance(given, Sequence) and len(given) == 2:
        return _count(given[0], what), _count(given[1], what)
    return (_count(given, what),) * 2


def _count(given: Any, what: str) -> int:
    if not hasattr(given, "__index__") or given < 1:
        raise Mistake(f"{given!r} won't do for {what}", "Give a whole number, 1 or more")
    return int(given)
