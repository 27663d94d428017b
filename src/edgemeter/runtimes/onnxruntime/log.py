"""The output of `onnxruntime_perf_test`, in today's words and in those of 2019."""

import re

from edgemeter.records.quantities import MB
from edgemeter.records.results.measurement import Measurement
from edgemeter.records.setup import Setup
from edgemeter.runtimes.logs.text import (
    LogParser,
    affinity,
    agree,
    arguments_of,
    at_once,
    command_line,
    contradiction,
    count,
    failure,
    number,
    option,
    whole,
    word,
)

TOOL = "onnxruntime_perf_test"

_MEAN = r"Average (?:inference )?time cost(?: total)?:"
_PERCENTILES = ("50", "90", "95", "99", "99.9")


def read(name: str, text: str) -> list[Measurement]:
    command = command_line(TOOL, text)
    arguments = arguments_of(TOOL, command)
    if not (mean := number(rf"{_MEAN} *# ms", text)):
        raise failure(name, TOOL, text)

    def seconds(label: str) -> float | None:
        """In milliseconds. The tool prints only the mean in those."""
        return number(rf"{label}(?::| is) *# ?s", text, 1000)

    runs = whole(r"(?:Total inference requests|Total iterations|Runs): *#", text)
    busy_ms = number(r"Total (?:inference )?time cost: *#", text, 1000)
    if runs and busy_ms and not agree(busy_ms / runs, mean, 0.01 * mean):
        cause = f"a mean of {mean:g} ms does not fit {runs} runs that took {busy_ms / 1000:g} s in all"
        raise contradiction(name, text, _MEAN, cause)
    percentiles = {f"p{key}": seconds(f"P{key.replace('.', '')} Latency") for key in _PERCENTILES}
    provider = option(arguments, "-e")
    found = Measurement(
        model=word(r"('[^']+\.onnx'|\S+\.(?:onnx|ort))(?:\s|$)", arguments) or name,
        setup=Setup(
            runtime="onnxruntime",
            delegate="none" if command and provider in (None, "cpu") else provider,
            threads=count(option(arguments, "-x")),
            cpus=affinity(command),
        ),
        latency_ms=mean,
        statistic="the tool's mean",
        mean_ms=mean,
        min_ms=seconds("Min Latency"),
        max_ms=seconds("Max Latency"),
        runs=runs,
        percentiles_ms={key: ms for key, ms in percentiles.items() if ms is not None} or None,
        load_ms=seconds("Session creation time cost"),
        first_run_ms=number(r"First inference time cost: *# ms", text) or None,
        peak_memory_mb=number(r"Peak working set size: *#", text, 1 / MB),
        tool=TOOL,
        warnings=tuple(_conditions(arguments, text, mean, runs)),
    )
    return [found]


def _conditions(arguments: str, text: str, mean_ms: float, runs: int | None) -> list[str]:
    """Those that a Setup has no field for."""
    wall_ms = number(r"Total (?:inference )?run time: *# ?s", text, 1000)
    rate = runs / wall_ms if runs and wall_ms else number(r"inferences per second: *#", text, 0.001)
    overlap = mean_ms * (rate or 0)  # the mean number of requests under way
    requests = count(option(arguments, "-c")) or (max(round(overlap), 2) if overlap > 1.1 else 1)
    warnings = at_once(requests, "leave out -c")
    if (level := option(arguments, "-o")) in ("0", "1"):
        warnings.append(f"-o {level} turned off graph optimizations that ONNX Runtime applies by default")
    if dims := re.findall(r"\s-[fF] +(\S+:[0-9]+)", arguments):
        warnings.append(f"free dimensions were set to {', '.join(dims)}")
    return warnings


PARSER = LogParser(
    name=TOOL,
    command=TOOL,
    stages=(
        "Session creation time cost:",
        r"Total inference time cost:|^\W*Total time cost: *[0-9.e+-]+(?: s)?\s*$",
        r"Average inference time cost(?: total)?:|Average time cost: *[0-9.e+-]+ ms",
        "Min Latency(?::| is)",
    ),
    evidence="Number of inferences per second:",
    read=read,
    result=_MEAN,
)
