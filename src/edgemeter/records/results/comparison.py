"""How the latency of a new model differs from that of its base."""

from typing import Literal

import msgspec

from edgemeter.records.doubts import Doubt
from edgemeter.records.results.shown import Shown
from edgemeter.records.setup import Setup


class Change(msgspec.Struct, frozen=True, kw_only=True):
    """Neighbouring kernels that only one model has, or that differ between the two."""

    name: str  # of the module that holds them
    op: str  # of the kernel that changed most
    kind: Literal["added", "removed", "changed"]
    base_ms: float
    new_ms: float
    kernels: int
    shape: tuple[int, ...] | None = None  # of that kernel's result


class Comparison(Shown, frozen=True, kw_only=True):
    base: str
    new: str
    base_ms: float
    new_ms: float
    ratio: float  # the new model's time over the base's
    ratio_low: float
    ratio_high: float
    verdict: Literal["faster", "same", "slower", "unsure"]
    changes: tuple[Change, ...]  # the largest first
    unchanged: int  # kernels
    setup: Setup
    predictor: str | None = None  # None: both were measured
    max_slower: float | None = None  # 0.1 for 10%
    passed: bool | None = None  # against that limit
    passed_reason: str | None = None
    doubts: tuple[Doubt, ...] = ()  # those in which the two models differ
    warnings: tuple[str, ...] = ()
