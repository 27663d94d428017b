"""The ratio of two models' latencies, how sure it is, and the verdict on it."""

import math
from collections.abc import Sequence
from typing import Literal

from edgemeter.diagnosis.changes import Match
from edgemeter.predictor.prediction import Prediction
from edgemeter.records.evaluation import Z90

_PART_SIGMA = 0.12  # by which a few kernels are predicted worse than a whole model
_RESIZED_SIGMA = 0.06  # of the ratio of one kernel's times at two sizes
_NO_CHANGE, _NARROW = 0.01, 0.08  # in the logarithm of the ratio


def predicted_reach(base: Prediction, new: Prediction, matches: Sequence[Match]) -> float:
    """Half the 90% interval of the ratio's logarithm. The errors of the kernels that both models have cancel."""
    changed = [each for each in matches if each.differs(0)]
    own = max(math.log(each.high_ms / each.low_ms) / 2 / Z90 for each in (base, new))
    before = sum(each.base.latency_ms for each in changed if each.base) / base.latency_ms
    after = sum(each.new.latency_ms for each in changed if each.new) / new.latency_ms
    retyped = (new.untimed_share or 0) - (base.untimed_share or 0)
    errors = math.hypot(own, _PART_SIGMA) * (after - before), max(_RESIZED_SIGMA, own / 2) * min(before, after), retyped
    return Z90 * math.hypot(*errors)


def verdict_on(ratio: float, reach: float) -> Literal["faster", "same", "slower", "unsure"]:
    if abs(math.log(ratio)) > max(reach, _NO_CHANGE):
        return "slower" if ratio > 1 else "faster"
    return "same" if reach <= _NARROW else "unsure"
