"""A model's timings on one Setup, and the file that keeps them."""

import math
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from itertools import count
from typing import Any, NamedTuple

import msgspec
import numpy as np

from edgemeter.records.arguments import checked
from edgemeter.records.budget import (
    DEFAULT_PERCENTILE,
    Budget,
    Verdict,
    judge_measured,
    judge_speed,
    worst,
)
from edgemeter.records.documents import decode_stored, encode_json
from edgemeter.records.doubts import Doubt
from edgemeter.records.errors import EdgemeterError, notify, some
from edgemeter.records.files import StrPath, read_text, without_comments, write_atomic
from edgemeter.records.quantities import MEMORY, TIME, Quantity
from edgemeter.records.results.shown import Shown
from edgemeter.records.results.steps import StepTime, step_times
from edgemeter.records.setup import Setup
from edgemeter.records.tokens import CACHE_TYPES, MAX_TOKENS, Cache, Tokens

FORMAT_VERSION = 1
STEADY = "low quantile of burst medians"  # the `statistic` of our own measurements
PERCENTILES = (50, 90, 95, 99)
CONTENDED = 0.15  # the share of the time spent waiting for a core, from which other work counts as contention


class Layer(msgspec.Struct, frozen=True):
    """The time of one op or kernel."""

    name: str
    op: str | None
    latency_ms: float
    min_ms: float | None = None
    max_ms: float | None = None
    std_ms: float | None = None
    mean_ms: float | None = None  # where `latency_ms` is not the mean


class Delegation(msgspec.Struct, frozen=True):
    """How many ops of each type the delegate took, and how many it left to the runtime.

    A log may name a type without its count, or give only the totals.
    """

    partitions: int | None
    delegated: dict[str, int]
    fallback: dict[str, int | None]
    delegated_ops: int | None = None
    fallback_ops: int | None = None


class Compilation(msgspec.Struct, frozen=True, kw_only=True):
    """How TVM's outputs compare with those of the format's own runtime, and what tuning did."""

    max_difference: float | None
    trials: int = 0  # in the records, of which `new_trials` were made for this measurement
    new_trials: int = 0
    kernels: int | None = None
    tuned_kernels: int = 0
    records: str | None = None
    untuned_ms: float | None = None


class Moment(msgspec.Struct, frozen=True):
    """The end of one stretch of a sustained run."""

    seconds: float
    latency_ms: float
    clock_mhz: float | None
    temperature_c: float | None


class Measurement(Shown, frozen=True, kw_only=True):
    """What was measured. A figure that the source did not give is None."""

    model: str
    setup: Setup
    latency_ms: float | None
    statistic: str | None
    mean_ms: float | None = None
    min_ms: float | None = None
    max_ms: float | None = None
    std_ms: float | None = None
    runs: int | None = None
    percentiles_ms: dict[str, float] | None = None
    load_ms: float | None = None
    first_run_ms: float | None = None
    warmup_mean_ms: float | None = None
    peak_memory_mb: float | None = None
    runtime_memory_mb: float | None = None  # that the runtime itself took at its first model, besides
    counters: dict[str, int] = {}  # of one run on a simulated core: cycles, instructions, and each cache's misses
    temperature_c: float | None = None  # at the end
    throttled: bool | None = None
    throttling: str | None = None  # the sign of that
    waiting_share: float | None = None  # of the bursts' time, that the runtime waited for a core
    tool: str | None = None  # whose output the figures come from, where that is not edgemeter
    pace_ms: float | None = None
    yardstick_ms: float | None = None
    memory_yardstick_ms: float | None = None  # to read one MB from memory, beside a model that outgrows the caches
    sha256: str | None = None
    model_bytes: int | None = None
    macs: int | None = None
    parameters: int | None = None
    signature: str | None = None
    input_shapes: dict[str, tuple[int, ...]] | None = None
    dims: dict[str, int] = {}  # the named dimensions that were given a size
    seed: int | None = None
    date: str | None = None
    delegation: Delegation | None = None
    compilation: Compilation | None = None
    layers: tuple[Layer, ...] = ()
    noisy: bool | None = None  # too noisy to trust; a warning says why
    doubts: tuple[Doubt, ...] = ()
    warnings: tuple[str, ...] = ()
    warmup_ms: tuple[float, ...] = ()
    leading_warmups: int | None = None  # how many of those came before the first burst; None: all
    samples_ms: tuple[float, ...] = ()
    burst_lengths: tuple[int, ...] = ()
    burst_yardsticks_ms: tuple[tuple[float, float], ...] = ()
    vlab: dict[str, Any] | None = None  # the values of an imported VLab report that have no field here
    steps: tuple[StepTime, ...] = ()  # of a job that has several
    audio_seconds: float | None = None
    real_time_factor: float | None = None  # seconds of work for each second of audio
    sustained_ms: float | None = None  # the median at the end of a long run with no pause
    sustained_start_ms: float | None = None  # and at its start
    timeline: tuple[Moment, ...] = ()  # of that run
    # Of a language model. `latency_ms` is that of the prompt and the new tokens, which follow those in the cache.
    prompt_tokens: int | None = None
    new_tokens: int | None = None
    cached_tokens: int | None = None
    first_token_ms: float | None = None
    prefill_tokens_per_s: float | None = None
    decode_tokens_per_s: float | None = None
    verdict: Verdict | None = None  # against the budget, if one was given
    verdict_reason: str | None = None

    def __post_init__(self) -> None:
        if not all(0 < sample < math.inf for sample in self.samples_ms):
            raise ValueError("timings must be positive and finite")

    def percentile(self, percent: float) -> float:
        """The smallest sample that more than `percent` of the runs did not exceed.

        Without samples, the next percentile that the tool gave, or else the maximum.
        """
        if self.samples_ms:
            return percentile(self.samples_ms, percent)
        stated = [ms for name, ms in (self.percentiles_ms or {}).items() if float(name[1:]) >= percent]
        if self.max_ms is None and not stated:
            raise EdgemeterError(self.model, "the measurement holds no samples", "Measure the model again")
        return min([*stated, self.max_ms or math.inf])

    def to_dict(self) -> dict[str, Any]:
        """The JSON object that `measure --json` prints and `-o` stores."""
        return {"format": "edgemeter.measurement", "version": FORMAT_VERSION, **msgspec.to_builtins(self)}

    @staticmethod
    @checked
    def load(path: StrPath) -> list["Measurement"]:
        """Every measurement in a file that `measure -o` wrote."""
        return parse_measurements(path, read_text(path))


class Interrupted(KeyboardInterrupt):
    """Ctrl-C or SIGTERM, with what had been measured by then."""

    def __init__(self, results: Iterable[object]) -> None:
        self.measurements = [result for result in results if isinstance(result, Measurement)]


class Unsaved(EdgemeterError):
    """Measurements whose file could not be written."""

    measurements: list[Measurement]


def tokens_of(found: Measurement) -> Tokens | None:
    """None unless it is of a language model."""
    counts = found.prompt_tokens or 0, found.new_tokens or 0, 0, found.cached_tokens or 0
    if not 0 <= min(counts) <= max(counts) <= MAX_TOKENS:
        raise EdgemeterError(found.model, "its counts of tokens are out of range", "Measure it again")
    cache = Cache(found.setup.cache_type, found.setup.flash_attention)
    return Tokens(*counts, cache if set(cache.dtypes) <= set(CACHE_TYPES) else Cache(), 0) if any(counts[:2]) else None


class Part(NamedTuple):
    """A measured step of a job."""

    name: str
    calls: int
    found: Measurement
    model: str = ""  # parts of several models are all held at once


def of_parts(parts: Sequence[Part]) -> Measurement:
    """Each figure is the sum of the parts'. For a percentile that errs on the slow side."""
    each = [part.found for part in parts]
    sums: dict[str, Any] = {name: _total(parts, name) for name in ("latency_ms", "mean_ms", "min_ms", "max_ms")}
    if len(parts) > 1 or parts[0].calls > 1:  # no run was of the whole
        sums |= dict.fromkeys(("samples_ms", "warmup_ms", "burst_lengths", "burst_yardsticks_ms", "layers"), ())
        sums |= dict.fromkeys(("std_ms", "first_run_ms", "leading_warmups"))
        shared = [name for name in each[0].percentiles_ms or () if all(name in (x.percentiles_ms or ()) for x in each)]
        percentiles = {name: sum(x.calls * (x.found.percentiles_ms or {})[name] for x in parts) for name in shared}
        sums["percentiles_ms"] = percentiles or None
    if all(found.macs is not None for found in each):
        sums["macs"] = sum(part.calls * (part.found.macs or 0) for part in parts)
    models = {part.model for part in parts}
    peaks = [max(part.found.peak_memory_mb or 0 for part in parts if part.model == model) for model in models]
    return msgspec.structs.replace(
        each[-1],
        steps=step_times((part.name, part.calls, part.found.latency_ms or 0.0) for part in parts),
        peak_memory_mb=sum(peaks) if all(peaks) else None,
        noisy=any(found.noisy for found in each) or each[-1].noisy,
        doubts=tuple({doubt: None for found in each for doubt in found.doubts}),
        warnings=tuple({warning: None for found in each for warning in found.warnings}),
        **sums,
    )


def _total(parts: Iterable[Part], name: str) -> float | None:
    terms = [(part.calls, getattr(part.found, name)) for part in parts]
    return None if any(ms is None for _, ms in terms) else float(sum(times * ms for times, ms in terms))


def of_reply(tokens: Tokens, parts: Sequence[Part], decoded: int) -> Measurement:
    """`decoded` is how many of the new tokens the parts called `decode` make."""
    phases = (_total((x for x in parts if (x.name == "decode") == is_so), "latency_ms") for is_so in (False, True))
    counts: dict[str, Any] = {"prompt_tokens": tokens.prompt, "new_tokens": tokens.new, "cached_tokens": tokens.cached}
    return msgspec.structs.replace(of_parts(parts), **counts, **tokens.speeds(next(phases), next(phases), decoded))


def with_budget(found: Measurement, budget: Budget) -> Measurement:
    """With the verdict on a percentile of its runs, on its peak memory, and on its speed of decoding."""
    percent = DEFAULT_PERCENTILE if budget.percentile is None else budget.percentile
    figures: dict[Quantity, tuple[str, float | None]] = {TIME: (f"p{percent:g}", None)}
    figures[MEMORY] = "the peak", found.peak_memory_mb
    with suppress(EdgemeterError):
        figures[TIME] = f"p{percent:g}", found.percentile(percent)
    if found.setup.simulator:  # every run is the same
        figures[TIME] = "the estimate", found.latency_ms
    if found.sustained_ms and found.sustained_ms > (figures[TIME][1] or 0):
        figures[TIME] = "the sustained time", found.sustained_ms
    limits = budget.in_ms().limits()
    judgements = [judge_measured(each, limit, *figures[each], found.doubts) for each, limit in limits]
    if budget.min_tokens_per_s is not None:
        per_s = found.decode_tokens_per_s
        judgements.append(judge_speed(budget.min_tokens_per_s, found.new_tokens, per_s, per_s, found.doubts))
    return msgspec.structs.replace(found, **worst(judgements)._asdict()) if judgements else found


def in_words(statistic: str | None) -> str:
    """A result's `statistic`, as messages give it."""
    return "typical time on an idle device" if statistic == STEADY else statistic or ""


def warnings_about(measurements: Iterable[Measurement]) -> list[str]:
    """Why their latencies should not be taken as those of plain, undisturbed runs. Each is said once, with its models.

    A tool's result brings all of its warnings, since those hold the conditions of its run.
    """
    models: dict[str, dict[str, None]] = {}
    for found in measurements:
        own = found.warnings if found.tool else ()
        for warning in (*own, "its measurement was too noisy to trust") if found.noisy else own:
            models.setdefault(warning, {})[found.model] = None
    return [f"{some(list(names), 3)}: {warning}" for warning, names in models.items()]


def is_measurement_text(text: str) -> bool:
    return '"edgemeter.measurement"' in text and without_comments(text).lstrip().startswith("{")


def parse_measurements(path: StrPath, text: str) -> list[Measurement]:
    fix = "Write one with `edgemeter measure MODEL -o FILE`"
    lines = [line for line in without_comments(text.replace("\r", "\n")).split("\n") if line.strip()]
    if lines and lines[0].strip() == "{":  # re-indented by an editor or jq
        lines = "\n".join(lines).replace("\n}\n{", "\n}\0{").split("\0")
    return [decode_stored(path, x, "measurement", FORMAT_VERSION, Measurement, fix) for x in lines or [""]]


def percentile(samples_ms: Iterable[float], percent: float) -> float:
    """Always a real sample, rounded up, so that one spike in 100 runs shows in the 99th percentile."""
    return float(np.percentile(list(samples_ms), percent, method="higher"))


def summary(samples_ms: list[float]) -> dict[str, Any]:
    """The fields of a Measurement that follow from its samples alone."""
    return {
        "mean_ms": float(np.mean(samples_ms)),
        "min_ms": min(samples_ms),
        "max_ms": max(samples_ms),
        "std_ms": float(np.std(samples_ms)),
        "runs": len(samples_ms),
        "percentiles_ms": {f"p{percent}": percentile(samples_ms, percent) for percent in PERCENTILES},
        "samples_ms": tuple(samples_ms),
    }


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def save_measurements(path: StrPath | None, results: Iterable[object]) -> None:
    """Those of `results` that are measurements, if there is a path and there are any."""
    good = [result for result in results if isinstance(result, Measurement)]
    try:
        if path is not None and good:
            write_atomic(path, "".join(encode_json(each.to_dict()) + "\n" for each in good).encode())
    except EdgemeterError as error:
        (unsaved := Unsaved(*error.args)).measurements = good
        raise unsaved from error


@contextmanager
def salvaging(path: StrPath | None) -> Iterator[None]:
    """After Ctrl-C or SIGTERM, what was measured is saved, but never over an earlier file."""
    try:
        yield
    except Interrupted as stop:
        if path is not None and stop.measurements:
            names = (f"{os.fspath(path)}{f'.partial{number}' if number else ''}" for number in count())
            save_measurements(free := next(name for name in names if not os.path.lexists(name)), stop.measurements)
            notify(f"what was measured so far is in {free}")
        raise
