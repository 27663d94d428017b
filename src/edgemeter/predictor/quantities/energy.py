"""The energy of one run. A device's power varies little from model to model, so it follows from the time."""

import math
from typing import Annotated

import msgspec

from edgemeter.lowering.rows import KernelKey
from edgemeter.records.quantities import Estimate
from edgemeter.records.results.evaluation import Z90

_Watts = Annotated[float, msgspec.Meta(gt=0, le=1e9)]
_INTEGERS = frozenset(("int8", "uint8", "int16", "qdq", "dynamic"))


class EnergyModel(msgspec.Struct, frozen=True, kw_only=True):
    """mJ = W * ms, with one power for kernels in float and one for those in integers."""

    samples: int
    spread: Annotated[float, msgspec.Meta(ge=0, le=10)]  # of the logarithm of the power
    float_watts: _Watts
    integer_watts: _Watts
    includes: str | None = None  # what was on the meter

    def slowed(self, factor: float) -> "EnergyModel":
        """For a clock at which a run takes `factor` times as long."""
        watts = {"float_watts": self.float_watts / factor, "integer_watts": self.integer_watts / factor}
        return msgspec.structs.replace(self, **watts)

    def estimate(self, ms: Estimate, integer_share: float) -> Estimate:
        watts = self.float_watts + integer_share * (self.integer_watts - self.float_watts)
        reach = Z90 * self.spread
        down = math.hypot(math.log(ms.value / ms.low), reach) if ms.low > 0 else math.inf
        up = math.hypot(math.log(ms.high / ms.value), reach)
        mj = watts * ms.value
        return Estimate(mj, mj * math.exp(-down), mj * math.exp(up))


def is_integer(key: KernelKey) -> bool:
    return key.precision in _INTEGERS
