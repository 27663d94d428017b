"""Building a predictor."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from edgemeter.devices.device import DEFAULT_TIMEOUT_S, Device
from edgemeter.farms.farm import device_list
from edgemeter.formats.catalog import USUAL_FORMAT
from edgemeter.formats.input_shapes import InputShapes, with_dims
from edgemeter.measuring.references import as_list
from edgemeter.measuring.request import Request
from edgemeter.predicting.predictor import Predictor
from edgemeter.predictor.file import SUFFIX, check_predictor_output
from edgemeter.records.durations import seconds
from edgemeter.records.errors import UsageError
from edgemeter.records.files import StrPath, write_error
from edgemeter.runtimes.catalog import native_runtime, runtime_named
from edgemeter.runtimes.loading import Model, load_graph
from edgemeter.training.store import default_path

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
    threads: int | Iterable[int] = 1,
    cpus: str | Iterable[int] | None = None,
    binary: StrPath | None = None,
    frequency: str | int | None = None,
    budget: str | float = "10m",
    timeout: str | float = DEFAULT_TIMEOUT_S,
    keep_journal: bool = False,
    models: Iterable[Model] = (),
    input_shapes: InputShapes | None = None,
    dims: Mapping[str, int] | None = None,
    signature: str | None = None,
    on_progress: Callable[["Progress"], None] | None = None,
) -> Predictor:
    """Measure generated probes for `budget`, and fit a predictor. An interrupted build resumes.

    With no `output`, the predictor is stored under the device's name. Several like devices pool their probes.
    One predictor serves several counts of `threads`. With `models`, most probes are like their kernels, but they
    are never run.
    """
    from edgemeter.training.building import build_predictor

    budget_s = seconds(budget, "--budget")
    if budget_s < MIN_BUDGET_S:
        raise UsageError("--budget", f"{budget} is too short to time every op", f"Give at least {MIN_BUDGET_S:g}s")
    counts = sorted(set(threads)) if isinstance(threads, Iterable) else [threads]
    if not counts or not 1 <= counts[0] <= counts[-1] <= 1024:
        raise UsageError("--threads", f"{threads} is out of range", "Use 1 to 1024")
    graphs = [load_graph(each, with_dims(input_shapes, dims), signature) for each in as_list(models)]
    chosen = runtime_named(runtime) if runtime else next(filter(None, (native_runtime(g.format) for g in graphs)), None)
    if graphs and chosen and chosen.times_replies:
        raise UsageError("--for", f"a build for {chosen.name} always times every kind of layer", "Leave out --for")
    model_format, read = chosen.format if chosen else USUAL_FORMAT, [path for g in graphs for path in g.source_files()]
    request = Request(
        runtime=runtime, delegate=delegate, threads=counts[0], cpus=cpus, binary=binary, frequency=frequency
    )
    request, devices, report = replace(request, timeout=timeout), device_list(device), on_progress or (lambda _: None)
    if len(devices) > 1 or ray is not None:
        from edgemeter.farms.pooling import build_on_farm

        if output is None:
            raise UsageError("build", "a predictor of several devices has no name of its own", "Give -o FILE")
        if graphs or counts[1:]:
            cause = "--for and a list of --threads work on one device only"
            raise UsageError("build", cause, "Give one --device, and no --ray")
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
        check_predictor_output(output, read)
        if counts[1:] and target.uses_worker and not target.runtime.worker_sets_threads:
            raise UsageError("--threads", f"{target.runtime.name} chooses its own threads", "Leave out --threads")
        stored = build_predictor(target, budget_s, Path(output), report, keep_journal, counts[1:], graphs)
    return Predictor(Path(output).name.removesuffix(SUFFIX), stored)
