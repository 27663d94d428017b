"""The summary of `benchmark_model_performance_options`, which runs a model once for each of its options."""

import re

from msgspec.structs import replace

from edgemeter.records.errors import EdgemeterError, RunError
from edgemeter.records.results.measurement import Measurement
from edgemeter.records.setup import Setup
from edgemeter.runtimes.benchmark_model.log import TOOL, figures_of, flags_in
from edgemeter.runtimes.logs.text import LogParser, affinity, command_line, count, failure, word

_OPTION = r"cpu w/ [0-9]+ threads(?: \([\w-]+\))?|gpu-[\w-]+|nnapi(?:\([^)]*\))?|dsp w/ hexagon|coreml"
_ROW = rf"(?<!\S)({_OPTION}): +(count=.*|failed!)"
_PLAIN = re.compile(r"cpu w/ [0-9]+ threads(?: \(xnnpack\))?|gpu-default|nnapi(?:\(w/o.*)?|dsp w/ hexagon|coreml")
_DELEGATES = ("xnnpack", "gpu", "nnapi", "hexagon", "coreml")


def read(name: str, text: str) -> list[Measurement | RunError]:
    if not (rows := re.findall(_ROW, text)):
        raise failure(name, TOOL, text)
    command = command_line(TOOL, text)
    return [_row(name, command, option, stats) for option, stats in rows]


def _row(name: str, command: str, option: str, stats: str) -> Measurement | RunError:
    if not (figures := figures_of(stats))["latency_ms"]:
        return RunError(name, f"the option `{option}` has no timing ({stats[:40]})", "See that run's own output")
    named = (each for each in _DELEGATES if each in option.partition("(")[0] or f"({each}" in option)
    return Measurement(
        model=flags_in(command).get("graph", name),
        setup=Setup(
            runtime=TOOL,
            delegate="nnapi" if option.startswith("nnapi") else next(named, "none"),
            threads=count(word("([0-9]+) threads", option)),
            cpus=affinity(command),
        ),
        statistic="the tool's mean",
        tool=TOOL,
        warnings=() if _PLAIN.fullmatch(option) else (f"it ran with the option {option}",),
        **figures,
    )


def merge(runs: list[Measurement | EdgemeterError], row: Measurement) -> bool:
    """If one of `runs` is the full output of the run that `row` sums up, complete its Setup and return True."""
    for index, run in enumerate(runs):
        if isinstance(run, Measurement) and _figures(run) == _figures(row):
            warnings = tuple(dict.fromkeys(run.warnings + row.warnings))
            runs[index] = replace(run, setup=row.setup.updated(run.setup), warnings=warnings)
            return True
    return False


def _figures(run: Measurement) -> tuple[object, ...]:
    return run.tool, run.runs, run.mean_ms, run.min_ms, run.max_ms, run.std_ms


PARSER = LogParser(
    name="benchmark_model_performance_options",  # on a command line it passes for benchmark_model
    stages=(f"Summary of All Runs w/ Different Performance Options|{_ROW}",),
    read=read,
    result=_ROW,
    is_list=True,
    merge=merge,
)
