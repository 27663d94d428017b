"""A model's peak memory, from the amounts of data that it holds."""

import math
from collections.abc import Mapping
from typing import Annotated

import msgspec

from edgemeter.records.evaluation import Z90


class MemoryModel(msgspec.Struct, frozen=True, kw_only=True):
    """MB = sum(coefficient * amount). A coefficient says how many copies of that amount the runtime holds."""

    samples: int
    spread: Annotated[float, msgspec.Meta(ge=0, le=10)]  # of the logarithm
    coefficients: dict[str, Annotated[float, msgspec.Meta(ge=0, le=1e30)]]

    def estimate(self, amounts: Mapping[str, float]) -> tuple[float, float, float]:
        """With the ends of its interval."""
        total = sum(value * amounts[name] for name, value in self.coefficients.items())
        reach = math.exp(Z90 * self.spread)
        return total, total / reach, total * reach
