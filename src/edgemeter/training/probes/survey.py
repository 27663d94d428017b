"""Probes that show the hardware. A build times them first, and `fit/machine_fit.py` reads a Machine from them."""

from edgemeter.graph.builder import GraphBuilder
from edgemeter.records.quantities import MB
from edgemeter.training.probes.sampling import STATIC, ProbeGenerator, Sampler

_STEPS = 16
_LEAST_BYTES, _MOST_BYTES = 96 << 10, 128 * MB
# Each pair fills a likely tile, and then spills into a second one.
_COLUMNS = (4, 8, 9, 16, 17, 32, 33, 65)
_DEPTHS = (9, 16, 17, 36)
_ROWS = (4, 6, 7, 8, 14, 17)
_CHANNELS = (4, 8, 12, 16, 20, 32, 36, 48, 64, 68, 128)


def caches(net: GraphBuilder, draw: Sampler) -> None:
    """One row times ever more weights, which takes as long as reading them does."""
    most = _MOST_BYTES * draw.scale**0.5
    size = _LEAST_BYTES * (most / _LEAST_BYTES) ** (draw.number % _STEPS / (_STEPS - 1))
    side = round((size / 4) ** 0.5 / 32) * 32 + 32
    net.dense(net.input((1, side)), round(size / 4 / side / 32) * 32)


def _thin_product(draw: Sampler) -> tuple[int, int, int]:
    """Rows, columns and depth. One is small, so that the rest of its tile is most of the work."""
    sizes = [(224, columns, 320) for columns in _COLUMNS]
    sizes += [(224, 192, depth) for depth in _DEPTHS]
    sizes += [(rows, 192, 320) for rows in _ROWS]
    return sizes[draw.number % len(sizes)]


def conv_tiles(net: GraphBuilder, draw: Sampler) -> None:
    rows, columns, depth = _thin_product(draw)
    net.conv(net.input(net.image(depth, (1, rows))), columns)


def dense_tiles(net: GraphBuilder, draw: Sampler) -> None:
    rows, columns, depth = _thin_product(draw)
    net.dense(net.input((1, rows, depth)), columns)


def depthwise_tiles(net: GraphBuilder, draw: Sampler) -> None:
    net.depthwise(net.input(net.image(_CHANNELS[draw.number % len(_CHANNELS)], (32, 32))))


_PRODUCTS = len(_COLUMNS + _DEPTHS + _ROWS)
GENERATORS = (
    ProbeGenerator("caches", caches, 1.5, first=_STEPS),
    ProbeGenerator("conv_tiles", conv_tiles, 0.1, STATIC, first=_PRODUCTS),
    ProbeGenerator("dense_tiles", dense_tiles, 0.1, ("float32", "dynamic", "int4"), first=_PRODUCTS),
    ProbeGenerator("depthwise_tiles", depthwise_tiles, 0.05, STATIC, first=len(_CHANNELS)),
)
