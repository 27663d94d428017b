"""Measuring many models, on one device or spread over several."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import msgspec

from edgemeter.api.farms.farm import device_list, is_about, open_farm
from edgemeter.api.measuring import Request, measure, measure_request, sweep_of
from edgemeter.api.sources import as_list
from edgemeter.graph.model import Graph
from edgemeter.records.arguments import check_arguments
from edgemeter.records.errors import EdgemeterError
from edgemeter.records.files import StrPath
from edgemeter.records.measurement import Measurement, salvaging, save_measurements
from edgemeter.records.shown import Results
from edgemeter.runtimes.inputs import named_inputs
from edgemeter.runtimes.loading import Model
from edgemeter.timing.on_device import Result


def measure_many(
    models: Iterable[Model],
    *,
    device: str | Sequence[str] = "local",
    ray: str | None = None,
    output: StrPath | None = None,
    on_progress: Callable[[float], None] | None = None,
    **options: Any,
) -> Results[Result]:
    """One result for each model; a bad one gives its error in its place. `options` are those of `measure`.

    On one device the models take turns. With several, each is measured once, on whichever is free.
    """
    check_arguments(measure, options)
    swept, devices = (options.pop("dims", None), options.pop("threads", None)), device_list(device)
    options["inputs"] = named_inputs(options.get("inputs"))
    request = Request(device=devices[0], **{key: value for key, value in options.items() if value is not None})
    listed, request, counts = sweep_of(as_list(models), request, *swept)
    if len(devices) == 1 and ray is None:
        return Results(measure_request(listed, request, output, on_progress=on_progress, threads=counts))
    graphs = request.graphs(listed, output)
    # Another node can't see this one's converted files, so it is given the model as the user named it.
    sent = [
        model if ray and isinstance(graph, Graph) and graph.origin else graph
        for model, graph in zip(listed, graphs, strict=True)
    ]
    tasks = [
        (_measure_one, model, replace(request, threads=count))
        for model, count in zip(sent, counts, strict=True)
        if not isinstance(model, EdgemeterError)
    ]
    with salvaging(output), open_farm(devices, ray) as farm:
        measured = iter(farm.share(tasks, lambda done: on_progress(done / len(tasks)) if on_progress else None))
    results = _with_warnings([each if isinstance(each, EdgemeterError) else next(measured) for each in sent])
    save_measurements(output, results)
    return Results(results)


def _measure_one(device: str, model: Model, request: Request) -> Result:
    (result,) = measure_request([model], replace(request, device=device))
    if isinstance(result, EdgemeterError) and is_about(result, device):
        raise result
    return result


def _with_warnings(results: list[Result]) -> list[Result]:
    """Latencies from unlike devices don't compare."""
    firsts: dict[str | None, Measurement] = {}
    found: list[Result] = []
    for result in results:
        if isinstance(result, Measurement):
            first = firsts.setdefault(result.setup.runtime, result)
            if differences := result.setup.differences(msgspec.structs.replace(first.setup, device=None, threads=None)):
                warning = f"its setup is not that of {first.model} on {first.setup.device} ({'; '.join(differences)})"
                result = msgspec.structs.replace(result, warnings=(*result.warnings, warning))
        found.append(result)
    return found
