"""What the tensors of a float model hold on the samples, from one run on each."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from edgemeter.prepare.checking import Array
from edgemeter.prepare.repair.float_model import Key

ACTIVATION_STEPS = 255  # within a range, in 8 bits

_DRAWN_FROM = 32  # samples
_DRAWN = 8192  # values of each tensor, on each of those
_LEAST_ROWS = 8
_STRETCHES = 64  # stand in for the channels of a tensor that has none


class Seen(NamedTuple):
    """Each array has a column for each channel."""

    lows: Array  # a row for each sample
    highs: Array
    rows: Array  # drawn at random. With no channels, there is one column
    size: int  # of the tensor
    was_empty: bool = False  # on some sample
    smoothness: float = 0.0  # the correlation of a channel's values with those at the next place

    def scaled(self, factors: Array) -> "Seen":
        return self._replace(lows=self.lows * factors, highs=self.highs * factors, rows=self.rows * factors)

    def within(self, low: float, high: float) -> "Seen":
        lows, highs, rows = (each.clip(low, high) for each in (self.lows, self.highs, self.rows))
        return self._replace(lows=lows, highs=highs, rows=rows)

    @property
    def widest(self) -> tuple[float, float]:
        """With 0, which every range must hold."""
        return float(np.fmin.reduce(self.lows, None, initial=0)), float(np.fmax.reduce(self.highs, None, initial=0))

    @property
    def peaks(self) -> Array:
        """Each channel's largest magnitude on each sample."""
        return np.asarray(np.maximum(self.highs, -self.lows), float)

    @property
    def power(self) -> Array:
        """Each channel's mean square. The drawn rows may miss all of a sparse channel, and its peaks do not."""
        at_least = np.square(self.peaks).mean(0) * self.peaks.shape[1] / self.size
        return np.asarray(np.maximum(np.square(self.rows, dtype=float).mean(0), at_least))


def observe(runs: Iterable[Mapping[Key, Array]], count: int, axes: Mapping[Key, int]) -> dict[Key, Seen]:
    """`count` is that of the runs. `axes` has the channel axis of the tensors whose channels matter."""
    draw = np.random.default_rng(0)
    parts: dict[Key, tuple[list[Array], ...]] = defaultdict(lambda: ([], [], [], []))
    sizes: dict[Key, list[int]] = defaultdict(list)
    drawn_from = {index * count // _DRAWN_FROM for index in range(_DRAWN_FROM)}
    for index, tensors in enumerate(runs):
        for key, array in tensors.items():
            sizes[key].append(array.size)
            lows, highs, rows, beside = parts[key]
            if array.size:
                values = array if array.dtype == np.float32 else array.astype(np.float32)
                lows.append(_extremes(np.minimum, values, axes.get(key)))
                highs.append(_extremes(np.maximum, values, axes.get(key)))
                if index in drawn_from or not rows:
                    here, there = _rows(values, axes.get(key), draw)
                    rows.append(here)
                    beside.append(np.einsum("rc,rc->c", here, there, dtype=float))
    nothing = [np.zeros((1, 1), np.float32)]
    found = {}
    for key, own in parts.items():
        low, high, drawn, products = (np.vstack(each or nothing) for each in own)
        squares = np.einsum("rc,rc->c", drawn, drawn, dtype=float)
        smoothness = np.median(products.sum(0)[squares > 0] / squares[squares > 0]) if squares.any() else 0
        found[key] = Seen(low, high, drawn, max(*sizes[key], 1), 0 in sizes[key], float(np.clip(smoothness, 0, 0.99)))
    return found


def _extremes(pick: np.ufunc, array: Array, axis: int | None) -> Array:
    if axis is None:
        found = pick.reduceat(array.ravel(), np.arange(_STRETCHES) * array.size // _STRETCHES)
    else:
        found = pick.reduce(_by_channel(array, axis), (0, 2))
    if np.isnan(found).any():
        return _extremes(pick, np.where(np.isnan(array), np.float32(0), array), axis)
    return np.asarray(found)


def _by_channel(array: Array, axis: int) -> Array:
    """With three axes, of which the channels are the second."""
    return array.reshape(int(np.prod(array.shape[:axis])), array.shape[axis], -1)


def _rows(array: Array, axis: int | None, draw: np.random.Generator) -> tuple[Array, Array]:
    """Some places' values, and those of the places next to them."""
    values = array.reshape(-1, 1, 1) if axis is None else _by_channel(array, axis)
    outer, channels, inner = values.shape
    wanted = max(_DRAWN // channels, _LEAST_ROWS)
    places = draw.integers(outer * inner, size=wanted) if outer * inner > wanted else np.arange(outer * inner)
    nexts = (places + 1) % (outer * inner)
    here, there = (np.nan_to_num(values[each // inner, :, each % inner]) for each in (places, nexts))
    return here, there
