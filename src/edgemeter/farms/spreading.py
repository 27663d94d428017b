"""Measuring many models, spread over several devices."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import msgspec

from edgemeter.farms.farm import is_about, open_farm
from edgemeter.graph.model import Graph
from edgemeter.measuring.request import Request, measure_request
from edgemeter.records.errors import EdgemeterError
from edgemeter.records.files import StrPath
from edgemeter.records.results.measurement import Measurement, salvaging, save_measurements
from edgemeter.runtimes.loading import Model
from edgemeter.timing.on_device import Result


def measure_on_farm(
    listed: Sequence[Any],
    counts: Sequence[int],
    request: Request,
    devices: Sequence[str],
    ray: str | None,
    output: StrPath | None,
    on_progress: Callable[[float], None] | None,
) -> list[Result]:
    """Each model is measured once, with its count of threads, on whichever device is free."""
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
    return results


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
