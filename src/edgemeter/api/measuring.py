"""Measuring models."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from edgemeter.devices.device import DEFAULT_TIMEOUT_S
from edgemeter.formats.input_shapes import InputShapes
from edgemeter.formats.sweeps import Sizes, is_sweep
from edgemeter.measuring.references import as_list
from edgemeter.measuring.request import Request, measure_request, sweep_of
from edgemeter.records.arguments import check_arguments
from edgemeter.records.errors import EdgemeterError
from edgemeter.records.files import StrPath
from edgemeter.records.results.measurement import Measurement
from edgemeter.records.results.shown import Results
from edgemeter.runtimes.inputs import Inputs, named_inputs
from edgemeter.runtimes.loading import Model
from edgemeter.timing.job import DEFAULT_DURATION_S
from edgemeter.timing.on_device import Result


def measure(
    model: Model,
    *,
    device: str = "local",
    runtime: str | None = None,
    delegate: str | None = None,
    threads: Sizes = 1,
    cpus: str | Iterable[int] | None = None,
    binary: StrPath | None = None,
    frequency: str | int | None = None,
    input_shapes: InputShapes | None = None,
    dims: Mapping[str, Sizes] | None = None,
    signature: str | None = None,
    inputs: Inputs | None = None,
    seed: int = 0,
    pace_ms: float = 0.0,
    profile: bool = False,
    tune_trials: int = 0,
    duration: str | float = DEFAULT_DURATION_S,
    timeout: str | float = DEFAULT_TIMEOUT_S,
    max_ms: float | None = None,
    percentile: float | None = None,
    max_mb: float | None = None,
    prompt_tokens: int | None = None,
    new_tokens: int | None = None,
    context: int | None = None,
    min_tokens_per_s: float | None = None,
    output: StrPath | None = None,
) -> Measurement | Any:
    """Time a model in a child process. `inputs` maps input names to arrays or .npy files.

    With `max_ms`, the `verdict` says whether that `percentile` of the runs, by default the 99th, meets the budget.
    `max_mb` is a budget for the peak memory. A language model reads `prompt_tokens` and writes `new_tokens`.
    A list in `dims` or for `threads` makes a sweep, and gives `Results` with a Measurement for each point.
    """
    request = Request(
        device=device,
        runtime=runtime,
        delegate=delegate,
        cpus=cpus,
        binary=binary,
        frequency=frequency,
        input_shapes=input_shapes,
        signature=signature,
        inputs=named_inputs(inputs),
        seed=seed,
        pace_ms=pace_ms,
        profile=profile,
        tune_trials=tune_trials,
        duration=duration,
        timeout=timeout,
        max_ms=max_ms,
        percentile=percentile,
        max_mb=max_mb,
        prompt_tokens=prompt_tokens,
        new_tokens=new_tokens,
        context=context,
        min_tokens_per_s=min_tokens_per_s,
    )
    models, request, counts = sweep_of([model], request, dims, threads)
    results = Results[Measurement]()
    for result in measure_request(models, request, output, threads=counts):
        if isinstance(result, EdgemeterError):
            raise result
        results.append(result)
    return results if is_sweep(dims, threads) else results[0]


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
    from edgemeter.farms.farm import device_list
    from edgemeter.farms.spreading import measure_on_farm

    check_arguments(measure, options)
    swept, devices = (options.pop("dims", None), options.pop("threads", None)), device_list(device)
    options["inputs"] = named_inputs(options.get("inputs"))
    request = Request(device=devices[0], **{key: value for key, value in options.items() if value is not None})
    listed, request, counts = sweep_of(as_list(models), request, *swept)
    if len(devices) == 1 and ray is None:
        return Results(measure_request(listed, request, output, on_progress=on_progress, threads=counts))
    return Results(measure_on_farm(listed, counts, request, devices, ray, output, on_progress))
