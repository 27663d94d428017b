"""Running a model for minutes with no pause, to see what heat does to it."""

import time
from collections.abc import Callable
from statistics import median
from typing import Any

from msgspec.structs import replace

from edgemeter.records.results.measurement import Interrupted, Measurement, Moment
from edgemeter.runtimes.driver import Driver, Runs
from edgemeter.timing.drivers import open_driver
from edgemeter.timing.job import Job
from edgemeter.timing.replies import reply_ms

_STRETCHES, _SHORTEST_S, _LONGEST_S = 60, 0.05, 10.0
_AT_EACH_END = 0.1  # of the stretches


def sustain(job: Job, found: Measurement, report: Callable[[float], None]) -> Measurement:
    """`found` is the usual measurement, which was just made. The device is only read between two stretches."""
    device, moments = job.target.device, list[Moment]()
    try:
        with open_driver(job.target) as driver:
            stretch = _stretch_of(driver, job, min(max(job.sustain_s / _STRETCHES, _SHORTEST_S), _LONGEST_S))
            start = time.monotonic()
            while len(moments) < 2 or moments[-1].seconds < job.sustain_s:
                latency_ms, state = stretch(), device.state()
                khz = max((policy.khz("scaling_cur_freq") or 0 for policy in state.of(job.target.cpus)), default=0)
                moments.append(Moment(time.monotonic() - start, latency_ms, khz / 1000 or None, state.temperature_c))
                report(min(moments[-1].seconds / job.sustain_s, 1))
    except KeyboardInterrupt:
        raise Interrupted([_with(found, moments) if moments else found]) from None
    return _with(found, moments)


def _stretch_of(driver: Driver[Any], job: Job, seconds: float) -> Callable[[], float]:
    model = driver.load(job.model)
    if job.target.runtime.times_replies:
        return lambda: reply_ms(driver, model, job)
    runs = Runs(1, seconds, pace_ms=job.pace_ms)
    return lambda: driver.time(model, runs).latency_ms or 0.0


def _with(found: Measurement, moments: list[Moment]) -> Measurement:
    count = max(round(_AT_EACH_END * len(moments)), 1)
    start_ms, end_ms = (median(each.latency_ms for each in own) for own in (moments[:count], moments[-count:]))
    return replace(found, sustained_start_ms=start_ms, sustained_ms=end_ms, timeline=tuple(moments))
