"""The parts of a whole job's result."""

from collections.abc import Iterable
from typing import Any

import msgspec


class StepTime(msgspec.Struct, frozen=True):
    name: str
    calls: int
    latency_ms: float  # of all its calls
    unit: str | None = None  # in a pipeline: the predictor or the delegate that it ran on


def step_times(steps: Iterable[tuple[str, int, float]]) -> tuple[StepTime, ...]:
    """From each step's name, calls and time for one call. Steps of one name become one."""
    found: dict[str, StepTime] = {}
    for name, calls, ms in steps:
        earlier = found.get(name) or StepTime(name, 0, 0.0)
        found[name] = StepTime(name, earlier.calls + calls, earlier.latency_ms + calls * ms)
    return tuple(found.values())


def audio_fields(latency_ms: float | None, audio_s: float | None) -> dict[str, Any]:
    """Of a Measurement or a Prediction."""
    factor = latency_ms / 1000 / audio_s if latency_ms and audio_s else None
    return {"audio_seconds": audio_s, "real_time_factor": factor}
