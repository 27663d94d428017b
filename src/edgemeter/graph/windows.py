"""The arithmetic of sliding windows."""

from collections.abc import Sequence

from edgemeter.graph.model import Shape


def spatial(shape: Shape, channels_last: bool) -> Shape:
    return shape[1:-1] if channels_last else shape[2:]


def same_pads(sizes: Sequence[int], kernel: Sequence[int], strides: Sequence[int], dilations: Sequence[int]) -> Shape:
    """The padding that keeps ceil(size / stride) outputs: all the starts, then all the ends."""
    totals = [
        max((-(-size // stride) - 1) * stride + (width - 1) * dilation + 1 - size, 0)
        for size, width, stride, dilation in zip(sizes, kernel, strides, dilations, strict=True)
    ]
    return (*(total // 2 for total in totals), *(total - total // 2 for total in totals))


def slide(sizes: Shape, kernel: Shape, strides: Shape, dilations: Shape, *, same: bool) -> tuple[Shape, Shape]:
    """The pads of a `same` or a `valid` window, and the steps that it takes. One that does not fit takes under 1."""
    pads = same_pads(sizes, kernel, strides, dilations) if same else (0,) * 2 * len(sizes)
    axes = zip(sizes, kernel, strides, dilations, pads, pads[len(sizes) :], strict=False)
    steps = [(size + start + end - (taps - 1) * gap - 1) // stride + 1 for size, taps, stride, gap, start, end in axes]
    return pads, tuple(steps)
