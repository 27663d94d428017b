"""The ranges that activations are rounded within."""

from collections.abc import Iterable, Mapping

import numpy as np

from edgemeter.formats.extras import need
from edgemeter.prepare.checking import Array

METHODS = ("minmax", "percentile", "average", "entropy")
CLIPPING_SAMPLES = 32

Range = tuple[float, float]

_PERCENTILE = 99.995  # at each end
_VALUES = 1 << 15  # of each tensor and sample, from which a distribution is taken
_MASKED = 1e9  # what a mask adds to scores is at least this large


def is_mask(low: float, high: float) -> bool:
    """No 8 bits can hold such a value and the others too."""
    return not -_MASKED < low <= high < _MASKED


def clipped(widest: Mapping[str, Range], runs: Iterable[Mapping[str, Array]], method: str) -> dict[str, Range]:
    """Narrower ranges, which give up the rarest values. `runs` has the tensors' values on each of some samples."""
    draw = np.random.default_rng(0)
    pooled: dict[str, list[Array]] = {}
    for tensors in runs:
        for name, array in tensors.items():
            if name in widest and array.size and not is_mask(*widest[name]):
                values = np.array([array.min(), array.max()]) if method == "average" else array.ravel()
                pooled.setdefault(name, []).append(
                    draw.choice(values, _VALUES) if len(values) > _VALUES else values.copy()
                )
    found = dict(widest)
    for name, parts in pooled.items():
        values = np.concatenate(parts)
        if method == "average":  # of each sample's own extremes, as LiteRT's quantizer has it by default
            found[name] = float(values[::2].mean()), float(values[1::2].mean())
        elif len(values) >= _VALUES and np.ptp(values):  # fewer say nothing of what is rare
            low, high = (
                np.percentile(values, (100 - _PERCENTILE, _PERCENTILE)) if method == "percentile" else _entropy(values)
            )
            found[name] = max(float(low), widest[name][0]), min(float(high), widest[name][1])
    return found


def _entropy(values: Array) -> Range:
    """The range that loses the least information, as ONNX Runtime finds it."""
    collector = need("onnxruntime.quantization.calibrate", "calibration").HistogramCollector(
        "entropy", symmetric=False, num_bins=512, num_quantized_bins=255, percentile=100, scenario="same"
    )
    collector.collect({"": [values]})
    low, high, *_ = collector.compute_collection_result()[""]
    return low, high
