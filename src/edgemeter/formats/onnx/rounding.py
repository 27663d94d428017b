"""Where ONNX Runtime gives another shape than the onnx package infers. The runtime's is the one that costs time."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from edgemeter.graph.model import Shape, Tensor

Slots = Sequence[Tensor | None]
Attributes = Mapping[str, Any]

_TO_THE_END = (2**31 - 1, 2**63 - 1)


def _pool(raw: Attributes, slots: Slots, source: Shape, inferred: Shape) -> Shape:
    """No window starts in the padding at the end, and SAME padding is worked out as if there were no dilation."""
    count, mode, sizes = len(source) - 2, raw.get("auto_pad", b"NOTSET"), []
    strides, dilations = (raw.get(key) or [1] * count for key in ("strides", "dilations"))
    pads = (mode == b"NOTSET" and raw.get("pads")) or [0] * 2 * count
    for axis, (size, kernel, stride) in enumerate(zip(source[2:], raw["kernel_shape"], strides, strict=True)):
        before, total = pads[axis], pads[axis] + pads[count + axis]
        if mode.startswith(b"SAME"):
            total = (-(-size // stride) - 1) * stride + kernel - size
            before = int((total + (mode == b"SAME_LOWER")) / 2)
        room = size + total - dilations[axis] * (kernel - 1) - 1
        steps = -(-room // stride) if raw.get("ceil_mode") else int(room / stride)
        sizes.append(steps if raw.get("ceil_mode") and steps * stride >= size + before else steps + 1)
    return (*source[:2], *sizes)


def _conv_transpose(raw: Attributes, slots: Slots, source: Shape, inferred: Shape) -> Shape:
    """With SAME padding, `output_padding` never makes the result larger than the input times the stride."""
    if not raw.get("auto_pad", b"").startswith(b"SAME") or "output_shape" in raw or not slots[1]:
        return inferred
    count = len(source) - 2
    strides, dilations = (raw.get(key) or [1] * count for key in ("strides", "dilations"))
    axes = zip(source[2:], slots[1].dims[2:], strides, dilations, raw.get("output_padding") or [0] * count, strict=True)
    return (*inferred[:2], *(min(n * s, (n - 1) * s + (k - 1) * d + 1 + more) for n, k, s, d, more in axes))


def _resize(raw: Attributes, slots: Slots, source: Shape, inferred: Shape) -> Shape:
    """Sizes are multiplied in float32, where 10 times 0.7 is 7 and not just under it."""
    scales = slots[min(len(slots), 3) - 1]
    if len(slots) < 2 or scales is None or scales.value is None or not scales.size:
        return inferred
    sizes = list(inferred)
    for axis, scale in zip(raw.get("axes") or range(len(source)), scales.value, strict=True):
        sizes[axis] = int(np.float32(source[axis]) * np.float32(scale))
    return tuple(sizes)


def _slice(raw: Attributes, slots: Slots, source: Shape, inferred: Shape) -> Shape:
    """Going backwards, the largest integer as the end means the start."""
    starts, ends, axes, steps = (tensor.value if tensor else None for tensor in (*slots, *[None] * 4)[1:5])
    if starts is None or ends is None or steps is None:
        return inferred
    sizes = list(inferred)
    for start, end, axis, step in zip(starts, ends, range(len(starts)) if axes is None else axes, steps, strict=True):
        if step < 0 and end in _TO_THE_END and source[axis]:
            first = min(max(int(start) + (source[axis] if start < 0 else 0), 0), source[axis] - 1)
            sizes[axis] = first // -int(step) + 1
    return tuple(sizes)


CORRECTIONS: dict[str, Callable[[Attributes, Slots, Shape, Shape], Shape]] = {
    **dict.fromkeys(("MaxPool", "AveragePool", "LpPool"), _pool),
    **dict.fromkeys(("Resize", "Upsample"), _resize),
    "ConvTranspose": _conv_transpose,
    "Slice": _slice,
}
