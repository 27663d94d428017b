"""Measuring models, looking at devices, and importing other tools' measurements."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Unpack

from edgemeter.api.arguments import OnError, SetupArguments
from edgemeter.devices.device import DEFAULT_TIMEOUT_S
from edgemeter.formats.input_shapes import InputShapes
from edgemeter.formats.sweeps import Sizes, is_sweep
from edgemeter.measuring.references import as_list
from edgemeter.measuring.request import Request, measure_request, sweep_of
from edgemeter.records.arguments import check_arguments
from edgemeter.records.errors import EdgemeterError
from edgemeter.records.files import StrPath
from edgemeter.records.pipeline import Step, check_no_calls, steps_of
from edgemeter.records.results.device_report import DeviceReport
from edgemeter.records.results.measurement import Measurement
from edgemeter.records.results.shown import Results
from edgemeter.runtimes.inputs import Inputs, named_inputs
from edgemeter.runtimes.loading import Model
from edgemeter.timing.job import DEFAULT_DURATION_S
from edgemeter.timing.on_device import Result


class MeasureArguments(SetupArguments, total=False):
    input_shapes: InputShapes | None
    signature: str | None
    inputs: Inputs | None
    max_ms: float | None
    min_fps: float | None
    percentile: float | None
    max_mb: float | None
    prompt_tokens: int | None
    new_tokens: int | None
    context: int | None
    min_tokens_per_s: float | None
    cache_type: str | None
    flash_attention: bool | None
    audio_seconds: float | None
    sample_rate: int | None
    sustain: str | float | None


def measure(
    model: Model | Sequence[Model | Step],
    *,
    pipeline: bool = False,
    calls: Sequence[int] | None = None,
    device: str = "local",
    threads: Sizes = 1,
    dims: Mapping[str, Sizes] | None = None,
    seed: int = 0,
    pace_ms: float = 0.0,
    profile: bool = False,
    tune_trials: int = 0,
    duration: str | float = DEFAULT_DURATION_S,
    timeout: str | float = DEFAULT_TIMEOUT_S,
    output: StrPath | None = None,
    **arguments: Unpack[MeasureArguments],
) -> Measurement | Any:
    """Time a model in a child process. `inputs` maps input names to arrays or .npy files.

    With `max_ms` or `min_fps`, the `verdict` says whether that `percentile` of the runs, by default the 99th, meets it.
    `max_mb` is a budget for the peak memory. A language model reads `prompt_tokens` and writes `new_tokens`.
    A list in `dims` or for `threads` makes a sweep, and gives `Results` with a Measurement for each point.
    With `pipeline`, `model` is a list of models or `Step`s, which are one job, and `calls` has how often each runs.
    """
    timing: dict[str, Any] = {"seed": seed, "pace_ms": pace_ms, "duration": duration, "timeout": timeout}
    timing |= {"profile": profile, "tune_trials": tune_trials, "threads": threads, "dims": dims}
    if pipeline:
        from edgemeter.measuring.pipelines import measure_steps

        return measure_steps(steps_of(model, calls), output, None, device=device, **timing, **arguments)
    check_no_calls(calls)
    results = measure_many([model], device=device, output=output, **timing, **arguments)
    for error in (result for result in results if isinstance(result, EdgemeterError)):
        raise error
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


def list_devices() -> list[DeviceReport]:
    """This machine, the named devices and those that adb sees. Only this machine is looked at."""
    from edgemeter.jobs import devices

    return devices.list_devices()


def check_device(device: str = "local", *, binary: str | None = None) -> DeviceReport:
    """Connect to a device, try what a measurement needs, and report what bears on its latencies.

    What a lost run left there, such as a pinned clock, is undone.
    """
    from edgemeter.jobs import devices

    return devices.check_device(device, binary)


def import_logs(
    logs: StrPath | Iterable[StrPath], output: StrPath | None = None, *, on_error: OnError | None = None
) -> list[Measurement]:
    """One Measurement for each run in the logs. `-` is standard input.

    A failed run or an unreadable log raises its error, unless `on_error` takes it.
    """
    from edgemeter.jobs import importing

    return importing.import_logs(logs, output, on_error)
