"""Building a predictor."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from edgemeter.api.farms.farm import device_list
from edgemeter.api.measuring import Request
from edgemeter.api.predictions.predictor import Predictor
from edgemeter.api.store import default_path
from edgemeter.devices.device import Device
from edgemeter.predictor.file import SUFFIX, check_predictor_output
from edgemeter.records.durations import seconds
from edgemeter.records.errors import UsageError
from edgemeter.records.files import StrPath, write_error
from edgemeter.runtimes.catalog import runtime_named
from edgemeter.runtimes.target import DEFAULT_TIMEOUT_S

if TYPE_CHECKING:
    from edgemeter.training.building import Progress

MIN_BUDGET_S = 10.0


def build(
    output: StrPath | None = None,
    *,
    device: str | Sequence[str] = "local",
    ray: str | None = None,
    runtime: str | None = None,
    delegate: str | None = None,
    threads: int = 1,
    cpus: str | Iterable[int] | None = None,
    binary: StrPath | None = None,
    frequency: str | int | None = None,
    budget: str | float = "10m",
    timeout: str | float = DEFAULT_TIMEOUT_S,
    keep_journal: bool = False,
    on_progress: Callable[["Progress"], None] | None = None,
) -> Predictor:
    """Measure generated probes for `budget`, and fit a predictor. An interrupted build resumes.

    With no `output`, the predictor is stored under the device's name. Several like devices pool their probes.
    """
    from edgemeter.training.building import build_predictor

    budget_s = seconds(budget, "--budget")
    if budget_s < MIN_BUDGET_S:
        raise UsageError("--budget", f"{budget} is too short to probe every op", f"Give at least {MIN_BUDGET_S:g}s")
    model_format = runtime_named(runtime).format if runtime else "tflite"
    request = Request(
        runtime=runtime, delegate=delegate, threads=threads, cpus=cpus, binary=binary, frequency=frequency
    )
    request, devices, report = replace(request, timeout=timeout), device_list(device), on_progress or (lambda _: None)
    if len(devices) > 1 or ray is not None:
        from edgemeter.api.farms.pooling import build_on_farm

        if output is None:
            raise UsageError("build", "a predictor of several devices has no name of its own", "Give -o FILE")
        check_predictor_output(output)
        stored = build_on_farm(devices, ray, request, model_format, budget_s, Path(output), report, keep_journal)
        return Predictor(Path(output).name.removesuffix(SUFFIX), stored)
    with Device(devices[0]).connected() as reached:
        target = request.target(reached, model_format)
        if output is None:
            output = default_path(target)
            try:
                output.parent.mkdir(parents=True, exist_ok=True)
            except OSError as error:
                raise write_error(output.parent, error) from error
        check_predictor_output(output)
        stored = build_predictor(target, budget_s, Path(output), report, keep_journal)
    return Predictor(Path(output).name.removesuffix(SUFFIX), stored)
