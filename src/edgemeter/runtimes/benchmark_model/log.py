"""The output of `benchmark_model`, from TFLite 2.1 to LiteRT 2.x."""

import re
from typing import Any

from edgemeter.records.results.measurement import Measurement
from edgemeter.records.setup import Setup
from edgemeter.runtimes.benchmark_model import op_profile
from edgemeter.runtimes.benchmark_model.delegates import delegate_in
from edgemeter.runtimes.logs.text import (
    LogParser,
    affinity,
    agree,
    command_line,
    contradiction,
    count,
    failure,
    number,
    shape,
    whole,
    word,
)

TOOL = "benchmark_model"

_US = 0.001
_PHASE = "Running benchmark for at least"
_VERDICT = r"(Failed to apply .*? delegate|Disallowed CPU fallback detected|Benchmarking failed)"
_SUMMARY = r"(?:Inference \(avg\)|no stats|[0-9], Inference):"
_STATS = r"^(?!.*(?:Timings|Memory) \().*?\b(count=[0-9]+ (?:first|curr)=.*)$"


def read(name: str, text: str) -> list[Measurement]:
    if verdict := word(_VERDICT, text):  # timings may follow a failed run
        raise failure(name, TOOL, re.sub(r".*operations are not supported by.*", "", text), verdict)
    command = command_line(TOOL, text)
    stated = number(rf"{_SUMMARY} +#(?! ?ms)", text.partition("RESULTS")[0], _US)
    rounded = number(r"Inference \(avg\): +# ms", text)
    warmup_mean = number(r"us: .*Warmup(?: \(avg\))?: #", text, _US) or number(r"Warmup \(avg\): +# ms", text)
    warmup, runs = _phases(name, text, stated or rounded, warmup_mean)
    counts = [whole("count=#", each) or 0 for each in (warmup, runs)]
    layers = op_profile.text_layers(name, text, sum(counts) if all(counts) else None)
    totals = "" if op_profile.counts_every_run(text) else op_profile.regular_section(text)
    statistic = "the tool's mean"
    warnings = []
    if not (runs or stated or rounded):
        runs = word(r"Timings \(microseconds\): (.*)", totals) or ""
        statistic = "mean of the ops' summed times"
        warnings.append(
            "the log has only an op profile" + (", whose total leaves out the time between ops" if runs else "")
        )
    mean = stated or _mean(runs) or rounded
    if not mean and (not layers or _PHASE in text.partition("Run Order")[2] or runs):
        raise failure(name, TOOL, text)
    figures = (
        figures_of(runs)
        if _mean(runs)
        else {f"{key}_ms": number(rf"Inference \({key}\): +#", text) for key in ("min", "max", "std")}
    )
    taken = whole("count=#", runs) or whole(r"Inference \(avg\):.*\(# runs", text)
    if taken and taken < (asked := whole(rf"(?s){_PHASE}.*{_PHASE} #", text) or 0):
        warnings.append(f"the time limit ended it after {taken} of {asked} runs")
    flags = flags_in(command)
    if ignored := word(r"Unconsumed cmdline flags: *(.*)", text):
        warnings.append(f"the tool ignored {ignored}")
        flags = {key: value for key, value in flags.items() if key not in flags_in(f" {ignored}")}
    delegate, delegation = delegate_in(text, flags, layers, warnings)

    def setting(echo: str, flag: str) -> str | None:
        """As the tool echoed it, or else as the command gave it."""
        return word(rf"(?:{echo}) ?: \[(.+)\]", text) or flags.get(flag)

    threads = setting("Num threads|#threads used for CPU inference", "num_threads")
    signature = setting("Signature to run", "signature_to_run_for") or word(r"Signature name: +([^<\s].*)", text)
    names = (setting("Input layers", "input_layer") or "").split(",")
    shapes = [shape(sizes) for sizes in (setting("Input shapes", "input_layer_shape") or "").split(":")]
    found = Measurement(
        model=word(r"Loaded model (.+)", text) or setting("Graph", "graph") or name,
        setup=Setup(runtime=TOOL, delegate=delegate, threads=count(threads), cpus=affinity(command)),
        statistic=statistic if mean else None,
        load_ms=number(r"Initialized session in #", text)
        or number(r"Init: #", text, _US)
        or number(r"Model initialization: +#", text),
        first_run_ms=number(r"(?:first|count=1 curr)=#", warmup, _US)
        or number(r"First inference: #", text, _US)
        or number(r"Warmup \(first\): +#", text),
        warmup_mean_ms=_mean(warmup) or warmup_mean,
        peak_memory_mb=number(r"(?:periodic monitoring|Peak memory): +#", text)
        or number(r"(?:overall=|Overall footprint: +|\[Overall\].*resident set size = )#", text),
        tool=TOOL,
        pace_ms=number("^#", setting(r"Inter-run delay \(seconds\)", "run_delay") or "", 1000) or None,
        signature=signature,
        input_shapes={key: sizes for key, sizes in zip(names, shapes, strict=False) if sizes} or None,
        delegation=delegation,
        layers=tuple(layers),
        warnings=tuple(warnings),
        **figures
        | {
            "latency_ms": mean,
            "mean_ms": mean,
            "runs": taken or whole(r"Timings \(microseconds\): count=#", totals),
        },
    )
    return [found]


def _phases(name: str, text: str, mean: float | None, warmup_mean: float | None) -> tuple[str, str]:
    """The statistics of the warm-up and of the timed runs. `mean` and `warmup_mean` are those of the summary line."""

    def states(stats: str, figure: float | None) -> bool:
        own = _mean(stats)
        return own is not None and figure is not None and agree(own, figure, 0.0051 if "RESULTS" in text else 0)

    phases = re.findall(_STATS, text, re.MULTILINE)
    if len(phases) > 2:
        cause = f"{len(phases)} lines of statistics stand where a run prints two, so its result cannot be told"
        raise contradiction(name, text, _STATS, cause)
    # A single line is the warm-up, unless the summary says that it is not.
    if len(phases) == 1 and (states(phases[0], mean) or (warmup_mean and not states(phases[0], warmup_mean))):
        phases.insert(0, "")
    warmup, runs = (*phases, "", "")[:2]
    if mean is not None and _mean(runs) and not states(runs, mean):
        cause = f"the summary gives a mean of {mean:g} ms, but the runs' own line gives {_mean(runs):g} ms"
        raise contradiction(name, text, _SUMMARY, cause)
    return warmup, runs


def _mean(stats: str) -> float | None:
    """None for a line that is cut short."""
    alike = "(all same)" in stats or stats.startswith("count=1 ")
    return number("avg=#", stats, _US) if "avg=" in stats else number("curr=#", stats, _US) if alike else None


def figures_of(stats: str) -> dict[str, Any]:
    """The fields of a Measurement, from a line such as `count=50 first=... avg=... std=...`."""
    mean = _mean(stats)
    spread = {f"{key}_ms": number(rf"\b{key}=#", stats, _US) for key in ("min", "max", "std")}
    labels = {"p5": "p5", "p50": "median", "p95": "p95"}
    percentiles = {key: ms for key, label in labels.items() if (ms := number(rf"\b{label}=#", stats, _US)) is not None}
    return {
        "latency_ms": mean,
        "mean_ms": mean,
        "runs": whole("count=#", stats),
        "percentiles_ms": percentiles or None,
        **(spread if "avg=" in stats else {"min_ms": mean, "max_ms": mean, "std_ms": 0.0}),
    }


def flags_in(command: str) -> dict[str, str]:
    """The tool takes only `--name=value`, and ignores any other spelling. A shell variable is not a value."""
    pairs = re.findall(r"\s--(\w+)=('[^']*'|\"[^\"]*\"|\S+)", command)
    return {key: value.strip("'\"") for key, value in reversed(pairs) if "$" not in value}


def _read_profile_file(name: str, text: str, data: bytes) -> list[Measurement] | None:
    if not (re.search(rb"[\x01-\x08\x10-\x19]", data[:4096]) and (profile := op_profile.proto_layers(data))):
        return None
    model, layers = profile
    delegate, delegation = op_profile.profiled_delegation(layers)
    found = Measurement(
        model=model or name,
        setup=Setup(runtime=TOOL, delegate=delegate),
        latency_ms=None,
        statistic=None,
        tool=TOOL,
        delegation=delegation,
        layers=tuple(layers),
        warnings=("the file has only an op profile",),
    )
    return [found]


def _is_from_a_delegate(stage: int, line: str) -> bool:
    """As a delegate, Arm NN prints its own start while the model loads, and its own end."""
    is_loading = stage <= 1 + PARSER.stages.index("Loaded model ")
    return "Shutdown time:" in line or (is_loading and "ArmNN v" in line)


PARSER: LogParser = LogParser(
    name=TOOL,
    command=TOOL,
    stages=(
        "STARTING!",
        "Loaded model ",
        "Initialized session in",
        _PHASE,
        _PHASE,
        "[Ii]nference timings in us|BENCHMARK RESULTS",
        "Profiling Info for Benchmark Initialization",
        "Profiling Info for Regular Benchmark Runs",
    ),
    evidence=r"= Run Order =|count=[0-9]+ first=|Benchmarking failed|Created TensorFlow Lite",
    read=read,
    read_export=_read_profile_file,
    is_own_line=_is_from_a_delegate,
    result=r"\bavg=|" + _SUMMARY,
)
