"""The ranges that activations are rounded within."""

import numpy as np

from edgemeter.formats.extras import need
from edgemeter.prepare.checking import Array
from edgemeter.prepare.repair.float_model import Key, key_of
from edgemeter.prepare.repair.observing import ACTIVATION_STEPS, Seen
from edgemeter.prepare.repair.repairing import Repaired
from edgemeter.prepare.repair.saturating import ANY
from edgemeter.prepare.repair.saturating import Range as Range

METHODS = ("minmax", "error", "percentile", "average", "entropy")

_PERCENTILE = 99.995  # at each end
_LEAST_VALUES = 1 << 15  # fewer say nothing of what is rare
_MASKED = 1e9  # what a mask adds to scores is at least this large
_SHARES = 0.85 ** np.arange(20)  # of each end of the widest range, that are tried
_CLIPPING_HARM = 8.0  # times rounding's, for the same squared error: peaks carry the signal, and all are cut one way


def is_mask(low: float, high: float) -> bool:
    """No 8 bits can hold such a value and the others too."""
    return not -_MASKED < low <= high < _MASKED


def ranges_of(repaired: Repaired, method: str) -> dict[Key, Range]:
    """By their error, the outputs keep their whole range: nothing after them softens a cut."""
    whole = set(map(key_of, repaired.model.graph.outputs)) if method == "error" else set()
    return {
        key: clipped(seen, "minmax" if key in whole else method, repaired.limits.get(key, ANY))
        for key, seen in repaired.seen.items()
    }


def clipped(seen: Seen, method: str, limits: Range = ANY) -> Range:
    """A range that may give up the rarest values. Those past `limits` are worth no more than the limits."""
    widest = seen.widest
    if method == "minmax" or is_mask(*widest):
        return widest
    if method == "error":
        return _least_error(seen, max(widest[0], limits[0]), min(widest[1], limits[1]))
    if method == "average":  # of each sample's own extremes, as LiteRT's quantizer has it by default
        return float(seen.lows.min(1).mean()), float(seen.highs.max(1).mean())
    values = seen.rows.ravel()
    if len(values) < _LEAST_VALUES or not np.ptp(values):
        return widest
    low, high = np.percentile(values, (100 - _PERCENTILE, _PERCENTILE)) if method == "percentile" else _entropy(values)
    return max(float(low), widest[0]), min(float(high), widest[1])


def _least_error(seen: Seen, low: float, high: float) -> Range:
    lows, highs = low * _SHARES, high * _SHARES
    rounded = np.count_nonzero(seen.rows) / seen.rows.size or 1  # zeros are exact
    rounding = rounded * ((highs - lows[:, None]) / ACTIVATION_STEPS) ** 2 / 12
    clipping = _clipping(seen, -seen.lows, -seen.rows, -lows)[:, None] + _clipping(seen, seen.highs, seen.rows, highs)
    at_low, at_high = np.unravel_index(np.argmin(rounding + _CLIPPING_HARM * clipping), rounding.shape)
    return float(lows[at_low]), float(highs[at_high])


def _clipping(seen: Seen, peaks: Array, rows: Array, ends: Array) -> Array:
    """The mean square that is cut off at each of `ends`, which fall. The peaks show the tail that drawn rows miss."""

    def cut(values: Array) -> Array:
        tail = np.sort(np.minimum(values[values > ends[-1]], ends[0])).astype(float)[::-1]
        counts = np.searchsorted(-tail, -ends)
        sums, squares = (np.r_[0, np.cumsum(each)][counts] for each in (tail, tail**2))
        return np.asarray(squares - 2 * ends * sums + counts * ends**2)

    return np.asarray(np.maximum(cut(rows) / rows.size, cut(peaks) / max(seen.size * len(peaks), peaks.size)))


def _entropy(values: Array) -> Range:
    """The range that loses the least information, as ONNX Runtime finds it."""
    collector = need("onnxruntime.quantization.calibrate", "calibration").HistogramCollector(
        "entropy", symmetric=False, num_bins=512, num_quantized_bins=ACTIVATION_STEPS, percentile=100, scenario="same"
    )
    collector.collect({"": [values]})
    low, high, *_ = collector.compute_collection_result()[""]
    return low, high
