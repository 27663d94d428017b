"""A kernel's time on more threads, from its time on the predictor's fewest."""

from typing import Annotated

import msgspec
import numpy as np

from edgemeter.lowering.rows import KernelKey
from edgemeter.predictor.features import Array
from edgemeter.records.results.evaluation import Evaluation

TERMS = ("calls", "serial_ms", "shared_ms", "parallel_ms")
# A runtime leaves a short kernel on one thread, and only a long one hides the cost of handing out its work.
_SERIAL_UP_TO_MS, _PARALLEL_FROM_MS = 0.02, 0.2

_Coefficient = Annotated[float, msgspec.Meta(ge=0, le=1e30)]


class Scaling(msgspec.Struct, frozen=True, kw_only=True):
    threads: Annotated[int, msgspec.Meta(ge=2, le=1024)]
    yardstick_ms: Annotated[float, msgspec.Meta(gt=0, le=1e9)]
    spread: Annotated[float, msgspec.Meta(ge=0, le=10)]
    validation: Evaluation | None
    kinds: dict[KernelKey, tuple[_Coefficient, _Coefficient, _Coefficient, _Coefficient]]  # one for each term


def terms(ms: Array) -> Array:
    """One row for each of TERMS. All but the first add up to `ms`."""
    serial = np.minimum(ms, _SERIAL_UP_TO_MS)
    parallel = np.maximum(ms - _PARALLEL_FROM_MS, 0)
    return np.array([np.ones_like(ms), serial, ms - serial - parallel, parallel])
