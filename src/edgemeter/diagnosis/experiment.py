"""Proof by experiment: measuring again, with one factor changed at a time."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from msgspec.structs import replace

from edgemeter.diagnosis.noise import noise
from edgemeter.diagnosis.setups import shown
from edgemeter.records.durations import ms
from edgemeter.records.errors import EdgemeterError
from edgemeter.records.results.explanation import Cause, Explanation, Finding, ranked
from edgemeter.records.results.measurement import Measurement
from edgemeter.records.setup import Setup

Settings = Mapping[str, Any]  # arguments of `measure`
Measure = Callable[[Sequence[Settings]], list[Measurement | EdgemeterError]]  # the settings take turns


class Factor(NamedTuple):
    cause: Cause
    change: Settings
    text: str


def settings_of(setup: Setup, runtime: str, binary: str | None) -> dict[str, Any]:
    fields = {"threads": setup.threads or 1, "cpus": setup.cpus, "frequency": setup.frequency_khz}
    return {"runtime": runtime, "delegate": setup.delegate, "binary": binary, **fields}


def factors_between(a: Setup, b: Setup, first: Settings, second: Settings) -> list[Factor]:
    """What turns the first settings into the second."""
    found = []
    if (first["runtime"], first["binary"]) != (second["runtime"], second["binary"]):
        names = [settings["binary"] or settings["runtime"] for settings in (first, second)]
        keys = ("runtime", "binary", *(("delegate",) if first["runtime"] != second["runtime"] else ()))
        cause: Cause = "abi" if a.abi != b.abi and first["binary"] else "runtime"
        found.append(Factor(cause, {key: second[key] for key in keys}, f"the runtime, from {names[0]} to {names[1]}"))
    each: tuple[tuple[Cause, str, str, str], ...] = (
        ("delegate", "delegate", "delegate", "the delegate"),
        ("threads", "threads", "threads", "the threads"),
        ("affinity", "cpus", "cpus", "the cores"),
        ("frequency", "frequency", "frequency_khz", "the clock"),
    )
    for cause, key, field, name in each:
        if first[key] != second[key] and not (key == "delegate" and first["runtime"] != second["runtime"]):
            found.append(Factor(cause, {key: second[key]}, f"{name}, from {shown(a, field)} to {shown(b, field)}"))
    return found


def remedies(found: Explanation, settings: Settings) -> list[Factor]:
    """For one result, the changes that its findings suggest."""
    causes, tried = {finding.cause for finding in found.findings}, []
    if "fallback" in causes and settings["delegate"] != "none":
        tried.append(Factor("delegate", {"delegate": "none"}, "the delegate, to none"))
    if causes & {"unstable", "contention", "throttling"}:
        tried += [Factor("affinity", {"cpus": "big"}, "the cores, to the big ones")] if settings["cpus"] is None else []
        tried += [Factor("threads", {"threads": 1}, "the threads, to 1")] if settings["threads"] > 1 else []
    return tried


def prove(found: Explanation, base: Settings, factors: Sequence[Factor], measure: Measure) -> Explanation:
    """Each factor's share of the gap is the logarithm of its own ratio over that of the whole."""
    start, *results = measure([base, *({**base, **factor.change} for factor in factors)])
    if isinstance(start, EdgemeterError):
        raise EdgemeterError(start.subject, f"A could not be measured again: {start.cause}", start.fix)
    whole = math.log(found.ratio) if found.ratio and abs(math.log(found.ratio)) > math.log1p(found.noise or 0) else None
    proven, warnings = [], list(found.warnings)
    for factor, result in zip(factors, results, strict=True):
        if isinstance(result, EdgemeterError):
            warnings.append(f"changing {factor.text} could not be tried: {result.cause}")
        else:
            proven.append(_finding(factor, start, result, whole, found))
    settled = {each.cause for each in proven}
    if whole and len(proven) == len(factors) and abs(1 - (total := sum(each.share or 0 for each in proven))) > 0.25:
        warnings.append(f"these changes reproduce {total:.0%} of the gap; the rest is not in them, or they interact")
    kept = [finding for finding in found.findings if finding.cause not in settled]
    return replace(found, findings=ranked(proven + kept), warnings=tuple(warnings))


def _finding(
    factor: Factor, start: Measurement, result: Measurement, whole: float | None, found: Explanation
) -> Finding:
    before, after = start.latency_ms or math.nan, result.latency_ms or math.nan
    effect = math.log(after / before)
    evidence = f"changing only {factor.text}, took {ms(before)} to {ms(after)} ({after / before:.2f} times)"
    if abs(effect) <= noise(start, result, same_setup=False):
        return Finding(factor.cause, f"{evidence}, which is within noise", "Rule it out", "shown", 0.0, whole and 0.0)
    option = " ".join(
        f"--{key} {','.join(map(str, value)) if isinstance(value, tuple) else value}"
        for key, value in factor.change.items()
        if value is not None
    )
    advice = (
        f"Compare like with like: give both sides `{option}`"
        if option
        else "Compare like with like: pin both sides or neither"
    )
    if not (whole and found.a.latency_ms and found.ratio):
        return Finding(
            factor.cause, evidence, advice if found.b else f"Measure with `{option}`", "shown", after - before
        )
    share = effect / whole
    return Finding(factor.cause, evidence, advice, "shown", share * found.a.latency_ms * (found.ratio - 1), share)
