"""From probes of one kind of layer to a Machine: the sizes at which their time steps up, and their best rates.

Caches show in one row times a matrix of 96 KB to 128 MB, whose bytes cost more once it outgrows each. Where the timings
show no step, the sizes stay near 1 MB and 16 MB. Tiles show in products that are small in one size. A kind has its
family's tile, unless its own probes clearly show another.
"""

from collections import defaultdict
from itertools import product
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray
from scipy.optimize import nnls

from edgemeter.lowering.rows import KernelKey
from edgemeter.predictor.features import Array, Features
from edgemeter.predictor.machine import USUAL_MACHINE, USUAL_TILE, Cache, Machine, Microkernel, Tile
from edgemeter.records.quantities import MB
from edgemeter.training.fit.dataset import Dataset
from edgemeter.training.fit.prior import work_of

_READS_WEIGHTS = KernelKey("dense/float32/vector")
_TILED_FAMILIES = ("conv", "matmul", "pool")
_SIDES = {"columns": (1, 4, 8, 16, 32, 64), "depth": (1, 4, 8, 16, 32, 64), "rows": (1, 4, 5, 6, 7, 8, 10, 12, 14, 16)}
_BESIDE_ARITHMETIC = ("calls", "reads", "writes", "matrix_elements", "window_reads")
_L2_SIZES = MB * 2 ** np.arange(-3, 3.1, 0.5)
_L3_SIZES = MB * 2 ** np.arange(0, 7.1, 0.5)
_LEAST_PROBES, _MOST_PROBES = 10, 300  # of one key
_NOISE = 0.03
_OUTGROWN = 1.6  # times a cache, from which a matrix has none of its use
_CLEARLY_BETTER = 3.0  # in the logarithm of the likelihood
_PEAK = 0.95  # the quantile of the probes' rates


class _Layers(NamedTuple):
    """The probes in which one key does all of the arithmetic."""

    kernels: Features
    probe: NDArray[np.intp]  # of each kernel
    ms: Array
    weight: Array

    def total(self, feature: str) -> Array:
        return np.bincount(self.probe, self.kernels[feature]).astype(np.float64)

    def regression(self, columns: list[Array]) -> tuple[Array, float]:
        """Each column's cost in ms, and minus the logarithm of the likelihood. Large errors count less."""
        design = np.array(columns).T / self.ms[:, None]
        units = np.maximum(design.max(axis=0), 1e-30)
        errors = np.full(len(self.ms), _NOISE)
        for _ in range(3):
            root = np.sqrt(self.weight / errors)
            costs = nnls(design / units * root[:, None], root)[0] / units
            errors = np.hypot(np.log(design @ costs + 1e-9), _NOISE)
        return costs, float(self.weight.sum() * np.log(np.average(errors, weights=self.weight)))


def fit_machine(data: Dataset, is_layer: NDArray[np.bool_]) -> Machine:
    """`is_layer` says which probes are no whole network. What too few of them show is left as usual."""
    layers = _layers_by_key(data, is_layer)
    families = defaultdict(list)
    for key in data.members:
        if key.op.family in _TILED_FAMILIES:
            families[work_of(key), key.precision, key.variant.startswith("blocked")].append(key)
    microkernels: dict[KernelKey, Microkernel] = {}
    for keys in families.values():
        microkernels |= _microkernels(keys, {key: layers[key] for key in keys if key in layers})
    if _READS_WEIGHTS not in layers:
        return replace(USUAL_MACHINE, microkernels=microkernels)
    l2, l3, memory_gb_per_s = _caches(layers[_READS_WEIGHTS])
    return Machine(l2=l2, l3=l3, memory_gb_per_s=memory_gb_per_s, microkernels=microkernels)


def _layers_by_key(data: Dataset, is_layer: NDArray[np.bool_]) -> dict[KernelKey, _Layers]:
    tiled = {key: members for key, members in data.members.items() if key.op.family in _TILED_FAMILIES}
    keys_in_probe = np.zeros(len(data.ms))
    for members in tiled.values():
        keys_in_probe[data.probe[members]] += 1
    is_alone = is_layer & (keys_in_probe == 1) & (data.sample_weight > 0)
    found = {}
    for key, members in tiled.items():
        rows = np.unique(data.probe[members[is_alone[data.probe[members]]]])[:_MOST_PROBES]
        if len(rows) >= _LEAST_PROBES:
            own = members[np.isin(data.probe[members], rows)]
            probe = np.searchsorted(rows, data.probe[own])
            found[key] = _Layers(data.features_at(own), probe, data.ms[rows], data.sample_weight[rows])
    return found


def _padded_macs(layers: _Layers, tile: Tile) -> Array:
    return layers.total(f"tiled({tile.rows},{tile.columns},{tile.depth})")


def _microkernels(keys: list[KernelKey], timed: dict[KernelKey, _Layers]) -> dict[KernelKey, Microkernel]:
    """Of one family. A key has the family's tile, unless its own probes clearly show another."""
    if not timed:
        return {}
    others = {key: [layers.total(name) for name in _BESIDE_ARITHMETIC] for key, layers in timed.items()}

    def misfit(key: KernelKey, side: str, size: int) -> float:
        # A runtime may have kernels for the rows that are left over, and then pays for only part of a tile.
        sizes = (size, 1) if side == "rows" else (size,)
        macs = [_padded_macs(timed[key], tiles[key]._replace(**{side: each})) for each in sizes]
        return timed[key].regression([*macs, *others[key]])[1]

    common = USUAL_TILE
    tiles = dict.fromkeys(timed, common)
    for side, sizes in _SIDES.items():
        misfits = np.array([[misfit(key, side, size) for size in sizes] for key in timed])
        common = common._replace(**{side: _likeliest(sizes, misfits.sum(axis=0), getattr(common, side))})
        for key, own in zip(timed, misfits, strict=True):
            tiles[key] = tiles[key]._replace(**{side: _likeliest(sizes, own, getattr(common, side))})
    peaks = {key: np.quantile(_padded_macs(own, tiles[key]) / own.ms, _PEAK) / 1e6 for key, own in timed.items()}
    best = max(peaks.values())
    return {key: Microkernel(tiles.get(key, common), _rounded(peaks.get(key, best))) for key in keys}


def _likeliest(sizes: tuple[int, ...], misfits: Array, expected: int) -> int:
    return sizes[np.argmin(misfits + _CLEARLY_BETTER * np.not_equal(sizes, expected))]


def _caches(layers: _Layers) -> tuple[Cache, Cache, float | None]:
    """With the memory's bandwidth, if a step shows it. Each byte costs more as its matrix outgrows a cache."""
    size = layers.total("weight_bytes")
    fixed = [np.ones_like(size), layers.total("elements"), size]

    def regression(l2: float, l3: float) -> tuple[Array, float]:
        return layers.regression([*fixed, *(size * np.interp(size / cache, (0.7, 1.4), (0, 1)) for cache in (l2, l3))])

    def misfit(sizes: tuple[float, float]) -> float:
        unusual = np.log2(np.divide(sizes, (USUAL_MACHINE.l2.size_bytes, USUAL_MACHINE.l3.size_bytes)))
        return regression(*sizes)[1] + float(unusual @ unusual)

    # A step past the largest probes would leave its height open, and a far larger model's time with it.
    outgrown = [each for each in _L3_SIZES if each * _OUTGROWN <= size.max()] or _L3_SIZES[:1]
    l2, l3 = min((sizes for sizes in product(_L2_SIZES, outgrown) if sizes[1] >= 2 * sizes[0]), key=misfit)
    ms_per_byte = regression(l2, l3)[0][2:].cumsum()
    in_l2, in_l3, in_memory = (_rounded(1e-6 / ms) if ms > 1e-12 else None for ms in ms_per_byte)
    return Cache(round(l2), in_l2), Cache(round(l3), in_l3), in_memory if in_memory != in_l3 else None


def _rounded(rate: float) -> float:
    return float(f"{rate:.3g}")
