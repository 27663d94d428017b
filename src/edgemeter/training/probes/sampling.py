"""Random sizes for probes."""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass

from edgemeter.graph.builder import GraphBuilder
from edgemeter.graph.model import Shape, Tensor

FLOAT = ("float32",)
INTEGER = ("int8", "uint8", "qdq")
STATIC = (*FLOAT, *INTEGER)
EVERY = (*STATIC, "dynamic")

_ROUND_CHANCE = 0.15


def roundest(size: float) -> int:
    """The nearest of 8, 12, 16, 24, 32, 48, ... Designers like such sizes, and caches do not."""
    power = 2 ** int(math.log2(size))
    return int(min((power, 3 * power // 2, 2 * power), key=lambda each: abs(each - size)))


class Sampler(random.Random):
    large = False  # the probe is to be far larger than most
    number = 0  # its seed, for a generator that steps through fixed sizes
    scale = 1.0  # of the size limits

    def chance(self, share: float) -> bool:
        return self.random() < share

    def spread(self, low: float, high: float) -> int:
        """Uniform in the logarithm."""
        return max(round(math.exp(self.uniform(math.log(low), math.log(high)))), 1)

    def channels(self, low: int = 4, high: int = 1024, odd: float = 0.15) -> int:
        """Mostly multiples of 8, as designers choose them."""
        count = self.spread(low, high)
        if count >= 32 and self.chance(_ROUND_CHANCE):
            return roundest(count)
        step = 1 if count < 6 or self.chance(odd) else self.choice((4, 8, 8, 8, 16, 32))
        step = step if count >= step else 4
        return max(round(count / step), 1) * step

    def plane(self, low: int = 3, high: int = 200) -> Shape:
        side = self.spread(low, high)
        if side >= 8 and self.chance(_ROUND_CHANCE):
            return (roundest(side),) * 2
        return (side, side) if self.chance(0.6) else (side, max(round(side * self.uniform(0.4, 2)), 1))

    def image(self, net: GraphBuilder, channels: int | None = None, sizes: Shape | None = None) -> Tensor:
        batch = self.spread(2, 16) if self.chance(0.06) else 1
        return net.input(net.image(channels or self.channels(), sizes or self.plane(), batch))

    def shape(self, low: int = 16, high: int = 1_500_000) -> Shape:
        """Of rank 2 to 4, with about that many elements."""
        left, last = self.spread(low, high), self.channels(1, 600, odd=0.4)
        left = max(left // last, 1)
        middle = self.spread(1, left)
        return self.choice(
            ((left, last), (1, left, last), (middle, left // middle, last), (1, middle, left // middle, last))
        )


@dataclass(frozen=True, slots=True)
class ProbeGenerator:
    """A family of probes. `share` weighs it against the others; `macs` caps a probe's usual size."""

    name: str
    build: Callable[[GraphBuilder, Sampler], object]
    share: float
    precisions: tuple[str, ...] = FLOAT
    macs: float = 6e7
    weight_mb: float = 8
    whole: bool = False  # a whole network
    first: int = 0  # probes that a build times before all others


def rough_size(net: GraphBuilder) -> tuple[float, float, float]:
    """Multiply-adds, bytes of weights, and elements of the largest tensor."""
    macs = weight_bytes = largest = 0.0
    for node in net.nodes:
        data, result = node.inputs[0], node.outputs[0]
        weight_bytes += sum(tensor.nbytes for tensor in node.inputs if tensor.constant)
        largest = max(largest, result.size, 0 if data.constant else data.size)
        macs += 4 * result.size
        if node.op in ("conv", "depthwise_conv", "conv_transpose"):
            walked = data if node.op == "conv_transpose" else result
            narrow = node.attrs.groups > 1 or net.channels(result) < 8  # these waste most of a vector
            macs += walked.size / net.channels(walked) * node.inputs[1].size * (4 if narrow else 1)
        elif node.op in ("dense", "matmul"):
            macs += result.size * data.dims[-1]
        elif node.op in ("lstm", "gru"):
            macs += 16 * result.size * (data.dims[-1] + result.dims[-1])
        elif node.op.family == "pool":
            macs += 4 * result.size * math.prod(node.attrs.kernel)
    return macs, weight_bytes, largest
