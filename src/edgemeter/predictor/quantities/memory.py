"""A model's peak memory, from the amounts of data that it holds."""

import math
from collections.abc import Mapping
from typing import Annotated

import msgspec

from edgemeter.records.quantities import Estimate
from edgemeter.records.results.evaluation import Z90
from edgemeter.records.runtimes import (
    ARENA_HABITS,
    OTHER_HABITS,
    facts_named,
    is_microcontroller,
    memory_habits,
    processor_of,
)
from edgemeter.records.setup import Setup

SLACK_MB = 5.0  # a small model's peak is off by a few MB, and not by a share of itself
MICRO_SLACK_MB = 1 / 256
EXACT = {"state": 1.0}  # probes have too little of it to tell, and a long context has a great deal
_ARENA_SIGMA = 0.1
_KNOWN_HABITS_SIGMA = 0.3
_OTHER_HABITS_SIGMA = 0.65
_IN_16_BITS = {"weights": 1.0, "other_constants": 1.0, "live_tensors": 0.75}  # as accelerators hold floats


class MemoryModel(msgspec.Struct, frozen=True, kw_only=True):
    """MB = sum(coefficient * amount). A coefficient says how many copies of that amount the runtime holds."""

    samples: int
    spread: Annotated[float, msgspec.Meta(ge=0, le=10)]  # of the logarithm of the peak plus `slack_mb`
    coefficients: dict[str, Annotated[float, msgspec.Meta(ge=0, le=1e30)]]
    runtime_mb: Annotated[float, msgspec.Meta(ge=0, le=1e9)] | None = None  # that it takes at its first model, besides
    slack_mb: Annotated[float, msgspec.Meta(ge=0, le=1e9)] = SLACK_MB

    def estimate(self, amounts: Mapping[str, float]) -> Estimate:
        total = sum([value * amounts[name] for name, value in self.coefficients.items()])
        reach = math.exp(Z90 * self.spread)
        slack = self.slack_mb
        return Estimate(total, max((total + slack) / reach - slack, 0.0), (total + slack) * reach - slack)


class UsualMemory(MemoryModel, frozen=True, kw_only=True):
    """For a predictor that measured no memory. An accelerator's driver may hold `context_mb` more."""

    context_mb: float

    def estimate(self, amounts: Mapping[str, float]) -> Estimate:
        value, low, high = super().estimate(amounts)
        return Estimate(value, low, high + self.context_mb)


def runtime_memory(model: MemoryModel | None, setup: Setup) -> float | None:
    """As it was measured, or else as is usual for the runtime on a CPU."""
    if model and model.runtime_mb is not None:
        return model.runtime_mb
    return facts_named(setup.runtime).own_mb if processor_of(setup) == "cpu" else None


def usual_memory(setup: Setup, *, is_for_language: bool) -> UsualMemory:
    if is_microcontroller(setup):
        spread = _ARENA_SIGMA if facts_named(setup.runtime).has_arena else _KNOWN_HABITS_SIGMA
        return UsualMemory(samples=0, spread=spread, coefficients=ARENA_HABITS, slack_mb=MICRO_SLACK_MB, context_mb=0)
    is_on_cpu = processor_of(setup) in ("cpu", None)
    habits = memory_habits(setup, is_for_language=is_for_language) if is_on_cpu or is_for_language else None
    return UsualMemory(
        samples=0,
        spread=_KNOWN_HABITS_SIGMA if habits else _OTHER_HABITS_SIGMA,
        coefficients=(habits or OTHER_HABITS | ({} if is_on_cpu else _IN_16_BITS)) | EXACT,
        context_mb=0 if is_on_cpu else facts_named(setup.runtime).context_mb,
    )
