"""Building a predictor."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from edgemeter.devices.device import Device
from edgemeter.farms.farm import device_list
from edgemeter.formats.catalog import USUAL_FORMAT
from edgemeter.graph.model import Graph
from edgemeter.measuring.request import Request
from edgemeter.predicting.predictor import Predictor
from edgemeter.predictor.file import SUFFIX, check_predictor_output
from edgemeter.records.durations import seconds
from edgemeter.records.errors import UsageError
from edgemeter.records.files import StrPath, write_error
from edgemeter.runtimes.catalog import native_runtime, runtime_named
from edgemeter.training.building import Progress, build_predictor
from edgemeter.training.store import default_path

MIN_BUDGET_S = 10.0


def build(
    output: StrPath | None,
    request: Request,
    budget: str | float,
    threads: int | Iterable[int],
    device: str | Sequence[str] = "local",
    ray: str | None = None,
    keep_journal: bool = False,
    graphs: Iterable[Graph] = (),
    on_progress: Callable[[Progress], None] | None = None,
) -> Predictor:
    """`graphs` are the models that it is for."""
    budget_s = seconds(budget, "--budget")
    if budget_s < MIN_BUDGET_S:
        raise UsageError("--budget", f"{budget} is too short to time every op", f"Give at least {MIN_BUDGET_S:g}s")
    counts = sorted(set(threads)) if isinstance(threads, Iterable) else [threads]
    if not counts or not 1 <= counts[0] <= counts[-1] <= 1024:
        raise UsageError("--threads", f"{threads} is out of range", "Use 1 to 1024")
    graphs = list(graphs)
    natives = filter(None, (native_runtime(graph.format) for graph in graphs))
    chosen = runtime_named(request.runtime) if request.runtime else next(natives, None)
    if graphs and chosen and chosen.times_replies:
        raise UsageError("--for", f"a build for {chosen.name} always times every kind of layer", "Leave out --for")
    if chosen and chosen.is_estimate:
        fix = f"Run `edgemeter measure MODEL --runtime {chosen.name}`, which needs no device"
        raise UsageError("--runtime", f"{chosen.name} gives estimates of its own", fix)
    model_format = chosen.format if chosen else USUAL_FORMAT
    request = replace(request, threads=counts[0])
    devices = device_list(device)
    report = on_progress or (lambda _: None)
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
        check_predictor_output(output, [path for graph in graphs for path in graph.source_files()])
        if counts[1:] and target.uses_worker and not target.runtime.worker_sets_threads:
            raise UsageError("--threads", f"{target.runtime.name} chooses its own threads", "Leave out --threads")
        stored = build_predictor(target, budget_s, Path(output), report, keep_journal, counts[1:], graphs)
    return Predictor(Path(output).name.removesuffix(SUFFIX), stored)
