"""The ratio of two models' latencies, how sure it is, and the verdict on it."""

import math
from collections.abc import Sequence
from typing import Literal

from edgemeter.diagnosis.changes import Match
from edgemeter.predictor.prediction import Prediction
from edgemeter.records.results.evaluation import Z90

_PART_SIGMA = 0.12  # by which a few kernels are predicted worse than a whole model
_RESIZED_SIGMA = 0.06  # of the ratio of one kernel's times at two sizes
_NO_CHANGE, _NARROW = 0.01, 0.08  # in the logarithm of the ratio


def predicted_reach(base: Prediction, new: Prediction, matches: Sequence[Match]) -> float:
    """Half the 90% interval of the ratio's logarithm, doubts aside. The errors of kernels that both have cancel."""
    changed = [match for match in matches if match.differs(0)]
    own = max(map(_sigma, (base, new)))
    before = sum(each.base.latency_ms for each in changed if each.base) / base.latency_ms
    after = sum(each.new.latency_ms for each in changed if each.new) / new.latency_ms
    shifted = sum(match.gap_ms for match in matches if not match.differs(0)) / base.latency_ms
    of_added = math.hypot(own, _PART_SIGMA) * math.hypot(after - before, shifted)
    of_resized = max(_RESIZED_SIGMA, own / 2) * min(before, after)
    return Z90 * math.hypot(of_added, of_resized)


def _sigma(found: Prediction) -> float:
    plain_high_ms = found.high_ms - sum(doubt.rise_ms for doubt in found.doubts)
    return math.log(max(plain_high_ms / found.latency_ms, 1)) / Z90


def direction_of(ratio: float, low: float, high: float) -> Literal["faster", "same", "slower", "unsure"]:
    if not low <= 1 <= high and abs(math.log(ratio)) > _NO_CHANGE:
        return "slower" if ratio > 1 else "faster"
    return "same" if math.log(high / low) / 2 <= _NARROW else "unsure"
