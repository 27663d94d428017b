"""Measuring on a device that may be hot, may throttle and may drop its link."""

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from itertools import groupby

import msgspec

from edgemeter.devices.cooling import cool_down
from edgemeter.devices.facts import abi_warning
from edgemeter.devices.transport import NoSpace
from edgemeter.records.errors import EdgemeterError, LinkError, UsageError
from edgemeter.records.results.measurement import Interrupted, Measurement
from edgemeter.timing.by_driver import measure_by_driver
from edgemeter.timing.drivers import open_driver
from edgemeter.timing.job import Job
from edgemeter.timing.protocol import AT_ONCE_REMOTELY, measure_jobs
from edgemeter.timing.replies import measure_reply
from edgemeter.timing.sustained import sustain

Result = Measurement | EdgemeterError


def measure_on_device(
    jobs: Sequence[Job],
    seconds: float,
    expected_yardstick_ms: float | None = None,
    on_progress: Callable[[float], None] | None = None,
) -> list[Result]:
    """One result for each job. They share a device, which is occupied."""
    device = jobs[0].target.device
    results: list[Result] = []

    def report(size: int, share: float) -> None:
        if on_progress:
            on_progress((len(results) + share * size) / len(jobs))

    def measure(group: list[Job], later: Sequence[Job]) -> list[Result]:
        found = device.retrying(partial(_group, group, seconds, expected_yardstick_ms, partial(report, len(group))))
        with suppress(LinkError):  # the next call connects again
            device.discard_files(_files(jobs) - _files(later[:AT_ONCE_REMOTELY]))
        return found

    for take_turns, alike in groupby(jobs, lambda job: job.target.uses_worker):
        waiting = list(alike)
        size = 1 if not take_turns or jobs[0].sustain_s else len(waiting) if device.is_local else AT_ONCE_REMOTELY
        for start in range(0, len(waiting), size):
            group = waiting[start : start + size]
            try:
                found = measure(group, jobs[len(results) + len(group) :])
                for index, (job, result) in enumerate(zip(group, found, strict=True)):
                    if isinstance(result, NoSpace) and len(group) > 1:  # it may fit without the others
                        (found[index],) = measure([job], ())
                results += found
            except KeyboardInterrupt as stop:
                raise Interrupted([*results, *getattr(stop, "measurements", ())]) from None
            except UsageError:
                raise
            except EdgemeterError as error:  # the device is lost; what was measured is kept
                return results + [error] * (len(jobs) - len(results))
    return results


def _files(jobs: Sequence[Job]) -> set[str]:
    return {os.path.abspath(path) for job in jobs for path in (job.graph.path, *job.files.values()) if path}


def _group(
    jobs: list[Job], seconds: float, yardstick_ms: float | None, report: Callable[[float], None]
) -> list[Result]:
    target = jobs[0].target
    is_sustained = bool(jobs[0].sustain_s)
    if target.runtime.is_estimate:
        return _by_driver(jobs[0], seconds, yardstick_ms)
    before, too_hot = (target.device.state(), None) if is_sustained else cool_down(target.device)
    report(0)
    if target.uses_worker:
        results = measure_jobs(jobs, seconds, yardstick_ms, None if is_sustained else report)
    else:
        results = _by_driver(jobs[0], seconds, yardstick_ms)
    if is_sustained and isinstance(results[0], Measurement):
        results = [sustain(jobs[0], results[0], report)]
    target.device.check_link()  # a clock pinned by a link that has since dropped is not pinned
    after = target.device.state()
    slowed = after.throttling(before, target.cpus)
    clocked = target.device.setup(target.cpus, before)

    def annotated(found: Measurement) -> Measurement:
        setup = msgspec.structs.replace(
            found.setup,
            temperature_c=before.temperature_c,
            frequency_khz=(found.setup if target.device.is_simulated else clocked).frequency_khz,
        )
        narrow = abi_warning(found.tool or "Python", setup.abi, setup.device_abi)
        notes = (
            *target.device.warnings,
            narrow,
            too_hot,
            slowed and f"the device was throttling: {slowed}; let it cool",
        )
        return msgspec.structs.replace(
            found,
            setup=setup,
            temperature_c=after.temperature_c,
            throttled=bool(slowed) if slowed or after.is_observable else None,
            throttling=slowed or None,
            warnings=(*found.warnings, *filter(None, notes)),
        )

    return [annotated(result) if isinstance(result, Measurement) else result for result in results]


def _by_driver(job: Job, seconds: float, yardstick_ms: float | None) -> list[Result]:
    try:
        with open_driver(job.target) as driver:
            if job.target.runtime.times_replies:
                return [measure_reply(driver, job, seconds, yardstick_ms)]
            return [measure_by_driver(driver, job, seconds)]
    except LinkError:
        raise
    except EdgemeterError as error:
        return [error]
