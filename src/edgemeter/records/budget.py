"""Whether a latency, a peak of memory or an energy meets a budget. Every verdict comes from here."""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple, get_args

from edgemeter.records.arguments import flag_of
from edgemeter.records.doubts import Doubt, of_kind
from edgemeter.records.errors import UsageError
from edgemeter.records.quantities import QUANTITIES, Estimate, Quantity

Verdict = Literal["fits", "close", "unproven", "over"]  # from best to worst

MISSED: tuple[Verdict, ...] = ("unproven", "over")
DEFAULT_PERCENTILE = 99.0
_DOUBTFUL_RISE = 0.25  # of an estimate. If doubts can add that much, a budget inside the interval is unproven


class Judgement(NamedTuple):
    verdict: Verdict
    verdict_reason: str


class Budget(NamedTuple):
    """The limits that a result is judged against. `percentile` is of a measurement's runs."""

    max_ms: float | None = None
    max_mb: float | None = None
    min_tokens_per_s: float | None = None
    percentile: float | None = None
    max_mj: float | None = None
    min_fps: float | None = None

    @property
    def tightest_ms(self) -> float | None:
        """Of the limit on latency and the time of one frame."""
        frame_ms = self.min_fps and 1000 / self.min_fps
        return min(filter(None, (self.max_ms, frame_ms)), default=None)

    def in_ms(self) -> "Budget":
        """With its frame rate as the limit on latency that it comes to."""
        return self._replace(max_ms=self.tightest_ms, min_fps=None)

    def limits(self) -> list[tuple[Quantity, float]]:
        return [(quantity, limit) for quantity in QUANTITIES if (limit := getattr(self, quantity.limit)) is not None]

    def checked(self) -> "Budget":
        for quantity, limit in self.limits():
            if not 0 < limit < math.inf:
                fix = f"Give a positive number of {quantity.unit}"
                raise UsageError(flag_of(quantity.limit), f"{limit} is not a budget", fix)
        if self.min_fps is not None and not 0 < self.min_fps < math.inf:
            raise UsageError(
                "--min-fps", f"{self.min_fps} is not a budget", "Give a positive number of frames a second"
            )
        if self.percentile is not None and not 0 <= self.percentile <= 100:
            raise UsageError("--percentile", f"{self.percentile} is out of range", "Use 0 to 100")
        if self.percentile is not None and self.tightest_ms is None:
            raise UsageError("--percentile", "there is no limit to compare it with", "Give --max-ms or --min-fps too")
        return self


NO_BUDGET = Budget()


class Wording(NamedTuple):
    """How the reason for a verdict speaks of one quantity."""

    limit: str
    over: str
    fits: str


def is_doubtful(value: float, doubts: Sequence[Doubt]) -> bool:
    """Whether the doubts that have a bound outweigh the estimate's own error."""
    return sum(doubt.rise_ms for doubt in doubts) >= _DOUBTFUL_RISE * value


def judge(limit: float, value: float, high: float, doubts: Sequence[Doubt], wording: Wording) -> Judgement:
    """`high` is the upper end of the interval, with what the doubts add. Their times are in the unit of `value`."""
    if failures := of_kind("certain", doubts):
        return Judgement("over", failures[0].message)
    is_rough = is_doubtful(value, doubts)
    least = value - sum(doubt.fall_ms for doubt in doubts) if is_rough else value
    if least > limit:
        return Judgement("over", wording.over)
    if unbounded := of_kind("unbounded", doubts):
        return _unproven(wording.limit, unbounded[0].message)
    if high <= limit:
        return Judgement("fits", wording.fits)
    if is_rough:
        return _unproven(wording.limit, _gravest(doubts).message)
    return Judgement("close", f"the budget of {wording.limit} lies inside the interval; measure to be sure")


def judge_predicted(
    quantity: Quantity, most: float, estimate: Estimate | None, latency_ms: float, doubts: Sequence[Doubt]
) -> Judgement:
    limit = f"{most:g} {quantity.unit}"
    if estimate is None:
        fix = f"use one that has, or fit one to a table with the column `{quantity.keys[0]}`"
        return _unknown(limit, f"the predictor has no data on {quantity.name}; {fix}", doubts)
    over = f"{quantity.shown(estimate.value)} is over {limit}"
    wording = Wording(limit, over, f"the whole interval is within {limit}")
    if quantity.is_peak:  # a bound is of the time, which a peak does not follow
        return judge(most, estimate.value, estimate.high, [d for d in doubts if d.kind != "bounded"], wording)
    to_ms = latency_ms / estimate.value
    return judge(most * to_ms, latency_ms, estimate.high * to_ms, doubts, wording)


def judge_frame_rate(min_fps: float, fps: float | None, high_ms: float, doubts: Sequence[Doubt]) -> Judgement:
    limit = f"{min_fps:g} fps"
    if fps is None:
        return _unknown(limit, "a language model has no frames; use --min-tokens-per-s", doubts)
    wording = Wording(limit, f"{fps:.3g} fps is under {min_fps:g}", f"the whole interval reaches {limit}")
    return judge(1000 / min_fps, 1000 / fps, high_ms, doubts, wording)


def judge_measured(
    quantity: Quantity, most: float, what: str, value: float | None, doubts: Sequence[Doubt]
) -> Judgement:
    """`what` names the figure, as "p99" or "the peak" does."""
    limit = f"{most:g} {quantity.unit}"
    if value is None:
        return _unknown(limit, f"this device or tool does not report {what} of the {quantity.name}", doubts)
    figure = f"{what} is {quantity.shown(value)}"
    return judge(most, value, value, doubts, Wording(limit, f"{figure}, over {limit}", f"{figure}, within {limit}"))


def judge_speed(
    min_per_s: float, tokens: int | None, per_s: float | None, low: float | None, doubts: Sequence[Doubt]
) -> Judgement:
    """Of decoding. It is the verdict on the time of all the new tokens."""
    limit = f"{min_per_s:g} tokens/s"
    if not tokens or per_s is None or low is None:
        return _unknown(limit, "no new token is generated", doubts)
    wording = Wording(
        limit, f"{per_s:.3g} tokens/s is under {min_per_s:g}", f"{per_s:.3g} tokens/s reaches {min_per_s:g}"
    )
    limit_ms, decode_ms, high_ms = (1000 * tokens / speed for speed in (min_per_s, per_s, low))
    return judge(limit_ms, decode_ms, high_ms, [doubt for doubt in doubts if doubt.phase in (None, "decode")], wording)


def judge_change(max_slower: float, ratio: float, worst_ratio: float, doubts: Sequence[Doubt]) -> Judgement:
    """Of a new model against its base. `doubts` are those in which the two differ, and they give `worst_ratio`."""
    limit = f"the limit of {100 * max_slower:g}%"
    over = f"it is {ratio - 1:.1%} slower, which is over {limit}"
    grave = [doubt for doubt in doubts if doubt.kind != "bounded"]
    found = judge(1 + max_slower, ratio, ratio, grave, Wording(limit, over, f"it is within {limit}"))
    if found.verdict == "fits" and worst_ratio > 1 + max_slower:
        return _unproven(limit, _gravest(doubts).message)
    return found


def _unknown(limit: str, cause: str, doubts: Sequence[Doubt]) -> Judgement:
    if failures := of_kind("certain", doubts):
        return Judgement("over", failures[0].message)
    return _unproven(limit, cause)


def _unproven(limit: str, cause: str) -> Judgement:
    return Judgement("unproven", f"{limit} is unproven: {cause}")


def _gravest(doubts: Sequence[Doubt]) -> Doubt:
    return max(doubts, key=lambda doubt: doubt.rise_ms)


def rank(verdict: Verdict) -> int:
    """The best has the lowest."""
    return get_args(Verdict).index(verdict)


def best(judgements: Sequence[Judgement]) -> Judgement:
    return min(judgements, key=lambda each: rank(each.verdict))


def worst(judgements: Sequence[Judgement]) -> Judgement:
    """With the reason of each that has the worst verdict."""
    verdict = max((judgement.verdict for judgement in judgements), key=rank)
    return Judgement(verdict, "; ".join({each.verdict_reason: None for each in judgements if each.verdict == verdict}))
