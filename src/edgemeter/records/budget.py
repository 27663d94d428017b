"""Whether a latency or a peak of memory meets a budget. Every gate and ranking takes its verdict from here."""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple, get_args

from edgemeter.records.durations import ms
from edgemeter.records.errors import UsageError

Verdict = Literal["fits", "close", "unproven", "over"]  # from best to worst

MISSED: tuple[Verdict, ...] = ("unproven", "over")
DEFAULT_PERCENTILE = 99.0
MAX_UNTIMED_SHARE = 0.25


class Judgement(NamedTuple):
    verdict: Verdict
    verdict_reason: str


def check_budget(max_ms: float | None, percentile: float | None = None, max_mb: float | None = None) -> None:
    if max_mb is not None and not 0 < max_mb < math.inf:
        raise UsageError("--max-mb", f"{max_mb} is not a budget", "Give a positive number of megabytes")
    if max_ms is not None and not 0 < max_ms < math.inf:
        raise UsageError("--max-ms", f"{max_ms} is not a budget", "Give a positive number of milliseconds")
    if percentile is not None and not 0 <= percentile <= 100:
        raise UsageError("--percentile", f"{percentile} is out of range", "Use 0 to 100")
    if percentile is not None and max_ms is None:
        raise UsageError("--percentile", "there is no limit to compare it with", "Give --max-ms too")


def judge_prediction(
    max_ms: float, latency_ms: float, high_ms: float, untimed_share: float, unsupported: Sequence[str]
) -> Judgement:
    """The time of kernels that were never timed can be wrong a hundredfold, either way."""
    is_doubtful = untimed_share >= MAX_UNTIMED_SHARE
    if latency_ms * (1 - untimed_share if is_doubtful else 1) > max_ms:
        return Judgement("over", f"{ms(latency_ms)} is over {max_ms:g} ms")
    if unsupported:
        return Judgement("unproven", f"{max_ms:g} ms is unproven while {', '.join(unsupported)} has no estimate")
    if is_doubtful:
        cause = (
            f"{untimed_share:.0%} of the predicted {ms(latency_ms)} is in kinds of layer that the predictor never timed"
        )
        return Judgement("unproven", f"{max_ms:g} ms is unproven: {cause}; measure the model")
    if high_ms > max_ms:
        return Judgement("close", f"the budget of {max_ms:g} ms lies inside the interval; measure to be sure")
    return Judgement("fits", f"the whole interval is within {max_ms:g} ms")


def judge_speed(
    min_per_s: float, per_s: float | None, low: float | None, untimed_share: float = 0, unsupported: Sequence[str] = ()
) -> Judgement:
    """Of decoding. It is the verdict on the time of one token."""
    wanted = f"{min_per_s:g} tokens/s"
    if per_s is None or low is None:
        return Judgement("unproven", f"{wanted} is unproven: no new token was timed")
    verdict, reason = judge_prediction(1000 / min_per_s, 1000 / per_s, 1000 / low, untimed_share, unsupported)
    reasons = {
        "over": f"{per_s:.3g} tokens/s is under {min_per_s:g}",
        "unproven": f"{wanted}{reason[reason.find(' is unproven') :]}",
        "close": f"{wanted} lies inside the interval; measure to be sure",
    }
    return Judgement(verdict, reasons.get(verdict, f"{per_s:.3g} tokens/s reaches {min_per_s:g}"))


def judge_measurement(max_ms: float, percentile: float, time_ms: float | None) -> Judgement:
    """`time_ms` is that percentile of the runs, if it is known."""
    if time_ms is None:
        return Judgement("unproven", f"{max_ms:g} ms is unproven: the tool gave neither p{percentile:g} nor a maximum")
    if time_ms > max_ms:
        return Judgement("over", f"p{percentile:g} is {ms(time_ms)}, over {max_ms:g} ms")
    return Judgement("fits", f"p{percentile:g} is {ms(time_ms)}, within {max_ms:g} ms")


def judge_predicted_memory(
    max_mb: float, peak_mb: float | None, high_mb: float | None, unsupported: Sequence[str]
) -> Judgement:
    if peak_mb is None or high_mb is None:
        cause = "the predictor has no data on memory; make one that does with `edgemeter build`, or measure the model"
        return Judgement("unproven", f"{max_mb:g} MB is unproven: {cause}")
    if peak_mb > max_mb:
        return Judgement("over", f"{peak_mb:.1f} MB is over {max_mb:g} MB")
    if unsupported:
        return Judgement("unproven", f"{max_mb:g} MB is unproven while {', '.join(unsupported)} is not counted")
    if high_mb > max_mb:
        return Judgement("close", f"the budget of {max_mb:g} MB lies inside the interval; measure to be sure")
    return Judgement("fits", f"the whole interval is within {max_mb:g} MB")


def judge_measured_memory(max_mb: float, peak_mb: float | None) -> Judgement:
    if peak_mb is None:
        return Judgement("unproven", f"{max_mb:g} MB is unproven: this device or tool reports no peak memory")
    if peak_mb > max_mb:
        return Judgement("over", f"the peak is {peak_mb:.1f} MB, over {max_mb:g} MB")
    return Judgement("fits", f"the peak is {peak_mb:.1f} MB, within {max_mb:g} MB")


def worst(judgements: Sequence[Judgement]) -> Judgement:
    """With the reason of each that has the worst verdict."""
    verdict = max((each.verdict for each in judgements), key=get_args(Verdict).index)
    return Judgement(verdict, "; ".join(each.verdict_reason for each in judgements if each.verdict == verdict))
