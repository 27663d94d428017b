"""A model's peak memory, from the amounts of data that it holds."""

import math
from collections.abc import Mapping
from typing import Annotated

import msgspec

from edgemeter.records.quantities import Estimate
from edgemeter.records.results.evaluation import Z90

SLACK_MB = 5.0  # a small model's peak is off by a few MB, and not by a share of itself


class MemoryModel(msgspec.Struct, frozen=True, kw_only=True):
    """MB = sum(coefficient * amount). A coefficient says how many copies of that amount the runtime holds."""

    samples: int
    spread: Annotated[float, msgspec.Meta(ge=0, le=10)]  # of the logarithm of the peak plus SLACK_MB
    coefficients: dict[str, Annotated[float, msgspec.Meta(ge=0, le=1e30)]]

    def estimate(self, amounts: Mapping[str, float]) -> Estimate:
        total = sum(value * amounts[name] for name, value in self.coefficients.items())
        reach = math.exp(Z90 * self.spread)
        return Estimate(total, max((total + SLACK_MB) / reach - SLACK_MB, 0), (total + SLACK_MB) * reach - SLACK_MB)
