"""One predictor from the probes of several like devices."""

import time
import zlib
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path

import msgspec

from edgemeter.devices.device import Device
from edgemeter.devices.spec import name_of
from edgemeter.farms.farm import Farm, Task, open_farm
from edgemeter.measuring.request import Request
from edgemeter.predictor.file import PredictorFile, write_predictor
from edgemeter.records.errors import EdgemeterError
from edgemeter.training.building import Progress, find_header, probe_into
from edgemeter.training.drift import at_one_pace
from edgemeter.training.fit.journal_fit import fit_journal
from edgemeter.training.journal import Header, Journal

_SEEDS_EACH = 1 << 20
_WORTH_MOVING_S = 2.0


def build_on_farm(
    devices: Sequence[str],
    ray: str | None,
    request: Request,
    model_format: str,
    budget_s: float,
    output: Path,
    on_progress: Callable[[Progress], None],
    keep_journal: bool,
) -> PredictorFile:
    """Each device probes for the budget, into a journal of its own. The time that a lost one had left is shared."""
    started = time.monotonic()
    warnings: list[str] = []
    numbers = {device: zlib.crc32(device.encode()) for device in devices}
    paths = {device: output.absolute().with_name(f"{output.name}.{numbers[device]:08x}.journal") for device in devices}

    def report(stage: str) -> None:
        on_progress(Progress(stage, time.monotonic() - started, budget_s, None))

    with open_farm(devices, ray) as farm:
        report("finding fused ops")
        header = _agreed(farm, farm.each(lambda device: (_header, request, model_format, paths[device])))
        each_s = 0.0

        def probing(device: str) -> Task:
            return _probe, request, model_format, each_s, paths[device], header.rules, numbers[device] * _SEEDS_EACH

        while farm.devices:
            left_s = len(devices) * budget_s - sum(_spent(paths[device]) for device in farm.lost)
            if left_s / len(farm.devices) < each_s + _WORTH_MOVING_S:
                break
            each_s = left_s / len(farm.devices)
            warnings += (
                warning
                for found in farm.each(probing, lambda: report("timing test models")).values()
                for warning in found
            )
    if not farm.devices:
        raise [*farm.lost.values()][-1]
    report("fitting")
    warnings += (f"{name_of(device)} was lost, and the others took over its time" for device in farm.lost)
    with ExitStack() as stack:
        journals = [stack.enter_context(Journal(path)) for path in paths.values() if path.exists()]
        like = [each for each in journals if each.header and each.samples and not _unlike(each.header, header)]
        if not like:
            raise EdgemeterError(output, "no journal reached this folder", "Choose one that every node shares")
        stored = fit_journal(
            header, at_one_pace([each.samples for each in like]), model_format, list(dict.fromkeys(warnings))
        )
        write_predictor(output, stored := msgspec.structs.replace(stored, seconds=round(time.monotonic() - started, 1)))
        for journal in like:
            journal.is_spent = not keep_journal
    return stored


def _header(device: str, request: Request, model_format: str, path: Path) -> Header:
    with Device(device).connected() as reached:
        return find_header(request.target(reached, model_format), path)


def _probe(
    device: str,
    request: Request,
    model_format: str,
    budget_s: float,
    path: Path,
    rules: tuple[str, ...],
    first_seed: int,
) -> list[str]:
    with Device(device).connected() as reached, Journal(path) as journal:
        return probe_into(journal, request.target(reached, model_format), budget_s, lambda _: None, rules, first_seed)


def _spent(path: Path) -> float:
    if not path.exists():
        return 0.0
    with Journal(path) as journal:
        return journal.elapsed_s


def _unlike(a: Header, b: Header) -> list[str]:
    differences = a.setup.differences(msgspec.structs.replace(b.setup, device=None))
    return differences + (
        ["one has a fixed clock"] if (a.setup.frequency_khz is None) != (b.setup.frequency_khz is None) else []
    )


def _agreed(farm: Farm, headers: dict[str, Header]) -> Header:
    """The pool's header, which names no one device."""
    if not headers:
        raise [*farm.lost.values()][-1]
    first, *others = (headers[device] for device in farm.devices)
    for other in others:
        if differences := _unlike(first, other):
            cause = f"its setup is not that of {other.setup.device} ({'; '.join(differences)})"
            raise EdgemeterError(first.setup.device or "", cause, "Build a predictor for each")
    return msgspec.structs.replace(first, setup=msgspec.structs.replace(first.setup, device=None)) if others else first
